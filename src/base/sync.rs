//! Locks and counters. The locks ignore poisoning: nothing may panic because another thread did.
//!
//! With `--cfg memdom_model` the locks are shuttle's, whose scheduler then chooses each interleaving.

#![forbid(unsafe_code)]

#[cfg(not(memdom_model))]
use std as base;
use std::{
    cell::Cell,
    ops::{Deref, DerefMut},
    sync::{
        Arc, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

pub(crate) use base::{
    sync::{MutexGuard, atomic},
    thread_local,
};
use crossbeam_utils::CachePadded;
#[cfg(memdom_model)]
use shuttle as base;

use super::fork::NoFork;

/// For state that a forked child never uses. See [`crate::base::fork`].
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(base::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(base::sync::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// For state that a forked child may use. A fork waits until no thread holds one.
#[derive(Debug, Default)]
pub(crate) struct ForkSafeMutex<T>(Mutex<T>);

/// The fields drop in this order, so the lock is free before a fork may go on.
pub(crate) struct ForkSafeGuard<'a, T> {
    guard: MutexGuard<'a, T>,
    _no_fork: NoFork,
}

impl<T> ForkSafeMutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> ForkSafeGuard<'_, T> {
        ForkSafeGuard { _no_fork: NoFork::new(), guard: self.0.lock() }
    }
}

impl<T> Deref for ForkSafeGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for ForkSafeGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// Locks that addresses share, so that threads with different ones seldom meet.
#[derive(Default)]
pub(crate) struct Stripes<T>(Box<[CachePadded<Mutex<T>>; STRIPES]>);

/// A prime, so that aligned addresses spread evenly.
const STRIPES: usize = 31;

impl<T> Stripes<T> {
    #[inline]
    pub(crate) fn lock(&self, address: usize) -> MutexGuard<'_, T> {
        self.0[address % STRIPES].lock()
    }
}

/// A sum of amounts, each of which counts until it is dropped.
#[derive(Default)]
pub(crate) struct Tally(Arc<AtomicUsize>);

pub(crate) struct Counted(Arc<AtomicUsize>, usize);

impl Tally {
    pub(crate) fn add(&self, amount: usize) -> Counted {
        self.0.fetch_add(amount, Ordering::SeqCst);
        Counted(self.0.clone(), amount)
    }

    pub(crate) fn total(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::SeqCst);
    }
}

pub(crate) const SHARDS: usize = 16;

/// A number below [`SHARDS`] that stays with this thread. Threads get them in turn.
#[inline]
pub(crate) fn own_shard() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    // No destructor, so this works while a thread's other locals are being dropped.
    base::thread_local!(static OWN: Cell<usize> = const { Cell::new(SHARDS) });
    OWN.with(|own| {
        if own.get() == SHARDS {
            own.set(THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS);
        }
        own.get()
    })
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(base::sync::Condvar);

impl Condvar {
    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    /// Also says whether the time ran out.
    pub(crate) fn wait_timeout<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> (MutexGuard<'a, T>, bool) {
        // Shuttle has no clock, so there the time runs out at once or never.
        #[cfg(memdom_model)]
        if shuttle::rand::Rng::gen_bool(&mut shuttle::rand::thread_rng(), 0.5) {
            return (guard, true);
        }
        let (guard, result) =
            self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner);
        (guard, result.timed_out())
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

pub(crate) fn sleep(time: Duration) {
    // Shuttle's own would let a poller keep the thread that it waits for from ever running.
    if cfg!(memdom_model) { base::thread::yield_now() } else { std::thread::sleep(time) }
}

/// Starts a detached thread.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    base::thread::Builder::new().name(name.to_owned()).spawn(body).map(drop)
}
