//! Waiting for an operation, and polling it.
//!
//! These fail only where waiting is impossible. An operation's own error is in its event.

#![forbid(unsafe_code)]

use std::{sync::atomic::AtomicU64, task::Waker, time::Duration};

use super::{
    SyncPoint, Timeline, WaitPolicy,
    callbacks::{self, Callback},
    deadlock::JobWait,
    submission::Status,
    timeline::State,
};
use crate::{
    Error, Result,
    base::{
        Backoff, process,
        sync::{MutexGuard, atomic::Ordering},
    },
    cpu::machine,
};

pub(super) fn new_listener_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Timeline {
    /// Whether a wait by this thread may return. Users' callbacks do not wait for the reports,
    /// which may be queued behind them.
    fn is_over(&self, number: u64) -> bool {
        self.reported.load(Ordering::Acquire) >= number
            || (self.is_done(number) && (callbacks::are_owed() || !self.generation.is_current()))
    }

    pub(super) fn wait(&self, number: u64, policy: WaitPolicy) -> Result<()> {
        if let Status::InFlight { last, fence } = self.wait_until_started(number)? {
            let ended = fence.map_or(!self.connection.is_abandoned(), |f| f.wait_for_end(policy));
            self.retire(last, ended);
        }
        while !self.is_over(number) {
            self.report();
            let state = self.state.lock();
            if process::is_exiting() {
                // The reporting thread may have been stopped.
                break;
            } else if state.is_reporting && !self.is_over(number) {
                self.sleep(state, number);
            }
        }
        Ok(())
    }

    pub(super) fn wait_until_started(&self, number: u64) -> Result<Status> {
        if self.is_done(number) {
            return Ok(Status::Done);
        }
        self.generation.check()?;
        callbacks::before_blocking()?;
        let mut _listed = None;
        if !self.has_started(number) {
            _listed = JobWait::begin(self, number)?;
            // On a small machine, the worker may be waiting for this very core.
            let backoff = if machine::cores() > 2 { Backoff::alert() } else { Backoff::drowsy() };
            backoff.linger(|| self.has_started(number));
        }
        loop {
            let mut state = self.state.lock();
            match self.status(&mut state, number) {
                // Only a worker that has not begun the work is sure never to touch its memory.
                Status::NotStarted if process::is_exiting() && process::is_quiet() => {
                    return Err(Error::unavailable("the process is exiting"));
                }
                Status::NotStarted => {
                    // A job that was queued from another may have found no thread.
                    self.start_worker_if_needed(&mut state).map_err(Error::io)?;
                    self.sleep(state, number);
                }
                started => return Ok(started),
            }
        }
    }

    fn sleep(&self, mut state: MutexGuard<'_, State>, number: u64) {
        state.will_sleep_for(number);
        // A worker that stops for the exit wakes nobody.
        drop(match process::is_exiting() {
            true => self.progress.wait_timeout(state, Duration::from_millis(1)).0,
            false => self.progress.wait(state),
        });
    }

    pub(super) fn poll(&self, number: u64) -> Result<bool> {
        if !self.is_done(number) {
            self.generation.check()?;
            let status = self.status(&mut self.state.lock(), number);
            if let Status::InFlight { last, fence } = status
                && let Some(ended) = fence
                    .map_or(Some(!self.connection.is_abandoned()), |fence| fence.poll_for_end())
            {
                self.retire(last, ended);
            }
        }
        Ok(self.is_over(number) || (self.is_done(number) && self.await_reports(number)))
    }

    /// Gives the reports of an ended operation a moment to finish. Work on other queues does not
    /// wait for them, and a poll should not see that work end first.
    #[cold]
    fn await_reports(&self, number: u64) -> bool {
        self.report();
        let (mut state, mut timed_out) = (self.state.lock(), false);
        while !self.is_over(number) && !timed_out {
            state.will_sleep_for(number);
            (state, timed_out) = self.progress.wait_timeout(state, Duration::from_millis(20));
        }
        self.is_over(number)
    }

    /// Whether all work so far has ended. It waits for no callback.
    pub(crate) fn is_idle(&self) -> bool {
        let _deferral = callbacks::defer();
        self.latest().poll().unwrap_or(false)
    }

    /// Polls the work that is on an adopted stream so far.
    #[allow(dead_code, reason = "only some backends meet users' streams")]
    pub(crate) fn poll_fenced(&self) {
        _ = self.poll(self.started.load(Ordering::Acquire));
    }

    /// Fails if this thread is running a job that operation `number` would have to wait for.
    pub(super) fn check_awaitable(&self, number: u64) -> Result<()> {
        JobWait::begin(self, number).map(drop)
    }

    /// Wakes `waker` when it is worth polling the operation again, in place of the waker that was
    /// stored under `key`.
    pub(super) fn wake_after(&self, key @ (number, _): (u64, u64), waker: Waker) {
        // An executor inside a callback is about to block.
        _ = callbacks::before_blocking();
        let wake: Callback = Box::new(move || waker.wake());
        let mut state = self.state.lock();
        if self.is_over(number) {
            drop(state);
            wake();
        } else if self.is_done(number) {
            let behind_all = self.completed.load(Ordering::Relaxed) + 1;
            state.reports.push_back((behind_all, wake));
        } else {
            let replaced = state.listeners.insert(key, wake);
            let started = self.start_worker_if_needed(&mut state);
            drop((state, replaced));
            if started.is_err() {
                _ = self.wait(number, WaitPolicy::Eager);
            }
        }
    }

    /// Lets a dropped future's waker go.
    pub(super) fn forget_waker(&self, key: (u64, u64)) {
        if !self.is_done(key.0) && self.generation.is_current() {
            let waker = self.state.lock().listeners.remove(&key);
            drop(waker);
        }
    }
}

impl SyncPoint {
    /// Calls `callback` after the end, even if nobody waits. After a fork, never.
    pub(crate) fn when_done(&self, callback: Callback) {
        let timeline = &self.timeline;
        if !timeline.generation.is_current() {
            return std::mem::forget(callback);
        }
        let mut state = timeline.state.lock();
        if let Status::Done = timeline.status(&mut state, self.number) {
            drop(state);
            return callbacks::call(callback);
        }
        state.listeners.insert((self.number, new_listener_id()), callback);
        // Without a thread, the callback is left to whoever next sees the end.
        _ = timeline.start_worker_if_needed(&mut state);
    }
}
