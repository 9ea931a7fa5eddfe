//! The thresholds by which routes are chosen.
#![forbid(unsafe_code)]

use crate::{
    cpu::{copiers, machine},
    driver::{DeviceInfo, KindInfo, RamCopies},
    schedule::Cost,
};

/// The thresholds of one device, in bytes unless a field says otherwise. None affects a result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The device works in host RAM. `false` gives a CPU device the routes of a discrete card.
    pub shares_ram: bool,
    /// Whether the library's own kernels may run.
    pub helper_kernels: bool,
    /// From here on, host copies and fills use several threads.
    pub parallel_from: usize,
    /// From here on, host copies and fills bypass the cache.
    pub streaming_from: usize,
    /// From here on, a device that shares RAM is mapped, and the host does the work.
    pub map_from: usize,
    /// From here on, transfers between ordinary RAM and a device go through a ring.
    pub stage_from: usize,
    /// From here on, stores out of a ring bypass the cache.
    pub streaming_out_from: usize,
    /// From here on, kernels do the fills and odd copies that a driver does slowly.
    pub kernel_from: usize,
    /// What one copier takes at a time. A power of two.
    pub piece: usize,
    /// A staged transfer takes on a copier for each of these.
    pub share: usize,
    /// The size of a staging ring. A power of two.
    pub ring: usize,
    /// The first and last transfers between ring and device.
    pub smallest_chunk: usize,
    /// The transfers between them.
    pub largest_chunk: usize,
    /// How many threads fill a ring, the caller included.
    pub fillers: usize,
    /// How many drain one, where the rows are wide enough for the link to be the limit.
    pub drainers: usize,
    /// The temporary memory of an overlapping or packed copy on the device.
    pub bounce: usize,
    /// From here on, a copy between two APIs of one card goes through memory that both see.
    pub shared_from: usize,
    /// The size of each buffer of that memory, if the staging limit allows it.
    pub shared_chunk: usize,
    /// From here on, a row or a part is worth a driver call of its own.
    pub long_run: usize,
    /// Up to this many rows or parts get a driver call each.
    pub few_runs: usize,
    /// Up to here, queued work shares a fence with its neighbours, or runs on the caller's thread.
    pub small_up_to: usize,
    /// Up to here, a queued write copies its data.
    pub detach_up_to: usize,
    /// Slabs are multiples of this, and their sizes scale with it.
    pub slab_page: usize,
    /// Every kind that allows slabs has them, and not only those where they pay.
    pub always_sub_allocate: bool,
}

impl Tuning {
    pub(crate) fn for_device(info: &DeviceInfo) -> Self {
        let card = Self::for_card();
        // Where the driver hands commands to its threads, a map's two round trips cost as much as
        // dozens of commands.
        let (map_from, few_runs) = match (info.shares_ram, info.runs_inline) {
            (false, _) => (card.map_from, card.few_runs),
            (true, true) => (card.map_from, 16),
            (true, false) => (4 * card.map_from, 40),
        };
        Self {
            shares_ram: info.shares_ram,
            map_from,
            few_runs,
            stage_from: if info.ram_copies == RamCopies::Slow {
                128 << 10
            } else {
                card.stage_from
            },
            kernel_from: if info.quirks.slow_copies { 64 << 10 } else { card.kernel_from },
            ..card
        }
    }

    /// For a device with its own memory, and a driver without quirks.
    pub(crate) fn for_card() -> Self {
        const RING: usize = 32 << 20;
        let cache = machine::private_cache();
        Self {
            shares_ram: false,
            helper_kernels: true,
            // Waking a thread takes about as long as copying what one core's cache holds. Many
            // threads make up for that as soon as both ends no longer fit in it.
            parallel_from: if machine::cores() >= 8 { (cache / 2).max(1 << 20) } else { 2 * cache },
            streaming_from: 16 * cache,
            map_from: 4 * cache,
            stage_from: 256 << 10,
            streaming_out_from: 4 * cache,
            kernel_from: 1 << 20,
            piece: cache / 16,
            share: 96 << 10,
            ring: RING,
            smallest_chunk: 256 << 10,
            largest_chunk: 8 << 20,
            fillers: 14,
            // The copy engine slows to half where it writes lines that are still in a core's own cache.
            drainers: (RING / (2 * cache)).min(12),
            bounce: 16 << 20,
            // Switching a card to another API and back takes as long as staging about this much.
            shared_from: 16 << 20,
            shared_chunk: 48 << 20,
            long_run: 1 << 20,
            few_runs: 4,
            small_up_to: 64 << 10,
            detach_up_to: 1 << 20,
            // CUDA takes device memory, and the system huge pages, in this unit.
            slab_page: 2 << 20,
            always_sub_allocate: false,
        }
    }

    /// The unit of a kind's slabs, if it has any.
    pub(super) fn slab_page_for(&self, kind: &KindInfo) -> Option<usize> {
        let allows_it = !kind.one_range && !kind.lends_an_alias;
        (kind.sub_allocated || (self.always_sub_allocate && allows_it)).then_some(self.slab_page)
    }

    /// What `bounce` shrinks to when scratch memory runs short.
    pub(crate) fn smallest_bounce(&self) -> usize {
        self.bounce.div_ceil(4)
    }

    /// How many threads a job can count on now, if it takes as long as a copy of `cost` bytes.
    pub(crate) fn threads_for(&self, cost: usize) -> usize {
        if cost < self.stage_from.min(self.parallel_from) {
            1
        } else {
            copiers::threads_for(cost, self.parallel_from)
        }
    }

    /// The length of a copy that takes as long as a map and its unmap.
    pub(crate) fn map_cost(&self) -> usize {
        self.few_runs.saturating_mul(32 << 10).min(self.map_from)
    }

    /// How long a copy or fill of this cost takes. A card's own memory is far faster than its link.
    pub(crate) fn cost_class(&self, cost: usize, stays_on_device: bool) -> Cost {
        match if stays_on_device && !self.shares_ram { cost / 64 } else { cost } {
            cost if cost <= self.small_up_to => Cost::Small,
            _ => Cost::Large,
        }
    }
}
