//! Which bytes of a source go where in a destination.
//!
//! Every layout is a sequence of runs. Laid end to end they form the *packed* order, by which a
//! transfer is cut into pieces and chunks.
//!
//! This layer is geometry alone, and touches no memory. It uses `base` and `cpu`.

#![forbid(unsafe_code)]

mod grid;
mod parts;

use std::ops::Range;

pub(crate) use grid::{Axis, Grid};
pub(crate) use parts::{Part, Parts};

/// Starting a run costs a cache miss, which takes as long as copying this many bytes.
pub(crate) const RUN_COST: usize = 128;

/// One of a copy's two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Dst = 0,
    Src = 1,
}

impl Role {
    pub(crate) fn other(self) -> Self {
        if self == Role::Dst { Role::Src } else { Role::Dst }
    }

    /// A pair by role, from this end's value and the other's.
    pub(crate) fn pair<T>(self, own: T, other: T) -> [T; 2] {
        if self == Role::Dst { [own, other] } else { [other, own] }
    }
}

/// `count` runs of `width` bytes. Pairs are by [`Role`], and offsets wrap.
#[derive(Clone, Copy)]
pub(crate) struct Strip {
    pub(crate) at: [usize; 2],
    pub(crate) step: [usize; 2],
    pub(crate) width: usize,
    pub(crate) count: usize,
}

impl Strip {
    pub(crate) fn single(at: [usize; 2], width: usize) -> Self {
        Self { at, step: [0; 2], width, count: 1 }
    }
}

/// No two runs overlap in the destination.
pub(crate) enum Layout {
    Flat(usize),
    Grid(Box<Grid>),
    Parts(Box<Parts>),
}

impl Layout {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Layout::Flat(len) => *len,
            Layout::Grid(grid) => grid.width * grid.rows(),
            Layout::Parts(parts) => parts.bytes(),
        }
    }

    pub(crate) fn runs(&self) -> usize {
        match self {
            Layout::Flat(_) => 1,
            Layout::Grid(grid) => grid.rows(),
            Layout::Parts(parts) => parts.len(),
        }
    }

    /// The bounding range of one end, whose strides are not negative.
    pub(crate) fn span(&self, role: Role) -> Range<usize> {
        match self {
            Layout::Flat(len) => 0..*len,
            Layout::Grid(grid) => 0..grid.span(role),
            Layout::Parts(parts) => parts.span(role),
        }
    }

    /// Where one end starts, if it lies in packed order with no gaps.
    pub(crate) fn dense(&self, role: Role) -> Option<usize> {
        match self {
            Layout::Flat(_) => Some(0),
            Layout::Grid(grid) => grid.is_dense(role).then_some(0),
            Layout::Parts(parts) => parts.dense(role),
        }
    }

    /// Makes one end dense from offset 0.
    pub(crate) fn pack(&mut self, role: Role) {
        match self {
            Layout::Flat(_) => {}
            Layout::Grid(grid) => grid.pack(role),
            Layout::Parts(parts) => parts.pack(role),
        }
    }

    pub(crate) fn whole(&self) -> Window<'_> {
        Window { layout: self, range: 0..self.bytes(), packed: None }
    }
}

/// A range of a layout's packed order, which is not empty.
#[derive(Clone)]
pub(crate) struct Window<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) range: Range<usize>,
    /// An end that is replaced by a buffer which holds just this range, packed.
    pub(crate) packed: Option<Role>,
}

