//! What real cards do and lavapipe hides, tested with its properties faked.
//!
//! These tests need lavapipe, so they are ignored unless `scripts/test vulkan` runs them.

mod cache;
mod fake;

use std::sync::Arc;

use ash::vk::{MemoryPropertyFlags as Flags, QueueFlags};
use fake::{CARD, Card, DEVICES, Record};

use super::{Harness, witness};
use crate::{
    Domain, Error, Result, Strided,
    backends::vulkan::discover_through,
    base::Mutex,
    device::{Device, DeviceRef, Tuning},
};

const MIB: u64 = 1 << 20;
const LOCAL: Flags = Flags::DEVICE_LOCAL;
const COHERENT: Flags =
    Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());
const CACHED: Flags = Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_CACHED.as_raw());

/// A small aperture onto its memory is listed first, and uncached RAM before cached.
fn discrete() -> Card {
    Card {
        heaps: &[256 * MIB, 8192 * MIB, 1024 * MIB],
        types: vec![(LOCAL | COHERENT, 0), (LOCAL, 1), (COHERENT, 2), (COHERENT | CACHED, 2)],
        families: vec![
            (QueueFlags::GRAPHICS, 1),
            (QueueFlags::TRANSFER, 2),
            (QueueFlags::COMPUTE, 8),
        ],
        max_allocations: 4096,
        max_allocation: 8192 * MIB,
        max_buffer: 8192 * MIB,
        exhausted_type: None,
        is_hollow: false,
    }
}

/// The host can map all of its memory.
fn with_an_aperture() -> Card {
    Card { types: vec![(LOCAL, 1), (COHERENT | CACHED, 2), (LOCAL | COHERENT, 1)], ..discrete() }
}

/// Its memory is either coherent or cached.
fn mobile() -> Card {
    Card {
        heaps: &[1024 * MIB],
        types: vec![(LOCAL | COHERENT, 0), (LOCAL | CACHED, 0)],
        ..discrete()
    }
}

struct Opened {
    domain: Domain,
    number: usize,
}

