//! Sub-allocation: cutting large allocations, or slabs, into ranges. It knows no API.
//!
//! A request gets the smallest free range that holds it, and free neighbours merge at once. Slabs
//! are kept in tiers by the size of their requests, so that a small handle which lives long never
//! holds a large slab back from the driver.

#![forbid(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

/// Every range starts at a multiple of this, which is what CUDA's own allocations promise.
pub(super) const GRANULE: usize = 256;

/// The number of a slab, and an offset in it.
pub(super) type Position = (u64, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Small,
    Medium,
    Large,
}

impl Tier {
    /// `page` is the unit in which the driver takes memory.
    pub(super) fn of(len: usize, page: usize) -> Self {
        match len {
            _ if len <= page / 2 => Tier::Small,
            _ if len <= 16 * page => Tier::Medium,
            _ => Tier::Large,
        }
    }

    /// The sizes of idle blocks that may become a slab for `len` bytes.
    pub(super) fn reuses(self, len: usize, page: usize) -> RangeInclusive<usize> {
        len..=match self {
            Tier::Small => 16 * page,
            Tier::Medium => 136 * page,
            Tier::Large => len.saturating_mul(32),
        }
    }
}

struct Slab<T> {
    memory: T,
    len: usize,
    tier: Tier,
}

/// The slabs that hold at least one range. `T` is a slab's memory.
pub(super) struct Slabs<T> {
    slabs: BTreeMap<u64, Slab<T>>,
    last_number: u64,
    /// The length of each free range.
    free: BTreeMap<Position, usize>,
    /// The same free ranges, by tier and length.
    by_length: BTreeSet<(Tier, usize, Position)>,
    /// The size of each tier's slabs.
    reserved: [usize; 3],
    free_bytes: usize,
}

impl<T> Default for Slabs<T> {
    fn default() -> Self {
        let (slabs, free, by_length) = Default::default();
        Self { slabs, last_number: 0, free, by_length, reserved: [0; 3], free_bytes: 0 }
    }
}

impl<T> Slabs<T> {
    pub(super) fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    pub(super) fn memory(&self, (slab, _): Position) -> &T {
        &self.slabs[&slab].memory
    }

    /// How large a new slab for `len` bytes should be. Slabs grow with their tier, so that driver
    /// calls stay few, and the unused part of the newest stays a small share of the whole.
    pub(super) fn next_size(&self, len: usize, page: usize) -> usize {
        let tier = Tier::of(len, page);
        let reserved = self.reserved[tier as usize];
        let (wanted, choices) = match tier {
            Tier::Small => ((reserved / 2).min(16 * page), 1),
            Tier::Medium => ((reserved / 32).clamp(8 * page, 128 * page), 8),
            Tier::Large => (len, 1),
        };
        let least = wanted.max(len).next_multiple_of(page);
        // Programs repeat their sizes, so take the size that more of this one would fill best.
        let sizes = (0..choices).map(|extra| least + extra * page);
        sizes.min_by_key(|size| size % len).unwrap_or(least)
    }

    /// Adds a slab of `slab_len` bytes, and takes its first `len`.
    pub(super) fn add(&mut self, memory: T, slab_len: usize, tier: Tier, len: usize) -> Position {
        self.last_number += 1;
        let number = self.last_number;
        self.slabs.insert(number, Slab { memory, len: slab_len, tier });
        self.reserved[tier as usize] += slab_len;
        self.list(tier, (number, len), slab_len - len);
        (number, 0)
    }

    /// Takes `len` bytes, which is not zero, if a slab of the tier has them in one piece.
    pub(super) fn take(&mut self, tier: Tier, len: usize) -> Option<Position> {
        let best = self.by_length.range((tier, len, (0, 0))..).next();
        let (_, found, start @ (number, offset)) = *best.filter(|entry| entry.0 == tier)?;
        self.unlist(tier, start);
        self.list(tier, (number, offset + len), found - len);
        Some(start)
    }

    /// Frees a range that was taken. Returns the memory of its slab if that is now empty.
    pub(super) fn give_back(
        &mut self,
        (number, mut offset): Position,
        mut len: usize,
    ) -> Option<T> {
        let Slab { tier, len: slab_len, .. } = self.slabs[&number];
        len += self.unlist(tier, (number, offset + len));
        let before = self.free.range((number, 0)..(number, offset)).next_back();
        if let Some((&(_, start), _)) = before.filter(|&(at, len)| at.1 + len == offset) {
            (offset, len) = (start, len + self.unlist(tier, (number, start)));
        }
        if len < slab_len {
            self.list(tier, (number, offset), len);
            return None;
        }
        self.reserved[tier as usize] -= slab_len;
        self.slabs.remove(&number).map(|slab| slab.memory)
    }

