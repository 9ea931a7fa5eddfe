//! The stage that a device works: few, large transfers between the ring and its memory.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::Job;
use crate::{
    Result,
    device::{Device, Ring},
    layout::Role,
    ops::{native, region::Region, scratch::host_location},
    schedule::{Chunks, Recorder},
};

/// Enough to keep the engine busy. More would only make the chunks smaller.
const MAX_IN_FLIGHT: usize = 3;

pub(super) struct Engine<'a> {
    pub(super) device: &'a Device,
    /// The role of the device's memory.
    pub(super) role: Role,
    /// It waits for its work when it drops, so it comes before the ring.
    chunks: Chunks,
    ring: Ring<'a>,
    /// The ring's memory, which the cores must have left before the engine drops.
    pub(super) room: Region<'a>,
    /// The jobs that are not wholly submitted.
    pub(super) waiting: VecDeque<Arc<Job<'a>>>,
    pub(super) origin: usize,
    submitted: usize,
}

impl<'a> Engine<'a> {
    pub(super) fn new(device: &'a Device, role: Role, ring: Ring<'a>) -> Result<Self> {
        // A copy engine slows to half on lines that a core has just read, so a download starts
        // where the last one ended.
        let origin = if role == Role::Src { ring.position() } else { 0 };
        let (chunks, waiting) = (Chunks::new(&device.connection)?, VecDeque::new());
        // SAFETY: the ring is lent to this pipeline, whose two stages drop before it.
        let room = unsafe { Region::new(host_location(device, ring.place), ring.len) };
        Ok(Self { device, role, chunks, ring, room, waiting, origin, submitted: origin })
    }

    /// How much of `available` to submit now.
    fn next_chunk(&self, available: usize) -> usize {
        let (Some(first), Some(last)) = (self.waiting.front(), self.waiting.back()) else {
            return 0;
        };
        let (left, ring, tuning) =
            (last.positions.end - self.submitted, self.ring.len, &self.device.tuning);
        let mut largest = tuning.largest_chunk.min(ring / 4).max(1);
        if first.transfer.window.dense(self.role).is_none() {
            largest = largest.div_ceil(2).min(native::largest_chunk(&first.transfer.window));
        }
        let smallest = tuning.smallest_chunk.min(largest);
        let max = largest.min(left).min(ring - self.submitted % ring);
        let (min, max) = match self.role {
            // A driver's first call after a pause is slow, so it is made while the copiers wake.
            Role::Dst if self.submitted == self.origin => (1, max),
            // Whatever is ready goes when the engine is about to run dry.
            Role::Dst if self.chunks.len() < 2 => (smallest.min(max), max),
            Role::Dst => (max, max),
            // Small at first, so that the other stage starts early, and last, so that it ends early.
            Role::Src => {
                let size =
                    ((self.submitted - self.origin).min(left / 2) / smallest).max(1) * smallest;
                (size.min(max), size.min(max))
            }
        };
        if available >= min { available.min(max) } else { 0 }
    }

    fn submit(&mut self, chunk: Range<usize>) -> Result<()> {
        let within_chunk = |job: &Arc<Job<'a>>| {
            let Range { start: first, end: last } = job.positions;
            let (start, end) = (first.max(chunk.start), last.min(chunk.end));
            job.transfer
                .on_device(start - first..end - first, self.room.skip(start % self.ring.len))
        };
        let jobs = self.waiting.iter().take_while(|job| job.positions.start < chunk.end);
        let mut copies: Vec<_> = jobs.map(within_chunk).collect();
        // A short copy between long ones pauses the link for microseconds, so those go together.
        copies.sort_by_key(|copy| copy.len() > self.device.tuning.small_up_to);
        self.submitted = chunk.end;
        while self.waiting.front().is_some_and(|job| job.positions.end <= chunk.end) {
            self.waiting.pop_front();
        }
        let Some((last, others)) = copies.split_last() else { return Ok(()) };
        let record = |recorder: &mut Recorder<'_>, copy| native::copy(recorder, self.device, copy);
        self.chunks.submit(chunk.start, |recorder| {
            recorder.in_a_row(|recorder| others.iter().try_for_each(|it| record(recorder, it)))?;
            record(recorder, last)
        })
    }

    /// Starts what it can of the positions before `limit`, and returns how far it has finished.
    pub(super) fn advance(&mut self, limit: usize) -> Result<usize> {
        let finished = self.chunks.oldest()?.unwrap_or(self.submitted);
        while self.chunks.len() < MAX_IN_FLIGHT
            && let len @ 1.. = self.next_chunk(limit - self.submitted)
        {
            self.submit(self.submitted..self.submitted + len)?;
        }
        if self.role == Role::Src {
            self.ring.set_position(finished);
        }
        Ok(finished)
    }
}
