//! The connection to one driver: whether it still works, and its blocking calls.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use super::{KeepAlive, Recorder};
use crate::{
    DriverCode, Error, Result,
    base::{Generation, Mutex, Place, process::SlowPath, sync::Stripes},
    driver::{Command, DeviceInfo, Driver, MapMode, RawStream},
};

pub(crate) struct Connection {
    /// The name of the device's plain domain.
    pub(crate) name: String,
    driver: Arc<dyn Driver>,
    info: DeviceInfo,
    generation: Generation,
    lost: OnceLock<DriverCode>,
    /// The device was lost with work that is not known to be over.
    abandoned: AtomicBool,
    /// Empty streams and their owners, the most recently used last.
    pub(super) idle_streams: Mutex<Vec<(RawStream, KeepAlive)>>,
    /// Serialises the map and unmap calls of one allocation. Two readers' maps can have the same
    /// address, and PoCL 3.1 then lets one's unmap free what the other's map is still using.
    mapping: Stripes<()>,
}

impl Connection {
    pub(crate) fn new(driver: Arc<dyn Driver>, name: String) -> Self {
        Self {
            name,
            info: driver.info().clone(),
            generation: Generation::current(),
            lost: OnceLock::new(),
            idle_streams: Mutex::default(),
            abandoned: AtomicBool::new(false),
            mapping: Default::default(),
            driver,
        }
    }

    #[inline]
    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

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
        self.generation.is_current() || self.info.is_host()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if !self.is_loaded() {
            return self.generation.check();
        }
        self.lost.get().map_or(Ok(()), |cause| Err(Error::lost(cause.clone())))
    }

    /// Opens the device, unless it is open or can no longer be used.
    pub(crate) fn open(&self) -> Result<()> {
        self.check().and_then(|()| self.driver.open())
    }

    /// Passes on a driver's result, and remembers a fatal one.
    #[inline]
    pub(crate) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error {
            Error::DeviceLost { .. } => self.lose(error),
            passing => passing,
        })
    }

    /// Gives the device up: every later call on it fails.
    #[cold]
    pub(crate) fn lose(&self, error: Error) -> Error {
        let cause = match error {
            Error::DeviceLost { cause, .. } | Error::Driver { cause, .. } => cause,
            _ => DriverCode { call: "a wait for queued work", name: "exhaustion", code: 0 },
        };
        let cause = self.lost.get_or_init(|| cause).clone();
        SlowPath::DeviceLost.raise();
        Error::lost(cause)
    }

    /// Loses the device after a failed wait or poll. Returns whether the error means that the work
    /// is over.
    #[cold]
    pub(super) fn lose_by_wait(&self, error: Error) -> bool {
        let is_over = matches!(&error, Error::DeviceLost { cause, .. } | Error::Driver { cause, .. }
            if self.driver.ends_work(cause));
        self.lose(error);
        is_over
    }

    /// Notes that work on this lost device may go on for ever. Its memory is leaked from now on.
    #[cold]
    pub(crate) fn abandon(&self) {
        self.abandoned.store(true, Ordering::Release);
    }

    #[inline]
    pub(crate) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Acquire)
    }

    /// Brings imported host memory up to date with what the device wrote to `len` bytes of it.
    /// The import must be live, with nothing else using it.
    pub(crate) unsafe fn publish(self: &Arc<Self>, at: Place, len: usize) -> Result<()> {
        // SAFETY: the caller's condition.
        Recorder::run(self, |recorder| unsafe {
            recorder.submit(Command::Publish { at, len }, true)
        })
    }

    /// The conditions of [`Driver`] apply.
    pub(crate) unsafe fn map(
        self: &Arc<Self>,
        at: Place,
        len: usize,
        mode: MapMode,
    ) -> Result<usize> {
        let (_alone, stream) = (self.mapping.lock(at.id()), self.stream()?);
        // SAFETY: the stream is live, and the rest is the caller's condition.
        let address = unsafe { self.driver.map(stream.raw, at, len, mode) };
        self.watch(address).inspect_err(|_| _ = stream.drain())
    }

    /// Ends a map made by [`Connection::map`], whose address must not be used again.
    pub(crate) unsafe fn unmap(self: &Arc<Self>, at: Place, address: usize) -> Result<()> {
        let (_alone, command) = (self.mapping.lock(at.id()), Command::Unmap { at, address });
        // SAFETY: the caller's condition.
        let unmapped = Recorder::run(self, |recorder| unsafe { recorder.submit(command, true) });
        // Memory that is still mapped takes no further commands, so it must never be reused.
        unmapped.map_err(|error| self.lose(error))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_loaded() {
            std::mem::forget(self.driver.clone());
        }
    }
}
