//! Work that the host's own cores do.

use std::hint::black_box;

use memdom::Kind;

use crate::{
    measure::{Bench, MIB, Target},
    plain,
};

pub fn copies(bench: &mut Bench) {
    const LEN: usize = 256 * MIB;
    let random = bench.random(LEN);
    let data = &random[..LEN];
    for host in bench.domains(&[Kind::Host]) {
        let (mut handle, mut vec) = (host.create(LEN).unwrap(), vec![1; LEN]);
        let [ours, theirs] = bench.race([&mut || handle.write(0, data).unwrap(), &mut || {
            black_box(&mut vec).copy_from_slice(data)
        }]);
        let times = match std::thread::available_parallelism().unwrap().get() {
            16.. => 5.0,
            2.. => 1.4,
            _ => 0.95,
        };
        bench.row("host write 256 MiB", LEN, ours, ("memcpy", theirs), Target::Times(times));
        assert!(handle.to_vec().unwrap() == data);

        // Each contender frees what it made, inside its time.
        let [create, to_vec, theirs] = bench.race([
            &mut || {
                drop(host.create_from(data).unwrap());
                host.trim();
            },
            &mut || drop(black_box(handle.to_vec().unwrap())),
            &mut || drop(black_box(data.to_vec())),
        ]);
        bench.row(
            "host create_from 256 MiB, cold",
            LEN,
            create,
            ("to_vec", theirs),
            Target::Times(5.0),
        );
        bench.row("host to_vec 256 MiB, cold", LEN, to_vec, ("to_vec", theirs), Target::Times(5.0));
    }

    let kinds = [
        Kind::OpenCl,
        Kind::SvmCoarse,
        Kind::SvmFine,
        Kind::UsmHost,
        Kind::UsmDevice,
        Kind::UsmShared,
    ];
    for domain in
        bench.domains(&kinds).into_iter().filter(|domain| !domain.report().capabilities.gpu)
    {
        let (mut handle, plain, pattern) =
            (domain.create(LEN).unwrap(), plain::by_driver(&domain, LEN), &data[..16]);
        let [ours, theirs] = bench
            .race([&mut || handle.fill(.., pattern).unwrap(), &mut || plain.fill(0, LEN, pattern)]);
        let target = if domain.report().driver.contains("Build") {
            Target::Times(4.0)
        } else {
            Target::None
        };
        bench.row(&format!("{domain} 16-byte fill 256 MiB"), LEN, ours, ("driver", theirs), target);
        assert!(handle.to_vec().unwrap().chunks(16).all(|chunk| chunk == pattern));
    }
}

pub fn small_accesses(bench: &mut Bench) {
    let random = bench.random(64);
    for domain in bench.domains(&[Kind::Host, Kind::SvmFine, Kind::UsmHost, Kind::UsmShared]) {
        let (mut handle, plain) = (domain.create(4096).unwrap(), plain::by_driver(&domain, 4096));
        let (data, mut vec, mut out, mut plain_out) =
            (&random[..64], vec![0; 4096], [0; 64], [0; 64]);
        let is_host = domain.kind() == Kind::Host;
        let (peer, target) = if is_host {
            ("copy_from_slice", Target::WithinNanos(10.0))
        } else {
            ("driver", Target::Times(50.0))
        };

        let [ours, theirs] = bench.race([
            &mut || black_box(&mut handle).write(black_box(128), black_box(data)).unwrap(),
            &mut || match is_host {
                true => {
                    black_box(&mut vec)[black_box(128)..][..64].copy_from_slice(black_box(data))
                }
                false => plain.write(128, data),
            },
        ]);
        bench.row(&format!("{domain} write 64 B"), 0, ours, (peer, theirs), target);
        let [ours, theirs] = bench.race([
            &mut || black_box(&handle).read(black_box(128), black_box(&mut out[..])).unwrap(),
            &mut || match is_host {
                true => black_box(&mut plain_out[..])
                    .copy_from_slice(&black_box(&vec)[black_box(128)..][..64]),
                false => plain.read(128, &mut plain_out),
            },
        ]);
        bench.row(&format!("{domain} read 64 B"), 0, ours, (peer, theirs), target);
        assert!(out == data && plain_out == data);
    }
}
