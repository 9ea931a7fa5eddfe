//! The pipeline between a device's memory and the host's cores.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    cores::{Cores, Job, MovePiece},
    engine::Engine,
    region_of,
};
use crate::{
    Result,
    base::{backoff::Backoff, memory::ALIGNMENT},
    device::{Device, Ring},
    layout::{Role, Window},
    ops::{
        native,
        region::{Region, RegionCopy},
    },
};

/// How many pieces may wait for a copier. Small transfers are one piece each.
const MAX_PIECES: usize = 512;

const PAGE: usize = 4096;

/// A transfer between a device's memory and something that the host's cores read or write.
pub(crate) struct StagedTransfer<'a> {
    pub(in crate::ops) memory: (Region<'a>, Role),
    pub(in crate::ops) window: Window<'a>,
    pub(in crate::ops) move_piece: MovePiece<'a>,
    /// The length of a flat copy that takes a core as long.
    pub(in crate::ops) cost: usize,
    pub(in crate::ops) is_parallel: bool,
    /// What a copier takes of a flat transfer at a time, where a disk needs large requests.
    pub(in crate::ops) piece: Option<usize>,
    /// The addresses that a download writes. For anything else it is empty.
    pub(in crate::ops) written_on_host: Range<usize>,
}

impl StagedTransfer<'_> {
    /// The driver's object, if there is one, and the span of addresses or offsets that it writes.
    pub(super) fn written(&self) -> (usize, Range<usize>) {
        let (memory, Role::Dst) = self.memory else { return (0, self.written_on_host.clone()) };
        let (first, span) = (memory.place.address(), self.window.span(Role::Dst));
        (memory.place.object, first + span.start..first + span.end)
    }

    /// Does one stage after the other, which suits a transfer that is too short to gain by
    /// overlapping them. Does nothing if there is no scratch memory.
    pub(in crate::ops) fn in_one_chunk(&self) -> Option<Result<()>> {
        let ((memory, role), len) = (self.memory, self.window.len());
        let (device, scratch) = (memory.device, memory.device.pinned_scratch(len).ok()?);
        let room = scratch.region(device);
        let copy = match self.window.dense(role) {
            Some(offset) => RegionCopy::run(role.pair(memory.skip(offset), room), len),
            None => RegionCopy::new(role.pair(memory, room), self.window.packing(role.other())),
        };
        let (on_core, on_device) =
            (|| (self.move_piece)(0..len, room), || native::run(device, &copy));
        Some(match role {
            Role::Dst => on_core().and_then(|()| on_device()),
            Role::Src => on_device().and_then(|()| on_core()),
        })
    }
}

/// Carries transfers of one direction, in order, and overlaps each with its neighbours.
pub(in crate::ops) struct Pipeline<'a> {
    // The stages wait for their work when they drop, so they come before the ring.
    cores: Cores<'a>,
    engine: Engine<'a>,
    ring: Ring<'a>,
    device: &'a Device,
    /// The role of the device's memory.
    role: Role,
    /// The unfinished transfers, each with its cost.
    jobs: VecDeque<(Arc<Job<'a>>, usize)>,
    /// The sum of those costs.
    cost: usize,
    max_threads: usize,
    end: usize,
    filled: usize,
    drained: usize,
    backoff: Backoff,
}

impl<'a> Pipeline<'a> {
    /// Carries out one transfer. Without a pinned `ring` it takes a slower one.
    pub(in crate::ops) fn run(transfer: StagedTransfer<'a>, ring: Option<Ring<'a>>) -> Result<()> {
        let (memory, role) = transfer.memory;
        let ring = ring.map_or_else(|| Ring::spare(memory.device), Ok)?;
        // SAFETY: the pipeline is a local, which is dropped.
        let mut pipeline = unsafe { Self::new((memory.device, role), ring, transfer.cost) }?;
        pipeline.push(transfer);
        loop {
            // There is no need to move the rest of a transfer that has failed.
            pipeline.jobs[0].0.error.get().map_or(Ok(()), |error| Err(error.clone()))?;
            if let Some(result) = pipeline.next_result()? {
                return result;
            }
        }
    }

