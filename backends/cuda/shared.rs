//! Device memory that has a descriptor. CUDA's own comes from its virtual memory calls, and
//! Vulkan's is external memory.

use std::{
    ffi::{c_int, c_void},
    mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use cudarc::driver::{
    result::external_memory,
    sys::{self, CUmemAllocationHandleType as HandleType},
};

use super::{
    Cuda,
    library::{cu, translate},
};
use crate::{
    Kind, Result,
    backends::descriptor::hand_over,
    base::Memory,
    driver::{Description, Export},
};

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// One reference to physical memory. A mapping and a descriptor each hold another. The context
/// must be current when it is dropped.
struct Physical(sys::CUmemGenericAllocationHandle);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and is released once.
        unsafe { sys::cuMemRelease(self.0) };
    }
}

impl Cuda {
    fn location(&self) -> sys::CUmemLocation {
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
        // SAFETY: it is a type and an ordinal. Since CUDA 13.2 the ordinal is in a union, so no
        // struct expression suits every version of the bindings.
        unsafe { mem::transmute([on_device, self.device]) }
    }

    pub(super) fn allocate_exported(&self, len: usize) -> Result<(Memory, Export)> {
        let _entered = self.enter()?;
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: self.location(),
            // SAFETY: zero is valid in every field, and asks for nothing.
            ..unsafe { mem::zeroed() }
        };
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut descriptor: c_int = -1;
        // SAFETY: the context is current, each call writes only its first argument, and the
        // descriptor is new.
        unsafe {
            let unit: usize =
                cu!(cuMemGetAllocationGranularity(out, &raw const properties, least))?;
            let size = len.next_multiple_of(unit.max(1));
            let handle = cu!(cuMemCreate(out, size, &raw const properties, 0))?;
            let physical = Physical(handle);
            let memory = self.map_physical(&physical, size)?;
            cu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0))?;
            let description = Description::new(&self.info, Kind::Cuda, size);
            Ok((memory, Export::new(OwnedFd::from_raw_fd(descriptor), description)?))
        }
    }

    /// The conditions of `Driver::attach` apply.
    pub(super) unsafe fn attach_exported(&self, export: &Export) -> Result<Memory> {
        let _entered = self.enter()?;
        if export.description.kind != Kind::Cuda {
            // SAFETY: the context is current, and the rest is the caller's condition.
            return unsafe { self.attach_external(export) };
        }
        let number = export.descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the context is current. This call leaves the descriptor with us.
        unsafe {
            let handle = cu!(cuMemImportFromShareableHandle(out, number, DESCRIPTOR))?;
            self.map_physical(&Physical(handle), export.description.size)
        }
    }

    /// The context must be current. The driver refuses a size that the memory does not have.
    unsafe fn map_physical(&self, physical: &Physical, size: usize) -> Result<Memory> {
        let context = self.context()?;
        let access = sys::CUmemAccessDesc {
            location: self.location(),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: each call takes the range that the first one reserved, which is freed once.
        unsafe {
            let address = cu!(cuMemAddressReserve(out, size, 0, 0, 0))?;
            cu!(cuMemMap(address, size, 0, physical.0, 0))
                .inspect_err(|_| _ = sys::cuMemAddressFree(address, size))?;
            let memory = context.memory(Kind::Cuda, address, move |at| {
                sys::cuMemUnmap(at, size);
                sys::cuMemAddressFree(at, size)
            });
            cu!(cuMemSetAccess(address, size, &raw const access, 1))?;
            Ok(memory)
        }
    }

    /// The context must be current, and the conditions of `Driver::attach` apply.
    unsafe fn attach_external(&self, export: &Export) -> Result<Memory> {
        let Description { size, is_dedicated, .. } = export.description;
        let (context, size) = (self.context()?, size as u64);
        let mut source = sys::CUDA_EXTERNAL_MEMORY_HANDLE_DESC {
            type_: sys::CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
            // SAFETY: it is a union of a number and pointers.
            handle: unsafe { mem::zeroed() },
            size,
            flags: if is_dedicated { sys::CUDA_EXTERNAL_MEMORY_DEDICATED } else { 0 },
            reserved: [0; 16],
        };
        // SAFETY: the caller's conditions. The buffer is freed before its memory, and each once.
        unsafe {
            let external = hand_over(&export.descriptor, |descriptor| {
                source.handle.fd = descriptor;
                cu!(cuImportExternalMemory(out, &raw const source))
            })? as usize;
            let destroy = move || sys::cuDestroyExternalMemory(external as _);
            let whole = external_memory::get_mapped_buffer(external as _, 0, size);
            let address = translate("cuExternalMemoryGetMappedBuffer", whole)
                .inspect_err(|_| _ = destroy())?;
            Ok(context.memory(Kind::Cuda, address, move |at| {
                sys::cuMemFree_v2(at);
                destroy()
            }))
        }
    }
}
