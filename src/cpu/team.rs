//! The pieces of one job, and the copiers that help its caller with them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use crossbeam_queue::ArrayQueue;

use super::copiers::{self, Copiers};
use crate::base::Backoff;

/// A copier offers its core to other threads this often, between pieces. That is within a
/// scheduler slice, so it is seldom preempted with a piece in hand.
const YIELD_EVERY: Duration = Duration::from_micros(750);

/// How long a copier waits for the next piece, where more may come.
const IDLE_LIMIT: Duration = Duration::from_micros(100);

/// A part of a job that any thread can do. It must not panic.
pub(crate) trait Runnable: Send {
    fn run(self);
}

impl<F: FnOnce() + Send> Runnable for F {
    fn run(self) {
        self();
    }
}

struct Shared<P> {
    /// Each with its slot in `done`.
    pieces: ArrayQueue<(usize, P)>,
    done: Box<[AtomicBool]>,
    /// The copiers that are at work, or on their way.
    present: AtomicUsize,
    wanted: AtomicUsize,
    arrivals: AtomicUsize,
    idle_limit: Duration,
    copiers: &'static Copiers,
}

impl<P: Runnable> Shared<P> {
    fn take(&self, handle: impl FnOnce(P)) -> bool {
        /// Sets the flag on unwinding too, so that nobody waits for ever.
        struct Done<'a>(&'a AtomicBool);
        impl Drop for Done<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Release);
            }
        }
        let Some((slot, piece)) = self.pieces.pop() else { return false };
        let _done = Done(&self.done[slot]);
        handle(piece);
        true
    }

    /// Wakes up to `count` more copiers. Each wakes others in turn, so the caller pays for few.
    fn wake(self: &Arc<Self>, count: usize) {
        let Some(pool) = self.copiers.pool.get() else { return };
        let join = |n| (n < self.wanted.load(Ordering::Relaxed)).then_some(n + 1);
        let joins =
            || self.present.fetch_update(Ordering::Relaxed, Ordering::Relaxed, join).is_ok();
        for _ in (0..count).take_while(|_| joins()) {
            let (shared, now) = (self.clone(), Instant::now());
            let assist: Box<dyn FnOnce() + Send + '_> = Box::new(move || shared.assist(now));
            // SAFETY: only the lifetime changes. Borrows lie only in pieces, and once the team has
            // been dropped there is none in the queue or in hand.
            pool.spawn(unsafe {
                std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(
                    assist,
                )
            });
        }
    }

    fn assist(self: Arc<Self>, woken_at: Instant) {
        // Copiers that have left and come back count once.
        let arrivals = self.arrivals.fetch_add(1, Ordering::Relaxed) + 1;
        let threads = arrivals.min(self.present.load(Ordering::Relaxed)) + 1;
        let (mut idle, mut running_since) = (Backoff::new(self.idle_limit), Instant::now());
        self.wake(3);
        self.copiers.note_wait(threads, running_since - woken_at);
        let leave = |n| (n > self.wanted.load(Ordering::Relaxed)).then(|| n - 1);
        while self.present.fetch_update(Ordering::Relaxed, Ordering::Relaxed, leave).is_err() {
            if self.take(P::run) {
                idle.reset();
            } else if !idle.spin() {
                self.present.fetch_sub(1, Ordering::Relaxed);
                return;
            }
            let now = Instant::now();
            if now - running_since > YIELD_EVERY {
                std::thread::yield_now();
                running_since = Instant::now();
                self.copiers.note_wait(threads, running_since - now);
            }
        }
    }
}

/// The caller's end of a job. Dropping it discards the pieces that nobody has begun, and waits for
/// the others.
pub(crate) struct Team<P: Runnable> {
    shared: Arc<Shared<P>>,
    pushed: usize,
    finished: usize,
}

impl<P: Runnable> Team<P> {
    /// Has room for `capacity` unfinished pieces.
    ///
    /// # Safety
    /// The result must not be leaked, because copiers use what the pieces borrow until it drops.
    pub(crate) unsafe fn new(capacity: usize) -> Self {
        Self::with_limits(capacity, IDLE_LIMIT)
    }

    fn with_limits(capacity: usize, idle_limit: Duration) -> Self {
        let shared = Shared {
            pieces: ArrayQueue::new(capacity),
            done: (0..capacity).map(|_| AtomicBool::new(false)).collect(),
            present: AtomicUsize::new(0),
            wanted: AtomicUsize::new(0),
            arrivals: AtomicUsize::new(0),
            idle_limit,
            copiers: Copiers::get(),
        };
        Self { shared: Arc::new(shared), pushed: 0, finished: 0 }
    }

    /// Lends `work` a team whose copiers leave as soon as they find no piece.
    pub(super) fn scope(capacity: usize, work: impl FnOnce(&mut Self)) {
        work(&mut Self::with_limits(capacity, Duration::ZERO));
    }

    /// For pieces that borrow nothing, and that keep coming for a while.
    pub(crate) fn owning(capacity: usize) -> Self
    where
        P: 'static,
    {
        Self::with_limits(capacity, IDLE_LIMIT)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.pushed - self.finished < self.shared.done.len()
    }

    pub(crate) fn push(&mut self, piece: P) {
        let slot = self.pushed % self.shared.done.len();
        assert!(self.has_room() && self.shared.pieces.push((slot, piece)).is_ok());
        self.pushed += 1;
    }

    /// Asks for `count` threads in all, the caller included. Teams share the cores.
    pub(crate) fn recruit(&self, count: usize) {
        let Shared { wanted, copiers, .. } = &*self.shared;
        let before = wanted.load(Ordering::Relaxed);
        let others = copiers.teams.load(Ordering::Relaxed) - usize::from(before > 0);
        let now = count.min(copiers::threads() / (others + 1)).saturating_sub(1);
        if now != before {
            wanted.store(now, Ordering::Relaxed);
            match (before, now) {
                (0, _) => copiers.teams.fetch_add(1, Ordering::Relaxed),
                (_, 0) => copiers.teams.fetch_sub(1, Ordering::Relaxed),
                _ => 0,
            };
        }
        if now > self.shared.present.load(Ordering::Relaxed) && copiers.start() {
            // On a busy machine each waking takes a slice, so they had better not come in a chain.
            self.shared.wake(if copiers::threads_for(0, 0) < count { now } else { 2 });
        }
    }

    /// Whether any piece is waiting for a thread.
    pub(crate) fn has_pieces(&self) -> bool {
        !self.shared.pieces.is_empty()
    }

    /// Does the next piece on this thread. Returns whether there was one.
    pub(crate) fn help(&self) -> bool {
        self.shared.take(P::run)
    }

    /// Counts the pieces that have ended since the last call, in the order of their pushing.
    pub(crate) fn collect(&mut self) -> usize {
        let (before, done) = (self.finished, &self.shared.done);
        while done[self.finished % done.len()].load(Ordering::Acquire) {
            done[self.finished % done.len()].store(false, Ordering::Relaxed);
            self.finished += 1;
        }
        self.finished - before
    }
}

impl<P: Runnable> Drop for Team<P> {
    fn drop(&mut self) {
        self.recruit(0);
        while self.shared.take(drop) {}
        let mut backoff = Backoff::alert();
        while self.finished < self.pushed {
            if self.collect() == 0 {
                backoff.wait();
            }
        }
        copiers::note_job_end();
    }
}
