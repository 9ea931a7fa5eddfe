//! Fills, flat and rect, as one operation.
#![forbid(unsafe_code)]

use std::{borrow::Cow, ops::Range, sync::Arc};

use super::{
    Cleared, Endpoint, Label, Route, Work, direct, mapped, native,
    region::{Region, RegionCopy},
};
use crate::{
    Result,
    access::{Access, Allocation, Claims, Dependencies},
    cpu::pages,
    device::Reservation,
    layout::{Axis, Grid, Layout, Role},
    schedule::{Connection, Cost, Placement, Recorder, SyncPoint, Timeline},
};

/// A shorter one takes less room than the rest of a queued fill.
const LONG_PATTERN: usize = 16;

/// Each row of the layout's destination starts with the start of the pattern.
pub(crate) struct Fill<'a> {
    operation: &'static str,
    dst: Endpoint<'static>,
    layout: Layout,
    pattern: Cow<'a, [u8]>,
    /// Counts a copy of a long pattern as staging memory.
    _reservation: Option<Reservation>,
}

impl<'a> Fill<'a> {
    /// The layout is flat or a grid, and lies within `dst`. The pattern is not empty.
    pub(crate) fn new(
        operation: &'static str,
        dst: Endpoint<'static>,
        layout: Layout,
        pattern: &'a [u8],
    ) -> Self {
        assert!(dst.fits(&layout, Role::Dst));
        let mut pattern = &pattern[..pattern.len().min(layout.whole().mean_run().max(1))];
        // A shorter pattern is one that more drivers take.
        while (2..=256).contains(&pattern.len())
            && pattern[..pattern.len() / 2] == pattern[pattern.len() / 2..]
        {
            pattern = &pattern[..pattern.len() / 2];
        }
        Self { operation, dst, layout, pattern: pattern.into(), _reservation: None }
    }

    /// Copies the pattern, for `timeline`. A long one waits for the queue if there is no room for it.
    pub(crate) fn into_owned(self, timeline: &Arc<Timeline>) -> Result<Fill<'static>> {
        let (staging, len) = (&self.dst.location().device.rings, self.pattern.len());
        let _reservation = (len > LONG_PATTERN).then(|| {
            staging.reserve(len).unwrap_or_else(|| {
                _ = timeline.latest().wait();
                staging.force_reserve(len)
            })
        });
        let mut pattern = pages::reserve(len).map_err(|error| self.with_site(error))?;
        pattern.extend_from_slice(&self.pattern);
        let Self { operation, dst, layout, .. } = self;
        Ok(Fill { operation, dst, layout, pattern: pattern.into(), _reservation })
    }

    fn is_by_host(&self) -> bool {
        let dst = self.dst.location();
        let (tuning, len) = (&dst.device.tuning, self.layout.bytes());
        // Only a driver's one-byte fill keeps up with the host's stores.
        let from = if self.pattern.len() == 1 {
            tuning.map_from
        } else {
            tuning.map_from.min(2 * tuning.kernel_from)
        };
        let gains_by_mapping = self.layout.runs() > tuning.few_runs || len >= from;
        dst.is_resident() || (dst.maps_freely() && gains_by_mapping)
    }

    /// The copies that spread a filled first row over the rest, each with its distance from that.
    fn spreads(&self) -> impl Iterator<Item = (usize, Layout)> {
        let (width, axes) = match &self.layout {
            Layout::Grid(grid) => (grid.width, &grid.axes[..]),
            _ => (0, &[][..]),
        };
        axes.iter().enumerate().map(move |(index, axis)| {
            let from_first_row = |axis: &Axis, count| Axis { count, stride: [axis.stride[0], 0] };
            let inner = axes[..index].iter().map(|axis| from_first_row(axis, axis.count));
            (
                axis.stride[0],
                Grid::layout(width, inner.chain([from_first_row(axis, axis.count - 1)])),
            )
        })
    }

    fn by_host(&self, dst: Region<'_>) {
        let (tuning, window) = (&self.dst.location().device.tuning, self.layout.whole());
        let (width, pattern) = (window.mean_run(), self.pattern.as_ref());
        // Past a cache line, setting a row is quicker than copying one.
        if pattern.len() == 1 && width > 64 && window.cost() < tuning.parallel_from {
            return window
                .for_each_run(|[at, _], len| direct::fill_piece(dst.slice(at..at + len), pattern));
        }
        direct::fill(dst.slice(0..width), pattern, tuning);
        for (distance, layout) in self.spreads() {
            direct::copy(&RegionCopy::new([dst.skip(distance), dst], layout.whole()), tuning);
        }
    }
}

