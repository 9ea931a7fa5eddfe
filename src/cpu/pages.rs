//! Getting memory from the system. Fresh memory is bound by page faults, so large pieces ask for
//! huge pages.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use memmap2::MmapMut;

use super::{copiers, headroom::Charge};
use crate::{
    Error, Kind, Result,
    base::{ALIGNMENT, Memory, Place, Unforked},
};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The unit in which small blocks come from the heap.
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "the bytes are used by address")] [u8; ALIGNMENT]);

const _: () = assert!(align_of::<Line>() == ALIGNMENT);

/// How far into its first huge page an allocation starts. Copies are slow between addresses that
/// are a few bytes apart modulo 1 MiB. If every allocation started on a huge page, most copies at
/// small offsets would be, and so would copies from a file's cached pages.
fn stagger() -> usize {
    static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
    (ALLOCATIONS.fetch_add(1, Ordering::Relaxed) % 13 + 1) * (12 << 10)
}

/// A mapping of its own, and the offset in it of `len` bytes in huge pages.
fn map(len: usize) -> Result<(MmapMut, usize)> {
    // The slack is address space only: it is never touched.
    let skip = stagger();
    let map =
        MmapMut::map_anon(len.saturating_add(HUGE_PAGE + skip)).map_err(Error::out_of_memory)?;
    let start = (map.as_ptr() as usize).next_multiple_of(HUGE_PAGE);
    prefer_huge_pages(start, skip + len);
    let offset = start + skip - map.as_ptr() as usize;
    Ok((map, offset))
}

/// Pages that are faulted in, and that a forked child does not inherit. Before Linux 5.12,
/// copy-on-write after a fork can move the parent to other pages than those that a device has pinned.
pub(crate) fn allocate_for_pinning(len: usize) -> Result<Memory> {
    let (mut map, offset) = map(len)?;
    // The advice covers the whole mapping, so that no huge page is split. It may be refused.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::DontFork);
    let first = offset - map[offset..].as_ptr().addr() % HUGE_PAGE;
    copiers::for_each(
        threads_to_fault(len),
        map[first..offset + len].chunks_mut(HUGE_PAGE),
        |page| {
            page.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
        },
    );
    let address = map[offset..].as_mut_ptr() as usize;
    // A child never had the mapping, and may have something else at its address.
    into_memory(Unforked::new(Arc::new(map)), address, len, true)
}

/// Refuses memory that would leave too little for the program's next small allocations.
pub(crate) fn allocate(len: usize) -> Result<Memory> {
    if len >= HUGE_PAGE {
        let (mut map, offset) = map(len)?;
        let address = map[offset..].as_mut_ptr() as usize;
        return into_memory(map, address, len, true);
    }
    let mut lines = Vec::<Line>::new();
    let reserved = lines.try_reserve_exact(len.div_ceil(ALIGNMENT).max(1));
    reserved.map_err(|_| Error::out_of_memory("the allocator refused"))?;
    let address = lines.as_mut_ptr() as usize;
    into_memory(lines, address, len, false)
}

fn into_memory(
    owner: impl Send + Sync + 'static,
    address: usize,
    len: usize,
    zeroed: bool,
) -> Result<Memory> {
    // A refused block is freed before the error is made, since that allocates.
    let owner = Charge::new(len).map(|charge| (owner, charge)).map_err(Error::out_of_memory)?;
    Ok(Memory { place: Place::new(Kind::Host, address), zeroed, owner: Box::new(owner) })
}

/// An empty `Vec` with room for `len` items.
pub(crate) fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut vec = Vec::<T>::new();
    vec.try_reserve_exact(len).map_err(Error::out_of_memory)?;
    prefer_huge_pages(vec.as_ptr() as usize, len * size_of::<T>());
    Ok(vec)
}

/// `len` items that are zero, and not yet faulted in.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let vec = bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::out_of_memory("the allocator refused"))?;
    prefer_huge_pages(vec.as_ptr() as usize, size_of_val(&*vec));
    Ok(vec)
}

pub(crate) fn prefer_huge_pages(address: usize, len: usize) {
    let start = address.next_multiple_of(HUGE_PAGE);
    let end = (address + len) / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        #[cfg(target_os = "linux")]
        // SAFETY: the pages are the caller's, and this advice changes no byte. A refusal costs
        // only speed.
        unsafe {
            libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE);
        }
    }
}

/// How many threads should fault in `len` bytes. A page or two take less time than starting them.
pub(crate) fn threads_to_fault(len: usize) -> usize {
    copiers::threads().min(len / (2 * HUGE_PAGE))
}
