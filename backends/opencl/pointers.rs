//! Memory that has addresses: SVM, and Intel's USM.

use std::{collections::BTreeMap, ptr};

use cl3::ext::*;

use super::{
    Context, OpenCl,
    command::Enqueue,
    library::{cl, cl_create, enqueue, invoke},
};
use crate::{
    Error, Kind, Result,
    backends::memory_at,
    base::{Memory, Mutex, Place, sync::Stripes},
};

/// The length and the number of readers of each SVM allocation, by its address.
///
/// An unmap names only an address, and NVIDIA's driver does not count the maps at one. So readers
/// share one map, of the whole allocation. A writer is always alone.
#[derive(Default)]
pub(super) struct Readers(Stripes<BTreeMap<usize, (usize, usize)>>);

impl OpenCl {
    pub(super) fn allocate_usm(&self, kind: Kind, len: usize) -> Result<Memory> {
        let (ext, context) = (self.extensions, self.context()?.clone());
        let (raw, device, plain) = (context.raw(), context.device(), ptr::null());
        // SAFETY: the context is open and holds the device. Alignment 0 is the largest type's.
        let address = unsafe {
            match kind {
                Kind::UsmHost => cl_create!(ext.clHostMemAllocINTEL(raw, plain, len, 0)),
                Kind::UsmDevice => {
                    cl_create!(ext.clDeviceMemAllocINTEL(raw, device, plain, len, 0))
                }
                _ => cl_create!(ext.clSharedMemAllocINTEL(raw, device, plain, len, 0)),
            }
        }? as usize;
        if address == 0 {
            return Err(Error::out_of_memory("the USM allocation returned null"));
        }
        // SAFETY: the address is an allocation of this context, and is freed once.
        let free = move || _ = unsafe { cl!(ext.clMemFreeINTEL(context.raw(), address as _)) };
        Ok(memory_at(kind, address, free))
    }

    pub(super) fn allocate_svm(&self, kind: Kind, len: usize) -> Result<Memory> {
        /// Addresses belong to the process, so all contexts share one lock.
        static LOCK: Mutex<()> = Mutex::new(());
        let (races, context) = (self.info.quirks.svm_allocation_races, self.context()?.clone());
        let flags = CL_MEM_READ_WRITE
            | if kind == Kind::SvmFine { CL_MEM_SVM_FINE_GRAIN_BUFFER } else { 0 };
        let _alone = races.then(|| LOCK.lock());
        // SAFETY: the context is open. Alignment 0 is that of the largest type: 64 bytes or more.
        let (_, made) = unsafe { invoke!(clSVMAlloc(context.raw(), flags, len, 0)) };
        let Some(address @ 1..) = made.map(|made| made as usize) else {
            return Err(Error::out_of_memory("clSVMAlloc returned null"));
        };
        context.svm_readers.0.lock(address).insert(address, (len, 0));
        Ok(memory_at(kind, address, move || {
            context.svm_readers.0.lock(address).remove(&address);
            let _alone = races.then(|| LOCK.lock());
            // SAFETY: the address is an allocation of this context, and is freed once.
            _ = unsafe { invoke!(clSVMFree(context.raw(), address as _)) };
        }))
    }
}

impl Context {
    /// Lets readers share a map of a range that somebody else allocated, until the result is dropped.
    #[cfg(feature = "svm")]
    pub(crate) fn note_svm(
        self: &std::sync::Arc<Self>,
        address: usize,
        len: usize,
    ) -> Option<Memory> {
        use crate::base::ALIGNMENT;
        // A handle's base is aligned. So is every allocation, which therefore holds the base too.
        let (base, context) = (address - address % ALIGNMENT, self.clone());
        let mut stripe = self.svm_readers.0.lock(base);
        (!stripe.contains_key(&base)).then(|| {
            stripe.insert(base, (address - base + len, 0));
            let forget = move || _ = context.svm_readers.0.lock(base).remove(&base);
            memory_at(Kind::SvmCoarse, base, forget)
        })
    }
}

/// The conditions of `Driver::map` apply, and the maps and unmaps of one allocation must not overlap.
impl Readers {
    /// Changes the number of readers. Returns the length, and the number as it was.
    fn count(&self, at: Place, by: isize) -> (usize, usize) {
        let mut stripe = self.0.lock(at.base);
        let Some((len, readers)) = stripe.get_mut(&at.base) else { return (0, 0) };
        (*len, std::mem::replace(readers, readers.saturating_add_signed(by)))
    }

    pub(super) unsafe fn map(
        &self,
        to: Enqueue,
        at: Place,
        len: usize,
        flags: cl_map_flags,
    ) -> Result<usize> {
        // SAFETY: the caller's conditions, and the range lies within the allocation.
        let map = |at: Place, len| unsafe {
            enqueue!(to, clEnqueueSVMMap(CL_TRUE, flags, at.pointer(), len))
        };
        if flags != CL_MAP_READ {
            map(at, len)?;
        } else if let (whole, 0) = self.count(at, 1) {
            map(Place { offset: 0, ..at }, whole).inspect_err(|_| _ = self.count(at, -1))?;
        }
        Ok(at.address())
    }

    pub(super) unsafe fn unmap(&self, to: Enqueue, at: Place) -> Result<()> {
        let mapped = match self.count(at, -1).1 {
            0 => at,
            1 => Place { offset: 0, ..at },
            _ => return Ok(()),
        };
        // SAFETY: `map` mapped this address.
        unsafe { enqueue!(to, clEnqueueSVMUnmap(mapped.pointer())) }
    }
}
