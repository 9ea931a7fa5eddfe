//! Copies through pinned memory: between the host and a device, or between two devices.
#![forbid(unsafe_code)]

use std::time::Instant;

use super::{
    native,
    pipeline::{self, Pipelined},
    region::{Location, RegionCopy},
    relay, route,
};
use crate::{
    Result,
    cpu::Stores,
    device::{Ring, upload_trials},
    driver::RamCopies,
    layout::Role,
};

/// How the cores should store a copy that is not a trial. With company, it is part of a long one,
/// in which the cores run far ahead of the engine.
pub(super) fn stores_for(copy: &RegionCopy<'_>, host: Role, has_company: bool) -> Stores {
    let device = copy.ends()[host.other() as usize].device;
    match host {
        Role::Src if copy.len() >= upload_trials::WORTH_TRYING_FROM => {
            device.upload_trials.leader()
        }
        Role::Src if has_company => Stores::Cached,
        Role::Dst if copy.len() < device.tuning.streaming_out_from && !has_company => {
            Stores::Cached
        }
        // A copy engine is slow on lines that are still in a core's own cache.
        _ => Stores::Streaming,
    }
}

/// At least one end is not resident.
pub(super) fn copy(copy: &RegionCopy<'_>) -> Result<()> {
    let is_resident = |&role: &Role| copy.ends()[role as usize].is_resident();
    let Some(host) = [Role::Dst, Role::Src].into_iter().find(is_resident) else {
        return between_devices(copy);
    };
    let (device, window) = (route::device_of(copy.locations()), copy.window());
    let (len, tuning) = (copy.len(), &device.tuning);
    let by_cores = |stores| Pipelined::copy(copy.clone(), Some(host.other()), stores, tuning);
    if window.cost() < tuning.stage_from
        && let Some(outcome) = by_cores(Stores::Cached).in_one_chunk()
    {
        return outcome;
    }
    let ring = Ring::pinned(device);
    if ring.is_none()
        && window.layout.runs() <= tuning.few_runs
        && device.info().ram_copies != RamCopies::Never
    {
        // An unpinned ring would only add a copy to the driver's own staging.
        return native::run(device, copy);
    }
    let is_trial = host == Role::Src && len >= upload_trials::WORTH_TRYING_FROM && window.is_flat();
    let stores =
        if is_trial { device.upload_trials.choose() } else { stores_for(copy, host, false) };
    let start = Instant::now();
    pipeline::run(by_cores(stores), ring)?;
    if is_trial {
        device.upload_trials.note(stores, len, start.elapsed());
    }
    Ok(())
}

fn between_devices(copy: &RegionCopy<'_>) -> Result<()> {
    let [dst, src] = copy.ends();
    // The ring comes from the driver that has most need of it, and is lent to the other.
    let need = |Location { device, .. }: Location<'_>| {
        let info = device.info();
        (info.ram_copies == RamCopies::Never, !device.tuning.shares_ram, !info.import_pins)
    };
    let [owner, guest] = if need(*dst) >= need(*src) { [dst, src] } else { [src, dst] };
    let [owner, guest] = [owner.device, guest.device];
    let mut ring = Ring::pinned(owner).map_or_else(|| Ring::spare(owner), Ok)?;
    if guest.info().pins_by_address() && !owner.info().pins_for(guest.info()) {
        ring.share_with(&guest.connection);
    }
    let room = ring.region(owner);
    if guest.info().ram_copies == RamCopies::Never
        || !(guest.info().import_pins || guest.tuning.shares_ram)
    {
        // The guest cannot pin this ring. It needs one of its own, so the cores have to take part.
        let chunks = (0..copy.len()).step_by(room.len());
        let parts = chunks.map(|start| copy.part(start..copy.len().min(start + room.len())));
        let mut halves = parts.flat_map(|part| part.via(room));
        return halves.try_for_each(|half| route::copy(&half, &owner.tuning));
    }
    // The devices overlap for all but the first chunk and the last, so there are many.
    let size = (copy.len() / 16).next_power_of_two().max(owner.tuning.smallest_chunk);
    let size = size.min(room.len().div_ceil(4)).min(native::largest_chunk(copy.window()));
    let starts = (0..=room.len() - size).step_by(size).take(4);
    relay::copy(copy, &starts.map(|start| [room.slice(start..start + size); 2]).collect::<Vec<_>>())
}
