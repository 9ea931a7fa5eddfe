//! A handle of items, and the conversions from items to bytes.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Range, RangeBounds},
};

use bytemuck::Pod;

use crate::{
    Domain, Error, Mapped, MappedMut, MemoryHandle, Result, Strided,
    access::piece::{check_range, check_run},
    api::handle::request::{DESTINATION, SOURCE},
    base::ALIGNMENT,
    driver::MapMode,
};

/// A [`MemoryHandle`] whose lengths, offsets and ranges count items of `T`.
///
/// It has the handle's methods, at the same cost. Each transfer has a queued twin, whose name ends
/// in `_on` and which takes the [`Queue`](crate::Queue) first. Only [`Buffer::load`] has different
/// arguments from the handle's method.
///
/// In a rect, the offsets, the pitches and the width of a row count items. Offsets into files count
/// bytes. Errors count items too, except those of rects, batches and arrays, which count bytes.
///
/// ```
/// use memdom::{Buffer, Domain};
///
/// let mut buffer = Buffer::from_slice(&Domain::preferred()?, &[1.0f32, 2.0, 3.0])?;
/// buffer.fill(1.., &[0.5])?;
/// assert_eq!(buffer.to_vec()?, [1.0, 0.5, 0.5]);
/// # Ok::<(), memdom::Error>(())
/// ```
pub struct Buffer<T> {
    pub(super) handle: MemoryHandle,
    items: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) const SIZE: usize = {
        assert!(size_of::<T>() > 0, "a buffer's items must have a size");
        size_of::<T>()
    };

    fn wrap(handle: MemoryHandle) -> Self {
        Self { handle, items: PhantomData }
    }

    fn byte_len(domain: &Domain, operation: &'static str, len: usize) -> Result<usize> {
        let too_large =
            || Error::too_large(len as u128 * Self::SIZE as u128, domain.info().largest_allocation);
        len.checked_mul(Self::SIZE).ok_or_else(|| domain.with_site(operation, too_large()))
    }

    pub(super) fn create(domain: &Domain, operation: &'static str, len: usize) -> Result<Self> {
        let size = Self::byte_len(domain, operation, len)?;
        domain.create_as(operation, size, align_of::<T>().max(ALIGNMENT)).map(Self::wrap)
    }

    /// `len` items that read as zeros.
    pub fn new(domain: &Domain, len: usize) -> Result<Self> {
        Self::create(domain, "create", len)
    }

    /// A copy of `data`.
    pub fn from_slice(domain: &Domain, data: &[T]) -> Result<Self> {
        let mut buffer = Self::create(domain, "create_from", data.len())?;
        buffer.write(0, data)?;
        Ok(buffer)
    }

    /// Views a handle as items, without a copy. If its length is not a whole number of them, or
    /// it is not aligned for them, the error is `InvalidArgument`, and the handle comes back.
    pub fn from_handle(handle: MemoryHandle) -> Result<Self, (Error, MemoryHandle)> {
        let (name, start) = (std::any::type_name::<T>(), handle.piece().place(0).address());
        let reason = if !handle.len().is_multiple_of(Self::SIZE) {
            format!(
                "{} bytes are not a whole number of {name}, which has {}",
                handle.len(),
                Self::SIZE
            )
        } else if !handle.is_empty() && !start.is_multiple_of(align_of::<T>()) {
            format!(
                "the handle does not start at a multiple of {}, as {name} must",
                align_of::<T>()
            )
        } else {
            return Ok(Self::wrap(handle));
        };
        Err((handle.domain().with_site("from_handle", Error::invalid(reason)), handle))
    }

    /// The bytes, without a copy.
    pub fn into_handle(self) -> MemoryHandle {
        self.handle
    }

    /// The bytes, for any call that reads a handle.
    pub fn as_handle(&self) -> &MemoryHandle {
        &self.handle
    }

    /// The bytes, for any call that writes a handle.
    pub fn as_handle_mut(&mut self) -> &mut MemoryHandle {
        &mut self.handle
    }

    /// The number of items.
    #[inline]
    pub fn len(&self) -> usize {
        self.handle.len() / Self::SIZE
    }

    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the items are.
    pub fn domain(&self) -> &Domain {
        self.handle.domain()
    }

    /// Checks a range of items, and gives it in bytes.
    #[inline]
    pub(super) fn byte_range(
        &self,
        operation: &'static str,
        side: &'static str,
        range: impl RangeBounds<usize>,
    ) -> Result<Range<usize>> {
        let range =
            self.handle.piece().checked(operation, || check_range(side, range, self.len()))?;
        Ok(Self::range(&range))
    }

    /// Checks that `count` items fit from `offset` on, and gives the offset in bytes.
    #[inline]
    pub(super) fn byte_offset(
        &self,
        operation: &'static str,
        side: &'static str,
        offset: usize,
        count: usize,
    ) -> Result<usize> {
        self.handle.piece().checked(operation, || check_run(side, offset, count, self.len()))?;
        Ok(offset * Self::SIZE)
    }

    /// Checks a copy of `range` of `src` to `offset`, and gives both in bytes.
    #[inline]
    pub(super) fn copy_bytes(
        &self,
        operation: &'static str,
        src: &Self,
        range: impl RangeBounds<usize>,
        offset: usize,
    ) -> Result<(Range<usize>, usize)> {
        let range = src.byte_range(operation, SOURCE, range)?;
        let offset = self.byte_offset(operation, DESTINATION, offset, range.len() / Self::SIZE)?;
        Ok((range, offset))
    }

    /// Converts without a check. It saturates, so the handle refuses a count that would overflow.
    pub(super) fn bytes(items: usize) -> usize {
        items.saturating_mul(Self::SIZE)
    }

    pub(super) fn range(items: &Range<usize>) -> Range<usize> {
        Self::bytes(items.start)..Self::bytes(items.end)
    }

    pub(super) fn rect(at: Strided) -> Strided {
        let [offset, row_pitch, slice_pitch] =
            [at.offset, at.row_pitch, at.slice_pitch].map(Self::bytes);
        Strided { offset, row_pitch, slice_pitch }
    }

    pub(super) fn extent([width, rows, slices]: [usize; 3]) -> [usize; 3] {
        [Self::bytes(width), rows, slices]
    }

    /// [`MemoryHandle::to_domain`], in items.
    pub fn to_domain(&self, domain: &Domain) -> Result<Self> {
        self.handle
            .copy_into("to_domain", domain, self.handle.len(), align_of::<T>())
            .map(Self::wrap)
    }

    /// [`MemoryHandle::move_to`], in items.
    pub fn move_to(&mut self, domain: &Domain) -> Result<()> {
        self.handle.move_items_to(domain, align_of::<T>())
    }

    /// [`MemoryHandle::resize`], in items.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        self.handle.resize(Self::byte_len(self.domain(), "resize", len)?)
    }

    /// [`MemoryHandle::split_off`], in items.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        self.handle.split_off(self.byte_range("split_off", "split", at..)?.start).map(Self::wrap)
    }

    /// [`MemoryHandle::unsplit`], in items.
    pub fn unsplit(&mut self, other: Self) -> Result<(), Self> {
        self.handle.unsplit(other.handle).map_err(Self::wrap)
    }

    /// [`MemoryHandle::map`], in items.
    pub fn map(&self, range: impl RangeBounds<usize>) -> Result<Mapped<'_, T>> {
        self.handle.map_items(self.byte_range("map", "mapped", range)?)
    }

    /// [`MemoryHandle::map_mut`], in items.
    pub fn map_mut(&mut self, range: impl RangeBounds<usize>) -> Result<MappedMut<'_, T>> {
        let range = self.byte_range("map_mut", "mapped", range)?;
        self.handle.map_items_mut(range, MapMode::Modify)
    }

    /// [`MemoryHandle::map_overwrite`], in items.
    pub fn map_overwrite(&mut self, range: impl RangeBounds<usize>) -> Result<MappedMut<'_, T>> {
        let range = self.byte_range("map_overwrite", "mapped", range)?;
        self.handle.map_items_mut(range, MapMode::Overwrite)
    }
}

impl<T: Pod> TryFrom<MemoryHandle> for Buffer<T> {
    type Error = Error;

    fn try_from(handle: MemoryHandle) -> Result<Self> {
        Self::from_handle(handle).map_err(|(error, _)| error)
    }
}

impl<T> From<Buffer<T>> for MemoryHandle {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.handle
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} in {})", self.len(), std::any::type_name::<T>(), self.domain())
    }
}
