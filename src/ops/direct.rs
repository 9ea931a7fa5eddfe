//! Copies and fills by the host's own cores. Every region here is resident.

use std::slice;

use super::region::{Region, RegionCopy};
use crate::{
    cpu::{HUGE_PAGE, Stores, bytes, copiers, pages},
    device::Tuning,
    layout::{Layout, Strip},
};

/// Large enough that two threads seldom fault on one huge page, and small enough to share evenly.
pub(super) fn piece_for(total: usize, tuning: &Tuning) -> usize {
    (total / (4 * copiers::threads()))
        .min((32 * tuning.piece).min(HUGE_PAGE))
        .max(tuning.piece.div_ceil(4))
}

fn stores_for(total: usize, tuning: &Tuning) -> Stores {
    if total >= tuning.streaming_from { Stores::Streaming } else { Stores::Cached }
}

/// Copies on this thread.
pub(super) fn copy_piece(copy: &RegionCopy<'_>, stores: Stores) {
    let ([dst, src], window) = (copy.ends().map(|end| end.pointer()), copy.window());
    let is_grid = matches!(copy.window().layout, Layout::Grid(_));
    window.for_each_strip(|Strip { at, step, width, count }| {
        let (to, from) = (dst.wrapping_add(at[0]), src.wrapping_add(at[1]).cast_const());
        // SAFETY: the strip lies within both regions, and only a flat copy can overlap itself.
        unsafe {
            match is_grid {
                true => bytes::copy_rows((to, step[0]), (from, step[1]), width, count, stores),
                false => stores.copy(to, from, width),
            }
        }
    });
    stores.finish();
}

/// Copies all of the source to the start of the destination, on this thread.
pub(super) fn copy_run(ends: [Region<'_>; 2]) {
    copy_piece(&RegionCopy::run(ends, ends[1].len()), Stores::Cached);
}

/// Copies on as many threads as that is worth.
pub(super) fn copy(copy: &RegionCopy<'_>, tuning: &Tuning) {
    match copy.window().cost() < tuning.parallel_from || is_shift(copy) {
        true => copy_piece(copy, Stores::Cached),
        false => copy_in_parallel(copy, stores_for_copy(copy, tuning), tuning),
    }
}

/// Whether the copy overlaps itself, so that its pieces cannot go in any order.
pub(super) fn is_shift(copy: &RegionCopy<'_>) -> bool {
    let [dst, src] = copy.ends().map(|end| end.place.address());
    copy.window().is_flat() && dst.abs_diff(src) < copy.len()
}

pub(super) fn stores_for_copy(copy: &RegionCopy<'_>, tuning: &Tuning) -> Stores {
    // A short run's first and last lines are read in any case, which is most of its cost.
    let has_long_runs = copy.window().mean_run() >= tuning.streaming_from.min(4096);
    if has_long_runs { stores_for(copy.len(), tuning) } else { Stores::Cached }
}

/// The ends must not overlap.
pub(super) fn copy_in_parallel(copy: &RegionCopy<'_>, stores: Stores, tuning: &Tuning) {
    let cost = copy.window().cost();
    let (threads, piece) =
        (tuning.threads_for(cost), copy.window().piece(piece_for(cost, tuning), cost));
    if threads == 1 {
        copy_piece(copy, stores);
        return copiers::note_job_end();
    }
    copiers::for_each_piece(threads, copy.len(), piece, |part| {
        copy_piece(&copy.part(part), stores)
    });
}

/// Repeats `pattern` over the region, on this thread.
pub(super) fn fill_piece(dst: Region<'_>, pattern: &[u8]) {
    repeat(dst, pattern, 0, Stores::Cached);
}

fn repeat(dst: Region<'_>, tile: &[u8], phase: usize, stores: Stores) {
    // SAFETY: the region is this thread's to write.
    stores.repeat(unsafe { slice::from_raw_parts_mut(dst.pointer(), dst.len()) }, tile, phase);
}

/// Faults in a region that is about to be overwritten. A fault inside a system call would lock the
/// process's whole memory map, and so hold up every allocation.
pub(super) fn touch(dst: Region<'_>) {
    (0..dst.len()).step_by(4096).for_each(|at| fill_piece(dst.slice(at..at + 1), &[0]));
}

/// As [`touch`], on all cores. Each takes whole huge pages, since a fault on one holds up the others.
pub(super) fn prefault(dst: Region<'_>) {
    let (lead_in, threads) = (dst.place.address() % HUGE_PAGE, pages::threads_to_fault(dst.len()));
    copiers::for_each_piece(threads, lead_in + dst.len(), HUGE_PAGE, |page| {
        touch(dst.slice(page.start.saturating_sub(lead_in)..page.end - lead_in));
    });
}

pub(super) fn fill(dst: Region<'_>, pattern: &[u8], tuning: &Tuning) {
    // A fill loads nothing, so threads make up for their waking only at twice a copy's size.
    let threads = || tuning.threads_for(dst.len() / 2);
    if dst.len() / 2 < tuning.parallel_from || threads() == 1 {
        return fill_piece(dst, pattern);
    }
    // A whole number of patterns and of cache lines, which stays in the nearest cache.
    const TILE: usize = 16 << 10;
    let whole_lines = if pattern.len() <= 256 { 64 } else { 1 };
    let repeated = pattern.repeat((TILE / pattern.len()).next_multiple_of(whole_lines));
    let stores = stores_for(dst.len(), tuning);
    let is_memset = pattern.len() == 1 && stores == Stores::Cached;
    let tile = if repeated.is_empty() || is_memset { pattern } else { &repeated };
    copiers::for_each_piece(threads(), dst.len(), piece_for(dst.len(), tuning), |range| {
        repeat(dst.slice(range.clone()), tile, range.start % tile.len(), stores);
    });
}
