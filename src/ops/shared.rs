//! Copies between two APIs of one card, through scratch memory that both see.
//!
//! One API fills buffers while the other drains them. A card switches between APIs slowly, so the
//! buffers are large, and each API is given all the work that is ready for it.
//!
//! Not every such import is promised by a specification, so each pair is probed before its first
//! copy.

use super::{
    in_flight::InFlight,
    native,
    probe::{self, PROBE_LEN, Verdicts},
    region::{Location, Region, RegionCopy},
    staged,
};
use crate::{
    Error, Result,
    base::Backoff,
    device::{Device, SharedScratch},
    layout::Role,
};

static VERDICTS: Verdicts = Verdicts::new();

/// Whether a flat copy would take this route, as far as is known. It probes nothing.
pub(super) fn is_expected(ends: [Location<'_>; 2], len: usize) -> bool {
    let devices = ends.map(|end| end.device);
    ends.iter().all(|end| len >= end.device.tuning.shared_from)
        && ends.iter().all(|end| end.info.kind == end.device.info().api)
        && SharedScratch::roles(devices).is_some()
        && SharedScratch::len_for(devices).is_some()
        && VERDICTS.of(devices).is_none_or(|verdict| verdict.is_ok())
}

/// A flat copy. It is staged if the probe fails, or if other copies have all the buffers.
pub(super) fn copy(copy: &RegionCopy<'_>) -> Result<()> {
    let devices = copy.ends().map(|end| end.device);
    let Ok(buffers) = proven_buffers(devices, copy.len()) else { return staged::copy(copy) };
    run(copy, &buffers)?;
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
    let verdict = VERDICTS.of(devices).transpose()?;
    let mut first = SharedScratch::take(roles, size, true);
    if verdict.is_none() {
        first = first.and_then(|buffer| probe(devices, &buffer).map(|()| buffer));
        // A lack of memory or of descriptors may pass, so the next copy tries again.
        if !matches!(first, Err(Error::OutOfMemory { .. } | Error::Io { .. })) {
            VERDICTS.record(devices, first.as_ref().map(drop).map_err(Error::clone));
        }
    }
    let mut buffers = vec![first?];
    let more = 1..len.div_ceil(size).min(SharedScratch::MAX_IN_USE);
    buffers.extend(more.map_while(|_| SharedScratch::take(roles, size, false).ok()));
    Ok(buffers)
}

/// The buffer must outlive the work on the result, and the other device must have none on it.
unsafe fn region_of<'a>(buffer: &SharedScratch, device: &'a Device) -> Region<'a> {
    let at = Location { is_shareable: true, ..Location::in_slot(device, 0, buffer.place(device)) };
    // SAFETY: the caller's conditions.
    unsafe { Region::new(at, buffer.len) }
}

/// Has each device read what the other wrote.
#[cold]
fn probe([a, b]: [&Device; 2], buffer: &SharedScratch) -> Result<()> {
    let tail = buffer.len.saturating_sub(PROBE_LEN);
    for [writer, reader] in [[a, b], [b, a]] {
        // SAFETY: each of the probe's copies ends before the next starts.
        let [written, read] = [writer, reader].map(|device| unsafe { region_of(buffer, device) });
        if !probe::arrives(written.skip(tail), read.skip(tail), || Ok(()))? {
            let [writer, reader] = [writer, reader].map(|device| &device.connection.name);
            return Err(Error::unsupported(format!("{reader} did not see what {writer} wrote")));
        }
    }
    Ok(())
}

fn run(copy: &RegionCopy<'_>, buffers: &[SharedScratch]) -> Result<()> {
    let chunks = copy.len().div_ceil(buffers[0].len);
    let mut fill = Stage::new(copy, Role::Src, buffers)?;
    let mut drain = Stage::new(copy, Role::Dst, buffers)?;
    let (mut positions, mut backoff) = ((0, 0), Backoff::alert());
    while positions.1 < chunks {
        // SAFETY: a chunk is filled once its buffer is drained, and drained once it is filled.
        let now = unsafe {
            let filled = fill.advance(chunks.min(positions.1 + buffers.len()))?;
            (filled, drain.advance(filled)?)
        };
        if now == positions {
            backoff.wait();
        } else {
            (positions, backoff) = (now, Backoff::alert());
        }
    }
    Ok(())
}

/// One device's half of the copy. Chunk `n` goes through buffer `n % buffers.len()`.
struct Stage<'a> {
    copy: &'a RegionCopy<'a>,
    /// The role of the device's own end.
    role: Role,
    buffers: &'a [SharedScratch],
    in_flight: InFlight<'a>,
    submitted: usize,
}

impl<'a> Stage<'a> {
    fn new(copy: &'a RegionCopy<'a>, role: Role, buffers: &'a [SharedScratch]) -> Result<Self> {
        let in_flight = InFlight::new(copy.ends()[role as usize].device)?;
        Ok(Self { copy, role, buffers, in_flight, submitted: 0 })
    }

    /// Starts the chunks before `limit`, whose buffers the other device must have done with, and
    /// returns how many have finished.
    unsafe fn advance(&mut self, limit: usize) -> Result<usize> {
        let device = self.copy.ends()[self.role as usize].device;
        for chunk in self.submitted..limit {
            let buffer = &self.buffers[chunk % self.buffers.len()];
            let range = chunk * buffer.len..self.copy.len().min((chunk + 1) * buffer.len);
            // SAFETY: the caller's condition. Dropping the stage waits for its work.
            let room = unsafe { region_of(buffer, device) };
            let half = self.copy.part(range).replacing(self.role.other(), room);
            self.in_flight.submit(chunk, |recorder| native::copy(recorder, device, &half))?;
            self.submitted = chunk + 1;
        }
        Ok(self.in_flight.oldest()?.unwrap_or(self.submitted))
    }
}
