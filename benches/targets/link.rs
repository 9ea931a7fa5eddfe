//! Transfers between ordinary RAM and a card, and between two APIs on one card.

use std::{cell::Cell, hint::black_box};

use memdom::Kind;

use crate::{
    measure::{Bench, MIB, Target, cpu_seconds, median, show, size, time},
    plain::{self, cuda},
};

pub const ON_CARD: [Kind; 3] = [Kind::Cuda, Kind::OpenCl, Kind::SvmCoarse];

fn cpu_time(call: &mut dyn FnMut()) -> f64 {
    let before = cpu_seconds();
    time(3, call);
    (cpu_seconds() - before) / 3.0
}

pub fn large(bench: &mut Bench) {
    let len = bench.large();
    let random = bench.random(len);
    let (data, mut out, mut plain_out) = (&random[..len], vec![1; len], vec![1; len]);
    for domain in bench.gpu_domains(&ON_CARD) {
        let (plain, pinned) =
            (plain::by_driver(&domain, len), plain::by_driver(&domain.pinned(), len));
        // SAFETY: the pinned memory holds `len` bytes, and this is its only use.
        let pinned_bytes =
            unsafe { std::slice::from_raw_parts_mut(pinned.address().unwrap(), len) };
        pinned_bytes.copy_from_slice(data);
        let target = Target::Times(if domain.kind() == Kind::Cuda { 0.9 } else { 0.85 });
        let mut handle = domain.create(len).unwrap();
        let report = |bench: &mut Bench, what: &str, mut calls: [&mut dyn FnMut(); 3]| {
            let what = format!("{domain} {what} {}", size(len));
            let first = time(1, calls[0]);
            let (our_cpu, their_cpu) = (cpu_time(calls[0]), cpu_time(calls[2]));
            let [ours, link, driver] = &mut calls;
            let [driver] = bench.race([*driver]);
            let [ours, link] = bench.race([*ours, *link]);
            bench.row(&what, len, ours, ("link (pinned)", link), target);
            bench.row(&what, len, ours, ("driver", driver), Target::None);
            let costs = format!(
                "first call {}; CPU time {}, driver's {}",
                show(0, first),
                show(0, our_cpu),
                show(0, their_cpu)
            );
            bench.note(&what, &costs);
        };
        report(
            bench,
            "write",
            [
                &mut || handle.write(0, data).unwrap(),
                &mut || plain.write(0, pinned_bytes),
                &mut || plain.write(0, data),
            ],
        );
        report(
            bench,
            "read",
            [
                &mut || handle.read(0, &mut out).unwrap(),
                &mut || plain.read(0, pinned_bytes),
                &mut || plain.read(0, &mut plain_out),
            ],
        );
        assert!(out == data && plain_out == data);
        out.fill(1);
    }
}

/// Each call takes the next slice of a large `Vec`, so that none is in a cache.
pub fn medium(bench: &mut Bench) {
    let total = bench.large();
    let (random, mut out) = (bench.random(total), vec![1; total]);
    let sizes =
        if bench.options.sizes.is_empty() { vec![16 * MIB] } else { bench.options.sizes.clone() };
    for (domain, len) in bench
        .gpu_domains(&ON_CARD)
        .into_iter()
        .flat_map(|d| sizes.iter().map(move |&len| (d.clone(), len)))
    {
        let (mut handle, plain, turn) =
            (domain.create(len).unwrap(), plain::by_driver(&domain, len), Cell::new(0));
        let next = || turn.replace(turn.get() + 1) % (total / len) * len;
        let target = if len == 16 * MIB { Target::Times(3.0) } else { Target::None };
        let [ours, theirs] = bench
            .race([&mut || handle.write(0, &random[next()..][..len]).unwrap(), &mut || {
                plain.write(0, &random[next()..][..len])
            }]);
        bench.row(&format!("{domain} write {}", size(len)), len, ours, ("driver", theirs), target);

        handle.write(0, &random[..len]).unwrap();
        let shared = std::cell::RefCell::new(&mut out);
        let [ours, theirs] = bench.race([
            &mut || handle.read(0, &mut shared.borrow_mut()[next()..][..len]).unwrap(),
            &mut || {
                plain.read(0, &mut shared.borrow_mut()[next()..][..len]);
            },
        ]);
        bench.row(&format!("{domain} read {}", size(len)), len, ours, ("driver", theirs), target);
        assert!(handle.to_vec().unwrap() == random[..len]);
    }
}

