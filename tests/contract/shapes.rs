//! The edges of rects and batches.

use memdom::{Domain, Strided, testing::Sandbox};

use crate::cases::*;

pub fn cases() -> Vec<Trial> {
    let mut trials = cases!(all() =>
        a_padded_rect_may_end_on_the_last_byte,
        bad_pitches_are_refused,
        a_tall_rect_makes_no_call_for_each_row,
        columns_of_one_handle_are_copied,
        the_later_entry_of_a_batch_wins,
        short_batches_of_uneven_parts_are_exact,
        a_batch_may_need_several_tables,
        gaps_in_recycled_memory_read_as_zeros,
    );
    let beside_host = |domain: &Domain| *domain != Domain::host();
    trials.extend(cases!(those(beside_host) => a_rect_overlaps_itself_on_a_full_device));
    trials
}

fn a_padded_rect_may_end_on_the_last_byte(domain: &Domain) -> Outcome {
    let at = Strided { offset: 13, row_pitch: 16, slice_pitch: 70 };
    for extent @ [width, rows, slices] in [[5, 4, 1], [5, 4, 3], [16, 2, 2]] {
        let start = |row: usize| 13 + row % rows * 16 + row / rows * 70;
        let len = start(rows * slices - 1) + width;
        let (data, packed) = (noise(width * rows * slices, 1), Strided::packed(extent));
        let mut model = noise(len, 2);

        let mut short = domain.create_from(&model[1..])?;
        fails!(short.write_rect(at, (&data, packed), extent), OutOfBounds);
        fails!(short.fill_rect(at, extent, &[1]), OutOfBounds);
        fails!(short.read_rect(at, (&mut data.clone(), packed), extent), OutOfBounds);
        assert_holds(&short, &model[1..]);

        let (mut written, mut copied) = (domain.create_from(&model)?, domain.create_from(&model)?);
        fails!(written.write_rect(at, (&data[1..], packed), extent), OutOfBounds);
        written.write_rect(at, (&data, packed), extent)?;
        copied.copy_rect_from(at, (&written, at), extent)?;
        let mut read = model.clone();
        copied.read_rect(at, (&mut read, at), extent)?;
        for (row, bytes) in data.chunks(width).enumerate() {
            model[start(row)..][..width].copy_from_slice(bytes);
        }
        assert_holds(&written, &model);
        assert_holds(&copied, &model);
        assert_same(&read, &model);
        assert_same(&domain.queue()?.read_rect(&copied, at, extent)?.wait()?, &data);
    }
    Ok(())
}

fn bad_pitches_are_refused(domain: &Domain) -> Outcome {
    let (data, extent) = (noise(256, 3), [4, 3, 2]);
    let mut handle = domain.create_from(&data)?;
    let mut write = |row_pitch, slice_pitch| {
        let at = Strided { offset: 0, row_pitch, slice_pitch };
        handle.write_rect(at, (&[0; 24], Strided::packed(extent)), extent)
    };
    for (row_pitch, slice_pitch) in [(0, 64), (8, 0), (3, 64), (8, 18)] {
        fails!(write(row_pitch, slice_pitch), InvalidArgument);
    }
    fails!(write(usize::MAX, 64), OutOfBounds);
    fails!(write(8, usize::MAX), OutOfBounds);
    let (flat, good) = ([4, 3, 1], Strided::packed(extent));
    let at = |offset, row_pitch| Strided { offset, row_pitch, slice_pitch: 0 };
    for bad in [at(0, 0), at(0, 3)] {
        fails!(handle.write_rect(bad, (&[0; 24], good), flat), InvalidArgument);
        fails!(handle.read_rect(good, (&mut [0; 24], bad), flat), InvalidArgument);
        fails!(handle.copy_rect_within(at(100, 4), bad, flat), InvalidArgument);
    }
    for bad in [at(0, 1 << (usize::BITS - 1)), at(usize::MAX - 4, 4)] {
        fails!(handle.write_rect(bad, (&[0; 24], good), flat), OutOfBounds);
        fails!(handle.write_rect(good, (&[0; 24], bad), flat), OutOfBounds);
    }
    assert_holds(&handle, &data);

    let ignored = Strided { offset: 1, row_pitch: 0, slice_pitch: usize::MAX };
    handle.write_rect(ignored, (b"-row", ignored), [3, 1, 1])?;
    assert_same(&handle.map(1..4)?, b"row");
    Ok(())
}

fn a_tall_rect_makes_no_call_for_each_row(domain: &Domain) -> Outcome {
    let (domain, injector) = injected(domain);
    let rows = scaled(&domain, 1_000_000);
    let (extent, at) = ([1, rows, 1], Strided { offset: 1, row_pitch: 3, slice_pitch: 0 });
    let (data, packed) = (noise(rows, 4), Strided::packed(extent));
    let (mut first, mut second) = (domain.create(3 * rows)?, domain.create(3 * rows)?);
    let mut read = vec![0; rows];
    first.write_rect(at, (&data, packed), extent)?;
    second.copy_rect_from(at, (&first, at), extent)?;
    second.read_rect(at, (&mut read, packed), extent)?;
    assert!(injector.calls() < 1000, "{} calls", injector.calls());
    assert_same(&read, &data);
    assert_same(&second.map(3 * rows - 4..)?, &[0, 0, data[rows - 1], 0]);
    Ok(())
}

