//! The host's view of non-coherent memory: a cache that holds all of it, and never evicts.

use std::{ffi::c_void, ops::Range, slice};

use memmap2::{MmapMut, MmapRaw};

use super::fake::ATOM;

pub(super) struct Cache {
    /// The address of the memory that the device uses.
    memory: usize,
    lines: MmapRaw,
    /// The lines as they were last loaded or stored. One that differs is dirty.
    clean: Vec<u8>,
}

impl Cache {
    /// # Safety
    /// `memory` must have `len` bytes for as long as this lives. Nothing else may use an atom,
    /// in the memory or the lines, while it is flushed or invalidated.
    pub(super) unsafe fn new(memory: *mut c_void, len: u64) -> Self {
        let len = len.try_into().expect("it is mapped");
        let lines = MmapMut::map_anon(len).expect("there is room").into();
        let mut cache = Self { memory: memory as usize, lines, clean: vec![0; len] };
        // The memory must start out equal to the lines.
        let [memory, ..] = cache.views(0..len);
        memory.fill(0);
        cache
    }

    pub(super) fn address(&self) -> *mut c_void {
        self.lines.as_mut_ptr().cast()
    }

    fn atoms(&self, start: u64, len: u64) -> impl Iterator<Item = Range<usize>> + use<> {
        let [start, end] = [start, start + len].map(|at| usize::try_from(at).expect("it fits"));
        assert!(start % ATOM == 0 && end <= self.clean.len());
        assert!(end % ATOM == 0 || end == self.clean.len());
        (start..end).step_by(ATOM).map(move |at| at..end.min(at + ATOM))
    }

    /// A range of the memory, of the lines, and of their clean state.
    fn views(&mut self, range: Range<usize>) -> [&mut [u8]; 3] {
        let clean = &mut self.clean[range.clone()];
        // SAFETY: both are as long as `clean`, and the rest is the condition of `new`.
        let [memory, lines] = [self.memory as *mut u8, self.lines.as_mut_ptr()]
            .map(|all| unsafe { slice::from_raw_parts_mut(all.add(range.start), range.len()) });
        [memory, lines, clean]
    }

    /// Stores each dirty atom whole.
    pub(super) fn flush(&mut self, start: u64, len: u64) {
        for atom in self.atoms(start, len) {
            let [memory, line, clean] = self.views(atom);
            if line != clean {
                clean.copy_from_slice(line);
                memory.copy_from_slice(clean);
            }
        }
    }

    /// Loads each atom, and so loses what was dirty.
    pub(super) fn invalidate(&mut self, start: u64, len: u64) {
        for atom in self.atoms(start, len) {
            let [memory, line, clean] = self.views(atom);
            clean.copy_from_slice(memory);
            line.copy_from_slice(clean);
        }
    }
}
