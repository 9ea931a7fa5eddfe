//! The queued twins of rects and batches.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::{Download, Queue};
use crate::{MemoryHandle, Result, Strided, ops::Endpoint, schedule::Event};

impl Queue {
    /// Queues [`MemoryHandle::write_rect`]. Like [`Queue::write`], it returns once `src` is consumed.
    pub fn write_rect(
        &self,
        dst: &mut MemoryHandle,
        at: Strided,
        src: (&[u8], Strided),
        extent: [usize; 3],
    ) -> Result<Event> {
        let (to, from) = ((dst.piece().end(0), at), (Endpoint::source(src.0), src.1));
        self.submit_borrowed(dst.piece().rect("write_rect", to, from, extent)?)
    }

    /// Queues a read of the rect at `at`, whose rows come back end to end.
    pub fn read_rect(
        &self,
        src: &MemoryHandle,
        at: Strided,
        extent: [usize; 3],
    ) -> Result<Download> {
        self.download(src.piece().download_rect(at, extent)?)
    }

    /// Queues [`MemoryHandle::copy_rect_from`].
    pub fn copy_rect(
        &self,
        dst: &mut MemoryHandle,
        at: Strided,
        src: (&MemoryHandle, Strided),
        extent: [usize; 3],
    ) -> Result<Event> {
        let (to, from) = ((dst.piece().end(0), at), (src.0.piece().end(0), src.1));
        self.submit(dst.piece().rect("copy_rect", to, from, extent)?)
    }

    /// Queues [`MemoryHandle::copy_rect_within`].
    pub fn copy_rect_within(
        &self,
        handle: &mut MemoryHandle,
        from: Strided,
        to: Strided,
        extent: [usize; 3],
    ) -> Result<Event> {
        self.submit(handle.piece().rect_within(from, to, extent)?)
    }

    /// Queues [`MemoryHandle::fill_rect`].
    pub fn fill_rect(
        &self,
        dst: &mut MemoryHandle,
        at: Strided,
        extent: [usize; 3],
        pattern: &[u8],
    ) -> Result<Event> {
        self.submit(dst.piece().fill_rect(at, extent, pattern)?.into_owned(&self.timeline)?)
    }

    /// Queues [`MemoryHandle::write_many`]. Like [`Queue::write`], it returns once the parts are consumed.
    pub fn write_many(&self, dst: &mut MemoryHandle, parts: &[(usize, &[u8])]) -> Result<Event> {
        self.submit_borrowed(dst.piece().with_slices("write_many", parts.iter().copied())?)
    }

    /// Queues a read of `ranges`, which come back end to end.
    pub fn read_many(&self, src: &MemoryHandle, ranges: &[Range<usize>]) -> Result<Download> {
        self.download(src.piece().download_many(ranges.iter().cloned())?)
    }

    /// Queues [`MemoryHandle::copy_many_from`].
    pub fn copy_many(
        &self,
        dst: &mut MemoryHandle,
        src: &MemoryHandle,
        parts: &[(usize, Range<usize>)],
    ) -> Result<Event> {
        self.submit(dst.piece().copy_many(src.piece(), parts.iter().cloned())?)
    }
}
