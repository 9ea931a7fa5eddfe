//! `cl_mem` buffers: plain, pinned and imported.

use std::{ffi::c_void, ptr, sync::Arc};

use cl3::{
    ext::{
        CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE, CL_MEM_USE_HOST_PTR,
    },
    types::{CL_TRUE, cl_bool, cl_command_queue, cl_map_flags, cl_mem, cl_mem_flags},
};

use super::{
    Context,
    library::{cl, cl_create},
};
use crate::{
    Kind, Result,
    driver::{ALIGNMENT, Memory, Place},
};

struct Buffer {
    context: Arc<Context>,
    raw: usize,
    /// The address of the map that a pinned buffer keeps for its whole life.
    mapped: Option<usize>,
}

impl Buffer {
    fn create(
        context: &Arc<Context>,
        flags: cl_mem_flags,
        len: usize,
        host: usize,
    ) -> Result<Self> {
        let flags = CL_MEM_READ_WRITE | flags;
        let raw = cl_create!(clCreateBuffer(context.raw(), flags, len, host as *mut c_void))?;
        Ok(Self { context: context.clone(), raw: raw as usize, mapped: None })
    }

    fn place(&self) -> Place {
        Place::new(Kind::OpenCl, self.raw)
    }

    fn into_memory(self, place: Place) -> Memory {
        Memory { place, zeroed: false, owner: Box::new(self) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (raw, queue) = (self.raw as cl_mem, self.context.service());
        if let Some(address) = self.mapped {
            _ = cl!(clEnqueueUnmapMemObject(
                queue,
                raw,
                address as _,
                0,
                ptr::null(),
                ptr::null_mut()
            ));
            _ = cl!(clFinish(queue));
        }
        _ = cl!(clReleaseMemObject(raw));
    }
}

/// With `commit`, the device memory is claimed now, so that exhaustion shows here and not later.
pub(super) fn allocate(context: &Arc<Context>, len: usize, commit: bool) -> Result<Memory> {
    let buffer = Buffer::create(context, 0, len, 0)?;
    if commit {
        let (queue, raw, zero) = (context.service(), buffer.raw as cl_mem, [0u8].as_ptr().cast());
        cl!(clEnqueueWriteBuffer(
            queue,
            raw,
            CL_TRUE,
            0,
            1,
            zero,
            0,
            ptr::null(),
            ptr::null_mut()
        ))?;
        cl!(clFinish(queue))?;
    }
    let place = buffer.place();
    Ok(buffer.into_memory(place))
}

/// The buffer stays mapped and takes no commands: transfers use the address, which drivers
/// recognise as pinned. Unmapping would make a discrete card copy it all.
pub(super) fn allocate_pinned(context: &Arc<Context>, len: usize) -> Result<Memory> {
    // Nothing promises that a map is aligned.
    let padded = len + ALIGNMENT;
    let mut buffer = Buffer::create(context, CL_MEM_ALLOC_HOST_PTR, padded, 0)?;
    let address =
        map(context.service(), buffer.place(), padded, CL_MAP_READ | CL_MAP_WRITE, CL_TRUE)?;
    buffer.mapped = Some(address);
    // Oclgrind knows a map by its address alone, and would take an alias's unmap for this one's.
    let first = address + usize::from(super::confine::is_on());
    Ok(buffer.into_memory(Place::new(Kind::OpenClPinned, first.next_multiple_of(ALIGNMENT))))
}

/// The range must outlive the result.
pub(super) unsafe fn import(context: &Arc<Context>, address: usize, len: usize) -> Result<Memory> {
    let buffer = Buffer::create(context, CL_MEM_USE_HOST_PTR, len, address)?;
    let place = buffer.place();
    Ok(buffer.into_memory(place))
}

pub(super) fn map(
    queue: cl_command_queue,
    at: Place,
    len: usize,
    flags: cl_map_flags,
    blocking: cl_bool,
) -> Result<usize> {
    let (raw, none) = (at.base as cl_mem, ptr::null_mut());
    cl_create!(clEnqueueMapBuffer(
        queue,
        raw,
        blocking,
        flags,
        at.offset,
        len,
        0,
        ptr::null(),
        none
    ))
    .map(|address| address as usize)
}
