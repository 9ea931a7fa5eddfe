//! One allocation, and all that the gate remembers about it.

use std::{ops::Range, sync::Arc};

use super::{Access, Claim, Dependencies, Loan, Zero, hazards::Hazards, ranges::Ranges};
use crate::{
    Domain, Error, Result,
    driver::{HostAccess, MapMode, Memory, Place},
    pool::Block,
    queue::Mark,
    sync::{
        Mutex,
        atomic::{AtomicU8, AtomicUsize, Ordering},
    },
};

/// Past these, the rest is zeroed at once, so that later accesses find nothing pending.
const MOST_UNZEROED_RANGES: usize = 16;
const MOST_SMALL_VISITS: u8 = 64;
const SMALL: usize = 4096;

const LEDGER_BUSY: u8 = 1;
const SPOILED: u8 = 2;

const EVERYTHING: Range<usize> = 0..usize::MAX;

/// Where the memory goes when the last piece is dropped.
pub(crate) enum Backing {
    Pooled(Block),
    /// Somebody else's, which dropping gives back to them.
    Adopted(Memory),
}

struct OpenMap {
    range: Range<usize>,
    address: usize,
    writable: bool,
}

#[derive(Default)]
struct Ledger {
    backing: Option<Backing>,
    /// Bytes that must read as zero, and hold something else. No work is in flight on them.
    unzeroed: Ranges<()>,
    small_visits: u8,
    hazards: Hazards,
    /// The driver's maps, which only the sole piece of an allocation opens.
    maps: Vec<OpenMap>,
    loans: Vec<Arc<Loan>>,
}

/// Outlives its memory where queued work holds it; the pool keeps the memory until that ends.
pub(crate) struct Allocation {
    pub(crate) domain: Domain,
    pub(crate) place: Place,
    pub(crate) capacity: usize,
    pub(crate) alignment: usize,
    /// Accesses shorter than this are plain loads and stores, when nothing is pending.
    quick_below: usize,
    one_range: bool,
    pieces: AtomicUsize,
    attention: AtomicU8,
    ledger: Mutex<Ledger>,
    /// Apart from the ledger, since it changes when work runs, not when it is queued.
    spoiled: Mutex<Option<Box<Ranges<Error>>>>,
}

impl Allocation {
    /// Has one piece. Its first `stale` bytes are yet to be zeroed.
    #[inline]
    pub(crate) fn new(
        domain: &Domain,
        backing: Option<Backing>,
        (place, capacity, alignment): (Place, usize, usize),
        stale: usize,
    ) -> Arc<Self> {
        let resident = domain.info().host == HostAccess::Resident;
        let unzeroed = if stale > 0 { Ranges::of(0..stale, ()) } else { Ranges::default() };
        Arc::new(Self {
            domain: domain.clone(),
            place,
            capacity,
            alignment,
            quick_below: if resident {
                domain.device().tuning.parallel_from.min(capacity + 1)
            } else {
                0
            },
            one_range: domain.info().one_range,
            pieces: AtomicUsize::new(1),
            attention: AtomicU8::new(if stale > 0 { LEDGER_BUSY } else { 0 }),
            ledger: Mutex::new(Ledger { backing, unzeroed, ..Ledger::default() }),
            spoiled: Mutex::default(),
        })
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

    pub(crate) fn is_shared(&self) -> bool {
        self.pieces.load(Ordering::Acquire) > 1
    }

    /// Whether pieces that are otherwise independent must not be used at the same time.
    #[inline]
    pub(crate) fn takes_turns(&self) -> bool {
        self.one_range && self.is_shared()
    }

    pub(super) fn admit(
        self: &Arc<Self>,
        claim: &Claim<'_>,
        mark: Option<&Mark>,
        zero: Zero,
        after: &mut Dependencies,
    ) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let exclusive = claim.access.excludes_others();
        // A guard borrows the only piece, so a map that bars this access was forgotten.
        self.close_maps(&mut ledger, |map| exclusive || map.writable)?;
        while let Some(index) = ledger.loans.iter().position(|loan| loan.bars(claim)) {
            (ledger.loans[index].recall)()?;
            ledger.loans.swap_remove(index);
        }
        let zeroed = self.zero_for(&mut ledger, claim, zero);
        ledger.hazards.admit(self.ordered_as(claim.range.clone()), exclusive, mark, after);
        self.update_attention(&ledger);
        zeroed
    }

    fn ordered_as(&self, range: Range<usize>) -> Range<usize> {
        if self.one_range { EVERYTHING } else { range }
    }

    fn zero_for(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        claim: &Claim<'_>,
        zero: Zero,
    ) -> Result<()> {
        if ledger.unzeroed.is_empty() {
            return Ok(());
        }
        if claim.access == Access::Overwrite {
            // Should the write fail, the range is spoiled, so its stale bytes stay unseen.
            ledger.unzeroed.remove(&claim.range);
        }
        ledger.small_visits =
            ledger.small_visits.saturating_add(u8::from(claim.range.len() < SMALL));
        let all = self.one_range
            || ledger.small_visits > MOST_SMALL_VISITS
            || ledger.unzeroed.len() > MOST_UNZEROED_RANGES;
        let wanted = if all { &EVERYTHING } else { &claim.range };
        while let Some((gap, ())) = ledger.unzeroed.first_within(wanted) {
            // A failure fails the access, so nothing is in flight when the next one tries again.
            let mark = zero(self, gap.clone())?;
            ledger.unzeroed.remove(&gap);
            if let Some(mark) = mark {
                ledger.hazards.record(self.ordered_as(gap), true, &mark);
            }
        }
        Ok(())
    }

