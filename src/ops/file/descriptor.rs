//! The library's own descriptors of users' files, which queued work needs because the user may
//! close the `File` as soon as the call returns.
//!
//! All work on one file in one mode shares a descriptor. Closing any descriptor of a file releases
//! the process's POSIX record locks on it, so on Linux one of a locked file stays open. It is
//! checked again whenever another is needed.

use std::{
    borrow::Borrow,
    collections::{HashMap, VecDeque},
    fs::{File, Metadata},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    sync::{Arc, Weak},
    time::SystemTime,
};

use rustix::{
    fs::{FileType, OFlags, fcntl_getfl},
    process::{Resource, getrlimit},
};

use crate::base::{Mutex, PerProcess};

/// With no more descriptors than this, a shortage is not the library's doing.
const FEW_DESCRIPTORS: usize = 8;
/// How many descriptors of locked files one call checks again.
const MAX_RECHECKS: usize = 64;

/// What stays the same while a file is open. Device and inode are not enough, since some network
/// and FUSE file systems give one inode number to several files.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    device: u64,
    inode: u64,
    origin: Origin,
    mode: OFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    Created(SystemTime),
    /// The file system keeps no time of creation. This is the number of the user's descriptor,
    /// which a later file may have too, so the [`version`] must also agree.
    OpenAs(i32),
    /// The number of our own descriptor of a character device, which keeps state for each opening.
    Unshared(i32),
}

/// What a write changes.
fn version(it: &Metadata) -> (u64, [i64; 4]) {
    (it.len(), [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()])
}

#[derive(Default)]
struct Table {
    in_use: HashMap<Key, Weak<Shared>>,
    locked: VecDeque<(Key, File)>,
}

fn table() -> &'static Mutex<Table> {
    static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
    TABLE.get_or_init(Mutex::default)
}

struct Shared {
    key: Key,
    /// Taken only by `drop`.
    file: Option<File>,
}

pub(crate) struct Descriptor(Arc<Shared>);

/// The flags that bear on reads and writes.
pub(super) fn mode_of(file: &File) -> io::Result<OFlags> {
    let relevant = OFlags::RWMODE | OFlags::APPEND | OFlags::SYNC;
    #[cfg(target_os = "linux")]
    let relevant = relevant | OFlags::DIRECT | OFlags::PATH;
    Ok(fcntl_getfl(file)? & relevant)
}

impl Descriptor {
    /// A descriptor that reads and writes as `file` does.
    pub(super) fn of(file: &File) -> io::Result<Self> {
        Self::in_mode(file, mode_of(file)?, || file.try_clone())
    }

    /// As [`Descriptor::of`], without `O_DIRECT`.
    #[cfg(target_os = "linux")]
    pub(super) fn cached(file: &File) -> io::Result<Self> {
        Self::reopened(file, mode_of(file)? - OFlags::DIRECT).map_err(|error| {
            let need = "an unaligned write with O_DIRECT must open the file again";
            io::Error::new(error.kind(), format!("{need}, which failed: {error}"))
        })
    }

    /// A descriptor for reading with `O_DIRECT`.
    #[cfg(target_os = "linux")]
    pub(super) fn direct(file: &File) -> io::Result<Self> {
        Self::reopened(file, OFlags::RDONLY | OFlags::DIRECT)
    }

    /// A duplicate would not do, because it shares its flags with the user's.
    #[cfg(target_os = "linux")]
    fn reopened(file: &File, mode: OFlags) -> io::Result<Self> {
        Self::in_mode(file, mode, || {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            Ok(rustix::fs::open(path, mode | OFlags::CLOEXEC, rustix::fs::Mode::empty())?.into())
        })
    }

