//! Maps, pieces, resizing and alignment.

use std::thread;

use memdom::{Domain, MemoryHandle};

use crate::cases::*;

pub fn cases() -> Vec<Trial> {
    cases!(all() =>
        maps_read_and_write_back,
        read_maps_live_side_by_side,
        a_map_follows_queued_work,
        a_map_in_place_takes_no_other_memory,
        maps_keep_their_alignment,
        a_stated_alignment_holds,
        pieces_are_as_independent_as_handles,
        only_neighbours_rejoin,
        an_allocation_is_in_use_until_its_last_piece_goes,
        resizing_keeps_the_contents_and_zeroes_the_rest,
    )
}

fn maps_read_and_write_back(domain: &Domain) -> Outcome {
    let mut model = noise(10_000, 1);
    let mut handle = domain.create_from(&model)?;
    assert_same(&handle.map(3..9000)?, &model[3..9000]);

    let mut map = handle.map_mut(5..100)?;
    map.reverse();
    map.finish()?;
    model[5..100].reverse();

    let mut map = handle.map_mut(9990..)?;
    thread::scope(|scope| drop(scope.spawn(move || map.fill(9))));
    model[9990..].fill(9);

    let mut map = handle.map_overwrite(200..5000)?;
    assert_same(&map, &[0; 4800]);
    map[0] = 1;
    drop(map);
    model[200..5000].fill(0);
    model[200] = 1;
    assert_holds(&handle, &model);
    Ok(())
}

fn read_maps_live_side_by_side(domain: &Domain) -> Outcome {
    // A card's own maps are tried too, and it must still work after them.
    let domain =
        &memdom::testing::Sandbox::new(domain).tune(|tuning| tuning.shares_ram = true).open();
    let data = noise(5000, 2);
    let handle = domain.create_from(&data)?;
    let (first, same, inner) = (handle.map(..)?, handle.map(..)?, handle.map(100..200)?);
    drop(first);
    assert_same(&domain.queue()?.read(&handle, ..)?.wait()?, &data);
    assert_holds(&handle.to_domain(domain)?, &data);
    assert_same(&same, &data);
    assert_same(&inner, &data[100..200]);
    drop((same, inner));
    assert_holds(&handle, &data);
    Ok(())
}

fn a_map_follows_queued_work(domain: &Domain) -> Outcome {
    let (mut handle, (queue, stall)) = (domain.create(5000)?, stalled(domain)?);
    queue.fill(&mut handle, .., &[1])?;
    let before = queue.read(&handle, ..)?;
    thread::scope(|scope| {
        let mapper = scope.spawn(|| handle.map_mut(..).map(|mut map| map[0] += 1));
        drop(stall);
        mapper.join().expect("no panic")
    })?;
    assert_same(&before.wait()?, &[1; 5000]);
    assert_same(&handle.map(..2)?, &[2, 1]);
    Ok(())
}

fn a_map_in_place_takes_no_other_memory(domain: &Domain) -> Outcome {
    let domain = private(domain);
    let handle = domain.create(MIB)?;
    let before = domain.pinned().stats().in_use;
    let map = handle.map(..)?;
    let copied = domain.pinned().stats().in_use > before;
    assert_eq!(copied, !domain.report().capabilities.maps_in_place);
    drop(map);
    assert_eq!(domain.pinned().stats().in_use, before);
    Ok(())
}

fn maps_keep_their_alignment(domain: &Domain) -> Outcome {
    for len in [200, 70 * KIB] {
        let mut handle = domain.create(len)?;
        for offset in [0, 1, 8, 48, 64, 65] {
            assert_eq!(handle.map(offset..)?.as_ptr().addr() % 64, offset % 64);
            assert_eq!(handle.map_mut(offset..)?.as_ptr().addr() % 64, offset % 64);
        }
        assert_eq!(handle.split_off(128)?.map(8..)?.as_ptr().addr() % 64, 8);
    }
    Ok(())
}

