//! `cl_khr_external_memory`: buffers over another API's memory.
//!
//! Such a buffer must be acquired before a command uses it, and released before another API does.
//! Nothing tells us when that will be, so each command stands between an acquire and a release.

use std::{
    collections::HashMap,
    ffi::c_void,
    mem, ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use cl3::ext::*;
use smallvec::SmallVec;

use super::{
    OpenCl,
    library::{Owned, cl, invoke, owned},
};
use crate::{
    Kind, Result,
    base::{Mutex, Place},
    driver::Command,
};

type HandOff = unsafe extern "C" fn(
    cl_command_queue,
    cl_uint,
    *const cl_mem,
    cl_uint,
    *const cl_event,
    *mut cl_event,
) -> cl_int;

/// A device's attached buffers, and its platform's functions for them.
#[derive(Default)]
#[allow(non_snake_case, reason = "errors take their names from the fields")]
pub(super) struct External {
    clEnqueueAcquireExternalMemObjectsKHR: Option<HandOff>,
    clEnqueueReleaseExternalMemObjectsKHR: Option<HandOff>,
    /// By `cl_mem`.
    buffers: Mutex<HashMap<usize, Arc<LastRelease>>>,
    /// The length of `buffers`, which spares other commands the lock.
    count: AtomicUsize,
}

/// Several queues may read a buffer at once, so each acquire waits for the release before it.
type LastRelease = Mutex<Option<Owned>>;

/// The attached buffers that one command names, in the order in which they are locked.
pub(super) type Attached = SmallVec<[(usize, Arc<LastRelease>); 2]>;

impl External {
    /// The platform must be live.
    pub(super) unsafe fn resolve(platform: cl_platform_id) -> Self {
        // SAFETY: the caller's condition, and both functions have that type.
        let find = |name: &std::ffi::CStr| unsafe {
            let (_, found) =
                invoke!(clGetExtensionFunctionAddressForPlatform(platform, name.as_ptr()));
            mem::transmute::<*mut c_void, Option<HandOff>>(found.unwrap_or(ptr::null_mut()))
        };
        Self {
            clEnqueueAcquireExternalMemObjectsKHR: find(c"clEnqueueAcquireExternalMemObjectsKHR"),
            clEnqueueReleaseExternalMemObjectsKHR: find(c"clEnqueueReleaseExternalMemObjectsKHR"),
            ..Self::default()
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.clEnqueueAcquireExternalMemObjectsKHR.is_some()
            && self.clEnqueueReleaseExternalMemObjectsKHR.is_some()
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.count.load(Ordering::Relaxed) == 0
    }

    #[inline]
    pub(super) fn among(&self, places: impl IntoIterator<Item = Place>) -> Attached {
        if self.is_empty() {
            return Attached::new();
        }
        let buffers = self.buffers.lock();
        let objects = places.into_iter().filter(|it| it.kind == Kind::OpenCl).map(|it| it.object);
        let mut found: Attached =
            objects.filter_map(|object| Some((object, buffers.get(&object)?.clone()))).collect();
        found.sort_unstable_by_key(|(object, _)| *object);
        found.dedup_by_key(|(object, _)| *object);
        found
    }

    /// A user's kernel names its memory only when it is launched, and is dealt with there.
    #[inline]
    pub(super) fn named_by(&self, command: Command<'_>) -> Attached {
        match command {
            _ if self.is_empty() => Attached::new(),
            Command::Copy { dst, src, .. }
            | Command::CopyRuns { dst, src, .. }
            | Command::CopyRows { dst: (dst, _), src: (src, _), .. } => self.among([dst, src]),
            Command::Fill { dst: at, .. }
            | Command::Unmap { at, .. }
            | Command::Publish { at, .. }
            | Command::Migrate { at, .. } => self.among([at]),
            Command::Helper { memory, .. } => self.among(memory.iter().copied()),
            Command::Marker | Command::Await(_) | Command::Advise { .. } | Command::Custom(_) => {
                Attached::new()
            }
        }
    }

    /// Enqueues `commands`, which must not block, with the buffers acquired. The queue and the
    /// buffers must be live.
    pub(super) unsafe fn while_acquired(
        &self,
        queue: cl_command_queue,
        buffers: &[(usize, Arc<LastRelease>)],
        commands: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut acquired = SmallVec::<[_; 2]>::new();
        let all_acquired = buffers.iter().try_for_each(|(object, last_release)| {
            let (buffer, last_release) = (*object as cl_mem, last_release.lock());
            let event = last_release.as_ref().map(|event| event.raw());
            let (count, after) =
                event.as_ref().map_or((0, ptr::null()), |it| (1, ptr::from_ref(it)));
            let none = ptr::null_mut();
            // SAFETY: the caller's conditions, and the lock keeps the event live.
            unsafe {
                cl!(self
                    .clEnqueueAcquireExternalMemObjectsKHR(queue, 1, &buffer, count, after, none))
            }?;
            acquired.push((buffer, last_release));
            Ok(())
        });
        let mut outcome = all_acquired.and_then(|()| commands());
        for (buffer, last_release) in &mut acquired {
            let (mut event, none) = (ptr::null_mut(), ptr::null());
            // SAFETY: the caller's conditions, and the event is new.
            let released = unsafe {
                cl!(self
                    .clEnqueueReleaseExternalMemObjectsKHR(queue, 1, &*buffer, 0, none, &mut event))
                .map(|()| **last_release = Some(owned!(event, clReleaseEvent)))
            };
            outcome = outcome.and(released);
        }
        // SAFETY: the queue is live. Another may wait for its events only once it is flushed.
        outcome.and(unsafe { cl!(clFlush(queue)) })
    }
}

/// Keeps a buffer listed. It is dropped before the buffer, whose handle may then be reused.
#[cfg(unix)]
struct Listed(Arc<External>, usize);

#[cfg(unix)]
impl Drop for Listed {
    fn drop(&mut self) {
        let _last_release = self.0.buffers.lock().remove(&self.1);
        self.0.count.fetch_sub(1, Ordering::Relaxed);
    }
}

impl OpenCl {
    /// The conditions of `Driver::attach` apply.
    #[cfg(unix)]
    pub(super) unsafe fn attach_buffer(
        &self,
        export: &crate::driver::Export,
    ) -> Result<crate::base::memory::Memory> {
        let (context, size) = (self.context()?, export.description.size);
        let buffer = crate::backends::descriptor::hand_over(&export.descriptor, |descriptor| {
            let handle_type = CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR.into();
            let properties: [cl_mem_properties; 3] =
                [handle_type, descriptor.cast_unsigned().into(), 0];
            let (list, no_host) = (properties.as_ptr(), ptr::null_mut());
            // SAFETY: the list ends in 0, and the rest is the caller's condition.
            unsafe {
                owned!(
                    clCreateBufferWithProperties(context.raw(), list, 0, size, no_host),
                    clReleaseMemObject
                )
            }
        });
        // NVIDIA's code for a fault is also its code for any unknown error, and no work has run here.
        let buffer = buffer.map_err(|error| match error {
            crate::Error::DeviceLost { cause, .. } => crate::Error::driver(cause),
            other => other,
        })?;
        let mut memory = super::buffer::memory_of(buffer, context);
        let listed = Listed(self.external.clone(), memory.place.object);
        self.external.buffers.lock().insert(listed.1, Arc::default());
        self.external.count.fetch_add(1, Ordering::Relaxed);
        memory.owner = Box::new((listed, memory.owner));
        Ok(memory)
    }
}
