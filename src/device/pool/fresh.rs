//! Getting new memory from a driver.

use crate::{
    Kind, Result,
    base::{Memory, Place},
    cpu::pages,
    schedule::Connection,
};

/// One allocation from the driver.
pub(crate) fn allocate(connection: &Connection, kind: Kind, len: usize) -> Result<Memory> {
    let info = connection.info();
    let pinned = info.kinds.iter().find(|k| k.kind == kind && k.pinned && info.import_pins);
    if let Some(pinned) = pinned
        && len >= pages::HUGE_PAGE
    {
        let len = len.next_multiple_of(pinned.imports.map_or(1, |[_, unit]| unit));
        // Drivers fault small pages in with one thread. Huge ones, on all cores, are far quicker.
        let pages = pages::allocate_for_pinning(len)?;
        let address = pages.place.address();
        // SAFETY: the tuple below drops the import before the pages.
        let import = connection.watch(unsafe { connection.driver().import(address, len, false) });
        if let Ok(import) = import {
            let place = Place { object: import.place.object, ..Place::new(kind, address) };
            let owner = Box::new((import, pages));
            return Ok(Memory { place, zeroed: true, owner });
        }
    }
    connection.watch(connection.driver().allocate(kind, len))
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use super::*;

    #[test]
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
