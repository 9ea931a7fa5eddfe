//! Threads that help a caller with one job.
//!
//! The caller works alongside and can finish alone, so it never waits for a helper that has not
//! started, and never runs anyone else's job, as it would inside rayon's `install` or `scope`.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{
    backends::host::machine,
    backoff::Backoff,
    process::PerProcess,
    sync::{Condvar, Mutex},
};

static POOL: PerProcess<Option<ThreadPool>> = PerProcess::new();
static MOST_THREADS: AtomicUsize = AtomicUsize::new(usize::MAX);
static JOBS: PerProcess<AtomicUsize> = PerProcess::new();

/// More would add nothing to a memory-bound job.
const LARGEST_CREW: usize = 32;
const CLOSED: usize = 1 << (usize::BITS - 1);

/// Caps the threads that work on one transfer, the caller's included. `None` allows one a core.
///
/// Transfers that run at the same time share the cap. With 1 (or 0), no copier thread is used.
pub fn set_max_threads(threads: Option<usize>) {
    MOST_THREADS.store(threads.unwrap_or(usize::MAX).max(1), Ordering::Relaxed);
}

pub(crate) fn threads() -> usize {
    machine::cores().min(LARGEST_CREW).min(MOST_THREADS.load(Ordering::Relaxed))
}

pub(crate) fn pool() -> Option<&'static ThreadPool> {
    let build = || {
        let helpers = machine::cores().clamp(2, LARGEST_CREW) - 1;
        ThreadPoolBuilder::new()
            .num_threads(helpers)
            .thread_name(|n| format!("memdom-copy-{n}"))
            .build()
            .ok()
    };
    POOL.get_or_init(build).as_ref()
}

struct Job {
    /// Valid only while `present` counts the reader, and the job is not closed.
    help: *const (dyn Fn() + Sync),
    /// How many helpers are at work, and [`CLOSED`].
    present: AtomicUsize,
    unfilled: AtomicUsize,
    latch: (Mutex<()>, Condvar),
}

// SAFETY: `help` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// Each helper wakes two more, so that the caller pays for one wake-up.
    fn recruit(self: &Arc<Self>, pool: &'static ThreadPool) {
        if self
            .unfilled
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1))
            .is_err()
        {
            return;
        }
        let job = self.clone();
        pool.spawn(move || {
            let join = |present| (present & CLOSED == 0).then_some(present + 1);
            if job.present.fetch_update(Ordering::Acquire, Ordering::Relaxed, join).is_ok() {
                job.recruit(pool);
                job.recruit(pool);
                // SAFETY: this helper is counted, so `Dismiss` keeps the closure alive.
                unsafe { (*job.help)() };
                if job.present.fetch_sub(1, Ordering::Release) == CLOSED + 1 {
                    let _ordered = job.latch.0.lock();
                    job.latch.1.notify_all();
                }
            }
        });
    }
}

/// Closes the job and waits for its helpers, on unwinding too.
struct Dismiss(Arc<Job>, &'static AtomicUsize);

impl Drop for Dismiss {
    fn drop(&mut self) {
        let job = &self.0;
        job.present.fetch_or(CLOSED, Ordering::AcqRel);
        let gone = || job.present.load(Ordering::Acquire) == CLOSED;
        // A helper has one piece left at most, which is shorter than falling asleep and waking.
        Backoff::alert().linger(gone);
        let mut ordered = job.latch.0.lock();
        while !gone() {
            ordered = job.latch.1.wait(ordered);
        }
        self.1.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Runs `lead` here, and `help` on up to `wanted - 1` other threads. `help` must not panic.
pub(crate) fn work<T>(wanted: usize, help: &(dyn Fn() + Sync), lead: impl FnOnce() -> T) -> T {
    let Some(pool) = (wanted.min(threads()) > 1).then(pool).flatten() else { return lead() };
    let jobs = JOBS.get_or_init(AtomicUsize::default);
    let share = threads() / (jobs.fetch_add(1, Ordering::Relaxed) + 1);
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes, and a helper checks the pointer before it follows it.
        help: unsafe { std::mem::transmute::<&(dyn Fn() + Sync), *const (dyn Fn() + Sync)>(help) },
        present: AtomicUsize::new(0),
        unfilled: AtomicUsize::new(wanted.min(share).saturating_sub(1)),
        latch: Default::default(),
    });
    let dismiss = Dismiss(job, jobs);
    dismiss.0.recruit(pool);
    lead()
}

/// Calls `each` for the pieces of `0..total`, on as many threads as are free.
pub(crate) fn for_each_piece(total: usize, piece: usize, each: impl Fn(Range<usize>) + Sync) {
    let next = AtomicUsize::new(0);
    let take_pieces = || {
        loop {
            let start = next.fetch_add(piece, Ordering::Relaxed);
            if start >= total {
                break;
            }
            each(start..total.min(start + piece));
        }
    };
    work(total.div_ceil(piece), &take_pieces, take_pieces);
}

/// As [`for_each_piece`], but helpers start at the far end. Memory that is used again then stays
/// with the core that has it, which matters where cores share no cache.
pub(crate) fn from_both_ends(total: usize, piece: usize, each: impl Fn(Range<usize>) + Sync) {
    let count = total.div_ceil(piece);
    let (taken, by_helpers) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let is_left = || taken.fetch_add(1, Ordering::Relaxed) < count;
    let take = |index: usize| each(index * piece..total.min((index + 1) * piece));
    let help = || {
        while is_left() {
            take(count - 1 - by_helpers.fetch_add(1, Ordering::Relaxed));
        }
    };
    work(count, &help, || (0..count).take_while(|_| is_left()).for_each(take));
}
