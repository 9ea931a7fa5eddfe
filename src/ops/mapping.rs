//! A range of a piece as a slice: in place where the host can see it, and otherwise as a copy.

use std::{
    fmt,
    ops::{Deref, Range, RangeBounds},
    slice,
};

use super::{Endpoint, Fill, Transfer, run_now};
use crate::{
    Domain, Error, Result,
    access::{Access, MapShare, Piece, piece::check_range},
    base::ALIGNMENT,
    driver::{HostAccess, MapMode},
    layout::Layout,
};

/// Where the bytes of a map are.
enum Source {
    /// At the memory's own address, or nowhere for an empty range.
    InPlace,
    /// In a map by the driver. The gate closes it if the guard is forgotten.
    Driver(MapShare),
    /// In a copy in host memory, from the given offset on.
    Copy(Piece, usize),
}

/// An open map. `P` is the borrow of the piece: only an exclusive one can change the bytes.
pub(crate) struct Mapping<P: Deref<Target = Piece>> {
    piece: P,
    range: Range<usize>,
    mode: MapMode,
    address: usize,
    source: Source,
}

impl<P: Deref<Target = Piece>> Mapping<P> {
    /// Maps `range` at an address that is a multiple of `item_alignment`.
    pub(crate) fn new(
        piece: P,
        range: impl RangeBounds<usize>,
        mode: MapMode,
        item_alignment: usize,
    ) -> Result<Self> {
        let mut map = Self { piece, range: 0..0, mode, address: 0, source: Source::InPlace };
        match map.open(range, item_alignment) {
            Ok(()) => Ok(map),
            Err(error) => Err(map.piece.domain().with_site(map.operation(), error)),
        }
    }

    fn operation(&self) -> &'static str {
        match self.mode {
            MapMode::Read => "map",
            MapMode::Modify => "map_mut",
            MapMode::Overwrite => "map_overwrite",
        }
    }

    fn open(&mut self, range: impl RangeBounds<usize>, item: usize) -> Result<()> {
        self.range = check_range("mapped", range, self.piece.len)?;
        // The address is to be `phase` past a multiple of `alignment`, as the range is in its
        // allocation. In adopted memory that may not suit the items, whose alignment comes first.
        let alignment = self.piece.allocation.alignment.max(item);
        let phase = (self.piece.offset + self.range.start) % alignment;
        let phase = if phase.is_multiple_of(item) { phase } else { 0 };
        let start = self.piece.place(self.range.start).address();
        if self.range.is_empty() {
            self.address = alignment + phase;
        } else if self.piece.domain().info().has_addresses && !start.is_multiple_of(item) {
            return Err(Error::invalid(format!("the range is not aligned to {item} bytes")));
        } else if !self.open_in_place(alignment, phase)? {
            self.open_copy(alignment, phase)?;
        }
        Ok(())
    }

    /// Returns whether the memory could be mapped without a copy.
    fn open_in_place(&mut self, alignment: usize, phase: usize) -> Result<bool> {
        let (piece, range, domain) = (&*self.piece, &self.range, self.piece.domain());
        let by_driver = match domain.info().host {
            _ if piece.allocation.takes_turns() => return Ok(false),
            HostAccess::Resident | HostAccess::Faulting => false,
            _ if piece.allocation.export().is_some() => return Ok(false),
            // On a discrete card the driver's map is a copy too, and a slower one than ours.
            HostAccess::Mappable if domain.device().tuning.shares_ram => true,
            _ => return Ok(false),
        };
        if self.mode == MapMode::Overwrite {
            // Zero nothing unless the driver's address is sure to be aligned.
            if by_driver && !(domain.device().info().shares_ram && alignment == ALIGNMENT) {
                return Ok(false);
            }
            let layout = Layout::Flat(range.len());
            run_now(&Fill::new(self.operation(), piece.end(range.start), layout, &[0]))?;
        }
        let writable = self.mode != MapMode::Read;
        (self.address, self.source) = piece.lend(range, writable, || {
            if !by_driver {
                return Ok((piece.place(range.start).address(), Source::InPlace));
            }
            let mode = if writable { MapMode::Modify } else { MapMode::Read };
            let range = piece.claim(range, Access::Read).range;
            // SAFETY: `lend` has passed the gate, and `takes_turns` says that no other piece exists.
            let share = unsafe { piece.allocation.open_map(range, mode) }?;
            Ok((share.address, Source::Driver(share)))
        })?;
        if by_driver && self.address % alignment != phase {
            return self.close().map(|()| false);
        }
        Ok(true)
    }

    fn open_copy(&mut self, alignment: usize, phase: usize) -> Result<()> {
        let (operation, len) = (self.operation(), phase + self.range.len());
        let create = |domain: &Domain| domain.allocate_as(operation, len, alignment);
        let copy = self.piece.domain().pinned().or_host(create)?;
        if self.mode != MapMode::Overwrite {
            self.transfer(operation, [copy.end(phase), self.piece.end(self.range.start)])?;
        }
        self.address = copy.lend(&(phase..len), true, || Ok(copy.place(phase).address()))?;
        self.source = Source::Copy(copy, phase);
        Ok(())
    }

    fn transfer(&self, operation: &'static str, ends: [Endpoint<'_>; 2]) -> Result<()> {
        run_now(&Transfer::new(operation, ends, Layout::Flat(self.range.len())))
    }

    /// Writes the bytes back, and ends the map.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.close()
    }

    fn close(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.source, Source::InPlace) {
            Source::Driver(share) => self.piece.checked("unmap", || share.close()),
            Source::Copy(copy, phase) if self.mode != MapMode::Read => {
                self.transfer("unmap", [self.piece.end(self.range.start), copy.end(phase)])
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the gate has made the bytes valid, and the borrow of the piece keeps writers away.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.range.len()) }
    }
}

impl Mapping<&mut Piece> {
    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.mode != MapMode::Read);
        // SAFETY: the map is writable, and the piece is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.range.len()) }
    }
}

impl<P: Deref<Target = Piece>> Drop for Mapping<P> {
    fn drop(&mut self) {
        // A failure has spoiled the range or lost the device, so the next access reports it.
        _ = self.close();
    }
}

impl<P: Deref<Target = Piece>> fmt::Debug for Mapping<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {}", self.range, self.piece.domain())
    }
}
