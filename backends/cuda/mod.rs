//! CUDA, on each device's primary context, so that pointers work with other libraries.

mod command;
mod discover;
pub(crate) mod foreign;
pub(crate) mod kernel;
pub(crate) mod library;
mod memory;
#[cfg(unix)]
mod shared;

use std::{ffi::CStr, sync::OnceLock, time::Duration};

use cudarc::driver::sys::{self, CUevent_flags::*, CUstream_flags::CU_STREAM_NON_BLOCKING};
pub(super) use discover::discover;
use library::{Library, cu};
use once_cell::sync::OnceCell;

use crate::{
    Kind, Result,
    base::{Memory, Mutex},
    driver::{Command, DeviceInfo, Driver, Helper, RawFence, RawStream, Then},
};

pub(crate) struct Cuda {
    info: DeviceInfo,
    library: Library,
    pub(crate) device: sys::CUdevice,
    /// Whether managed memory migrates on demand, which prefetch and advice need.
    pages_on_demand: bool,
    /// The contexts to which this library, and not the user, has enabled peer access.
    enabled_peers: Mutex<Vec<usize>>,
    longest_pitch: usize,
    context: OnceCell<Context>,
    helpers: OnceLock<Option<Vec<usize>>>,
    /// Untimed events, kept because making one costs as much as queueing a copy.
    spare_events: Mutex<Vec<usize>>,
}

/// A `CUcontext` that lives as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Context(pub(crate) usize);

/// Puts the caller's own context back when dropped.
pub(crate) struct Entered(Option<sys::CUcontext>);

impl Context {
    /// Makes this the thread's current context.
    #[inline]
    pub(crate) fn enter(self) -> Result<Entered> {
        let ours = self.0 as sys::CUcontext;
        // SAFETY: a `Context` exists only once the driver is started.
        let theirs = unsafe { cu!(cuCtxGetCurrent(out)) }?;
        if theirs == ours {
            return Ok(Entered(None));
        }
        // SAFETY: the context is never released.
        unsafe { cu!(cuCtxSetCurrent(ours)) }?;
        Ok(Entered(Some(theirs)))
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(theirs) = self.0 {
            // SAFETY: the context, or null, was current on this thread a moment ago.
            unsafe { sys::cuCtxSetCurrent(theirs) };
        }
    }
}

impl Cuda {
    #[inline]
    pub(crate) fn context(&self) -> Result<Context> {
        // SAFETY: the device came from the driver.
        let retain = || unsafe { cu!(cuDevicePrimaryCtxRetain(out, self.device)) };
        self.context.get_or_try_init(|| Ok(Context(retain()? as usize))).copied()
    }

    #[inline]
    fn enter(&self) -> Result<Entered> {
        self.context()?.enter()
    }

    fn load_helpers(&self) -> Result<Vec<usize>> {
        const PTX: &str = concat!(include_str!("../kernels/helpers.ptx"), "\0");
        let _entered = self.enter()?;
        // SAFETY: the text ends in a NUL. The module is never unloaded.
        let module = unsafe { cu!(cuModuleLoadData(out, PTX.as_ptr().cast())) }?;
        // SAFETY: the module was loaded above.
        let find = |name: &CStr| unsafe { cu!(cuModuleGetFunction(out, module, name.as_ptr())) };
        Helper::NAMES.into_iter().map(|name| Ok(find(name)? as usize)).collect()
    }

    /// The context must be current, and the stream live.
    unsafe fn record(&self, stream: sys::CUstream, timed: bool) -> Result<RawFence> {
        let spare = if timed { None } else { self.spare_events.lock().pop() };
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let event = match spare {
            Some(event) => event as sys::CUevent,
            // SAFETY: the context is current.
            None => unsafe { cu!(cuEventCreate(out, flags as u32)) }?,
        };
        let fence = RawFence { handle: event as usize, value: 0, timed };
        // SAFETY: the event is ours alone, and the stream is live.
        unsafe { cu!(cuEventRecord(event, stream)).inspect_err(|_| self.release_fence(fence)) }?;
        Ok(fence)
    }
}

