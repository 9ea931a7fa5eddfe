//! Memory that the library borrows for one operation.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{Block, Pool, classes};
use crate::{Result, base::Place};

/// Sizes up to this are rounded to powers of two, so that a small cache serves all callers. For
/// larger ones, that would waste too much of the staging memory.
const MAX_POWER_OF_TWO: usize = 4 << 20;

/// Holds stale bytes, and must outlive the work on it.
pub(crate) struct Scratch {
    pool: Arc<Pool>,
    place: Place,
    len: usize,
    /// The slot of its device that it stands for.
    slot: usize,
    block: Option<Block>,
}

impl Scratch {
    pub(crate) fn take(pool: &Arc<Pool>, slot: usize, len: usize) -> Result<Self> {
        let size = match len {
            ..=MAX_POWER_OF_TWO => len.max(4096).next_power_of_two(),
            _ => classes::round_up(len),
        };
        let block = pool.take(size)?;
        Ok(Self { pool: pool.clone(), place: block.memory.place, len, slot, block: Some(block) })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn slot(&self) -> usize {
        self.slot
    }

    pub(crate) fn place(&self) -> Place {
        self.place
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.pool.give_back(block);
        }
    }
}
