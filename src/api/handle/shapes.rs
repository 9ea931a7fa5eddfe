//! Rects and batches.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::{MemoryHandle, Strided};
use crate::{
    Result,
    cpu::{bytes, copiers},
    layout::RUN_COST,
    ops::{Endpoint, run_now},
};

impl MemoryHandle {
    /// Copies a rect of `extent` (`[bytes in a row, rows, slices]`) from `src` to `at`. The bytes
    /// between the rows stay as they are.
    ///
    /// ```
    /// use memdom::{Domain, Strided};
    ///
    /// let mut image = Domain::preferred()?.create(8)?;
    /// let (extent, at) = ([2, 2, 1], Strided { offset: 1, row_pitch: 4, slice_pitch: 0 });
    /// image.write_rect(at, (b"abcd", Strided::packed(extent)), extent)?;
    /// assert_eq!(image.to_vec()?, b"\0ab\0\0cd\0");
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn write_rect(
        &mut self,
        at: Strided,
        src: (&[u8], Strided),
        extent: [usize; 3],
    ) -> Result<()> {
        let (to, from) = ((self.piece().end(0), at), (Endpoint::source(src.0), src.1));
        run_now(&self.piece().rect("write_rect", to, from, extent)?)
    }

    /// Copies the rect at `at` to `dst`.
    pub fn read_rect(
        &self,
        at: Strided,
        dst: (&mut [u8], Strided),
        extent: [usize; 3],
    ) -> Result<()> {
        let (to, from) = ((Endpoint::destination(dst.0), dst.1), (self.piece().end(0), at));
        run_now(&self.piece().rect("read_rect", to, from, extent)?)
    }

    /// Copies a rect from a handle in any domain to `at`.
    pub fn copy_rect_from(
        &mut self,
        at: Strided,
        src: (&MemoryHandle, Strided),
        extent: [usize; 3],
    ) -> Result<()> {
        let (to, from) = ((self.piece().end(0), at), (src.0.piece().end(0), src.1));
        run_now(&self.piece().rect("copy_rect_from", to, from, extent)?)
    }

    /// Copies the rect at `from` to `to`. If they may overlap, it goes through temporary memory.
    pub fn copy_rect_within(
        &mut self,
        from: Strided,
        to: Strided,
        extent: [usize; 3],
    ) -> Result<()> {
        run_now(&self.piece().rect_within(from, to, extent)?)
    }

    /// Fills each row of a rect as [`MemoryHandle::fill`] would.
    pub fn fill_rect(&mut self, at: Strided, extent: [usize; 3], pattern: &[u8]) -> Result<()> {
        run_now(&self.piece().fill_rect(at, extent, pattern)?)
    }

    /// The cost of a batch of offsets and lengths, if it may be quick and all are in bounds.
    #[inline]
    fn batch_cost(&self, mut parts: impl Iterator<Item = (usize, usize)>) -> Option<usize> {
        self.piece().quick(0, 1, 0)?;
        let cost = parts.try_fold(0usize, |cost, (offset, len)| {
            offset.checked_add(len).filter(|&end| end <= self.len())?;
            cost.checked_add(len)?.checked_add(RUN_COST)
        })?;
        // Other threads would need a table, and making that takes as long as copying small parts.
        Some(match copiers::threads() {
            1 => 0,
            threads => cost / (1 + 4 / threads),
        })
    }

    /// Writes each part at its offset. All are checked first, and where they overlap, the later
    /// one wins. Small parts are packed, sent together, and placed by the device.
    pub fn write_many(&mut self, parts: &[(usize, &[u8])]) -> Result<()> {
        self.write_each(parts.iter().copied())
    }

    #[inline]
    pub(crate) fn write_each<'d>(
        &mut self,
        parts: impl ExactSizeIterator<Item = (usize, &'d [u8])> + Clone,
    ) -> Result<()> {
        let (cost, len) =
            (self.batch_cost(parts.clone().map(|(at, data)| (at, data.len()))), self.len());
        let Some(all) = cost.and_then(|cost| self.piece_mut().quick_mut(0, len, cost)) else {
            return run_now(&self.piece().with_slices("write_many", parts)?);
        };
        parts.for_each(|(at, data)| bytes::copy_slice(&mut all[at..][..data.len()], data));
        Ok(())
    }

    /// Fills each part from its offset. All are checked first.
    pub fn read_many(&self, parts: &mut [(usize, &mut [u8])]) -> Result<()> {
        let cost = self.batch_cost(parts.iter().map(|(at, out)| (*at, out.len())));
        let parts = parts.iter_mut().map(|(at, out)| (*at, &mut **out));
        let Some(all) = cost.and_then(|cost| self.piece().quick(0, self.len(), cost)) else {
            return run_now(&self.piece().with_slices("read_many", parts)?);
        };
        parts.for_each(|(at, out)| bytes::copy_slice(out, &all[at..][..out.len()]));
        Ok(())
    }

    /// Copies each range of `src` to its offset, as [`MemoryHandle::write_many`] does.
    pub fn copy_many_from(
        &mut self,
        src: &MemoryHandle,
        parts: &[(usize, Range<usize>)],
    ) -> Result<()> {
        // A reversed range gets a length that is out of bounds.
        let len = |range: &Range<usize>| range.end.checked_sub(range.start).unwrap_or(usize::MAX);
        if let Some(cost) = src.batch_cost(parts.iter().map(|(_, range)| (range.start, len(range))))
            && let Some(from) = src.piece().quick(0, src.len(), cost)
        {
            let parts = parts.iter().map(|(at, range)| (*at, &from[range.clone()]));
            if self.batch_cost(parts.clone().map(|(at, data)| (at, data.len()))).is_some() {
                return self.write_each(parts);
            }
        }
        run_now(&self.piece().copy_many(src.piece(), parts.iter().cloned())?)
    }
}
