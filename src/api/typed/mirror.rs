//! An array with a host side and a device side.

use std::{
    fmt,
    ops::{Range, RangeBounds},
};

use bytemuck::Pod;

use super::Buffer;
use crate::{Domain, Result, Side, access::piece::check_range, cpu::pages};

/// The ranges of items that changed. They are in any order, and may overlap, until they are merged.
///
/// It is a plain list because a program may note a change for every item that it touches.
#[derive(Default)]
struct Changes(Vec<Range<usize>>);

impl Changes {
    #[inline]
    fn add(&mut self, range: Range<usize>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if range.start <= last.end && last.start <= range.end => {
                *last = last.start.min(range.start)..last.end.max(range.end);
            }
            _ => self.0.push(range),
        }
        // Merging bounds the list's size when the same items change again and again.
        if self.0.len() == self.0.capacity().max(1 << 15) {
            self.merge();
            self.0.reserve(self.0.len());
        }
    }

    fn merge(&mut self) {
        self.0.sort_unstable_by_key(|range| range.start);
        self.0.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
    }
}

/// An array with a host side and a device side.
///
/// It notes the ranges that change on one side, and moves only those when the other side is next
/// used. Every access goes through a method that does so first, so stale data cannot be read.
///
/// ```
/// use memdom::{Domain, Mirror};
///
/// let mut mirror = Mirror::<u32>::new(&Domain::preferred()?, 1000)?;
/// mirror.host_mut(10..12)?.copy_from_slice(&[7, 8]);
/// assert_eq!(mirror.device()?.to_vec()?[10..12], [7, 8]); // moved eight bytes
/// mirror.fill_device(11..13, &[9])?;
/// assert_eq!(mirror.host(10..13)?, [7, 9, 9]);
/// # Ok::<(), memdom::Error>(())
/// ```
pub struct Mirror<T> {
    host: Vec<T>,
    device: Buffer<T>,
    /// The side on which `changes` were made. The other has none.
    ahead: Side,
    changes: Changes,
}

impl<T: Pod> Mirror<T> {
    /// `len` items that are zero on both sides.
    pub fn new(domain: &Domain, len: usize) -> Result<Self> {
        let device = Buffer::new(domain, len)?;
        let host = pages::zeroed(len).map_err(|error| domain.with_site("create", error))?;
        Ok(Self { host, device, ahead: Side::Host, changes: Changes::default() })
    }

    /// Takes `data` as the host side, without a copy. It is sent when the device is first used.
    pub fn from_vec(domain: &Domain, data: Vec<T>) -> Result<Self> {
        let (device, mut changes) = (Buffer::new(domain, data.len())?, Changes::default());
        changes.add(0..data.len());
        Ok(Self { host: data, device, ahead: Side::Host, changes })
    }

    /// The number of items.
    pub fn len(&self) -> usize {
        self.host.len()
    }

    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.host.is_empty()
    }

    /// Where the device side is.
    pub fn domain(&self) -> &Domain {
        self.device.domain()
    }

    /// The side that has changes which the other lacks, if any.
    pub fn ahead(&self) -> Option<Side> {
        (!self.changes.0.is_empty()).then_some(self.ahead)
    }

    /// Sends the host's changes now. On failure they stay noted.
    pub fn put(&mut self) -> Result<()> {
        if self.ahead() == Some(Side::Host) {
            let bytes = |range: &Range<usize>| {
                (range.start * size_of::<T>(), bytemuck::cast_slice(&self.host[range.clone()]))
            };
            self.device.handle.write_each(self.changes.0.iter().map(bytes))?;
            self.changes = Changes::default();
        }
        Ok(())
    }

    /// Fetches the device's changes now, after any queued work on them. On failure they stay noted.
    #[inline]
    pub fn get(&mut self) -> Result<()> {
        if self.ahead() == Some(Side::Device) { self.fetch() } else { Ok(()) }
    }

    fn fetch(&mut self) -> Result<()> {
        self.changes.merge();
        // Merged ranges are sorted and apart, so the host side splits into a slice for each.
        let (mut rest, mut parts) = (&mut self.host[..], Vec::new());
        for range in self.changes.0.iter().rev() {
            let (before, part) = rest[..range.end].split_at_mut(range.start);
            parts.push((range.start * size_of::<T>(), bytemuck::cast_slice_mut(part)));
            rest = before;
        }
        parts.reverse();
        self.device.handle.read_many(&mut parts)?;
        self.changes = Changes::default();
        Ok(())
    }

    #[inline]
    fn check(
        &self,
        operation: &'static str,
        range: impl RangeBounds<usize>,
    ) -> Result<Range<usize>> {
        self.device.handle.piece().checked(operation, || check_range("mirrored", range, self.len()))
    }

    /// A range of the host side.
    pub fn host(&mut self, range: impl RangeBounds<usize>) -> Result<&[T]> {
        let range = self.check("read", range)?;
        self.get()?;
        Ok(&self.host[range])
    }

    /// A range of the host side, which counts as changed.
    #[inline]
    pub fn host_mut(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [T]> {
        let range = self.check("write", range)?;
        self.get()?;
        self.ahead = Side::Host;
        self.changes.add(range.clone());
        Ok(&mut self.host[range])
    }

    /// The device side.
    pub fn device(&mut self) -> Result<&Buffer<T>> {
        self.put()?;
        Ok(&self.device)
    }

    /// The device side, all of which counts as changed. It must keep its length.
    pub fn device_mut(&mut self) -> Result<&mut Buffer<T>> {
        self.changing_device("device_mut", ..)
    }

    /// The device side, of which the caller will change no more than `range`.
    pub(crate) fn changing_device(
        &mut self,
        operation: &'static str,
        range: impl RangeBounds<usize>,
    ) -> Result<&mut Buffer<T>> {
        let range = self.check(operation, range)?;
        self.put()?;
        self.ahead = Side::Device;
        self.changes.add(range);
        Ok(&mut self.device)
    }

    /// As [`Buffer::fill`] on the device side, of which only `range` counts as changed.
    pub fn fill_device(&mut self, range: impl RangeBounds<usize>, pattern: &[T]) -> Result<()> {
        let range = self.check("fill", range)?;
        self.changing_device("fill", range.clone())?.fill(range, pattern)
    }

    /// As [`Buffer::copy_from`] on the device side, of which only the copy counts as changed.
    pub fn copy_to_device(
        &mut self,
        offset: usize,
        src: &Buffer<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let (bytes, _) = self.device.copy_bytes("copy_from", src, range, offset)?;
        let (start, count) = (bytes.start / size_of::<T>(), bytes.len() / size_of::<T>());
        let device = self.changing_device("copy_from", offset..offset + count)?;
        device.copy_from(offset, src, start..start + count)
    }

    /// The host side, up to date.
    pub fn into_vec(mut self) -> Result<Vec<T>> {
        self.get()?;
        Ok(self.host)
    }
}

impl<T: Pod> fmt::Debug for Mirror<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mirror")
            .field("device", &self.device)
            .field("ahead", &self.ahead())
            .finish()
    }
}
