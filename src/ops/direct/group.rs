//! One team of copiers for consecutive transfers of a queue.
//!
//! Alone, a transfer of a few megabytes cannot keep many cores busy. Into new memory it is worse,
//! since they would all fault on the same huge page.
#![forbid(unsafe_code)]

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::piece_for;
use crate::{
    Error, Result,
    base::Backoff,
    cpu::{
        copiers,
        team::{Runnable, Team},
    },
    device::Tuning,
    layout::Window,
    schedule::{JobGroup, OpenGroup},
};

/// How many pieces may wait for a copier.
const MAX_PIECES: usize = 128;

/// A transfer that the host's cores carry out alone, in pieces and in any order.
pub(crate) struct DirectTransfer<'a> {
    pub(in crate::ops) window: Window<'a>,
    /// The length of a flat copy that takes a core as long.
    pub(in crate::ops) cost: usize,
    /// The addresses that it writes, and those that it reads. A file has none.
    pub(in crate::ops) spans: [Range<usize>; 2],
    /// What a copier takes at a time, where a disk needs large requests.
    pub(in crate::ops) piece: Option<usize>,
    /// Moves a range of the packed order.
    pub(in crate::ops) move_piece: Box<dyn Fn(Range<usize>) -> Result<()> + Send + Sync + 'a>,
    pub(in crate::ops) tuning: &'a Tuning,
}

impl DirectTransfer<'_> {
    fn may_overtake(&self, earlier: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        let ([written, read], [was_written, was_read]) = (&self.spans, &earlier.spans);
        !(meet(written, was_written) || meet(written, was_read) || meet(read, was_written))
    }
}

struct Job {
    transfer: DirectTransfer<'static>,
    error: OnceLock<Error>,
}

struct Piece(Arc<Job>, Range<usize>);

impl Runnable for Piece {
    fn run(self) {
        let Self(job, range) = self;
        if job.error.get().is_none() {
            _ = (job.transfer.move_piece)(range).map_err(|error| job.error.set(error));
        }
    }
}

struct SharedTeam {
    team: Team<Piece>,
    /// The transfers whose results have not been given.
    jobs: VecDeque<Arc<Job>>,
    /// The sum of their costs.
    cost: usize,
    /// How many of them have ended, and how many are wholly handed out.
    ended: usize,
    handed_out: usize,
    /// How much of the next one is.
    offset: usize,
    /// For each piece in the team, whether it is the last of its transfer.
    is_last: VecDeque<bool>,
    backoff: Backoff,
}

/// Adds the transfer to the open group, or opens one. Returns whether it did.
pub(in crate::ops) fn join(open: &mut OpenGroup, transfer: DirectTransfer<'static>) -> bool {
    if open.group.is_none() && transfer.cost > transfer.tuning.small_up_to {
        let (team, backoff) = (Team::owning(MAX_PIECES), Backoff::alert());
        let (jobs, is_last) = Default::default();
        let [cost, ended, handed_out, offset] = [0; 4];
        let new = SharedTeam { team, jobs, cost, ended, handed_out, offset, is_last, backoff };
        open.group = Some(Box::new(new));
    }
    let Some(SharedTeam { jobs, cost, .. }) = open.downcast() else { return false };
    let total = cost.checked_add(transfer.cost);
    let Some(total) = total.filter(|_| jobs.iter().all(|job| transfer.may_overtake(&job.transfer)))
    else {
        return false;
    };
    *cost = total;
    jobs.push_back(Arc::new(Job { transfer, error: OnceLock::new() }));
    true
}

impl SharedTeam {
    fn hand_out(&mut self) {
        while let Some(job) = self.jobs.get(self.handed_out).filter(|_| self.team.has_room()) {
            let DirectTransfer { window, cost, spans: [written, _], piece, tuning, .. } =
                &job.transfer;
            // Pieces end where the destination's pages do, so that each page has one writer. For a
            // disk, that would leave the first too short.
            let origin = if piece.is_some() { 0 } else { written.start };
            let piece = window.piece(piece.unwrap_or_else(|| piece_for(self.cost, tuning)), *cost);
            let len = window.len();
            let end = len.min(self.offset + piece - (origin + self.offset) % piece);
            self.team.push(Piece(job.clone(), self.offset..end));
            self.is_last.push_back(end == len);
            self.handed_out += usize::from(end == len);
            self.offset = end % len;
        }
    }

    fn threads(&self) -> usize {
        match self.jobs.back().map(|job| &job.transfer) {
            // Threads that wait for a disk need no core.
            Some(DirectTransfer { piece: Some(_), .. }) => copiers::threads(),
            Some(DirectTransfer { tuning, .. }) if self.cost >= tuning.parallel_from => {
                tuning.threads_for(self.cost)
            }
            _ => 1,
        }
    }
}

impl JobGroup for SharedTeam {
    fn advance(&mut self) -> Option<Result<()>> {
        if self.ended == 0 {
            self.hand_out();
            self.team.recruit(self.threads().min(self.is_last.len()));
            let (has_helped, count) = (self.team.help(), self.team.collect());
            self.ended += self.is_last.drain(..count).filter(|&is_last| is_last).count();
            if has_helped || count > 0 { self.backoff.reset() } else { self.backoff.wait() }
        }
        self.ended = self.ended.checked_sub(1)?;
        let job = self.jobs.pop_front()?;
        (self.handed_out, self.cost) = (self.handed_out - 1, self.cost - job.transfer.cost);
        Some(job.error.get().cloned().map_or(Ok(()), Err))
    }
}
