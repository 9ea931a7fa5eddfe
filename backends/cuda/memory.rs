//! Allocating and freeing the three kinds of CUDA memory.

use cudarc::driver::sys::{self, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED};

use super::{Context, Cuda, discover::attribute, library::cu};
use crate::{Error, Kind, Result, backends::memory_at, base::Memory};

impl Context {
    /// Memory at an address. `free` runs when it is dropped, with this context current.
    #[expect(clippy::cast_possible_truncation, reason = "unified addresses fit a pointer")]
    pub(super) fn memory(
        self,
        kind: Kind,
        address: sys::CUdeviceptr,
        free: impl Fn(sys::CUdeviceptr) -> sys::CUresult + Send + Sync + 'static,
    ) -> Memory {
        memory_at(kind, address as usize, move || _ = self.enter().map(|_entered| free(address)))
    }
}

pub(super) fn allocate(cuda: &Cuda, kind: Kind, len: usize) -> Result<Memory> {
    let context = cuda.context()?;
    let _entered = context.enter()?;
    if kind == Kind::CudaPinned {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the context is current.
        let host = unsafe { cu!(cuMemHostAlloc(out, len, flags)) }?;
        // SAFETY: that call frees what `cuMemHostAlloc` gave, and runs once.
        return Ok(context.memory(kind, host as _, |at| unsafe { sys::cuMemFreeHost(at as _) }));
    }
    let address = if kind == Kind::CudaManaged {
        // The driver would oversubscribe the card, which can hang it. An integrated GPU has no
        // card, and its figure leaves out the page cache, which the system gives up on demand.
        // SAFETY: the call writes only the free size and the total.
        let free = unsafe { cu!(cuMemGetInfo_v2(out, &mut 0)) }?;
        if len > free && attribute(cuda.device, CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0 {
            return Err(Error::out_of_memory(format!("the card has {free} bytes free")));
        }
        let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the context is current.
        unsafe { cu!(cuMemAllocManaged(out, len, flags)) }?
    } else {
        // SAFETY: the context is current.
        unsafe { cu!(cuMemAlloc_v2(out, len)) }?
    };
    // SAFETY: that call frees both device and managed memory, and runs once.
    Ok(context.memory(kind, address, |at| unsafe { sys::cuMemFree_v2(at) }))
}

/// The range must outlive the result.
pub(super) unsafe fn register(context: Context, address: usize, len: usize) -> Result<Memory> {
    let _entered = context.enter()?;
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the range is live, by the caller's condition.
    unsafe { cu!(cuMemHostRegister_v2(address as _, len, flags)) }?;
    // SAFETY: that call undoes the one above, and runs once.
    let unregister = |at| unsafe { sys::cuMemHostUnregister(at as _) };
    let memory = context.memory(Kind::CudaPinned, address as _, unregister);
    // SAFETY: the range was registered above.
    let on_device: u64 = unsafe { cu!(cuMemHostGetDevicePointer_v2(out, address as _, 0)) }?;
    if on_device != address as u64 {
        return Err(Error::unsupported("the device sees registered memory at another address"));
    }
    Ok(memory)
}
