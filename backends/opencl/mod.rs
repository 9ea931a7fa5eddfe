//! OpenCL. Buffers, SVM and USM of one device share its context.

pub(crate) mod adopt;
mod arm;
mod buffer;
mod command;
mod confine;
mod discover;
mod event;
mod extensions;
mod external;
mod helpers;
mod identity;
pub(crate) mod kernel;
mod library;
#[cfg(feature = "testing")]
mod plain;
mod pointers;
mod query;

use std::{
    ptr,
    sync::{Arc, OnceLock},
};

use cl3::ext::*;
use command::Enqueue;
pub(super) use discover::discover;
use helpers::Helpers;
use library::{Owned, cl, owned};
use query::{Answer, DeviceId};

use crate::{
    Kind, Result,
    backends::signals,
    base::{Memory, Mutex, Place},
    cpu::pages,
    driver::{Command, DeviceInfo, Driver, DriverFence, KeepAlive, MapMode, RawStream, Then},
};

pub(crate) struct OpenCl {
    info: DeviceInfo,
    platform: usize,
    device: DeviceId,
    extensions: extensions::Extensions,
    attached: external::Attached,
    /// `clEnqueueSVMMigrateMem` is from OpenCL 2.1, and older drivers crash on it.
    migrates_svm: bool,
    /// The driver takes `CL_MEM_FORCE_HOST_MEMORY_INTEL`.
    forces_host_memory: bool,
    context: OnceLock<Arc<Context>>,
    opening: Mutex<()>,
    helpers: OnceLock<Option<Helpers>>,
    /// For the quirk `launches_race`: the event of the latest launch, by a hash of the kernel's name.
    latest_launches: [Mutex<Option<Owned>>; 32],
}

/// An open context, which its allocations keep alive.
pub(crate) struct Context {
    /// A queue for the commands that allocating and freeing need.
    service: Owned,
    object: Owned,
    device: DeviceId,
    svm_readers: pointers::Readers,
}

impl Context {
    /// `object` must be a context that holds `device`.
    unsafe fn new(object: Owned, device: DeviceId) -> Result<Arc<Self>> {
        // SAFETY: the caller's condition.
        let service = unsafe { create_queue(&object, device, false) }?;
        Ok(Arc::new(Self { service, object, device, svm_readers: Default::default() }))
    }

    pub(crate) fn raw(&self) -> cl_context {
        self.object.raw()
    }

    pub(crate) fn device(&self) -> cl_device_id {
        self.device.raw()
    }

    fn ask(&self, name: cl_device_info) -> Answer {
        self.device.ask(name)
    }

    fn queue(&self, timed: bool) -> Result<Owned> {
        // SAFETY: the context holds its device.
        unsafe { create_queue(&self.object, self.device, timed) }
    }

    fn service(&self) -> Enqueue {
        Enqueue::blocking(self.service.raw())
    }
}

/// `context` must hold `device`.
unsafe fn create_queue(context: &Owned, device: DeviceId, timed: bool) -> Result<Owned> {
    let (context, flags) = (context.raw(), if timed { CL_QUEUE_PROFILING_ENABLE } else { 0 });
    // SAFETY: the caller's condition.
    unsafe { owned!(clCreateCommandQueue(context, device.raw(), flags), clReleaseCommandQueue) }
}

impl OpenCl {
    pub(crate) fn context(&self) -> Result<&Arc<Context>> {
        if let Some(context) = self.context.get() {
            return Ok(context);
        }
        let _opening = self.opening.lock();
        if let Some(context) = self.context.get() {
            return Ok(context);
        }
        let properties = [CL_CONTEXT_PLATFORM, self.platform.cast_signed(), 0];
        let (list, device, none) = (properties.as_ptr(), self.device.raw(), ptr::null_mut());
        // SAFETY: the list ends in 0, and the context is made for this device.
        let context = signals::preserved(|| unsafe {
            Context::new(
                owned!(clCreateContext(list, 1, &device, None, none), clReleaseContext)?,
                self.device,
            )
        })?;
        Ok(self.context.get_or_init(|| context))
    }

