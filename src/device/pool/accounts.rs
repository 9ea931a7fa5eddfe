//! A pool's cache and its figures, which one lock guards.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, ops::RangeInclusive};

use super::{
    Block, Stats,
    block::BlockList,
    classes::class_of,
    pending::Pending,
    slabs::{GRANULE, Slabs, Tier},
};
use crate::cpu::headroom;

/// Lets a program with little live memory alternate between a few sizes.
const CACHE_ALLOWANCE: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Accounts {
    /// The idle blocks of each size class, oldest first, each with the `clock` at which it came.
    bins: Vec<VecDeque<(Block, u64)>>,
    clock: u64,
    /// The size of the whole blocks in `bins`. A slab joins them when its last range is freed.
    pub(super) idle: usize,
    pub(super) slabs: Slabs<Block>,
    pub(super) in_use: usize,
    /// What the driver is being asked for at this moment.
    pub(super) requested: usize,
    pub(super) peak: usize,
    pub(super) pending: Pending,
    pub(super) driver_allocations: u64,
    /// How much has been allocated or newly cached since the memory limits were last read.
    pub(super) growth: usize,
    /// How much came from the cache, and so does not count as growth when it goes back.
    pub(super) reused: usize,
    /// Blocks to free once the lock is released.
    pub(super) evicted: BlockList,
}

impl Accounts {
    /// What counts against the limit, whatever is evicted.
    pub(super) fn busy(&self) -> usize {
        self.in_use + self.pending.bytes + self.requested
    }

    pub(super) fn stats(&self) -> Stats {
        let Self { in_use, peak, driver_allocations, .. } = *self;
        let cached = self.idle + self.pending.bytes + self.slabs.free_bytes();
        Stats { in_use, cached, peak, driver_allocations, ..Stats::default() }
    }

    /// An idle block of one of these `sizes`, from the smallest class that has one.
    pub(super) fn take_idle(&mut self, sizes: RangeInclusive<usize>) -> Option<Block> {
        let (first, last) = (class_of(*sizes.start()), class_of(*sizes.end()));
        let mut bins = self.bins.iter_mut().take(last + 1).skip(first);
        let (block, _) = bins.find_map(|bin| {
            // A class can hold mixed sizes. Looking at the newest few keeps the time bounded.
            let depth =
                bin.iter().rev().take(8).position(|(block, _)| sizes.contains(&block.size))?;
            bin.remove(bin.len() - 1 - depth)
        })?;
        self.idle -= block.size;
        self.reused += block.size;
        Some(block)
    }

    /// A block of `size` bytes from a slab's free ranges.
    pub(super) fn take_range(&mut self, size: usize, tier: Tier) -> Option<Block> {
        let position = self.slabs.take(tier, size.next_multiple_of(GRANULE))?;
        Some(self.slabs.memory(position).range(position, size))
    }

    /// Makes a whole block a slab, and takes its first `size` bytes, a multiple of the granule.
    pub(super) fn split(&mut self, slab: Block, size: usize, tier: Tier) -> Block {
        let (slab_len, is_new, zeroed) = (slab.size, slab.is_new, slab.memory.zeroed);
        let position = self.slabs.add(slab, slab_len, tier, size);
        let mut block = self.slabs.memory(position).range(position, size);
        (block.is_new, block.memory.zeroed) = (is_new, zeroed);
        block
    }

    /// Caches a block, or evicts it if it is shared, passes `max_idle`, or cannot be listed.
    pub(super) fn cache(&mut self, mut block: Block, max_idle: usize) {
        if let Some(position) = block.in_slab {
            // Listing a free range may allocate.
            if headroom::is_exhausted() {
                return self.pending.postpone(block);
            }
            match self.slabs.give_back(position, block.size.next_multiple_of(GRANULE)) {
                Some(emptied) => block = emptied,
                None => return,
            }
        }
        if block.size > max_idle || block.is_shared {
            return self.evicted.push(block);
        }
        (block.is_new, block.memory.zeroed) = (false, false);
        let (class, size) = (class_of(block.size), block.size);
        if self.bins.len() <= class && self.bins.try_reserve(class + 1).is_ok() {
            self.bins.resize_with(class + 1, VecDeque::new);
        }
        let has_room = |bin: &mut VecDeque<_>| bin.try_reserve(1).is_ok();
        if !self.bins.get_mut(class).is_some_and(has_room) {
            return self.evicted.push(block);
        }
        self.clock += 1;
        self.bins[class].push_back((block, self.clock));
        self.idle += size;
        self.growth += size.saturating_sub(self.reused);
        self.reused = self.reused.saturating_sub(size);
    }

    /// Evicts while the pool passes a bound: `max_idle`, `limit`, or what its peak use justifies.
    pub(super) fn evict_excess(&mut self, max_idle: usize, limit: usize) {
        let peak = self.peak.max(self.in_use + self.requested);
        let ceiling = peak.saturating_add(peak / 4 + CACHE_ALLOWANCE).min(limit);
        self.evict_down_to(
            ceiling.saturating_sub(self.busy() + self.slabs.free_bytes()).min(max_idle),
        );
    }

    /// Evicts idle blocks, the large and long unused first, until `target` bytes are left.
    pub(super) fn evict_down_to(&mut self, target: usize) {
        while self.idle > target {
            let weight = |(block, came): &(Block, u64)| {
                u128::from(self.clock - came + 1) * block.size as u128
            };
            let Some(bin) = self.bins.iter_mut().max_by_key(|bin| bin.front().map(weight)) else {
                break;
            };
            // Taking a quarter of the bin at a time spares a mass eviction most of its scans.
            let keep = bin.len() * 3 / 4;
            while bin.len() > keep
                && self.idle > target
                && let Some((block, _)) = bin.pop_front()
            {
                self.idle -= block.size;
                self.evicted.push(block);
            }
            if bin.is_empty() {
                // The list itself may have grown large.
                *bin = VecDeque::new();
            }
        }
    }
}
