//! Transfers as a plain program makes them, for tests and benchmarks: a `memcpy`, a copy command
//! and a wait. Only the command buffer and its submission are the queue's.

use std::{cell::Cell, iter::empty};

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::{Buffer, Context, library::Named};
use crate::{Kind, Result, base::Place, driver::PlainCopy};

/// Longer transfers go in turns. This fits any heap.
const MAX_STAGING: usize = 64 << 20;

pub(super) struct Plain {
    context: &'static Context,
    /// It grows on need, and is kept between calls with its length.
    staging: Cell<Option<(Buffer, usize)>>,
}

impl Plain {
    pub(super) fn new(context: &'static Context) -> Self {
        Self { context, staging: Cell::new(None) }
    }

    /// Copies between buffers, and waits. Both ranges must be valid, with no conflicting access.
    unsafe fn run(&self, dst: (&Buffer, u64), src: (&Buffer, u64), size: u64) -> Result<()> {
        let device = &self.context.device;
        let [written, read] = [dst, src].map(|(it, at)| it.atoms(&(at..at + size)));
        let region = vk::BufferCopy { src_offset: src.1, dst_offset: dst.1, size };
        let to_host = [vk::MemoryBarrier::default()
            .src_access_mask(Access::TRANSFER_WRITE)
            .dst_access_mask(Access::HOST_READ | Access::HOST_WRITE)];
        // SAFETY: the ranges are the caller's, and the wait follows.
        unsafe {
            for range in written.into_iter().chain(read) {
                device.flush_mapped_memory_ranges(&[range]).named("vkFlushMappedMemoryRanges")?;
            }
            let record = |commands| {
                device.cmd_copy_buffer(commands, src.0.raw, dst.0.raw, &[region]);
                let (from, to, flags) = (Stage::TRANSFER, Stage::HOST, Default::default());
                device.cmd_pipeline_barrier(commands, from, to, flags, &to_host, &[], &[]);
            };
            self.context.run(|queue| queue.submit(empty(), empty(), record))?;
            written.map_or(Ok(()), |range| device.invalidate_mapped_memory_ranges(&[range]))
        }
        .named("vkInvalidateMappedMemoryRanges")
    }
}

impl PlainCopy for Plain {
    unsafe fn copy(&self, dst: Place, src: Place, len: usize) -> Result<()> {
        let needed = len.min(MAX_STAGING);
        let kept = self.staging.take().filter(|&(_, size)| size >= needed);
        let (staging, size) = match kept {
            Some(kept) => kept,
            None => (Buffer::new(self.context, Kind::VulkanPinned, needed)?, needed),
        };
        let mapped = staging.base as *mut u8;
        for start in (0..len).step_by(size) {
            let (dst, src, len) = (dst.add(start), src.add(start), size.min(len - start));
            // SAFETY: the caller's conditions, and the staging buffer has room.
            unsafe {
                if src.kind == Kind::Host {
                    mapped.copy_from_nonoverlapping(src.pointer(), len);
                    self.run(Buffer::at(dst), (&staging, 0), len as u64)?;
                } else {
                    self.run((&staging, 0), Buffer::at(src), len as u64)?;
                    mapped.copy_to_nonoverlapping(dst.pointer(), len);
                }
            }
        }
        self.staging.set(Some((staging, size)));
        Ok(())
    }
}
