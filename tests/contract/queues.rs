//! Order and overlap. A stalled queue stands for slow work, so no case depends on a clock.

use std::{sync::Arc, thread};

use memdom::{Advice, Domain, Error, Kind, Side, testing::Stall};

use crate::cases::*;

pub fn cases() -> Vec<Trial> {
    cases!(all() =>
        queued_calls_do_not_block,
        queues_run_beside_one_another,
        only_conflicting_accesses_wait,
        accesses_keep_program_order_across_queues,
        a_source_in_flight_gives_its_old_bytes,
        a_large_write_returns_once_its_data_is_consumed,
        owned_data_is_released_with_nobody_waiting,
        empty_work_gives_an_ordered_event,
        wait_for_orders_every_other_device,
        a_deep_queue_keeps_its_order,
        one_queue_serves_many_threads,
        hints_change_no_byte,
        a_hint_ends_after_the_work_before_it,
        refused_advice_comes_back,
    )
}

fn queued_calls_do_not_block(domain: &Domain) -> Outcome {
    let len = scaled(domain, 2 * MIB);
    let data: Arc<[u8]> = noise(len, 1).into();
    let (mut first, mut second) = (domain.create(len)?, domain.create(len)?);
    let (queue, stall) = stalled(domain)?;
    let events = [
        queue.write_owned(&mut first, 0, data.clone())?,
        queue.write(&mut first, 0, b"head")?,
        queue.copy(&mut second, 0, &first, ..)?,
        queue.fill(&mut second, 4..7, b"-")?,
        queue.copy_within(&mut second, ..2, 7)?,
    ];
    let (copy, _) = queue.to_domain(&second, &domain.pinned())?;
    let download = queue.read(&copy, ..)?;
    drop((first, second, copy));
    for event in events.iter().chain([download.event()]) {
        assert!(!event.try_wait()?);
    }
    drop(stall);
    assert_same(&download.wait()?, &[b"head---he", &data[9..]].concat());
    assert!(events.iter().all(|event| matches!(event.try_wait(), Ok(true))));
    assert_eq!(Arc::strong_count(&data), 1, "the owned data outlived its write");
    Ok(())
}

fn queues_run_beside_one_another(domain: &Domain) -> Outcome {
    let len = scaled(domain, 2 * MIB);
    let (mut waiting, mut running) = (domain.create(len)?, domain.create(len)?);
    let ((held, stall), free) = (stalled(domain)?, domain.queue()?);
    let event = held.fill(&mut waiting, .., &[1])?;
    free.write(&mut running, 0, &noise(len, 2))?;
    free.finish()?;
    assert_holds(&running, &noise(len, 2));
    assert!(!event.try_wait()?);
    drop(stall);
    assert_holds(&waiting, &vec![1; len]);
    Ok(())
}

fn only_conflicting_accesses_wait(domain: &Domain) -> Outcome {
    const HALF: usize = 128 * KIB;
    let domain = private(domain);
    domain.create(2 * HALF)?.fill(.., &[0xFF])?;
    let (mut handle, free) = (domain.create(2 * HALF)?, domain.queue()?);
    let (held, stall) = stalled(&domain)?;

    // Reads wait for no read, not even for the one that called for the zeroing.
    let early = held.read(&handle, ..HALF)?;
    assert_same(&free.read(&handle, ..HALF)?.wait()?, &[0; HALF]);
    assert_same(&handle.map(..)?, &[0; 2 * HALF]);

    held.fill(&mut handle, ..HALF, &[1])?;
    if domain.report().capabilities.independent_ranges {
        handle.write(HALF, &[2])?;
        free.fill(&mut handle, HALF + 1.., &[3])?.wait()?;
        assert_same(&handle.map(HALF..HALF + 2)?, &[2, 3]);
    }
    let late = free.read(&handle, HALF - 1..HALF)?;
    assert!(!late.event().try_wait()?);
    drop(stall);
    assert_same(&early.wait()?, &[0; HALF]);
    assert_same(&late.wait()?, &[1]);
    Ok(())
}

