//! The queued twins of loads and stores.
#![forbid(unsafe_code)]

use std::{
    fs::File,
    ops::{Range, RangeBounds},
};

use super::Queue;
use crate::{
    Event, MemoryHandle, Result, Strided,
    ops::{CheckedFile, Conversion, FileSync, FileTransfer},
};

impl Queue {
    /// Queues [`MemoryHandle::load`]. The range is checked against the file as it is now.
    ///
    /// The `File` may be closed at once. Queued loads and stores hold one descriptor for each file
    /// and mode. If they hold so many that the process is about to run out, the call waits for
    /// its turn.
    pub fn load(
        &self,
        dst: &mut MemoryHandle,
        offset: usize,
        file: &File,
        range: impl RangeBounds<u64>,
    ) -> Result<Event> {
        self.submit_file(dst.piece().load(offset, file, range)?)
    }

    /// Queues [`MemoryHandle::store`]. Only the queue orders it against other uses of the file.
    /// It holds a descriptor as [`Queue::load`] does.
    pub fn store(
        &self,
        src: &MemoryHandle,
        range: impl RangeBounds<usize>,
        file: &File,
        file_offset: u64,
    ) -> Result<Event> {
        self.submit_file(src.piece().store(range, file, file_offset)?)
    }

    /// Queues [`MemoryHandle::load_many`], as [`Queue::load`] does.
    pub fn load_many(
        &self,
        dst: &mut MemoryHandle,
        file: &File,
        parts: &[(usize, Range<u64>)],
    ) -> Result<Event> {
        self.submit_file(dst.piece().load_many(file, parts)?)
    }

    /// Queues [`MemoryHandle::store_many`], as [`Queue::store`] does.
    pub fn store_many(
        &self,
        src: &MemoryHandle,
        file: &File,
        parts: &[(u64, Range<usize>)],
    ) -> Result<Event> {
        self.submit_file(src.piece().store_many(file, parts)?)
    }

    /// Queues [`MemoryHandle::load_rect`], as [`Queue::load`] does.
    pub fn load_rect(
        &self,
        dst: &mut MemoryHandle,
        at: Strided,
        src: (&File, Strided),
        extent: [usize; 3],
    ) -> Result<Event> {
        self.submit_file(dst.piece().load_rect(at, src, extent)?)
    }

    /// Queues [`MemoryHandle::store_rect`], as [`Queue::store`] does.
    pub fn store_rect(
        &self,
        src: &MemoryHandle,
        at: Strided,
        dst: (&File, Strided),
        extent: [usize; 3],
    ) -> Result<Event> {
        self.submit_file(src.piece().store_rect(at, dst, extent)?)
    }

    /// Queues a load of a rect whose items are converted on the way, and lie end to end from
    /// `offset`. `extent` counts the file's bytes.
    #[allow(dead_code, reason = "only checkpoints convert")]
    pub(crate) fn load_converted(
        &self,
        dst: &mut MemoryHandle,
        offset: usize,
        src: (&File, Strided),
        extent: [usize; 3],
        conversion: Conversion,
    ) -> Result<Event> {
        self.submit_file(dst.piece().load_converted(offset, src, extent, conversion)?)
    }

    /// Queues `File::sync_data`, which makes this queue's earlier stores to `file` durable. A
    /// normal exit waits for it.
    ///
    /// Its event speaks for the sync alone. [`Queue::finish`] also tells of a store that failed.
    ///
    /// ```
    /// let (domain, file) = (memdom::Domain::preferred()?, tempfile::tempfile()?);
    /// let queue = domain.queue()?;
    /// queue.store(&domain.create_from(b"state")?, .., &file, 0)?;
    /// queue.sync(&file)?;
    /// queue.finish()?; // the bytes are on the disk
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn sync(&self, file: &File) -> Result<Event> {
        let sync = FileSync::new(&self.domain, file)?;
        let must_wait = sync.file().is_among_the_last();
        self.enqueue(sync).inspect(|event| wait_if(must_wait, event))
    }

    fn submit_file(&self, transfer: FileTransfer<CheckedFile<'_>>) -> Result<Event> {
        let transfer = transfer.into_owned()?;
        let must_wait = !transfer.is_empty() && transfer.file().is_among_the_last();
        self.submit(transfer).inspect(|event| wait_if(must_wait, event))
    }
}

/// A wait frees the descriptors of all the queue's work. The event keeps any error.
fn wait_if(is_short_of_descriptors: bool, event: &Event) {
    if is_short_of_descriptors {
        _ = event.wait();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use bytemuck::{cast_slice, cast_slice_mut};

    use super::Conversion;
    use crate::{Domain, Error, Strided};

    /// The casts panic on a slice that is misaligned, or that holds part of an item.
    const NARROW: Conversion = Conversion {
        from: 4,
        to: 2,
        convert: |input, output| {
            let pairs = cast_slice::<_, u32>(input).iter().zip(cast_slice_mut::<_, u16>(output));
            pairs.for_each(|(from, to)| *to = (from >> 16) as u16);
        },
    };
    const WIDEN: Conversion = Conversion {
        from: 2,
        to: 8,
        convert: |input, output| {
            let pairs = cast_slice::<_, u16>(input).iter().zip(cast_slice_mut::<_, u64>(output));
            pairs.for_each(|(from, to)| *to = u64::from(*from) * 0x0003_0005_0007);
        },
    };

    #[test]
    fn items_are_converted_in_every_domain() {
        let mut words = vec![0u32; 1 << 19];
        fastrand::Rng::with_seed(1).fill(cast_slice_mut(&mut words));
        let (data, mut file) = (cast_slice::<_, u8>(&words), tempfile::tempfile().unwrap());
        file.write_all(data).unwrap();
        let from = Strided { offset: 8, row_pitch: 1024, slice_pitch: 0 };
        let shapes = [(0, [data.len() - 8, 1, 1]), (3, [260, 2047, 1]), (2, [4, 1, 1])];
        for (conversion, (offset, extent)) in
            [NARROW, WIDEN].into_iter().flat_map(|it| shapes.map(|shape| (it, shape)))
        {
            let rows = (0..extent[1]).map(|row| &words[2 + row * 256..][..extent[0] / 4]);
            let input = rows.collect::<Vec<_>>().concat();
            let len = 4 * input.len() / conversion.from * conversion.to;
            let mut output = vec![0u64; len.div_ceil(8)];
            (conversion.convert)(cast_slice(&input), &mut cast_slice_mut(&mut output)[..len]);
            let expected = [&vec![0; offset], &cast_slice(&output)[..len], &[0]].concat();
            for domain in Domain::all() {
                let (queue, mut handle) =
                    (domain.queue().unwrap(), domain.create(expected.len()).unwrap());
                let mut load = |offset, extent| {
                    queue.load_converted(&mut handle, offset, (&file, from), extent, conversion)
                };
                assert!(matches!(load(offset + 2, extent), Err(Error::OutOfBounds { .. })));
                assert!(matches!(load(0, [1, 1, 1]), Err(Error::InvalidArgument { .. })));
                load(offset, extent).unwrap();
                assert!(handle.to_vec().unwrap() == expected, "{domain}: {extent:?}");
            }
        }
    }
}
