//! A range of an allocation that one handle owns, and the checks of ranges within it.

use std::{
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use super::{Access, Allocation, Claim};
use crate::{
    Domain, Error, Result,
    base::{ALIGNMENT, Place},
    driver::HostAccess,
};

/// Zeroing this much costs less than remembering to.
const ZERO_AT_ONCE: usize = 8 << 10;

pub(crate) struct Piece {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// The bounds as numbers, wide enough that nothing overflows.
#[inline]
pub(crate) fn bounds<T: Copy>(
    range: &impl RangeBounds<T>,
    len: T,
    widen: impl Fn(T) -> u128,
) -> (u128, u128) {
    let start = match range.start_bound() {
        Bound::Included(&start) => widen(start),
        Bound::Excluded(&before) => widen(before) + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => widen(last) + 1,
        Bound::Excluded(&end) => widen(end),
        Bound::Unbounded => widen(len),
    };
    (start, end)
}

#[inline]
pub(crate) fn check_span(
    side: &'static str,
    (start, end): (u128, u128),
    len: usize,
) -> Result<Range<usize>> {
    match (usize::try_from(start), usize::try_from(end)) {
        (Ok(start), Ok(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(Error::out_of_bounds(side, start, end, len as u64)),
    }
}

#[inline]
pub(crate) fn check_range(
    side: &'static str,
    range: impl RangeBounds<usize>,
    len: usize,
) -> Result<Range<usize>> {
    check_span(side, bounds(&range, len, |at| at as u128), len)
}

/// The range of `count` items from `offset`.
#[inline]
pub(crate) fn check_run(
    side: &'static str,
    offset: usize,
    count: usize,
    len: usize,
) -> Result<Range<usize>> {
    check_span(side, (offset as u128, offset as u128 + count as u128), len)
}

impl Piece {
    /// `alignment` is a power of two, and at least [`ALIGNMENT`].
    #[inline]
    pub(crate) fn allocate(domain: &Domain, len: usize, alignment: usize) -> Result<Self> {
        let (device, info) = (domain.device(), domain.info());
        if len == 0 {
            let nowhere = (Place::new(info.kind, 0), 0, alignment);
            let allocation = Arc::new(Allocation::new(domain, None, nowhere, 0..0));
            return Ok(Self { allocation, offset: 0, len });
        }
        let slack = if info.has_addresses { alignment - ALIGNMENT } else { 0 };
        let Some(size) = len.checked_add(slack).filter(|&size| size <= info.largest_allocation)
        else {
            return Err(Error::too_large(len as u128 + slack as u128, info.largest_allocation));
        };
        device.connection.check()?;
        let block = device.allocate(domain.slot, size)?;

        let skip =
            if slack == 0 { 0 } else { block.memory.place.address().wrapping_neg() % alignment };
        let (place, capacity) = (block.memory.place.add(skip), block.size - skip);
        let mut stale = 0..if block.memory.zeroed { 0 } else { len };
        if stale.len() <= ZERO_AT_ONCE && info.host == HostAccess::Resident {
            // SAFETY: the block is resident, holds `len` bytes from here, and is ours alone.
            unsafe { place.pointer::<u8>().write_bytes(0, stale.len()) };
            stale = 0..0;
        }

        let allocation = Allocation::new(domain, Some(block), (place, capacity, alignment), stale);
        Ok(Self { allocation: Arc::new(allocation), offset: 0, len })
    }

    #[inline]
    pub(crate) fn domain(&self) -> &Domain {
        &self.allocation.domain
    }

    #[inline]
    pub(crate) fn place(&self, offset: usize) -> Place {
        self.allocation.place.add(self.offset + offset)
    }

    /// Its range of the allocation.
    pub(crate) fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    /// For a checked range that is not empty.
    pub(crate) fn claim(&self, range: &Range<usize>, access: Access) -> Claim<'_> {
        Claim::new(&self.allocation, self.offset + range.start..self.offset + range.end, access)
    }

    /// Names the operation and the domain in any error of `check`.
    #[inline]
    pub(crate) fn checked<T>(
        &self,
        operation: &'static str,
        check: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        check().map_err(|error| self.domain().with_site(operation, error))
    }
}

impl Domain {
    /// [`Piece::allocate`], with errors that name `operation`.
    #[inline]
    pub(crate) fn allocate_as(
        &self,
        operation: &'static str,
        len: usize,
        alignment: usize,
    ) -> Result<Piece> {
        Piece::allocate(self, len, alignment)
            .map_err(|error| error.at(operation, self.name(), Some(len)))
    }
}

impl Drop for Piece {
    #[inline]
    fn drop(&mut self) {
        self.allocation.drop_piece();
    }
}
