//! The library's own memory, as regions for the one operation that it is lent to.

use std::sync::Arc;

use super::region::{Location, Region};
use crate::{
    Kind, Result,
    base::Place,
    device::{Device, Ring, pool::Scratch},
    schedule::Recorder,
};

/// Host memory that `device` has pinned, or else ordinary RAM.
pub(super) fn host_location(device: &Device, place: Place) -> Location<'_> {
    match place.kind {
        Kind::Host => Location::ram(place.address(), false),
        _ => Location::in_slot(device, device.pinned_slot, place),
    }
}

impl Scratch {
    fn location<'a>(&self, device: &'a Device) -> Location<'a> {
        Location {
            is_shareable: self.is_shared(),
            ..Location::in_slot(device, self.slot(), self.place())
        }
    }

    /// The memory, for a call that waits for its work. It was taken from `device`.
    pub(super) fn region<'a>(&'a self, device: &'a Device) -> Region<'a> {
        // SAFETY: it holds that many bytes, and is lent to one operation.
        unsafe { Region::new(self.location(device), self.len()) }
    }
}

impl Ring<'_> {
    /// As [`Scratch::region`].
    pub(super) fn region<'a>(&'a self, device: &'a Device) -> Region<'a> {
        // SAFETY: as above.
        unsafe { Region::new(host_location(device, self.place), self.len) }
    }
}

impl Recorder<'_> {
    /// Notes the ends of a copy, in case its own end can never be known.
    pub(super) fn uses(&mut self, ends: [Location<'_>; 2]) {
        for end in ends {
            if end.is_resident() || !Arc::ptr_eq(&end.device.connection, self.connection()) {
                self.note_foreign(end.place.id(), end.is_lent);
            }
        }
    }

    /// Holds scratch memory of `device` until the work ends.
    pub(super) fn keep<'d>(&mut self, device: &'d Device, scratch: Scratch) -> Region<'d> {
        let (at, len) = (scratch.location(device), scratch.len());
        self.hold([Arc::new(scratch) as _]);
        // SAFETY: the memory was taken for this work, which now holds it until it has ended.
        unsafe { Region::new(at, len) }
    }

    /// Plain device memory until the work ends, if there is room.
    pub(super) fn device_scratch<'d>(&mut self, on: &'d Device, len: usize) -> Option<Region<'d>> {
        Some(self.keep(on, on.plain_scratch(len).ok()?))
    }

    /// Host memory until the work ends: pinned if there is room.
    pub(super) fn host_scratch<'d>(&mut self, on: &'d Device, len: usize) -> Result<Region<'d>> {
        if let Ok(scratch) = on.pinned_scratch(len) {
            return Ok(self.keep(on, scratch));
        }
        self.note_shortage();
        let memory = on.spare_host_memory(len)?;
        let at = host_location(on, memory.place);
        self.hold([Arc::new(memory) as _]);
        // SAFETY: as in `keep`.
        Ok(unsafe { Region::new(at, len) })
    }
}
