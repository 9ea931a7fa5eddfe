//! Conversion among `f32`, `f16` and `bf16`, which the threads that read the file do on the way.
#![forbid(unsafe_code)]

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use safetensors::Dtype;

use crate::{Error, Result, ops::Conversion};

/// `None` if the bytes stay as they are.
pub(super) fn between(from: Dtype, to: Dtype) -> Result<Option<Conversion>> {
    let convert: fn(&[u8], &mut [u8]) = match (from, to) {
        _ if from == to => return Ok(None),
        (Dtype::F32, Dtype::BF16) => f32_to_bf16,
        (Dtype::BF16, Dtype::F32) => bf16_to_f32,
        (Dtype::F32, Dtype::F16) => f32_to_f16,
        (Dtype::F16, Dtype::F32) => f16_to_f32,
        (Dtype::F16, Dtype::BF16) => |from, to| through_f32(from, to, f16_to_f32, f32_to_bf16),
        (Dtype::BF16, Dtype::F16) => |from, to| through_f32(from, to, bf16_to_f32, f32_to_f16),
        _ => {
            let reason = format!("{from} does not convert to {to}; only F32, F16 and BF16 convert");
            return Err(Error::invalid(reason));
        }
    };
    Ok(Some(Conversion { from: from.bitsize() / 8, to: to.bitsize() / 8, convert }))
}

// For slices of `f16`, `half` uses the processor's own instructions.
fn f32_to_f16(input: &[u8], output: &mut [u8]) {
    cast_slice_mut::<_, f16>(output).convert_from_f32_slice(cast_slice(input));
}

fn f16_to_f32(input: &[u8], output: &mut [u8]) {
    cast_slice::<_, f16>(input).convert_to_f32_slice(cast_slice_mut(output));
}

fn bf16_to_f32(input: &[u8], output: &mut [u8]) {
    cast_slice::<_, bf16>(input).convert_to_f32_slice(cast_slice_mut(output));
}

/// It gives what `bf16::from_f32` does, in a form that vectorises well with SSE2 alone.
fn f32_to_bf16(input: &[u8], output: &mut [u8]) {
    for (wide, narrow) in cast_slice::<_, f32>(input).iter().zip(cast_slice_mut(output)) {
        let bits = wide.to_bits().cast_signed();
        let (quiet, rounded) = (bits | 1 << 22, bits.wrapping_add(0x7fff + (bits >> 16 & 1)));
        *narrow = (if wide.is_nan() { quiet } else { rounded } >> 16) as i16;
    }
}

/// An `f32` holds either narrow type exactly, so the result is rounded only once.
fn through_f32(
    input: &[u8],
    output: &mut [u8],
    widen: impl Fn(&[u8], &mut [u8]),
    narrow: impl Fn(&[u8], &mut [u8]),
) {
    const ITEMS: usize = 1024;
    let mut block = [0f32; ITEMS];
    for (input, output) in input.chunks(2 * ITEMS).zip(output.chunks_mut(2 * ITEMS)) {
        let wide = cast_slice_mut(&mut block[..input.len() / 2]);
        widen(input, wide);
        narrow(wide, output);
    }
}
