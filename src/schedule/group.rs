//! Consecutive jobs that overlap one another, so that the device or the cores never idle between them.

use std::{any::Any, collections::VecDeque, sync::atomic::AtomicBool, time::Duration};

use super::{InOrder, SyncPoint, Timeline, WaitPolicy, callbacks, submit::Job};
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
    fn advance(&mut self) -> Option<Result<()>>;
}

/// The group that a worker is running, if any.
pub(crate) struct OpenGroup {
    pub(crate) group: Option<Box<dyn JobGroup>>,
    /// Whether another job is queued behind the one that is asked to join.
    pub(crate) has_followers: bool,
}

impl OpenGroup {
    /// The group, if there is one and it is a `G`.
    pub(crate) fn downcast<G: JobGroup>(&mut self) -> Option<&mut G> {
        (self.group.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }
}

/// The fields drop in this order, so that the group never outlives what it borrows from the jobs.
struct Running {
    open: OpenGroup,
    jobs: VecDeque<Job>,
}

impl Running {
    /// Gives the job back if it cannot join.
    fn join(&mut self, mut job: Job) -> Option<Job> {
        let has_ended = |earlier: &SyncPoint| earlier.poll().unwrap_or(false);
        let is_ready = job.ticket.admitted.is_ok() && job.after.iter().all(has_ended);
        // SAFETY: the task is boxed, and is kept until the group has given its result or is dropped.
        if !(is_ready && unsafe { job.task.join(&mut self.open, &InOrder(())) }) {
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
        let mut latest = first.ticket.number;
        let has_followers = self.handed_over.load(Ordering::Relaxed) > latest;
        let open = OpenGroup { group: None, has_followers };
        let (mut running, mut is_closed) = (Running { open, jobs: VecDeque::new() }, false);
        if let refused @ Some(_) = running.join(first) {
            return refused;
        }
        while !running.jobs.is_empty() {
            while !is_closed
                && running.jobs.len() < MAX_JOBS
                && self.handed_over.load(Ordering::Relaxed) > latest
            {
                latest += 1;
                // A job that is not in the backlog is one that its own caller carries out.
                let mut state = self.state.lock();
                let is_next = state.backlog.front().is_some_and(|job| job.ticket.number == latest);
                let next = is_next.then(|| state.backlog.pop_front()).flatten();
                drop(state);
                is_closed = next.is_none() || process::is_exiting();
                if let Some(refused) = next.and_then(|next| running.join(next)) {
                    self.state.lock().backlog.push_front(refused);
                    is_closed = true;
                }
            }
            let Some(result) = running.open.group.as_mut().and_then(|group| group.advance()) else {
                // The group may go on for long, so another thread runs the callbacks so far.
                _ = callbacks::before_blocking();
                continue;
            };
            let Job { task, ticket, .. } = running.jobs.pop_front().expect("the loop has checked");
            match running.jobs.front_mut() {
                Some(next) => next.ticket.start_on_host(),
                None => running.open.group = None,
            }
            let result = task.leave(result, &InOrder(()));
            self.end_job(task, ticket, result);
        }
        None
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
