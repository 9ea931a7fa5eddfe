//! Memory that the library borrows for one operation.

use std::sync::Arc;

use super::{Block, Pool};
use crate::{Result, driver::Place};

/// Holds stale bytes, and must outlive the work on it.
pub(crate) struct Scratch {
    pool: Arc<Pool>,
    place: Place,
    block: Option<Block>,
}

impl Scratch {
    pub(crate) fn take(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        // Few sizes, so that a small cache serves them all.
        let block = pool.take(len.max(4096).checked_next_power_of_two().unwrap_or(len))?;
        Ok(Self { pool: pool.clone(), place: block.memory.place, block: Some(block) })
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
