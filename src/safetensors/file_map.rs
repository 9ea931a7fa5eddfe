//! Writing a new file through shared maps. Calls to `pwrite` on one file take its lock in turn,
//! while many threads can copy into a map at once.
//!
//! A store to a page that the file system cannot back raises `SIGBUS`. So a map is made only where
//! its pages can be reserved first, and other files are written with plain calls.

use std::{
    collections::VecDeque,
    fs::{File, Metadata},
    io,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    sync::OnceLock,
};

use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::{
    fs::{FallocateFlags, fallocate, fstatfs},
    io::{Errno, retry_on_intr},
};

use crate::{MemoryHandle, cpu::copiers};

const EXT4: u32 = 0xef53;
const XFS: u32 = 0x5846_5342;
const TMPFS: u32 = 0x0102_1994;
/// What one thread populates at a time: a huge page, so that no two share a page table.
const PIECE: usize = 2 << 20;

pub(super) struct FileMaps<'a> {
    file: &'a File,
    can_map: bool,
    /// The ranges that are being written, oldest first.
    open: VecDeque<(Range<usize>, Option<MemoryHandle>)>,
}

impl<'a> FileMaps<'a> {
    /// Takes a temporary file that nobody else knows of, which is to have `len` bytes.
    pub(super) fn new(file: &'a File, len: u64) -> io::Result<Self> {
        #[allow(clippy::cast_possible_truncation, reason = "the numbers have 32 bits")]
        let can_map = match fstatfs(file)?.f_type as u32 {
            EXT4 | XFS => {
                match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, len)) {
                    Err(Errno::OPNOTSUPP) => false,
                    reserved => reserved.map(|()| true)?,
                }
            }
            // Here a populated page is a reserved one, and `fallocate` would use one core.
            TMPFS => file.set_len(len).map(|()| true)?,
            // Copy-on-write and network file systems can run out in spite of `fallocate`.
            _ => false,
        };
        Ok(Self { file, can_map, open: VecDeque::new() })
    }

    /// Maps the next `range` of the file. All earlier ones but the last `unfinished` are written.
    ///
    /// `None` leaves the range to plain writes, which give the true error if there is no room.
    pub(super) fn next(
        &mut self,
        range: Range<usize>,
        unfinished: usize,
    ) -> Option<&mut MemoryHandle> {
        for (written, map) in self.open.drain(..self.open.len().saturating_sub(unfinished)) {
            drop(map);
            start_writeback(self.file, written);
        }
        let map = self.can_map.then(|| self.populated(&range)).flatten();
        self.can_map = map.is_some();
        self.open.push_back((range, map.map(MemoryHandle::from_owner)));
        self.open.back_mut()?.1.as_mut()
    }

    /// A map with every page in place.
    fn populated(&self, range: &Range<usize>) -> Option<MmapMut> {
        let (start, len, failure) = (range.start as u64, range.len(), OnceLock::new());
        // SAFETY: nobody else knows of the file, and the caller writes this range only here.
        let map = unsafe { MmapOptions::new().offset(start).len(len).map_mut(self.file) }.ok()?;
        _ = map.advise(Advice::HugePage);
        copiers::for_each_piece(copiers::threads(), len, PIECE, |piece| {
            let advised = map.advise_range(Advice::PopulateWrite, piece.start, piece.len());
            _ = advised.map_err(|error| failure.set(error));
        });
        // An emulator may accept the advice and do nothing.
        let is_backed = |status: Metadata| status.blocks() * 512 >= range.end as u64;
        (failure.get().is_none() && self.file.metadata().is_ok_and(is_backed)).then_some(map)
    }
}

/// Lets the disk work while later ranges are copied. The final sync reports any error.
fn start_writeback(file: &File, range: Range<usize>) {
    let [start, len] = [range.start, range.len()].map(|bytes| (bytes as u64).cast_signed());
    // SAFETY: the descriptor is open, and the call takes no pointer.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
}
