//! The pipeline, which carries consecutive transfers and overlaps each with its neighbours.
//!
//! A staged transfer has two stages: the host's [cores] and a device's copy [engine]. One fills a
//! pinned ring while the other drains it. Positions count bytes in packed order, and position `p`
//! lies at `p % ring.len()`. One thread drives both stages, and is the only one to call a driver.
//!
//! Transfers within host memory need only the cores. Alone, one of a few megabytes could not keep
//! many busy, and into new memory they would all fault on the same huge page.

mod cores;
mod engine;
mod transfer;

use std::{
    any::Any,
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use cores::{Cores, JobPiece};
use engine::Engine;
pub(super) use transfer::{Pace, Pipelined};

use super::direct;
use crate::{
    Error, Result,
    base::{ALIGNMENT, Backoff},
    cpu::team::Team,
    device::Ring,
    layout::Role,
    schedule::JobGroup,
};

/// How many pieces may wait for a copier. Small transfers are one piece each.
const MAX_PIECES: usize = 512;

const PAGE: usize = 4096;

/// A transfer in the pipeline.
struct Job<'a> {
    transfer: Pipelined<'a>,
    positions: Range<usize>,
    /// What a copier takes at a time.
    piece: usize,
    error: OnceLock<Error>,
}

struct Pipeline<'a> {
    /// It waits for its copiers when it drops, so it comes before the engine, which has the ring.
    cores: Cores<'a>,
    engine: Option<Engine<'a>>,
    /// The jobs whose results have not been given, and the sum of their costs.
    jobs: VecDeque<Arc<Job<'a>>>,
    cost: usize,
    max_threads: usize,
    end: usize,
    /// The positions that the first stage has finished, and that the last has.
    filled: usize,
    drained: usize,
    backoff: Backoff,
}

/// Carries out one transfer. A staged one that has no pinned `ring` takes a slower one.
pub(super) fn run<'a>(transfer: Pipelined<'a>, ring: Option<Ring<'a>>) -> Result<()> {
    let engine = transfer.device_end.map(|(memory, role)| {
        Engine::new(memory.device, role, ring.map_or_else(|| Ring::spare(memory.device), Ok)?)
    });
    let capacity = (transfer.cost / transfer.tuning.piece).clamp(64, MAX_PIECES);
    // SAFETY: the team goes into a local, which is dropped.
    let mut pipeline = Pipeline::new(unsafe { Team::new(capacity) }, engine.transpose()?);
    pipeline.push(transfer);
    loop {
        // There is no need to move the rest of a transfer that has failed.
        pipeline.jobs[0].error.get().map_or(Ok(()), |error| Err(error.clone()))?;
        if let Some(outcome) = pipeline.next_outcome()? {
            return outcome;
        }
    }
}

/// Adds a queued transfer to the worker's pipeline, or opens one. Returns whether it did.
pub(super) fn join(group: &mut Option<Box<dyn JobGroup>>, transfer: Pipelined<'static>) -> bool {
    if group.is_none() {
        let engine = match transfer.device_end {
            Some((memory, role)) => {
                let new = |ring| Engine::new(memory.device, role, ring).ok();
                let Some(engine) = Ring::pinned(memory.device).and_then(new) else { return false };
                Some(engine)
            }
            None if transfer.cost <= transfer.tuning.small_up_to => return false,
            None => None,
        };
        *group = Some(Box::new(Pipeline::new(Team::owning(MAX_PIECES), engine)));
    }
    let pipeline = group.as_deref_mut().and_then(|it| (it as &mut dyn Any).downcast_mut());
    let pipeline = pipeline.filter(|it: &&mut Pipeline<'_>| it.takes(&transfer));
    pipeline.map(|it| it.push(transfer)).is_some()
}

impl JobGroup for Pipeline<'static> {
    fn advance(&mut self) -> Result<Option<Result<()>>> {
        self.next_outcome()
    }
}

impl<'a> Pipeline<'a> {
    fn new(team: Team<JobPiece<'a>>, engine: Option<Engine<'a>>) -> Self {
        let origin = engine.as_ref().map_or(0, |engine| engine.origin);
        Self {
            cores: Cores::new(team, engine.as_ref().map(|engine| engine.room), origin),
            engine,
            jobs: VecDeque::new(),
            cost: 0,
            max_threads: 1,
            end: origin,
            filled: origin,
            drained: origin,
            backoff: Backoff::alert(),
        }
    }

