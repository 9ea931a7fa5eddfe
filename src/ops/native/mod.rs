//! Copies and fills as commands for one device. Each end is memory of that device, of a peer, or
//! resident.

mod fill;
mod kernels;
mod shape;
mod shift;

pub(super) use fill::fill;
pub(super) use shape::driver_takes_rows;
pub(super) use shift::Bounce;

use std::ops::Range;

use super::region::{Location, Region, RegionCopy};
use crate::{
    Kind, Result, base::Place, device::Device, driver::Command, layout::Window, schedule::Recorder,
};

impl Recorder<'_> {
    /// As [`Recorder::submit`], for a command that keeps within `regions`. Any other is a panic.
    pub(super) fn submit_on(
        &mut self,
        regions: &[Region<'_>],
        command: Command<'_>,
        is_last: bool,
    ) -> Result<()> {
        assert!(command.touches_only(|at, len| regions.iter().any(|it| it.contains(at, len))));
        // SAFETY: its bytes are those of regions, which are the operation's until its work has ended.
        unsafe { self.submit(command, is_last) }
    }
}

/// How much of a shape may go in one copy, so that its table of runs stays small.
pub(super) fn largest_chunk(window: &Window<'_>) -> usize {
    window.mean_run().saturating_mul(1 << 16)
}

/// Carries out a copy on a stream of its own, and waits for it.
pub(super) fn run(device: &Device, job: &RegionCopy<'_>) -> Result<()> {
    Recorder::run(&device.connection, |recorder| copy(recorder, device, job))
}

pub(super) fn copy(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
) -> Result<()> {
    recorder.uses(copy.locations());
    match copy.overlap() {
        Some(distance) => shift::shift(recorder, device, copy, distance),
        None if copy.window().is_flat() => copy_run(recorder, device, copy, true),
        None => shape::copy(recorder, device, copy),
    }
}

fn kernels_reach(device: &Device, ends: &[Location<'_>]) -> bool {
    ends.iter().all(|end| end.is_reached_by_kernels_of(device)) && device.has_helpers()
}

/// Whether neither the driver nor a kernel joins two ends on the device, so that the host must.
pub(super) fn goes_by_host(device: &Device, ends: [Location<'_>; 2]) -> bool {
    let [dst, src] = ends.map(|end| end.place_for(device).kind);
    dst != src && !device.connection.driver().copies(dst, src) && !kernels_reach(device, &ends)
}

/// A flat copy that does not overlap itself.
fn copy_run(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
    is_last: bool,
) -> Result<()> {
    let (ends, len) = (copy.locations(), copy.len());
    let [dst, src] = ends.map(|end| end.place_for(device));
    // A card's own copy is slow at odd offsets.
    let prefers_kernel = len >= device.tuning.kernel_from
        && !device.tuning.shares_ram
        && !(dst.offset | src.offset).is_multiple_of(16)
        && !ends.iter().any(Location::is_resident);
    let driver_copies = device.connection.driver().copies(dst.kind, src.kind);
    if (prefers_kernel || !driver_copies) && kernels_reach(device, &ends) {
        return kernels::copy(recorder, device, copy);
    }
    if !driver_copies {
        let via = recorder.host_scratch(device, len.min(device.tuning.bounce))?;
        return bounce(recorder, device, copy, via, false);
    }
    recorder.submit_on(&copy.ends(), Command::Copy { dst, src, len }, is_last)
}

/// The chunks of `0..len`.
fn chunks(len: usize, size: usize, backwards: bool) -> impl Iterator<Item = Range<usize>> {
    let count = len.div_ceil(size);
    let starts =
        (0..count).map(move |index| if backwards { count - 1 - index } else { index } * size);
    starts.map(move |start| start..start + size.min(len - start))
}

/// Whether scratch memory is ordinary RAM, and the driver may read it out of stream order. On a
/// device that shares RAM, even the scratch memory in the pinned slot is ordinary.
fn is_read_early(device: &Device, scratch: Place) -> bool {
    scratch.kind == Kind::Host && device.info().quirks.reads_ram_early
}

/// Makes a flat copy through `via`, a chunk at a time.
fn bounce(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
    via: Region<'_>,
    backwards: bool,
) -> Result<()> {
    chunks(copy.len(), via.len(), backwards).try_for_each(|chunk| {
        let [there, back] = copy.part(chunk).via(via);
        copy_run(recorder, device, &there, false)?;
        if (via.is_resident() && !via.info.pinned) || is_read_early(device, via.place) {
            // A driver may take its copy of ordinary RAM at the call, and not in stream order.
            recorder.wait()?;
        }
        copy_run(recorder, device, &back, false)
    })
}