impl Work for Fill<'_> {
    fn label(&self) -> Option<Label<'_>> {
        let domain = self.dst.domain().filter(|_| !self.operation.is_empty())?;
        Some(Label { operation: self.operation, domain, bytes: self.layout.bytes() })
    }

    fn claims(&self) -> Claims<'_> {
        let access = if self.operation.is_empty() { Access::Zero } else { Access::Overwrite };
        self.dst.claim((&self.layout, Role::Dst), access).into_iter().collect()
    }

    fn route(&self) -> Route {
        if self.is_by_host() { Route::Direct } else { Route::Native }
    }

    fn placement(&self, connection: &Connection) -> Placement {
        let dst = self.dst.location();
        let cost = dst.device.tuning.cost_class(self.layout.whole().cost(), !dst.is_resident());
        match self.is_by_host() {
            false if self.dst.belongs_to(connection) => Placement::Stream(cost, None),
            true if cost == Cost::Small && dst.is_resident() => Placement::Caller,
            _ => Placement::Worker,
        }
    }

    fn submit(&self, cleared: Cleared<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
        let (dst, pattern) = (self.dst.region(cleared), self.pattern.as_ref());
        let Layout::Grid(grid) = &self.layout else {
            return native::fill(recorder, dst.slice(0..self.layout.bytes()), pattern);
        };
        let (device, width, rows) = (dst.device, grid.width, grid.rows());
        let row = |index| dst.skip(grid.start_of(index)[0]).slice(0..width);
        recorder.in_a_row(|recorder| {
            if rows <= device.tuning.few_runs {
                return (0..rows).try_for_each(|index| native::fill(recorder, row(index), pattern));
            }
            native::fill(recorder, row(0), pattern)?;
            self.spreads().try_for_each(|(distance, layout)| {
                native::copy(
                    recorder,
                    device,
                    &RegionCopy::new([dst.skip(distance), dst], layout.whole()),
                )
            })
        })
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        let dst = self.dst.region(cleared);
        if !self.is_by_host() {
            return Recorder::run(&dst.device.connection, |recorder| {
                self.submit(cleared, recorder)
            });
        }
        mapped::with_maps([(dst, Role::Dst)], &self.layout.whole(), |[dst]| {
            self.by_host(dst);
            Ok(())
        })
    }
}

/// It has no name of its own: its errors name the operation that needed it.
fn zeroing(allocation: &Arc<Allocation>, range: Range<usize>) -> Fill<'static> {
    let dst = Endpoint::of_range(allocation, range.clone());
    Fill::new("", dst, Layout::Flat(range.len()), &[0])
}

/// The gate's deferred zeroing, for a caller who may block.
pub(crate) fn zero_now(
    allocation: &Arc<Allocation>,
    range: Range<usize>,
) -> Result<Option<SyncPoint>> {
    // The gate passes only ranges that nothing has touched, and holds their state locked.
    zeroing(allocation, range).run(Cleared::GRANTED).map(|()| None)
}

/// The gate's deferred zeroing, for queued work. It goes on a queue of its own, so that a later
/// reader of those zeros does not wait for whatever is ahead of the first.
pub(crate) fn zero_soon(
    allocation: &Arc<Allocation>,
    range: Range<usize>,
) -> Result<Option<SyncPoint>> {
    let device = allocation.domain.device();
    let work = zeroing(allocation, range.clone());
    if let Placement::Caller = work.placement(&device.connection) {
        return zero_now(allocation, range);
    }
    Ok(Some(device.zeroing_queue().submit(work, Dependencies::new())?.point))
}