    /// `cost` is that of all its transfers, as far as that is known.
    ///
    /// # Safety
    /// The result must not be leaked.
    pub(super) unsafe fn new(
        (device, role): (&'a Device, Role),
        ring: Ring<'a>,
        cost: usize,
    ) -> Result<Self> {
        // A copy engine slows to half on lines that a core has just read, so a download starts
        // where the last one ended.
        let origin = if role == Role::Src { ring.position() } else { 0 };
        // SAFETY: the stages drop before the ring, and the caller does not leak them.
        let (room, cores) = unsafe {
            let room = region_of(&ring, device);
            (room, Cores::new(room, origin, (cost / device.tuning.piece).clamp(64, MAX_PIECES)))
        };
        let (engine, jobs, backoff) =
            (Engine::new((device, role), room, origin)?, VecDeque::new(), Backoff::alert());
        let (end, filled, drained) = (origin, origin, origin);
        Ok(Self {
            cores,
            engine,
            ring,
            device,
            role,
            jobs,
            cost: 0,
            max_threads: 1,
            end,
            filled,
            drained,
            backoff,
        })
    }

    /// Whether its positions can count `len` more bytes, which on a 32-bit machine they may not.
    pub(super) fn has_room_for(&self, len: usize) -> bool {
        self.end.checked_add(len).and_then(|end| end.checked_add(2 * self.ring.len)).is_some()
    }

    fn threads(&self) -> usize {
        self.max_threads.min(self.cost / self.device.tuning.share)
    }

    /// The transfer must not write what an unfinished one writes.
    pub(super) fn push(&mut self, transfer: StagedTransfer<'a>) {
        let StagedTransfer { memory: (memory, _), window, move_piece, cost, is_parallel, .. } =
            transfer;
        let (len, tuning) = (window.len(), &self.device.tuning);
        self.cost += cost;
        let on_cores = if self.role == Role::Dst { self.filled } else { self.drained };
        // Copiers come late to a short transfer, and a large piece in their hands would hold it up.
        let piece =
            ((self.end - on_cores + cost) / 64).clamp(tuning.piece.div_ceil(8), tuning.piece);
        let piece = transfer.piece.unwrap_or(if is_parallel { piece } else { tuning.piece });
        let piece = window.piece(piece, cost);
        let is_link_bound_download = self.role == Role::Src && cost < 2 * len;
        let max_threads = if is_link_bound_download { tuning.drainers } else { tuning.fillers };
        self.max_threads = match transfer.piece {
            _ if !is_parallel => 1,
            // Threads that wait for a disk need no core.
            Some(_) => max_threads,
            None => max_threads.min(tuning.threads_for(self.cost)),
        };
        // Waking takes long, so it comes first.
        self.cores.recruit(self.threads());

        // A copy engine is much slower from an address that is not aligned as its other end is.
        let alignment = len.clamp(ALIGNMENT, PAGE).next_power_of_two().min(self.ring.len / 4);
        let start = self.end.next_multiple_of(alignment.max(1));
        self.end = start + len;
        let job =
            Arc::new(Job { positions: start..self.end, piece, move_piece, error: OnceLock::new() });
        self.engine.push(start, memory, &window);
        self.cores.push(job.clone());
        self.jobs.push_back((job, cost));
    }

    /// Gives the result of the oldest transfer if that has ended, and otherwise makes progress or
    /// waits a moment. The outer error is the device's, and ends all transfers.
    pub(super) fn next_result(&mut self) -> Result<Option<Result<()>>> {
        if self.jobs.front().is_some_and(|(job, _)| job.positions.end > self.drained) {
            return self.advance().map(|()| None);
        }
        let ended = self.jobs.pop_front().inspect(|(_, cost)| self.cost -= cost);
        Ok(ended.map(|(job, _)| job.error.get().cloned().map_or(Ok(()), Err)))
    }

    fn advance(&mut self) -> Result<()> {
        let (before, limit) =
            ((self.filled, self.drained), self.end.min(self.drained + self.ring.len));
        if self.role == Role::Dst {
            self.filled = self.cores.advance(limit);
            self.drained = self.engine.advance(self.filled)?;
        } else {
            self.filled = self.engine.advance(limit)?;
            self.drained = self.cores.advance(self.filled);
            self.ring.set_position(self.filled);
        }
        match self.cores.work(self.threads()) || (self.filled, self.drained) != before {
            true => self.backoff.reset(),
            false => self.backoff.wait(),
        }
        Ok(())
    }
}
