//! Copies between two APIs of one card, through scratch memory that both see.
//!
//! A card switches between APIs slowly, so the buffers are large. Not every such import is promised
//! by a specification, so each pair is probed before its first copy.
#![forbid(unsafe_code)]

use super::{
    probe::{self, PROBE_LEN, Verdicts},
    region::{Location, Region, RegionCopy},
    relay, staged,
};
use crate::{
    Error, Result,
    device::{Device, SharedScratch},
};

static VERDICTS: Verdicts = Verdicts::new();

/// Whether a flat copy would take this route, as far as is known. It probes nothing.
pub(super) fn is_expected(ends: [Location<'_>; 2], len: usize) -> bool {
    let devices = ends.map(|end| end.device);
    ends.iter().all(|end| len >= end.device.tuning.shared_from)
        && ends.iter().all(|end| end.info.kind == end.device.info().api)
        && SharedScratch::roles(devices).is_some()
        && SharedScratch::len_for(devices).is_some()
        && !VERDICTS.has_failed(devices)
}

/// A flat copy. It is staged if the probe fails, or if other copies have all the buffers.
pub(super) fn copy(copy: &RegionCopy<'_>) -> Result<()> {
    let devices = copy.ends().map(|end| end.device);
    let Ok(buffers) = proven_buffers(devices, copy.len()) else { return staged::copy(copy) };
    let buffers_seen = buffers.iter().map(|buffer| views(buffer, devices));
    relay::copy(copy, &buffers_seen.collect::<Vec<_>>())?;
    buffers.into_iter().for_each(|buffer| buffer.keep(devices));
    Ok(())
}

/// Probes the route if that has not been done, and says why it cannot be taken.
#[cfg(feature = "testing")]
pub(crate) fn prove(devices: [&Device; 2]) -> Result<()> {
    proven_buffers(devices, 1)?.into_iter().for_each(|buffer| buffer.keep(devices));
    Ok(())
}

/// At least one buffer, and no more than a copy of `len` bytes can use.
fn proven_buffers(devices: [&Device; 2], len: usize) -> Result<Vec<SharedScratch>> {
    let roles = SharedScratch::roles(devices).ok_or_else(|| {
        let [a, b] = devices.map(|device| {
            let (uuid, info) = (device.info().device_uuid, &device.slots[0].info);
            let uuid = uuid.map_or("no UUID".into(), crate::device::uuid_text);
            format!(
                "{} ({uuid}; exports: {}; attaches {:?})",
                info.kind, info.exports, info.attaches
            )
        });
        Error::unsupported(format!("{a} and {b} share no memory"))
    })?;
    let size = SharedScratch::len_for(devices)
        .ok_or_else(|| Error::unsupported("the staging limit is too low"))?;
    let take_first = || SharedScratch::take(roles, size, true);
    VERDICTS.decide(devices, || {
        let buffer = take_first()?;
        probe(views(&buffer, devices)).map(|()| buffer.keep(devices))
    })?;
    let mut buffers = vec![take_first()?];
    let more = 1..len.div_ceil(size).min(SharedScratch::MAX_IN_USE);
    buffers.extend(more.map_while(|_| SharedScratch::take(roles, size, false).ok()));
    Ok(buffers)
}

fn views<'a>(buffer: &'a SharedScratch, devices: [&'a Device; 2]) -> [Region<'a>; 2] {
    devices.map(|device| buffer.view(device).expect("it was taken for these").region(device))
}

/// Has each device read what the other wrote.
#[cold]
fn probe(views: [Region<'_>; 2]) -> Result<()> {
    let [a, b] = views.map(|view| view.skip(view.len().saturating_sub(PROBE_LEN)));
    for [written, read] in [[a, b], [b, a]] {
        if !probe::arrives(written, read, || Ok(()))? {
            let [writer, reader] = [written, read].map(|view| &view.device.connection.name);
            return Err(Error::unsupported(format!("{reader} did not see what {writer} wrote")));
        }
    }
    Ok(())
}