    fn list(&mut self, tier: Tier, start: Position, len: usize) {
        if len > 0 {
            self.free.insert(start, len);
            self.by_length.insert((tier, len, start));
            self.free_bytes += len;
        }
    }

    /// Removes the free range at `start`, and returns its length, or 0 if there is none.
    fn unlist(&mut self, tier: Tier, start: Position) -> usize {
        let Some(len) = self.free.remove(&start) else { return 0 };
        self.by_length.remove(&(tier, len, start));
        self.free_bytes -= len;
        len
    }
}

impl<T> Drop for Slabs<T> {
    /// Leaks the slabs. Each holds a range that was never given back, and so may still be in use.
    fn drop(&mut self) {
        std::mem::take(&mut self.slabs).into_values().for_each(std::mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4;

    /// Each slab's tier, and whether each of its bytes is taken.
    #[derive(Default)]
    struct Model(BTreeMap<u64, (Tier, Vec<bool>)>);

    impl Model {
        fn holes(&self) -> BTreeSet<(Tier, usize, Position)> {
            let mut holes = BTreeSet::new();
            for (&number, (tier, bytes)) in &self.0 {
                let mut offset = 0;
                for run in bytes.chunk_by(|a, b| a == b) {
                    holes.extend((!run[0]).then_some((*tier, run.len(), (number, offset))));
                    offset += run.len();
                }
            }
            holes
        }

        fn set(&mut self, (number, offset): Position, len: usize, taken: bool) {
            let bytes = &mut self.0.get_mut(&number).unwrap().1[offset..offset + len];
            assert!(bytes.iter().all(|&byte| byte != taken), "two ranges overlap");
            bytes.fill(taken);
        }
    }

    #[test]
    fn agrees_with_a_map_of_every_byte() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut slabs, mut model, mut live) = (Slabs::default(), Model::default(), Vec::new());
            for step in 0.. {
                if step < 300 && random.usize(..30) >= live.len() {
                    let longest = 2 << random.usize(..8);
                    let len = random.usize(1..=longest);
                    let tier = Tier::of(len, PAGE);
                    let best = model.holes().into_iter().find(|h| h.0 == tier && h.1 >= len);
                    let taken = slabs.take(tier, len);
                    assert_eq!(taken, best.map(|hole| hole.2), "seed {seed}");
                    let start = taken.unwrap_or_else(|| {
                        let size = slabs.next_size(len, PAGE);
                        assert!(tier.reuses(len, PAGE).contains(&size) && size % PAGE == 0);
                        let start = slabs.add(size, size, tier, len);
                        model.0.insert(start.0, (tier, vec![false; size]));
                        start
                    });
                    model.set(start, len, true);
                    live.push((start, len));
                } else if live.is_empty() {
                    break;
                } else {
                    let (start, len) = live.swap_remove(random.usize(..live.len()));
                    model.set(start, len, false);
                    let is_empty = !model.0[&start.0].1.contains(&true);
                    let emptied = is_empty.then(|| model.0.remove(&start.0).unwrap().1.len());
                    assert_eq!(slabs.give_back(start, len), emptied, "seed {seed}");
                }
                let holes = model.holes();
                assert_eq!(slabs.by_length, holes, "seed {seed}");
                assert_eq!(slabs.free.len(), holes.len());
                assert_eq!(slabs.free_bytes(), holes.iter().map(|hole| hole.1).sum::<usize>());
                let reserved: usize = model.0.values().map(|(_, bytes)| bytes.len()).sum();
                assert_eq!(slabs.reserved.iter().sum::<usize>(), reserved);
            }
            assert!(slabs.slabs.is_empty());
        }
    }

    #[test]
    fn a_thousand_equal_ranges_waste_little() {
        const PAGE: usize = 2 << 20;
        // The driver would round the first size, 1.07 MiB, up to 2.
        let others = (1..60).map(|step| ((1 << 20) + step * 524_544, 80));
        for (len, per_thousand) in [(1_122_048, 50)].into_iter().chain(others) {
            let (mut slabs, tier) = (Slabs::default(), Tier::of(len, PAGE));
            for _ in 0..1000 {
                if slabs.take(tier, len).is_none() {
                    slabs.add((), slabs.next_size(len, PAGE), tier, len);
                }
            }
            assert!(
                slabs.free_bytes() <= per_thousand * len,
                "{len}: {}",
                slabs.free_bytes() / len
            );
        }
    }
}
