//! Where a queued transfer runs: on a stream, on the caller's thread or on a worker.

use super::Transfer;
use crate::{
    device::Device,
    layout::Role,
    ops::{
        endpoint::Backing,
        native::{self, Bounce},
        peers,
        plan::Plan,
        region::Location,
        route,
    },
    schedule::{Connection, Cost, Placement},
};

impl Transfer<'_> {
    pub(super) fn place(&self, connection: &Connection) -> Placement {
        let ends = self.locations();
        let device = route::device_of(ends);
        let suits_stream = || {
            std::ptr::eq(&*device.connection, connection)
                && [Role::Dst, Role::Src].into_iter().all(|role| self.suits_stream(role, device))
        };
        match route::plan_for(ends, &self.layout.whole(), peers::are_expected) {
            _ if self.via.is_some() => Placement::Worker,
            Plan::Native if suits_stream() => self.place_natively(ends, device),
            Plan::Direct if self.cost(ends) == Cost::Small => Placement::Caller,
            Plan::Aperture if self.is_short_write_to_aperture() => Placement::Caller,
            _ => Placement::Worker,
        }
    }

    /// Such a write takes less time than its submission would.
    pub(super) fn is_short_write_to_aperture(&self) -> bool {
        let ends @ [dst, src] = self.locations();
        dst.info.has_aperture
            && self.len() > 0
            && src.is_resident()
            && self.cost(ends) == Cost::Small
            && self.ends[0].has_aperture()
    }

    fn cost(&self, ends: [Location<'_>; 2]) -> Cost {
        let stays_on_device = !ends.iter().any(Location::is_resident);
        self.tuning().cost_class(self.layout.whole().cost(), stays_on_device)
    }

    /// Whether the stream of `device` can take one end without holding the caller up, or
    /// hiding a failure from a handle.
    fn suits_stream(&self, role: Role, device: &Device) -> bool {
        let end = &self.ends[role as usize];
        match &end.backing {
            _ if end.belongs_to(&device.connection) => true,
            // A card's driver stages ordinary RAM during the call.
            _ if !device.tuning.shares_ram => false,
            // An owner that is the user's must be dropped as soon as it is done with. So must a
            // large copy of ours, which a stream would hold until somebody polled it.
            Backing::Ram { .. } => self.is_detached && self.len() <= device.tuning.small_up_to,
            Backing::Missing => false,
            Backing::Fresh { owner, .. } => owner.is_some(),
            Backing::Handle(_) | Backing::Scratch(..) => {
                role == Role::Src && end.location().is_resident()
            }
        }
    }

    /// On the stream, unless it would have to pass through ordinary RAM, and so wait there.
    fn place_natively(&self, ends: [Location<'_>; 2], device: &Device) -> Placement {
        let (len, cost) = (self.len(), self.cost(ends));
        match ends[0].distance_from(&ends[1]).filter(|_| self.is_flat()) {
            Some(distance) if Bounce::is_needed(device, len, distance.unsigned_abs()) => {
                let on_stream = |room| Placement::Stream(cost, Some(Box::new(room)));
                Bounce::take(device, ends, len).map_or(Placement::Worker, on_stream)
            }
            None if native::goes_by_host(device, ends) => Placement::Worker,
            _ => Placement::Stream(cost, None),
        }
    }
}
