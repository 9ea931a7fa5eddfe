//! Copying a borrowed source, so that a queued call can return before its transfer has run.

use super::Transfer;
use crate::{
    cpu::Stores,
    layout::Role,
    ops::{
        Endpoint, direct,
        endpoint::Backing,
        region::{Location, RegionCopy},
    },
    schedule::{Connection, Detach, Timeline},
};

impl Transfer<'_> {
    /// Pinned memory to stand in for the host's end, if that lets a stream take the transfer.
    pub(crate) fn pinned_stand_in(&self, connection: &Connection) -> Option<Endpoint<'static>> {
        let (domain, len) = (self.domain(), self.len());
        let device = domain.device();
        let is_on_device =
            |end: &Endpoint<'_>| end.belongs_to(connection) && !end.location().is_resident();
        let applies =
            (1..=device.tuning.detach_up_to).contains(&len) && self.ends.iter().any(is_on_device);
        let scratch =
            (applies && connection.check().is_ok()).then(|| device.pinned_scratch(len))?;
        Some(Endpoint::scratch(domain.sibling(device.pinned_slot), scratch.ok()?))
    }

    /// Copies a source in RAM to `room`, which is new and takes its place.
    fn replace_source(&mut self, room: Endpoint<'static>, is_queue_busy: impl FnOnce() -> bool) {
        let (to, from) = (room.own_region(), self.ends[1].own_region());
        let (copy, tuning) =
            (RegionCopy::new([to, from], self.layout.whole().packing(Role::Dst)), self.tuning());
        // Copiers speed up a series of writes to a card. A lone one is over before they wake.
        match !tuning.shares_ram && copy.window().cost() >= tuning.stage_from && is_queue_busy() {
            true => direct::copy_in_parallel(&copy, Stores::Streaming, tuning),
            false => direct::copy_piece(&copy, Stores::Cached),
        }
        self.layout.pack(Role::Src);
        self.ends[1] = room;
    }

    /// Copies a source in RAM, if that lets the stream of `timeline` take the transfer, and the
    /// caller cannot simply do it now.
    pub(crate) fn pin_source(&mut self, timeline: &Timeline) {
        if !(self.is_short_write_to_aperture() && timeline.is_idle())
            && let Some(room) = self.pinned_stand_in(&timeline.connection)
        {
            self.replace_source(room, || !timeline.is_idle());
        }
    }

    /// Copies the source to ordinary RAM, if `urgency` and the budget allow. Says whether it did.
    pub(super) fn copy_source(&mut self, urgency: Detach) -> bool {
        let (device, len) = (self.domain().device(), self.len());
        let reservation = match urgency {
            Detach::Required => Some(device.rings.force_reserve(len)),
            // It needs no device, and so cannot wait for one that other queues keep busy.
            Detach::Ready if self.locations().iter().all(Location::is_resident) => None,
            _ if len > device.tuning.detach_up_to => None,
            _ => device.rings.reserve(len),
        };
        let Some(Ok(mut room)) = reservation.map(|it| Endpoint::temporary(len, it)) else {
            return false;
        };
        room.backing = Backing::Ram { role: Role::Src, owner: room.owner() };
        self.replace_source(room, || true);
        self.is_detached = true;
        true
    }
}
