//! `cl_khr_external_memory`: buffers over another API's memory.
//!
//! Such a buffer must be acquired before a command uses it, and released before another API does.
//! Nothing tells us when that will be, so each command stands between an acquire and a release.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock, Weak},
};

use super::{
    OpenCl,
    command::Enqueue,
    library::{Owned, cl, enqueue},
};
use crate::{
    Kind, Result,
    base::{Mutex, Place},
};

/// Several queues may read a buffer at once, so each acquire waits for the release before it.
/// The buffer's memory owns this, and drops it before the `cl_mem`, which may then be reused.
type LastRelease = Mutex<Option<Owned>>;

/// Some attached buffers by their `cl_mem`, in the order in which they are locked.
type Named = BTreeMap<usize, Arc<LastRelease>>;

/// A device's attached buffers. Until it has one, its commands take no lock.
#[derive(Default)]
pub(super) struct Attached(OnceLock<Mutex<HashMap<usize, Weak<LastRelease>>>>);

impl Attached {
    pub(super) fn among(&self, places: impl IntoIterator<Item = Place>) -> Named {
        let Some(buffers) = self.0.get().map(Mutex::lock) else { return Named::new() };
        let objects = places.into_iter().filter(|it| it.kind == Kind::OpenCl).map(|it| it.object);
        objects.filter_map(|object| Some((object, buffers.get(&object)?.upgrade()?))).collect()
    }
}

impl OpenCl {
    /// Enqueues `commands` with the buffers acquired. If there are any, the commands neither block
    /// nor make an event, since a fence must follow the release. The queue and the buffers must be live.
    pub(super) unsafe fn while_acquired(
        &self,
        to: Enqueue,
        mut buffers: Named,
        commands: impl FnOnce(Enqueue) -> Result<()>,
    ) -> Result<()> {
        let Some((buffer, last_release)) = buffers.pop_first() else { return commands(to) };
        let (to, buffer, ext) = (to.unwatched(), buffer as _, &self.extensions);
        let mut last = last_release.lock();
        // SAFETY: the caller's conditions, and the lock keeps the last event live.
        unsafe {
            enqueue!(to.after(&last), ext.clEnqueueAcquireExternalMemObjectsKHR(1, &buffer))?;
            let outcome = self.while_acquired(to, buffers, commands);
            let release = |to| enqueue!(to, ext.clEnqueueReleaseExternalMemObjectsKHR(1, &buffer));
            let released = to.event_of(release).map(|event| *last = Some(event));
            // Another queue may wait for that event only once this one is flushed.
            outcome.and(released).and(cl!(clFlush(to.queue)))
        }
    }

    /// The conditions of `Driver::attach` apply.
    #[cfg(unix)]
    pub(super) unsafe fn attach_buffer(
        &self,
        export: &crate::driver::Export,
    ) -> Result<crate::base::Memory> {
        let (context, size) = (self.context()?, export.description.size);
        let buffer = crate::backends::descriptor::hand_over(&export.descriptor, |descriptor| {
            let handle_type = cl3::ext::CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR.into();
            let properties = [handle_type, descriptor.cast_unsigned().into(), 0];
            let (list, no_host) = (properties.as_ptr(), std::ptr::null_mut());
            // SAFETY: the list ends in 0, and the rest is the caller's condition.
            unsafe {
                super::library::owned!(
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
        let (mut memory, last_release) =
            (super::buffer::memory_of(buffer, context), Arc::default());
        let mut buffers = self.attached.0.get_or_init(Mutex::default).lock();
        buffers.retain(|_, known| known.strong_count() > 0);
        buffers.insert(memory.place.object, Arc::downgrade(&last_release));
        memory.owner = Box::new((last_release, memory.owner));
        Ok(memory)
    }
}
