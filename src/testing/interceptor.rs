//! A driver in front of a real one, which can fail, count or rewrite its calls.

use std::{any::Any, sync::Arc, time::Duration};

use crate::{
    DriverCode, Error, Kind, Result,
    base::{Memory, Place},
    driver::{
        Command, DeviceInfo, Driver, DriverFence, Export, HostAccess, KeepAlive, KindInfo, MapMode,
        RawStream, Then,
    },
};

/// A driver call that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Allocate,
    Import,
    CreateStream,
    Submit(Then),
    Poll,
    Wait,
    Map,
}

/// The error of a device that has stopped for good. It is the only injected one that ends work.
pub(super) const FATAL: DriverCode =
    DriverCode { call: "a driver call", name: "INJECTED_FAULT", code: -1 };

/// Sits behind the backend trait, in front of a real driver.
pub(crate) trait Interceptor: Send + Sync + 'static {
    /// Wraps each call, and may fail in its place.
    fn around<T>(&self, _call: Call, real: impl FnOnce() -> Result<T>) -> Result<T> {
        real()
    }

    /// Whether commands that are waited for should start even if that wait fails.
    fn fails_waits(&self) -> bool {
        false
    }

    /// The result must stay within the memory of the original.
    fn rewrite<'a>(&self, command: Command<'a>) -> Command<'a> {
        command
    }

    /// Sees a new stream or fence. The result is dropped with it.
    fn made(&self, _call: Call) -> KeepAlive {
        Arc::new(())
    }

    fn allocated(&self, memory: Memory) -> Memory {
        memory
    }

    /// The byte that the start of each new allocation is filled with, if any.
    fn poison(&self) -> Option<u8> {
        None
    }

    /// May say `true` only where the peer is another sandbox of the same device.
    fn reaches(&self, real: bool) -> bool {
        real
    }
}

pub(super) struct Interposed<I> {
    pub(super) inner: Arc<dyn Driver>,
    pub(super) interceptor: Arc<I>,
}

struct InterposedFence<I> {
    inner: Arc<dyn DriverFence>,
    interceptor: Arc<I>,
    _token: KeepAlive,
}

impl<I: Interceptor> DriverFence for InterposedFence<I> {
    fn backend(&self) -> &dyn Any {
        self.inner.backend()
    }

    fn poll(&self) -> Result<bool> {
        stop_if_lost(self.interceptor.around(Call::Poll, || self.inner.poll()), || {
            self.inner.wait()
        })
    }

    fn wait(&self) -> Result<()> {
        stop_if_lost(self.interceptor.around(Call::Wait, || self.inner.wait()), || {
            self.inner.wait()
        })
    }

    fn since(&self, earlier: &dyn DriverFence) -> Result<Duration> {
        self.inner.since(earlier)
    }
}

/// Makes [`FATAL`] true of the real device, by waiting for its work.
fn stop_if_lost<T, U>(outcome: Result<T>, wait: impl FnOnce() -> U) -> Result<T> {
    if matches!(&outcome, Err(Error::DeviceLost { cause, .. }) if *cause == FATAL) {
        wait();
    }
    outcome
}

/// Every driver takes a fill of this size in one command.
const MAX_POISONED: usize = 1 << 30;

impl<I: Interceptor> Interposed<I> {
    fn imported(&self, import: impl FnOnce() -> Result<Memory>) -> Result<Memory> {
        Ok(self.interceptor.allocated(self.interceptor.around(Call::Import, import)?))
    }

    /// Poisons the start of new memory, if that is wanted. The interceptor does not see the fill.
    fn poisoned(&self, memory: Memory, len: usize) -> Result<Memory> {
        let Some(byte) = self.interceptor.poison() else { return Ok(memory) };
        let (dst, kind, len) = (memory.place, memory.place.kind, len.min(MAX_POISONED));
        let is_resident = |info: &KindInfo| info.kind == kind && info.host == HostAccess::Resident;
        // SAFETY: the memory is new and that long, and the stream is released once it is empty.
        unsafe {
            if self.inner.info().kinds.iter().any(is_resident) {
                dst.pointer::<u8>().write_bytes(byte, len);
            } else {
                let ((stream, _owner), pattern) = (self.inner.create_stream(false)?, &[byte]);
                self.inner.submit(stream, Command::Fill { dst, len, pattern }, Then::Wait)?;
            }
        }
        Ok(Memory { zeroed: false, ..memory })
    }
}

