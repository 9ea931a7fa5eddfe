//! The connection to one driver: whether it still works, and the streams and fences that it lends.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use crate::{
    DriverCode, Error, Result,
    driver::{Command, DeviceInfo, Driver, MapMode, Place, RawFence, RawStream, Then},
    kind::Api,
    process::{Alert, Generation},
    sync::Mutex,
};

const MOST_IDLE_STREAMS: usize = 32;
/// A prime, so that aligned addresses spread evenly.
const MAP_LOCKS: usize = 31;

pub(crate) struct Link {
    /// The name of the device's plain domain.
    pub(crate) name: String,
    driver: Arc<dyn Driver>,
    info: DeviceInfo,
    generation: Generation,
    lost: OnceLock<DriverCode>,
    idle_streams: Mutex<Vec<RawStream>>,
    /// Keeps the map and unmap calls of one allocation apart. Two readers' maps can have one
    /// address, and PoCL 3.1 then lets the one's unmap free what the other's map is still using.
    mapping: [Mutex<()>; MAP_LOCKS],
}

impl Link {
    pub(crate) fn new(driver: Arc<dyn Driver>, name: String) -> Self {
        Self {
            name,
            info: driver.info().clone(),
            generation: Generation::current(),
            lost: OnceLock::new(),
            idle_streams: Mutex::default(),
            mapping: Default::default(),
            driver,
        }
    }

    #[inline]
    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    #[allow(dead_code, reason = "only some features make devices of their own")]
    pub(crate) fn shared_driver(&self) -> Arc<dyn Driver> {
        self.driver.clone()
    }

    #[inline]
    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// Whether the driver may be called at all, if only to release something.
    #[inline]
    pub(crate) fn is_loaded(&self) -> bool {
        self.generation.is_current() || self.info.api == Api::Host
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if !self.is_loaded() {
            return self.generation.check();
        }
        self.lost.get().map_or(Ok(()), |cause| Err(Error::lost(cause.clone())))
    }

    /// Passes on a driver's result, and remembers a fatal one.
    #[inline]
    pub(crate) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error {
            Error::DeviceLost { .. } => self.lose(error),
            passing => passing,
        })
    }

    /// Gives the device up, for when the fate of submitted work cannot be known.
    #[cold]
    pub(crate) fn lose(&self, error: Error) -> Error {
        let cause = match error {
            Error::DeviceLost { cause, .. } | Error::Driver { cause, .. } => cause,
            _ => DriverCode { call: "a wait for queued work", name: "exhaustion", code: 0 },
        };
        let cause = self.lost.get_or_init(|| cause).clone();
        Alert::DeviceLost.raise();
        Error::lost(cause)
    }

    /// An empty stream for one caller, who must leave it empty.
    #[inline]
    pub(crate) fn stream(&self) -> Result<Stream<'_>> {
        Ok(Stream { link: self, raw: self.take_stream()? })
    }

    #[inline]
    pub(crate) fn take_stream(&self) -> Result<RawStream> {
        let idle = self.idle_streams.lock().pop();
        idle.map_or_else(|| self.watch(self.driver.create_stream(false)), Ok)
    }

    /// The stream must come from [`Link::take_stream`], be empty, and not be used again.
    #[inline]
    pub(crate) unsafe fn return_stream(&self, stream: RawStream) {
        let mut idle = self.idle_streams.lock();
        if idle.len() < MOST_IDLE_STREAMS {
            return idle.push(stream);
        }
        drop(idle);
        // SAFETY: the caller gives the stream up.
        unsafe { self.driver.release_stream(stream) };
    }

    /// Waits until a live stream is empty, whatever failed on it before.
    pub(crate) unsafe fn drain(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live, and a mark touches no memory.
        let drained = unsafe { self.driver.submit(stream, Command::Mark, Then::Wait) };
        drained.map(drop).map_err(|error| self.lose(error))
    }

    /// The conditions of [`Driver`] apply.
    pub(crate) unsafe fn map(&self, at: Place, len: usize, mode: MapMode) -> Result<usize> {
        let stream = self.stream()?;
        let _alone = self.mapping[at.base % MAP_LOCKS].lock();
        // SAFETY: the caller's condition.
        self.watch(unsafe { self.driver.map(stream.raw, at, len, mode) })
    }

    /// Ends a map made by [`Link::map`], whose address must not be used again.
    pub(crate) unsafe fn unmap(&self, at: Place, address: usize) -> Result<()> {
        let unmapped = self.stream().and_then(|stream| {
            let _alone = self.mapping[at.base % MAP_LOCKS].lock();
            // SAFETY: the caller's condition.
            unsafe { self.driver.submit(stream.raw, Command::Unmap { at, address }, Then::Wait) }
        });
        // Memory that stays mapped takes no further commands, and would reach the pool so.
        unmapped.map(drop).map_err(|error| self.lose(error))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.is_loaded() {
            return std::mem::forget(self.driver.clone());
        }
        for stream in self.idle_streams.lock().drain(..) {
            // SAFETY: an idle stream is live, and nobody else has it.
            unsafe { self.driver.release_stream(stream) };
        }
    }
}

