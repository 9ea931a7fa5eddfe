//! The work in flight on an allocation, by range.

use std::{collections::BTreeMap, ops::Range};

use super::Dependencies;
use crate::queue::Mark;

#[derive(Clone, Default)]
struct Segment {
    end: usize,
    writer: Option<Mark>,
    /// Since the writer: the latest from each queue.
    readers: Vec<Mark>,
}

impl Segment {
    #[inline]
    fn marks(&self, with_readers: bool) -> impl Iterator<Item = &Mark> {
        self.writer.iter().chain(if with_readers { &self.readers[..] } else { &[] })
    }

    #[inline]
    fn add(&mut self, mark: &Mark, exclusive: bool) {
        if !exclusive {
            return mark.merge_into(&mut self.readers);
        }
        // The new work waits for the old, so it stands for it from now on.
        if !self.readers.is_empty() {
            self.readers.clear();
        }
        match &mut self.writer {
            Some(writer) => writer.clone_from(mark),
            none => *none = Some(mark.clone()),
        }
    }
}

/// Disjoint segments, by their starts.
#[derive(Default)]
pub(super) struct Hazards {
    segments: BTreeMap<usize, Segment>,
    calls_since_sweep: usize,
}

impl Hazards {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Adds the work that conflicts with an access to `after`, then records the access if it has
    /// a mark. Work from the mark's own queue is in order already.
    #[inline]
    pub(super) fn admit(
        &mut self,
        range: Range<usize>,
        exclusive: bool,
        mark: Option<&Mark>,
        after: &mut Dependencies,
    ) {
        let mut note = |segment: &Segment| {
            for earlier in segment.marks(exclusive) {
                if !earlier.is_done() && !mark.is_some_and(|mark| mark.shares_queue(earlier)) {
                    earlier.merge_into(after);
                }
            }
        };
        if let Some(mark) = mark
            && let Some(same) = self.segments.get_mut(&range.start).filter(|s| s.end == range.end)
        {
            note(same);
            return same.add(mark, exclusive);
        }
        self.overlapping(&range).for_each(note);
        self.sweep_now_and_then();
        if let Some(mark) = mark {
            self.record(range, exclusive, mark);
        }
    }

    /// Whether all unfinished work that conflicts with an access is that of `timeline`.
    #[cfg(feature = "cuda")]
    pub(super) fn are_all_of(
        &self,
        timeline: &crate::queue::Timeline,
        range: &Range<usize>,
        exclusive: bool,
    ) -> bool {
        let mut marks = self.overlapping(range).flat_map(|segment| segment.marks(exclusive));
        marks.all(|mark| mark.is_of(timeline) || mark.is_done())
    }

    #[inline]
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Segment> {
        let (start, before_end) = (range.start, self.segments.range(..range.end).rev());
        before_end.map(|(_, segment)| segment).take_while(move |segment| segment.end > start)
    }

    pub(super) fn record(&mut self, range: Range<usize>, exclusive: bool, mark: &Mark) {
        self.split_at(range.start);
        self.split_at(range.end);
        if exclusive {
            while let Some((&start, _)) = self.segments.range(range.clone()).next() {
                self.segments.remove(&start);
            }
        }
        let mut at = range.start;
        while at < range.end {
            let next =
                self.segments.range(at..range.end).next().map_or(range.end, |(&start, _)| start);
            let segment = self
                .segments
                .entry(at)
                .or_insert_with(|| Segment { end: next, ..Segment::default() });
            segment.add(mark, exclusive);
            at = segment.end;
        }
    }

    fn split_at(&mut self, at: usize) {
        if let Some((_, segment)) = self.segments.range_mut(..at).next_back()
            && segment.end > at
        {
            let tail = segment.clone();
            segment.end = at;
            self.segments.insert(at, tail);
        }
    }

    /// Forgets finished work, at a cost that is constant for each call on average.
    fn sweep_now_and_then(&mut self) {
        self.calls_since_sweep += 1;
        if self.calls_since_sweep * 4 >= self.segments.len() {
            self.calls_since_sweep = 0;
            self.segments.retain(|_, segment| !segment.marks(true).all(Mark::is_done));
        }
    }

    /// Empties the record, and returns the work in it that is not done.
    pub(super) fn take_unfinished(&mut self) -> Dependencies {
        let mut work = Dependencies::new();
        for segment in std::mem::take(&mut self.segments).values() {
            segment
                .marks(true)
                .filter(|mark| !mark.is_done())
                .for_each(|mark| mark.merge_into(&mut work));
        }
        work
    }
}
