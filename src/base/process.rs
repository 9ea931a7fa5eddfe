//! What happens to the whole process: forks, exit, and the flags that close the fast paths.

use std::{
    mem,
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use super::{Counted, NoFork, Tally};
use crate::{Error, Result};

/// A reason for every call to take its checked path.
#[derive(Clone, Copy)]
pub(crate) enum SlowPath {
    #[cfg_attr(not(unix), expect(dead_code))]
    Forked = 1,
    DeviceLost = 2,
    Observed = 4,
    Leaked = 8,
}

static SLOW_PATHS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static IN_BACKGROUND: PerProcess<Tally> = PerProcess::new();
static EXIT_DELAYS: PerProcess<Tally> = PerProcess::new();

#[inline]
pub(crate) fn is_fast_path_open() -> bool {
    SLOW_PATHS.load(Ordering::Relaxed) == 0
}

impl SlowPath {
    pub(crate) fn raise(self) {
        SLOW_PATHS.fetch_or(self as u32, Ordering::Relaxed);
    }

    pub(crate) fn clear(self) {
        SLOW_PATHS.fetch_and(!(self as u32), Ordering::Relaxed);
    }

    pub(crate) fn is_raised(self) -> bool {
        SLOW_PATHS.load(Ordering::Relaxed) & self as u32 != 0
    }
}

/// How many forks lay behind the process that made something. A child inherits no thread or driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn current() -> Self {
        crate::base::fork::watch();
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        Err(Error::unavailable(
            "drivers and queued work do not survive a fork; start the child with exec, \
             or fork before the first use of a device",
        ))
    }
}

/// Runs in a child, straight after the fork.
#[cfg(unix)]
pub(crate) fn begin_generation() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    SlowPath::Forked.raise();
}

/// Something that a forked child must not release, such as a driver's object. The child leaks it.
pub(crate) struct Unforked<T: ?Sized>(Arc<T>, Generation);

impl<T: ?Sized> Unforked<T> {
    pub(crate) fn new(object: Arc<T>) -> Self {
        Self(object, Generation::current())
    }
}

impl<T: ?Sized> Clone for Unforked<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<T: ?Sized> Deref for Unforked<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: ?Sized> Drop for Unforked<T> {
    fn drop(&mut self) {
        if !self.1.is_current() {
            mem::forget(self.0.clone());
        }
    }
}

/// A value that a forked child makes afresh, since the parent's threads may have held its locks.
pub(crate) struct PerProcess<T>(OnceLock<Box<Version<T>>>);

struct Version<T> {
    generation: Generation,
    value: T,
    /// Where a child keeps its own.
    next: PerProcess<T>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn get(&self) -> Option<&T> {
        let mut version = self.0.get()?;
        while !version.generation.is_current() {
            version = version.next.0.get()?;
        }
        Some(&version.value)
    }

    pub(crate) fn get_or_init(&self, make: impl Fn() -> T) -> &T {
        self.get().unwrap_or_else(|| self.init(make))
    }

    #[cold]
    fn init(&self, make: impl Fn() -> T) -> &T {
        let _no_fork = NoFork::new();
        let version = self.0.get_or_init(|| {
            Box::new(Version {
                generation: Generation::current(),
                value: make(),
                next: Self::new(),
            })
        });
        if version.generation.is_current() { &version.value } else { version.next.init(make) }
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    /// Leaks the parent's value, since dropping it could wait for threads that are gone.
    fn drop(&mut self) {
        if let Some(inherited) = self.0.take().filter(|version| !version.generation.is_current()) {
            mem::forget(inherited.value);
        }
    }
}

/// Runs a background thread's driver calls, which `exit` lets finish before drivers unload.
/// Once the process is exiting, the thread sleeps instead.
pub(crate) fn in_background<T>(work: impl FnOnce() -> T) -> T {
    let at_work = IN_BACKGROUND.get_or_init(Tally::default).add(1);
    if EXITING.load(Ordering::SeqCst) {
        drop(at_work);
        loop {
            std::thread::park();
        }
    }
    work()
}

/// While the result lives, `exit` keeps the background threads going.
pub(crate) fn delay_exit() -> Counted {
    EXIT_DELAYS.get_or_init(Tally::default).add(1)
}

pub(crate) fn is_exiting() -> bool {
    EXITING.load(Ordering::Relaxed)
}

/// Whether no background thread is at work.
pub(crate) fn is_quiet() -> bool {
    IN_BACKGROUND.get_or_init(Tally::default).total() == 0
}

/// An exit handler: lets the background threads end their driver calls, and keeps them from more.
pub(crate) extern "C" fn stop_background_threads() {
    /// Bounded, since a thread may be waiting for a kernel that never ends.
    fn wait_until(reached: fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while !reached() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    if !is_exiting() {
        wait_until(|| EXIT_DELAYS.get_or_init(Tally::default).total() == 0);
        EXITING.store(true, Ordering::SeqCst);
        wait_until(is_quiet);
    }
}

/// Runs `handler` at a normal exit, before the handlers that were set earlier.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(handler);
}

/// Whether a subscriber wants spans. Without the feature, a constant.
#[inline]
pub(crate) fn is_traced() -> bool {
    #[cfg(feature = "tracing")]
    return tracing::span_enabled!(target: "memdom", tracing::Level::DEBUG);
    #[cfg(not(feature = "tracing"))]
    false
}
