//! The file's end of a running transfer: which descriptor serves a read, and what sizes suit it.

use std::{fs::File, slice};

use super::positional;
#[cfg(target_os = "linux")]
use super::{cold::ColdRange, unbuffered};
use crate::{Error, Result, cpu::copiers, layout::Layout, ops::region::Region};

/// How far short runs are gathered into one system call.
#[derive(Clone, Copy)]
pub(super) struct Gathering {
    /// A call takes as long as moving this many more bytes in another.
    pub(super) call_cost: usize,
    /// The size of the buffer that they pass through.
    pub(super) buffer: usize,
}

impl Gathering {
    /// Nothing reads ahead for direct I/O, so only large requests keep a disk busy.
    const DISK: Self = Self { call_cost: 128 << 10, buffer: 1 << 20 };

    /// The buffer stays in a core's own cache. A call costs more where many threads make them,
    /// since each takes a reference to the one open file.
    pub(super) fn cached() -> Self {
        Self { call_cost: (copiers::threads() << 10).clamp(4 << 10, 16 << 10), buffer: 128 << 10 }
    }
}

pub(super) struct FileEnd<'a> {
    file: &'a File,
    /// Where offsets count from.
    position: u64,
    uses_disk: bool,
    #[cfg(target_os = "linux")]
    cold: Option<ColdRange>,
}

impl<'a> FileEnd<'a> {
    pub(super) fn new(file: &'a File, position: u64, is_direct: bool) -> Self {
        Self {
            file,
            position,
            uses_disk: is_direct,
            #[cfg(target_os = "linux")]
            cold: None,
        }
    }

    /// Prepares direct reads, if `layout` is large and some of it is not in the page cache.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(super) fn for_load(self, layout: &Layout) -> Self {
        #[cfg(target_os = "linux")]
        if !self.uses_disk {
            let cold = ColdRange::find(self.file, self.position, layout);
            return Self { uses_disk: cold.is_some(), cold, ..self };
        }
        self
    }

    pub(super) fn gathering(&self) -> Gathering {
        if self.uses_disk { Gathering::DISK } else { Gathering::cached() }
    }

    /// What a copier should take at a time, if that is more than for a copy in memory.
    pub(super) fn piece(&self) -> Option<usize> {
        self.uses_disk.then_some(Gathering::DISK.buffer)
    }

    /// Fills a resident region.
    pub(super) fn read(&self, offset: usize, room: Region<'_>) -> Result<()> {
        let position = self.position + offset as u64;
        // SAFETY: the region is this thread's to write.
        let buffer = unsafe { slice::from_raw_parts_mut(room.pointer().cast(), room.len()) };
        #[cfg(target_os = "linux")]
        if match &self.cold {
            Some(cold) => cold.try_read(position, buffer),
            None => self.uses_disk && unbuffered::try_read(self.file, position, buffer),
        } {
            return Ok(());
        }
        positional::read_exact_at(self.file, buffer, position).map_err(Error::io)
    }

    /// Writes out a resident region.
    pub(super) fn write(&self, offset: usize, data: Region<'_>) -> Result<()> {
        // SAFETY: nothing writes a region that an operation reads.
        let data = unsafe { slice::from_raw_parts(data.pointer(), data.len()) };
        positional::write_all_at(self.file, data, self.position + offset as u64).map_err(Error::io)
    }
}
