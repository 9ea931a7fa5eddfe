//! Reads and writes whose memory, position or length Linux would refuse. With `O_DIRECT` all three
//! must be aligned, or it gives `EINVAL`. It gives `EFAULT` for some memory that drivers have mapped.

use std::{fs::File, io, mem::MaybeUninit, ops::Range, os::fd::AsRawFd};

use rustix::{
    fs::{AtFlags, OFlags, StatxFlags, fcntl_getfl, statx},
    io::{Errno, pwrite},
    param::page_size,
};

use super::{descriptor::Descriptor, positional};

/// A smaller read gains nothing by going in place, and from a cold file gains more by readahead.
pub(super) const MIN_READ: usize = 64 << 10;
/// The most that one call moves through a temporary buffer.
const MAX_BOUNCE: usize = 1 << 20;

#[cold]
pub(super) fn is_needed(file: &File, refusal: Errno) -> bool {
    let is_direct = || fcntl_getfl(file).is_ok_and(|flags| flags.contains(OFlags::DIRECT));
    refusal == Errno::FAULT || (refusal == Errno::INVAL && is_direct())
}

/// Kernels before 6.1 do not state it, and their disks need a page at most.
fn alignment(file: &File) -> usize {
    let stated = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .map_or(0, |stat| stat.stx_dio_offset_align.max(stat.stx_dio_mem_align));
    (stated as usize).max(page_size())
}

/// A buffer with room for `len` more bytes, the first of which is aligned.
fn bounce(len: usize, block: usize) -> io::Result<Vec<u8>> {
    let mut bounce = Vec::<u8>::new();
    bounce.try_reserve_exact(len + block)?;
    bounce.resize(bounce.as_ptr().addr().wrapping_neg() % block, 0);
    Ok(bounce)
}

/// Fills a large `buffer` in one request, which mostly goes in place. On `false` it may hold
/// anything, and an ordinary read is to follow, which either succeeds or finds the cause.
///
/// No page that another thread may write is given to the disk: before Linux 6.5, a fork meanwhile
/// could lose what is read into it.
pub(super) fn try_read(file: &File, position: u64, buffer: &mut [MaybeUninit<u8>]) -> bool {
    let (page, len) = (page_size(), buffer.len());
    let skip = buffer.as_ptr().addr().wrapping_neg() % page;
    len >= MIN_READ.max(2 * page)
        && read_blocks(file, position, buffer, page, skip..skip + (len - skip) / page * page)
            .is_ok_and(|count| count == len)
}

/// Reads through a temporary buffer. It may read fewer bytes than asked.
pub(super) fn read_at(
    file: &File,
    buffer: &mut [MaybeUninit<u8>],
    position: u64,
) -> io::Result<usize> {
    let len = buffer.len().min(MAX_BOUNCE);
    read_blocks(file, position, &mut buffer[..len], alignment(file), 0..0)
}

/// Reads whole blocks: the first into the aligned `body` of the buffer, and the rest into a
/// temporary one. The bytes then move to their place. Returns how many the file had.
fn read_blocks(
    file: &File,
    position: u64,
    buffer: &mut [MaybeUninit<u8>],
    block: usize,
    body: Range<usize>,
) -> io::Result<usize> {
    #[expect(clippy::cast_possible_truncation, reason = "it is less than a block")]
    let lead = (position % block as u64) as usize;
    let start = libc::off64_t::try_from(position - lead as u64).map_err(|_| Errno::OVERFLOW)?;
    let tail_len = (lead + buffer.len()).next_multiple_of(block) - body.len();
    let mut tail = bounce(tail_len, block)?;
    let tail = &mut tail.spare_capacity_mut()[..tail_len];

    let vectors = [&mut buffer[body.clone()], &mut *tail]
        .map(|part| libc::iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() });
    // Even an empty vector must be aligned.
    let (first, count) =
        if body.is_empty() { (vectors[1..].as_ptr(), 1) } else { (vectors.as_ptr(), 2) };
    // SAFETY: the call writes only within the vectors, which are borrowed exclusively.
    let count = unsafe { libc::preadv64(file.as_raw_fd(), first, count, start) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    let count = count.saturating_sub(lead).min(buffer.len());

    let in_body = body.end.min(body.start + lead)..body.end;
    if in_body.start > 0 {
        buffer.copy_within(in_body.clone(), 0);
    }
    // What the file lacked is old heap in the temporary buffer, and must not reach the user.
    let rest = &mut buffer[in_body.len()..count.max(in_body.len())];
    rest.copy_from_slice(&tail[lead.saturating_sub(body.len())..][..rest.len()]);
    Ok(count)
}

/// An unaligned write goes through the page cache. To read, patch and write whole blocks would
/// race with writes to the neighbouring bytes, and would lengthen the file.
pub(super) fn write_at(
    file: &File,
    data: &[u8],
    position: u64,
    refusal: Errno,
) -> io::Result<usize> {
    if refusal == Errno::INVAL {
        return positional::write_at(Descriptor::cached(file)?.file(), data, position);
    }
    let data = &data[..data.len().min(MAX_BOUNCE)];
    let mut bounce = bounce(data.len(), alignment(file))?;
    let start = bounce.len();
    bounce.extend_from_slice(data);
    Ok(pwrite(file, &bounce[start..], position)?)
}
