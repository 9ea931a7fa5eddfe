//! `cl_mem` buffers: plain, pinned and imported.

use std::{ptr, sync::Arc};

use cl3::ext::*;

use super::{
    Context, OpenCl,
    command::Enqueue,
    library::{Owned, cl, cl_create, enqueue, owned},
    query::Answer,
};
use crate::{
    Kind, Result,
    backends::memory_at,
    base::{ALIGNMENT, Memory, Place},
    cpu::pages,
};

/// Intel's GPUs use host memory in place only if its address and length are multiples of this.
const PAGE: usize = 4096;

/// `host` must be 0, or a range of `len` bytes that outlives the result.
pub(super) unsafe fn create(
    context: &Arc<Context>,
    flags: u64,
    len: usize,
    host: usize,
) -> Result<Memory> {
    let flags = CL_MEM_READ_WRITE | flags;
    // SAFETY: the context is open, and the range is the caller's condition.
    unsafe { owned!(clCreateBuffer(context.raw(), flags, len, host as _), clReleaseMemObject) }
        .map(|buffer| memory_of(buffer, context))
}

pub(super) fn memory_of(buffer: Owned, context: &Arc<Context>) -> Memory {
    let place = Place::of_object(Kind::OpenCl, buffer.raw() as usize);
    Memory { place, zeroed: false, owner: Box::new((buffer, context.clone())) }
}

/// The buffer must be live.
pub(super) unsafe fn ask(buffer: cl_mem, name: cl_mem_info) -> Answer {
    Answer("clGetMemObjectInfo", cl3::memory::get_mem_object_data(buffer, name))
}

/// The place must be in a live buffer.
pub(super) unsafe fn sub_buffer(at: Place, len: usize) -> Result<Owned> {
    let buffer = at.object as cl_mem;
    // SAFETY: the buffer is live and keeps its parent so, and the driver checks the region.
    unsafe {
        // An adopted buffer may be a sub-buffer itself, and sub-buffers do not nest.
        let (parent, start) = match ask(buffer, CL_MEM_ASSOCIATED_MEMOBJECT).number::<usize>()? {
            0 => (buffer, 0),
            parent => (parent as cl_mem, ask(buffer, CL_MEM_OFFSET).number::<usize>()?),
        };
        let region = cl_buffer_region { origin: start + at.offset, size: len };
        let (kind, region) = (CL_BUFFER_CREATE_TYPE_REGION, (&raw const region).cast());
        owned!(clCreateSubBuffer(parent, 0, kind, region), clReleaseMemObject)
    }
}

impl OpenCl {
    /// The memory is claimed now, so that exhaustion shows here and not at the first use.
    pub(super) fn allocate_buffer(&self, context: &Arc<Context>, len: usize) -> Result<Memory> {
        // With this flag PoCL allocates at once and checks the result, and it touches no page.
        let flags = if self.info.quirks.aborts_when_exhausted { CL_MEM_ALLOC_HOST_PTR } else { 0 };
        // SAFETY: there is no host range.
        let buffer = unsafe { create(context, flags, len, 0) }?;
        if self.info.is_gpu || !self.info.shares_ram {
            let (to, raw, zero) =
                (context.service(), buffer.place.object as _, [0u8].as_ptr().cast());
            // SAFETY: the buffer is new, and has at least one byte.
            unsafe {
                enqueue!(to, clEnqueueWriteBuffer(raw, CL_TRUE, 0, 1, zero))
                    .and_then(|()| cl!(clFinish(to.queue)))
            }?;
        }
        Ok(buffer)
    }

    /// The buffer stays mapped and takes no commands. Transfers use its address, which drivers
    /// recognise as pinned. Unmapping it would make a discrete card copy it all.
    pub(super) fn allocate_pinned(&self, context: &Arc<Context>, len: usize) -> Result<Memory> {
        let (flags, len, pages) = if self.info.quirks.pins_only_imports {
            let len = len.next_multiple_of(PAGE).min(self.info.kinds[0].largest_allocation);
            (self.import_flags(), len, Some(pages::allocate(len + PAGE)?))
        } else {
            // Nothing promises that a map is aligned.
            (CL_MEM_ALLOC_HOST_PTR, len + ALIGNMENT, None)
        };
        let host = pages.as_ref().map_or(0, |pages| pages.place.address().next_multiple_of(PAGE));
        // SAFETY: the pages have room, and the tuple drops the buffer before them.
        let kept = (unsafe { create(context, flags, len, host) }?, pages, context.clone());
        // SAFETY: the buffer is new. With a host pointer, the specification makes that the result.
        let mapped =
            unsafe { map(context.service(), kept.0.place, len, CL_MAP_READ | CL_MAP_WRITE) }?;
        // Oclgrind knows a map by its address alone, and would take an alias's unmap for this one's.
        let first = mapped + usize::from(super::confine::is_on() && host == 0);
        Ok(memory_at(Kind::OpenClPinned, first.next_multiple_of(ALIGNMENT), move || {
            // Naming the whole tuple makes the closure keep the pages too.
            let whole = &kept;
            let (buffer, _, context) = whole;
            let to = context.service();
            // SAFETY: this is the map made above, and nothing uses it any more.
            _ = unsafe { unmap(to, buffer.place, mapped).and(cl!(clFinish(to.queue))) };
        }))
    }

    /// Intel's cards keep a copy of an import in their own memory unless they are told not to.
    pub(super) fn import_flags(&self) -> cl_mem_flags {
        CL_MEM_USE_HOST_PTR
            | if self.forces_host_memory { CL_MEM_FORCE_HOST_MEMORY_INTEL } else { 0 }
    }
}

/// The conditions of `Driver::map` apply. It makes no event.
pub(super) unsafe fn map(to: Enqueue, at: Place, len: usize, flags: cl_map_flags) -> Result<usize> {
    let (Enqueue { queue, blocking, .. }, mem, offset) = (to, at.object as cl_mem, at.offset);
    let (after, event) = (ptr::null(), ptr::null_mut());
    // SAFETY: the caller's conditions.
    let address = unsafe {
        cl_create!(clEnqueueMapBuffer(queue, mem, blocking, flags, offset, len, 0, after, event))
    };
    Ok(address? as usize)
}

/// `address` must be from a [`map`] of this buffer, and the queue must be live.
pub(super) unsafe fn unmap(to: Enqueue, at: Place, address: usize) -> Result<()> {
    // SAFETY: the caller's conditions.
    unsafe { enqueue!(to, clEnqueueUnmapMemObject(at.object as _, address as _)) }
}
