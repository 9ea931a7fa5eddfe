//! Consecutive jobs that overlap one another, so that the device or the cores never idle between them.

use std::{any::Any, collections::VecDeque, sync::atomic::AtomicBool, time::Duration};

use super::{SyncPoint, Timeline, WaitPolicy, callbacks, submit::Job};
use crate::{
    Result,
    base::{Backoff, process, sync::atomic::Ordering},
    cpu::copiers,
};

/// Enough to see well past what the device is working on, even where the jobs are small.
const MAX_JOBS: usize = 256;

/// Tasks that have [joined](super::Task::join) one another. They end in order.
pub(crate) trait JobGroup: Any {
    /// Makes progress or waits a moment. Gives the result of the oldest task if that has ended.
    /// The outer error ends them all.
    fn advance(&mut self) -> Result<Option<Result<()>>>;
}

/// The fields drop in this order, so that the group never outlives what it borrows from the jobs.
#[derive(Default)]
struct Running {
    group: Option<Box<dyn JobGroup>>,
    jobs: VecDeque<Job>,
}

impl Running {
    /// Gives the job back if it cannot join.
    fn join(&mut self, mut job: Job, has_company: bool) -> Option<Job> {
        let has_ended = |earlier: &SyncPoint| earlier.poll().unwrap_or(false);
        let is_ready = job.ticket.admitted.is_ok() && job.after.iter().all(has_ended);
        // SAFETY: the task is boxed, and is kept until the group has given its result or is dropped.
        if !(is_ready && unsafe { job.task.join(&mut self.group, has_company) }) {
            return Some(job);
        }
        job.ticket.start_on_host();
        self.jobs.push_back(job);
        None
    }
}

impl Timeline {
    /// Runs `first`, whose turn it is, and the jobs behind it for as long as they can join it.
    /// Gives it back if it cannot start a group.
    pub(super) fn run_group(&self, first: Job) -> Option<Job> {
        let has_followers = |number| self.handed_over.load(Ordering::Relaxed) > number;
        let (mut latest, mut running, mut is_open) =
            (first.ticket.number, Running::default(), true);
        if let refused @ Some(_) = running.join(first, has_followers(latest)) {
            return refused;
        }
        loop {
            while is_open && running.jobs.len() < MAX_JOBS && has_followers(latest) {
                latest += 1;
                is_open = self.add_to_group(&mut running, latest) && !process::is_exiting();
            }
            let (count, outcome) = match running.group.as_mut()?.advance() {
                Ok(Some(outcome)) => (1, outcome),
                Err(error) => (running.jobs.len(), Err(error)),
                Ok(None) => {
                    // The group may go on for long, so another thread runs the callbacks so far.
                    _ = callbacks::before_blocking();
                    continue;
                }
            };
            match running.jobs.get_mut(count) {
                Some(next) => next.ticket.start_on_host(),
                None => (running.group, is_open) = (None, false),
            }
            running.jobs.drain(..count).for_each(|job| self.end_job(job, outcome.clone()));
        }
    }

    /// Moves job `number` from the backlog to the group. Returns whether it could.
    fn add_to_group(&self, running: &mut Running, number: u64) -> bool {
        let mut state = self.state.lock();
        // A job that is not in the backlog is one that its own caller carries out.
        let is_next = state.backlog.front().is_some_and(|job| job.ticket.number == number);
        let Some(job) = is_next.then(|| state.backlog.pop_front()).flatten() else { return false };
        drop(state);
        running
            .join(job, true)
            .map(|refused| self.state.lock().backlog.push_front(refused))
            .is_none()
    }

    /// Waits until the worker no longer needs what job `number` borrows from this thread.
    pub(super) fn wait_for_release(&self, number: u64, released: &AtomicBool) {
        let is_released = || released.load(Ordering::Acquire) || self.is_done(number);
        // After a longer wait, the rest of the job is short beside it. A small machine has no core
        // to spin on.
        if copiers::threads() > 2 {
            Backoff::new(Duration::from_millis(2)).linger(is_released);
        }
        if !is_released() {
            // This fails only at exit, once the worker has stopped for good.
            _ = super::submit::retry(|| self.wait(number, WaitPolicy::Eager));
        }
    }
}
