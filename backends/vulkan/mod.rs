//! Vulkan 1.2, with transfer commands, and one [shader] for the copies that those do slowly.
//!
//! A [`Stream`] gathers steps and submits them to one of a few [queues](queue) of one family.

mod adapter;
mod context;
mod discover;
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
mod timestamps;

use std::{sync::OnceLock, time::Duration};

use adapter::Adapter;
use ash::vk;
pub(crate) use context::Context;
use context::Point;
pub(super) use discover::discover;
#[cfg(all(test, feature = "testing"))]
pub(crate) use discover::discover_through;
pub(crate) use memory::Buffer;
use queue::MAX_QUEUES;
use stream::Stream;

use crate::{
    DriverCode, Error, Kind, Result,
    base::{Memory, Mutex, Place},
    driver::{Command, DeviceInfo, Driver, RawFence, RawStream, Then, kernel::Compiler},
};

pub(crate) struct Vulkan {
    info: DeviceInfo,
    adapter: Adapter,
    context: OnceLock<&'static Context>,
    /// Keeps threads that race from making a device each.
    opening: Mutex<()>,
}

impl Vulkan {
    #[inline]
    pub(crate) fn context(&self) -> Result<&'static Context> {
        self.context.get().copied().map_or_else(|| self.open_context(), Ok)
    }

    #[cold]
    fn open_context(&self) -> Result<&'static Context> {
        let _opening = self.opening.lock();
        if let Some(context) = self.context.get() {
            return Ok(context);
        }
        let context = super::signals::preserved(|| Context::open(&self.adapter))?;
        Ok(self.context.get_or_init(|| Box::leak(Box::new(context))))
    }
}

/// A fence's handle holds the index of its queue and, if it is timed, the number of its timestamp.
fn fence_at(point: Point, timestamp: Option<usize>) -> RawFence {
    let handle = timestamp.unwrap_or(0) * MAX_QUEUES + point.queue;
    RawFence { handle, value: point.value, timed: timestamp.is_some() }
}

fn timestamp_of(fence: RawFence) -> Option<usize> {
    fence.timed.then_some(fence.handle / MAX_QUEUES)
}

impl From<RawFence> for Point {
    fn from(fence: RawFence) -> Self {
        Self { queue: fence.handle % MAX_QUEUES, value: fence.value }
    }
}

fn timed_fence(stream: &mut Stream) -> Result<RawFence> {
    let Some(timestamp) = stream.context.take_timestamp()? else {
        return Ok(fence_at(stream.end()?, None));
    };
    let point = stream.submit(Some(timestamp)).inspect_err(|_| {
        stream.context.release_timestamp(timestamp.number, Point::default());
    })?;
    Ok(fence_at(point, Some(timestamp.number)))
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
        let allocate = if kind == Kind::VulkanPinned { Buffer::pinned } else { Buffer::on_device };
        allocate(self.context()?, len).map(Buffer::into_memory)
    }

    unsafe fn import(&self, address: usize, len: usize) -> Result<Memory> {
        // SAFETY: the caller keeps the range alive for longer than the result.
        unsafe { Buffer::import(self.context()?, address, len) }.map(Buffer::into_memory)
    }

    #[cfg(unix)]
    fn allocate_shared(&self, kind: Kind, len: usize) -> Result<(Memory, crate::driver::Export)> {
        self.allocate_exported(kind, len)
    }

    #[cfg(unix)]
    unsafe fn attach(&self, kind: Kind, export: &crate::driver::Export) -> Result<Memory> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.attach_exported(kind, export) }
    }

    fn create_stream(&self, _timed: bool) -> Result<RawStream> {
        let stream = Box::new(Mutex::new(Stream::new(self.context()?)));
        Ok(RawStream(Box::into_raw(stream) as usize))
    }

    unsafe fn release_stream(&self, stream: RawStream) {
        // SAFETY: `create_stream` made the box, and the caller gives it up.
        drop(unsafe { Box::from_raw(stream.0 as *mut Mutex<Stream>) });
    }

    unsafe fn submit(
        &self,
        stream: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<RawFence>> {
        // SAFETY: the caller's stream is live.
        let stream = unsafe { &*(stream.0 as *const Mutex<Stream>) };
        let fence = stream.lock().call(|stream| {
            // SAFETY: the caller's conditions.
            unsafe { stream.add(command) }?;
            match then {
                Then::More => Ok(None),
                Then::Return => stream.flush().map(|()| None),
                Then::Fence { timed: true } => timed_fence(stream).map(Some),
                Then::Fence { .. } | Then::Wait => Ok(Some(fence_at(stream.end()?, None))),
            }
        })?;
        match fence {
            Some(end) if then == Then::Wait => self.context()?.wait(end.into()).map(|()| None),
            fence => Ok(fence),
        }
    }

    unsafe fn poll(&self, fence: RawFence) -> Result<bool> {
        self.context()?.poll(fence.into())
    }

    unsafe fn wait(&self, fence: RawFence) -> Result<()> {
        self.context()?.wait(fence.into())
    }

    fn ends_work(&self, cause: &DriverCode) -> bool {
        cause.code == vk::Result::ERROR_DEVICE_LOST.as_raw()
    }

    unsafe fn elapsed(&self, from: RawFence, to: RawFence) -> Result<Duration> {
        match [from, to].map(timestamp_of) {
            [Some(from), Some(to)] => self.context()?.time_between([from, to]),
            _ => Err(Error::unsupported("the device's queues have no clock")),
        }
    }

    unsafe fn release_fence(&self, fence: RawFence) {
        if let (Some(number), Some(context)) = (timestamp_of(fence), self.context.get()) {
            context.release_timestamp(number, fence.into());
        }
    }

    #[inline]
    unsafe fn aperture(&self, at: Place) -> Option<usize> {
        // SAFETY: the caller's place is live.
        Some(unsafe { Buffer::at(at) }.0.aperture()? + at.offset)
    }

    #[cfg(feature = "testing")]
    fn baseline(&self) -> Result<Option<Box<dyn crate::driver::PlainCopy + '_>>> {
        Ok(Some(Box::new(plain::Plain::new(self.context()?)?)))
    }

    fn copies(&self, dst: Kind, src: Kind) -> bool {
        [dst, src].iter().all(|kind| matches!(kind, Kind::Vulkan | Kind::VulkanPinned))
    }

    fn compiler(&self) -> Result<&dyn Compiler> {
        Err(Error::unsupported("Vulkan domains build no kernels; run shaders through wgpu"))
    }
}
