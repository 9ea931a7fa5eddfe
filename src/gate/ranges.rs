//! A short list of disjoint ranges, each with a value.

use std::ops::Range;

use smallvec::SmallVec;

pub(super) struct Ranges<T>(SmallVec<[(Range<usize>, T); 1]>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<T: Clone> Ranges<T> {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The entries that overlap `range`. They are sorted, so these are neighbours.
    fn overlapping(&self, range: &Range<usize>) -> Range<usize> {
        self.0.partition_point(|(held, _)| held.end <= range.start)
            ..self.0.partition_point(|(held, _)| held.start < range.end)
    }

    /// The first part of `range` that is held.
    pub(super) fn first_within(&self, range: &Range<usize>) -> Option<(Range<usize>, &T)> {
        let (held, value) = self.0[self.overlapping(range)].first()?;
        Some((held.start.max(range.start)..held.end.min(range.end), value))
    }

    /// Returns the position where `range` would now go.
    pub(super) fn remove(&mut self, range: &Range<usize>) -> usize {
        let found = self.overlapping(range);
        let mut at = found.start;
        if found.is_empty() {
            return at;
        }
        let (first, last) = (self.0[at].clone(), self.0[found.end - 1].clone());
        self.0.drain(found);
        if first.0.start < range.start {
            self.0.insert(at, (first.0.start..range.start, first.1));
            at += 1;
        }
        if last.0.end > range.end {
            self.0.insert(at, (range.end..last.0.end, last.1));
        }
        at
    }

    #[inline]
    pub(super) fn of(range: Range<usize>, value: T) -> Self {
        Self(SmallVec::from_buf([(range, value)]))
    }

    pub(super) fn insert(&mut self, range: Range<usize>, value: T) {
        let at = self.remove(&range);
        self.0.insert(at, (range, value));
    }
}
