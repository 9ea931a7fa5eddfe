//! Staged transfers: one stage fills a pinned ring while another drains it.
//!
//! A stage is the host's [cores](cores) or a device's copy [engine](engine). Positions count bytes
//! in packed order, and position `p` lies at `p % ring.len()`. One thread drives both stages, and
//! is the only one to call a driver.

mod cores;
mod engine;
mod group;
mod pipeline;

use std::time::Instant;

use engine::Engine;
pub(super) use group::join;
pub(super) use pipeline::{Pipeline, StagedTransfer};

use super::{
    direct, native,
    region::{Location, Region, RegionCopy},
    route,
    scratch::host_location,
};
use crate::{
    Result,
    base::Backoff,
    cpu::Stores,
    device::{Device, Ring, upload_trials},
    driver::RamCopies,
    layout::Role,
};

/// The result must not outlive the ring.
unsafe fn region_of<'a>(ring: &Ring<'_>, device: &'a Device) -> Region<'a> {
    // SAFETY: a ring is lent to one transfer, whose engines wait for their work when dropped.
    unsafe { Region::new(host_location(device, ring.place), ring.len) }
}

/// The copy, with the host's cores at the end that has the role `host`.
pub(super) fn by_cores<'a>(
    copy: &RegionCopy<'a>,
    host: Role,
    stores: Stores,
) -> StagedTransfer<'a> {
    let (whole, is_dense) = (copy.clone(), copy.window().dense(host).is_some());
    let written_on_host = match host {
        Role::Dst => copy.addresses(host).unwrap_or(0..usize::MAX),
        Role::Src => 0..0,
    };
    let move_piece = move |range, room: Region<'_>| {
        direct::copy_piece(&whole.part(range).replacing(host.other(), room), stores);
        Ok(())
    };
    StagedTransfer {
        memory: (copy.ends()[host.other() as usize], host.other()),
        window: copy.window().clone(),
        move_piece: Box::new(move_piece),
        // The cores see no runs where their own end is dense.
        cost: if is_dense { copy.len() } else { copy.window().cost() },
        is_parallel: true,
        piece: None,
        written_on_host,
    }
}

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
    if window.cost() < tuning.stage_from
        && let Some(outcome) = by_cores(copy, host, Stores::Cached).in_one_chunk()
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
    Pipeline::run(by_cores(copy, host, stores), ring)?;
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
    // SAFETY: all that uses the region is dropped before the ring.
    let room = unsafe { region_of(&ring, owner) };
    if guest.info().ram_copies == RamCopies::Never
        || !(guest.info().import_pins || guest.tuning.shares_ram)
    {
        // The guest cannot pin this ring. It needs one of its own, so the cores have to take part.
        let chunks = (0..copy.len()).step_by(room.len());
        let parts = chunks.map(|start| copy.part(start..copy.len().min(start + room.len())));
        let mut halves = parts.flat_map(|part| part.via(room));
        return halves.try_for_each(|half| route::copy(&half, &owner.tuning));
    }
    let mut fill = Engine::new((src.device, Role::Src), room, 0)?;
    let mut drain = Engine::new((dst.device, Role::Dst), room, 0)?;
    fill.push(0, src, copy.window());
    drain.push(0, dst, copy.window());
    let (mut positions, mut backoff) = ((0, 0), Backoff::alert());
    while positions.1 < copy.len() {
        let filled = fill.advance(copy.len().min(positions.1 + room.len()))?;
        match (filled, drain.advance(filled)?) {
            now if now == positions => backoff.wait(),
            now => (positions, backoff) = (now, Backoff::alert()),
        }
    }
    Ok(())
}
