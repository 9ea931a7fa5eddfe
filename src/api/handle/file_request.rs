//! Turning the arguments of loads and stores into checked operations.
#![forbid(unsafe_code)]

use std::{
    fs::File,
    ops::{Range, RangeBounds},
};

use super::{
    Strided,
    request::{DESTINATION, SOURCE},
};
use crate::{
    Error, Result,
    access::{
        Piece,
        piece::{bounds, check_range, check_span},
    },
    layout::{Layout, Part, Parts, Role},
    ops::{CheckedFile, Conversion, FileTransfer},
};

type Request<'f> = Result<FileTransfer<CheckedFile<'f>>>;

impl CheckedFile<'_> {
    /// Checks a range of the file, and gives its start and its length.
    fn check(&self, (start, end): (u128, u128)) -> Result<(u64, u64)> {
        match (u64::try_from(start), u64::try_from(end)) {
            (Ok(start), Ok(end)) if start <= end && end <= self.limit() => Ok((start, end - start)),
            _ => Err(Error::out_of_bounds("file", start, end, self.limit())),
        }
    }

    /// The limit, as far as a rect's offsets can reach.
    fn rect_limit(&self) -> usize {
        usize::try_from(self.limit()).unwrap_or(usize::MAX)
    }
}

impl Piece {
    /// Checks one part of a load, and gives its position in the file and its range here.
    fn load_part(
        &self,
        offset: usize,
        file: &CheckedFile<'_>,
        range: &impl RangeBounds<u64>,
    ) -> Result<(u64, Range<usize>)> {
        let (position, len) = file.check(bounds(range, file.limit(), u128::from))?;
        let span = (offset as u128, offset as u128 + u128::from(len));
        Ok((position, check_span(DESTINATION, span, self.len)?))
    }

    /// The same, for a store.
    fn store_part(
        &self,
        range: impl RangeBounds<usize>,
        file: &CheckedFile<'_>,
        position: u64,
    ) -> Result<(u64, Range<usize>)> {
        let range = check_range(SOURCE, range, self.len)?;
        file.check((position.into(), u128::from(position) + range.len() as u128))?;
        Ok((position, range))
    }

    pub(crate) fn load<'f>(
        &self,
        offset: usize,
        file: &'f File,
        range: impl RangeBounds<u64>,
    ) -> Request<'f> {
        self.checked("load", || {
            let (_, end) = bounds(&range, u64::MAX, u128::from);
            let file = CheckedFile::for_load(file, u64::try_from(end).unwrap_or(u64::MAX))?;
            let (position, range) = self.load_part(offset, &file, &range)?;
            let layout = Layout::Flat(range.len());
            Ok(FileTransfer::new("load", self.end(offset), (file, position), layout))
        })
    }

    pub(crate) fn store<'f>(
        &self,
        range: impl RangeBounds<usize>,
        file: &'f File,
        position: u64,
    ) -> Request<'f> {
        self.checked("store", || {
            let file = CheckedFile::for_store(file)?;
            let (position, range) = self.store_part(range, &file, position)?;
            let layout = Layout::Flat(range.len());
            Ok(FileTransfer::new("store", self.end(range.start), (file, position), layout))
        })
    }

    pub(crate) fn load_many<'f>(
        &self,
        file: &'f File,
        parts: &[(usize, Range<u64>)],
    ) -> Request<'f> {
        self.checked("load_many", || {
            let first = parts.iter().map(|(_, range)| range.start).min().unwrap_or(0);
            let file = CheckedFile::for_load(file, u64::MAX)?;
            let parts = parts.iter().map(|(offset, range)| self.load_part(*offset, &file, range));
            let (layout, [to, from]) = batch(Role::Dst, first, parts)?;
            Ok(FileTransfer::new("load_many", self.end(to), (file, first + from as u64), layout))
        })
    }

    pub(crate) fn store_many<'f>(
        &self,
        file: &'f File,
        parts: &[(u64, Range<usize>)],
    ) -> Request<'f> {
        self.checked("store_many", || {
            let first = parts.iter().map(|(position, _)| *position).min().unwrap_or(0);
            let file = CheckedFile::for_store(file)?;
            let parts = parts.iter().map(|(at, range)| self.store_part(range.clone(), &file, *at));
            let (layout, [to, from]) = batch(Role::Src, first, parts)?;
            Ok(FileTransfer::new("store_many", self.end(from), (file, first + to as u64), layout))
        })
    }

    pub(crate) fn load_rect<'f>(
        &self,
        at: Strided,
        (file, from): (&'f File, Strided),
        extent: [usize; 3],
    ) -> Request<'f> {
        self.checked("load_rect", || {
            let file = CheckedFile::for_load(file, u64::MAX)?;
            let layout = Strided::layout([(at, self.len), (from, file.rect_limit())], extent)?;
            let file = (file, from.offset as u64);
            Ok(FileTransfer::new("load_rect", self.end(at.offset), file, layout))
        })
    }

    pub(crate) fn store_rect<'f>(
        &self,
        at: Strided,
        (file, to): (&'f File, Strided),
        extent: [usize; 3],
    ) -> Request<'f> {
        self.checked("store_rect", || {
            let file = CheckedFile::for_store(file)?;
            let layout = Strided::layout([(to, file.rect_limit()), (at, self.len)], extent)?;
            let file = (file, to.offset as u64);
            Ok(FileTransfer::new("store_rect", self.end(at.offset), file, layout))
        })
    }

    /// `extent` counts the file's bytes. The converted rows lie end to end from `offset`.
    pub(crate) fn load_converted<'f>(
        &self,
        offset: usize,
        (file, from): (&'f File, Strided),
        extent: [usize; 3],
        conversion: Conversion,
    ) -> Request<'f> {
        self.checked("load", || {
            if !extent[0].is_multiple_of(conversion.from) {
                return Err(Error::invalid("a row to convert must hold whole items"));
            }
            let file = CheckedFile::for_load(file, u64::MAX)?;
            let ends = [(Strided::packed(extent), usize::MAX), (from, file.rect_limit())];
            let layout = Strided::layout(ends, extent)?;
            let len = (layout.bytes() / conversion.from) as u128 * conversion.to as u128;
            check_span(DESTINATION, (offset as u128, offset as u128 + len), self.len)?;
            let file = (file, from.offset as u64);
            Ok(FileTransfer::converting(self.end(offset), file, layout, conversion))
        })
    }
}

/// The layout of checked parts, with the memory in `role` and the file counted from `first`.
fn batch(
    role: Role,
    first: u64,
    parts: impl ExactSizeIterator<Item = Result<(u64, Range<usize>)>>,
) -> Result<(Layout, [usize; 2])> {
    let parts = parts.map(|part| {
        let (position, range) = part?;
        let end = usize::try_from(position - first + range.len() as u64)
            .map_err(|_| Error::invalid("the batch spans more of the file than a usize counts"))?;
        Ok(Part { at: role.pair(range.start, end - range.len()), len: range.len() })
    });
    Parts::layout(parts, true)
}
