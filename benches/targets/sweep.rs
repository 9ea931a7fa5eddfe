//! Every operation beside the shortest plain sequence, at sizes that nothing was tuned to.
//!
//! The floor is 1.05 times the plain time, plus 0.3 us, plus the plain time's spread against itself.

use std::{
    fs::File,
    hint::black_box,
    io::{Read, Seek, Write},
    rc::Rc,
    sync::Barrier,
    time::Instant,
};

#[cfg(feature = "cuda")]
use memdom::cuda::{FastRead, FastWrite};
use memdom::{Buffer, Cursor, Domain, Kind, MemoryHandle, Mirror, Queue, Strided};

use crate::{
    measure::{Bench, MIB, Target, median, time},
    plain::{self, Plain},
};

/// Primes, many of them just either side of a threshold.
const SIZES: [usize; 13] = [
    1,
    61,
    4099,
    65_521,
    65_537,
    262_147,
    1_048_573,
    1_048_583,
    2_097_169,
    4_194_301,
    8_388_617,
    33_554_467,
    268_435_399,
];
/// Nothing starts on a boundary.
const AT: usize = 3;

/// One caller's memory. Both allocations hold two ranges of `len`, at `AT` and at `second`.
struct Setup<'a> {
    len: usize,
    second: usize,
    data: &'a [u8],
    out: Vec<u8>,
    ours: Buffer<u8>,
    mirror: Option<Mirror<u8>>,
    queue: Queue,
    plain: Box<dyn Plain>,
    maps_in_place: bool,
    file: &'a File,
    #[cfg(feature = "cuda")]
    slice: Option<cudarc::driver::CudaSlice<u8>>,
    worker: Rc<rayon::ThreadPool>,
}

impl Setup<'_> {
    fn handle(&mut self) -> &mut MemoryHandle {
        self.ours.as_handle_mut()
    }

    fn range(&self) -> std::ops::Range<usize> {
        AT..AT + self.len
    }

    /// Rows of up to 509 bytes, at twice that pitch.
    fn rect(&self) -> (Strided, [usize; 3]) {
        let width = self.len.min(509);
        (Strided { offset: 0, row_pitch: 2 * width, slice_pitch: 0 }, [width, self.len / width, 1])
    }

    fn plain_rows(&mut self, up: bool) {
        let (at, [width, rows, _]) = self.rect();
        let host = if up { self.data.as_ptr().cast_mut() } else { self.out.as_mut_ptr() };
        // SAFETY: both ends hold the rect, an upload only reads, and the copy is waited for.
        unsafe { self.plain.start_rows(up, (host, width), at.row_pitch, [width, rows]) };
        self.plain.finish();
    }

    #[cfg(feature = "cuda")]
    fn slice(&mut self) -> &mut cudarc::driver::CudaSlice<u8> {
        let stream = || plain::cuda::context(self.ours.domain()).default_stream();
        self.slice.get_or_insert_with(|| stream().clone_htod(self.data).unwrap())
    }

    /// Straight to or from memory that the host addresses, and otherwise through a `Vec`.
    fn plain_file(&mut self, load: bool) {
        let (mut file, in_place) = (self.file, self.plain.address());
        // SAFETY: the allocation holds this range, and nothing else uses it.
        let bytes = in_place.map_or(&mut self.out[..], |at| unsafe {
            std::slice::from_raw_parts_mut(at.add(AT), self.len)
        });
        file.rewind().unwrap();
        if load {
            // A range past the end must change nothing.
            assert!(file.metadata().unwrap().len() >= self.len as u64);
            file.read_exact(bytes).unwrap();
            in_place.is_none().then(|| self.plain.write(AT, bytes));
        } else {
            in_place.is_none().then(|| self.plain.read(AT, bytes));
            file.write_all(bytes).unwrap();
        }
    }

    fn plain_map(&mut self, writable: bool) {
        let in_place = self.plain.address().is_some()
            || (self.maps_in_place && self.plain.map(AT, self.len, writable));
        if !in_place {
            PLAIN_READ(self);
            writable.then(|| PLAIN_WRITE(self));
        }
    }

    /// A driver's calls are queued as they are. The host's copies need a thread for that.
    fn plain_queued(&mut self, call: Call) {
        if self.plain.address().is_none() {
            return call(self);
        }
        let setup = &raw mut *self as usize;
        // SAFETY: this thread waits for the call, and the host's copies are tied to no thread.
        self.worker.clone().install(|| call(unsafe { &mut *(setup as *mut Self) }));
    }

    /// The data in three parts, in reverse order.
    fn thirds(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let part = self.len.div_ceil(3);
        self.data
            .chunks(part)
            .enumerate()
            .map(move |(index, bytes)| (2 * index * part, bytes))
            .rev()
    }
}