/// Sets of thresholds take turns, so that a noisy machine treats them alike.
pub fn tunings(bench: &mut Bench) {
    let (total, options) = (bench.large(), bench.options.clone());
    let (random, mut out, mut turn) = (bench.random(total), vec![1; total], 0);
    let usual = [16 * MIB, total];
    for domain in bench.gpu_domains(&ON_CARD) {
        let tuned =
            |settings: &String| Bench::tuned(domain.clone(), settings).create(total).unwrap();
        let mut handles: Vec<_> = options.against.iter().map(tuned).collect();
        let mut lines = vec![String::new(); handles.len()];
        for &len in if options.sizes.is_empty() { &usual[..] } else { &options.sizes } {
            let mut samples = vec![[Vec::new(), Vec::new()]; handles.len()];
            for _ in 0..(8 * total / len).min(41) | 1 {
                for (handle, [up, down]) in handles.iter_mut().zip(&mut samples) {
                    turn += 1;
                    let at = turn % (total / len) * len;
                    up.push(time(1, &mut || handle.write(0, &random[at..][..len]).unwrap()));
                    down.push(time(1, &mut || handle.read(0, &mut out[at..][..len]).unwrap()));
                    assert!(out[at..][..4096] == random[at..][..4096]);
                }
            }
            for (line, ways) in lines.iter_mut().zip(samples) {
                let [up, down] = ways.map(|samples| len as f64 / median(samples) / 1e9);
                *line += &format!(" | {} up {up:4.1} down {down:4.1}", size(len));
            }
        }
        for (settings, line) in options.against.iter().zip(lines) {
            bench.note(&format!("{domain} {settings}"), &line);
        }
    }
}

/// The median of three calls, whose results are dropped outside the clock.
fn cold<T>(mut call: impl FnMut() -> T, mut after: impl FnMut()) -> f64 {
    let once = |_| {
        let mut made = None;
        let seconds = time(1, &mut || made = Some(black_box(call())));
        drop(made);
        after();
        seconds
    };
    median((0..3).map(once).collect())
}

/// Calls that must first get their memory from the system.
pub fn fresh(bench: &mut Bench) {
    let len = bench.large();
    let random = bench.random(len);
    for domain in bench.gpu_domains(&[Kind::Cuda]) {
        let handle = domain.create_from(&random[..len]).unwrap();
        assert!(handle.to_vec().unwrap() == random[..len]);
        let stream = cuda::context(&domain).default_stream();
        let slice = stream.clone_htod(&random[..len]).unwrap();
        let ours = cold(|| handle.to_vec().unwrap(), || {});
        let theirs = cold(|| stream.clone_dtoh(&slice).unwrap(), || {});
        bench.row(
            &format!("{domain} to_vec {}", size(len)),
            len,
            ours,
            ("cudarc", theirs),
            Target::Times(15.0),
        );

        let pinned = domain.pinned();
        let ours = cold(|| pinned.create(len).unwrap(), || pinned.trim());
        let theirs = cold(|| cuda::Memory::new(&pinned, len), || {});
        bench.row(
            &format!("{pinned} first create {}", size(len)),
            len,
            ours,
            ("cuMemAllocHost", theirs),
            Target::Times(5.0),
        );
    }
}

pub fn across_apis(bench: &mut Bench) {
    let len = bench.large();
    let (cuda, opencl) = (bench.gpu_domains(&[Kind::Cuda]), bench.gpu_domains(&[Kind::OpenCl]));
    let (Some(cuda), Some(opencl)) = (cuda.first(), opencl.first()) else { return };
    let (random, mut between) = (bench.random(len), vec![1; len]);
    for (to, from) in [(opencl, cuda), (cuda, opencl)] {
        let (mut dst, src) = (to.create(len).unwrap(), from.create_from(&random[..len]).unwrap());
        let (plain_dst, plain_src) = (plain::by_driver(to, len), plain::by_driver(from, len));
        plain_src.write(0, &random[..len]);
        let [ours, theirs] = bench.race([&mut || dst.copy_from(0, &src, ..).unwrap(), &mut || {
            plain_src.read(0, &mut between);
            plain_dst.write(0, &between);
        }]);
        bench.row(
            &format!("{from} to {to} {}", size(len)),
            len,
            ours,
            ("through a Vec", theirs),
            Target::Times(10.0),
        );
        assert!(dst.to_vec().unwrap() == random[..len]);
    }
}
