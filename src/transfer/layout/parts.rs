//! A batch of runs at arbitrary offsets.

use std::{collections::BinaryHeap, ops::Range};

use super::{Layout, Role, Strip};
use crate::{Error, Result, backends::host::pages};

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
    /// Its trailing zeros are common to every destination offset and length.
    grain: usize,
}

impl Parts {
    /// Drops empty parts and merges neighbours. Where destinations may overlap, the later wins.
    pub(crate) fn layout(
        parts: impl ExactSizeIterator<Item = Result<Part>>,
        may_overlap: bool,
    ) -> Result<(Layout, [usize; 2])> {
        let mut all = Self::with_room(parts.len())?;
        for part in parts {
            all.push(part?)?;
        }
        if may_overlap && all.len() > 1 && !all.is_surely_disjoint() {
            all = all.without_overlaps()?;
        }
        Ok(match all.entries[..] {
            [] => (Layout::Flat(0), [0; 2]),
            [Entry { at, end }] => (Layout::Flat(end), at),
            _ => (Layout::Parts(Box::new(all)), [0; 2]),
        })
    }

    fn with_room(count: usize) -> Result<Self> {
        let none = || Range { start: usize::MAX, end: 0 };
        Ok(Self {
            entries: pages::reserve(count)?,
            spans: [none(), none()],
            dense: [true; 2],
            grain: 0,
        })
    }

    /// There must be room.
    #[inline(always)]
    fn push(&mut self, Part { at, len }: Part) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let count = self.entries.len();
        let end = self.bytes().checked_add(len);
        let end = end.ok_or_else(|| Error::invalid("the batch's total size overflows"))?;
        let follows = match count.checked_sub(1).map(|last| self.part(last)) {
            Some(last) => [0, 1].map(|end| last.at[end] + last.len == at[end]),
            None => [true; 2],
        };
        for role in 0..2 {
            let span = &mut self.spans[role];
            *span = span.start.min(at[role])..span.end.max(at[role] + len);
            self.dense[role] &= follows[role];
        }
        self.grain |= at[Role::Dst as usize] | len;
        match self.entries.last_mut() {
            Some(last) if follows == [true; 2] => last.end = end,
            _ => self.entries.push(Entry { at, end }),
        }
        Ok(())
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

    fn destination(&self, index: usize) -> Range<usize> {
        let Part { at: [dst, _], len } = self.part(index);
        dst..dst + len
    }

    /// Linear-time proofs, which spare most batches a sort: rising order, or a bitmap.
    fn is_surely_disjoint(&self) -> bool {
        let count = self.len();
        if (1..count).all(|index| self.destination(index - 1).end <= self.entries[index].at[0]) {
            return true;
        }
        // Coarse cells can only see overlaps that are not there, which the sort then clears up.
        let span = self.span(Role::Dst);
        let coarsest_needed = (span.len() / count.saturating_mul(256)).next_power_of_two();
        let cell_bits = self.grain.trailing_zeros().max(coarsest_needed.ilog2());
        let Ok(mut cells) = pages::zeroed::<u64>((span.len() >> cell_bits) / 64 + 1) else {
            return false;
        };
        (0..count).all(|index| {
            let Range { start, end } = self.destination(index);
            let (first, last) =
                ((start - span.start) >> cell_bits, (end - 1 - span.start) >> cell_bits);
            (first / 64..=last / 64).all(|word| {
                let from = if word == first / 64 { first % 64 } else { 0 };
                let to = if word == last / 64 { last % 64 } else { 63 };
                let mask = (u64::MAX << from) & (u64::MAX >> (63 - to));
                let free = cells[word] & mask == 0;
                cells[word] |= mask;
                free
            })
        })
    }

    /// Sweeps the destination in rising order, giving each stretch to the latest part over it.
    fn without_overlaps(&self) -> Result<Self> {
        let mut by_start = pages::reserve::<(usize, usize)>(self.len())?;
        by_start.extend(self.entries.iter().enumerate().map(|(index, entry)| (entry.at[0], index)));
        by_start.sort_unstable_by_key(|&(start, _)| start);

        let mut disjoint = Self::with_room(2 * self.len())?;
        let mut open = BinaryHeap::<usize>::new();
        for (position, &(mut at, index)) in by_start.iter().enumerate() {
            open.push(index);
            let next = by_start.get(position + 1).map_or(usize::MAX, |&(start, _)| start);
            while let Some(&latest) = open.peek().filter(|_| at < next) {
                let Part { at: [dst, src], len } = self.part(latest);
                let end = (dst + len).min(next);
                if end > at {
                    disjoint.push(Part { at: [at, src + (at - dst)], len: end - at })?;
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
            entry.at[role as usize] = std::mem::replace(&mut start, entry.end);
        }
        (self.spans[role as usize], self.dense[role as usize]) = (0..start, true);
    }

    #[inline]
    pub(super) fn for_each_strip(&self, range: Range<usize>, mut each: impl FnMut(Strip)) {
        let first = self.index_at(range.start);
        let mut start = self.start(first);
        for &Entry { at, end } in &self.entries[first..] {
            let skip = range.start.saturating_sub(start);
            each(Strip::single(at.map(|at| at + skip), end.min(range.end) - start - skip));
            if end >= range.end {
                break;
            }
            start = end;
        }
    }
}