    /// Whether the transfer goes this pipeline's way, and may overtake those that are in it.
    fn takes(&self, transfer: &Pipelined<'a>) -> bool {
        let is_same_way = match (&self.engine, transfer.device_end) {
            (Some(engine), Some((memory, role))) => {
                engine.device.is(memory.device) && engine.role == role
            }
            (engine, end) => engine.is_none() && end.is_none(),
        };
        // On a 32-bit machine, positions could run out.
        let has_room = self.end.max(self.cost).saturating_add(transfer.cost) < usize::MAX / 2;
        is_same_way
            && has_room
            && self.jobs.iter().all(|it| transfer.is_independent_of(&it.transfer))
    }

    fn threads(&self) -> usize {
        self.jobs
            .back()
            .map_or(0, |job| self.max_threads.min(self.cost / job.transfer.tuning.share))
    }

    fn push(&mut self, transfer: Pipelined<'a>) {
        let Pipelined { cost, pace, tuning, .. } = transfer;
        let len = transfer.window.len();
        self.cost += cost;
        let (piece, max_threads) = match &self.engine {
            Some(engine) => {
                // Copiers come late to a short transfer, and a large piece would hold it up.
                let piece = (self.end - self.cores.finished + cost) / 64;
                let is_link_bound_download = engine.role == Role::Src && cost < 2 * len;
                let threads = if is_link_bound_download { tuning.drainers } else { tuning.fillers };
                (piece.clamp(tuning.piece.div_ceil(8), tuning.piece), threads)
            }
            None => (direct::piece_for(self.cost, tuning), usize::MAX),
        };
        let (piece, max_threads) = match pace {
            Pace::Memory if self.engine.is_none() && self.cost < tuning.parallel_from => (piece, 1),
            Pace::Memory => (piece, max_threads.min(tuning.threads_for(self.cost))),
            Pace::Disk(request) => (request, max_threads),
            Pace::Serial(piece) => (piece, 1),
        };
        // A copy engine is much slower from an address that is not aligned as its other end is.
        let quarter = self.engine.as_ref().map_or(1, |engine| engine.room.len().div_ceil(4));
        let start =
            self.end.next_multiple_of(len.clamp(ALIGNMENT, PAGE).next_power_of_two().min(quarter));
        (self.end, self.max_threads) = (start + len, max_threads);

        let piece = transfer.window.piece(piece, cost);
        let job = Job { transfer, positions: start..self.end, piece, error: OnceLock::new() };
        let job = Arc::new(job);
        self.engine.iter_mut().for_each(|engine| engine.waiting.push_back(job.clone()));
        self.cores.waiting.push_back(job.clone());
        self.jobs.push_back(job);
        // Waking takes long, so it starts before the pieces are handed out.
        self.cores.recruit(self.threads());
    }

    /// Gives the result of the oldest transfer if that has ended, and otherwise makes progress or
    /// waits a moment. The outer error is the device's, and ends all transfers.
    fn next_outcome(&mut self) -> Result<Option<Result<()>>> {
        if self.jobs.front().is_some_and(|job| job.positions.end > self.drained) {
            return self.step().map(|()| None);
        }
        let ended = self.jobs.pop_front().inspect(|job| self.cost -= job.transfer.cost);
        Ok(ended.map(|job| job.error.get().cloned().map_or(Ok(()), Err)))
    }

    fn step(&mut self) -> Result<()> {
        let before = (self.filled, self.drained);
        let ring = self.engine.as_ref().map_or(usize::MAX, |engine| engine.room.len());
        let limit = self.end.min(self.drained.saturating_add(ring));
        match &mut self.engine {
            Some(engine) if engine.role == Role::Dst => {
                self.filled = self.cores.advance(limit);
                self.drained = engine.advance(self.filled)?;
            }
            Some(engine) => {
                self.filled = engine.advance(limit)?;
                self.drained = self.cores.advance(self.filled);
            }
            None => self.drained = self.cores.advance(limit),
        }
        match self.cores.work(self.threads()) || (self.filled, self.drained) != before {
            true => self.backoff.reset(),
            false => self.backoff.wait(),
        }
        Ok(())
    }
}
