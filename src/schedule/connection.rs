//! The connection to one driver: whether it still works, and its blocking calls.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use super::{Recorder, stream::StreamOwner};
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
    pub(super) idle_streams: Mutex<Vec<(RawStream, StreamOwner)>>,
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

    #[cfg(any(test, feature = "testing"))]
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

    /// The conditions of [`Driver`] apply, until the map is closed.
    pub(crate) unsafe fn map(
        self: &Arc<Self>,
        at: Place,
        len: usize,
        mode: MapMode,
    ) -> Result<DriverMap> {
        let (_alone, stream) = (self.mapping.lock(at.id()), self.stream()?);
        // SAFETY: the stream is live, and the rest is the caller's condition.
        let address = unsafe { self.driver.map(stream.raw, at, len, mode) };
        let address = self.watch(address).inspect_err(|_| _ = stream.drain())?;
        Ok(DriverMap { connection: self.clone(), at, address })
    }
}

/// An open map of a device's memory.
#[must_use = "the memory takes no commands until it is closed"]
pub(crate) struct DriverMap {
    connection: Arc<Connection>,
    at: Place,
    address: usize,
}

impl DriverMap {
    /// The address of a place in the same allocation, until the map is closed.
    pub(crate) fn address_of(&self, place: Place) -> usize {
        self.address.wrapping_sub(self.at.offset).wrapping_add(place.offset)
    }

    /// A failure loses the device: no later read may miss bytes that the unmap should have written,
    /// and memory that is still mapped must never be reused.
    pub(crate) fn close(self) -> Result<()> {
        let Self { connection, at, address } = &self;
        if !connection.is_loaded() {
            return Ok(());
        }
        let (_alone, command) =
            (connection.mapping.lock(at.id()), Command::Unmap { at: *at, address: *address });
        // SAFETY: the map is open, and its memory is live, as `Connection::map` requires.
        let unmapped =
            Recorder::run(connection, |recorder| unsafe { recorder.submit(command, true) });
        unmapped.map_err(|error| connection.lose(error))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_loaded() {
            std::mem::forget(self.driver.clone());
        }
    }
}