    #[inline]
    fn update_attention(&self, ledger: &Ledger) {
        let idle = ledger.unzeroed.is_empty()
            && ledger.hazards.is_empty()
            && ledger.maps.is_empty()
            && ledger.loans.is_empty();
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
                self.spoiled.lock().as_ref().and_then(|all| all.first_within(range))
        {
            return Err(error.clone());
        }
        Ok(())
    }

    #[cold]
    pub(crate) fn spoil(&self, range: &Range<usize>, error: &Error) {
        let mut spoiled = self.spoiled.lock();
        spoiled.get_or_insert_default().insert(range.clone(), error.clone());
        self.set_attention(SPOILED, true);
    }

    #[inline]
    pub(super) fn unspoil(&self, range: &Range<usize>) {
        if self.has_spoiled_ranges()
            && let Some(spoiled) = self.spoiled.lock().as_mut()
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
        let mut ledger = self.ledger.lock();
        ledger.maps.push(OpenMap { range, address, writable: mode != MapMode::Read });
        self.update_attention(&ledger);
        Ok(address)
    }

    /// Ends one map at `address`, which its guard no longer uses.
    pub(crate) unsafe fn close_map(&self, address: usize) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let mut found = false;
        let closed = self.close_maps(&mut ledger, |map| {
            map.address == address && !std::mem::replace(&mut found, true)
        });
        self.update_attention(&ledger);
        closed
    }

    #[inline]
    fn close_maps(
        &self,
        ledger: &mut Ledger,
        mut which: impl FnMut(&OpenMap) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        if !ledger.maps.is_empty() {
            let link = &self.domain.device().link;
            for map in ledger.maps.extract_if(.., |map| which(map)).filter(|_| link.is_loaded()) {
                // SAFETY: the callers pick only maps whose guards are gone. A failure loses the
                // device, so no later read can miss it.
                outcome = outcome
                    .and(unsafe { link.unmap(self.place.add(map.range.start), map.address) });
            }
        }
        outcome
    }

    /// Notes a range that has passed the gate, and that a guard now lends to a foreign stream.
    #[cfg(feature = "cuda")]
    pub(crate) fn open_loan(&self, loan: Arc<Loan>) {
        let mut ledger = self.ledger.lock();
        ledger.loans.push(loan);
        self.update_attention(&ledger);
    }

    /// The caller goes on to put the foreign work through the gate.
    #[cfg(feature = "cuda")]
    pub(crate) fn close_loan(&self, loan: &Arc<Loan>) {
        self.ledger.lock().loans.retain(|open| !Arc::ptr_eq(open, loan));
    }

    /// Takes back adopted memory whose owner is an `O`. The caller holds the only piece, has passed
    /// the gate to have all of it to itself, and uses it no more.
    pub(crate) unsafe fn take_owner<O: 'static>(&self) -> Option<O> {
        let is_one = |backing: &mut Backing| matches!(backing, Backing::Adopted(memory) if memory.owner.is::<O>());
        match self.ledger.lock().backing.take_if(is_one)? {
            Backing::Adopted(memory) => memory.owner.downcast().ok().map(|owner| *owner),
            Backing::Pooled(_) => None,
        }
    }

    /// Counts one more piece. The caller holds a piece exclusively, so no guard of it is alive.
    pub(crate) fn add_piece(&self) -> Result<()> {
        let mut ledger = self.ledger.lock();
        self.close_maps(&mut ledger, |_| true)?;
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
        let mut ledger = self.ledger.lock();
        _ = self.close_maps(&mut ledger, |_| true);
        if !ledger.loans.is_empty() {
            // A guard was forgotten, so its stream may use the memory still. Dropping never blocks.
            return std::mem::forget(ledger.backing.take());
        }
        let backing = ledger.backing.take();
        let work = if ledger.hazards.is_empty() {
            Dependencies::new()
        } else {
            ledger.hazards.take_unfinished()
        };
        drop(ledger);

        match backing {
            Some(Backing::Pooled(block)) if work.is_empty() => {
                self.domain.slot().pool.give_back(block)
            }
            Some(Backing::Pooled(block)) => self.domain.slot().pool.give_back_after(block, &work),
            Some(Backing::Adopted(memory)) if !self.domain.device().link.is_loaded() => {
                std::mem::forget(memory)
            }
            Some(Backing::Adopted(memory)) => {
                let memory = Arc::new(memory);
                for mark in work {
                    let memory = memory.clone();
                    mark.when_done(Box::new(move || drop(memory)));
                }
            }
            None => {}
        }
    }
}
