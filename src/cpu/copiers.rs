//! Copier threads, which help a caller with the pieces of one job.
//!
//! The caller works alongside and can finish alone. It waits only for a piece that a copier has in
//! hand, and never runs anyone else's job, as it would inside rayon's `install` or `scope`.

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{contention::Contention, machine, team::Team};
use crate::base::{Backoff, Mutex, PerProcess};

/// More would add nothing to a memory-bound job.
const MAX_THREADS: usize = 32;
/// How long callers work alone after the threads have failed to start.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A job that follows another this closely finds the copiers awake, or is one of a series.
const SERIES_GAP: Duration = Duration::from_micros(100);
/// One thread needs several scheduler slices for this many bytes, so even a late copier helps.
const LONG_JOB: usize = 48 << 20;

static THREAD_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Caps the threads that work on one transfer, the caller's included. `None` allows one a core.
///
/// Transfers that run at the same time share the cap. With 1 (or 0), no copier thread is used.
pub fn set_max_threads(threads: Option<usize>) {
    THREAD_LIMIT.store(threads.unwrap_or(usize::MAX).max(1), Ordering::Relaxed);
}

pub(crate) fn threads() -> usize {
    machine::cores().min(MAX_THREADS).min(THREAD_LIMIT.load(Ordering::Relaxed))
}

/// How many threads a job can count on, if it takes as long as a copy of `cost` bytes.
/// Below `worth_waking`, one thread is done before sleeping copiers would arrive.
pub(crate) fn threads_for(cost: usize, worth_waking: usize) -> usize {
    if cost >= LONG_JOB {
        return threads();
    }
    let (recent, now) = (Copiers::get().recent.lock(), Instant::now());
    let is_in_series = recent.job_ended_at.is_some_and(|at| now < at + SERIES_GAP);
    // A preempted copier costs milliseconds, and a job this short could never make up for that.
    let is_at_risk = cost / 4 < worth_waking && recent.contention.is_held(now);
    if is_at_risk || (cost < worth_waking && !is_in_series) {
        return 1;
    }
    threads().min(recent.contention.threads(now))
}

/// Notes the end of a job that copiers have done, or might have.
pub(crate) fn note_job_end() {
    Copiers::get().recent.lock().job_ended_at = Some(Instant::now());
}

#[derive(Default)]
struct Recent {
    contention: Contention,
    job_ended_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Copiers {
    pub(super) pool: OnceLock<ThreadPool>,
    failed_at: Mutex<Option<Instant>>,
    /// How many teams want copiers.
    pub(super) teams: AtomicUsize,
    recent: Mutex<Recent>,
}

impl Copiers {
    pub(super) fn get() -> &'static Self {
        static COPIERS: PerProcess<Copiers> = PerProcess::new();
        COPIERS.get_or_init(Self::default)
    }

    pub(super) fn note_wait(&self, at_work: usize, waited: Duration) {
        self.recent.lock().contention.note((at_work, threads()), waited, Instant::now());
    }

    /// Starts the threads on first need. Returns `false` while the system refuses them.
    pub(super) fn start(&self) -> bool {
        if self.pool.get().is_none() {
            let mut failed_at = self.failed_at.lock();
            if self.pool.get().is_none() && failed_at.is_none_or(|at| at.elapsed() >= RETRY_AFTER) {
                let builder = ThreadPoolBuilder::new()
                    .num_threads(machine::cores().clamp(2, MAX_THREADS) - 1)
                    .thread_name(|n| format!("memdom-copy-{n}"))
                    .start_handler(|_| never_preempt_on_waking());
                match builder.build() {
                    Ok(built) => _ = self.pool.set(built),
                    Err(_) => *failed_at = Some(Instant::now()),
                }
            }
        }
        self.pool.get().is_some()
    }
}

/// A copier then starts at once on an idle core, but waits its turn on a busy one. So it never
/// takes the caller's core, and on a busy machine it joins only the jobs that last.
fn never_preempt_on_waking() {
    #[cfg(target_os = "linux")]
    // SAFETY: zeros are a valid parameter, and the call changes only this thread's policy.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
    }
}

/// Calls `each` for the pieces of `0..total`, on `threads` at most.
pub(crate) fn for_each_piece(
    threads: usize,
    total: usize,
    piece: usize,
    each: impl Fn(Range<usize>) + Sync,
) {
    let pieces = (0..total).step_by(piece).map(|start| start..total.min(start + piece));
    for_each(threads, pieces, each);
}

/// Calls `each` for the `items`, on `threads` at most. The iterator must know its length.
pub(crate) fn for_each<T: Send>(
    threads: usize,
    items: impl Iterator<Item = T>,
    each: impl Fn(T) + Sync,
) {
    let (mut left, each) = (items.size_hint().0, &each);
    let mut pieces = items.map(|item| move || each(item));
    let mut backoff = Backoff::alert();
    Team::scope(left.clamp(1, 1024), |team| {
        while left > 0 {
            while let Some(piece) = team.has_room().then(|| pieces.next()).flatten() {
                team.push(piece);
            }
            team.recruit(if team.has_pieces() { left.min(threads) } else { 0 });
            match (team.help(), team.collect()) {
                (false, 0) => backoff.wait(),
                (_, ended) => left -= ended,
            }
        }
    });
}
