//! The items of a launch, and their groups.
#![forbid(unsafe_code)]

use crate::{
    Error, Result,
    driver::kernel::{Limits, Shape},
};

/// The size of the groups that are chosen for an API which cannot choose its own.
const USUAL_GROUP: usize = 256;

/// The work-items of a launch, in 1 to 3 dimensions, and perhaps the size of their groups.
///
/// It counts items (CUDA's threads), not groups (blocks). Exactly these items run, on every API.
/// A number or an array converts into a grid without a group size.
///
/// ```
/// use memdom::Grid;
///
/// assert_eq!(Grid::covering([1000, 10], [64, 4]), Grid::grouped([1024, 12], [64, 4]));
/// assert_eq!(Grid::covering(1000, 64), Grid::grouped(1024, 64));
/// assert_eq!(Grid::from(1000), Grid::from([1000]));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid(Shape);

/// The size of a grid or a group in `N` dimensions: a `[usize; N]`, or a `usize` for one dimension.
pub trait Sides<const N: usize>: Copy {
    /// The length of each side.
    fn sides(self) -> [usize; N];
}

impl<const N: usize> Sides<N> for [usize; N] {
    fn sides(self) -> Self {
        self
    }
}

impl Sides<1> for usize {
    fn sides(self) -> [usize; 1] {
        [self]
    }
}

fn padded<const N: usize>(sides: [usize; N]) -> [usize; 3] {
    const { assert!(matches!(N, 1..=3), "a grid has 1 to 3 dimensions") };
    std::array::from_fn(|axis| sides.get(axis).copied().unwrap_or(1))
}

fn product(sides: [usize; 3]) -> usize {
    sides.into_iter().fold(1, usize::saturating_mul)
}

impl<const N: usize> From<[usize; N]> for Grid {
    #[expect(clippy::cast_possible_truncation, reason = "`padded` allows 3 at most")]
    fn from(items: [usize; N]) -> Self {
        Self(Shape { dimensions: N as u32, items: padded(items), group: None })
    }
}

impl From<usize> for Grid {
    fn from(items: usize) -> Self {
        [items].into()
    }
}

impl Grid {
    /// `items` in groups of `group`, which must divide them.
    pub fn grouped<const N: usize>(items: impl Sides<N>, group: impl Sides<N>) -> Self {
        Self(Shape { group: Some(padded(group.sides())), ..Self::from(items.sides()).0 })
    }

    /// The fewest whole groups that cover `items`. The kernel must skip the surplus items.
    pub fn covering<const N: usize>(items: impl Sides<N>, group: impl Sides<N>) -> Self {
        let (items, group) = (items.sides(), group.sides());
        // Sizes that cannot be rounded are left for the launch to refuse.
        let round = |axis: usize| items[axis].checked_next_multiple_of(group[axis]);
        Self::grouped(
            std::array::from_fn::<_, N, _>(|axis| round(axis).unwrap_or(items[axis])),
            group,
        )
    }

    pub(super) fn check(self, required: Option<[usize; 3]>, limits: &Limits) -> Result<Shape> {
        let Shape { items, group, .. } = self.0;
        let refuse = |reason: String| Err(Error::invalid(reason));
        if product(items) > isize::MAX.unsigned_abs() {
            return refuse(format!("the grid {items:?} has too many items to count"));
        }
        let chosen = || (limits.needs_group && product(items) > 0).then(|| choose(items, limits));
        let Some(group) = group.or(required).or_else(chosen) else { return Ok(self.0) };
        if let Some(required) = required.filter(|&required| required != group) {
            return refuse(format!("the kernel requires groups of {required:?}, not {group:?}"));
        }
        let Limits { largest_group, longest_sides, max_groups, .. } = limits;
        if product(group) > *largest_group || (0..3).any(|axis| group[axis] > longest_sides[axis]) {
            return refuse(format!(
                "the group {group:?} is too large: the limits are {largest_group} items, \
                 and sides of {longest_sides:?}"
            ));
        }
        for axis in 0..3 {
            if items[axis].checked_rem(group[axis]) != Some(0) {
                return refuse(format!(
                    "the group {group:?} does not divide the grid {items:?}; \
                     Grid::covering rounds a grid up"
                ));
            }
            if items[axis] / group[axis] > max_groups[axis] {
                return refuse(format!(
                    "the grid {items:?} has more than {max_groups:?} groups of {group:?}"
                ));
            }
        }
        Ok(Shape { group: Some(group), ..self.0 })
    }
}

/// Chooses a group size. It must divide the grid, because the kernel may not check its bounds.
fn choose(items: [usize; 3], limits: &Limits) -> [usize; 3] {
    let mut room = USUAL_GROUP.min(limits.largest_group).max(1);
    let mut group = [1; 3];
    // An axis that would otherwise need too many groups chooses its side first.
    let crowded = |axis: &usize| items[*axis] > limits.max_groups[*axis];
    for axis in (0..3).filter(crowded).chain((0..3).filter(|axis| !crowded(axis))) {
        let (items, most) = (items[axis], room.min(limits.longest_sides[axis]).max(1));
        let whole_warps = 1 << items.trailing_zeros().min(most.ilog2());
        group[axis] = match whole_warps >= 2 * limits.preferred_multiple {
            true => whole_warps,
            false => (1..=most.min(items)).rfind(|&side| items.is_multiple_of(side)).unwrap_or(1),
        };
        room /= group[axis];
    }
    group
}

#[cfg(test)]
mod tests {
    use super::*;

    const CUDA: Limits = Limits {
        largest_group: 1024,
        longest_sides: [1024, 1024, 64],
        max_groups: [(1 << 31) - 1, 65535, 65535],
        preferred_multiple: 32,
        needs_group: true,
        ..crate::ops::launch::host::LIMITS
    };

    #[test]
    fn chosen_groups_divide_the_grid_and_fit_the_device() {
        let group = |items: [usize; 3]| Grid::from(items).check(None, &CUDA).map(|s| s.group);
        assert_eq!(group([1 << 20, 1, 1]).unwrap(), Some([256, 1, 1]));
        assert_eq!(group([1000, 1, 1]).unwrap(), Some([250, 1, 1]));
        assert_eq!(group([1009, 6, 1]).unwrap(), Some([1, 6, 1]));
        assert_eq!(group([1, 1, 512]).unwrap(), Some([1, 1, 64]));
        assert_eq!(group([256, 1 << 20, 1]).unwrap(), Some([1, 256, 1]));
        assert_eq!(group([0, 5, 1]).unwrap(), None);
        assert!(group([1, 65537, 1]).is_err());
    }
}
