//! Recycling memory, the same way in every domain.
//!
//! A pool caches whole allocations of its driver by size class. Where a kind is sub-allocated, a
//! handle gets a range of one, and the allocation goes back to the cache with its last range.
//!
//! One lock guards a pool. So that threads which create and drop in a loop do not contend for it,
//! each parks its last block outside the lock. The accounts count a parked block as in use,
//! so every figure and decision that depends on that first calls `unpark`.

mod accounts;
mod block;
mod classes;
mod fresh;
mod lease;
mod pending;
mod slabs;
mod take;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use accounts::Accounts;
pub(crate) use block::Block;
use block::BlockList;
use crossbeam_utils::{CachePadded, atomic::AtomicCell};
pub(crate) use fresh::allocate;
pub(crate) use lease::{Lease, Scratch};

use super::discover;
use crate::{
    Error, Kind, Result,
    base::{
        Mutex, PerProcess, leaks,
        sync::{SHARDS, own_shard},
    },
    cpu::{headroom, pressure},
    driver::KindInfo,
    schedule::{Connection, Dependencies, Timeline},
};

/// Reading the process's memory limits takes system calls, so a pool does it only each time that it
/// has grown by this much.
const PRESSURE_CHECK_INTERVAL: usize = 4 << 20;

/// A domain's memory, in bytes as they were taken from the driver, rounding included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Held by live handles.
    pub in_use: usize,
    /// Kept for reuse, or dropped with work still in flight. It includes the free parts of
    /// [slabs](crate::Domain::set_plain_allocations).
    pub cached: usize,
    /// The most that was ever in use.
    pub peak: usize,
    /// The limit on `in_use + cached`.
    pub limit: Option<usize>,
    /// How many allocations the driver was asked for.
    pub driver_allocations: u64,
    /// The staging memory of the domain's device. It is apart from the figures above.
    pub staging: usize,
}

#[derive(Default)]
struct Shared {
    accounts: Mutex<Accounts>,
    parked: [CachePadded<AtomicCell<Option<Block>>>; SHARDS],
    /// A bit for each slot that has ever been used, which spares `unpark` the others.
    used_slots: AtomicUsize,
}

impl Shared {
    /// Returns the block that this thread had parked before.
    #[inline]
    fn park(&self, block: Option<Block>) -> Option<Block> {
        let slot = own_shard();
        if self.used_slots.load(Ordering::Relaxed) & 1 << slot == 0 {
            self.used_slots.fetch_or(1 << slot, Ordering::Relaxed);
        }
        self.parked[slot].swap(block)
    }
}

pub(crate) struct Pool {
    connection: Arc<Connection>,
    kind: Kind,
    /// The slot of its device that its memory stands for.
    slot: usize,
    largest: usize,
    max_idle: usize,
    /// `usize::MAX` for none.
    limit: AtomicUsize,
    /// The unit of its slabs, if it can have any.
    page: Option<usize>,
    /// The user wants an allocation for each handle.
    is_plain: AtomicBool,
    /// Its blocks count against the memory limits of the process.
    in_host_ram: bool,
    /// A driver's free may wait for the whole device, so it runs on this queue's worker.
    frees: Option<Arc<Timeline>>,
    shared: PerProcess<Shared>,
}

impl Pool {
    pub(crate) fn new(
        connection: &Arc<Connection>,
        (slot, info): (usize, &KindInfo),
        frees: Option<Arc<Timeline>>,
        page: Option<usize>,
    ) -> Self {
        let setting = page.and_then(|_| std::env::var_os("MEMDOM_PLAIN_ALLOCATIONS"));
        Self {
            connection: connection.clone(),
            kind: info.kind,
            slot,
            largest: info.largest_allocation,
            max_idle: usize::try_from((info.memory / 16).min(4 << 30)).unwrap_or(1 << 28),
            limit: AtomicUsize::new(usize::MAX),
            page,
            is_plain: AtomicBool::new(setting.is_some_and(|text| !text.is_empty() && text != "0")),
            in_host_ram: info.pinned || connection.info().shares_ram,
            frees,
            shared: PerProcess::new(),
        }
    }

    #[inline]
    fn shared(&self) -> &Shared {
        self.shared.get_or_init(Shared::default)
    }

    pub(super) fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    /// The unit of its slabs, if handles get ranges of them.
    #[inline]
    fn page(&self) -> Option<usize> {
        self.page.filter(|_| !self.is_plain.load(Ordering::Relaxed))
    }

    pub(crate) fn set_plain(&self, plain: bool) {
        self.is_plain.store(plain, Ordering::Relaxed);
    }

    /// Calls `change` under the lock, and then frees what the pool's bounds leave no room for.
    fn with<T>(&self, change: impl FnOnce(&mut Accounts) -> T) -> T {
        let mut accounts = self.shared().accounts.lock();
        let result = change(&mut accounts);
        // Slabs empty and fill as a program's use swings, so a busy pool may keep twice as many.
        let extra = self.page().map_or(0, |_| accounts.in_use.saturating_mul(2));
        let max_idle = extra.clamp(self.max_idle, self.max_idle.saturating_mul(2));
        accounts.evict_excess(max_idle, self.limit());
        let (evicted, incoming) = (std::mem::take(&mut accounts.evicted), accounts.requested);
        let has_grown = accounts.growth >= PRESSURE_CHECK_INTERVAL;
        if has_grown {
            accounts.growth = 0;
        }
        drop(accounts);
        if !evicted.is_empty() {
            self.free(evicted);
        }
        if has_grown && self.in_host_ram {
            self.relieve_pressure(incoming);
        }
        result
    }

