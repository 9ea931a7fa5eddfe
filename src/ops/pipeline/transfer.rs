//! A transfer as a pipeline sees it.
#![forbid(unsafe_code)]

use std::ops::Range;

use crate::{
    Result,
    cpu::Stores,
    device::Tuning,
    layout::{Role, Window},
    ops::{
        direct, native,
        region::{Region, RegionCopy, Span},
    },
};

/// Moves a range of a transfer's packed order. If it is staged, the region is that range's room in
/// the ring, and stands in for the device's end.
type MovePiece<'a> = dyn Fn(Range<usize>, Option<Region<'_>>) -> Result<()> + Send + Sync + 'a;

/// A transfer whose pieces the host's cores can move in any order.
pub(crate) struct Pipelined<'a> {
    /// The memory of a staged transfer, and its role. Without it, the cores do all the work.
    pub(in crate::ops) device_end: Option<(Region<'a>, Role)>,
    pub(in crate::ops) window: Window<'a>,
    pub(in crate::ops) move_piece: Box<MovePiece<'a>>,
    /// What it writes and what it reads, by [`Role`].
    pub(in crate::ops) spans: [Span; 2],
    /// The length of a flat copy that takes a core as long.
    pub(in crate::ops) cost: usize,
    pub(in crate::ops) pace: Pace,
    pub(in crate::ops) tuning: &'a Tuning,
}

/// What limits the threads that move a transfer's pieces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ops) enum Pace {
    /// Memory, so each thread needs a core.
    Memory,
    /// A disk, which needs many requests of this size. Threads that wait for it need no core.
    Disk(usize),
    /// A lock, at which more threads than one would only queue up. The one takes this much at a time.
    Serial(usize),
}

impl<'a> Pipelined<'a> {
    /// A copy that does not overlap itself. It is staged if one end has the role `on_device`.
    pub(in crate::ops) fn copy(
        copy: RegionCopy<'a>,
        on_device: Option<Role>,
        stores: Stores,
        tuning: &'a Tuning,
    ) -> Self {
        let (ends, window) = (copy.ends(), copy.window().clone());
        // The cores see no runs where their own end is dense.
        let is_flat = on_device.is_some_and(|role| window.dense(role.other()).is_some());
        let move_piece = move |range, room: Option<Region<'_>>| {
            let part = copy.part(range);
            let staged = on_device.zip(room).map(|(role, room)| part.replacing(role, room));
            direct::copy_piece(staged.as_ref().unwrap_or(&part), stores);
            Ok(())
        };
        Self {
            device_end: on_device.map(|role| (ends[role as usize], role)),
            move_piece: Box::new(move_piece),
            spans: [Role::Dst, Role::Src].map(|role| ends[role as usize].span(&window, role)),
            cost: if is_flat { window.len() } else { window.cost() },
            pace: Pace::Memory,
            window,
            tuning,
        }
    }

    /// Whether neither writes what the other uses, so that their order does not matter.
    pub(super) fn is_independent_of(&self, other: &Self) -> bool {
        let ([written, read], [was_written, was_read]) = (&self.spans, &other.spans);
        !(written.meets(was_written) || written.meets(was_read) || read.meets(was_written))
    }

    /// The engine's half of a staged transfer, for a range that has `room` in the ring.
    pub(super) fn on_device(&self, range: Range<usize>, room: Region<'a>) -> RegionCopy<'a> {
        let (memory, role) = self.device_end.expect("the transfer is staged");
        let (part, moved) = self.window.part(range);
        RegionCopy::packed(room, (memory.skip(moved[role as usize]), role), &part)
    }

    /// Does one stage after the other, which suits a staged transfer that is too short to gain by
    /// overlapping them. Does nothing if there is no scratch memory.
    pub(in crate::ops) fn in_one_chunk(&self) -> Option<Result<()>> {
        let ((memory, role), len) = (self.device_end?, self.window.len());
        let scratch = memory.device.pinned_scratch(len).ok()?;
        let room = scratch.region(memory.device);
        let on_core = || (self.move_piece)(0..len, Some(room));
        let copy = RegionCopy::packed(room, (memory, role), &self.window);
        let on_device = || native::run(memory.device, &copy);
        Some(match role {
            Role::Dst => on_core().and_then(|()| on_device()),
            Role::Src => on_device().and_then(|()| on_core()),
        })
    }
}
