//! Shared virtual memory.

use std::{ffi::c_void, sync::Arc};

use cl3::ext::{CL_MEM_READ_WRITE, CL_MEM_SVM_FINE_GRAIN_BUFFER};

use super::{Context, library::loader};
use crate::{
    Error, Kind, Result,
    driver::{Memory, Place},
};

struct Owner {
    context: Arc<Context>,
    address: usize,
}

impl Drop for Owner {
    fn drop(&mut self) {
        loader().map(|cl| cl.clSVMFree(self.context.raw(), self.address as *mut c_void));
    }
}

pub(super) fn allocate(context: &Arc<Context>, kind: Kind, len: usize) -> Result<Memory> {
    let grain = if kind == Kind::SvmFine { CL_MEM_SVM_FINE_GRAIN_BUFFER } else { 0 };
    // The default alignment is that of the largest type: 64 bytes or more.
    let made =
        loader().and_then(|cl| cl.clSVMAlloc(context.raw(), CL_MEM_READ_WRITE | grain, len, 0));
    match made.map_or(0, |pointer| pointer as usize) {
        0 => Err(Error::out_of_memory("clSVMAlloc returned null")),
        address => Ok(Memory {
            place: Place::new(kind, address),
            zeroed: false,
            owner: Box::new(Owner { context: context.clone(), address }),
        }),
    }
}
