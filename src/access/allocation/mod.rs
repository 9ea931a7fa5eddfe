//! One allocation, and all that the gate remembers about it.

mod adopted;
mod lending;

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

pub(crate) use adopted::Exposure;
use crossbeam_utils::atomic::AtomicCell;
pub(crate) use lending::MapShare;

use super::{
    Access, Claim, Dependencies, Zero,
    spoiled::Spoiled,
    state::{AccessState, EVERYTHING},
};
use crate::{
    Domain, Error, Result,
    base::{
        ForkSafeMutex, Memory, NoFork, Place,
        sync::atomic::{AtomicU8, AtomicUsize, Ordering},
    },
    device::pool::Block,
    driver::HostAccess,
    schedule::SyncPoint,
};

const STATE_PENDING: u8 = 1;
const SPOILED: u8 = 2;

struct Records {
    state: ForkSafeMutex<AccessState>,
    /// It has its own lock, since it changes when work runs, not when it is queued.
    spoiled: ForkSafeMutex<Spoiled>,
}

/// Queued work may keep this after the last piece has gone. The pool then has the memory, and
/// keeps it until that work has ended.
pub(crate) struct Allocation {
    pub(crate) domain: Domain,
    pub(crate) place: Place,
    pub(crate) capacity: usize,
    pub(crate) alignment: usize,
    /// Accesses shorter than this are plain loads and stores, when nothing is pending.
    quick_below: usize,
    pub(super) one_range: bool,
    pieces: AtomicUsize,
    /// `STATE_PENDING` and `SPOILED`. While it is 0, an access needs no lock.
    attention: AtomicU8,
    pub(crate) exposure: Exposure,
    block: AtomicCell<Option<Block>>,
    /// In place of a block: somebody else's memory, which dropping gives back to them.
    adopted: AtomicCell<Option<Box<Memory>>>,
    /// The bytes that were yet to be zeroed at the start.
    stale: Range<usize>,
    /// Made on first need, which keeps creating and dropping quick.
    records: OnceLock<Box<Records>>,
}

impl Allocation {
    /// Has one piece. The `stale` bytes are yet to be zeroed.
    #[inline]
    pub(super) fn new(
        domain: &Domain,
        block: Option<Block>,
        (place, capacity, alignment): (Place, usize, usize),
        stale: Range<usize>,
    ) -> Self {
        let resident = domain.info().host == HostAccess::Resident;
        let quick_below = if resident { domain.device().tuning.parallel_from } else { 0 };
        Self {
            domain: domain.clone(),
            place,
            capacity,
            alignment,
            quick_below,
            one_range: domain.info().one_range,
            pieces: AtomicUsize::new(1),
            attention: AtomicU8::new(if stale.is_empty() { 0 } else { STATE_PENDING }),
            exposure: Exposure::Private,
            block: AtomicCell::new(block),
            adopted: AtomicCell::new(None),
            stale,
            records: OnceLock::new(),
        }
    }

    fn records(&self) -> &Records {
        let make = || {
            let state = ForkSafeMutex::new(AccessState::new(self.stale.clone()));
            Box::new(Records { state, spoiled: ForkSafeMutex::default() })
        };
        self.records.get().unwrap_or_else(|| {
            let _no_fork = NoFork::new();
            self.records.get_or_init(make)
        })
    }

    /// Calls `change` under the lock, and then notes whether anything is still pending.
    fn with_state<T>(&self, change: impl FnOnce(&mut AccessState) -> T) -> T {
        let mut state = self.records().state.lock();
        state.follow_fork();
        let result = change(&mut state);
        self.set_attention(STATE_PENDING, !state.is_settled() || self.takes_turns());
        result
    }

