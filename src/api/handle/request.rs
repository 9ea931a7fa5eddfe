//! Turning arguments into checked operations, for blocking methods and their queued twins alike.

use std::ops::{Deref, Range, RangeBounds};

use super::Strided;
use crate::{
    Domain, Error, Result,
    access::{
        Piece,
        piece::{check_range, check_run},
    },
    base::ALIGNMENT,
    layout::{Layout, Part, Parts, Role},
    ops::{Endpoint, Fill, Hint, HintKind, Transfer},
};

pub(crate) const DESTINATION: &str = "destination";
pub(crate) const SOURCE: &str = "source";

/// One end of a rect: its memory, and where the rect lies in that.
pub(crate) type RectEnd<'a> = (Endpoint<'a>, Strided);

fn check_pattern(pattern: &[u8]) -> Result<()> {
    if pattern.is_empty() { Err(Error::invalid("the pattern is empty")) } else { Ok(()) }
}

/// A slice of the caller's, with the borrow that its role in a transfer needs.
trait Slice: Deref<Target = [u8]> {
    const ROLE: Role;
    fn address(self) -> usize;
}

impl Slice for &[u8] {
    const ROLE: Role = Role::Src;
    fn address(self) -> usize {
        self.as_ptr() as usize
    }
}

impl Slice for &mut [u8] {
    const ROLE: Role = Role::Dst;
    fn address(self) -> usize {
        self.as_mut_ptr() as usize
    }
}

fn batch<'a>(
    operation: &'static str,
    [dst, src]: [Endpoint<'a>; 2],
    parts: impl ExactSizeIterator<Item = Result<Part>>,
) -> Result<Transfer<'a>> {
    // The caller's own destinations are `&mut`, so they cannot overlap.
    let (layout, [to, from]) = Parts::layout(parts, dst.domain().is_some())?;
    Ok(Transfer::new(operation, [dst.skip(to), src.skip(from)], layout))
}

