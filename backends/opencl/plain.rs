//! OpenCL's own blocking copies, for tests and benchmarks.

use cl3::ext::CL_TRUE;

use super::{
    command::Enqueue,
    extensions::Extensions,
    library::{Owned, cl, enqueue},
};
use crate::{Kind, Result, base::Place, driver::PlainCopy};

pub(super) struct Plain<'a> {
    pub(super) queue: Owned,
    pub(super) extensions: &'a Extensions,
}

impl PlainCopy for Plain<'_> {
    unsafe fn copy(&self, dst: Place, src: Place, len: usize) -> Result<()> {
        let (to, ext) = (Enqueue::blocking(self.queue.raw()), self.extensions);
        let (into, from) = (dst.pointer(), src.pointer());
        let Place { kind, object, offset, .. } = if dst.kind == Kind::Host { src } else { dst };
        // SAFETY: the caller's conditions. A blocking write may return before the device has the
        // bytes, so the queue is finished too.
        unsafe {
            match kind {
                Kind::OpenCl if dst.kind == kind => {
                    enqueue!(to, clEnqueueWriteBuffer(object as _, CL_TRUE, offset, len, from))
                }
                Kind::OpenCl => {
                    enqueue!(to, clEnqueueReadBuffer(object as _, CL_TRUE, offset, len, into))
                }
                Kind::SvmCoarse | Kind::SvmFine => {
                    enqueue!(to, clEnqueueSVMMemcpy(CL_TRUE, into, from, len))
                }
                _ => enqueue!(to, ext.clEnqueueMemcpyINTEL(CL_TRUE, into, from, len)),
            }
            .and(cl!(clFinish(to.queue)))
        }
    }
}
