//! A private copy of a device, with thresholds, pools and faults of its own.

use std::{any::Any, sync::Arc, time::Duration};

use super::Tuning;
use crate::{
    Domain, Kind, Result,
    device::{Device, DeviceRef},
    driver::{Command, DeviceInfo, Driver, MapMode, Memory, Place, RawContext, RawFence},
    driver::{RawStream, Then},
};

/// Opens a real device again, as a device of its own: with other thresholds, and with pools,
/// limits and faults that touch no other test.
///
/// ```
/// use memdom::{Domain, testing::Sandbox};
///
/// let domain = Sandbox::new(&Domain::host()).tune(|tuning| tuning.parallel_from = 64).open();
/// domain.set_limit(Some(1000))?;
/// assert!(domain.create(1001).is_err());
/// assert!(Domain::host().create(1001).is_ok());
/// # Ok::<(), memdom::Error>(())
/// ```
#[must_use]
pub struct Sandbox {
    original: Domain,
    driver: Arc<dyn Driver>,
    tuning: Tuning,
}

impl Sandbox {
    /// Starts from the device of `domain`, and its thresholds.
    pub fn new(domain: &Domain) -> Self {
        let device = domain.device();
        Self {
            original: domain.clone(),
            driver: device.link.shared_driver(),
            tuning: device.tuning.clone(),
        }
    }

    /// Changes thresholds. Sizes are rounded up to what their fields allow.
    pub fn tune(mut self, change: impl FnOnce(&mut Tuning)) -> Self {
        change(&mut self.tuning);
        self.tuning.make_valid();
        self
    }

    pub(crate) fn intercept(mut self, interceptor: impl Interceptor + 'static) -> Self {
        self.driver = Arc::new(Interposed { inner: self.driver, interceptor });
        self
    }

    /// The domain of the original's kind and name. [`Domain::with_kind`] gives the others.
    pub fn open(self) -> Domain {
        let label = self.original.name().split_once(':').map_or("", |(_, label)| label);
        let mut device = Device::new(self.driver, label, self.tuning);
        // The context is the same, and a test may open thousands of sandboxes.
        device.builds = self.original.device().builds.clone();
        Domain { device: DeviceRef::Private(Arc::new(device)), slot: self.original.slot }
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Sandbox").field(&self.original).field(&self.tuning).finish()
    }
}

/// A driver call that can fail, or that releases something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Allocate,
    Import,
    CreateStream,
    ReleaseStream,
    Submit(Then),
    Poll,
    Wait,
    ReleaseFence,
    Map,
}

/// Sits behind the backend trait, in front of a real driver.
pub(crate) trait Interceptor: Send + Sync {
    /// Wraps each call. A release must be made; any other may fail in place of the real one.
    fn around<T>(&self, _call: Call, real: impl FnOnce() -> Result<T>) -> Result<T> {
        real()
    }

    /// The result must stay within the memory of the original.
    fn rewrite<'a>(&self, command: Command<'a>) -> Command<'a> {
        command
    }

    fn allocated(&self, memory: Memory) -> Memory {
        memory
    }

    /// May say `true` only where the peer is another sandbox of the same device.
    fn reaches(&self, real: bool) -> bool {
        real
    }
}

struct Interposed<I> {
    inner: Arc<dyn Driver>,
    interceptor: I,
}

/// Passes on an `unsafe` call whose conditions are the caller's.
macro_rules! forward {
    ($self:ident, $call:expr, $real:expr) => {
        // SAFETY: the conditions are the same for the real driver.
        $self.interceptor.around($call, || unsafe { $real })
    };
}

impl<I: Interceptor> Driver for Interposed<I> {
    fn info(&self) -> &DeviceInfo {
        self.inner.info()
    }

    fn backend(&self) -> &dyn Any {
        self.inner.backend()
    }

    fn open(&self) -> Result<RawContext> {
        self.inner.open()
    }

    fn allocate(&self, kind: Kind, len: usize) -> Result<Memory> {
        let memory = self.interceptor.around(Call::Allocate, || self.inner.allocate(kind, len))?;
        Ok(self.interceptor.allocated(memory))
    }

    unsafe fn import(&self, address: usize, len: usize) -> Result<Memory> {
        Ok(self.interceptor.allocated(forward!(
            self,
            Call::Import,
            self.inner.import(address, len)
        )?))
    }

    fn create_stream(&self, timed: bool) -> Result<RawStream> {
        self.interceptor.around(Call::CreateStream, || self.inner.create_stream(timed))
    }

    unsafe fn release_stream(&self, stream: RawStream) {
        _ = forward!(self, Call::ReleaseStream, {
            self.inner.release_stream(stream);
            Ok(())
        });
    }

    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<RawFence>> {
        let command = self.interceptor.rewrite(command);
        let outcome = forward!(self, Call::Submit(then), self.inner.submit(stream, command, then));
        if outcome.is_err() && then == Then::Wait {
            // SAFETY: the caller's stream is live. It is emptied for the reason given in `poll`.
            _ = unsafe { self.inner.submit(stream, Command::Mark, then) };
        }
        outcome
    }

    unsafe fn poll(&self, fence: RawFence) -> Result<bool> {
        // A driver that reports an error has stopped the work. A real one behind a fake has not.
        forward!(self, Call::Poll, self.inner.poll(fence)).inspect_err(|_| {
            // SAFETY: the caller's fence is live.
            _ = unsafe { self.inner.wait(fence) };
        })
    }

    unsafe fn wait(&self, fence: RawFence) -> Result<()> {
        forward!(self, Call::Wait, self.inner.wait(fence)).inspect_err(|_| {
            // SAFETY: the caller's fence is live. It is waited for as in `poll`.
            _ = unsafe { self.inner.wait(fence) };
        })
    }

    unsafe fn elapsed(&self, from: RawFence, to: RawFence) -> Result<Duration> {
        // SAFETY: the conditions are the same for the real driver.
        unsafe { self.inner.elapsed(from, to) }
    }

    unsafe fn release_fence(&self, fence: RawFence) {
        _ = forward!(self, Call::ReleaseFence, {
            self.inner.release_fence(fence);
            Ok(())
        });
    }

    unsafe fn map(&self, stream: RawStream, at: Place, len: usize, mode: MapMode) -> Result<usize> {
        forward!(self, Call::Map, self.inner.map(stream, at, len, mode))
    }

    fn copies(&self, dst: Kind, src: Kind) -> bool {
        self.inner.copies(dst, src)
    }

    fn copies_rows(&self, dst: Kind, src: Kind, pitch: usize) -> bool {
        self.inner.copies_rows(dst, src, pitch)
    }

    fn has_helpers(&self) -> bool {
        self.inner.has_helpers()
    }

    fn reaches(&self, peer: RawContext) -> bool {
        self.interceptor.reaches(self.inner.reaches(peer))
    }
}
