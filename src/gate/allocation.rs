//! One allocation, and all that the gate remembers about it.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use crossbeam_utils::atomic::AtomicCell;

use super::{
    Claim, Dependencies, Zero,
    ledger::{EVERYTHING, Ledger, OpenMap},
    ranges::Ranges,
};
use crate::{
    Domain, Error, Result,
    driver::{ALIGNMENT, HostAccess, MapMode, Memory, Place},
    pool::Block,
    queue::Mark,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicU8, AtomicUsize, Ordering},
    },
};

const LEDGER_BUSY: u8 = 1;
const SPOILED: u8 = 2;

struct Records {
    ledger: Mutex<Ledger>,
    /// Apart from the ledger, since it changes when work runs, not when it is queued.
    spoiled: Mutex<Option<Box<Ranges<Error>>>>,
}

/// Outlives its memory where queued work holds it; the pool keeps the memory until that ends.
pub(crate) struct Allocation {
    pub(crate) domain: Domain,
    pub(crate) place: Place,
    pub(crate) capacity: usize,
    pub(crate) alignment: usize,
    /// Accesses shorter than this are plain loads and stores, when nothing is pending.
    quick_below: usize,
    pub(super) one_range: bool,
    pieces: AtomicUsize,
    attention: AtomicU8,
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
    pub(crate) fn new(
        domain: &Domain,
        block: Option<Block>,
        (place, capacity, alignment): (Place, usize, usize),
        stale: Range<usize>,
    ) -> Arc<Self> {
        let resident = domain.info().host == HostAccess::Resident;
        let quick_below = if resident { domain.device().tuning.parallel_from } else { 0 };
        Arc::new(Self {
            domain: domain.clone(),
            place,
            capacity,
            alignment,
            quick_below,
            one_range: domain.info().one_range,
            pieces: AtomicUsize::new(1),
            attention: AtomicU8::new(if stale.is_empty() { 0 } else { LEDGER_BUSY }),
            block: AtomicCell::new(block),
            adopted: AtomicCell::new(None),
            stale,
            records: OnceLock::new(),
        })
    }

    /// Has one piece, of somebody else's memory.
    pub(crate) fn adopt(domain: &Domain, memory: Memory, len: usize) -> Arc<Self> {
        let allocation = Self::new(domain, None, (memory.place, len, ALIGNMENT), 0..0);
        allocation.adopted.store(Some(Box::new(memory)));
        allocation
    }

    #[inline]
    fn records(&self) -> &Records {
        self.records.get_or_init(|| {
            Box::new(Records {
                ledger: Mutex::new(Ledger::new(self.stale.clone())),
                spoiled: Mutex::default(),
            })
        })
    }