fn columns_of_one_handle_are_copied(domain: &Domain) -> Outcome {
    let (extent @ [width, rows, _], mut model) = ([5, 50, 1], noise(2000, 6));
    let mut handle = domain.create_from(&model)?;
    // Side by side, a row lower, with rows that wrap round the pitch, and far apart.
    for (from, to) in [(0, 5), (11, 0), (3, 26), (14, 4), (2, 1003)] {
        let at = |offset| Strided { offset, row_pitch: 16, slice_pitch: 0 };
        handle.copy_rect_within(at(from), at(to), extent)?;
        (0..rows).for_each(|row| {
            model.copy_within(from + 16 * row..from + 16 * row + width, to + 16 * row)
        });
        assert_holds(&handle, &model);
    }
    Ok(())
}

/// Its temporary copy is then in host memory, and packed there.
fn a_rect_overlaps_itself_on_a_full_device(domain: &Domain) -> Outcome {
    const PITCH: usize = 4 * KIB;
    let mut model = noise(300 * PITCH, 7);
    for shares_ram in [false, true] {
        let full = Sandbox::new(domain).tune(|tuning| tuning.shares_ram &= shares_ram).open();
        let mut handle = full.create_from(&model)?;
        full.set_limit(Some(full.stats().in_use))?;
        for extent @ [width, rows, _] in [[64, 3, 1], [64, 200, 1], [4000, 299, 1]] {
            let at = |offset| Strided { offset, row_pitch: PITCH, slice_pitch: 0 };
            handle.copy_rect_within(at(0), at(8), extent)?;
            (0..rows).for_each(|row| {
                model.copy_within(row * PITCH..row * PITCH + width, row * PITCH + 8)
            });
            assert_holds(&handle, &model);
        }
    }
    Ok(())
}

fn the_later_entry_of_a_batch_wins(domain: &Domain) -> Outcome {
    let (source, queue) = (domain.create_from(b"aaaaaabbcddd")?, domain.queue()?);
    let parts: [(usize, &[u8]); 4] = [(1, b"aaaaaa"), (2, b"bb"), (3, b"c"), (6, b"ddd")];
    let ranges = [(1, 0..6), (2, 6..8), (3, 8..9), (6, 9..12)];
    for way in 0..4 {
        let mut handle = domain.create_from(b"..........")?;
        match way {
            0 => handle.write_many(&parts)?,
            1 => handle.copy_many_from(&source, &ranges)?,
            2 => queue.write_many(&mut handle, &parts)?.wait()?,
            _ => queue.copy_many(&mut handle, &source, &ranges)?.wait()?,
        }
        assert_holds(&handle, b".abcaaddd.");
    }
    Ok(())
}

/// On either side of the most parts that a kernel takes as arguments.
fn short_batches_of_uneven_parts_are_exact(domain: &Domain) -> Outcome {
    let card = Sandbox::new(domain).tune(|tuning| tuning.shares_ram = false).open();
    let (data, queue) = (noise(16 * KIB, 5), card.queue()?);
    let (source, mut model) = (card.create_from(&data)?, vec![0; 16 * KIB]);
    let [mut written, mut queued, mut copied] =
        [card.create(16 * KIB)?, card.create(16 * KIB)?, card.create(16 * KIB)?];
    for count in [2, 31, 32, 33] {
        let len = |index: usize| if index == 0 { 9001 } else { 1 + index * count % 67 };
        let part =
            |index| (101 * (count - index), 7 * index + count..7 * index + count + len(index));
        let ranges: Vec<_> = (0..count).map(part).collect();
        let parts: Vec<_> = ranges.iter().map(|(at, range)| (*at, &data[range.clone()])).collect();
        parts.iter().for_each(|(at, bytes)| model[*at..][..bytes.len()].copy_from_slice(bytes));
        written.write_many(&parts)?;
        queue.write_many(&mut queued, &parts)?;
        copied.copy_many_from(&source, &ranges)?;
        [&written, &queued, &copied].into_iter().for_each(|handle| assert_holds(handle, &model));

        let mut rooms: Vec<_> = parts.iter().map(|(_, bytes)| vec![0; bytes.len()]).collect();
        let reads = parts.iter().zip(&mut rooms).map(|((at, _), room)| (*at, &mut room[..]));
        written.read_many(&mut reads.collect::<Vec<_>>())?;
        parts.iter().zip(&rooms).for_each(|((_, bytes), room)| assert_same(room, bytes));
    }
    Ok(())
}

fn a_batch_may_need_several_tables(domain: &Domain) -> Outcome {
    const COUNT: usize = 200_000;
    let data: Vec<_> = (0..=250).cycle().take(COUNT).collect();
    let (source, mut handle) = (domain.create_from(&data)?, domain.create(2 * COUNT)?);
    let (mut parts, mut expected) = (Vec::new(), vec![0; 2 * COUNT]);
    for (index, &byte) in data.iter().enumerate() {
        let to = 2 * (index * 7919 % COUNT);
        parts.push((to, index..index + 1));
        expected[to] = byte;
    }
    handle.copy_many_from(&source, &parts)?;
    assert_holds(&handle, &expected);
    Ok(())
}

fn gaps_in_recycled_memory_read_as_zeros(domain: &Domain) -> Outcome {
    const LEN: usize = 64 * KIB;
    let domain = private(domain);
    let ends = Strided { offset: 0, row_pitch: LEN - 2, slice_pitch: 0 };
    for way in 0..3 {
        domain.create(LEN)?.fill(.., &[0xFF])?;
        let mut handle = domain.create(LEN)?;
        match way {
            0 => handle.fill_rect(ends, [2, 2, 1], b"ab")?,
            1 => handle.write_rect(ends, (b"abab", Strided::packed([2, 2, 1])), [2, 2, 1])?,
            _ => handle.write_many(&[(0, b"ab"), (LEN - 2, b"ab")])?,
        }
        assert_holds(&handle, &[b"ab", &vec![0; LEN - 4][..], b"ab"].concat());
    }
    Ok(())
}
