//! Files as Linux has them: direct I/O, generated files, record locks and the descriptor limit.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
    thread,
};

use memdom::{Domain, MemoryHandle};
use rustix::{
    fs::{FlockOperation, OFlags, fcntl_getfl, fcntl_lock, fcntl_setfl},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use tempfile::NamedTempFile;

use super::shapes::{check_batch, check_columns, mixed_parts};
use crate::{
    cases::*,
    child,
    support::{contents, file_of},
};

pub fn cases() -> Vec<Trial> {
    let mut trials = cases!(all() =>
        a_file_of_unknown_size_is_refused,
        queued_work_does_not_use_up_descriptors,
        record_locks_outlast_queued_work,
        a_changed_mode_is_not_shared,
    );
    let has_direct_io = on_disk(&[]).and_then(|file| direct(file.path(), true)).is_ok();
    trials.extend(cases!(those(|_| has_direct_io) =>
        direct_loads_need_no_alignment,
        direct_stores_change_only_their_own_bytes,
        direct_stores_into_one_block_do_not_race,
        direct_shapes_need_no_alignment,
    ));
    trials.extend(cases!(those(|it| has_direct_io && *it == Domain::host()) =>
        a_short_direct_load_writes_only_what_the_file_has,
    ));
    trials
}

/// Beside the program, since `/tmp` may be in RAM, where direct I/O takes any alignment.
pub fn on_disk(data: &[u8]) -> io::Result<NamedTempFile> {
    let file = NamedTempFile::new_in(std::env::current_exe()?.with_file_name(""))?;
    fs::write(&file, data)?;
    Ok(file)
}

fn direct(path: &Path, write: bool) -> io::Result<File> {
    OpenOptions::new().read(!write).write(write).custom_flags(libc::O_DIRECT).open(path)
}

const LEN: usize = 3 * MIB + 77;

/// An offset in the handle, a position in the file, and a length.
const SPANS: [(usize, usize, usize); 8] = [
    (0, 0, 2 * MIB),
    (0, 1, 1),
    (1, 4096, 4096),
    (0, 8192, 513),
    (4096, 4095, 2),
    (3, 0, 600 * KIB),
    (0, LEN - 77, 77),
    (5, 7, LEN - 7),
];

fn direct_loads_need_no_alignment(domain: &Domain) -> Outcome {
    let (data, queue) = (noise(LEN, 1), domain.queue()?);
    let named = on_disk(&data)?;
    let file = direct(named.path(), false)?;
    for queued in [false, true] {
        let (mut handle, mut model) = (domain.create(LEN)?, vec![0; LEN]);
        for (at, from, len) in SPANS {
            let range = from as u64..(from + len) as u64;
            match queued {
                true => queue.load(&mut handle, at, &file, range)?.wait()?,
                false => handle.load(at, &file, range)?,
            }
            model[at..at + len].copy_from_slice(&data[from..from + len]);
            assert_holds(&handle, &model);
        }
    }
    assert!(fcntl_getfl(&file)?.contains(OFlags::DIRECT));
    Ok(())
}

/// The destination is spoiled, but whoever else sees its memory must not find our heap there.
fn a_short_direct_load_writes_only_what_the_file_has(domain: &Domain) -> Outcome {
    let (data, mut model) = (noise(5000, 1), noise(5000, 2));
    let (named, target) = (on_disk(&data)?, file_of(&model)?);
    // SAFETY: nothing else changes the file.
    let mut handle = MemoryHandle::from_owner(unsafe { memmap2::MmapMut::map_mut(&target) }?);
    let (queue, stall) = stalled(domain)?;
    let event = queue.load(&mut handle, 0, &direct(named.path(), false)?, 1..)?;
    named.as_file().set_len(1001)?;
    drop(stall);
    fails!(event.wait(), Io);
    model[..1000].copy_from_slice(&data[1..1001]);
    assert_same(&contents(&target)?, &model);
    Ok(())
}

fn direct_stores_change_only_their_own_bytes(domain: &Domain) -> Outcome {
    let (data, queue) = (noise(LEN, 1), domain.queue()?);
    let handle = domain.create_from(&data)?;
    for queued in [false, true] {
        let mut model = noise(LEN - 100, 2);
        let named = on_disk(&model)?;
        let file = direct(named.path(), true)?;
        for (at, to, len) in SPANS {
            match queued {
                true => queue.store(&handle, at..at + len, &file, to as u64)?.wait()?,
                false => handle.store(at..at + len, &file, to as u64)?,
            }
            model.resize(model.len().max(to + len), 0);
            model[to..to + len].copy_from_slice(&data[at..at + len]);
            assert_same(&fs::read(&named)?, &model);
        }
        assert!(fcntl_getfl(&file)?.contains(OFlags::DIRECT));
    }
    Ok(())
}

fn direct_stores_into_one_block_do_not_race(domain: &Domain) -> Outcome {
    let (data, named) = (noise(6000, 1), on_disk(&[])?);
    let (handle, file) = (domain.create_from(&data)?, direct(named.path(), true)?);
    let queues = [domain.queue()?, domain.queue()?];
    for (at, queue) in (0..data.len()).step_by(60).zip(queues.iter().cycle()) {
        queue.store(&handle, at..at + 60, &file, at as u64)?;
    }
    queues.iter().try_for_each(|queue| queue.finish())?;
    assert_same(&fs::read(&named)?, &data);
    Ok(())
}

fn direct_shapes_need_no_alignment(domain: &Domain) -> Outcome {
    let len = scaled(domain, LEN);
    let (data, old) = (noise(len, 1), noise(len, 2));
    let (named, target) = (on_disk(&data)?, on_disk(&old)?);
    let (from, to) = (direct(named.path(), false)?, direct(target.path(), true)?);
    check_columns(domain, &from, &data, 1000)?;
    let model = check_batch(domain, (&from, &data), (&to, &old), &mixed_parts(len))?;
    assert_same(&fs::read(&target)?, &model);
    Ok(())
}

fn a_file_of_unknown_size_is_refused(domain: &Domain) -> Outcome {
    let (data, queue) = (noise(64 * KIB, 1), domain.queue()?);
    let mut handle = domain.create_from(&data)?;
    for path in ["/proc/self/status", "/sys/devices/system/cpu/online"] {
        let file = File::open(path)?;
        let queued = queue.load(&mut handle, 0, &file, ..).map(drop);
        for outcome in [handle.load(0, &file, ..), handle.load(0, &file, 1..4000), queued] {
            assert_mentions(fails!(outcome, InvalidArgument), &["size is unknown"]);
        }
    }
    // Empty and sparse files take no blocks either, but their sizes are true.
    let file = file_of(&[])?;
    handle.load(0, &file, ..)?;
    assert_holds(&handle, &data);
    file.set_len(data.len() as u64)?;
    handle.load(0, &file, ..)?;
    assert_holds(&handle, &vec![0; data.len()]);
    Ok(())
}

fn descriptors_of(path: &Path) -> usize {
    let entries = fs::read_dir("/proc/self/fd").expect("Linux lists them").flatten();
    entries.filter(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == path)).count()
}