impl Window<'_> {
    /// One run of `len` bytes.
    pub(crate) fn flat(len: usize) -> Self {
        static ENDLESS: Layout = Layout::Flat(usize::MAX);
        Self { layout: &ENDLESS, range: 0..len, packed: None }
    }

    pub(crate) fn is_flat(&self) -> bool {
        matches!(self.layout, Layout::Flat(_))
    }

    pub(crate) fn mean_run(&self) -> usize {
        if self.is_flat() { self.len() } else { self.layout.bytes() / self.layout.runs() }
    }

    /// The length of a flat copy that takes one thread as long.
    pub(crate) fn cost(&self) -> usize {
        let starts = if self.is_flat() { 0 } else { self.len() / self.mean_run() };
        self.len().saturating_add(starts.saturating_mul(RUN_COST))
    }

    /// The bytes that take one thread about as long as `flat` bytes in one run, if the whole window
    /// takes as long as `cost` bytes. A power of two.
    pub(crate) fn piece(&self, flat: usize, cost: usize) -> usize {
        let mut per_byte = (cost / self.len()).max(1);
        if let Layout::Grid(grid) = self.layout {
            // Rows that lie close together share their cache misses.
            let pitches = grid.axes[0].stride.map(|pitch| pitch.cast_signed().unsigned_abs());
            per_byte = per_byte.min(pitches[0].max(pitches[1]).div_ceil(grid.width).max(1));
        }
        1 << (flat / per_byte).max(1).ilog2()
    }

    /// A range that bounds one end, whose strides are not negative.
    pub(crate) fn span(&self, role: Role) -> Range<usize> {
        self.dense(role).map_or_else(|| self.layout.span(role), |start| start..start + self.len())
    }

    pub(crate) fn len(&self) -> usize {
        self.range.end - self.range.start
    }

    /// The other end must not be packed already.
    pub(crate) fn packing(&self, role: Role) -> Self {
        debug_assert_ne!(self.packed, Some(role.other()));
        Self { packed: Some(role), ..self.clone() }
    }

    /// A part of this window, counted from its start, and how far to move each end for it.
    pub(crate) fn part(&self, within: Range<usize>) -> (Self, [usize; 2]) {
        assert!(within.start < within.end && within.end <= self.len());
        let range = self.range.start + within.start..self.range.start + within.end;
        let moved = self.packed.map_or([0; 2], |role| role.pair(within.start, 0));
        (Self { range, ..self.clone() }, moved)
    }

    /// Where one end of the window starts, if it has no gaps.
    pub(crate) fn dense(&self, role: Role) -> Option<usize> {
        if self.packed == Some(role) {
            return Some(0);
        }
        Some(self.layout.dense(role)? + self.range.start)
    }

    /// Where both ends start, if the window is one flat copy.
    pub(crate) fn as_run(&self) -> Option<[usize; 2]> {
        Some([self.dense(Role::Dst)?, self.dense(Role::Src)?])
    }

    #[inline]
    pub(crate) fn for_each_strip(&self, mut each: impl FnMut(Strip)) {
        if let Some(at) = self.as_run() {
            return each(Strip::single(at, self.len()));
        }
        match self.layout {
            Layout::Flat(_) => {}
            Layout::Grid(grid) => {
                let mut done = 0;
                grid.for_each_strip(self.range.clone(), |mut strip| {
                    if let Some(role) = self.packed {
                        (strip.at[role as usize], strip.step[role as usize]) = (done, strip.width);
                    }
                    each(strip);
                    done += strip.width * strip.count;
                });
            }
            Layout::Parts(parts) => parts.for_each_strip((self.range.clone(), self.packed), each),
        }
    }

    /// How many runs the window touches, or one more.
    pub(crate) fn max_runs(&self) -> usize {
        match self.layout {
            Layout::Flat(_) => 1,
            Layout::Grid(grid) => self.len().div_ceil(grid.width) + 1,
            Layout::Parts(parts) => {
                parts.index_at(self.range.end - 1) - parts.index_at(self.range.start) + 1
            }
        }
    }

    #[inline]
    pub(crate) fn for_each_run(&self, mut each: impl FnMut([usize; 2], usize)) {
        self.for_each_strip(
            #[inline(always)]
            |Strip { mut at, step, width, count }| {
                for _ in 0..count {
                    each(at, width);
                    at = [at[0].wrapping_add(step[0]), at[1].wrapping_add(step[1])];
                }
            },
        );
    }
}
