//! Consecutive transfers of a queue share one pipeline or one team of copiers, and still behave as if they ran in turn.

use memdom::{
    Domain, MemoryHandle,
    testing::{Injector, Sandbox, Stall},
};

use crate::cases::*;

type Case = fn(&Domain) -> Outcome;

pub fn cases() -> Vec<Trial> {
    let mut devices = those(|domain| !domain.report().capabilities.host_visible);
    devices.retain(|domain| !is_simulated(domain));
    let cases: [(&str, Case); 5] = [
        ("uploads_keep_their_order", uploads_keep_their_order),
        ("overlapping_downloads_keep_their_order", overlapping_downloads_keep_their_order),
        ("a_write_has_read_its_data_when_it_returns", a_write_has_read_its_data_when_it_returns),
        ("a_failed_load_spares_its_neighbours", a_failed_load_spares_its_neighbours),
        ("a_tiny_staging_limit_takes_few_calls", a_tiny_staging_limit_takes_few_calls),
    ];
    let trials = |(name, case): (&str, Case)| {
        each(&format!("pipeline::{name}"), &devices, move |domain| case(&as_card(domain)))
    };
    let in_ram = those(|domain| domain.report().capabilities.host_visible && !is_simulated(domain));
    let by_cores: [(&str, Case); 3] = [
        ("a_load_follows_one_into_a_map_of_its_file", a_load_follows_one_into_a_map_of_its_file),
        ("copies_and_loads_keep_their_order", copies_and_loads_keep_their_order),
        ("a_failed_load_spares_its_neighbours", a_failed_load_spares_its_neighbours),
    ];
    let in_small_pieces = |(name, case): (&str, Case)| {
        each(&format!("pipeline::{name}"), &in_ram, move |domain| case(&with_small_pieces(domain)))
    };
    cases
        .into_iter()
        .flat_map(trials)
        .chain(by_cores.into_iter().flat_map(in_small_pieces))
        .collect()
}

fn with_small_pieces(domain: &Domain) -> Domain {
    let sandbox = Sandbox::new(domain).tune(|tuning| {
        (tuning.small_up_to, tuning.parallel_from, tuning.piece) = (KIB, 8 * KIB, KIB);
    });
    sandbox.open()
}

/// The ring is small, so that the transfers go round it many times.
fn as_card(domain: &Domain) -> Domain {
    let sandbox = Sandbox::new(domain).tune(|tuning| {
        (tuning.shares_ram, tuning.stage_from, tuning.detach_up_to) = (false, KIB, 2 * KIB);
        (tuning.ring, tuning.smallest_chunk) = (64 * KIB, 4 * KIB);
        (tuning.piece, tuning.share) = (4 * KIB, KIB);
    });
    sandbox.open()
}

/// From a few bytes to more than the ring.
fn sizes() -> impl Iterator<Item = (u64, usize)> {
    (0..300).zip([96, 70_001, 1, 4096, 1500, 33_333].into_iter().cycle())
}

fn uploads_keep_their_order(domain: &Domain) -> Outcome {
    let (queue, mut shared) = (domain.queue()?, domain.create(80 * KIB)?);
    let (mut model, mut own) = (vec![0; 80 * KIB], Vec::new());
    let stall = Stall::new(&queue)?;
    for (seed, len) in sizes() {
        let (data, offset) = (noise(len, seed), usize::try_from(seed)? * 7);
        let mut handle = domain.create(len)?;
        model[offset..][..len].copy_from_slice(&data);
        queue.write_owned(&mut shared, offset, data.clone())?;
        queue.write_owned(&mut handle, 0, data.clone())?;
        own.push((handle, data));
    }
    drop(stall);
    queue.finish()?;
    assert_holds(&shared, &model);
    own.iter().for_each(|(handle, data)| assert_holds(handle, data));
    Ok(())
}

fn overlapping_downloads_keep_their_order(domain: &Domain) -> Outcome {
    let (queue, mut host) = (domain.queue()?, Domain::host().create(400 * KIB)?);
    let (mut model, mut reads) = (vec![0; 400 * KIB], Vec::new());
    let sources = sizes().map(|(seed, len)| domain.create_from(&noise(len, seed)));
    let sources: Vec<MemoryHandle> = sources.collect::<Result<_, _>>()?;
    let stall = Stall::new(&queue)?;
    for ((seed, len), source) in sizes().zip(&sources) {
        let offset = usize::try_from(seed)? * 40_009 % (300 * KIB);
        model[offset..][..len].copy_from_slice(&noise(len, seed));
        queue.copy(&mut host, offset, source, ..)?;
        reads.push(queue.read(source, ..)?);
    }
    drop(stall);
    for ((seed, len), read) in sizes().zip(reads) {
        assert_same(&read.wait()?, &noise(len, seed));
    }
    assert_holds(&host, &model);
    Ok(())
}

