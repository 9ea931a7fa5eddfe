//! The stage that the host's cores work: many threads, each taking the next small piece.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use crate::{
    Error, Result,
    cpu::team::{IDLE_LIMIT, Runnable, Team},
    ops::region::Region,
};

/// Moves a range of a transfer's packed order between the host's end and the given room.
pub(in crate::ops) type MovePiece<'a> =
    Box<dyn Fn(Range<usize>, Region<'_>) -> Result<()> + Send + Sync + 'a>;

/// One transfer, as the copiers see it.
pub(super) struct Job<'a> {
    pub(super) positions: Range<usize>,
    pub(super) piece: usize,
    pub(super) move_piece: MovePiece<'a>,
    pub(super) error: OnceLock<Error>,
}

struct JobPiece<'a>(Arc<Job<'a>>, Range<usize>, Region<'a>);

impl Runnable for JobPiece<'_> {
    fn run(self) {
        let Self(job, range, room) = self;
        if job.error.get().is_none() {
            _ = (job.move_piece)(range, room).map_err(|error| job.error.set(error));
        }
    }
}

pub(super) struct Cores<'a> {
    team: Team<JobPiece<'a>>,
    ring: Region<'a>,
    /// The transfers that are not wholly handed out.
    waiting: VecDeque<Arc<Job<'a>>>,
    /// Where each piece that was handed out ends.
    ends: VecDeque<usize>,
    handed_out: usize,
    finished: usize,
}

impl<'a> Cores<'a> {
    /// # Safety
    /// The result must not be leaked.
    pub(super) unsafe fn new(ring: Region<'a>, origin: usize, capacity: usize) -> Self {
        // SAFETY: the caller's condition.
        let team = unsafe { Team::new(capacity, IDLE_LIMIT) };
        let (waiting, ends) = (VecDeque::new(), VecDeque::new());
        Self { team, ring, waiting, ends, handed_out: origin, finished: origin }
    }

    pub(super) fn push(&mut self, job: Arc<Job<'a>>) {
        self.waiting.push_back(job);
    }

    /// Hands out what it can of the positions before `limit`, and returns how far it has finished.
    pub(super) fn advance(&mut self, limit: usize) -> usize {
        self.finished = self.ends.drain(..self.team.collect()).next_back().unwrap_or(self.finished);
        while let Some(job) = self.waiting.front().filter(|_| self.team.has_room()) {
            let Range { start: first, end: last } = job.positions;
            let start = self.handed_out.max(first);
            let in_ring = start % self.ring.len();
            let end = last.min(limit).min(start + job.piece.min(self.ring.len() - in_ring));
            if start >= end {
                break;
            }
            let room = self.ring.slice(in_ring..in_ring + (end - start));
            self.team.push(JobPiece(job.clone(), start - first..end - first, room));
            self.ends.push_back(end);
            self.handed_out = end;
            if end == last {
                self.waiting.pop_front();
            }
        }
        self.finished
    }

    pub(super) fn recruit(&self, threads: usize) {
        self.team.recruit(threads);
    }

    /// Asks for `threads`, and does one piece on this one. Returns whether there was one to do.
    pub(super) fn work(&self, threads: usize) -> bool {
        match self.team.has_pieces() {
            true => self.team.recruit(threads),
            // Another job may have use for the copiers.
            false if self.waiting.is_empty() => self.team.recruit(0),
            false => {}
        }
        self.team.help()
    }
}