// It gives no apertures, since a copy through one would bypass the interceptor.
// SAFETY: the real driver keeps the promises. Only a planted defect, which is `unsafe`, breaks one.
unsafe impl<I: Interceptor> Driver for Interposed<I> {
    fn info(&self) -> &DeviceInfo {
        self.inner.info()
    }

    fn backend(&self) -> &dyn Any {
        self.inner.backend()
    }

    fn open(&self) -> Result<()> {
        self.inner.open()
    }

    fn allocate(&self, kind: Kind, len: usize) -> Result<Memory> {
        let memory = self.interceptor.around(Call::Allocate, || self.inner.allocate(kind, len))?;
        Ok(self.interceptor.allocated(self.poisoned(memory, len)?))
    }

    fn allocate_shared(&self, kind: Kind, len: usize) -> Result<(Memory, Export)> {
        let (memory, export) =
            self.interceptor.around(Call::Allocate, || self.inner.allocate_shared(kind, len))?;
        Ok((self.interceptor.allocated(self.poisoned(memory, export.description.size)?), export))
    }

    unsafe fn attach(&self, kind: Kind, export: &Export) -> Result<Memory> {
        // SAFETY: the conditions are the same for the real driver.
        self.imported(|| unsafe { self.inner.attach(kind, export) })
    }

    unsafe fn import(&self, address: usize, len: usize, is_alias: bool) -> Result<Memory> {
        // SAFETY: the conditions are the same for the real driver.
        self.imported(|| unsafe { self.inner.import(address, len, is_alias) })
    }

    fn create_stream(&self, timed: bool) -> Result<(RawStream, KeepAlive)> {
        let call = Call::CreateStream;
        let (stream, owner) = self.interceptor.around(call, || self.inner.create_stream(timed))?;
        Ok((stream, Arc::new((owner, self.interceptor.made(call)))))
    }

    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        let command = self.interceptor.rewrite(command);
        // SAFETY: the conditions are the same for the real driver, and a marker touches no memory.
        let submit = |command, then| unsafe { self.inner.submit(stream, command, then) };
        let drain = || submit(Command::Marker, Then::Wait);
        if then == Then::Wait && self.interceptor.fails_waits() {
            // The command starts, and only the wait for it fails.
            submit(command, Then::Return)?;
            return self.interceptor.around(Call::Wait, drain);
        }
        let (call, interceptor) = (Call::Submit(then), self.interceptor.clone());
        let fence = stop_if_lost(interceptor.around(call, || submit(command, then)), drain)?;
        let wrap = |inner| InterposedFence { inner, _token: interceptor.made(call), interceptor };
        Ok(fence.map(wrap).map(|fence| Arc::new(fence) as _))
    }

    fn ends_work(&self, cause: &DriverCode) -> bool {
        *cause == FATAL || self.inner.ends_work(cause)
    }

    unsafe fn map(&self, stream: RawStream, at: Place, len: usize, mode: MapMode) -> Result<usize> {
        // SAFETY: the conditions are the same for the real driver.
        self.interceptor.around(Call::Map, || unsafe { self.inner.map(stream, at, len, mode) })
    }

    fn baseline(&self) -> Result<Option<Box<dyn crate::driver::PlainCopy + '_>>> {
        self.inner.baseline()
    }

    fn copies(&self, dst: Kind, src: Kind) -> bool {
        self.inner.copies(dst, src)
    }

    fn copies_rows(&self, dst: Kind, src: Kind, pitch: usize) -> bool {
        self.inner.copies_rows(dst, src, pitch)
    }

    fn compiler(&self) -> Result<&dyn crate::driver::kernel::Compiler> {
        self.inner.compiler()
    }

    fn has_helpers(&self) -> bool {
        self.inner.has_helpers()
    }

    fn reaches(&self, peer: &dyn Driver) -> bool {
        self.interceptor.reaches(self.inner.reaches(peer))
    }
}
