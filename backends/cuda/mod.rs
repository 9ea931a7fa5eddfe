//! CUDA, on each device's primary context, so that pointers work with other libraries.

mod command;
mod discover;
mod event;
pub(crate) mod foreign;
pub(crate) mod kernel;
pub(crate) mod library;
mod memory;
#[cfg(unix)]
mod shared;

use std::{
    ffi::CStr,
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys::{self, CUstream_flags::CU_STREAM_NON_BLOCKING};
pub(super) use discover::discover;
use event::Event;
use library::{Library, cu};
use once_cell::sync::OnceCell;

use crate::{
    Kind, Result,
    base::{Memory, Mutex},
    driver::{Command, DeviceInfo, Driver, DriverFence, Helper, KeepAlive, RawStream, Then},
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
    spare_events: event::Spares,
}

/// A `CUcontext` that lives as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Context(pub(crate) usize);

/// Puts the caller's own context back when dropped.
pub(crate) struct Entered(Option<sys::CUcontext>);

impl Context {
    /// Makes this the thread's current context.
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
    fn drop(&mut self) {
        if let Some(theirs) = self.0 {
            // SAFETY: the context, or null, was current on this thread a moment ago.
            unsafe { sys::cuCtxSetCurrent(theirs) };
        }
    }
}

impl Cuda {
    pub(crate) fn context(&self) -> Result<Context> {
        // SAFETY: the device came from the driver.
        let retain = || unsafe { cu!(cuDevicePrimaryCtxRetain(out, self.device)) };
        self.context.get_or_try_init(|| Ok(Context(retain()? as usize))).copied()
    }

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

    unsafe fn import(&self, address: usize, len: usize, _: bool) -> Result<Memory> {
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

    fn create_stream(&self, _timed: bool) -> Result<(RawStream, KeepAlive)> {
        let (context, _entered) = (self.context()?, self.enter()?);
        // SAFETY: the context is current.
        let stream = unsafe { cu!(cuStreamCreate(out, CU_STREAM_NON_BLOCKING as u32)) }? as usize;
        let owner = scopeguard::guard(stream, move |stream| {
            // SAFETY: this is the stream's one owner.
            _ = context.enter().map(|_entered| unsafe { sys::cuStreamDestroy_v2(stream as _) });
        });
        Ok((RawStream(stream), Arc::new(owner)))
    }

    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        let _entered = self.enter()?;
        let stream = stream.0 as sys::CUstream;
        // SAFETY: the context is current, and the rest is the caller's condition.
        unsafe {
            self.enqueue(stream, command)?;
            match then {
                Then::More | Then::Return => Ok(None),
                Then::Wait => cu!(cuStreamSynchronize(stream)).map(|()| None),
                Then::Fence { timed } => Ok(Some(Arc::new(Event::record(self, stream, timed)?))),
            }
        }
    }

    fn ends_work(&self, cause: &crate::DriverCode) -> bool {
        library::is_fatal(cause.code)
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
