//! Blocks that go back to their pool by themselves: scratch memory, and memory that others hold too.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{Block, Pool, block::BlockInfo, classes};
use crate::{
    Result,
    base::{Memory, Place},
};

/// Sizes up to this are rounded to powers of two, so that a small cache serves all callers. For
/// larger ones, that would waste too much of the staging memory.
const MAX_POWER_OF_TWO: usize = 4 << 20;

/// It must outlive the work on it. Dropping it never blocks.
pub(crate) struct Lease {
    pub(in crate::device) pool: Arc<Pool>,
    place: Place,
    len: usize,
    block: Option<Block>,
}

/// Memory that the library borrows for one operation. It holds stale bytes.
pub(crate) type Scratch = Lease;

impl Pool {
    pub(crate) fn scratch(self: &Arc<Self>, len: usize) -> Result<Scratch> {
        let size = match len {
            ..=MAX_POWER_OF_TWO => len.max(4096).next_power_of_two(),
            _ => classes::round_up(len),
        };
        Ok(Lease::new(self, self.take(size)?, len))
    }

    /// Takes memory that others may hold too, and so is never recycled. Of its `len` bytes, it counts for
    /// `size`, which may be none.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        memory: Memory,
        len: usize,
        size: usize,
    ) -> Result<Lease> {
        self.with(|accounts| -> Result<()> {
            self.check_room(accounts, size)?;
            accounts.driver_allocations += u64::from(size > 0);
            accounts.growth += size;
            self.enter_use(accounts, size);
            Ok(())
        })?;
        let mut block = BlockInfo::new(memory, size);
        block.is_shared = true;
        Ok(Lease::new(self, block, len))
    }
}

impl Lease {
    fn new(pool: &Arc<Pool>, block: Block, len: usize) -> Self {
        Self { pool: pool.clone(), place: block.memory.place, len, block: Some(block) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The slot of its device that it stands for.
    pub(crate) fn slot(&self) -> usize {
        self.pool.slot
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.is_shared)
    }

    pub(crate) fn place(&self) -> Place {
        self.place
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.pool.give_back(block);
        }
    }
}