impl Piece {
    pub(crate) fn write<'a>(&self, offset: usize, data: Endpoint<'a>) -> Result<Transfer<'a>> {
        let range =
            self.checked("write", || check_run(DESTINATION, offset, data.len(), self.len))?;
        Ok(Transfer::new("write", [self.end(offset), data], Layout::Flat(range.len())))
    }

    pub(crate) fn read<'a>(&self, offset: usize, out: Endpoint<'a>) -> Result<Transfer<'a>> {
        let range = self.checked("read", || check_run(SOURCE, offset, out.len(), self.len))?;
        Ok(Transfer::new("read", [out, self.end(offset)], Layout::Flat(range.len())))
    }

    /// A read whose destination is yet to be made.
    pub(crate) fn download(
        &self,
        operation: &'static str,
        range: impl RangeBounds<usize>,
    ) -> Result<Transfer<'static>> {
        let range = self.checked(operation, || check_range(SOURCE, range, self.len))?;
        Ok(Transfer::new(
            operation,
            [Endpoint::MISSING, self.end(range.start)],
            Layout::Flat(range.len()),
        ))
    }

    pub(crate) fn fill<'p>(
        &self,
        range: impl RangeBounds<usize>,
        pattern: &'p [u8],
    ) -> Result<Fill<'p>> {
        let range = self.checked("fill", || {
            check_pattern(pattern).and_then(|()| check_range(DESTINATION, range, self.len))
        })?;
        Ok(Fill::new("fill", self.end(range.start), Layout::Flat(range.len()), pattern))
    }

    pub(crate) fn copy(
        &self,
        operation: &'static str,
        offset: usize,
        src: &Piece,
        range: impl RangeBounds<usize>,
    ) -> Result<Transfer<'static>> {
        self.checked(operation, || {
            let range = check_range(SOURCE, range, src.len)?;
            check_run(DESTINATION, offset, range.len(), self.len)?;
            Ok(Transfer::new(
                operation,
                [self.end(offset), src.end(range.start)],
                Layout::Flat(range.len()),
            ))
        })
    }

    /// One of the ends is this piece.
    pub(crate) fn rect<'a>(
        &self,
        operation: &'static str,
        (dst, to): RectEnd<'a>,
        (src, from): RectEnd<'a>,
        extent: [usize; 3],
    ) -> Result<Transfer<'a>> {
        let ends = [(to, dst.len()), (from, src.len())];
        let layout = self.checked(operation, || Strided::layout(ends, extent))?;
        Ok(Transfer::new(operation, [dst.skip(to.offset), src.skip(from.offset)], layout))
    }

    /// The rows end to end, to a destination that is yet to be made.
    pub(crate) fn download_rect(
        &self,
        at: Strided,
        extent: [usize; 3],
    ) -> Result<Transfer<'static>> {
        let packed = (Endpoint::MISSING, Strided::packed(extent));
        self.rect("read_rect", packed, (self.end(0), at), extent)
    }

    pub(crate) fn rect_within(
        &self,
        from: Strided,
        to: Strided,
        extent: [usize; 3],
    ) -> Result<Transfer<'static>> {
        const OPERATION: &str = "copy_rect_within";
        let mut transfer = self.rect(OPERATION, (self.end(0), to), (self.end(0), from), extent)?;
        if !transfer.is_flat() && to.may_overlap(from, extent) {
            let room = |domain: &Domain| Piece::allocate(domain, transfer.len(), ALIGNMENT);
            transfer.via = Some(Box::new(self.checked(OPERATION, || self.domain().or_host(room))?));
        }
        Ok(transfer)
    }

    pub(crate) fn fill_rect<'p>(
        &self,
        at: Strided,
        extent: [usize; 3],
        pattern: &'p [u8],
    ) -> Result<Fill<'p>> {
        self.checked("fill_rect", || {
            check_pattern(pattern)?;
            let mut layout = Strided::layout([(at, self.len); 2], extent)?;
            if !extent[0].is_multiple_of(pattern.len()) {
                // Each row starts the pattern again, so rows that touch must stay apart.
                layout = at.unmerged_layout(extent);
            }
            Ok(Fill::new("fill_rect", self.end(at.offset), layout, pattern))
        })
    }

    /// Writes each `&[u8]` at its offset, or fills each `&mut [u8]` from there.
    #[expect(private_bounds, reason = "no other type may implement it")]
    pub(crate) fn with_slices<'d, S: Slice + 'd>(
        &self,
        operation: &'static str,
        parts: impl ExactSizeIterator<Item = (usize, S)>,
    ) -> Result<Transfer<'d>> {
        let side = if S::ROLE == Role::Src { DESTINATION } else { SOURCE };
        let parts = parts.map(|(offset, slice)| {
            let len = check_run(side, offset, slice.len(), self.len)?.len();
            Ok(Part { at: S::ROLE.pair(slice.address(), offset), len })
        });
        // SAFETY: each part has the address of a slice that is borrowed for `'d`, as its role needs.
        let slices = unsafe { Endpoint::scattered(0, S::ROLE) };
        self.checked(operation, || batch(operation, S::ROLE.pair(slices, self.end(0)), parts))
    }

    /// The ranges end to end, to a destination that is yet to be made.
    pub(crate) fn download_many(
        &self,
        ranges: impl ExactSizeIterator<Item = Range<usize>>,
    ) -> Result<Transfer<'static>> {
        let mut total = 0usize;
        let parts = ranges.map(|range| {
            let range = check_range(SOURCE, range, self.len)?;
            let part = Part { at: [total, range.start], len: range.len() };
            total = total
                .checked_add(part.len)
                .ok_or_else(|| Error::too_large(total as u128 + part.len as u128, usize::MAX))?;
            Ok(part)
        });
        self.checked("read_many", || batch("read_many", [Endpoint::MISSING, self.end(0)], parts))
    }

    pub(crate) fn copy_many(
        &self,
        src: &Piece,
        parts: impl ExactSizeIterator<Item = (usize, Range<usize>)>,
    ) -> Result<Transfer<'static>> {
        let parts = parts.map(|(offset, range)| {
            let range = check_range(SOURCE, range, src.len)?;
            check_run(DESTINATION, offset, range.len(), self.len)?;
            Ok(Part { at: Role::Dst.pair(offset, range.start), len: range.len() })
        });
        self.checked("copy_many_from", || batch("copy_many_from", [self.end(0), src.end(0)], parts))
    }

    pub(crate) fn hint(&self, range: impl RangeBounds<usize>, kind: HintKind) -> Result<Hint> {
        let range = self.checked(kind.name(), || check_range("hinted", range, self.len))?;
        Ok(Hint { at: self.end(range.start), range: Layout::Flat(range.len()), kind })
    }
}
