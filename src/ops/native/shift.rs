//! A `memmove` on a device, whose driver refuses a copy that overlaps itself.
#![forbid(unsafe_code)]

use super::{bounce, chunks, copy_run, is_read_early, kernels_reach};
use crate::{
    Result,
    device::{Device, pool::Scratch},
    ops::region::{Location, RegionCopy},
    schedule::Recorder,
};

/// Scratch memory that a shift goes through, a chunk at a time, without holding its caller up.
pub(in crate::ops) struct Bounce(Scratch);

impl Bounce {
    /// Whether a shift by `gap` would take far more commands without one.
    pub(in crate::ops) fn is_needed(device: &Device, len: usize, gap: usize) -> bool {
        (1..len.min(device.tuning.smallest_bounce()).div_ceil(2)).contains(&gap)
    }

    /// On the device if there is room, and otherwise in pinned memory.
    pub(in crate::ops) fn take(
        device: &Device,
        ends: [Location<'_>; 2],
        len: usize,
    ) -> Option<Self> {
        let size = device.bounce_for(len);
        let stays_on_device =
            device.connection.driver().copies(ends[0].place.kind, device.slots[0].info.kind)
                || (!device.tuning.shares_ram && kernels_reach(device, &ends));
        if stays_on_device && let Ok(scratch) = device.plain_scratch(size) {
            return Some(Self(scratch));
        }
        let scratch = device.pinned_scratch(size).ok()?;
        let needs_waits = is_read_early(device, scratch.place());
        (!needs_waits).then_some(Self(scratch))
    }
}

/// Chunks go in the order that reads each byte before it is overwritten.
pub(super) fn shift(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
    distance: isize,
) -> Result<()> {
    let (gap, backwards) = (distance.unsigned_abs(), distance > 0);
    if gap == 0 {
        return Ok(());
    }
    let (ends, len, size) = (copy.locations(), copy.len(), device.bounce_for(copy.len()));
    let saves_commands = gap < size.div_ceil(2);
    let reserved = recorder.reserved.take().and_then(|any| Some(*any.downcast().ok()?));
    let via = match reserved.or_else(|| saves_commands.then(|| Bounce::take(device, ends, len))?) {
        Some(Bounce(scratch)) => recorder.keep(device, scratch),
        None if Bounce::is_needed(device, len, gap) => recorder.host_scratch(device, size)?,
        // These chunks are too short to overlap themselves.
        None => {
            let mut chunks = chunks(len, gap, backwards);
            return chunks
                .try_for_each(|chunk| copy_run(recorder, device, &copy.part(chunk), false));
        }
    };
    bounce(recorder, device, copy, via, backwards)
}
