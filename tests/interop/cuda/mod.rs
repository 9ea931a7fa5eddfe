//! cudarc's kernels, cuBLAS, slices, streams and events, on the first card.

mod guard;
mod objects;

use std::sync::Arc;

use cudarc::{
    driver::{
        CudaContext, CudaFunction, CudaStream, DriverError, LaunchArgs, LaunchConfig, PushKernelArg,
    },
    nvrtc::Ptx,
};
use libtest_mimic::Trial;
use memdom::{Domain, Kind};

use crate::support::{Outcome, case, skipped};

/// The items of every buffer here.
const COUNT: usize = 1024;

/// `out[i] = in[i] + 1`, after a wait of 20 ms, in which anything out of order happens first.
const SLOW_ADD: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry slow_add(.param .u64 out_param, .param .u64 in_param) {
    .reg .pred %p;
    .reg .u32 %index, %value;
    .reg .u64 %now, %end, %offset, %to, %from;
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 20000000;
WAIT:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %p, %now, %end;
    @%p bra WAIT;
    mov.u32 %index, %tid.x;
    mul.wide.u32 %offset, %index, 4;
    ld.param.u64 %to, [out_param];
    ld.param.u64 %from, [in_param];
    add.u64 %to, %to, %offset;
    add.u64 %from, %from, %offset;
    ld.volatile.u32 %value, [%from];
    add.u32 %value, %value, 1;
    st.u32 [%to], %value;
    ret;
}
";

struct Card {
    domain: Domain,
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Card {
    fn open(kind: Kind) -> Outcome<Self> {
        let context = CudaContext::new(0)?;
        let kernel = context.load_module(Ptx::from_src(SLOW_ADD))?.load_function("slow_add")?;
        let domain = Domain::from_cudarc(&context)?.with_kind(kind)?;
        Ok(Self { domain, stream: context.new_stream()?, context, kernel })
    }

    fn slow_add<'a, Out, In>(
        &'a self,
        stream: &'a CudaStream,
        out: Out,
        input: In,
    ) -> Result<(), DriverError>
    where
        LaunchArgs<'a>: PushKernelArg<Out> + PushKernelArg<In>,
    {
        let config = LaunchConfig::for_num_elems(1024);
        // SAFETY: each caller passes two arrays of `COUNT` items, which is the size of the launch.
        unsafe { stream.launch_builder(&self.kernel).arg(out).arg(input).launch(config) }.map(drop)
    }
}

#[cfg(feature = "dlpack")]
fn import_follows_the_legacy_stream(card: &Card) -> Outcome {
    use memdom::dlpack::{
        Tensor,
        dlpark::{ffi::DLDataType, versioned::Dlpack},
    };

    let handle = card.domain.create_from(&[0; 4 * COUNT])?;
    let exported: Dlpack =
        Tensor::new(handle, DLDataType::U32, &[COUNT]).export().map_err(|e| e.0)?;
    let address = exported.validate()?.data_ptr() as u64;
    card.slow_add(&card.context.default_stream(), &address, &address)?;
    // SAFETY: the only other work on the memory is on the legacy stream already.
    let imported = unsafe { Tensor::import(exported) }?;
    assert_eq!(imported.handle.to_vec()?, 1u32.to_ne_bytes().repeat(COUNT));
    Ok(())
}

type Body = fn(&Card) -> Outcome;

pub fn trials() -> Vec<Trial> {
    let Ok(first) = Domain::open("cuda:0") else {
        return vec![skipped("cudarc", "no CUDA device")];
    };
    let on = |kind: Kind, (name, body): (&str, Body)| {
        case(format!("cudarc::{name}::{kind}"), move || body(&Card::open(kind)?))
    };
    let kinds = [Kind::Cuda, Kind::CudaPinned, Kind::CudaManaged];
    let kinds = kinds.into_iter().filter(|&kind| first.with_kind(kind).is_ok());
    let mut trials: Vec<_> =
        kinds.flat_map(|kind| guard::CASES.map(|case| on(kind, case))).collect();
    trials.extend(objects::CASES.map(|case| on(Kind::Cuda, case)));
    #[cfg(feature = "dlpack")]
    trials.push(on(
        Kind::Cuda,
        ("import_follows_the_legacy_stream", import_follows_the_legacy_stream),
    ));
    // SAFETY: cuBLAS's initialisers have no conditions.
    trials.push(match unsafe { cudarc::cublas::sys::is_culib_present() } {
        true => on(Kind::Cuda, ("cublas", guard::cublas)),
        false => skipped("cudarc::cublas", "no cuBLAS"),
    });
    trials
}
