//! Vulkan: large transfers beside the link, short calls, and work on the card beside the driver's.

use std::ops::Range;

use memdom::{Domain, Kind, MemoryHandle, Strided};

use crate::{
    measure::{Bench, KIB, MIB, Target, equal, median, show, size, time, touched},
    plain::{Plain, vulkan::Memory},
};

/// The plain side: one allocation as each queue family moves it, and a source on the card.
struct Theirs {
    families: Vec<(u32, Memory)>,
    source: Memory,
}

impl Theirs {
    /// Notes how long `call` takes in each family, and gives the memory of the quickest.
    fn best(&self, bench: &mut Bench, what: &str, len: usize, call: &dyn Fn(&Memory)) -> &Memory {
        let seconds = |memory| median((0..3).map(|_| time(1, &mut || call(memory))).collect());
        let times: Vec<_> = self.families.iter().map(|it| (seconds(&it.1), it)).collect();
        let figures =
            times.iter().map(|(took, (family, _))| format!("{family}:{}", show(len, *took)));
        bench.note(&format!("  plain {what}, by family"), &figures.collect::<Vec<_>>().join(" | "));
        &times.iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1.1
    }
}

pub fn run(bench: &mut Bench) {
    let len = bench.large();
    for domain in bench.gpu_domains(&[Kind::Vulkan]) {
        let random = bench.random(len);
        let (data, mut out) = (&random[..len], touched(len));
        let (families, source) = (Memory::new(&domain, len).by_family(), Memory::new(&domain, len));
        let (theirs, mut handle) = (Theirs { families, source }, domain.create(len).unwrap());
        large(bench, &theirs, &mut handle, (data, &mut out));
        short(bench, &domain, &theirs.source, data);
        fills(bench, &theirs, &mut handle);
        let source = domain.create_from(data).unwrap();
        copies(bench, &theirs, (&mut handle, &source), (data, &mut out));
        shapes(bench, &theirs, (&mut handle, &source), data);
    }
}

fn large(
    bench: &mut Bench,
    theirs: &Theirs,
    handle: &mut MemoryHandle,
    (data, out): (&[u8], &mut [u8]),
) {
    let (domain, len) = (handle.domain().clone(), data.len());
    let pinned = Memory::new(&domain.pinned(), len);
    let address = pinned.address().unwrap();
    // SAFETY: the pinned memory holds `len` bytes, and each call has ended before the next.
    let bytes = || unsafe { std::slice::from_raw_parts_mut(address, len) };
    bytes().copy_from_slice(data);
    theirs.source.write(0, bytes());

    let what = format!("{domain} write {}", size(len));
    let link = theirs.best(bench, "upload", len, &|it| it.write(0, bytes()));
    bench.note(
        &what,
        &format!("first call {}", show(0, time(1, &mut || handle.write(0, data).unwrap()))),
    );
    let [ours, bare] = bench
        .race_across_contexts([&mut || handle.write(0, data).unwrap(), &mut || {
            link.write(0, bytes())
        }]);
    bench.row(&what, len, ours, ("link (pinned)", bare), Target::Times(0.9));
    let staged = time(1, &mut || {
        bytes().copy_from_slice(data);
        link.write(0, bytes());
    });
    bench.row(&what, len, ours, ("memcpy, then copy", staged), Target::None);

    let what = format!("{domain} read {}", size(len));
    let link = theirs.best(bench, "download", len, &|it| it.read(0, bytes()));
    let [ours, bare] = bench
        .race_across_contexts([&mut || handle.read(0, out).unwrap(), &mut || {
            link.read(0, bytes())
        }]);
    bench.row(&what, len, ours, ("link (pinned)", bare), Target::Times(0.9));
    assert!(equal(out, data));
    let staged = time(1, &mut || {
        link.read(0, bytes());
        out.copy_from_slice(bytes());
    });
    bench.row(&what, len, ours, ("copy, then memcpy", staged), Target::None);
    assert!(equal(out, data));
}

/// The floors are for a card whose memory the host can map.
fn short(bench: &mut Bench, domain: &Domain, plain: &Memory, data: &[u8]) {
    for (len, floor) in [(64, Some(3e-6)), (64 * KIB, Some(8e-6)), (512 * KIB, None)] {
        let (mut handle, data) = (domain.create(len).unwrap(), &data[..len]);
        let [ours, theirs] = bench
            .race_across_contexts([&mut || handle.write(0, data).unwrap(), &mut || {
                plain.write(0, data)
            }]);
        let (what, target) = (format!("{domain} write {}", size(len)), floor.map(Target::AtMost));
        bench.row(&what, len, ours, ("submit and fence", theirs), target.unwrap_or(Target::None));
        let (mut out, mut plain_out) = (vec![0; len], vec![0; len]);
        let [ours, theirs] = bench
            .race_across_contexts([&mut || handle.read(0, &mut out).unwrap(), &mut || {
                plain.read(0, &mut plain_out)
            }]);
        let what = format!("{domain} read {}", size(len));
        bench.row(&what, len, ours, ("submit and fence", theirs), Target::None);
        assert!(out == data && plain_out == data);
    }
}