    #[inline]
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.records().ledger.lock()
    }

    /// Whether nothing at all is pending.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.attention.load(Ordering::Acquire) == 0
    }

    /// The gate's short form: whether `len` bytes may be loaded or stored right now.
    #[inline]
    pub(crate) fn is_open_to(&self, len: usize) -> bool {
        len < self.quick_below
            && self.is_settled()
            && crate::process::is_calm()
            && !crate::profile::is_traced()
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.pieces.load(Ordering::Acquire) > 1
    }

    /// Whether pieces that are otherwise independent must not be used at the same time.
    #[inline]
    pub(crate) fn takes_turns(&self) -> bool {
        self.one_range && self.is_shared()
    }

    #[inline]
    pub(super) fn admit(
        &self,
        claim: &Claim<'_>,
        mark: Option<&Mark>,
        zero: Zero,
        after: &mut Dependencies,
        outcome: &mut Result<()>,
    ) {
        let mut ledger = self.ledger();
        if !ledger.is_plain()
            && let Err(error) = ledger.prepare_for(claim, mark.is_none(), zero)
            && outcome.is_ok()
        {
            *outcome = Err(error);
        }
        let (range, exclusive) =
            (self.ordered_as(claim.range.clone()), claim.access.excludes_others());
        ledger.hazards.admit(range, exclusive, mark, after);
        self.update_attention(&ledger);
    }

    #[inline]
    pub(super) fn ordered_as(&self, range: Range<usize>) -> Range<usize> {
        if self.one_range { EVERYTHING } else { range }
    }

    #[inline]
    fn update_attention(&self, ledger: &Ledger) {
        let idle = ledger.hazards.is_empty() && ledger.is_plain();
        self.set_attention(LEDGER_BUSY, !idle || self.takes_turns());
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
    pub(super) fn check_unspoiled(&self, range: &Range<usize>) -> Result<()> {
        if self.has_spoiled_ranges()
            && let Some((_, error)) =
                self.records().spoiled.lock().as_ref().and_then(|all| all.first_within(range))
        {
            return Err(error.clone());
        }
        Ok(())
    }

    #[cold]
    pub(crate) fn spoil(&self, range: &Range<usize>, error: &Error) {
        let mut spoiled = self.records().spoiled.lock();
        spoiled.get_or_insert_default().insert(range.clone(), error.clone());
        self.set_attention(SPOILED, true);
    }

    #[inline]
    pub(super) fn unspoil(&self, range: &Range<usize>) {
        if self.has_spoiled_ranges()
            && let Some(spoiled) = self.records().spoiled.lock().as_mut()
        {
            spoiled.remove(range);
            self.set_attention(SPOILED, !spoiled.is_empty());
        }
    }

    /// Has the driver map a range. The caller is inside the gate, and holds the only piece.
    pub(crate) unsafe fn open_map(&self, range: Range<usize>, mode: MapMode) -> Result<usize> {
        // SAFETY: the range is live, and the gate has cleared it.
        let address = unsafe {
            self.domain.device().link.map(self.place.add(range.start), range.len(), mode)
        }?;
        let mut ledger = self.ledger();
        ledger.maps.push(OpenMap { range, address, writable: mode != MapMode::Read });
        self.update_attention(&ledger);
        Ok(address)
    }

    /// Ends one map at `address`, which its guard no longer uses.
    pub(crate) unsafe fn close_map(&self, address: usize) -> Result<()> {
        let mut ledger = self.ledger();
        let mut found = false;
        let closed = ledger
            .close_maps(self, |map| map.address == address && !std::mem::replace(&mut found, true));
        self.update_attention(&ledger);
        closed
    }

    /// Notes a range that has passed the gate, and that a guard now lends to a foreign stream.
    #[cfg(feature = "cuda")]
    pub(crate) fn open_loan(&self, loan: super::Loan) {
        let mut ledger = self.ledger();
        ledger.loans.push(loan);
        self.update_attention(&ledger);
    }

    /// The gate's short form for a loan: opens it if nothing is pending but on its own stream.
    #[cfg(feature = "cuda")]
    pub(crate) fn open_loan_if_clear(&self, loan: &super::Loan) -> bool {
        let mut ledger = self.ledger();
        // Work spoils its range before it ends, so its end is looked at first.
        let clear = ledger.is_plain()
            && ledger.hazards.are_all_of(&loan.timeline, &loan.range, loan.writable)
            && !self.has_spoiled_ranges()
            && crate::process::is_calm();
        if clear {
            ledger.loans.push(loan.clone());
            self.update_attention(&ledger);
        }
        clear
    }

    /// The caller goes on to put the foreign work through the gate.
    #[cfg(feature = "cuda")]
    pub(crate) fn close_loan(&self, loan: &super::Loan) {
        let loans = &mut self.ledger().loans;
        _ = loans.iter().position(|open| open.is(loan)).map(|index| loans.swap_remove(index));
    }

    /// Takes back adopted memory whose owner is an `O`. The caller holds the only piece, has passed
    /// the gate to have all of it to itself, and uses it no more.
    pub(crate) unsafe fn take_owner<O: 'static>(&self) -> Option<O> {
        let mut adopted = self.adopted.take();
        let memory = adopted.take_if(|memory| memory.owner.is::<O>());
        self.adopted.store(adopted);
        memory?.owner.downcast().ok().map(|owner| *owner)
    }

    /// Counts one more piece. The caller holds a piece exclusively, so no guard of it is alive.
    pub(crate) fn add_piece(&self) -> Result<()> {
        let mut ledger = self.ledger();
        ledger.close_maps(self, |_| true)?;
        self.pieces.fetch_add(1, Ordering::AcqRel);
        self.update_attention(&ledger);
        Ok(())
    }

    /// Counts one piece less. After the last, the memory goes when the work on it has ended.
    #[inline]
    pub(crate) fn drop_piece(&self) {
        // A sole piece has nobody to race with, and the count is not read again.
        if self.is_shared() && self.pieces.fetch_sub(1, Ordering::AcqRel) > 1 {
            return;
        }
        match self.block.take() {
            Some(block) if self.records.get().is_none() => self.domain.slot().pool.give_back(block),
            block => self.release_after_work(block),
        }
    }

    fn release_after_work(&self, block: Option<Block>) {
        let (mut work, mut on_loan) = (Vec::new(), false);
        if let Some(records) = self.records.get() {
            let mut ledger = records.ledger.lock();
            _ = ledger.close_maps(self, |_| true);
            (work, on_loan) = (ledger.hazards.take_unfinished(), !ledger.loans.is_empty());
        }
        let adopted = self.adopted.take();
        if on_loan || !self.domain.device().link.is_loaded() {
            // A forgotten guard's stream may use the memory still, or a fork has ended its driver.
            return std::mem::forget((block, adopted));
        }

        let pool = &self.domain.slot().pool;
        match block {
            Some(block) if work.is_empty() => pool.give_back(block),
            Some(block) => pool.give_back_after(block, &work),
            None if work.is_empty() => drop(adopted),
            None => {
                let adopted = Arc::new(adopted);
                for mark in work {
                    let adopted = adopted.clone();
                    mark.when_done(Box::new(move || drop(adopted)));
                }
            }
        }
    }
}