type Call = fn(&mut Setup<'_>);

const PLAIN_WRITE: Call = |s| s.plain.write(AT, s.data);
const PLAIN_READ: Call = |s| s.plain.read(AT, &mut s.out);
const PLAIN_TO_VEC: Call = |s| drop(black_box(s.plain.to_vec(AT, s.len)));
const PLAIN_FILL: Call = |s| s.plain.fill(AT, s.len, &[7]);
const PLAIN_COPY: Call = |s| s.plain.copy(s.second, AT, s.len);

#[rustfmt::skip]
const OPERATIONS: &[(&str, Call, Call)] = &[
    ("write", |s| s.ours.as_handle_mut().write(AT, s.data).unwrap(), PLAIN_WRITE),
    ("read", |s| s.ours.as_handle().read(AT, &mut s.out).unwrap(), PLAIN_READ),
    ("fill", |s| s.ours.as_handle_mut().fill(AT..AT + s.len, &[7]).unwrap(), PLAIN_FILL),
    ("copy", |s| s.ours.as_handle_mut().copy_within(AT..AT + s.len, s.second).unwrap(), PLAIN_COPY),
    ("queued-write", |s| s.queue.write(s.ours.as_handle_mut(), AT, s.data).unwrap().wait().unwrap(), |s| s.plain_queued(PLAIN_WRITE)),
    ("queued-read", |s| drop(black_box(s.queue.read(s.ours.as_handle(), s.range()).unwrap().wait().unwrap())), |s| s.plain_queued(PLAIN_TO_VEC)),
    ("queued-fill", |s| s.queue.fill(s.ours.as_handle_mut(), AT..AT + s.len, &[7]).unwrap().wait().unwrap(), |s| s.plain_queued(PLAIN_FILL)),
    ("queued-copy", |s| s.queue.copy_within(s.ours.as_handle_mut(), AT..AT + s.len, s.second).unwrap().wait().unwrap(), |s| s.plain_queued(PLAIN_COPY)),
    ("typed-write", |s| s.ours.write(AT, s.data).unwrap(), PLAIN_WRITE),
    ("map", |s| _ = black_box(s.ours.as_handle().map(s.range()).unwrap()[0]), |s| s.plain_map(false)),
    ("map-mut", |s| s.ours.as_handle_mut().map_mut(AT..AT + s.len).unwrap()[0] = 1, |s| s.plain_map(true)),
    ("mirror-put", |s| {
        let mirror = s.mirror.get_or_insert_with(|| Mirror::from_vec(s.ours.domain(), s.data.to_vec()).unwrap());
        mirror.host_mut(..).map(drop).and_then(|()| mirror.put()).unwrap();
    }, |s| s.plain.write(0, s.data)),
    ("cursor-write", |s| Cursor::new(s.ours.as_handle_mut()).write_all(s.data).unwrap(), |s| s.plain.write(0, s.data)),
    ("cursor-read", |s| Cursor::new(s.ours.as_handle()).read_exact(&mut s.out).unwrap(), |s| s.plain.read(0, &mut s.out)),
    ("load", |s| s.ours.as_handle_mut().load(AT, s.file, ..s.len as u64).unwrap(), |s| s.plain_file(true)),
    ("store", |s| s.ours.as_handle().store(s.range(), s.file, 0).unwrap(), |s| s.plain_file(false)),
    #[cfg(feature = "cuda")]
    ("cudarc-write", |s| { let data = s.data; s.slice().fast_write(0, data).unwrap() }, |s| {
        let (data, stream) = (s.data, s.slice().stream().clone());
        stream.memcpy_htod(data, s.slice()).and_then(|()| stream.synchronize()).unwrap();
    }),
    #[cfg(feature = "cuda")]
    ("cudarc-read", |s| { s.slice(); s.slice.as_ref().unwrap().fast_read(0, &mut s.out).unwrap() }, |s| {
        let stream = s.slice().stream().clone();
        stream.memcpy_dtoh(s.slice.as_ref().unwrap(), &mut s.out).and_then(|()| stream.synchronize()).unwrap();
    }),
    ("rect-write", |s| { let ((at, extent), data) = (s.rect(), s.data); s.handle().write_rect(at, (data, Strided::packed(extent)), extent).unwrap() }, |s| s.plain_rows(true)),
    ("rect-read", |s| { let (at, extent) = s.rect(); s.ours.as_handle().read_rect(at, (&mut s.out, Strided::packed(extent)), extent).unwrap() }, |s| s.plain_rows(false)),
    ("batch-write", |s| {
        let part = s.len.div_ceil(3);
        let parts: smallvec::SmallVec<[_; 3]> = s.data.chunks(part).enumerate().map(|(index, bytes)| (2 * index * part, bytes)).rev().collect();
        s.handle().write_many(&parts).unwrap();
    }, |s| {
        // SAFETY: each part is within the allocation, and the copies are waited for.
        s.thirds().for_each(|(at, bytes)| unsafe { s.plain.start_write(at, bytes.as_ptr(), bytes.len()) });
        s.plain.finish();
    }),
];

/// For each operation, the median seconds of ours, and of the plain sequence twice over.
fn one_caller(
    domain: &Domain,
    data: &[u8],
    operations: &[&(&str, Call, Call)],
    (together, alone): (&Barrier, bool),
) -> Vec<[f64; 3]> {
    let len = data.len();
    let (second, size) = (len + 8, 2 * len + 16);
    let (ours, queue, plain) = (
        Buffer::new(domain, size).unwrap(),
        domain.queue().unwrap(),
        plain::shortest(domain, size),
    );
    let worker = Rc::new(rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap());
    let maps_in_place = domain.report().capabilities.maps_in_place;
    let mut file = &tempfile::tempfile().unwrap();
    if operations.iter().any(|operation| operation.0 == "load") {
        file.write_all(data).unwrap();
    }
    let mut setup = Setup {
        len,
        second,
        data,
        out: vec![1; len],
        ours,
        mirror: None,
        queue,
        plain,
        maps_in_place,
        worker,
        file,
        #[cfg(feature = "cuda")]
        slice: None,
    };
    setup.handle().fill(.., &[1]).unwrap();
    setup.plain.fill(0, size, &[1]);

    // Fixed counts, so that all callers do the same thing at the same time.
    let quick = setup.plain.address().is_some();
    let batch = if quick { (200_000 / len).clamp(1, 200) } else { (500_000 / len).clamp(1, 8) };
    let rounds = (100 * MIB / len).clamp(3, 21);
    let race = |&&(name, ours, plain): &&(&str, Call, Call)| {
        // Without a rect call, a driver call for each of so many rows would take minutes.
        let has_rects = quick || matches!(domain.kind(), Kind::OpenCl | Kind::Cuda);
        if (name.starts_with("rect") && len > MIB / 8 && !has_rects)
            || (name.starts_with("cudarc") && domain.kind() != Kind::Cuda)
        {
            return [0.0, 1.0, 1.0];
        }
        let mut samples = [const { Vec::new() }; 3];
        let start = Instant::now();
        for round in 0..rounds {
            // A lone caller need not keep in step, and some drivers take seconds for these.
            if alone && round >= 3 && start.elapsed().as_millis() > 100 {
                break;
            }
            for (call, samples) in [ours, plain, plain].into_iter().zip(&mut samples) {
                // Untimed, to bring this contender's memory into the caches.
                if len < 64 * MIB || samples.is_empty() {
                    call(&mut setup);
                }
                together.wait();
                samples.push(time(batch, &mut || call(&mut setup)));
            }
        }
        samples.map(median)
    };
    let times = operations.iter().map(race).collect();
    setup.handle().write(AT, data).unwrap();
    assert!(setup.ours.map(setup.range()).unwrap()[..] == *data);
    times
}

pub fn run(bench: &mut Bench) {
    let options = bench.options.clone();
    let sizes = if options.sizes.is_empty() { &SIZES[..] } else { &options.sizes };
    let wanted = |name: &str| {
        options.operations.is_empty() || options.operations.iter().any(|named| named == name)
    };
    let operations: Vec<_> = OPERATIONS.iter().filter(|operation| wanted(operation.0)).collect();
    let random = bench.random(sizes.iter().copied().max().unwrap());

    let mut results = Vec::new();
    for domain in bench.domains(Kind::ALL) {
        // Managed memory is kept small, since too much of it can hang a card.
        let largest = if domain.kind() == Kind::CudaManaged {
            16 * MIB
        } else {
            domain.report().largest_allocation / 2 - 16
        };
        for &len in sizes.iter().filter(|&&len| len <= largest) {
            let together = Barrier::new(options.callers);
            let caller = || {
                one_caller(&domain, &random[..len], &operations, (&together, options.callers == 1))
            };
            let all: Vec<_> = std::thread::scope(|scope| {
                let running: Vec<_> = (0..options.callers).map(|_| scope.spawn(caller)).collect();
                running.into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            for (index, (name, ..)) in operations.iter().enumerate() {
                let [ours, first, again] = [0, 1, 2]
                    .map(|which| median(all.iter().map(|times| times[index][which]).collect()));
                let floor = 1.05 * first.max(again) + 0.3e-6 + (first - again).abs();
                results.extend((ours > 0.0).then(|| {
                    (ours / floor, format!("{domain} {name} {len}"), ours, first.min(again))
                }));
            }
        }
        domain.trim();
    }
    results.sort_by(|a, b| b.0.total_cmp(&a.0));
    let missed = results.iter().filter(|result| result.0 > 1.0).count();
    bench.note(
        "cases below the floor",
        &format!("{missed} of {}, with {} callers", results.len(), options.callers),
    );
    let shown = if options.operations.is_empty() { missed.max(10) } else { usize::MAX };
    for (_, what, ours, plain) in results.into_iter().take(shown) {
        bench.row(&what, 0, ours, ("plain", plain), Target::None);
    }
}
