//! Outside Linux, a new file is written with plain calls.

use std::{fs::File, io, ops::Range};

use crate::MemoryHandle;

pub(super) struct FileMaps;

impl FileMaps {
    pub(super) fn new(file: &File, len: u64) -> io::Result<Self> {
        file.set_len(len).map(|()| Self)
    }

    pub(super) fn next(&mut self, _: Range<usize>, _: usize) -> Option<&mut MemoryHandle> {
        None
    }
}