pub fn is_locked(file: &File) -> bool {
    let l_type = libc::F_WRLCK.try_into().expect("a small number");
    // SAFETY: the struct holds only integers, and the call writes only the struct.
    unsafe {
        let mut lock = libc::flock { l_type, ..std::mem::zeroed() };
        assert_eq!(libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock), 0);
        i32::from(lock.l_type) != libc::F_UNLCK
    }
}

fn record_locks_outlast_queued_work(domain: &Domain) -> Outcome {
    let (named, mut handle, queue) = (on_disk(b"12")?, domain.create(2)?, domain.queue()?);
    let (file, path) = (named.as_file(), named.path().canonicalize()?);
    fcntl_lock(file, FlockOperation::LockExclusive)?;
    for _ in 0..20 {
        queue.load(&mut handle, 0, file, ..2)?.wait()?;
        queue.store(&handle, .., file, 2)?.wait()?;
        assert!(is_locked(file));
    }
    assert!(descriptors_of(&path) < 10);
    assert_same(&contents(file)?, b"1212");

    fcntl_lock(file, FlockOperation::Unlock)?;
    queue.load(&mut handle, 0, &file_of(b"3")?, ..)?.wait()?;
    assert!(eventually(|| descriptors_of(&path) == 1));
    Ok(())
}

fn a_changed_mode_is_not_shared(domain: &Domain) -> Outcome {
    let (named, mut handle) = (on_disk(b"12")?, domain.create_from(b"ab")?);
    let open = || OpenOptions::new().read(true).write(true).open(&named);
    let (first, (queue, stall)) = (open()?, stalled(domain)?);
    queue.load(&mut handle, 0, &first, 1..)?;
    fcntl_setfl(&first, OFlags::APPEND)?;
    queue.store(&handle, .., &open()?, 0)?;
    drop(stall);
    queue.finish()?;
    assert_same(&fs::read(&named)?, b"2b");
    Ok(())
}

fn queued_work_does_not_use_up_descriptors(domain: &Domain) -> Outcome {
    child::run("few-descriptors", domain)
}

pub fn queue_with_few_descriptors(name: &str) -> Outcome {
    const CALLS: usize = 600;
    let (domain, data) = (Domain::open(name)?, noise(CALLS, 1));
    let (source, target) = (on_disk(&data)?, on_disk(&[])?);
    let (mut handle, (queue, stall)) = (domain.create(CALLS)?, stalled(&domain)?);
    let open_now = || fs::read_dir("/proc/self/fd").map(|entries| entries.count() as u64);
    let limit = open_now()? + 200;
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..getrlimit(Resource::Nofile) })?;

    // Two files, however they are opened, never make a call wait.
    for at in 0..CALLS {
        let reopened = OpenOptions::new().read(true).write(at % 3 == 1).open(&source)?;
        let file = if at % 3 == 0 { source.as_file() } else { &reopened };
        queue.load(&mut handle, at, file, at as u64..=at as u64)?;
        queue.store(&handle, at..=at, &OpenOptions::new().write(true).open(&target)?, at as u64)?;
    }
    drop(stall);
    queue.finish()?;
    assert_same(&fs::read(&target)?, &data);

    // Many files do, so this queue is held up only until the descriptors run short.
    let (data, (queue, stall)) = (noise(CALLS, 2), stalled(&domain)?);
    thread::scope(|scope| -> Outcome {
        scope.spawn(move || {
            assert!(eventually(|| open_now().is_ok_and(|open| open >= limit - limit / 8)));
            // Without the wait, the calls would reach the limit in this time.
            thread::sleep(std::time::Duration::from_millis(50));
            drop(stall);
        });
        for at in 0..CALLS {
            queue.load(&mut handle, at, &file_of(&data[at..=at])?, ..)?;
        }
        Ok(queue.finish()?)
    })?;
    assert_holds(&handle, &data);
    assert_eq!(descriptors_of(&source.path().canonicalize()?), 1);
    Ok(())
}