    fn unpark(&self, accounts: &mut Accounts) {
        let Shared { parked, used_slots, .. } = self.shared();
        let used = used_slots.load(Ordering::Relaxed);
        for block in (0..SHARDS).filter(|i| used & 1 << i != 0).filter_map(|i| parked[i].take()) {
            self.leave_use(accounts, block);
        }
    }

    fn leave_use(&self, accounts: &mut Accounts, block: Block) {
        accounts.in_use -= block.size;
        accounts.cache(block, self.max_idle);
    }

    /// Leaks the block if a lost device may still be using it. It then stays counted for good.
    #[inline]
    fn unless_leaked(&self, block: Block) -> Option<Block> {
        if self.connection.is_abandoned() || leaks::contains(block.memory.place.id()) {
            std::mem::forget(block);
            return None;
        }
        Some(block)
    }

    /// Takes back a block, which is reused once its `work` has ended. Never blocks.
    #[inline]
    pub(crate) fn give_back(self: &Arc<Self>, mut block: Block) {
        block.memory.zeroed = false;
        if !block.generation.is_current() {
            return self.free(block.into());
        } else if !block.work.is_empty() {
            return self.give_back_later(block);
        }
        let mut block = self.unless_leaked(block);
        // A new block must count as growth, and all the parked ones must fit the cache.
        let may_park = |block: &Block| !block.is_new && block.size <= self.max_idle / SHARDS;
        if block.as_ref().is_some_and(may_park) && self.limit() == usize::MAX {
            block = self.shared().park(block);
        }
        if let Some(block) = block {
            self.with(|accounts| self.leave_use(accounts, block));
        }
    }

    /// Frees `bytes` of idle blocks, and returns how many of those bytes were not there.
    fn shrink(&self, bytes: usize) -> usize {
        self.with(|accounts| {
            self.unpark(accounts);
            let idle = accounts.idle;
            accounts.evict_down_to(idle.saturating_sub(bytes));
            // The next blocks to be dropped may have to go too, so they count as growth.
            (accounts.reused, accounts.growth) = (0, 0);
            bytes.saturating_sub(idle)
        })
    }

    /// Frees idle host RAM, starting with this pool's, if the process would be near a memory limit
    /// with `incoming` bytes more.
    fn relieve_pressure(&self, incoming: usize) {
        let others = discover::loaded().flat_map(|device| &device.slots).map(|slot| &*slot.pool);
        let mut excess = pressure::excess(incoming);
        for pool in std::iter::once(self).chain(others) {
            // A pool that this process has not used is empty, and locking it would allocate.
            if excess > 0 && pool.in_host_ram && pool.shared.get().is_some() {
                excess = pool.shrink(excess);
            }
        }
    }

    pub(crate) fn trim(self: &Arc<Self>) {
        self.collect(|point| _ = point.poll());
        self.shrink(usize::MAX);
        self.wait_for_frees();
    }

    pub(crate) fn stats(&self) -> Stats {
        self.with(|accounts| self.unpark(accounts));
        let limit = Some(self.limit()).filter(|&limit| limit != usize::MAX);
        Stats { limit, ..self.with(|accounts| accounts.stats()) }
    }

    pub(crate) fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        let limit = limit.unwrap_or(usize::MAX);
        self.with(|accounts| {
            self.unpark(accounts);
            // What another thread is getting from the driver has been admitted already.
            let in_use = accounts.in_use + accounts.requested;
            if limit < in_use {
                let reason = format!("a limit of {limit} is below the {in_use} bytes in use");
                return Err(Error::invalid(reason));
            }
            self.limit.store(limit, Ordering::Relaxed);
            Ok(())
        })?;
        self.wait_for_frees();
        Ok(())
    }

    /// As [`Pool::set_limit`], whatever is in use.
    pub(crate) fn force_limit(&self, limit: usize) {
        self.with(|_| self.limit.store(limit, Ordering::Relaxed));
    }

    fn free(&self, blocks: BlockList) {
        match &self.frees {
            _ if !self.connection.is_loaded() => std::mem::forget(blocks),
            // Queueing allocates. Where that would abort, this thread frees the blocks itself.
            Some(frees) if !headroom::is_exhausted() => frees.dispose(blocks, Dependencies::new()),
            _ => drop(blocks),
        }
    }

    /// Waits until the blocks evicted so far are freed, unless waiting is an error.
    pub(super) fn wait_for_frees(&self) {
        _ = self.frees.as_ref().map(|frees| frees.latest().wait());
    }
}

impl Drop for Pool {
    /// Returns the parked ranges to their slabs, which would otherwise be leaked.
    fn drop(&mut self) {
        if let Some(shared) = self.shared.get() {
            self.unpark(&mut shared.accounts.lock());
        }
    }
}
