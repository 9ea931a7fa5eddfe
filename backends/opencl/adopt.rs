//! The caller's own contexts, queues and buffers. Each is checked, then retained.
//!
//! Every `unsafe` function here requires that its objects are live, or null.

use cl3::ext::*;

use super::{
    Context, OpenCl, buffer,
    library::{Owned, cl, owned},
    query::{Answer, DeviceId},
};
use crate::{
    Error, Result,
    backends::signals,
    base::{ALIGNMENT, Memory},
};

/// The flags that forbid something which a handle does, by a transfer or by a helper kernel.
const RESTRICTIONS: u64 = CL_MEM_READ_ONLY
    | CL_MEM_WRITE_ONLY
    | CL_MEM_HOST_READ_ONLY
    | CL_MEM_HOST_WRITE_ONLY
    | CL_MEM_HOST_NO_ACCESS;

fn present<T>(what: &str, object: *mut T) -> Result<()> {
    if object.is_null() { Err(Error::invalid(format!("the {what} is null"))) } else { Ok(()) }
}

/// A reference to the caller's context, and one of its devices.
pub(crate) struct UserContext(Owned, DeviceId);

impl UserContext {
    pub(crate) unsafe fn new(context: cl_context, device: cl_device_id) -> Result<Self> {
        present("context", context).and_then(|()| present("device", device))?;
        let devices = cl3::context::get_context_data(context, CL_CONTEXT_DEVICES);
        let devices = Answer("clGetContextInfo", devices).bytes()?;
        if !bytemuck::pod_collect_to_vec::<u8, usize>(&devices).contains(&(device as usize)) {
            return Err(Error::invalid("the device is not one of the context's"));
        }
        // SAFETY: the context is live, and keeps its device so.
        unsafe {
            cl!(clRetainContext(context))
                .map(|()| Self(owned!(context, clReleaseContext), DeviceId::new(device)))
        }
    }

    /// The context of an in-order queue, and a reference to that queue.
    pub(crate) unsafe fn of_queue(queue: cl_command_queue) -> Result<(Self, Owned)> {
        let ask = |name| {
            Answer("clGetCommandQueueInfo", cl3::command_queue::get_command_queue_data(queue, name))
        };
        present("queue", queue)?;
        if ask(CL_QUEUE_PROPERTIES).number::<u64>()? & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return Err(Error::invalid("the queue runs out of order"));
        }
        let [context, device] =
            [CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE].map(|it| ask(it).number::<usize>());
        // SAFETY: the queue is live, and keeps its context and device so.
        unsafe {
            let context = Self::new(context? as _, device? as _)?;
            cl!(clRetainCommandQueue(queue))
                .map(|()| (context, owned!(queue, clReleaseCommandQueue)))
        }
    }
}

impl OpenCl {
    /// A driver that works in the caller's context.
    pub(crate) fn over(UserContext(context, device): UserContext) -> Result<Self> {
        let driver = Self::describe(device)?;
        // SAFETY: `UserContext::new` checked that the context holds the device.
        let context = signals::preserved(|| unsafe { Context::new(context, device) })?;
        driver.context.get_or_init(|| context);
        Ok(driver)
    }

    /// Whether this is open, in that context and on that device.
    pub(crate) fn works_in(&self, UserContext(context, device): &UserContext) -> bool {
        self.device.raw() == device.raw()
            && self.context.get().is_some_and(|own| own.raw() == context.raw())
    }

    /// The first `len` bytes of `mem`.
    pub(crate) unsafe fn adopt_buffer(&self, mem: cl_mem, len: usize) -> Result<Memory> {
        present("cl_mem", mem)?;
        // SAFETY: the buffer is live.
        let ask = |name| unsafe { buffer::ask(mem, name) };
        if ask(CL_MEM_TYPE).number::<u32>()? != CL_MEM_OBJECT_BUFFER {
            return Err(Error::invalid("the cl_mem is an image or a pipe, not a buffer"));
        }
        if ask(CL_MEM_CONTEXT).number::<usize>()? != self.context()?.raw() as usize {
            return Err(Error::invalid(
                "the buffer is of another context; make its domain with `Domain::from_opencl`",
            ));
        }
        let size = ask(CL_MEM_SIZE).number::<usize>()?;
        if len > size {
            return Err(Error::out_of_bounds("adopted", 0, len as u128, size as u64));
        }
        if ask(CL_MEM_FLAGS).number::<u64>()? & RESTRICTIONS != 0 {
            return Err(Error::invalid(
                "the buffer must be CL_MEM_READ_WRITE, with no limit on the host's access",
            ));
        }
        // Some CPU drivers give that very address to kernels, whose vector loads would fault.
        if !ask(CL_MEM_HOST_PTR).number::<usize>()?.is_multiple_of(ALIGNMENT) {
            let reason = format!("the buffer's host pointer is not a multiple of {ALIGNMENT}");
            return Err(Error::invalid(reason));
        }
        // SAFETY: the buffer is live.
        let buffer =
            unsafe { cl!(clRetainMemObject(mem)).map(|()| owned!(mem, clReleaseMemObject)) }?;
        Ok(buffer::memory_of(buffer, self.context()?))
    }
}