impl Opened {
    fn new(card: Card) -> Result<Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _opening = OPENING.lock();
        *CARD.lock() = Some(card);
        let mut drivers = discover_through(fake::loader()).devices.into_iter().flatten();
        let driver = drivers.find(|it| !it.info().is_gpu).expect("this test needs lavapipe");
        driver.open()?;
        let tuning = Tuning::for_device(driver.info());
        let device = DeviceRef::Private(Arc::new(Device::new(driver, "0", tuning)));
        Ok(Self { domain: Domain { device, slot: 0 }, number: DEVICES.lock().len() - 1 })
    }

    fn record(&self) -> Record {
        DEVICES.lock()[self.number].record.clone()
    }

    fn change(&self, change: impl FnOnce(&mut Record)) {
        change(&mut DEVICES.lock()[self.number].record);
    }

    /// Copies that are long enough for the shader, each read by a copy command that follows it.
    fn assert_long_copies_are_exact(&self, len: usize, offsets: &[(usize, usize)]) -> Result<()> {
        let data: Vec<u8> = (0..=250).cycle().take(len + 1024).collect();
        let (source, queue) = (self.domain.create_from(&data)?, self.domain.queue()?);
        let mut handle = self.domain.create(data.len())?;
        for &(to, from) in offsets {
            let (len, mut expected) = (len + to % 19, vec![0xFF; data.len()]);
            expected[to..to + len].copy_from_slice(&data[from..from + len]);
            queue.fill(&mut handle, .., &[0xFF])?;
            queue.copy(&mut handle, to, &source, from..from + len)?;
            let mut pinned = self.domain.pinned().create(data.len())?;
            queue.copy(&mut pinned, 0, &handle, ..)?;
            assert!(*pinned.map(..)? == *expected, "from {from} to {to}");
        }
        Ok(())
    }

    fn assert_agrees(&self) {
        let domains = [self.domain.clone(), self.domain.pinned(), Domain::host()];
        Harness::new(&domains).cases(15).check().unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
#[ignore = "it needs lavapipe"]
fn a_card_gets_its_large_heap_cached_staging_and_compute_queues() -> Result<()> {
    let card = Opened::new(discrete())?;
    assert_eq!(card.domain.report().memory, 8192 * MIB);
    card.assert_agrees();
    let Record { family, types, .. } = card.record();
    assert_eq!(family, 2);
    assert!(types.contains(&1) && types.iter().all(|index| [1, 3].contains(index)), "{types:?}");
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn one_queue_that_only_transfers_serves_all() -> Result<()> {
    let families = vec![(QueueFlags::VIDEO_DECODE_KHR, 2), (QueueFlags::TRANSFER, 1)];
    let card = Opened::new(Card { families, ..with_an_aperture() })?;
    card.assert_agrees();
    card.assert_long_copies_are_exact(1 << 20, &[(3, 0)])?;
    assert_eq!((card.record().family, card.record().pipelines), (1, 0));
    // It has no clock either, so the host's serves.
    let event = card.domain.timed_queue()?.fill(&mut card.domain.create(64)?, .., &[1])?;
    event.wait()?;
    assert!(event.times().is_some());
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn the_shader_copies_exactly_at_every_offset() -> Result<()> {
    let card = Opened::new(discrete())?;
    let offsets = (0..17).flat_map(|from| [(0, from), (256 + from, 16), (15 * from, 255 - from)]);
    card.assert_long_copies_are_exact(1 << 20, &offsets.collect::<Vec<_>>())?;
    card.assert_long_copies_are_exact(65 << 20, &[(5, 2)])?;
    let mut handle = card.domain.create(5 << 20)?;
    handle.fill(1.., b"odd")?;
    handle.copy_within(1..=2 << 20, 2 << 20 | 2)?;
    assert!(handle.map(2 << 20 | 2..)?[..2 << 20].chunks(3).all(|it| b"odd".starts_with(it)));
    assert_eq!(card.record().pipelines, 1);
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn the_shader_copies_a_batch_exactly_between_both_kinds() -> Result<()> {
    let data: Vec<u8> = (0..=250).cycle().take(2 << 20).collect();
    let (mut random, mut parts, mut end) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    let mut expected = vec![0xFF; 4 << 20];
    // More parts than one table holds, and among them some that get a step of their own.
    for number in 1..=17_000 {
        let long = [(100, 20_000), (200, 70_000), (300, 1_100_000)];
        let len = long.iter().find(|it| it.0 == number).map_or(random.usize(1..200), |it| it.1);
        let (to, from) = (end + random.usize(..3), random.usize(..data.len() - len));
        end = to + len;
        expected[to..end].copy_from_slice(&data[from..from + len]);
        parts.push((to, from..from + len));
    }
    for card in [discrete(), Card { types: vec![(LOCAL, 1), (CACHED, 2)], ..discrete() }] {
        let card = Opened::new(card)?;
        let (own, pinned) = (&card.domain, &card.domain.pinned());
        for (dst, src) in [(own, own), (own, pinned), (pinned, own)] {
            let mut handle = dst.create_from(&vec![0xFF; expected.len()])?;
            handle.copy_many_from(&src.create_from(&data)?, &parts)?;
            assert!(handle.to_vec()? == expected, "from {src} to {dst}");
        }
        assert_eq!(card.record().pipelines, 1);
    }
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn the_shader_copies_and_fills_rects_exactly() -> Result<()> {
    let (card, data) = (Opened::new(discrete())?, Vec::from_iter((0..=250).cycle().take(4 << 20)));
    let at =
        |offset, row_pitch, rows| Strided { offset, row_pitch, slice_pitch: rows * row_pitch + 5 };
    // The first has more rows than one dispatch takes.
    for extent @ [width, rows, _] in [[1, 1_100_000, 1], [48, 33, 2], [301, 900, 3], [9000, 40, 1]]
    {
        let (to, from) = (at(7, width + 2, rows), at(16, width, rows));
        let [found, expected] = [card.domain.clone(), Domain::host()].map(|domain| {
            let (mut handle, source) = (domain.create(data.len())?, domain.create_from(&data)?);
            handle.fill_rect(at(3, width + 2, rows), extent, b"fill")?;
            handle.copy_rect_from(to, (&source, from), extent)?;
            handle.to_vec()
        });
        assert!(found? == expected?, "{extent:?}");
    }
    assert_eq!(card.record().pipelines, 1);
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn a_shader_that_does_not_build_is_tried_again() -> Result<()> {
    let card = Opened::new(discrete())?;
    for (is_refused, asked) in [(true, 1), (false, 2), (false, 2)] {
        card.change(|record| record.refuses_pipelines = is_refused);
        card.assert_long_copies_are_exact(1 << 20, &[(3, 0)])?;
        assert_eq!(card.record().pipelines, asked);
    }
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn non_coherent_memory_agrees_with_the_model() -> Result<()> {
    let card = Opened::new(mobile())?;
    card.domain.pinned().create(64)?;
    assert_eq!(card.record().types, [1], "pinned memory is cached");
    card.assert_agrees();
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn the_host_and_the_device_write_neighbours_in_one_atom() -> Result<()> {
    let card = Opened::new(mobile())?;
    let (source, queue) = (card.domain.create_from(&[0xDD; 60])?, card.domain.queue()?);
    let mut whole = card.domain.pinned().create(16 * 60)?;
    let mut pieces = (0..16).rev().map(|n| whole.split_off(n * 60)).collect::<Result<Vec<_>>>()?;
    for (pair, byte) in pieces.chunks_mut(2).zip(1..) {
        pair[0].write(0, &[0xAA; 60])?;
        queue.copy(&mut pair[0], 0, &source, ..)?;
        pair[1].write(0, &[byte; 60])?;
    }
    for (pair, byte) in pieces.chunks(2).zip(1..) {
        for (piece, byte) in pair.iter().zip([0xDD, byte]) {
            assert_eq!(piece.to_vec()?, [byte; 60]);
            assert_eq!(witness(&piece.to_domain(&card.domain)?)?, [byte; 60]);
        }
    }
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn short_writes_need_no_submission_but_bulk_reads_do() -> Result<()> {
    let (card, data) = (Opened::new(with_an_aperture())?, vec![7; 64 << 10]);
    let mut handle = card.domain.create_from(&data)?;
    handle.write(0, &[8; 64])?;
    let mut few = [0; 2];
    handle.read(63, &mut few)?;
    assert_eq!((few, card.record().submissions.len()), ([8, 7], 0));
    assert_eq!(handle.to_vec()?, [&[8; 64], &data[64..]].concat());
    assert_eq!(card.record().submissions.len(), 1);

    // A queue does the same, unless the write has to wait for earlier work.
    let queue = card.domain.queue()?;
    assert!(queue.write(&mut handle, 0, &[9; 64])?.try_wait()?);
    assert_eq!(card.record().submissions.len(), 1);
    card.change(|record| record.is_paused = true);
    queue.fill(&mut handle, ..3, &[1])?;
    queue.write(&mut handle, 1, &[2])?;
    card.domain.queue()?.write(&mut handle, 2, &[3])?;
    card.change(|record| record.is_paused = false);
    assert_eq!(handle.to_vec()?[..4], [1, 2, 3, 9]);
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn hidden_memory_serves_once_the_aperture_is_full() -> Result<()> {
    let card = Opened::new(Card { exhausted_type: Some(2), ..with_an_aperture() })?;
    assert_eq!(card.domain.create_from(b"abc")?.to_vec()?, b"abc");
    assert_eq!(card.record().types[0], 0);
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn twenty_thousand_handles_fit_in_few_allocations() -> Result<()> {
    let card = Opened::new(with_an_aperture())?;
    for domain in [card.domain.clone(), card.domain.pinned()] {
        let create = |number: u32| domain.create_from(&number.to_ne_bytes().repeat(15));
        let handles = (0..20_000).map(create).collect::<Result<Vec<_>>>()?;
        for (number, handle) in (0u32..).zip(&handles) {
            assert_eq!(handle.to_vec()?, number.to_ne_bytes().repeat(15));
        }
    }
    assert!(card.record().types.len() < 20);
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn each_limit_is_too_large_by_one_byte() -> Result<()> {
    const LIMIT: u64 = 3 * MIB;
    let by_heap = Card { heaps: &[MIB, LIMIT, LIMIT], ..discrete() };
    let by_buffer = Card { max_buffer: LIMIT, ..discrete() };
    for card in [by_heap, by_buffer, Card { max_allocation: LIMIT, ..discrete() }] {
        let domain = Opened::new(card)?.domain;
        for domain in [domain.pinned(), domain] {
            domain.create(3 << 20)?.fill(.., &[1])?;
            let past = domain.create((3 << 20) + 1);
            assert!(matches!(past, Err(Error::TooLarge { .. })), "{past:?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn a_full_heap_and_the_last_allocation_are_out_of_memory() -> Result<()> {
    let by_heap = Card { heaps: &[MIB, 200 * MIB, MIB], ..discrete() };
    for card in [by_heap, Card { max_allocations: 2, max_allocation: 100 * MIB, ..discrete() }] {
        let domain = Opened::new(card)?.domain;
        let mut handles = vec![domain.create(96 << 20)?, domain.create(96 << 20)?];
        let refused = domain.create(96 << 20);
        assert!(matches!(refused, Err(Error::OutOfMemory { .. })), "{refused:?}");
        handles.pop();
        domain.create(96 << 20)?;
    }
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
#[cfg(target_pointer_width = "64")]
fn a_long_fill_is_cut_into_short_submissions() -> Result<()> {
    let card = Opened::new(Card { is_hollow: true, ..discrete() })?;
    card.domain.create(4 << 30)?.fill(.., &[1])?;
    let sizes = card.record().submissions;
    assert_eq!(sizes.iter().sum::<u64>(), 4096 * MIB);
    assert!(sizes.iter().all(|&size| size <= 256 * MIB), "{sizes:?}");
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn other_streams_work_does_not_hold_a_call_up() -> Result<()> {
    let card = Opened::new(discrete())?;
    let create = || card.domain.create_from(&[1; 64]);
    let (mut slow, mut waiting, mut quick) = (create()?, create()?, create()?);
    let (first, second) = (card.domain.queue()?, card.domain.queue()?);
    card.change(|record| record.is_paused = true);
    first.fill(&mut slow, .., &[2])?;
    second.copy(&mut waiting, 0, &slow, ..)?;
    quick.fill(.., &[3])?;
    assert_eq!(quick.to_vec()?, [3; 64]);
    assert!(DEVICES.lock()[card.number].held() > 0, "the call waited for the queues' work");
    card.change(|record| record.is_paused = false);
    assert_eq!(waiting.to_vec()?, [2; 64]);
    Ok(())
}

#[test]
#[ignore = "it needs lavapipe"]
fn a_lost_device_fails_every_call_and_names_its_code() -> Result<()> {
    let card = Opened::new(with_an_aperture())?;
    let (mut handle, queue) = (card.domain.create_from(&[1; 64])?, card.domain.queue()?);
    let mut idle = card.domain.create_from(&[1; 64])?;
    card.change(|record| record.is_paused = true);
    let event = queue.fill(&mut handle, .., &[2])?;
    card.change(|record| record.is_lost = true);
    let outcomes = [event.wait(), handle.fill(.., &[3]), idle.write(0, &[4]), queue.finish()];
    for outcome in outcomes {
        let Err(Error::DeviceLost { cause, .. }) = outcome else { panic!("{outcome:?}") };
        assert_eq!(cause.name, "VK_ERROR_DEVICE_LOST");
    }
    assert!(!card.domain.device().connection.is_abandoned(), "the work is known to be over");
    Ok(())
}
