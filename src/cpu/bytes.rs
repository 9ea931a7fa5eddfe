//! One thread's copies and fills.
//!
//! Each `unsafe` function requires that its pointers are valid for the lengths given.

use std::ptr;

/// Whether stores go through the cache. Bypassing it saves reading each line before writing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// The storing thread must call [`Stores::finish`] before anything else touches the bytes.
    Streaming,
}

impl Stores {
    /// As `memmove`: the ranges may overlap.
    #[inline]
    pub(crate) unsafe fn copy(self, dst: *mut u8, src: *const u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        let is_apart = || dst.addr().abs_diff(src.addr()) >= len;
        // SAFETY: the caller's condition. Each guard gives the length and features that its copy needs.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                _ if len >= 2048 && is_apart() && x86::aliases(dst, src, self) => {
                    x86::backwards(dst, src, len);
                }
                #[cfg(target_arch = "x86_64")]
                Stores::Streaming
                    if len >= 4 * x86::LINE && is_apart() && is_x86_feature_detected!("avx") =>
                {
                    x86::stream(dst, src, len);
                }
                _ => ptr::copy(src, dst, len),
            }
        }
    }

    #[inline]
    pub(crate) fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Stores::Streaming {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }

    /// As `copy_from_slice`.
    #[inline]
    fn copy_slice(self, dst: &mut [u8], src: &[u8]) {
        assert_eq!(dst.len(), src.len());
        // SAFETY: the slices have one length, and one is exclusive.
        unsafe { self.copy(dst.as_mut_ptr(), src.as_ptr(), src.len()) }
    }

    /// Writes `tile` over and over, starting `phase` bytes into it.
    #[inline]
    pub(crate) fn repeat(self, dst: &mut [u8], tile: &[u8], phase: usize) {
        if (self, phase) == (Stores::Cached, 0) {
            return fill(dst, tile);
        }
        let (first, rest) = dst.split_at_mut(dst.len().min(tile.len() - phase));
        self.copy_slice(first, &tile[phase..][..first.len()]);
        rest.chunks_mut(tile.len()).for_each(|it| self.copy_slice(it, &tile[..it.len()]));
        self.finish();
    }
}

/// As `copy_from_slice`, but quick wherever the two lie.
#[inline]
pub(crate) fn copy_slice(dst: &mut [u8], src: &[u8]) {
    Stores::Cached.copy_slice(dst, src);
}

/// Starts to bring a line into the cache. Any address will do.
#[inline]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    _ = address;
}

/// Fills through the cache, by doubling what is written until it is worth one `memcpy` call.
#[inline]
pub(crate) fn fill(dst: &mut [u8], pattern: &[u8]) {
    if let [byte] = pattern {
        return dst.fill(*byte);
    }
    let mut done = pattern.len().min(dst.len());
    dst[..done].copy_from_slice(&pattern[..done]);
    let mut seed = done;
    while done < dst.len() {
        let (written, rest) = dst.split_at_mut(done);
        let step = seed.min(rest.len());
        copy_slice(&mut rest[..step], &written[..step]);
        done += step;
        if seed < 8 << 10 {
            seed = done;
        }
    }
}

