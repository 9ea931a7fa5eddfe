//! Launching the helper kernels. The values here match the structs of `backends/kernels/helpers.c`.
//!
//! The device must have its helpers, and its kernels must reach every end.

use super::{chunks, copy_run};
use crate::{
    Result,
    base::Place,
    device::Device,
    driver::{Command, Helper},
    layout::{Axis, Grid, Layout, Window},
    ops::region::{Region, RegionCopy},
    schedule::Recorder,
};

pub(super) const LONGEST_PATTERN: usize = 256;
const WORD: usize = 16;
/// Keeps a launch's thread numbers within 32 bits.
const MAX_THREADS: usize = 1 << 30;
/// A table then fills 2 MiB of scratch memory.
const TABLE_ENTRIES: usize = (2 << 20) / 24;

/// Whether launches take the shapes that suit a CPU: few threads, each with a long stretch. An
/// integrated GPU shares RAM too, but needs as many threads as a card.
fn is_cpu(device: &Device) -> bool {
    device.tuning.shares_ram && !device.info().is_gpu
}

fn launch<'a>(
    kernel: Helper,
    memory: &'a [Place],
    values: &'a [u64],
    threads: usize,
) -> Command<'a> {
    Command::Helper { kernel, memory, values, groups: threads.div_ceil(Helper::GROUP).max(1) }
}

/// The region is at most 1 GiB, and the pattern at most [`LONGEST_PATTERN`].
pub(super) fn fill(recorder: &mut Recorder<'_>, dst: Region<'_>, pattern: &[u8]) -> Result<()> {
    let (len, period) = (dst.len(), pattern.len());
    let period_in_words = period >> period.trailing_zeros().min(WORD.ilog2());
    let (stride, rounds) = match is_cpu(dst.device) {
        // A CPU runs a group's threads one after another, so each should store a long stretch.
        true => (period_in_words, 256),
        // Enough threads to fill a large card, and beyond that, more stores for each one's set-up.
        false => (period_in_words * Helper::GROUP, (len / WORD / (1 << 17)).clamp(1, 32)),
    };
    let mut values = [0u64; 5 + 35];
    values[..5].copy_from_slice(&[dst.place.offset, len, period, stride, rounds].map(|v| v as u64));
    let repeated = bytemuck::cast_slice_mut::<u64, u8>(&mut values[5..]);
    repeated.iter_mut().zip(pattern.iter().cycle()).for_each(|(slot, byte)| *slot = *byte);
    let threads = (len / WORD).div_ceil(stride * rounds) * stride;
    // SAFETY: the kernel writes `len` bytes from the place, which are the region.
    unsafe { recorder.submit(launch(Helper::Fill, &[dst.place], &values, threads), false) }
}

/// A flat copy.
pub(super) fn copy(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
) -> Result<()> {
    let [dst, src] = copy.ends().map(|end| end.place);
    let values = [dst.offset, src.offset, copy.len()].map(|v| v as u64);
    let threads = if is_cpu(device) { 1 } else { (copy.len() / WORD).min(MAX_THREADS) };
    // SAFETY: the kernel copies exactly the run, with any number of threads.
    unsafe { recorder.submit(launch(Helper::Copy, &[dst, src], &values, threads), false) }
}

/// How many threads share a run, as a power of two. A CPU's threads gain nothing by sharing.
fn lane_bits(device: &Device, window: &Window<'_>, max: u32) -> u32 {
    let run = window.mean_run();
    // Few runs leave a card idle, so a run's odd bytes get a thread each, and are fetched together.
    let lanes = match window.layout.runs() <= 4096 {
        _ if is_cpu(device) => 1,
        true => (2 * run / WORD).max((2 * run).min(2 * WORD)),
        false => (run / (2 * WORD)).max(run.min(4)),
    };
    lanes.max(1).ilog2().min(max)
}

/// Returns `false`, having done nothing, if there is no room for a batch's table.
pub(super) fn copy_shape(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
) -> Result<bool> {
    match copy.window().layout {
        Layout::Grid(grid) if grid.axes.len() <= 2 => {
            copy_rect(recorder, device, copy, Grid::clone(grid)).map(|()| true)
        }
        _ => copy_parts(recorder, device, copy),
    }
}

