//! The router: it gathers the facts about a copy, has it [planned](super::plan), and runs the plan.
#![forbid(unsafe_code)]

use std::fmt;

use super::{
    direct, mapped, native, peers,
    plan::{self, End, Facts, Plan},
    region::{Location, RegionCopy},
    shared, staged,
};
use crate::{
    Domain, Result,
    base::Place,
    cpu::copiers,
    device::{Device, Tuning},
    layout::{Role, Window},
};

/// How a transfer travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The host sees both ends, and copies with its own cores.
    Direct,
    /// One driver does it all, by its own calls or by a kernel.
    Native,
    /// Through pinned memory. A large transfer goes in chunks, so that filling and draining overlap.
    Staged,
    /// Between two APIs of one card, through memory on the card that both see. The first such copy
    /// tests that. It is staged instead if the test fails, or while other copies have that memory.
    Shared,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Route::Direct => "direct",
            Route::Native => "native",
            Route::Staged => "staged",
            Route::Shared => "shared",
        })
    }
}

/// The device whose driver and thresholds a copy depends on.
pub(super) fn device_of<'a>([dst, src]: [Location<'a>; 2]) -> &'a Device {
    let is_source = dst.is_resident() || (src.maps_freely() && !dst.maps_freely());
    if is_source { src.device } else { dst.device }
}

pub(super) fn plan_for(
    ends @ [dst, src]: [Location<'_>; 2],
    window: &Window<'_>,
    are_peers: impl Fn(&Device, &Device) -> bool,
) -> Plan {
    if dst.is_resident() && src.is_resident() {
        return Plan::Direct;
    }
    let device = device_of(ends);
    let describe = |end: Location<'_>| match end.is_resident() {
        true if end.is_pinned_for(device) => {
            End::Pinned { kernel_reach: end.is_reached_by_kernels_of(device) }
        }
        true => End::Ram,
        false if end.maps_freely() => End::Mappable,
        false => End::Device,
    };
    let (described, [to, from]) = (ends.map(describe), ends.map(|end| end.place_for(device).kind));
    let joins_devices =
        described == [End::Device; 2] && window.is_flat() && !dst.device.is(src.device);
    let could_be_peers = joins_devices && !dst.is_shareable && !src.is_shareable;
    let overlaps = |distance: isize| window.is_flat() && distance.unsigned_abs() < window.len();
    let facts = Facts {
        ends: described,
        is_within_reach: dst.device.is(src.device)
            || (could_be_peers && are_peers(dst.device, src.device)),
        shares_scratch: joins_devices && shared::is_expected(ends, window.len()),
        driver_copies: device.connection.driver().copies(to, from),
        has_aperture: ends.iter().any(|end| end.info.has_aperture && !end.is_shareable),
        driver_takes_rows: native::driver_takes_rows(ends, device, window.layout),
        overlaps: dst.distance_from(&src).is_some_and(overlaps),
        ram_copies: device.info().ram_copies,
        threads: device.tuning.threads_for(window.cost()),
    };
    plan::plan(&facts, window, &device.tuning)
}

/// Carries out a copy to its end, by the best route. `tuning` is for the host's cores.
pub(super) fn copy(copy: &RegionCopy<'_>, tuning: &Tuning) -> Result<()> {
    let window = copy.window();
    match plan_for(copy.locations(), window, peers::are_proven) {
        Plan::Direct => direct::copy(copy, tuning),
        Plan::Shared => shared::copy(copy)?,
        Plan::Native => {
            let device = device_of(copy.locations());
            native::run(device, copy)?;
            if copy.len() >= device.tuning.stage_from {
                copiers::note_job_end();
            }
        }
        Plan::Staged => staged::copy(copy)?,
        Plan::Aperture => mapped::copy_through_aperture(copy, tuning)?,
        Plan::Mapped => {
            let ends = [Role::Dst, Role::Src].map(|role| (copy.ends()[role as usize], role));
            mapped::with_maps(ends, window, |ends| {
                self::copy(&RegionCopy::new(ends, window.clone()), tuning)
            })?;
        }
    }
    Ok(())
}

/// The route that [`copy`] would take. Unlike that, it enables no access between devices.
pub(super) fn route(ends: [Location<'_>; 2], window: &Window<'_>) -> Route {
    match plan_for(ends, window, peers::are_expected) {
        Plan::Direct | Plan::Aperture => Route::Direct,
        Plan::Mapped => route(
            ends.map(|end| if end.maps_freely() { Location::ram(0, true) } else { end }),
            window,
        ),
        Plan::Native => Route::Native,
        Plan::Shared => Route::Shared,
        Plan::Staged => Route::Staged,
    }
}

pub(crate) fn route_between(dst: &Domain, src: &Domain, len: usize) -> Route {
    if dst.device().connection.check().and(src.device().connection.check()).is_err() {
        return Route::Staged;
    }
    // Two allocations, which are never looked at.
    let ends = [(dst, 1), (src, 2)]
        .map(|(domain, base)| Location::new(domain, Place::new(domain.kind(), base)));
    route(ends, &Window::flat(len))
}
