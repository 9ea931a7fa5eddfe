//! Whatever is dropped or forgotten, in any order and on any thread.

use std::{any::Any, mem, sync::Mutex, thread};

use memdom::{Domain, testing::Stall};
use rayon::prelude::*;

use crate::cases::*;

pub fn cases() -> Vec<Trial> {
    cases!(all() =>
        a_source_dropped_in_flight_is_not_recycled_early,
        forgotten_guards_never_race,
        forgotten_events_downloads_and_queues_never_race,
        things_drop_in_every_order,
        a_handle_needs_no_binding_on_a_new_thread,
        a_rayon_job_may_hold_a_mutex,
    )
}

fn a_source_dropped_in_flight_is_not_recycled_early(domain: &Domain) -> Outcome {
    let (domain, data) = (private(domain), noise(scaled(domain, 2 * MIB), 1));
    for stalls in [true, false] {
        let source = domain.create_from(&data)?;
        let (mut copies, mut held) = (Vec::new(), Vec::new());
        for _ in 0..2 {
            let queue = domain.queue()?;
            held.push(stalls.then(|| Stall::new(&queue)).transpose()?);
            copies.push(queue.to_domain(&source, &domain)?.0);
        }
        drop(source);
        for (copy, stall) in copies.iter().zip(held) {
            let mut other = domain.create(data.len())?;
            other.fill(.., &[0xFF])?;
            drop(stall);
            assert_holds(copy, &data);
            assert_holds(&other, &vec![0xFF; data.len()]);
        }
    }
    Ok(())
}

fn forgotten_guards_never_race(domain: &Domain) -> Outcome {
    let (mut handle, queue) = (domain.create_from(b"abcd")?, domain.queue()?);
    mem::forget(handle.map(..)?);
    handle.write(0, b"A")?;
    mem::forget(handle.map_mut(1..)?);
    assert_same(&queue.read(&handle, ..)?.wait()?, b"Abcd");
    mem::forget(handle.map_overwrite(2..)?);
    queue.write(&mut handle, 2, b"CD")?;
    mem::forget(handle.map_mut(..)?);
    let mut tail = handle.split_off(2)?;
    mem::forget(tail.map_mut(..)?);
    handle.copy_from(1, &tail, 1..)?;
    assert_holds(&handle, b"AD");

    // A block must not reach its next owner still mapped.
    let domain = private(domain);
    mem::forget(domain.create(8192)?.map_mut(..)?);
    assert_holds(&domain.create_from(&noise(8192, 2))?, &noise(8192, 2));
    Ok(())
}

fn forgotten_events_downloads_and_queues_never_race(domain: &Domain) -> Outcome {
    for len in [100, MIB + 1] {
        let (mut handle, (queue, stall)) = (domain.create(len)?, stalled(domain)?);
        mem::forget(queue.fill(&mut handle, .., &[1])?);
        mem::forget(queue.read(&handle, ..)?);
        drop(queue.read(&handle, ..)?);
        queue.write(&mut handle, 0, &[2])?;
        mem::forget(queue);
        drop(stall);
        handle.write(1, &[3])?;
        assert_same(&handle.map(..3)?, &[2, 3, 1]);
    }
    Ok(())
}

fn things_drop_in_every_order(domain: &Domain) -> Outcome {
    for (order, stalls) in (0..24).flat_map(|order| [(order, false), (order, true)]) {
        let (domain, injector) = injected(domain);
        let (mut handle, queue) = (domain.create(8 * KIB)?, domain.queue()?);
        let mut witness = Domain::host().create(2)?;
        let stall = stalls.then(|| Stall::new(&queue)).transpose()?;
        let event = queue.fill(&mut handle, 1.., &[1])?;
        let download = queue.read(&handle, ..)?;
        queue.copy(&mut witness, 0, &handle, ..2)?;

        let mut things: Vec<Box<dyn Any>> =
            vec![Box::new(domain), Box::new(queue), Box::new((event, download)), Box::new(handle)];
        // The digits of `order`, in the factorial base, pick each permutation once.
        (1..=4).rev().fold(order, |digits, left| {
            things.remove(digits % left);
            digits / left
        });
        drop(stall);
        assert_holds(&witness, &[0, 1]);
        drop(witness);
        assert_all_released(&injector);
    }
    Ok(())
}

fn a_handle_needs_no_binding_on_a_new_thread(domain: &Domain) -> Outcome {
    let (mut handle, queue) = (domain.create_from(b"ab")?, domain.queue()?);
    let elsewhere = thread::spawn(move || {
        handle.write(0, b"A")?;
        queue.write(&mut handle, 1, b"B")?;
        queue.read(&handle, ..)
    });
    assert_same(&elsewhere.join().expect("no panic")?.wait()?, b"AB");
    Ok(())
}

/// A thread that ran other jobs while it waited would ask for the mutex that it holds.
fn a_rayon_job_may_hold_a_mutex(domain: &Domain) -> Outcome {
    let parallel = |tuning: &mut memdom::testing::Tuning| {
        (tuning.parallel_from, tuning.stage_from, tuning.piece) = (KIB, KIB, 4 * KIB);
        (tuning.shares_ram, tuning.ring) = (false, 64 * KIB);
    };
    let domain = memdom::testing::Sandbox::new(domain).tune(parallel).open();
    let (shared, queue) = (Mutex::new(domain.create(256 * KIB)?), domain.queue()?);
    let job = |seed| {
        let (mut handle, data) = (shared.lock().expect("no panic"), noise(256 * KIB, seed));
        handle.write(0, &data)?;
        assert_holds(&handle, &data);
        queue.fill(&mut handle, .., &[1])?.wait()
    };
    for threads in [1, 3] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        pool.install(|| (0..8).into_par_iter().try_for_each(job))?;
    }
    Ok(())
}
