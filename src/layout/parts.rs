//! A batch of runs at arbitrary offsets.

use std::{collections::BinaryHeap, mem::replace, ops::Range};

use super::{Layout, Role, Strip};
use crate::{Error, Result, cpu::pages};

#[derive(Clone, Copy)]
pub(crate) struct Part {
    /// By [`Role`].
    pub(crate) at: [usize; 2],
    pub(crate) len: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    at: [usize; 2],
    /// Where the run ends in packed order.
    end: usize,
}

pub(crate) struct Parts {
    entries: Vec<Entry>,
    spans: [Range<usize>; 2],
    dense: [bool; 2],
}

impl Parts {
    /// Drops empty parts and merges neighbours. Where destinations may overlap, the later wins.
    #[inline]
    pub(crate) fn layout(
        parts: impl ExactSizeIterator<Item = Result<Part>>,
        may_overlap: bool,
    ) -> Result<(Layout, [usize; 2])> {
        let mut all = Self::gather(parts)?;
        if may_overlap && !all.is_in_order() && !all.is_surely_disjoint() {
            all = Self::gather(all.without_overlaps()?.into_iter().map(Ok))?;
        }
        Ok(match all.entries[..] {
            [] => (Layout::Flat(0), [0; 2]),
            [Entry { at, end }] => (Layout::Flat(end), at),
            _ => (Layout::Parts(Box::new(all)), [0; 2]),
        })
    }

    /// One short pass: a batch of small parts is bound by this loop.
    #[inline]
    fn gather(parts: impl ExactSizeIterator<Item = Result<Part>>) -> Result<Self> {
        let mut entries = pages::reserve::<Entry>(parts.len())?;
        let (mut low, mut high) = ([usize::MAX; 2], [0; 2]);
        // No part starts where this one ends, since none is empty.
        let (mut total, mut last_ends) = (0usize, [usize::MAX; 2]);
        for part in parts {
            let Part { at, len } = part?;
            if len == 0 {
                continue;
            }
            let overflow = || Error::invalid("the batch's total size overflows");
            total = total.checked_add(len).ok_or_else(overflow)?;
            let continues = last_ends[0] == at[0] && last_ends[1] == at[1];
            last_ends = [at[0] + len, at[1] + len];
            for end in 0..2 {
                (low[end], high[end]) = (low[end].min(at[end]), high[end].max(last_ends[end]));
            }
            match entries.last_mut().filter(|_| continues) {
                Some(last) => last.end = total,
                None => entries.push(Entry { at, end: total }),
            }
        }
        let spans = [0, 1].map(|end| low[end]..high[end]);
        let dense = [0, 1].map(|end| {
            let follows =
                |pair: &[Entry]| pair[1].at[end] == entries[0].at[end].wrapping_add(pair[0].end);
            entries.windows(2).all(follows)
        });
        Ok(Self { entries, spans, dense })
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.entries.last().map_or(0, |last| last.end)
    }

