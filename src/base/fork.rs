//! Forks. A child has only the thread that forked, so it must never meet a lock that another held.
//!
//! The rule: state that a child may use is guarded by a [`ForkSafeMutex`], and a fork waits until
//! none is held. All other state has a [`Generation`] or lies in a [`PerProcess`], so that a child
//! leaves it alone.
//!
//! [`ForkSafeMutex`]: crate::base::sync::ForkSafeMutex
//! [`Generation`]: crate::base::process::Generation
//! [`PerProcess`]: crate::base::process::PerProcess

use std::{
    cell::Cell,
    marker::PhantomData,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    time::Duration,
};

use crossbeam_utils::CachePadded;

use super::sync::{SHARDS, own_shard};

/// How many threads of each shard hold a [`NoFork`].
static HOLDERS: [CachePadded<AtomicUsize>; SHARDS] =
    [const { CachePadded::new(AtomicUsize::new(0)) }; SHARDS];
/// How many threads are forking. While any is, no thread gets a first [`NoFork`].
static FORKING: AtomicUsize = AtomicUsize::new(0);
const PAUSE: Duration = Duration::from_micros(50);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Keeps other threads' forks waiting while it lives. Hold it only for work that is sure to end.
pub(crate) struct NoFork(PhantomData<*const ()>);

impl NoFork {
    pub(crate) fn new() -> Self {
        if !cfg!(memdom_model) && DEPTH.replace(DEPTH.get() + 1) == 0 {
            watch();
            let holders = &HOLDERS[own_shard()];
            holders.fetch_add(1, Ordering::SeqCst);
            while FORKING.load(Ordering::SeqCst) > 0 && !IS_FORKING.get() {
                holders.fetch_sub(1, Ordering::SeqCst);
                std::thread::sleep(PAUSE);
                holders.fetch_add(1, Ordering::SeqCst);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        if !cfg!(memdom_model) && DEPTH.replace(DEPTH.get() - 1) == 1 {
            HOLDERS[own_shard()].fetch_sub(1, Ordering::Release);
        }
    }
}

/// Installs the fork handlers. A `Once` could itself be caught by a fork, so threads that race
/// here may each install them, and the handlers allow for that.
pub(crate) fn watch() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Ordering::Acquire) {
        #[cfg(unix)]
        // SAFETY: the handlers only sleep and use atomics, which is safe on both sides of a fork.
        unsafe {
            libc::pthread_atfork(
                Some(handlers::prepare),
                Some(handlers::parent),
                Some(handlers::child),
            );
        }
        WATCHING.store(true, Ordering::Release);
    }
}

#[cfg(unix)]
mod handlers {
    use super::*;

    pub(super) extern "C" fn prepare() {
        if IS_FORKING.replace(true) {
            return;
        }
        // A driver may fork from a call that this thread makes under a lock.
        let own = usize::from(DEPTH.get() > 0);
        let is_clear = || HOLDERS.iter().map(|n| n.load(Ordering::SeqCst)).sum::<usize>() <= own;
        loop {
            FORKING.fetch_add(1, Ordering::SeqCst);
            for _ in 0..100 {
                if is_clear() {
                    return;
                }
                std::thread::sleep(PAUSE);
            }
            // A holder may be waiting for one of the threads that are kept out, so let those in.
            FORKING.fetch_sub(1, Ordering::SeqCst);
            std::thread::sleep(4 * PAUSE);
        }
    }

    pub(super) extern "C" fn parent() {
        if IS_FORKING.replace(false) {
            FORKING.fetch_sub(1, Ordering::SeqCst);
        }
    }

    pub(super) extern "C" fn child() {
        IS_FORKING.set(false);
        FORKING.store(0, Ordering::SeqCst);
        // Threads that were being turned away had counted themselves for a moment.
        HOLDERS.iter().for_each(|holders| holders.store(0, Ordering::SeqCst));
        HOLDERS[own_shard()].store(usize::from(DEPTH.get() > 0), Ordering::SeqCst);
        crate::base::process::begin_generation();
    }
}
