//! Fills on a device: by the driver, by a kernel, or by doubling a seed.
#![forbid(unsafe_code)]

use super::{chunks, copy_run, kernels, kernels_reach};
use crate::{
    Result,
    base::{ALIGNMENT, Place},
    driver::{Command, Quirks},
    ops::{
        direct,
        region::{Region, RegionCopy},
    },
    schedule::Recorder,
};

/// Larger fills were reported to hang NVIDIA's OpenCL.
const LARGEST_FILL: usize = 1 << 30;
/// Doubling stops here, so that the source stays in the cache, on a CPU and where copies are cheap
/// to start.
const CACHED_SEED: usize = 8 << 20;

fn suits_a_driver(dst: Place, len: usize, period: usize, quirks: &Quirks) -> bool {
    let wraps = quirks.fills_wrap_at_2_gib && dst.base == 0 && dst.offset + len >= 1 << 31;
    !wraps && period.is_power_of_two() && (dst.address() | len) & (period - 1) == 0
}

pub(in crate::ops) fn fill(
    recorder: &mut Recorder<'_>,
    dst: Region<'_>,
    pattern: &[u8],
) -> Result<()> {
    let (device, len, period) = (dst.device, dst.len(), pattern.len());
    let (info, tuning) = (device.info(), &device.tuning);
    let driver_takes_it = period <= info.longest_fill
        && ((info.fills_anywhere && period.is_power_of_two())
            || suits_a_driver(dst.place, len, period, &info.quirks));
    // A driver's own fill starts sooner than the other ways, which only long fills make up for.
    let long =
        if tuning.shares_ram { 2 * CACHED_SEED } else { tuning.kernel_from.saturating_mul(16) };
    let driver_is_best = driver_takes_it && (len < long || info.fast_fills.contains(&period));
    // A driver that fills slowly copies from the cache faster than a kernel stores.
    let prefers_copies = info.quirks.slow_copies && tuning.shares_ram && len >= long;
    let by_kernel = !driver_is_best
        && !prefers_copies
        && period <= kernels::LONGEST_PATTERN
        && (!tuning.shares_ram || len >= tuning.kernel_from)
        && kernels_reach(device, &[*dst]);
    if !driver_is_best && !by_kernel && (prefers_copies || !driver_takes_it) {
        return double(recorder, dst, pattern);
    }
    chunks(len, LARGEST_FILL / period * period, false).try_for_each(|chunk| {
        let (is_last, dst) = (chunk.end == len, dst.slice(chunk));
        if by_kernel {
            return kernels::fill(recorder, dst, pattern);
        }
        recorder.submit_on(
            &[dst],
            Command::Fill { dst: dst.place, len: dst.len(), pattern },
            is_last,
        )
    })
}

/// Uploads some whole patterns, then copies what is written over what is not.
fn double(recorder: &mut Recorder<'_>, dst: Region<'_>, pattern: &[u8]) -> Result<()> {
    let (device, len) = (dst.device, dst.len());
    let (tuning, copies_are_cheap) = (&device.tuning, device.info().copies_runs);
    let seed_len = if copies_are_cheap { tuning.small_up_to } else { tuning.kernel_from };
    // Some drivers copy ten times slower unless the offsets and the length are aligned.
    let alignment = if pattern.len() <= kernels::LONGEST_PATTERN { ALIGNMENT } else { 1 };
    let head = dst.place.address().wrapping_neg() % alignment;
    let mut source = seed_len.max(1).next_multiple_of(pattern.len() * alignment);
    let mut done = len.min(head + source);
    let seed = recorder.host_scratch(device, done)?;
    direct::fill_piece(seed, pattern);
    copy_run(recorder, device, &RegionCopy::run([dst, seed], done), false)?;
    while done < len {
        // Where the bytes that are due now were first written.
        let from = head + (done - head) % source;
        let step = (head + source - from).min(len - done);
        let step = if step < alignment { step } else { step - step % alignment };
        copy_run(
            recorder,
            device,
            &RegionCopy::run([dst.skip(done), dst.skip(from)], step),
            false,
        )?;
        done += step;
        let may_grow = source < CACHED_SEED || !(tuning.shares_ram || copies_are_cheap);
        if may_grow && done - head == 2 * source {
            source *= 2;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    /// CPU drivers get these right, so only a card would show the rule's absence otherwise.
    #[test]
    fn a_driver_that_wraps_fills_no_buffer_past_2_gib() {
        const GIB: usize = 1 << 30;
        let quirks = Quirks { fills_wrap_at_2_gib: true, ..Quirks::default() };
        let suits = |place: Place, offset, len| suits_a_driver(place.add(offset), len, 1, &quirks);
        let buffer = Place::of_object(Kind::OpenCl, 64);
        assert!(suits(buffer, GIB, 64) && suits(Place::new(Kind::SvmCoarse, 64), 3 * GIB, 64));
        assert!(!suits(buffer, 2 * GIB - 64, 128) && !suits(buffer, 3 * GIB, 64));
    }
}