pub(crate) struct Stream<'a> {
    link: &'a Link,
    pub(crate) raw: RawStream,
}

impl Drop for Stream<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `Link::stream` took it, and its user has waited for it.
        unsafe { self.link.return_stream(self.raw) };
    }
}

/// How long a wait may keep its core busy before it sleeps.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// A caller is blocked, and a late wake-up would show beside a short wait.
    Eager,
    Idle,
}

/// A point in a stream.
pub(crate) struct Fence {
    link: Arc<Link>,
    pub(crate) raw: RawFence,
}

impl Fence {
    /// Takes over a live fence of this link's driver.
    pub(crate) unsafe fn new(link: &Arc<Link>, raw: RawFence) -> Self {
        Self { link: link.clone(), raw }
    }

    /// The stream must be a live one of this link's driver.
    pub(crate) unsafe fn record(link: &Arc<Link>, stream: RawStream, timed: bool) -> Result<Self> {
        // SAFETY: the stream is live, and a mark touches no memory.
        let raw = link
            .watch(unsafe { link.driver.submit(stream, Command::Mark, Then::Fence { timed }) })?;
        let raw = raw.ok_or_else(|| Error::unsupported("the driver gave no fence"))?;
        Ok(Self { link: link.clone(), raw })
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        // SAFETY: the fence is live until `self` is dropped.
        unsafe { self.link.driver.poll(self.raw) }.map_err(|error| self.link.lose(error))
    }

    pub(crate) fn wait(&self, patience: Patience) -> Result<()> {
        if !self.link.info.waits_spin {
            // SAFETY: the fence is live until `self` is dropped.
            return unsafe { self.link.driver.wait(self.raw) }
                .map_err(|error| self.link.lose(error));
        }
        let spin = match patience {
            Patience::Eager => Duration::from_millis(2),
            Patience::Idle => Duration::ZERO,
        };
        let start = Instant::now();
        while !self.poll()? {
            // Naps grow with the wait, so they add a few percent to it at most.
            match start.elapsed() {
                waited if waited < spin / 32 => std::hint::spin_loop(),
                waited if waited < spin => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 64).min(Duration::from_millis(2))),
            }
        }
        Ok(())
    }

    /// The time from `earlier`. Both must be timed and reached, or there is none.
    pub(crate) fn since(&self, earlier: &Fence) -> Option<Duration> {
        // SAFETY: both fences are live, and the driver reports any that is not timed or reached.
        unsafe { self.link.driver.elapsed(earlier.raw, self.raw) }.ok()
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.link.is_loaded() {
            // SAFETY: this is the fence's one owner.
            unsafe { self.link.driver.release_fence(self.raw) };
        }
    }
}