fn fills(bench: &mut Bench, theirs: &Theirs, handle: &mut MemoryHandle) {
    let (domain, len) = (handle.domain().clone(), handle.len());
    let plain = theirs.best(bench, "fill", len, &|it| it.fill(0, len, &[7]));
    for (period, at) in [(1, 0), (4, 1), (16, 0), (3, 5)] {
        let pattern: Vec<u8> = (1..=period).collect();
        let [ours, driver] = bench
            .race_across_contexts([&mut || handle.fill(at.., &pattern).unwrap(), &mut || {
                plain.fill(0, len, &[7])
            }]);
        let what = format!("{domain} fill {}, {period} B at {at}", size(len));
        bench.row(&what, len, ours, ("vkCmdFillBuffer", driver), Target::Times(0.8));
        for start in [at, len / 2 - 32, len - 64] {
            let expected = (start - at..).map(|index| pattern[index % pattern.len()]).take(64);
            assert!(handle.map(start..start + 64).unwrap().iter().copied().eq(expected));
        }
    }
}

type Ends<'a> = (&'a mut MemoryHandle, &'a MemoryHandle);

fn copies(
    bench: &mut Bench,
    theirs: &Theirs,
    (handle, source): Ends<'_>,
    (data, out): (&[u8], &mut [u8]),
) {
    let (domain, len) = (handle.domain().clone(), data.len());
    let plain = theirs.best(bench, "copy", len, &|it| it.copy(0, (&theirs.source, 0), len));
    copy_ceilings(bench, theirs, len);
    for at in [0, 3] {
        let [ours, driver] = bench.race_across_contexts([
            &mut || handle.copy_from(at, source, ..len - at).unwrap(),
            &mut || plain.copy(at, (&theirs.source, 0), len - at),
        ]);
        let what = format!("{domain} copy {} to {at}", size(len));
        bench.row(&what, len, ours, ("vkCmdCopyBuffer", driver), Target::Times(0.8));
    }
    handle.read(0, out).unwrap();
    assert!(equal(&out[3..], &data[..len - 3]));
}

/// What else may bound a copy on the card: the size of a region, and the memory type.
fn copy_ceilings(bench: &mut Bench, theirs: &Theirs, len: usize) {
    for part in [MIB, 64 * MIB] {
        theirs.best(bench, &format!("copy in regions of {}", size(part)), len, &|memory| {
            for at in (0..len).step_by(part) {
                // SAFETY: each part lies within both ends, which outlive the wait.
                unsafe { memory.start_copy(at, (&theirs.source, at), part.min(len - at)) };
            }
            memory.finish();
        });
    }
    if let (Some(dst), Some(source)) = (theirs.source.mappable(), theirs.source.mappable()) {
        let mappable = Theirs { families: dst.by_family(), source };
        let copy = |it: &Memory| it.copy(0, (&mappable.source, 0), len);
        mappable.best(bench, "copy in mappable memory", len, &copy);
        mappable.best(bench, "fill in mappable memory", len, &|it| it.fill(0, len, &[7]));
    }
}

fn shapes(bench: &mut Bench, theirs: &Theirs, (handle, source): Ends<'_>, data: &[u8]) {
    /// The loop of calls is timed over this many, and scaled.
    const SAMPLE: usize = 200;
    let domain = handle.domain().clone();
    for (width, shape) in [(64, "rect"), (4 * KIB, "rect"), (509, "batch"), (509, "batch upload")] {
        let rows = 10_000.min(data.len().min(256 * MIB) / (2 * width));
        let parts: Vec<(usize, Range<usize>)> =
            (0..rows).map(|row| (2 * row * width, row * width..(row + 1) * width)).collect();
        let slices: Vec<_> = parts.iter().map(|(at, of)| (*at, &data[of.clone()])).collect();
        let pitch = |row_pitch| Strided { offset: 0, row_pitch, slice_pitch: 0 };
        let start_part = |memory: &Memory, (at, of): &(usize, Range<usize>)| {
            // SAFETY: each part lies within both ends, which outlive the wait.
            unsafe {
                match shape {
                    "batch upload" => memory.start_write(*at, &raw const data[of.start], width),
                    _ => memory.start_copy(*at, (&theirs.source, of.start), width),
                }
            }
        };
        let regions = |memory: &Memory| {
            parts.iter().for_each(|part| start_part(memory, part));
            memory.finish();
        };
        let (what, len) = (format!("{domain} {shape} {rows} x {}", size(width)), rows * width);
        let plain = theirs.best(bench, shape, len, &regions);
        handle.fill(..2 * len, &[0]).unwrap();
        let mut ours = || match shape {
            "rect" => {
                handle.copy_rect_from(pitch(2 * width), (source, pitch(width)), [width, rows, 1])
            }
            "batch" => handle.copy_many_from(source, &parts),
            _ => handle.write_many(&slices),
        };
        let [ours, driver] =
            bench.race_across_contexts([&mut || ours().unwrap(), &mut || regions(plain)]);
        let mut turns = parts.iter().cycle();
        let one = time(SAMPLE, &mut || {
            start_part(plain, turns.next().unwrap());
            plain.finish();
        });
        bench.row(&what, len, ours, ("one command", driver), Target::Times(0.8));
        bench.row(&what, len, ours, ("a loop of calls", one * rows as f64), Target::Times(20.0));
        let found = handle.map(..2 * len).unwrap();
        assert!(slices.iter().all(|(at, bytes)| found[*at..][..width] == **bytes));
    }
}
