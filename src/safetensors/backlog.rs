//! The queued transfers of one load or save. There are enough to keep the link busy, and few enough
//! that a cancelled call soon ends.
#![forbid(unsafe_code)]

use std::{collections::VecDeque, path::Path};

use crate::{Domain, Error, Event, Queue, Result};

/// The most bytes of a file in one transfer, and about the distance between reports of progress.
pub(super) const STEP: usize = 32 << 20;
/// What even the smallest transfer counts as, which bounds their number.
const MIN_COST: usize = 64 << 10;

/// How far a load or a save has come, in bytes of the tensors in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes that have arrived, or were skipped.
    pub done: u64,
    /// What `done` is in the last report.
    pub total: u64,
}

/// What one transfer is for.
pub(super) struct Transfer<'a> {
    pub(super) file: &'a Path,
    pub(super) tensor: &'a str,
    /// What it adds to the progress.
    pub(super) bytes: usize,
    /// How much of the file it spans.
    pub(super) span: usize,
}

impl Transfer<'_> {
    fn cost(&self) -> usize {
        self.span.max(MIN_COST)
    }

    fn blame(&self, error: Error) -> Error {
        error.in_tensor(self.tensor).in_file(self.file)
    }
}

/// Dropping it waits for what is queued, so that nothing is written after a call has failed.
pub(super) struct Backlog<'a, E> {
    queues: Vec<Queue>,
    queued: VecDeque<(Transfer<'a>, Event)>,
    cost: usize,
    max_cost: usize,
    progress: Progress,
    report: &'a mut dyn FnMut(Progress) -> Result<(), E>,
}

impl<'a, E: From<Error>> Backlog<'a, E> {
    /// Makes the first report. The caller may run `steps_ahead` of the transfers.
    pub(super) fn new(
        total: u64,
        steps_ahead: usize,
        report: &'a mut dyn FnMut(Progress) -> Result<(), E>,
    ) -> Result<Self, E> {
        let progress = Progress { done: 0, total };
        report(progress)?;
        let (queues, queued) = (Vec::new(), VecDeque::new());
        Ok(Self { queues, queued, cost: 0, max_cost: steps_ahead * STEP, progress, report })
    }

    pub(super) fn skip(&mut self, bytes: usize) {
        self.progress.done += bytes as u64;
    }

    /// Lets `start` queue one transfer for memory of `domain`. Waits only if too much is queued.
    pub(super) fn push(
        &mut self,
        domain: &Domain,
        transfer: Transfer<'a>,
        start: impl FnOnce(&Queue) -> Result<Event>,
    ) -> Result<(), E> {
        let event = self.queue(domain).and_then(start).map_err(|error| transfer.blame(error))?;
        self.cost += transfer.cost();
        self.queued.push_back((transfer, event));
        if self.cost > self.max_cost { self.wait_for_a_step() } else { Ok(()) }
    }

    /// Waits for all that is queued, and reports at least once.
    pub(super) fn finish(&mut self) -> Result<(), E> {
        self.wait_for_a_step()?;
        while !self.queued.is_empty() {
            self.wait_for_a_step()?;
        }
        Ok(())
    }

    fn queue(&mut self, domain: &Domain) -> Result<&Queue> {
        let known = self.queues.iter().position(|queue| queue.domain() == domain);
        if known.is_none() {
            self.queues.push(domain.queue()?);
        }
        Ok(&self.queues[known.unwrap_or(self.queues.len() - 1)])
    }

    fn wait_for_a_step(&mut self) -> Result<(), E> {
        let (mut count, mut cost) = (0, 0);
        while let Some((transfer, _)) = self.queued.get(count).filter(|_| cost < STEP) {
            (count, cost) = (count + 1, cost + transfer.cost());
        }
        self.cost -= cost;
        // Waiting for the last one first, this thread sleeps once. Its error comes in its turn.
        if let Some((_, event)) = self.queued.range(..count).next_back() {
            _ = event.wait();
        }
        for (transfer, event) in self.queued.drain(..count) {
            event.wait().map_err(|error| transfer.blame(error))?;
            self.progress.done += transfer.bytes as u64;
        }
        (self.report)(self.progress)
    }
}

impl<E> Drop for Backlog<'_, E> {
    fn drop(&mut self) {
        // The call has its error already, or has seen every event end well.
        self.queues.iter().for_each(|queue| _ = queue.finish());
    }
}