fn copy_rect(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
    mut grid: Grid,
) -> Result<()> {
    let (mut ends, window) = (copy.ends().map(|end| end.place), copy.window());
    if let Some(role) = window.packed {
        grid.pack(role);
        ends[role as usize] = ends[role as usize].add(window.range.start.wrapping_neg());
    }
    let (width, rows) = (grid.width, grid.axes[0]);
    let slices = grid.axes.get(1).copied().unwrap_or(Axis { count: 1, stride: [0; 2] });
    let bits = lane_bits(device, window, 16);
    let rows_at_once = (MAX_THREADS >> bits) - 1;
    for chunk in chunks(window.len(), width.saturating_mul(rows_at_once), false) {
        let (start, end) = (window.range.start + chunk.start, window.range.start + chunk.end);
        let [dst, src] = [0, 1].map(|i| [ends[i].offset, rows.stride[i], slices.stride[i]]);
        let values = [dst, src, [width, rows.count, start / width], [start, end, bits as usize]];
        let values = values.map(|three| three.map(|v| v as u64));
        let threads = (end.div_ceil(width) - start / width) << bits;
        // SAFETY: the kernel clips each row to `start..end`, which is within the window.
        unsafe {
            recorder.submit(launch(Helper::CopyRect, &ends, values.as_flattened(), threads), false)
        }?;
    }
    Ok(())
}

fn copy_parts(recorder: &mut Recorder<'_>, device: &Device, copy: &RegionCopy<'_>) -> Result<bool> {
    type Entry = [u64; 3];
    let bits = lane_bits(device, copy.window(), Helper::GROUP.ilog2());
    // Long parts are cut, so that none keeps its few threads busy long after the rest.
    let longest = 1 << if is_cpu(device) { 20 } else { bits + (16 * WORD).ilog2() };
    // A bound that needs no pass over the runs.
    let max_entries = |copy: &RegionCopy<'_>| copy.window().max_runs() + copy.len() / longest;
    let capacity = max_entries(copy).min(TABLE_ENTRIES);
    let Some(on_device) = recorder.device_scratch(device, capacity * size_of::<Entry>()) else {
        return Ok(false);
    };
    // Each table takes the runs of as many bytes as are sure to fit in it.
    let mut done = 0;
    while done < copy.len() {
        let mut part = copy.part(done..copy.len());
        while max_entries(&part) > capacity {
            part = copy.part(done..done + part.len().div_ceil(2));
        }
        let mut table = recorder.host_scratch(device, on_device.len())?;
        let (first, mut count) = (table.pointer().cast::<Entry>(), 0);
        let [dst, src] = part.ends().map(|end| end.place);
        part.window().for_each_run(
            #[inline(always)]
            |[mut to, mut from], mut left| {
                while left > 0 {
                    let step = left.min(longest);
                    let entry = [dst.add(to).offset, src.add(from).offset, step];
                    // SAFETY: the table is aligned scratch memory, with room for `max_entries`.
                    unsafe { first.add(count).write(entry.map(|v| v as u64)) };
                    (to, from, left, count) =
                        (to.wrapping_add(step), from.wrapping_add(step), left - step, count + 1);
                }
            },
        );
        // A kernel fetches a short table across the link sooner than a command could bring it.
        let len = count * size_of::<Entry>();
        if len > device.tuning.small_up_to / 4 || !table.is_reached_by_kernels_of(device) {
            copy_run(recorder, device, &RegionCopy::run([on_device, table], len), false)?;
            table = on_device;
        }
        let values = [table.place.offset, count, bits as usize].map(|v| v as u64);
        let memory = [dst, src, table.place];
        // SAFETY: the entries are runs of the window.
        unsafe {
            recorder.submit(launch(Helper::CopyParts, &memory, &values, count << bits), false)
        }?;
        done += part.len();
    }
    Ok(true)
}