    /// Whether a place can stand for the host pointer of a driver call.
    fn is_host_pointer(&self, kind: Kind) -> bool {
        matches!(kind, Kind::Host | Kind::OpenClPinned | Kind::SvmFine | Kind::UsmHost)
            || (kind == Kind::UsmShared && self.info.shares_ram)
    }

    /// Whether it is USM that may lie on the device, and so takes only the extension's own calls.
    fn is_device_usm(&self, kind: Kind) -> bool {
        matches!(kind, Kind::UsmDevice | Kind::UsmShared) && !self.is_host_pointer(kind)
    }
}

// SAFETY: OpenCL's in-order queues, events and allocations give these promises. Where a driver
// departs from them, a quirk selects calls that it gets right.
unsafe impl Driver for OpenCl {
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
        let context = self.context()?;
        if self.info.quirks.throws_when_exhausted {
            // Rust cannot catch the exception, so this tries the size before the driver does.
            drop(pages::allocate(len)?);
        }
        match kind {
            Kind::OpenCl => self.allocate_buffer(context, len),
            Kind::OpenClPinned => self.allocate_pinned(context, len),
            Kind::SvmCoarse | Kind::SvmFine => self.allocate_svm(kind, len),
            _ => self.allocate_usm(kind, len),
        }
        .map_err(library::exhaustion)
    }

    unsafe fn import(&self, address: usize, len: usize, is_alias: bool) -> Result<Memory> {
        // SAFETY: the caller keeps the range alive for longer than the result.
        unsafe {
            match self.extensions.clImportMemoryARM {
                Some(_) if !is_alias => self.import_by_arm(address, len),
                _ => buffer::create(self.context()?, self.import_flags(), len, address),
            }
        }
        .map_err(library::exhaustion)
    }

    #[cfg(unix)]
    unsafe fn attach(&self, _: Kind, export: &crate::driver::Export) -> Result<Memory> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.attach_buffer(export) }
    }

    fn create_stream(&self, timed: bool) -> Result<(RawStream, KeepAlive)> {
        let queue = self.context()?.queue(timed)?;
        Ok((RawStream(queue.raw() as usize), Arc::new(queue)))
    }

    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.enqueue(stream.0 as _, command, then) }
    }

    fn ends_work(&self, cause: &crate::DriverCode) -> bool {
        library::ends_work(cause.code, self.info.quirks.faults_as_exhaustion)
    }

    unsafe fn map(&self, stream: RawStream, at: Place, len: usize, mode: MapMode) -> Result<usize> {
        let to = Enqueue::blocking(stream.0 as _);
        let flags = match mode {
            MapMode::Read => CL_MAP_READ,
            MapMode::Modify => CL_MAP_READ | CL_MAP_WRITE,
            MapMode::Overwrite => CL_MAP_WRITE_INVALIDATE_REGION,
        };
        // SAFETY: the caller's conditions are the same.
        unsafe {
            match at.kind {
                _ if arm::is_import(at) => cl!(clFinish(to.queue)).map(|()| at.address()),
                Kind::OpenCl => buffer::map(to, at, len, flags),
                _ => self.context()?.svm_readers.map(to, at, len, flags),
            }
        }
    }

    #[cfg(feature = "testing")]
    fn baseline(&self) -> Result<Option<Box<dyn crate::driver::PlainCopy + '_>>> {
        let queue = self.context()?.queue(false)?;
        Ok(Some(Box::new(plain::Plain { queue, extensions: &self.extensions })))
    }

    fn copies(&self, dst: Kind, src: Kind) -> bool {
        dst == src
            || self.is_host_pointer(dst)
            || self.is_host_pointer(src)
            || (self.is_device_usm(dst) && self.is_device_usm(src))
    }

    fn copies_rows(&self, dst: Kind, src: Kind, _pitch: usize) -> bool {
        let fits = |kind| kind == Kind::OpenCl || self.is_host_pointer(kind);
        fits(dst) && fits(src) && [dst, src].contains(&Kind::OpenCl)
    }

    fn compiler(&self) -> Result<&dyn crate::driver::kernel::Compiler> {
        Ok(self)
    }

    fn has_helpers(&self) -> bool {
        let build = || Helpers::build(self.context()?);
        super::build_once(&self.helpers, || signals::preserved(build))
    }
}
