//! A pool's cache and its figures.
//!
//! A warm create or drop locks only its thread's shard, and writes no shared counter. The figures
//! stay exact because each shard spends credit that an [`Audit`] of all shards gave it.

use std::collections::{HashMap, VecDeque};

use crossbeam_utils::CachePadded;

use super::{Block, BlockInfo, Stats, classes::class_of};
use crate::{
    Result,
    driver::Memory,
    process::Generation,
    queue::Mark,
    sync::{Mutex, MutexGuard, SHARDS, own_shard},
};

#[derive(Default)]
struct Shard {
    /// By class, oldest first, each with the `clock` at which it came.
    shelves: Vec<VecDeque<(Block, u64)>>,
    clock: u64,
    idle: usize,
    /// How much may go into use without passing the recorded peak.
    headroom: usize,
    /// How much may be cached without passing the cache's bound.
    room: usize,
}

#[derive(Default)]
struct Totals {
    /// Everything that the driver gave: in use, idle and pending.
    reserved: usize,
    /// Being asked of the driver now.
    promised: usize,
    peak: usize,
    pending: HashMap<u64, (Block, Vec<Mark>)>,
    pending_bytes: usize,
    tickets: u64,
    driver_allocations: u64,
}

pub(super) struct Accounts {
    totals: Mutex<Totals>,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
}

impl Shard {
    /// Looks only at the newest few, since a class holds mixed sizes only under a limit.
    #[inline]
    fn take(&mut self, len: usize, at_most: usize) -> Option<Block> {
        let shelf = self.shelves.get_mut(class_of(len))?;
        let fits = |(block, _): &(Block, u64)| (len..=at_most).contains(&block.size);
        let (block, _) = match shelf.iter().rev().take(8).position(fits)? {
            0 => shelf.pop_back(),
            depth => shelf.remove(shelf.len() - 1 - depth),
        }?;
        self.idle -= block.size;
        Some(block)
    }

    #[inline]
    fn put(&mut self, block: Block) {
        let class = class_of(block.size);
        if self.shelves.len() <= class {
            self.shelves.resize_with(class + 1, VecDeque::new);
        }
        self.idle += block.size;
        self.clock += 1;
        self.shelves[class].push_back((block, self.clock));
    }
}

impl Accounts {
    pub(super) fn new() -> Self {
        Self { totals: Mutex::default(), shards: Default::default() }
    }

    #[inline]
    pub(super) fn take_quickly(&self, len: usize) -> Option<Block> {
        let mut shard = self.shards[own_shard()].lock();
        let headroom = shard.headroom;
        let block = shard.take(len, headroom)?;
        shard.headroom -= block.size;
        shard.room += block.size;
        Some(block)
    }

    #[inline]
    pub(super) fn give_back_quickly(&self, block: Block) -> Result<(), Block> {
        let mut shard = self.shards[block.home].lock();
        if shard.room < block.size {
            return Err(block);
        }
        shard.room -= block.size;
        shard.headroom += block.size;
        shard.put(block);
        Ok(())
    }

    pub(super) fn audit(&self) -> Audit<'_> {
        Audit {
            totals: self.totals.lock(),
            shards: self.shards.each_ref().map(|shard| shard.lock()),
        }
    }
}

/// The whole pool, locked.
pub(super) struct Audit<'a> {
    totals: MutexGuard<'a, Totals>,
    shards: [MutexGuard<'a, Shard>; SHARDS],
}