fn accesses_keep_program_order_across_queues(domain: &Domain) -> Outcome {
    let mut handle = domain.create(4)?;
    let (mut stalls, mut downloads) = (Vec::new(), Vec::new());
    for (value, owner) in (1..).zip(devices_and_host().iter().chain([domain, domain])) {
        let ((writer, first), (reader, second)) = (stalled(owner)?, stalled(domain)?);
        writer.fill(&mut handle, .., &[value])?;
        downloads.push((value, reader.read(&handle, ..)?));
        stalls.extend([first, second]);
    }
    // The latest goes first, so only the handle's own order can give the right bytes.
    stalls.into_iter().rev().for_each(drop);
    handle.write(0, &[0; 4])?;
    for (value, download) in downloads {
        assert_same(&download.wait()?, &[value; 4]);
    }
    assert_holds(&handle, &[0; 4]);
    Ok(())
}

fn a_source_in_flight_gives_its_old_bytes(domain: &Domain) -> Outcome {
    let (old, queue) = (noise(4 * MIB, 3), domain.queue()?);
    for stalls in [false, true] {
        let (mut source, mut copy) = (domain.pinned().create_from(&old)?, domain.create(4 * MIB)?);
        let stall = stalls.then(|| Stall::new(&queue)).transpose()?;
        queue.copy(&mut copy, 0, &source, ..)?;
        thread::scope(|scope| {
            scope.spawn(|| drop(stall));
            source.write(4 * MIB - 8, &[0; 8])
        })?;
        assert_holds(&copy, &old);
    }
    Ok(())
}

fn a_large_write_returns_once_its_data_is_consumed(domain: &Domain) -> Outcome {
    let queue = domain.queue()?;
    for len in [100, MIB, 3 * MIB] {
        let (mut data, mut handle) = (noise(len, 4), domain.create(len)?);
        let stall = Stall::new(&queue)?;
        thread::scope(|scope| {
            scope.spawn(|| drop(stall));
            queue.write(&mut handle, 0, &data).map(|_| data.fill(0))
        })?;
        assert_holds(&handle, &noise(len, 4));
    }
    Ok(())
}

fn owned_data_is_released_with_nobody_waiting(domain: &Domain) -> Outcome {
    let queue = domain.queue()?;
    for len in [100, 100 * KIB, MIB] {
        let (mut handle, data) = (domain.create(len)?, Arc::<[u8]>::from(noise(len, 1)));
        queue.write_owned(&mut handle, 0, data.clone())?;
        assert!(
            crate::support::eventually(|| Arc::strong_count(&data) == 1),
            "{len} bytes are held"
        );
        assert_holds(&handle, &data);
    }
    Ok(())
}

fn empty_work_gives_an_ordered_event(domain: &Domain) -> Outcome {
    let (mut handle, (queue, stall)) = (domain.create(8)?, stalled(domain)?);
    let earlier = queue.fill(&mut handle, .., &[1])?;
    let empty = queue.write(&mut handle, 8, &[])?;
    assert!(!empty.try_wait()?);
    drop(stall);
    empty.wait()?;
    assert!(earlier.try_wait()?);
    Ok(())
}

fn wait_for_orders_every_other_device(domain: &Domain) -> Outcome {
    let (mut own, queue) = (domain.create(8)?, domain.queue()?);
    for other in devices_and_host() {
        for stalls in [true, false] {
            let (mut theirs, first) = (other.create(scaled(&other, MIB))?, other.queue()?);
            let stall = stalls.then(|| Stall::new(&first)).transpose()?;
            let awaited = first.fill(&mut theirs, .., &[1])?;
            queue.wait_for(&awaited)?;
            let later = queue.fill(&mut own, .., &[2])?;
            assert!(!(stalls && later.try_wait()?));
            drop(stall);
            later.wait()?;
            assert!(awaited.try_wait()?, "{other} was overtaken");
        }
    }
    Ok(())
}

