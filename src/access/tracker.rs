//! The queued reads and writes of one allocation, by range.
//!
//! An access takes logarithmic time on average, because it removes or covers each range it visits.

#![forbid(unsafe_code)]

use std::ops::Range;

use rangemap::RangeMap;
use smallvec::SmallVec;

use crate::schedule::{Dependencies, SyncPoint};

/// The latest operation on a range.
#[derive(Clone, PartialEq, Eq)]
struct Use {
    point: SyncPoint,
    is_zeroing: bool,
}

#[derive(Default)]
struct Uses(RangeMap<usize, Use>);

impl Uses {
    fn insert(&mut self, range: Range<usize>, point: &SyncPoint, is_zeroing: bool) {
        self.0.insert(range, Use { point: point.clone(), is_zeroing });
    }

    /// Adds the unfinished work on `range` to `after`, and forgets the finished work. Work from the
    /// queue of `own` is left out, because that queue already orders it.
    fn collect(&mut self, range: &Range<usize>, own: Option<&SyncPoint>, after: &mut Dependencies) {
        let mut finished = SmallVec::<[_; 2]>::new();
        for (held, Use { point: earlier, .. }) in self.0.overlapping(range) {
            if earlier.is_done() {
                finished.push(held.clone());
            } else if !own.is_some_and(|own| own.shares_queue(earlier)) {
                earlier.merge_into(after);
            }
        }
        finished.into_iter().for_each(|held| self.0.remove(held));
    }

    fn is_of(&self, point: &SyncPoint) -> bool {
        self.0.first_range_value().is_some_and(|(_, first)| point.shares_queue(&first.point))
    }
}

#[derive(Default)]
pub(super) struct Tracker {
    writes: Uses,
    /// For each queue, the ranges that it has read since they were last written. None is empty.
    reads: Vec<Uses>,
    calls_since_sweep: usize,
}

impl Tracker {
    pub(super) fn is_empty(&self) -> bool {
        self.writes.0.is_empty() && self.reads.is_empty()
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Uses> {
        std::iter::once(&mut self.writes).chain(&mut self.reads)
    }

    /// Adds the work that an access must wait for to `after`, and records it if it has a `point`.
    /// From then on a recorded write stands for all that it waits for.
    pub(super) fn access(
        &mut self,
        range: Range<usize>,
        writes: bool,
        point: Option<&SyncPoint>,
        after: &mut Dependencies,
    ) {
        match point {
            Some(point) if !writes => {
                let known = self.reads.iter().position(|reads| reads.is_of(point));
                let mut own = known.map(|index| self.reads.swap_remove(index)).unwrap_or_default();
                // The queue's earlier reads have already waited for the writes under them.
                own.0.gaps(&range).for_each(|gap| self.writes.collect(&gap, Some(point), after));
                own.insert(range, point, false);
                self.reads.push(own);
            }
            Some(point) => {
                self.all().for_each(|uses| uses.collect(&range, Some(point), after));
                self.reads.iter_mut().for_each(|reads| reads.0.remove(range.clone()));
                self.writes.insert(range, point, false);
            }
            None if writes => self.all().for_each(|uses| uses.collect(&range, None, after)),
            None => self.writes.collect(&range, None, after),
        }
        self.tidy();
    }

    /// Records the deferred zeroing of a range that has no other work on it.
    pub(super) fn zero(&mut self, range: Range<usize>, point: &SyncPoint) {
        self.writes.insert(range, point, true);
    }

    /// Forgets finished work now and then, at a cost that is constant for each call on average.
    fn tidy(&mut self) {
        self.calls_since_sweep += 1;
        if 2 * self.calls_since_sweep >= self.all().map(|uses| uses.0.len()).sum() {
            self.calls_since_sweep = 0;
            for Uses(uses) in
                self.all().filter(|uses| uses.0.iter().any(|(_, u)| u.point.is_done()))
            {
                *uses =
                    std::mem::take(uses).into_iter().filter(|(_, u)| !u.point.is_done()).collect();
            }
        }
        self.reads.retain(|reads| !reads.0.is_empty());
    }

    /// Forgets the reads and the zeroing that a forked child inherited, which will never run in it.
    /// Returns the ranges that are still to be zeroed.
    pub(super) fn drop_inherited(&mut self) -> Vec<Range<usize>> {
        self.reads.clear();
        let zeroing =
            self.writes.0.iter().filter(|(_, write)| write.is_zeroing && !write.point.is_done());
        let ranges: Vec<_> = zeroing.map(|(range, _)| range.clone()).collect();
        ranges.iter().for_each(|range| self.writes.0.remove(range.clone()));
        ranges
    }

    /// Empties the tracker, and returns its unfinished work, or `None` if there is no memory to list it.
    pub(super) fn take_unfinished(&mut self) -> Option<Dependencies> {
        let mut work = Dependencies::new();
        let all = self.all().flat_map(|uses| std::mem::take(&mut uses.0));
        for (_, Use { point, .. }) in all.filter(|(_, last)| !last.point.is_done()) {
            if !work.iter().any(|listed| listed.shares_queue(&point)) {
                work.try_reserve(1).ok()?;
            }
            point.merge_into(&mut work);
        }
        Some(work)
    }
}
