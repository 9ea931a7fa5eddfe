//! The order of one queue's operations, and how far they have got.
//!
//! Operations are numbered from 1 and end in order. Each is first *started* (put on the stream, or
//! over), then *completed*, and then *reported*: its observer has been called, and what it owned has
//! been dropped. Those on the stream always come before those that wait for the worker.
//!
//! `issued` is locked before `state`, and no thread holds the `state` of two timelines.

#![forbid(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
};

use super::{
    Connection, Stream, SyncPoint,
    callbacks::{self, Callback},
    submission::Submission,
    submit::Job,
    timing::Clock,
};
use crate::{
    Error, Result,
    base::{
        Condvar, Generation, Mutex,
        sync::{
            MutexGuard,
            atomic::{AtomicU64, Ordering},
        },
    },
};

#[derive(Default)]
pub(super) struct State {
    pub(super) stream: Option<Arc<Stream>>,
    pub(super) clock: Option<Arc<Clock>>,
    pub(super) in_flight: VecDeque<Submission>,
    /// How many operations the last submission has, while it still needs a fence. Otherwise 0.
    pub(super) unfenced: u64,
    pub(super) backlog: VecDeque<Job>,
    /// Each unstarted job's number, with what it waits for on another timeline.
    pub(super) depends_on: VecDeque<(u64, SyncPoint)>,
    /// What to call when an operation ends, by its number and then a unique id.
    pub(super) listeners: BTreeMap<(u64, u64), Callback>,
    /// Users' code that must have run before a wait for that number returns.
    pub(super) reports: VecDeque<(u64, Callback)>,
    /// One thread at a time runs the reports, which keeps them in order.
    pub(super) is_reporting: bool,
    pub(super) first_error: Option<Error>,
    /// The earliest operation that a sleeping thread waits for.
    pub(super) awaited: Option<u64>,
    pub(super) has_worker: bool,
    pub(super) closed: bool,
}

pub(crate) struct Timeline {
    this: Weak<Self>,
    pub(crate) connection: Arc<Connection>,
    pub(super) timed: bool,
    /// The stream is the user's, and may hold their own work between ours.
    pub(crate) adopted: bool,
    pub(super) generation: Generation,
    /// The last number given out. Held for a whole submission, which puts submissions in order.
    pub(super) issued: Mutex<u64>,
    // These four are written under the lock of `state`.
    pub(super) started: AtomicU64,
    pub(super) completed: AtomicU64,
    pub(super) reported: AtomicU64,
    /// The last operation given to the worker.
    pub(super) handed_over: AtomicU64,
    /// The first operation that was still on the stream when the device was lost.
    pub(super) lost_from: AtomicU64,
    /// The last operation that found the staging memory taken. No more go on the stream until it
    /// has ended, since each would hold ordinary RAM in its place.
    pub(super) ran_short: AtomicU64,
    /// The last operation that the process's exit must wait for.
    pub(super) last_external: AtomicU64,
    pub(super) state: Mutex<State>,
    pub(super) progress: Condvar,
}

impl Timeline {
    pub(crate) fn new(connection: &Arc<Connection>, timed: bool) -> Arc<Self> {
        Self::with_stream(connection, timed, None)
    }

    pub(super) fn with_stream(
        connection: &Arc<Connection>,
        timed: bool,
        adopted: Option<Stream>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            connection: connection.clone(),
            timed,
            adopted: adopted.is_some(),
            generation: Generation::current(),
            issued: Mutex::new(0),
            started: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            reported: AtomicU64::new(0),
            handed_over: AtomicU64::new(0),
            lost_from: AtomicU64::new(u64::MAX),
            ran_short: AtomicU64::new(0),
            last_external: AtomicU64::new(0),
            state: Mutex::new(State { stream: adopted.map(Arc::new), ..State::default() }),
            progress: Condvar::default(),
        })
    }

    pub(super) fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("a borrowed timeline has an owner")
    }

    pub(super) fn point(&self, number: u64) -> SyncPoint {
        SyncPoint { timeline: self.shared(), number }
    }

    /// Fails after a fork, and once the device is lost.
    pub(crate) fn check(&self) -> Result<()> {
        self.generation.check().and_then(|()| self.connection.check())
    }

    /// The last operation queued so far.
    pub(crate) fn latest(&self) -> SyncPoint {
        self.point(if self.generation.is_current() { *self.issued.lock() } else { u64::MAX })
    }

    /// Blocks until all queued work has ended, and returns the first error since the last call.
    pub(crate) fn finish(&self) -> Result<()> {
        self.latest().wait().and_then(|()| self.take_error())
    }

    pub(crate) fn take_error(&self) -> Result<()> {
        self.state.lock().first_error.take().map_or_else(|| self.connection.check(), Err)
    }

    /// Whether new work would go to the worker, behind what that has already.
    pub(crate) fn has_backlog(&self) -> bool {
        !self.has_started(self.handed_over.load(Ordering::Relaxed))
    }

    pub(super) fn has_started(&self, number: u64) -> bool {
        self.started.load(Ordering::Acquire) >= number
    }

    pub(crate) fn is_done(&self, number: u64) -> bool {
        self.completed.load(Ordering::Acquire) >= number
    }

    /// Marks the operations up to `number` as ended, and arranges for their callbacks. The caller
    /// holds a [`Deferral`](callbacks::Deferral).
    pub(super) fn complete(&self, mut state: MutexGuard<'_, State>, number: u64) {
        self.completed.store(number, Ordering::Release);
        if !state.reports.is_empty() {
            let timeline = self.shared();
            callbacks::call(Box::new(move || timeline.report()));
        } else if !state.is_reporting {
            self.reported.store(number, Ordering::Release);
        }
        while let Some(entry) = state.listeners.first_entry().filter(|e| e.key().0 <= number) {
            callbacks::call(entry.remove());
        }
        self.note_started(&mut state, number);
    }

    /// Runs the reports in order, unless another thread is doing so.
    pub(super) fn report(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_reporting, true) {
            return;
        }
        loop {
            let (next, completed) =
                (state.reports.pop_front(), self.completed.load(Ordering::Relaxed));
            let reported = next.as_ref().map_or(completed, |(number, _)| number - 1);
            self.reported.store(reported, Ordering::Release);
            self.notify(&mut state, completed);
            let Some((_, report)) = next else { return state.is_reporting = false };
            drop(state);
            callbacks::run(report);
            state = self.state.lock();
        }
    }

    pub(super) fn note_started(&self, state: &mut State, number: u64) {
        self.started.fetch_max(number, Ordering::Release);
        while state.depends_on.front().is_some_and(|(waiter, _)| *waiter <= number) {
            state.depends_on.pop_front();
        }
        self.notify(state, number);
    }

    /// Wakes the sleepers if one may be waiting for operation `number` or an earlier one. Waking
    /// takes microseconds, which a worker cannot spare for each of thousands of operations.
    fn notify(&self, state: &mut State, number: u64) {
        if state.awaited.take_if(|awaited| *awaited <= number).is_some() {
            self.progress.notify_all();
        }
    }
}

impl State {
    /// Call before sleeping on `progress` for operation `number`.
    pub(super) fn will_sleep_for(&mut self, number: u64) {
        self.awaited = Some(self.awaited.map_or(number, |earlier| earlier.min(number)));
    }
}