    #[inline]
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.entries[before].end)
    }

    #[inline]
    fn part(&self, index: usize) -> Part {
        let Entry { at, end } = self.entries[index];
        Part { at, len: end - self.start(index) }
    }

    #[inline]
    fn destinations(&self) -> impl Iterator<Item = Range<usize>> {
        let mut packed = 0;
        let run = move |&Entry { at: [dst, _], end }: &Entry| {
            dst..dst + (end - replace(&mut packed, end))
        };
        self.entries.iter().map(run)
    }

    /// Whether the destinations all rise or all fall, which keeps them apart.
    fn is_in_order(&self) -> bool {
        let (mut floor, mut ceiling) = (0, usize::MAX);
        self.destinations().all(|run| replace(&mut floor, run.end) <= run.start)
            || self.destinations().all(|run| run.end <= replace(&mut ceiling, run.start))
    }

    /// A linear-time proof by a bitmap, which spares most batches a sort.
    fn is_surely_disjoint(&self) -> bool {
        let count = self.len();
        // Coarse cells can only see overlaps that are not there, which the sort then clears up.
        let span = self.span(Role::Dst);
        let coarsest_needed = (span.len() / count.saturating_mul(256)).next_power_of_two();
        let grain = self.entries.iter().fold(0, |grain, entry| grain | entry.at[0] | entry.end);
        let cell_bits = grain.trailing_zeros().max(coarsest_needed.ilog2());
        let Ok(mut cells) = pages::zeroed::<u64>((span.len() >> cell_bits) / 64 + 1) else {
            return false;
        };
        self.destinations().all(|run| {
            let [first, last] = [run.start, run.end - 1].map(|at| (at - span.start) >> cell_bits);
            let mut mark = |word: usize, mask: u64| {
                let marked = cells[word] | mask;
                replace(&mut cells[word], marked) & mask == 0
            };
            let mut mask = u64::MAX << (first % 64);
            (first / 64..last / 64).all(|word| mark(word, replace(&mut mask, u64::MAX)))
                && mark(last / 64, mask & u64::MAX >> (63 - last % 64))
        })
    }

    /// Sweeps the destination in rising order, giving each stretch to the latest part over it.
    fn without_overlaps(&self) -> Result<Vec<Part>> {
        let mut by_start = pages::reserve::<(usize, usize)>(self.len())?;
        by_start.extend(self.entries.iter().enumerate().map(|(index, entry)| (entry.at[0], index)));
        by_start.sort_unstable_by_key(|&(start, _)| start);

        let mut disjoint = pages::reserve(2 * self.len())?;
        let mut open = BinaryHeap::<usize>::new();
        for (position, &(mut at, index)) in by_start.iter().enumerate() {
            open.push(index);
            let next = by_start.get(position + 1).map_or(usize::MAX, |&(start, _)| start);
            while let Some(&latest) = open.peek().filter(|_| at < next) {
                let Part { at: [dst, src], len } = self.part(latest);
                let end = (dst + len).min(next);
                if end > at {
                    disjoint.push(Part { at: [at, src + (at - dst)], len: end - at });
                    at = end;
                }
                if dst + len <= at {
                    open.pop();
                }
            }
        }
        Ok(disjoint)
    }

    /// The run that holds a byte of the packed order.
    pub(super) fn index_at(&self, packed: usize) -> usize {
        self.entries.partition_point(|entry| entry.end <= packed)
    }

    pub(super) fn span(&self, role: Role) -> Range<usize> {
        self.spans[role as usize].clone()
    }

    pub(super) fn dense(&self, role: Role) -> Option<usize> {
        self.dense[role as usize].then_some(self.spans[role as usize].start)
    }

    pub(super) fn pack(&mut self, role: Role) {
        let mut start = 0;
        for entry in &mut self.entries {
            entry.at[role as usize] = replace(&mut start, entry.end);
        }
        (self.spans[role as usize], self.dense[role as usize]) = (0..start, true);
    }

    /// Gives `each` the runs within a range of the packed order. The `packed` end is counted from
    /// that range's start.
    #[inline(always)]
    pub(super) fn for_each_strip(
        &self,
        (range, packed): (Range<usize>, Option<Role>),
        mut each: impl FnMut(Strip),
    ) {
        let (first, last) = (self.index_at(range.start), self.index_at(range.end - 1));
        let (mut start, mut skip) = (range.start, range.start - self.start(first));
        for &Entry { at, end } in &self.entries[first..=last] {
            let (done, end) = (start - range.start, end.min(range.end));
            let at = match packed {
                Some(Role::Dst) => [done, at[1] + skip],
                Some(Role::Src) => [at[0] + skip, done],
                None => [at[0] + skip, at[1] + skip],
            };
            each(Strip::single(at, end - start));
            (start, skip) = (end, 0);
        }
    }
}
