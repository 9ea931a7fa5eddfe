//! Rects and batches on a device: by the driver's rect call, by a kernel, or as a list of runs.
#![forbid(unsafe_code)]

use super::{chunks, copy_run, kernels, kernels_reach};
use crate::{
    Result,
    device::Device,
    driver::Command,
    layout::{Layout, Role, Strip},
    ops::{
        plan::FEW_ROWS,
        region::{Location, RegionCopy},
    },
    schedule::Recorder,
};

/// Bounds the list of one command.
const MAX_STRIPS: usize = 1 << 14;

/// Whether the layout is a plain 2D rect that the driver's own call takes.
pub(in crate::ops) fn driver_takes_rows(
    ends: [Location<'_>; 2],
    device: &Device,
    layout: &Layout,
) -> bool {
    let Layout::Grid(grid) = layout else { return false };
    let [axis] = grid.axes[..] else { return false };
    let [dst, src] = ends.map(|end| end.place_for(device).kind);
    let [to, from] = axis.stride;
    // Within one buffer, OpenCL wants equal pitches, and drivers agree on what overlaps only for
    // rows that stay within theirs.
    let are_columns =
        || to == from && ends.iter().all(|end| end.place.offset % to + grid.width <= to);
    to.min(from) >= grid.width
        && to.max(from).cast_signed() > 0
        && (ends[0].is_resident() || ends[0].distance_from(&ends[1]).is_none() || are_columns())
        && device.connection.driver().copies_rows(dst, src, to.max(from))
}

pub(super) fn copy(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
) -> Result<()> {
    let (ends, window, tuning) = (copy.locations(), copy.window(), &device.tuning);
    let (runs, is_small) = (window.layout.runs(), window.len() <= tuning.small_up_to);
    let driver_is_best = runs <= FEW_ROWS || tuning.shares_ram;
    if driver_is_best && copy_rows(recorder, device, copy)? {
        return Ok(());
    }
    let on_card = !tuning.shares_ram && !ends.iter().any(Location::is_resident);
    // One launch is quicker than even two commands, unless it has much to fetch across the link.
    let is_one_launch = on_card || (is_small && !tuning.shares_ram && kernels_reach(device, &ends));
    if is_one_launch || (runs > tuning.few_runs && window.mean_run() < tuning.long_run) {
        // Across the link, a kernel loses nothing by storing whole lines, since nothing waits for
        // them, nor by loading a narrow rect, whose rows it takes longer to place than to fetch.
        let loses_nothing = match window.layout {
            _ if ends[0].is_resident() => window.mean_run() >= 64,
            Layout::Grid(grid) => grid.width <= 64,
            _ => false,
        };
        let in_place = (is_small || loses_nothing) && kernels_reach(device, &ends);
        if !in_place && device.has_helpers() && copy_packed(recorder, device, copy)? {
            return Ok(());
        }
        if kernels_reach(device, &ends) && kernels::copy_shape(recorder, device, copy)? {
            return Ok(());
        }
    }
    if !copy_rows(recorder, device, copy)? && !copy_runs(recorder, device, copy)? {
        copy.try_for_each_run(|run| copy_run(recorder, device, run, false))?;
    }
    Ok(())
}

/// Uses the driver's own rect copy, if the window is whole rows that it takes. Says whether it did.
fn copy_rows(recorder: &mut Recorder<'_>, device: &Device, copy: &RegionCopy<'_>) -> Result<bool> {
    let (ends, window, width) = (copy.locations(), copy.window(), copy.window().mean_run());
    let mut command = None;
    if driver_takes_rows(ends, device, window.layout)
        && window.range.start.is_multiple_of(width)
        && window.len().is_multiple_of(width)
    {
        window.for_each_strip(|strip| {
            let [dst, src] =
                [0, 1].map(|i| (ends[i].place_for(device).add(strip.at[i]), strip.step[i]));
            command = Some(Command::CopyRows { dst, src, width, rows: strip.count });
        });
    }
    // Whole rows on one axis are one strip.
    command.map_or(Ok(false), |it| recorder.submit_on(&copy.ends(), it, true).map(|()| true))
}

/// Gives the driver many runs in each command, if it takes that. Says whether it did.
fn copy_runs(recorder: &mut Recorder<'_>, device: &Device, copy: &RegionCopy<'_>) -> Result<bool> {
    let [dst, src] = copy.locations().map(|end| end.place_for(device));
    if !device.info().copies_runs || !device.connection.driver().copies(dst.kind, src.kind) {
        return Ok(false);
    }
    let (mut strips, mut outcome) = (Vec::new(), Ok(()));
    let mut submit = |strips: &[Strip], is_last| {
        recorder.submit_on(&copy.ends(), Command::CopyRuns { dst, src, strips }, is_last)
    };
    copy.window().for_each_strip(|strip| {
        if strips.len() == MAX_STRIPS {
            if outcome.is_ok() {
                outcome = submit(&strips, false);
            }
            strips.clear();
        }
        strips.push(strip);
    });
    outcome?;
    submit(&strips, true).map(|()| true)
}

/// If the host's end is dense, sends it across the link whole, to or from scratch memory, where a
/// kernel sorts it. Says whether it did.
fn copy_packed(
    recorder: &mut Recorder<'_>,
    device: &Device,
    copy: &RegionCopy<'_>,
) -> Result<bool> {
    let is_dense_on_host =
        |role| copy.ends()[role as usize].is_resident() && copy.window().dense(role).is_some();
    let (applies, size) = ([Role::Dst, Role::Src].map(is_dense_on_host), device.tuning.bounce);
    let via =
        applies.contains(&true).then(|| recorder.device_scratch(device, copy.len().min(size)));
    let Some(via) = via.flatten() else { return Ok(false) };
    for half in chunks(copy.len(), via.len(), false).flat_map(|chunk| copy.part(chunk).via(via)) {
        if half.window().is_flat() || !kernels::copy_shape(recorder, device, &half)? {
            half.try_for_each_run(|run| copy_run(recorder, device, run, false))?;
        }
    }
    Ok(true)
}