    fn in_mode(
        file: &File,
        mode: OFlags,
        open: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<Self> {
        let metadata = file.metadata()?;
        // Some file systems report zero for a time that they do not keep.
        let created = metadata.created().ok().filter(|time| *time > SystemTime::UNIX_EPOCH);
        let origin = created.map_or(Origin::OpenAs(file.as_raw_fd()), Origin::Created);
        let key = Key { device: metadata.dev(), inode: metadata.ino(), origin, mode };
        Self::find_or_open(key, &metadata, open)
    }

    fn find_or_open(
        mut key: Key,
        metadata: &Metadata,
        open: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<Self> {
        // The user can change the flags of a duplicate through the original.
        let suits = move |ours: &File| {
            mode_of(ours).is_ok_and(|mode| mode == key.mode)
                && (matches!(key.origin, Origin::Created(_))
                    || ours.metadata().is_ok_and(|it| version(&it) == version(metadata)))
        };
        let in_use = table().lock().in_use.get(&key).and_then(Weak::upgrade).map(Self);
        if let Some(shared) = in_use.filter(|shared| suits(shared.file())) {
            return Ok(shared);
        }

        let mut guard = table().lock();
        let locked = &mut guard.locked;
        let at = locked.iter().position(|(known, ours)| *known == key && suits(ours));
        let kept = at.and_then(|at| locked.remove(at));
        let others: Vec<_> = locked.drain(..locked.len().min(MAX_RECHECKS)).collect();
        drop(guard);
        others.into_iter().for_each(|(key, file)| close_unless_locked(key, file));

        let ours = kept.map_or_else(open, |(_, ours)| Ok(ours))?;
        #[allow(clippy::cast_possible_truncation, reason = "modes have 16 bits on some systems")]
        let kind = FileType::from_raw_mode(metadata.mode() as _);
        if !matches!(kind, FileType::RegularFile | FileType::BlockDevice) {
            key.origin = Origin::Unshared(ours.as_raw_fd());
        }
        let shared = Arc::new(Shared { key, file: Some(ours) });
        table().lock().in_use.insert(key, Arc::downgrade(&shared));
        Ok(Self(shared))
    }

    pub(super) fn file(&self) -> &File {
        self.0.file.as_ref().expect("the file is there until it is dropped")
    }

    /// Whether this one is new, and queued work is about to use up the process's descriptors. The
    /// system gives out the lowest free number, so a high one means that few are left.
    pub(crate) fn is_among_the_last(&self) -> bool {
        let number = u64::from(self.file().as_raw_fd().unsigned_abs());
        Arc::strong_count(&self.0) == 1
            && table().lock().in_use.len() > FEW_DESCRIPTORS
            && getrlimit(Resource::Nofile).current.is_some_and(|limit| number >= limit - limit / 8)
    }
}

impl Borrow<File> for Descriptor {
    fn borrow(&self) -> &File {
        self.file()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut guard = table().lock();
        // A newer descriptor may have taken the key.
        if guard.in_use.get(&self.key).is_some_and(|shared| shared.strong_count() == 0) {
            guard.in_use.remove(&self.key);
        }
        drop(guard);
        if let Some(file) = self.file.take() {
            close_unless_locked(self.key, file);
        }
    }
}

fn close_unless_locked(key: Key, file: File) {
    if !matches!(key.origin, Origin::Unshared(_)) && has_record_lock(&file) {
        table().lock().locked.push_back((key, file));
    }
}

/// Unlike `F_GETLK`, this query sees the process's own locks. It reports only one lock, and another
/// process's could hide ours, so any process's counts. A lock with the owner -1 belongs to an open
/// file and not to a process, and is safe from our closing.
#[cfg(target_os = "linux")]
#[expect(clippy::cast_possible_truncation, reason = "the lock types are small numbers")]
fn has_record_lock(file: &File) -> bool {
    // SAFETY: the struct holds only integers. Zeros stand for the whole file.
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the descriptor is open, and the call writes only the struct.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
    status == 0 && i32::from(lock.l_type) != libc::F_UNLCK && lock.l_pid != -1
}

#[cfg(not(target_os = "linux"))]
fn has_record_lock(_: &File) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::FileExt, time::Duration};

    use super::*;

    #[test]
    fn files_with_one_inode_number_are_kept_apart() -> io::Result<()> {
        let created = |secs| Origin::Created(SystemTime::UNIX_EPOCH + Duration::from_secs(secs));
        let opened = Origin::OpenAs;
        for origins in [[created(1), created(2)], [opened(3), opened(4)], [opened(5), opened(5)]] {
            let mut held = Vec::new();
            for (origin, text) in origins.into_iter().zip(["old", "newer"]) {
                let file = tempfile::tempfile()?;
                file.write_all_at(text.as_bytes(), 0)?;
                let metadata = file.metadata()?;
                let key = Key { device: 0, inode: 1, origin, mode: mode_of(&file)? };
                let reader = Descriptor::find_or_open(key, &metadata, || file.try_clone())?;
                let writer = Descriptor::find_or_open(key, &metadata, || file.try_clone())?;
                assert!(Arc::ptr_eq(&reader.0, &writer.0), "one file has one descriptor");
                let mut found = [0; 8];
                let len = reader.file().read_at(&mut found, 0)?;
                assert_eq!(&found[..len], text.as_bytes());
                held.push(reader);
            }
        }
        Ok(())
    }
}