    /// Whether nothing at all is pending.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.attention.load(Ordering::Acquire) == 0
    }

    /// The gate's fast path: whether `len` bytes may be loaded or stored right now.
    #[inline]
    pub(super) fn is_open_to(&self, len: usize) -> bool {
        len < self.quick_below
            && self.is_settled()
            && crate::base::process::is_fast_path_open()
            && !crate::base::process::is_traced()
    }

    #[inline]
    pub(crate) fn is_split(&self) -> bool {
        self.pieces.load(Ordering::Acquire) > 1
    }

    /// Whether pieces that are otherwise independent must not be used at the same time.
    #[inline]
    pub(crate) fn takes_turns(&self) -> bool {
        self.one_range && self.is_split()
    }

    /// Readies the range for an access, and adds what that must wait for to `after`. With a `point`,
    /// the access is recorded too, even on an error, because work that fails must stay in order.
    pub(super) fn admit(
        &self,
        claim: &Claim<'_>,
        point: Option<&SyncPoint>,
        zero: Zero,
        after: &mut Dependencies,
    ) -> Result<()> {
        self.with_state(|state| {
            let prepared = state.prepare_for(claim, point.is_none(), zero);
            let range = self.ordered_as(claim.range.clone());
            state.tracker.access(range, claim.access.is_exclusive(), point, after);
            prepared
        })
    }

    /// Adds the queued work that conflicts with a blocking access to `after`. Changes nothing.
    pub(super) fn conflicts(&self, claim: &Claim<'_>, after: &mut Dependencies) {
        let (range, writes) = (self.ordered_as(claim.range.clone()), claim.access.is_exclusive());
        self.with_state(|state| state.tracker.access(range, writes, None, after));
    }

    pub(super) fn ordered_as(&self, range: Range<usize>) -> Range<usize> {
        if self.one_range { EVERYTHING } else { range }
    }

    /// Each bit has a lock, which the caller holds.
    #[inline]
    fn set_attention(&self, bit: u8, on: bool) {
        if (self.attention.load(Ordering::Relaxed) & bit != 0) != on {
            self.attention.fetch_xor(bit, Ordering::AcqRel);
        }
    }

    #[inline]
    fn has_spoiled_ranges(&self) -> bool {
        self.attention.load(Ordering::Acquire) & SPOILED != 0
    }

    #[inline]
    pub(super) fn check_unspoiled(&self, claim: &Claim<'_>) -> Result<()> {
        if self.has_spoiled_ranges() { self.records().spoiled.lock().check(claim) } else { Ok(()) }
    }

    #[cold]
    pub(super) fn spoil_claim(&self, claim: &Claim<'_>, error: &Error) {
        let mut spoiled = self.records().spoiled.lock();
        spoiled.spoil(claim, error);
        self.set_attention(SPOILED, true);
    }

    /// Makes reads of `range` return `error` until it is written again.
    pub(crate) fn spoil(self: &Arc<Self>, range: &Range<usize>, error: &Error) {
        self.spoil_claim(&Claim::new(self, range.clone(), Access::Overwrite), error);
    }

    #[inline]
    pub(super) fn heal(&self, claim: &Claim<'_>) {
        if self.has_spoiled_ranges() {
            let mut spoiled = self.records().spoiled.lock();
            spoiled.heal(claim);
            self.set_attention(SPOILED, !spoiled.is_empty());
        }
    }

    /// Counts one more piece. The caller holds a piece exclusively, so no guard of it is alive.
    pub(crate) fn add_piece(&self) -> Result<()> {
        self.with_state(|state| {
            state.map.take().map_or(Ok(()), |forgotten| forgotten.driver.close())?;
            self.pieces.fetch_add(1, Ordering::AcqRel);
            Ok(())
        })
    }

    /// Counts one piece less. After the last, the memory goes when the work on it has ended.
    #[inline]
    pub(crate) fn drop_piece(&self) {
        // A sole piece has nobody to race with, and the count is not read again.
        if self.is_split() && self.pieces.fetch_sub(1, Ordering::AcqRel) > 1 {
            return;
        }
        let (mut work, block) = (Some(Dependencies::new()), self.block.take());
        if self.records.get().is_some() {
            work = self.with_state(|state| {
                _ = state.map.take().map(|forgotten| forgotten.driver.close());
                // A forgotten guard's stream may use the memory at any time.
                state.tracker.take_unfinished().filter(|_| state.loans.is_empty())
            });
        }
        match (block, work) {
            (Some(mut block), Some(work)) => {
                block.work = work;
                self.domain.slot().pool.give_back(block);
            }
            (None, Some(work)) => self.return_adopted(work),
            (block, None) => std::mem::forget((block, self.adopted.take())),
        }
    }
}