fn a_deep_queue_keeps_its_order(domain: &Domain) -> Outcome {
    const STEPS: usize = 700;
    let (mut handle, queue) = (domain.create(STEPS + 1)?, domain.queue()?);
    queue.write(&mut handle, 0, &[7])?;
    for step in 0..STEPS {
        queue.copy_within(&mut handle, step..=step, step + 1)?;
    }
    queue.finish()?;
    assert_holds(&handle, &[7; STEPS + 1]);
    Ok(())
}

fn one_queue_serves_many_threads(domain: &Domain) -> Outcome {
    let (queue, data) = (domain.queue()?, noise(1000, 5));
    let shared = domain.create_from(&data)?;
    let work = |value: u8| {
        let mut own = domain.create(1001)?;
        for _ in 0..10 {
            queue.fill(&mut own, .., &[value])?;
            queue.copy(&mut own, 1, &shared, ..)?;
            assert_same(&queue.read(&own, ..)?.wait()?, &[&[value], &data[..]].concat());
        }
        queue.finish()
    };
    Ok(thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|value| scope.spawn(move || work(value)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?)
}

fn hints_change_no_byte(domain: &Domain) -> Outcome {
    let data = noise(200 * KIB, 6);
    let mut handle = domain.create_from(&data)?;
    for queue in [domain.queue()?, Domain::host().queue()?] {
        for side in [Side::Device, Side::Host] {
            queue.migrate(&mut handle, .., side)?.wait()?;
            queue.migrate(&mut handle, 3..70_001, side)?.wait()?;
            queue.advise(&mut handle, 3..70_001, Advice::Prefer(side))?.wait()?;
            assert_holds(&handle, &data);
        }
        for advice in [Advice::ReadMostly, Advice::AccessedByDevice, Advice::Normal] {
            queue.advise(&mut handle, .., advice)?.wait()?;
        }
        queue.finish()?;
    }
    assert_holds(&handle, &data);
    Ok(())
}

/// A stall would keep the work from the driver, whose order is in question. So fills delay it.
pub fn a_hint_ends_after_the_work_before_it(domain: &Domain) -> Outcome {
    let is_card = domain.report().capabilities.gpu && domain.kind() != Kind::CudaManaged;
    let mut ballast = domain.create(scaled(domain, if is_card { 64 * MIB } else { 2 * MIB }))?;
    let mut handle = domain.create_from(&[0; 100])?;
    let (writer, other) = (domain.queue()?, domain.queue()?);
    for (value, hinter) in (1..=6).zip([&other, &writer].into_iter().cycle()) {
        (0..20).try_for_each(|_| writer.fill(&mut ballast, .., &[value]).map(drop))?;
        let filled = writer.fill(&mut handle, .., &[value])?;
        let hinted = match value {
            1 | 2 => hinter.migrate(&mut handle, .., Side::Device)?,
            3 | 4 => hinter.advise(&mut handle, .., Advice::ReadMostly)?,
            _ => hinter.migrate(&mut handle, .., Side::Host)?,
        };
        hinted.wait()?;
        assert!(filled.try_wait()?);
        assert_holds(&handle, &[value; 100]);
    }
    Ok(())
}

fn refused_advice_comes_back(domain: &Domain) -> Outcome {
    let (mut handle, queue) = (domain.create_from(b"kept")?, domain.queue()?);
    let outcome = queue.advise(&mut handle, .., Advice::Raw(0xBAD))?.wait();
    assert_eq!(queue.finish().is_err(), outcome.is_err());
    let is_usm = domain.kind().name().starts_with("usm");
    match outcome {
        Err(Error::Driver { cause, .. }) => assert_mentions(cause.name, &["INVALID"]),
        Err(Error::Unsupported { .. }) => assert_ne!(domain.kind(), Kind::CudaManaged),
        // USM leaves the values to each vendor, and some take any.
        Ok(()) if is_usm => {}
        other => panic!("{other:?}"),
    }
    queue.finish()?;
    assert_holds(&handle, b"kept");
    Ok(())
}
