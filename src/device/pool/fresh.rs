//! Getting new memory from a driver.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{
    Kind, Result,
    base::{Memory, Place},
    cpu::pages,
    schedule::Connection,
};

/// One allocation from the driver.
pub(crate) fn allocate(connection: &Connection, kind: Kind, len: usize) -> Result<Memory> {
    // A limit on pinning is the system's or the driver's, so all devices of a kind share these.
    static REFUSALS: [Refusals; Kind::ALL.len()] = [const { Refusals::new() }; Kind::ALL.len()];
    let refusals = &REFUSALS[kind as usize];
    let info = connection.info();
    let pinned = info.kinds.iter().find(|k| k.kind == kind && k.pinned && info.import_pins);
    if let Some(pinned) = pinned
        && len >= pages::HUGE_PAGE
        && refusals.allows_attempt()
    {
        let len = len.next_multiple_of(pinned.imports.map_or(1, |[_, unit]| unit));
        // Drivers fault small pages in with one thread. Huge ones, on all cores, are far quicker.
        let pages = pages::allocate_for_pinning(len)?;
        let address = pages.place.address();
        // SAFETY: the tuple below drops the import before the pages.
        let import = connection.watch(unsafe { connection.driver().import(address, len, false) });
        refusals.note(import.is_err());
        if let Ok(import) = import {
            let place = Place { object: import.place.object, ..Place::new(kind, address) };
            let owner = Box::new((import, pages));
            return Ok(Memory { place, zeroed: true, owner });
        }
    }
    connection.watch(connection.driver().allocate(kind, len))
}

/// Spaces out attempts to pin pages while they fail, as they do past a limit on Windows and WSL.
/// Each failure wastes the time that it took to touch the pages.
struct Refusals {
    /// The attempts that were refused or skipped since the last success.
    count: AtomicU32,
}

impl Refusals {
    const fn new() -> Self {
        Self { count: AtomicU32::new(0) }
    }

    /// A refusal may be temporary, so at least one attempt in 256 is still made.
    fn allows_attempt(&self) -> bool {
        let is_due = |count: u32| count.is_power_of_two() || count.is_multiple_of(256);
        let skip = |count| (!is_due(count)).then(|| count.wrapping_add(1));
        self.count.fetch_update(Relaxed, Relaxed, skip).is_err()
    }

    fn note(&self, refused: bool) {
        let count = if refused { self.count.load(Relaxed).wrapping_add(1) } else { 0 };
        self.count.store(count, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_space_attempts_out_until_one_succeeds() {
        let refusals = Refusals::new();
        let attempts = |refused| {
            (0..1000).filter(|_| refusals.allows_attempt()).map(|_| refusals.note(refused)).count()
        };
        assert_eq!(attempts(false), 1000);
        assert!((2..16).contains(&attempts(true)));
        assert!(attempts(false) >= 1000 - 255);
        assert_eq!(attempts(false), 1000);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_child_lacks_the_pages_and_unmaps_nothing_in_their_place() -> Result<()> {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        let pages = pages::allocate_for_pinning(pages::HUGE_PAGE)?;
        let page = rustix::param::page_size();
        let address = pages.place.address().next_multiple_of(page) as *mut u8;
        let (access, flags) = (ProtFlags::READ, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE);
        let mut status = -1;
        // SAFETY: the child takes no lock, replaces no mapping, and reads only one that it made.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                let is_free =
                    mmap_anonymous(address.cast(), page, access, flags) == Ok(address.cast());
                drop(pages);
                libc::_exit(if is_free { address.read_volatile().into() } else { 1 });
            }
            assert_eq!(libc::waitpid(pid, &raw mut status, 0), pid);
        }
        assert_eq!(status, 0);
        Ok(())
    }
}
