//! `cl_arm_import_memory_host`, by which Arm's GPUs use host memory in place.
//!
//! The specification lets such a buffer be a kernel's argument, and little else: it takes no read,
//! write, copy, fill or map, and has no sub-buffers. So the host uses its address, a helper kernel
//! copies between it and other buffers, and every other command works on [`StandIns`].

use std::ptr;

use cl3::ext::*;

use super::{OpenCl, buffer, command::Enqueue, library::owned};
use crate::{
    Error, Kind, Result,
    base::{Memory, Place},
    driver::{Command, Driver, Helper, MapMode},
};

/// The bytes that one group of the copying kernel moves in a round.
const GROUP_BYTES: usize = 16 * Helper::GROUP;
const MAX_GROUPS: usize = 256;

/// Whether the place is in such an import. No other buffer has an address.
pub(super) fn is_import(place: Place) -> bool {
    place.kind == Kind::OpenCl && place.base != 0
}

/// Ordinary buffers that take the place of ranges of imports for one command. They may be dropped
/// once that is enqueued, because the driver keeps a buffer until its commands have ended.
pub(super) struct StandIns<'a> {
    opencl: &'a OpenCl,
    to: Enqueue,
    buffers: Vec<Memory>,
    /// The range, the stand-in and the length of each that is written.
    pub(super) written: Vec<(Place, Place, usize)>,
}

/// The conditions of `Driver::submit` apply to the queue, and to each range.
impl<'a> StandIns<'a> {
    pub(super) fn new(opencl: &'a OpenCl, to: Enqueue) -> Self {
        Self { opencl, to: to.unwatched(), buffers: Vec::new(), written: Vec::new() }
    }

    /// A stand-in for a range of an import. Any other place stands for itself.
    pub(super) unsafe fn of(&mut self, at: Place, len: usize, mode: MapMode) -> Result<Place> {
        if !is_import(at) {
            return Ok(at);
        }
        // SAFETY: there is no host range.
        let buffer = unsafe { buffer::create(self.opencl.context()?, 0, len, 0) }?;
        let stand_in = buffer.place;
        self.buffers.push(buffer);
        if mode != MapMode::Overwrite {
            // SAFETY: the caller may read the range, and both have that length.
            unsafe { self.opencl.copy_by_kernel(self.to, stand_in, at, len) }?;
        }
        self.written.extend((mode != MapMode::Read).then_some((at, stand_in, len)));
        Ok(stand_in)
    }

    pub(super) unsafe fn write_back(self) -> Result<()> {
        // SAFETY: the caller may write the range, and both have that length.
        let copy = |(dst, src, len)| unsafe { self.opencl.copy_by_kernel(self.to, dst, src, len) };
        self.written.into_iter().try_for_each(copy)
    }
}

impl OpenCl {
    /// The conditions of `Driver::import` apply.
    pub(super) unsafe fn import_by_arm(&self, at: usize, len: usize) -> Result<Memory> {
        if !self.has_helpers() {
            return Err(Error::unsupported("an import needs the helper kernels, which cannot run"));
        }
        let (ext, context) = (&self.extensions, self.context()?);
        let (raw, flags, host_memory) = (context.raw(), CL_MEM_READ_WRITE, ptr::null());
        // SAFETY: the context is open, and the range is the caller's condition.
        let made = unsafe {
            owned!(ext.clImportMemoryARM(raw, flags, host_memory, at as _, len), clReleaseMemObject)
        };
        let import = buffer::memory_of(made?, context);
        Ok(Memory { place: Place { base: at, ..import.place }, ..import })
    }

    /// Does the work of a command that names an import. It makes no event. The conditions of
    /// `Driver::submit` apply, here and to the method below.
    pub(super) unsafe fn translate_for_arm(
        &self,
        to: Enqueue,
        mut command: Command<'_>,
    ) -> Result<()> {
        use MapMode::{Modify, Overwrite, Read};
        let (to, mut stand_ins) =
            (Enqueue { event: ptr::null_mut(), ..to }, StandIns::new(self, to));
        // SAFETY: the caller's conditions, and each stand-in is as long as the range that is used.
        unsafe {
            match &mut command {
                Command::Copy { dst, src, len } if dst.kind == src.kind => {
                    return self.copy_by_kernel(to, *dst, *src, *len);
                }
                Command::Copy { dst, src, len } => {
                    *dst = stand_ins.of(*dst, *len, Overwrite)?;
                    *src = stand_ins.of(*src, *len, Read)?;
                }
                Command::CopyRows { dst, src, width, rows } => {
                    dst.0 = stand_ins.of(dst.0, (*rows - 1) * dst.1 + *width, Modify)?;
                    src.0 = stand_ins.of(src.0, (*rows - 1) * src.1 + *width, Read)?;
                }
                Command::Fill { dst, len, .. } => *dst = stand_ins.of(*dst, *len, Overwrite)?,
                // Nothing was mapped or can move, and the driver keeps the caches coherent by itself.
                _ => return Ok(()),
            }
            self.translate(to, command)?;
            stand_ins.write_back()
        }
    }

    unsafe fn copy_by_kernel(&self, to: Enqueue, dst: Place, src: Place, len: usize) -> Result<()> {
        let values = [dst.offset, src.offset, len].map(|value| value as u64);
        let groups = len.div_ceil(GROUP_BYTES).min(MAX_GROUPS);
        // SAFETY: the kernel copies exactly that run, with any number of groups.
        unsafe { self.launch_helper(to, Helper::Copy, &[dst, src], &values, groups) }
    }
}
