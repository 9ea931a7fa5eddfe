//! memdom's side of the sweep.

use std::ops::Range;

use memdom::{Buffer, Domain, Download, Event, MemoryHandle, Mirror, Queue, Result};

use super::{Case, Parts, race::samples};

pub struct Ours<'a> {
    pub case: &'a Case<'a>,
    pub main: MemoryHandle,
    /// These four hold the case's data.
    pub other: MemoryHandle,
    pub pinned: MemoryHandle,
    pub on_host: Option<MemoryHandle>,
    pub typed: Option<Buffer<u8>>,
    pub queue: Queue,
    pub lists: [Lists<'a>; 2],
    /// What only some operations need is made before those are timed.
    pub mirror: Option<Mirror<u8>>,
    pub owned: std::sync::Arc<[u8]>,
    #[cfg(feature = "cuda")]
    pub slice: Option<cudarc::driver::CudaSlice<u8>>,
}

impl<'a> Ours<'a> {
    pub fn new(case: &'a Case<'a>) -> Self {
        let mut main = case.domain.create(case.main_len()).unwrap();
        main.fill(.., &[1]).unwrap();
        main.write(case.at, case.data).unwrap();
        Self {
            case,
            main,
            other: case.domain.create_from(case.data).unwrap(),
            pinned: case.domain.pinned().create_from(case.data).unwrap(),
            on_host: None,
            typed: None,
            queue: case.domain.queue().unwrap(),
            lists: case.batches.each_ref().map(|parts| Lists::new(parts, case.data)),
            mirror: None,
            owned: Default::default(),
            #[cfg(feature = "cuda")]
            slice: None,
        }
    }

    pub fn samples(&self) -> [Vec<u8>; 3] {
        [&self.main, &self.other, &self.pinned]
            .map(|handle| samples(handle.len(), |at, out| handle.read(at, out).unwrap()))
    }

    /// Frees what only one operation needed.
    pub fn release(&mut self) {
        (self.on_host, self.typed, self.mirror, self.owned) = Default::default();
        #[cfg(feature = "cuda")]
        drop(self.slice.take());
    }

    /// Exports a new tensor, and imports it as another library would.
    #[cfg(feature = "dlpack")]
    pub fn lend_new(&mut self) {
        use memdom::dlpack::{
            Tensor,
            dlpark::ffi::{DLDataType, DLManagedTensorVersioned},
        };
        let handle = self.case.domain.create_from(self.case.data).unwrap();
        let tensor = Tensor::new(handle, DLDataType::U8, &[self.case.len]);
        // SAFETY: the export is whole, and nobody else has its memory.
        drop(
            unsafe { Tensor::import(tensor.export::<DLManagedTensorVersioned>().unwrap()) }
                .unwrap(),
        );
    }

    pub fn on_host(&mut self) {
        self.on_host.get_or_insert_with(|| Domain::host().create_from(self.case.data).unwrap());
    }

    pub fn typed(&mut self) -> &mut Buffer<u8> {
        let Case { domain, data, .. } = self.case;
        self.typed.get_or_insert_with(|| Buffer::from_slice(domain, data).unwrap())
    }

    pub fn mirror(&mut self) -> &mut Mirror<u8> {
        let Case { domain, data, .. } = self.case;
        self.mirror.get_or_insert_with(|| {
            let mut mirror = Mirror::from_vec(domain, data.to_vec()).unwrap();
            mirror.put().unwrap();
            mirror
        })
    }

    #[cfg(feature = "cuda")]
    pub fn slice(&mut self) -> &mut cudarc::driver::CudaSlice<u8> {
        self.slice.get_or_insert_with(|| super::theirs::slice_of(self.case))
    }
}

/// The arguments of one batch. Like the plain side's, they are made before the clock starts.
pub struct Lists<'a> {
    pub writes: Vec<(usize, &'a [u8])>,
    pub downloads: Vec<Range<usize>>,
}

impl<'a> Lists<'a> {
    fn new(parts: &Parts, data: &'a [u8]) -> Self {
        Self {
            writes: parts.iter().map(|(at, range)| (*at, &data[range.clone()])).collect(),
            downloads: parts.iter().map(|(at, range)| *at..at + range.len()).collect(),
        }
    }
}

pub fn wait(queued: Result<Event>) {
    queued.unwrap().wait().unwrap();
}

pub fn download(queued: Result<Download>) {
    std::hint::black_box(queued.unwrap().wait().unwrap());
}
