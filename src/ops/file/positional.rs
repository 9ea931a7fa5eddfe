//! Reads and writes at a position in a file, however it was opened. Nothing here knows of devices.
#![forbid(unsafe_code)]

use std::{fs::File, io, mem::MaybeUninit};

#[cfg(target_os = "linux")]
use super::unbuffered;

/// Fills `buffer` from `position`. If the file ends first, the error gives its length.
pub(super) fn read_exact_at(
    file: &File,
    mut buffer: &mut [MaybeUninit<u8>],
    mut position: u64,
) -> io::Result<()> {
    while !buffer.is_empty() {
        match read_at(file, buffer, position) {
            Ok(0) => {
                // The read may have started far past the end.
                let end = file.metadata()?.len().min(position);
                let message = format!("the file ends at byte {end}");
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
            Ok(count) => (buffer, position) = (&mut buffer[count..], position + count as u64),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Writes `data` at `position`, and changes no other byte of the file.
pub(crate) fn write_all_at(file: &File, mut data: &[u8], mut position: u64) -> io::Result<()> {
    while !data.is_empty() {
        match write_at(file, data, position) {
            Ok(0) => {
                let message = format!("the file takes nothing at byte {position}");
                return Err(io::Error::new(io::ErrorKind::WriteZero, message));
            }
            Ok(count) => (data, position) = (&data[count..], position + count as u64),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Whether a read up to `end` can rely on the size in `metadata`. Files that the kernel generates
/// state a size of 0 in `/proc`, and of one page in `/sys`, whatever they hold.
#[cfg(unix)]
pub(crate) fn size_is_known(
    file: &File,
    metadata: &std::fs::Metadata,
    end: u64,
) -> io::Result<bool> {
    if std::os::unix::fs::MetadataExt::blocks(metadata) > 0 || end == 0 {
        return Ok(true);
    }
    let size = metadata.len();
    let last = size.min(end).saturating_sub(1);
    let has_byte = match read_exact_at(file, &mut [MaybeUninit::uninit()], last) {
        Ok(()) => true,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => false,
        Err(error) => return Err(error),
    };
    // An ordinary file disagrees with its size only if that has just changed.
    Ok(has_byte == (size > 0) || file.metadata()?.len() != size)
}

#[cfg(windows)]
pub(crate) fn size_is_known(_: &File, _: &std::fs::Metadata, _: u64) -> io::Result<bool> {
    Ok(true)
}

/// One call, which may read fewer bytes than asked. rustix shortens it to what the system takes,
/// which on macOS is less than 2 GiB.
#[cfg(unix)]
fn read_at(file: &File, buffer: &mut [MaybeUninit<u8>], position: u64) -> io::Result<usize> {
    match rustix::io::pread(file, &mut *buffer, position).map(|(filled, _)| filled.len()) {
        #[cfg(target_os = "linux")]
        Err(error) if unbuffered::is_needed(file, error) => {
            unbuffered::read_at(file, buffer, position)
        }
        count => Ok(count?),
    }
}

#[cfg(unix)]
pub(super) fn write_at(file: &File, data: &[u8], position: u64) -> io::Result<usize> {
    match rustix::io::pwrite(file, data, position) {
        #[cfg(target_os = "linux")]
        Err(error) if unbuffered::is_needed(file, error) => {
            unbuffered::write_at(file, data, position, error)
        }
        count => Ok(count?),
    }
}

/// Windows reads only into initialised memory.
#[cfg(windows)]
fn read_at(file: &File, buffer: &mut [MaybeUninit<u8>], position: u64) -> io::Result<usize> {
    let mut bytes = vec![0; buffer.len().min(256 << 10)];
    let count = std::os::windows::fs::FileExt::seek_read(file, &mut bytes, position)?;
    buffer.iter_mut().zip(&bytes[..count]).for_each(|(to, &byte)| *to = MaybeUninit::new(byte));
    Ok(count)
}

#[cfg(windows)]
fn write_at(file: &File, data: &[u8], position: u64) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_write(file, data, position)
}