/// Each reads what an earlier one wrote, or writes what it read or wrote, or neither.
fn copies_and_loads_keep_their_order(domain: &Domain) -> Outcome {
    const LEN: usize = 1000 * KIB;
    let (mut model, data, mut file) = (noise(LEN, 1), noise(LEN, 2), tempfile::tempfile()?);
    std::io::Write::write_all(&mut file, &data)?;
    let (queue, mut handle) = (domain.queue()?, domain.create_from(&model)?);
    let (stall, mut random, mut reads) =
        (Stall::new(&queue)?, fastrand::Rng::with_seed(3), Vec::new());
    for (seed, len) in sizes() {
        let [to, from] = [(); 2].map(|()| random.usize(..LEN - len));
        if seed / 10 % 3 == 0 {
            queue.load(&mut handle, to, &file, from as u64..(from + len) as u64)?;
            model[to..][..len].copy_from_slice(&data[from..][..len]);
        } else {
            queue.copy_within(&mut handle, from..from + len, to)?;
            model.copy_within(from..from + len, to);
            let near = to.saturating_sub(random.usize(..2 * len));
            reads.push((queue.read(&handle, near..near + len)?, model[near..][..len].to_vec()));
        }
    }
    drop(stall);
    for (read, expected) in reads {
        assert_same(&read.wait()?, &expected);
    }
    assert_holds(&handle, &model);
    Ok(())
}

fn a_load_follows_one_into_a_map_of_its_file(domain: &Domain) -> Outcome {
    let (data, [mut first, second]) =
        (noise(MIB, 1), [tempfile::tempfile()?, tempfile::tempfile()?]);
    std::io::Write::write_all(&mut first, &data)?;
    second.set_len(MIB as u64)?;
    // SAFETY: only this queue uses the file.
    let mut map = MemoryHandle::from_owner(unsafe { memmap2::MmapMut::map_mut(&second) }?);
    let (queue, mut out) = (domain.queue()?, domain.create(4 * KIB)?);
    let stall = Stall::new(&queue)?;
    queue.load(&mut map, 0, &first, ..)?;
    queue.load(&mut out, 0, &second, (MIB - 4 * KIB) as u64..)?;
    queue.load(&mut map, 0, &second, ..)?;
    queue.load(&mut domain.create(MIB)?, 0, &first, ..)?;
    drop(stall);
    assert_holds(&out, &data[MIB - 4 * KIB..]);
    assert_holds(&map, &data);
    Ok(())
}

fn a_write_has_read_its_data_when_it_returns(domain: &Domain) -> Outcome {
    let (queue, mut buffer, mut handles) = (domain.queue()?, vec![0; 80 * KIB], Vec::new());
    for (seed, len) in sizes() {
        let mut handle = domain.create(len)?;
        buffer[..len].copy_from_slice(&noise(len, seed));
        queue.write(&mut handle, 0, &buffer[..len])?;
        buffer.fill(0xEE);
        handles.push(handle);
    }
    sizes().zip(&handles).for_each(|((seed, len), handle)| assert_holds(handle, &noise(len, seed)));
    Ok(())
}

fn a_failed_load_spares_its_neighbours(domain: &Domain) -> Outcome {
    const LEN: usize = 50 * KIB;
    let (queue, data) = (domain.queue()?, noise(LEN, 1));
    let (whole, cut) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
    [&whole, &cut].iter().try_for_each(|file| std::fs::write(file, &data))?;
    let (stall, mut loads) = (Stall::new(&queue)?, Vec::new());
    for file in [&whole, &cut, &whole, &cut, &cut, &whole] {
        let mut handle = domain.create(LEN)?;
        let event = queue.load(&mut handle, 0, file.as_file(), ..)?;
        loads.push((handle, event, file.path() == whole.path()));
    }
    cut.as_file().set_len(LEN as u64 / 2)?;
    drop(stall);
    for (handle, event, is_whole) in loads {
        assert_eq!(event.wait().is_ok(), is_whole);
        assert_eq!(handle.to_vec().ok(), is_whole.then(|| data.clone()));
    }
    Ok(())
}

fn a_tiny_staging_limit_takes_few_calls(domain: &Domain) -> Outcome {
    let (injector, data) = (Injector::default(), noise(MIB, 1));
    let card = Sandbox::new(domain).tune(|tuning| tuning.shares_ram = false);
    let card = card.inject(&injector).open();
    card.set_staging_limit(2 * KIB);
    assert_holds(&card.create_from(&data)?, &data);
    assert!(injector.calls() < 1000, "{} calls", injector.calls());
    Ok(())
}
