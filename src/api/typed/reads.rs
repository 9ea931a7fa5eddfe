//! A buffer's reads. A blocking read fills the caller's memory, and a queued one makes its own.

use std::ops::{Range, RangeBounds};

use bytemuck::{Pod, cast_slice_mut};

use super::Buffer;
use crate::{Download, Queue, Result, Strided, api::handle::request::SOURCE};

impl<T: Pod> Buffer<T> {
    /// All the items, in a new `Vec`.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.handle.piece().download("to_vec", ..self.len() * Self::SIZE)?.collect()
    }

    /// [`MemoryHandle::read`](crate::MemoryHandle::read), in items.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [T]) -> Result<()> {
        self.handle.read(self.byte_offset("read", SOURCE, offset, out.len())?, cast_slice_mut(out))
    }

    /// [`MemoryHandle::read_rect`](crate::MemoryHandle::read_rect), in items.
    pub fn read_rect(
        &self,
        at: Strided,
        dst: (&mut [T], Strided),
        extent: [usize; 3],
    ) -> Result<()> {
        let dst = (cast_slice_mut(dst.0), Self::rect(dst.1));
        self.handle.read_rect(Self::rect(at), dst, Self::extent(extent))
    }

    /// [`MemoryHandle::read_many`](crate::MemoryHandle::read_many), in items.
    pub fn read_many(&self, parts: &mut [(usize, &mut [T])]) -> Result<()> {
        let parts = parts.iter_mut().map(|(at, out)| (Self::bytes(*at), cast_slice_mut(out)));
        self.handle.read_many(&mut parts.collect::<Vec<_>>())
    }

    /// [`MemoryHandle::read_array`](crate::MemoryHandle::read_array), in items.
    #[cfg(feature = "ndarray")]
    pub fn read_array<D: ndarray::Dimension>(
        &self,
        offset: usize,
        array: &mut ndarray::ArrayRef<T, D>,
    ) -> Result<()> {
        self.handle.read_array(Self::bytes(offset), array)
    }
}

impl<T: Pod + Send> Buffer<T> {
    /// Queues a read of `range` into a new `Vec`, as [`Queue::read`] does.
    pub fn read_on(&self, queue: &Queue, range: impl RangeBounds<usize>) -> Result<Download<T>> {
        let range = self.byte_range("read", SOURCE, range)?;
        queue.download(self.handle.piece().download("read", range)?)
    }

    /// Queues a read of a rect, whose rows come back end to end, as [`Queue::read_rect`] does.
    pub fn read_rect_on(
        &self,
        queue: &Queue,
        at: Strided,
        extent: [usize; 3],
    ) -> Result<Download<T>> {
        queue.download(self.handle.piece().download_rect(Self::rect(at), Self::extent(extent))?)
    }

    /// Queues a read of `ranges`, which come back end to end, as [`Queue::read_many`] does.
    pub fn read_many_on(&self, queue: &Queue, ranges: &[Range<usize>]) -> Result<Download<T>> {
        queue.download(self.handle.piece().download_many(ranges.iter().map(Self::range))?)
    }

    /// Queues a read into a new array of this shape, as [`Queue::read_array`] does.
    #[cfg(feature = "ndarray")]
    pub fn read_array_on<S: ndarray::IntoDimension>(
        &self,
        queue: &Queue,
        offset: usize,
        shape: S,
    ) -> Result<crate::ArrayDownload<T, S::Dim>> {
        queue.read_array(&self.handle, Self::bytes(offset), shape)
    }
}
