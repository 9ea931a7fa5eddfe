//! The stage that the host's cores work: many threads, each taking the next small piece.
#![forbid(unsafe_code)]

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{Job, Pace};
use crate::{
    cpu::team::{Runnable, Team},
    ops::region::Region,
};

/// A range of a job's packed order, and its room in the ring if there is one.
pub(super) struct JobPiece<'a>(Arc<Job<'a>>, Range<usize>, Option<Region<'a>>);

impl Runnable for JobPiece<'_> {
    fn run(self) {
        let Self(job, range, room) = self;
        if job.error.get().is_none() {
            _ = (job.transfer.move_piece)(range, room).map_err(|error| job.error.set(error));
        }
    }
}

pub(super) struct Cores<'a> {
    team: Team<JobPiece<'a>>,
    ring: Option<Region<'a>>,
    /// The jobs that are not wholly handed out.
    pub(super) waiting: VecDeque<Arc<Job<'a>>>,
    /// Where each piece that was handed out ends.
    ends: VecDeque<usize>,
    handed_out: usize,
    pub(super) finished: usize,
}

impl<'a> Cores<'a> {
    pub(super) fn new(team: Team<JobPiece<'a>>, ring: Option<Region<'a>>, origin: usize) -> Self {
        let (waiting, ends) = (VecDeque::new(), VecDeque::new());
        Self { team, ring, waiting, ends, handed_out: origin, finished: origin }
    }

    /// Hands out what it can of the positions before `limit`, and returns how far it has finished.
    pub(super) fn advance(&mut self, limit: usize) -> usize {
        self.finished = self.ends.drain(..self.team.collect()).next_back().unwrap_or(self.finished);
        while let Some(job) = self.waiting.front().filter(|_| self.team.has_room()) {
            let Range { start: first, end: last } = job.positions;
            let start = self.handed_out.max(first);
            let room = self.ring.map(|ring| ring.skip(start % ring.len()));
            let len = match (room, job.transfer.pace) {
                (Some(room), _) => job.piece.min(room.len()),
                (None, Pace::Disk(_)) => job.piece,
                // Pieces end where the destination's pages do, so that each page has one writer.
                (None, _) => {
                    job.piece - (job.transfer.spans[0].range.start + (start - first)) % job.piece
                }
            };
            let end = last.min(limit).min(start + len);
            if start >= end {
                break;
            }
            let room = room.map(|room| room.slice(0..end - start));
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
