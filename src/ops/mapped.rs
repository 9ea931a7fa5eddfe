//! The host's use of a device's memory: through a map that lasts for one operation, or through an
//! aperture, which is a lasting one.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    direct,
    region::{Location, Region, RegionCopy},
    staged,
};
use crate::{
    Result,
    base::Place,
    cpu::Stores,
    device::Tuning,
    driver::MapMode,
    layout::{Role, Window},
    schedule::DriverMap,
};

/// Maps each end of `window` that maps freely, and calls `work` with RAM in its place. `work` must
/// keep to the bytes that the window names.
pub(super) fn with_maps<const N: usize>(
    ends: [(Region<'_>, Role); N],
    window: &Window<'_>,
    work: impl FnOnce([Region<'_>; N]) -> Result<()>,
) -> Result<()> {
    let mut regions = ends.map(|(region, _)| region);
    // Regions in one allocation share a map, since a writable one may not overlap another.
    let mut maps = SmallVec::<[(Region<'_>, Range<usize>, MapMode); 2]>::new();
    for (region, role) in ends.into_iter().filter(|(region, _)| region.maps_freely()) {
        let used = region.slice(window.span(role));
        let span = used.place.offset..used.place.offset + used.len();
        let mode = match role {
            Role::Src => MapMode::Read,
            Role::Dst if window.dense(role).is_some() => MapMode::Overwrite,
            Role::Dst => MapMode::Modify,
        };
        match maps.iter_mut().find(|(known, ..)| known.distance_from(&region).is_some()) {
            Some((_, known, mode)) => {
                *known = known.start.min(span.start)..known.end.max(span.end);
                *mode = MapMode::Modify;
            }
            None => maps.push((region, span, mode)),
        }
    }
    let mut open = SmallVec::<[_; 2]>::new();
    let mapped = maps.into_iter().try_for_each(|(first, span, mode)| {
        let at = Place { offset: span.start, ..first.place };
        // SAFETY: the span is within the allocation, which counts as one range at the gate.
        let map = unsafe { first.device.connection.map(at, span.len(), mode) }?;
        for region in regions.iter_mut().filter(|region| region.distance_from(&first).is_some()) {
            let start = map.address_of(region.place);
            // SAFETY: these are the region's own bytes, which stay mapped until `work` has ended.
            *region = unsafe { Region::new(Location::ram(start, true), region.len()) };
        }
        open.push(map);
        Ok(())
    });
    let outcome = mapped.and_then(|()| work(regions));
    open.into_iter().map(DriverMap::close).fold(outcome, Result::and)
}

/// One end is resident, and the other is of a kind that has apertures.
pub(super) fn copy_through_aperture(copy: &RegionCopy<'_>, tuning: &Tuning) -> Result<()> {
    let role = if copy.ends()[0].is_resident() { Role::Src } else { Role::Dst };
    let (own, other) = (copy.ends()[role as usize], copy.ends()[role.other() as usize]);
    own.device.connection.check()?;
    // SAFETY: a region's place is live.
    let Some(address) = (unsafe { own.device.connection.driver().aperture(own.place) }) else {
        return staged::copy(copy);
    };
    // SAFETY: these are the region's own bytes, which stay mapped for as long as they live.
    let mapped = unsafe { Region::new(Location::ram(address, true), own.len()) };
    let copy = RegionCopy::new(role.pair(mapped, other), copy.window().clone());
    match own.device.tuning.shares_ram {
        true => direct::copy(&copy, tuning),
        // Streaming ends with the fence that empties this core's write-combining buffers.
        false if role == Role::Dst => direct::copy_piece(&copy, Stores::Streaming),
        false => direct::copy_piece(&copy, Stores::Cached),
    }
    Ok(())
}
