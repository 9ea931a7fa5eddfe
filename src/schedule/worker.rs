//! A timeline's worker. It borrows a thread only while there are jobs to do or ends to watch for.

#![forbid(unsafe_code)]

use std::{io, sync::Arc};

use super::{Timeline, WaitPolicy, callbacks, dropped, threads, timeline::State};
use crate::base::{Backoff, process, sync::atomic::Ordering};

impl State {
    /// The last operation of the oldest submission, if a listener waits for any end.
    fn watched(&self) -> Option<u64> {
        self.in_flight
            .front()
            .filter(|_| !self.listeners.is_empty())
            .map(|submission| submission.last)
    }

    /// Gives up the stream, which is empty. An adopted one's owner is the user's, so it is dropped
    /// as a callback. The caller holds a [`Deferral`](callbacks::Deferral).
    pub(super) fn release_stream(&mut self) {
        let owned = (self.clock.take(), self.stream.take());
        callbacks::call(Box::new(move || drop(owned)));
    }
}

impl Timeline {
    pub(super) fn start_worker(&self, state: &mut State) -> io::Result<()> {
        if !state.has_worker {
            let timeline = self.shared();
            threads::spawn(Box::new(move || timeline.serve()))?;
            state.has_worker = true;
        }
        Ok(())
    }

    pub(super) fn start_worker_if_needed(&self, state: &mut State) -> io::Result<()> {
        let is_needed = !state.backlog.is_empty() || state.watched().is_some();
        if is_needed { self.start_worker(state) } else { Ok(()) }
    }

    /// Hands this thread's role as the worker to another. On an error it keeps the role.
    pub(super) fn replace_worker(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.has_worker = false;
        self.start_worker(&mut state).inspect_err(|_| state.has_worker = true)
    }

    fn serve(self: Arc<Self>) {
        let step = || {
            let deferral = callbacks::defer();
            self.step() && deferral.end_as_worker(&self)
        };
        while process::in_background(step) {
            // A caller who was waiting often has the next job ready at once.
            let is_waiting =
                || self.has_backlog() || !self.is_done(self.started.load(Ordering::Relaxed));
            Backoff::drowsy().linger(is_waiting);
        }
        process::in_background(|| drop(self));
    }

    /// Does one job, or waits for one submission. Returns `false` once it has stopped being the worker.
    fn step(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        if let Some(job) = state.backlog.pop_front() {
            drop(state);
            self.perform(job, WaitPolicy::Idle);
        } else if let Some(oldest) = state.watched() {
            drop(state);
            _ = self.wait(oldest, WaitPolicy::Idle);
        } else {
            state.has_worker = false;
            if state.closed {
                self.wind_down(&mut state);
            }
            return false;
        }
        true
    }

    /// Lets the queued work finish unattended, then gives up the stream. Never blocks.
    pub(crate) fn close(self: &Arc<Self>) {
        if !self.generation.is_current() {
            return std::mem::forget(self.clone());
        }
        let _deferral = callbacks::defer();
        let mut state = self.state.lock();
        state.closed = true;
        _ = self.start_worker_if_needed(&mut state);
        if !state.has_worker {
            self.wind_down(&mut state);
        }
    }

    /// For a closed timeline without a worker.
    fn wind_down(self: &Arc<Self>, state: &mut State) {
        if state.in_flight.is_empty() {
            state.release_stream();
        } else if dropped::add(self).is_err() {
            // Nobody will see the submissions end, so what they hold must stay.
            std::mem::forget(self.clone());
        }
    }
}
