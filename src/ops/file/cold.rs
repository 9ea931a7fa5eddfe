//! Direct reads of what the page cache lacks. They reach a disk's full speed, which reads through
//! the cache do not.
//!
//! `mincore` says what is cached, and errs on the safe side: where it may not tell, as for a file
//! that the process neither owns nor could write, it calls everything cached. The other ways do
//! not. `cachestat` sees an empty cache through overlayfs, and a read with `RWF_NOWAIT` may start
//! the very readahead that is to be avoided.

use std::{ffi::c_void, fs::File, mem::MaybeUninit, ops::Range, ptr};

use rustix::{
    fs::fstatfs,
    mm::{MapFlags, ProtFlags, mmap, munmap},
    param::page_size,
};

use super::{descriptor::Descriptor, unbuffered};
use crate::layout::{Layout, Role};

/// A smaller load is not worth the look at the cache.
const MIN_LOAD: usize = 512 << 10;
/// How many pages of a load are looked at, at most, before it is taken to be cached.
const MAX_SAMPLES: usize = 32;
/// How many pages of one read are.
const SAMPLES_PER_READ: usize = 3;

/// Pages of a file, mapped only so that `mincore` can be asked. They allow no access, or else
/// `mlockall` would read them all in.
struct Pages {
    address: usize,
    len: usize,
    position: u64,
}

impl Pages {
    fn map(file: &File, range: Range<u64>) -> Option<Self> {
        let position = range.start - range.start % page_size() as u64;
        let len = usize::try_from(range.end - position).ok()?;
        let (access, flags) = (ProtFlags::empty(), MapFlags::SHARED);
        // SAFETY: the system chooses the address, so no other map is replaced.
        let address = unsafe { mmap(ptr::null_mut(), len, access, flags, file, position) }.ok()?;
        Some(Self { address: address as usize, len, position })
    }

    /// For `count` pages spread evenly over `len` bytes, whether each is missing from the cache.
    fn sample(&self, position: u64, len: usize, count: usize) -> impl Iterator<Item = bool> {
        #[expect(clippy::cast_possible_truncation, reason = "it lies within the map")]
        let (start, step) = ((position - self.position) as usize, len / count);
        (0..count).map(move |index| {
            let (at, mut state) = (start + index * step + step / 2, 0);
            let page = (self.address + at - at % page_size()) as *mut c_void;
            // SAFETY: the call touches no mapped page, and writes one byte for the one page.
            let status = unsafe { libc::mincore(page, 1, &raw mut state) };
            status == 0 && state & 1 == 0
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the map is ours, and nothing points into it.
        _ = unsafe { munmap(self.address as *mut c_void, self.len) };
    }
}

/// File systems in RAM have nothing to gain, and those on a network need their readahead.
#[allow(clippy::cast_possible_truncation, reason = "the numbers have 32 bits, in varying types")]
fn is_on_local_disk(file: &File) -> bool {
    // From <linux/magic.h>. libc lacks some of them on some targets.
    const EXT4: u32 = 0xEF53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683E;
    const F2FS: u32 = 0xF2F5_2010;
    const OVERLAYFS: u32 = 0x794C_7630;
    fstatfs(file).is_ok_and(|it| matches!(it.f_type as u32, EXT4 | XFS | BTRFS | F2FS | OVERLAYFS))
}

/// The range of one load, of which some part is not cached.
pub(super) struct ColdRange {
    pages: Pages,
    direct: Descriptor,
}

impl ColdRange {
    /// `None` means that reads through the cache are the best to be had.
    pub(super) fn find(file: &File, position: u64, layout: &Layout) -> Option<Self> {
        if layout.bytes() < MIN_LOAD || !is_on_local_disk(file) {
            return None;
        }
        let span = layout.span(Role::Src);
        let start = position + span.start as u64;
        let pages = Pages::map(file, start..start + span.len() as u64)?;
        let samples = (layout.bytes() / (2 * MIN_LOAD)).clamp(1, MAX_SAMPLES);
        pages.sample(start, span.len(), samples).find(|&is_missing| is_missing)?;
        Some(Self { pages, direct: Descriptor::direct(file).ok()? })
    }

    /// As [`unbuffered::try_read`], unless most of the bytes are cached.
    pub(super) fn try_read(&self, position: u64, buffer: &mut [MaybeUninit<u8>]) -> bool {
        let samples = self.pages.sample(position, buffer.len(), SAMPLES_PER_READ);
        buffer.len() >= unbuffered::MIN_READ
            && samples.filter(|&is_missing| is_missing).count() > SAMPLES_PER_READ / 2
            && unbuffered::try_read(self.direct.file(), position, buffer)
    }
}
