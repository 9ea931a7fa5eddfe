//! Rows of one width, at regular strides along any number of axes.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Layout, Role, Strip};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) count: usize,
    /// By [`Role`]. Strides wrap, so a large one stands for a negative one.
    pub(crate) stride: [usize; 2],
}

#[derive(Clone)]
pub(crate) struct Grid {
    pub(crate) width: usize,
    /// Innermost first. There is at least one, and each counts two or more.
    pub(crate) axes: SmallVec<[Axis; 2]>,
}

impl Grid {
    /// Merges the axes that continue one another at both ends. The total size must fit a `usize`.
    pub(crate) fn layout(mut width: usize, given: impl IntoIterator<Item = Axis>) -> Layout {
        let mut axes = SmallVec::<[Axis; 2]>::new();
        for axis in given {
            match axes.last_mut() {
                _ if axis.count == 0 || width == 0 => return Layout::Flat(0),
                _ if axis.count == 1 => {}
                None if axis.stride == [width; 2] => width *= axis.count,
                Some(inner) if axis.stride == inner.stride.map(|s| s.wrapping_mul(inner.count)) => {
                    inner.count *= axis.count;
                }
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            Layout::Flat(width)
        } else {
            Layout::Grid(Box::new(Self { width, axes }))
        }
    }

    pub(crate) fn rows(&self) -> usize {
        self.axes.iter().map(|axis| axis.count).product()
    }

    pub(super) fn span(&self, role: Role) -> usize {
        let reach = |axis: &Axis| (axis.count - 1) * axis.stride[role as usize];
        self.width + self.axes.iter().map(reach).sum::<usize>()
    }

    pub(super) fn is_dense(&self, role: Role) -> bool {
        let inner =
            |size, axis: &Axis| (axis.stride[role as usize] == size).then(|| size * axis.count);
        self.axes.iter().try_fold(self.width, inner).is_some()
    }

    pub(crate) fn pack(&mut self, role: Role) {
        let mut size = self.width;
        for axis in &mut self.axes {
            axis.stride[role as usize] = size;
            size *= axis.count;
        }
    }

    pub(crate) fn start_of(&self, mut row: usize) -> [usize; 2] {
        let mut at = [0usize; 2];
        for Axis { count, stride } in &self.axes {
            at = [0, 1].map(|end| at[end].wrapping_add(stride[end].wrapping_mul(row % count)));
            row /= count;
        }
        at
    }

    pub(super) fn for_each_strip(
        &self,
        Range { mut start, end }: Range<usize>,
        mut each: impl FnMut(Strip),
    ) {
        let (width, inner) = (self.width, self.axes[0]);
        while start < end {
            let (row, skip) = (start / width, start % width);
            let at = self.start_of(row).map(|at| at.wrapping_add(skip));
            let whole_rows = if skip == 0 { (end - start) / width } else { 0 };
            let strip = match whole_rows.min(inner.count - row % inner.count) {
                0 => Strip::single(at, (width - skip).min(end - start)),
                count => Strip { at, step: inner.stride, width, count },
            };
            start += strip.width * strip.count;
            each(strip);
        }
    }
}
