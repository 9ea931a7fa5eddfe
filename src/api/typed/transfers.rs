//! A buffer's transfers. Each converts items to bytes, and calls the handle or the queue.

use std::{
    fs::File,
    ops::{Range, RangeBounds},
};

use bytemuck::{Pod, cast_slice};

use super::Buffer;
use crate::{
    Advice, Domain, Event, Queue, Result, Side, Strided,
    api::handle::request::{DESTINATION, SOURCE},
};

/// Defines a method and its queued twin, so that their arguments are converted in one place.
///
/// The method calls the handle's method of the same name. The twin, named after `and`, calls the
/// queue's method named after `=`. The closure gets the operation's name, for errors, and gives the
/// arguments in bytes.
macro_rules! twins {
    ($(
        $(#[$attribute:meta])*
        fn $name:ident $([$($generics:tt)*])?
            ([$($borrow:tt)+] $this:ident $(, $argument:ident: $type:ty)*)
        and $twin:ident = $queued:ident, |$operation:pat_param| $in_bytes:expr;
    )*) => {$(
        #[doc = concat!("[`MemoryHandle::", stringify!($name), "`](crate::MemoryHandle::", stringify!($name), "), in items.")]
        $(#[$attribute])*
        #[inline]
        pub fn $name $(<$($generics)*>)? ($($borrow)+ $this $(, $argument: $type)*) -> Result<()> {
            let $operation = stringify!($name);
            let ($($argument,)*) = $in_bytes;
            $this.handle.$name($($argument),*)
        }

        #[doc = concat!("Queues [`Buffer::", stringify!($name), "`], as [`Queue::", stringify!($queued), "`] does.")]
        $(#[$attribute])*
        pub fn $twin $(<$($generics)*>)? (
            $($borrow)+ $this, queue: &Queue $(, $argument: $type)*
        ) -> Result<Event> {
            let $operation = stringify!($queued);
            let ($($argument,)*) = $in_bytes;
            queue.$queued($($borrow)+ $this.handle, $($argument),*)
        }
    )*};
}

/// A `Vec` of items, seen as bytes.
struct Bytes<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Bytes<T> {
    fn as_ref(&self) -> &[u8] {
        cast_slice(&self.0)
    }
}

impl<T: Pod> Buffer<T> {
    twins! {
        fn write([&mut] self, offset: usize, data: &[T])
        and write_on = write,
            |name| (self.byte_offset(name, DESTINATION, offset, data.len())?, cast_slice(data));

        fn fill([&mut] self, range: impl RangeBounds<usize>, pattern: &[T])
        and fill_on = fill, |name| (self.byte_range(name, DESTINATION, range)?, cast_slice(pattern));

        fn copy_from([&mut] self, offset: usize, src: &Self, range: impl RangeBounds<usize>)
        and copy_from_on = copy, |name| {
            let (range, offset) = self.copy_bytes(name, src, range, offset)?;
            (offset, &src.handle, range)
        };

        fn copy_within([&mut] self, range: impl RangeBounds<usize>, offset: usize)
        and copy_within_on = copy_within, |name| self.copy_bytes(name, self, range, offset)?;

        fn write_rect([&mut] self, at: Strided, src: (&[T], Strided), extent: [usize; 3])
        and write_rect_on = write_rect,
            |_| (Self::rect(at), (cast_slice(src.0), Self::rect(src.1)), Self::extent(extent));

        fn copy_rect_from([&mut] self, at: Strided, src: (&Self, Strided), extent: [usize; 3])
        and copy_rect_from_on = copy_rect,
            |_| (Self::rect(at), (&src.0.handle, Self::rect(src.1)), Self::extent(extent));

        fn copy_rect_within([&mut] self, from: Strided, to: Strided, extent: [usize; 3])
        and copy_rect_within_on = copy_rect_within,
            |_| (Self::rect(from), Self::rect(to), Self::extent(extent));

        fn fill_rect([&mut] self, at: Strided, extent: [usize; 3], pattern: &[T])
        and fill_rect_on = fill_rect,
            |_| (Self::rect(at), Self::extent(extent), cast_slice(pattern));

        fn write_many([&mut] self, parts: &[(usize, &[T])])
        and write_many_on = write_many,
            |_| (&each(parts, |&(at, data)| (Self::bytes(at), cast_slice(data))),);

        fn copy_many_from([&mut] self, src: &Self, parts: &[(usize, Range<usize>)])
        and copy_many_from_on = copy_many,
            |_| (&src.handle, &each(parts, |(at, range)| (Self::bytes(*at), Self::range(range))));

        ///
        /// The arguments differ from the handle's. They are those of [`Buffer::store`]: the range
        /// of items to fill, and the byte of the file to start at. Items are in the host's byte
        /// order.
        fn load([&mut] self, range: impl RangeBounds<usize>, file: &File, file_offset: u64)
        and load_on = load, |name| {
            let range = self.byte_range(name, DESTINATION, range)?;
            (range.start, file, file_offset..file_offset.saturating_add(range.len() as u64))
        };

        /// The file's offset is in bytes.
        fn store([&] self, range: impl RangeBounds<usize>, file: &File, file_offset: u64)
        and store_on = store, |name| (self.byte_range(name, SOURCE, range)?, file, file_offset);

        ///
        /// As in [`Buffer::load`], each part is the range of items to fill, and the byte of the
        /// file to start at.
        fn load_many([&mut] self, file: &File, parts: &[(Range<usize>, u64)])
        and load_many_on = load_many, |name| {
            let in_bytes = |(range, start): &(Range<usize>, u64)| {
                let range = self.byte_range(name, DESTINATION, range.clone())?;
                Ok((range.start, *start..start.saturating_add(range.len() as u64)))
            };
            (file, &parts.iter().map(in_bytes).collect::<Result<Vec<_>>>()?)
        };

        /// The positions in the file are in bytes.
        fn store_many([&] self, file: &File, parts: &[(u64, Range<usize>)])
        and store_many_on = store_many,
            |_| (file, &each(parts, |(at, range)| (*at, Self::range(range))));

        /// The offset and the pitches in the file are in bytes.
        fn load_rect([&mut] self, at: Strided, src: (&File, Strided), extent: [usize; 3])
        and load_rect_on = load_rect, |_| (Self::rect(at), src, Self::extent(extent));

        /// The offset and the pitches in the file are in bytes.
        fn store_rect([&] self, at: Strided, dst: (&File, Strided), extent: [usize; 3])
        and store_rect_on = store_rect, |_| (Self::rect(at), dst, Self::extent(extent));

        #[cfg(feature = "ndarray")]
        fn write_array[D: ndarray::Dimension]
            ([&mut] self, offset: usize, array: &ndarray::ArrayRef<T, D>)
        and write_array_on = write_array, |_| (Self::bytes(offset), array);
    }

    /// [`Queue::write_owned`], in items.
    pub fn write_owned_on(&mut self, queue: &Queue, offset: usize, data: Vec<T>) -> Result<Event>
    where
        T: Send + Sync,
    {
        let offset = self.byte_offset("write", DESTINATION, offset, data.len())?;
        queue.write_owned(&mut self.handle, offset, Bytes(data))
    }

    /// Queues [`Buffer::to_domain`]. The new buffer can be used at once.
    pub fn to_domain_on(&self, queue: &Queue, domain: &Domain) -> Result<(Self, Event)> {
        let mut copy = Self::create(domain, "to_domain", self.len())?;
        let event = copy.copy_from_on(queue, 0, self, ..)?;
        Ok((copy, event))
    }

    /// [`Queue::migrate`], in items.
    pub fn migrate_on(
        &mut self,
        queue: &Queue,
        range: impl RangeBounds<usize>,
        to: Side,
    ) -> Result<Event> {
        let range = self.byte_range("migrate", "hinted", range)?;
        queue.migrate(&mut self.handle, range, to)
    }

    /// [`Queue::advise`], in items.
    pub fn advise_on(
        &mut self,
        queue: &Queue,
        range: impl RangeBounds<usize>,
        advice: Advice,
    ) -> Result<Event> {
        let range = self.byte_range("advise", "hinted", range)?;
        queue.advise(&mut self.handle, range, advice)
    }
}

fn each<'a, P, Q>(parts: &'a [P], convert: impl FnMut(&'a P) -> Q) -> Vec<Q> {
    parts.iter().map(convert).collect()
}
