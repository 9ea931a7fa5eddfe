//! Size classes: steps of 64 bytes to 512, then eight to each doubling.

#![forbid(unsafe_code)]

#[inline]
fn step_bits(len: usize) -> u32 {
    ((len - 1) | 512).ilog2() - 3
}

/// The size of the class of `len`, which is not zero.
pub(super) fn round_up(len: usize) -> usize {
    len.checked_next_multiple_of(1 << step_bits(len)).unwrap_or(len)
}

/// The number of the class of `len`, which is not zero.
#[inline]
pub(super) fn class_of(len: usize) -> usize {
    let bits = step_bits(len);
    (bits as usize - 6) * 8 + ((len - 1) >> bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_wastes_an_eighth_at_most_and_keeps_the_class() {
        let edges =
            (6..40).flat_map(|bits| (8..16).map(move |eighths| (1usize << bits) / 8 * eighths));
        for len in edges.flat_map(|edge| [edge - 1, edge, edge + 1]).chain(1..2000) {
            let size = round_up(len);
            assert!(size >= len && size - len <= (len / 8).max(63), "{len} became {size}");
            assert_eq!(class_of(size), class_of(len));
            assert_eq!(class_of(size + 1), class_of(len) + 1);
        }
    }
}
