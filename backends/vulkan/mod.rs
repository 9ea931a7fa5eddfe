//! Vulkan 1.2, with transfer commands, and one [shader] for the copies that those do slowly.
//!
//! A [`Stream`] gathers steps and submits them to one of a few [queues](queue) of one family.

mod adapter;
mod context;
mod discover;
mod fence;
mod library;
mod memory;
#[cfg(feature = "testing")]
mod plain;
mod queue;
#[cfg(target_os = "linux")]
mod screen;
mod shader;
#[cfg(unix)]
mod shared;
mod step;
mod stream;

use std::sync::Arc;

use adapter::Adapter;
use ash::vk;
pub(crate) use context::Context;
pub(super) use discover::discover;
#[cfg(all(test, feature = "testing"))]
pub(crate) use discover::discover_through;
pub(crate) use memory::Buffer;
use once_cell::sync::OnceCell;
use stream::Stream;

use crate::{
    DriverCode, Error, Kind, Result,
    base::{Memory, Mutex, Place},
    driver::{
        Command, DeviceInfo, Driver, DriverFence, KeepAlive, RawStream, Then, kernel::Compiler,
    },
};

pub(crate) struct Vulkan {
    info: DeviceInfo,
    adapter: Adapter,
    context: OnceCell<&'static Context>,
}

impl Vulkan {
    pub(crate) fn context(&self) -> Result<&'static Context> {
        let open = || super::signals::preserved(|| Context::open(&self.adapter));
        self.context.get_or_try_init(|| Ok(Box::leak(Box::new(open()?)))).copied()
    }
}

// SAFETY: barriers and semaphores order each stream, and `Context::poll` shows the host what was
// written. Vulkan maps memory at multiples of 64. Locks cover all that it wants synchronised.
unsafe impl Driver for Vulkan {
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
        Buffer::new(self.context()?, kind, len).map(Buffer::into_memory)
    }

    unsafe fn import(&self, address: usize, len: usize, _: bool) -> Result<Memory> {
        // SAFETY: the caller keeps the range alive for longer than the result.
        unsafe { Buffer::import(self.context()?, address, len) }.map(Buffer::into_memory)
    }

    #[cfg(unix)]
    fn allocate_shared(&self, kind: Kind, len: usize) -> Result<(Memory, crate::driver::Export)> {
        shared::allocate(self.context()?, crate::driver::Description::new(&self.info, kind, len))
    }

    #[cfg(unix)]
    unsafe fn attach(&self, kind: Kind, export: &crate::driver::Export) -> Result<Memory> {
        // SAFETY: the caller's conditions are the same.
        unsafe { shared::attach(self.context()?, kind, export) }.map(Buffer::into_memory)
    }

    fn create_stream(&self, _timed: bool) -> Result<(RawStream, KeepAlive)> {
        let stream = Arc::new(Mutex::new(Stream::new(self.context()?)));
        Ok((RawStream(Arc::as_ptr(&stream) as usize), stream))
    }

    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        // SAFETY: the caller's conditions, by which the stream is live too.
        let fence = unsafe { (*(stream.0 as *const Mutex<Stream>)).lock().call(command, then) }?;
        match fence {
            Some(end) if then == Then::Wait => end.wait().map(|()| None),
            fence => Ok(fence.map(|fence| Arc::new(fence) as _)),
        }
    }

    fn ends_work(&self, cause: &DriverCode) -> bool {
        cause.code == vk::Result::ERROR_DEVICE_LOST.as_raw()
    }

    unsafe fn aperture(&self, at: Place) -> Option<usize> {
        // SAFETY: the caller's place is live.
        Some(unsafe { Buffer::at(at) }.0.aperture()? + at.offset)
    }

    #[cfg(feature = "testing")]
    fn baseline(&self) -> Result<Option<Box<dyn crate::driver::PlainCopy + '_>>> {
        Ok(Some(Box::new(plain::Plain::new(self.context()?))))
    }

    fn copies(&self, dst: Kind, src: Kind) -> bool {
        [dst, src].iter().all(|kind| matches!(kind, Kind::Vulkan | Kind::VulkanPinned))
    }

    fn compiler(&self) -> Result<&dyn Compiler> {
        Err(Error::unsupported("Vulkan domains build no kernels; run shaders through wgpu"))
    }
}
