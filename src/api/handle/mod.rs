//! The handle: arguments are checked here, and the work is done below.

mod cursor;
mod file_request;
mod files;
mod map;
mod native;
mod pieces;
pub(crate) mod request;
pub(crate) mod shapes;
mod strided;
mod view;

use std::{mem::MaybeUninit, ops::RangeBounds};

pub use cursor::Cursor;
pub use map::{Mapped, MappedMut};
pub use native::Native;
pub use strided::Strided;
use view::Payload;
pub use view::{MemoryHandle, View, backend};

use crate::{
    Domain, Result,
    access::{Piece, piece},
    base::ALIGNMENT,
    cpu::{bytes, pages},
    ops::{Endpoint, run_now},
};

impl MemoryHandle {
    #[inline]
    pub(crate) fn piece(&self) -> &Piece {
        self.as_piece()
    }

    #[inline]
    pub(crate) fn piece_mut(&mut self) -> &mut Piece {
        self.as_piece_mut()
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.piece().len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the bytes are.
    #[inline]
    pub fn domain(&self) -> &Domain {
        self.piece().domain()
    }

    /// Copies `data` in, from `offset` on.
    #[inline]
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        match self.piece_mut().quick_mut(offset, data.len(), data.len()) {
            Some(dst) => bytes::copy_slice(dst, data),
            None => self.write_routed(offset, data)?,
        }
        Ok(())
    }

    fn write_routed(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        run_now(&self.piece().write(offset, Endpoint::source(data))?)
    }

    /// Fills `out` with the bytes from `offset` on.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self.piece().quick(offset, out.len(), out.len()) {
            Some(src) => bytes::copy_slice(out, src),
            None => self.read_routed(offset, out)?,
        }
        Ok(())
    }

    fn read_routed(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        run_now(&self.piece().read(offset, Endpoint::destination(out))?)
    }

    /// As [`MemoryHandle::read`], into memory that was just allocated, and gives it back filled.
    ///
    /// Such a read is bound by page faults. So, like [`MemoryHandle::to_vec`], it asks for huge
    /// pages, and faults them in on several cores.
    pub fn read_uninit<'a>(
        &self,
        offset: usize,
        out: &'a mut [MaybeUninit<u8>],
    ) -> Result<&'a mut [u8]> {
        let (address, len) = (out.as_ptr() as usize, out.len());
        let transfer = self.piece().read(offset, Endpoint::fresh_destination(out))?;
        pages::prefer_huge_pages(address, len);
        run_now(&transfer)?;
        drop(transfer);
        // SAFETY: the read has filled all of `out`.
        Ok(unsafe { std::slice::from_raw_parts_mut(out.as_mut_ptr().cast(), len) })
    }

    /// All the bytes, in a new `Vec`.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.piece().download("to_vec", ..)?.collect()
    }

    /// Repeats `pattern`, of any length, from the start of `range`. The last repeat is cut short.
    ///
    /// An empty pattern is `InvalidArgument`.
    pub fn fill(&mut self, range: impl RangeBounds<usize>, pattern: &[u8]) -> Result<()> {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        if let Ok(range) = piece::check_range("", range, self.len())
            && !pattern.is_empty()
            && let Some(dst) = self.piece_mut().quick_mut(range.start, range.len(), range.len())
        {
            bytes::fill(dst, pattern);
            return Ok(());
        }
        run_now(&self.piece().fill(range, pattern)?)
    }

    /// Copies `range` of `src`, which may be in any domain, to `offset`.
    pub fn copy_from(
        &mut self,
        offset: usize,
        src: &MemoryHandle,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        if let Ok(range) = piece::check_range("", range, src.len())
            && let Some(from) = src.piece().quick(range.start, range.len(), range.len())
            && let Some(to) = self.piece_mut().quick_mut(offset, from.len(), from.len())
        {
            bytes::copy_slice(to, from);
            return Ok(());
        }
        run_now(&self.piece().copy("copy_from", offset, src.piece(), range)?)
    }

    /// Copies `range` to `offset`. The two may overlap, as with `memmove`.
    pub fn copy_within(&mut self, range: impl RangeBounds<usize>, offset: usize) -> Result<()> {
        run_now(&self.piece().copy("copy_within", offset, self.piece(), range)?)
    }

    /// A copy in `domain`.
    pub fn to_domain(&self, domain: &Domain) -> Result<MemoryHandle> {
        self.copy_into("to_domain", domain, self.len(), 1)
    }

    /// Moves the bytes to `domain`. On failure, the handle is as it was.
    ///
    /// Memory from `create_shared` or `attach` is not copied if `domain` can attach it. The handle
    /// then stays one of its holders. [`MemoryHandle::to_domain`] always gives a private copy.
    pub fn move_to(&mut self, domain: &Domain) -> Result<()> {
        self.move_items_to(domain, 1)
    }

    pub(crate) fn move_items_to(&mut self, domain: &Domain, item_alignment: usize) -> Result<()> {
        // Shared memory starts at a multiple of `ALIGNMENT` in every domain, and promises no more.
        let may_attach = item_alignment <= ALIGNMENT;
        if domain != self.domain() && !(may_attach && self.move_by_attaching(domain)) {
            *self = self.copy_into("move_to", domain, self.len(), item_alignment)?;
        }
        Ok(())
    }

    #[cfg(not(unix))]
    pub(crate) fn move_by_attaching(&mut self, _: &Domain) -> bool {
        false
    }

    /// A new handle of `len` bytes, which is no less than this one has, that starts with them.
    pub(crate) fn copy_into(
        &self,
        operation: &'static str,
        domain: &Domain,
        len: usize,
        item_alignment: usize,
    ) -> Result<MemoryHandle> {
        let alignment =
            if domain == self.domain() { self.piece().allocation.alignment } else { ALIGNMENT };
        let new = domain.create_as(operation, len, alignment.max(item_alignment))?;
        run_now(&new.piece().copy(operation, 0, self.piece(), ..)?)?;
        Ok(new)
    }
}
