//! What an access to one allocation must settle first.
#![forbid(unsafe_code)]

use std::ops::Range;

use rangemap::RangeSet;

use super::{Access, Claim, Loan, Zero, tracker::Tracker};
use crate::{Result, base::Generation, schedule::DriverMap};

/// After this many accesses the rest is zeroed at once, so that later ones find nothing pending.
const MAX_SMALL_ACCESSES: u8 = 64;
const SMALL: usize = 4096;

pub(super) const EVERYTHING: Range<usize> = 0..usize::MAX;

/// The driver's map of an allocation. Readers share one map of all of it, and a writer is alone.
pub(super) struct OpenMap {
    pub(super) driver: DriverMap,
    pub(super) writable: bool,
    pub(super) guards: usize,
}

pub(super) struct AccessState {
    /// Bytes that must read as zero, and hold something else. No work is in flight on them.
    unzeroed: RangeSet<usize>,
    small_accesses: u8,
    generation: Generation,
    pub(super) tracker: Tracker,
    /// Only the sole piece of an allocation opens one.
    pub(super) map: Option<OpenMap>,
    pub(super) loans: Vec<Loan>,
}

impl AccessState {
    /// The `stale` bytes are yet to be zeroed.
    pub(super) fn new(stale: Range<usize>) -> Self {
        Self {
            unzeroed: Some(stale).filter(|stale| !stale.is_empty()).into_iter().collect(),
            small_accesses: 0,
            generation: Generation::current(),
            tracker: Tracker::default(),
            map: None,
            loans: Vec::new(),
        }
    }

    /// In a forked child, drops the parent's queued work that changes no byte of the user's.
    pub(super) fn follow_fork(&mut self) {
        if !self.generation.is_current() {
            self.generation = Generation::current();
            self.unzeroed.extend(self.tracker.drop_inherited());
        }
    }

    /// Whether nothing is pending.
    pub(super) fn is_settled(&self) -> bool {
        self.tracker.is_empty()
            && self.unzeroed.is_empty()
            && self.map.is_none()
            && self.loans.is_empty()
    }

    /// Ends what forgotten guards left open, and zeroes what the claim must see as zero.
    /// An `untracked` claim ends with its call, and no other piece can be in use meanwhile.
    pub(super) fn prepare_for(
        &mut self,
        claim: &Claim<'_>,
        untracked: bool,
        zero: Zero,
    ) -> Result<()> {
        // A guard borrows the only piece, so a map that conflicts with this access was forgotten.
        let forgotten = self.map.take_if(|map| claim.access.is_exclusive() || map.writable);
        forgotten.map_or(Ok(()), |map| map.driver.close())?;
        while let Some(index) = self.loans.iter().position(|loan| loan.conflicts_with(claim)) {
            self.loans[index].timeline.drain_adopted()?;
            self.loans.swap_remove(index);
        }
        if self.unzeroed.is_empty() { Ok(()) } else { self.zero_for(claim, untracked, zero) }
    }

    fn zero_for(&mut self, claim: &Claim<'_>, untracked: bool, zero: Zero) -> Result<()> {
        let Claim { allocation, range, .. } = claim;
        let covers_range = claim.access == Access::Overwrite && claim.runs.is_none();
        if covers_range {
            // If the write fails, it spoils the range, so the stale bytes stay hidden.
            self.unzeroed.remove(range.clone());
        }
        self.small_accesses = self.small_accesses.saturating_add(u8::from(range.len() < SMALL));
        // Where an allocation counts as one range, later zeroing would race with this access.
        let is_last_chance = allocation.one_range && !(untracked && covers_range);
        let all = is_last_chance || self.small_accesses > MAX_SMALL_ACCESSES;
        let wanted = if all { &EVERYTHING } else { range };
        while let Some(stale) = { self.unzeroed.overlapping(wanted).next() } {
            let gap = stale.start.max(wanted.start)..stale.end.min(wanted.end);
            // A failure fails the access, so nothing is in flight when the next one tries again.
            let point = zero(allocation, gap.clone())?;
            self.unzeroed.remove(gap.clone());
            if let Some(point) = point {
                self.tracker.zero(allocation.ordered_as(gap), &point);
            }
        }
        Ok(())
    }
}