impl Audit<'_> {
    pub(super) fn reserved(&self) -> usize {
        self.totals.reserved + self.totals.promised
    }

    pub(super) fn promised(&self) -> usize {
        self.totals.promised
    }

    /// Cached, and ready for reuse.
    pub(super) fn idle(&self) -> usize {
        self.shards.iter().map(|shard| shard.idle).sum()
    }

    pub(super) fn in_use(&self) -> usize {
        self.totals.reserved - self.totals.pending_bytes - self.idle()
    }

    pub(super) fn peak(&self) -> usize {
        self.totals.peak
    }

    pub(super) fn stats(&self) -> Stats {
        let Totals { reserved, peak, driver_allocations, .. } = *self.totals;
        let in_use = self.in_use();
        Stats { in_use, cached: reserved - in_use, peak, driver_allocations, ..Stats::default() }
    }

    /// Cuts the shards' credit until it sums to `total` at most.
    fn cap_credit(&mut self, total: usize, credit: impl Fn(&mut Shard) -> &mut usize) {
        let granted: usize = self.shards.iter_mut().map(|shard| *credit(shard)).sum();
        let mut excess = granted.saturating_sub(total);
        // Starting with the caller's own disturbs other threads least.
        for index in (0..SHARDS).map(|step| (own_shard() + step) % SHARDS) {
            let held = credit(&mut self.shards[index]);
            let cut = excess.min(*held);
            *held -= cut;
            excess -= cut;
        }
    }

    fn enter_use(&mut self, mut block: Block) -> Block {
        block.home = own_shard();
        let in_use = self.in_use();
        self.totals.peak = self.totals.peak.max(in_use);
        self.cap_credit(self.totals.peak - in_use, |shard| &mut shard.headroom);
        block
    }

    pub(super) fn leave_use(&mut self, block: &Block) {
        self.shards[block.home].headroom += block.size;
    }

    pub(super) fn take_cached(&mut self, len: usize, from_others: bool) -> Option<Block> {
        let mut from_own =
            (0..if from_others { SHARDS } else { 1 }).map(|step| (own_shard() + step) % SHARDS);
        let block = from_own.find_map(|index| self.shards[index].take(len, usize::MAX))?;
        self.shards[own_shard()].room += block.size;
        Some(self.enter_use(block))
    }

    pub(super) fn promise(&mut self, size: usize) {
        self.totals.promised += size;
    }

    /// Ends a promise with the driver's answer.
    pub(super) fn settle(&mut self, size: usize, memory: Result<Memory>) -> Result<Block> {
        self.totals.promised -= size;
        self.totals.driver_allocations += 1;
        let generation = Generation::current();
        let block = Box::new(BlockInfo { memory: memory?, size, home: 0, generation });
        self.totals.reserved += size;
        Ok(self.enter_use(block))
    }

    /// Caches a block, and returns what must go so that no more than `bound` is idle.
    pub(super) fn shelve(&mut self, block: Block, bound: usize) -> Vec<Block> {
        if block.size > bound {
            self.totals.reserved -= block.size;
            return vec![block];
        }
        let evicted = self.evict_down_to(bound - block.size);
        self.shards[block.home].put(block);
        self.cap_credit(bound - self.idle(), |shard| &mut shard.room);
        evicted
    }

    /// Makes the next drops come through an audit.
    pub(super) fn withdraw_room(&mut self) {
        self.cap_credit(0, |shard| &mut shard.room);
    }

    /// Removes idle blocks, the large and long unused first, until `target` bytes are left.
    pub(super) fn evict_down_to(&mut self, target: usize) -> Vec<Block> {
        let mut evicted = Vec::new();
        let mut idle = self.idle();
        while idle > target {
            let oldest = self.shards.iter().enumerate().flat_map(|(index, shard)| {
                shard.shelves.iter().enumerate().filter_map(move |(class, shelf)| {
                    let (block, came) = shelf.front()?;
                    Some((u128::from(shard.clock - came + 1) * block.size as u128, index, class))
                })
            });
            let Some((_, index, class)) = oldest.max() else { break };
            let shard = &mut *self.shards[index];
            // Several at a time where there are many, so that a mass eviction scans seldom.
            let mut batch = shard.shelves[class].len().div_ceil(4);
            while batch > 0
                && idle > target
                && let Some((block, _)) = shard.shelves[class].pop_front()
            {
                shard.idle -= block.size;
                self.totals.reserved -= block.size;
                (idle, batch) = (idle - block.size, batch - 1);
                evicted.push(block);
            }
        }
        evicted
    }

    /// Keeps a block from reuse until its work is done.
    pub(super) fn hold(&mut self, block: Block, work: &[Mark]) -> u64 {
        self.leave_use(&block);
        let totals = &mut *self.totals;
        totals.tickets += 1;
        totals.pending_bytes += block.size;
        totals.pending.insert(totals.tickets, (block, work.to_vec()));
        totals.tickets
    }

    pub(super) fn pending_work(&self) -> Vec<Mark> {
        self.totals.pending.values().flat_map(|(_, work)| work).cloned().collect()
    }

    /// The block must be shelved before the audit ends.
    pub(super) fn release_if_done(&mut self, ticket: u64) -> Option<Block> {
        self.totals.pending.get(&ticket).filter(|(_, work)| work.iter().all(Mark::is_done))?;
        let (block, _) = self.totals.pending.remove(&ticket)?;
        self.totals.pending_bytes -= block.size;
        Some(block)
    }

    pub(super) fn release_all_done(&mut self) -> Vec<Block> {
        let tickets: Vec<u64> = self.totals.pending.keys().copied().collect();
        tickets.into_iter().filter_map(|ticket| self.release_if_done(ticket)).collect()
    }
}
