//! What an access to one allocation must settle first.

use std::ops::Range;

use super::{Access, Allocation, Claim, Loan, Zero, hazards::Hazards, ranges::Ranges};
use crate::Result;

/// Past these, the rest is zeroed at once, so that later accesses find nothing pending.
const MOST_UNZEROED_RANGES: usize = 16;
const MOST_SMALL_VISITS: u8 = 64;
const SMALL: usize = 4096;

pub(super) const EVERYTHING: Range<usize> = 0..usize::MAX;

pub(super) struct OpenMap {
    pub(super) range: Range<usize>,
    pub(super) address: usize,
    pub(super) writable: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// Bytes that must read as zero, and hold something else. No work is in flight on them.
    unzeroed: Ranges<()>,
    small_visits: u8,
    pub(super) hazards: Hazards,
    /// The driver's maps, which only the sole piece of an allocation opens.
    pub(super) maps: Vec<OpenMap>,
    pub(super) loans: Vec<Loan>,
}

impl Ledger {
    /// The `stale` bytes are yet to be zeroed.
    pub(super) fn new(stale: Range<usize>) -> Self {
        let unzeroed = if stale.is_empty() { Ranges::default() } else { Ranges::of(stale, ()) };
        Self { unzeroed, ..Self::default() }
    }

    /// Whether there is nothing but work in flight.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.unzeroed.is_empty() && self.maps.is_empty() && self.loans.is_empty()
    }

    /// Ends what forgotten guards left open, and zeroes what the claim must see as zero.
    /// A claim that is `unmarked` ends with its call, and shares no range that takes turns.
    pub(super) fn prepare_for(
        &mut self,
        claim: &Claim<'_>,
        unmarked: bool,
        zero: Zero,
    ) -> Result<()> {
        // A guard borrows the only piece, so a map that bars this access was forgotten.
        self.close_maps(claim.allocation, |map| claim.access.excludes_others() || map.writable)?;
        while let Some(index) = self.loans.iter().position(|loan| loan.bars(claim)) {
            self.loans[index].timeline.drain_adopted()?;
            self.loans.swap_remove(index);
        }
        self.zero_for(claim, unmarked, zero)
    }

    fn zero_for(
        &mut self,
        &Claim { allocation, ref range, access }: &Claim<'_>,
        unmarked: bool,
        zero: Zero,
    ) -> Result<()> {
        if access == Access::Overwrite {
            // Should the write fail, the range is spoiled, so its stale bytes stay unseen.
            self.unzeroed.remove(range);
        }
        self.small_visits = self.small_visits.saturating_add(u8::from(range.len() < SMALL));
        // Zeroing later would be a second writer beside a reader, or beside work in flight.
        let outlived = !(unmarked && access == Access::Overwrite);
        let all = (allocation.one_range && outlived)
            || self.small_visits > MOST_SMALL_VISITS
            || self.unzeroed.len() > MOST_UNZEROED_RANGES;
        let wanted = if all { &EVERYTHING } else { range };
        while let Some((gap, ())) = self.unzeroed.first_within(wanted) {
            // A failure fails the access, so nothing is in flight when the next one tries again.
            let mark = zero(allocation, gap.clone())?;
            self.unzeroed.remove(&gap);
            if let Some(mark) = mark {
                self.hazards.record(allocation.ordered_as(gap), true, &mark);
            }
        }
        Ok(())
    }

    /// `which` must pick only maps whose guards are gone.
    pub(super) fn close_maps(
        &mut self,
        allocation: &Allocation,
        mut which: impl FnMut(&OpenMap) -> bool,
    ) -> Result<()> {
        let (link, mut outcome) = (&allocation.domain.device().link, Ok(()));
        for map in self.maps.extract_if(.., |map| which(map)).filter(|_| link.is_loaded()) {
            // SAFETY: no guard uses the map. A failure loses the device, so no read can miss it.
            let unmapped =
                unsafe { link.unmap(allocation.place.add(map.range.start), map.address) };
            outcome = outcome.and(unmapped);
        }
        outcome
    }
}
