//! The memory of one handle, and a list of such blocks.

#![forbid(unsafe_code)]

use super::slabs::Position;
use crate::{
    base::{Generation, Memory, Place},
    schedule::Dependencies,
};

/// Boxed, since it is passed along several times in each create and drop.
pub(crate) type Block = Box<BlockInfo>;

/// A whole allocation of a driver, or a range of one.
pub(crate) struct BlockInfo {
    pub(crate) memory: Memory,
    pub(crate) size: usize,
    /// Where it lies, if it is a range. Its slab then owns the memory.
    pub(super) in_slab: Option<Position>,
    /// The driver has just allocated it, and it has never been in the cache.
    pub(super) is_new: bool,
    /// Others may hold its memory too.
    pub(super) is_shared: bool,
    pub(super) generation: Generation,
    /// What must end before it is reused. Empty unless the block is pending.
    pub(crate) work: Dependencies,
    next: Option<Block>,
}

impl BlockInfo {
    pub(super) fn new(memory: Memory, size: usize) -> Block {
        let (generation, work) = (Generation::current(), Dependencies::new());
        let (is_new, is_shared) = (true, false);
        Box::new(Self {
            memory,
            size,
            in_slab: None,
            is_new,
            is_shared,
            generation,
            work,
            next: None,
        })
    }

    /// The `size` bytes at `position`, which lies in this slab.
    pub(super) fn range(&self, position @ (_, offset): Position, size: usize) -> Block {
        let place = match self.memory.place {
            // With a base of its own, the range counts as an allocation of its own.
            slab @ Place { object: 0, .. } => Place::new(slab.kind, slab.address() + offset),
            slab => slab.add(offset),
        };
        let mut block = Self::new(Memory { place, zeroed: false, owner: Box::new(()) }, size);
        (block.in_slab, block.is_new) = (Some(position), false);
        block
    }
}

/// A stack that is linked through its blocks, so that it works when no memory is left.
#[derive(Default)]
pub(super) struct BlockList(Option<Block>);

impl BlockList {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn push(&mut self, mut block: Block) {
        block.next = self.0.take();
        self.0 = Some(block);
    }
}

impl From<Block> for BlockList {
    fn from(block: Block) -> Self {
        Self(Some(block))
    }
}

impl Iterator for BlockList {
    type Item = Block;

    fn next(&mut self) -> Option<Block> {
        let mut block = self.0.take()?;
        self.0 = block.next.take();
        Some(block)
    }
}

impl Drop for BlockList {
    /// Frees the blocks in a loop, since recursion would overflow the stack on a long list.
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