fn a_stated_alignment_holds(domain: &Domain) -> Outcome {
    for alignment in [1, 256, 4096, 2 * MIB] {
        let mut handle = domain.create_aligned(1000, alignment)?;
        assert_holds(&handle, &[0; 1000]);
        for len in [1000, scaled(domain, 3 * MIB)] {
            handle.resize(len)?;
            assert_eq!(handle.map(..9)?.as_ptr().addr() % alignment.max(64), 0);
        }
    }
    fails!(domain.create_aligned(8, 0), InvalidArgument);
    fails!(domain.create_aligned(8, 96), InvalidArgument);
    Ok(())
}

fn pieces_are_as_independent_as_handles(domain: &Domain) -> Outcome {
    const LEN: usize = 3001;
    let mut whole = domain.create(4 * LEN)?;
    let mut pieces = [3, 2, 1].map(|index| whole.split_off(index * LEN).expect("in bounds"));

    // A guard of one piece is alive all along, which must keep no other waiting.
    let mut held = whole.map_mut(..)?;
    let churn = |piece: &mut MemoryHandle, seed: u64| {
        let queue = domain.queue()?;
        for round in 0..10 {
            let mut data = noise(LEN, 100 * seed + round);
            queue.write(piece, 0, &data)?;
            piece.map_mut(1..)?.reverse();
            data[1..].reverse();
            assert_same(&queue.read(piece, ..)?.wait()?, &data);
        }
        piece.fill(.., &seed.to_le_bytes()[..1])
    };
    thread::scope(|scope| {
        let spawn = |(piece, seed)| scope.spawn(move || churn(piece, seed));
        let threads: Vec<_> = pieces.iter_mut().zip([3, 2, 1]).map(spawn).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    held.fill(9);
    held.finish()?;

    let [last, middle, first] = &mut pieces;
    first.copy_from(0, last, ..1)?;
    domain.queue()?.copy(last, 1, middle, ..1)?;
    for piece in pieces.into_iter().rev() {
        whole.unsplit(piece).map_err(|_| "neighbours did not rejoin")?;
    }
    let mut expected = [[9; LEN], [1; LEN], [2; LEN], [3; LEN]].concat();
    (expected[LEN], expected[3 * LEN + 1]) = (3, 2);
    assert_holds(&whole, &expected);
    Ok(())
}

fn only_neighbours_rejoin(domain: &Domain) -> Outcome {
    let mut head = domain.create_from(b"abcdef")?;
    let (tail, mut middle) = (head.split_off(4)?, head.split_off(2)?);
    let stranger = domain.create_from(b"uvwxyz")?.split_off(2)?;
    assert_holds(&head.unsplit(stranger).expect_err("another allocation"), b"wxyz");
    let tail = head.unsplit(tail).expect_err("a gap lies between");
    let mut head = middle.unsplit(head).expect_err("the wrong order");
    assert!(middle.unsplit(tail).is_ok() && head.unsplit(middle).is_ok());
    assert_holds(&head, b"abcdef");
    Ok(())
}

fn an_allocation_is_in_use_until_its_last_piece_goes(domain: &Domain) -> Outcome {
    let domain = private(domain);
    let mut head = domain.create_from(&[5; 8192])?;
    let tail = head.split_off(8191)?;
    drop(head);
    assert_eq!((domain.stats().in_use, domain.stats().driver_allocations), (8192, 1));
    domain.create(8192)?.fill(.., &[6])?;
    assert_holds(&tail, &[5]);
    drop(tail);
    assert_eq!(domain.stats().in_use, 0);
    Ok(())
}

fn resizing_keeps_the_contents_and_zeroes_the_rest(domain: &Domain) -> Outcome {
    let domain = private(domain);
    let mut model = noise(5000, 3);
    let mut handle = domain.create_from(&model)?;
    for len in [100, 4000, 5100, 70_000, 0, 10] {
        handle.resize(len)?;
        model.resize(len, 0);
        assert_holds(&handle, &model);
        model = noise(len, 4);
        handle.write(0, &model)?;
    }
    let tail = handle.split_off(4)?;
    handle.resize(8)?;
    assert_holds(&handle, &[&model[..4], &[0; 4]].concat());
    assert_holds(&tail, &model[4..]);

    let before = domain.stats().driver_allocations;
    (1..=400).try_for_each(|steps| handle.resize(steps * KIB))?;
    assert!(domain.stats().driver_allocations - before < 100, "each step moved the bytes");
    Ok(())
}