/// Copies `count` rows of `width` bytes. The steps wrap, so they may stand for negative ones.
pub(crate) unsafe fn copy_rows(
    (mut dst, dst_step): (*mut u8, usize),
    (mut src, src_step): (*const u8, usize),
    width: usize,
    count: usize,
    stores: Stores,
) {
    // A width that is known when compiling turns the copy into a load and a store.
    macro_rules! rows {
        ($stores:expr, $width:expr $(, $before_each:expr)?) => {
            for _ in 0..count {
                $($before_each(src);)?
                // SAFETY: the caller's condition holds for each row.
                unsafe { $stores.copy(dst, src, $width) };
                (dst, src) = (dst.wrapping_add(dst_step), src.wrapping_add(src_step));
            }
        };
    }
    match width {
        1 => rows!(Stores::Cached, 1),
        2 => rows!(Stores::Cached, 2),
        4 => rows!(Stores::Cached, 4),
        8 => rows!(Stores::Cached, 8),
        16 => rows!(Stores::Cached, 16),
        32 => rows!(Stores::Cached, 32),
        64 => rows!(Stores::Cached, 64),
        // Hardware prefetchers do not follow a jump to the next row.
        _ if stores == Stores::Streaming && (width + 64..1 << 29).contains(&src_step) => {
            rows!(stores, width, |src: *const u8| {
                let later = src.wrapping_add(4 * src_step);
                (0..width.min(1024)).step_by(64).for_each(|at| prefetch(later.wrapping_add(at)));
            })
        }
        _ => rows!(stores, width),
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::{arch::x86_64::*, ptr};

    pub(super) const LINE: usize = 64;

    /// Whether a forward copy would be slow, because `dst` is a few bytes past `src` modulo some size.
    #[inline]
    pub(super) fn aliases(dst: *mut u8, src: *const u8, stores: super::Stores) -> bool {
        let past = dst.addr().wrapping_sub(src.addr());
        // Intel's cores take a load for a repeat of a recent store if their physical addresses
        // agree modulo 1 MiB, as they do in huge pages. That leaves a third of the speed.
        let over_stores = || (1..8 * LINE).contains(&(past % (1 << 20)));
        // On AMD's Zen 3, `memcpy` keeps a tenth of its speed just past a page. Only AMD has SSE4a.
        let is_prone = || is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("ermsb");
        let string_copy =
            || stores == super::Stores::Cached && (1..32).contains(&(past % 4096)) && is_prone();
        (over_stores() || string_copy()) && is_x86_feature_detected!("avx")
    }

    /// `len` must be at least a line, and the ranges must not overlap.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn backwards(dst: *mut u8, src: *const u8, len: usize) {
        let mut left = len - (dst.addr() + len) % LINE;
        // SAFETY: the tail, the lines and the head cover `len` exactly, and the lines are aligned
        // in `dst`. Volatile stores keep the loop from being turned back into a `memcpy`.
        unsafe {
            ptr::copy_nonoverlapping(src.add(left), dst.add(left), len - left);
            while left >= 2 * LINE {
                left -= 2 * LINE;
                let (to, from) = (dst.add(left).cast::<__m256i>(), src.add(left).cast::<__m256i>());
                let parts = [3, 2, 1, 0].map(|part| (part, from.add(part).read_unaligned()));
                parts.into_iter().for_each(|(part, value)| to.add(part).write_volatile(value));
            }
            ptr::copy_nonoverlapping(src, dst, left);
        }
    }

    /// `len` must be at least a line, and the ranges must not overlap.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn stream(dst: *mut u8, src: *const u8, len: usize) {
        let head = dst.addr().wrapping_neg() % LINE;
        let tail = head + (len - head) / LINE * LINE;
        // SAFETY: the head, the lines and the tail cover `len` exactly, and the lines are aligned
        // in `dst`.
        unsafe {
            ptr::copy_nonoverlapping(src, dst, head);
            for at in (head..tail).step_by(LINE) {
                // Hardware prefetchers stop at each page's end.
                if at + 4096 < tail {
                    super::prefetch(src.wrapping_add(at + 4096));
                }
                for half in [at, at + LINE / 2] {
                    let value = _mm256_loadu_si256(src.add(half).cast());
                    _mm256_stream_si256(dst.add(half).cast(), value);
                }
            }
            ptr::copy_nonoverlapping(src.add(tail), dst.add(tail), len - tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_to_just_past_a_page_or_a_mebibyte_is_exact() {
        let original: Vec<u8> = (0..=250).cycle().take(2 << 20).collect();
        let mebibyte = [(0, 1, 4096), (5, 63, 4099), (64, 64, 70_001), (3, 511, 8191)];
        for (from, past, len) in mebibyte.into_iter().chain([(0, 4097, 2048), (7, 4127, 2111)]) {
            let (mut bytes, mut expected) = (original.clone(), original.clone());
            let to = from + (1 << 20) + past;
            expected.copy_within(from..from + len, to);
            let (src, dst) = bytes.split_at_mut(to);
            copy_slice(&mut dst[..len], &src[from..][..len]);
            assert!(bytes == expected, "{len} bytes from {from} to {to}");
        }
    }
}