// SAFETY: CUDA's streams, events and allocations give these promises as they are.
unsafe impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn backend(&self) -> &dyn std::any::Any {
        self
    }

    fn open(&self) -> Result<()> {
        self.context().map(drop)
    }

    fn allocate(&self, kind: Kind, len: usize) -> Result<Memory> {
        memory::allocate(self, kind, len)
    }

    unsafe fn import(&self, address: usize, len: usize) -> Result<Memory> {
        // SAFETY: the caller keeps the range alive for longer than the result.
        unsafe { memory::register(self.context()?, address, len) }
    }

    #[cfg(unix)]
    fn allocate_shared(&self, _: Kind, len: usize) -> Result<(Memory, crate::driver::Export)> {
        self.allocate_exported(len)
    }

    #[cfg(unix)]
    unsafe fn attach(&self, _: Kind, export: &crate::driver::Export) -> Result<Memory> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.attach_exported(export) }
    }

    fn create_stream(&self, _timed: bool) -> Result<RawStream> {
        let _entered = self.enter()?;
        // SAFETY: the context is current.
        let stream = unsafe { cu!(cuStreamCreate(out, CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(RawStream(stream as usize))
    }

    unsafe fn release_stream(&self, stream: RawStream) {
        if let Ok(_entered) = self.enter() {
            // SAFETY: the caller gives up a live stream.
            unsafe { sys::cuStreamDestroy_v2(stream.0 as sys::CUstream) };
        }
    }

    #[inline]
    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<RawFence>> {
        let _entered = self.enter()?;
        let stream = stream.0 as sys::CUstream;
        // SAFETY: the context is current, and the rest is the caller's condition.
        unsafe {
            self.enqueue(stream, command)?;
            match then {
                Then::More | Then::Return => Ok(None),
                Then::Wait => cu!(cuStreamSynchronize(stream)).map(|()| None),
                Then::Fence { timed } => self.record(stream, timed).map(Some),
            }
        }
    }

    unsafe fn poll(&self, fence: RawFence) -> Result<bool> {
        let _entered = self.enter()?;
        // SAFETY: the caller's event is live.
        match unsafe { sys::cuEventQuery(fence.handle as sys::CUevent) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => library::check("cuEventQuery", status as i32).map(|()| true),
        }
    }

    unsafe fn wait(&self, fence: RawFence) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's event is live.
        unsafe { cu!(cuEventSynchronize(fence.handle as sys::CUevent)) }
    }

    fn ends_work(&self, cause: &crate::DriverCode) -> bool {
        library::is_fatal(cause.code)
    }

    unsafe fn elapsed(&self, from: RawFence, to: RawFence) -> Result<Duration> {
        let _entered = self.enter()?;
        let mut millis = 0.0;
        // SAFETY: the caller's events are live.
        let status = unsafe { (self.library.elapsed)(&raw mut millis, from.handle, to.handle) };
        library::check("cuEventElapsedTime", status)?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }

    unsafe fn release_fence(&self, fence: RawFence) {
        if !fence.timed {
            let mut spare = self.spare_events.lock();
            if spare.len() < 1024 {
                return spare.push(fence.handle);
            }
        }
        if let Ok(_entered) = self.enter() {
            // SAFETY: the caller gives up a live event.
            unsafe { sys::cuEventDestroy_v2(fence.handle as sys::CUevent) };
        }
    }

    #[cfg(feature = "testing")]
    fn baseline(&self) -> Result<Option<Box<dyn crate::driver::PlainCopy + '_>>> {
        Ok(Some(Box::new(self.context()?)))
    }

    fn copies(&self, _: Kind, _: Kind) -> bool {
        true
    }

    fn copies_rows(&self, dst: Kind, src: Kind, pitch: usize) -> bool {
        // Within the device, the driver may refuse any pitch that is not from `cuMemAllocPitch`.
        let crosses_link =
            [dst, src].iter().any(|kind| matches!(kind, Kind::Host | Kind::CudaPinned));
        crosses_link && pitch <= self.longest_pitch
    }

    fn compiler(&self) -> Result<&dyn crate::driver::kernel::Compiler> {
        Ok(self)
    }

    fn has_helpers(&self) -> bool {
        super::build_once(&self.helpers, || self.load_helpers())
    }

    fn reaches(&self, peer: &dyn Driver) -> bool {
        let Some(&Self { device, .. }) = peer.backend().downcast_ref() else { return false };
        // SAFETY: both devices came from the driver.
        unsafe { cu!(cuDeviceCanAccessPeer(out, self.device, device)) }.is_ok_and(|can| can != 0)
    }
}
