//! The work that a stream takes.
#![forbid(unsafe_code)]

use super::{DriverFence, kernel::Call};
use crate::{base::Place, layout::Strip};

/// One end of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Host RAM.
    Host,
    /// The memory of the handle's device.
    Device,
}

/// How a range will be used. Advice never changes a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Mostly read, so each side may keep a copy.
    ReadMostly,
    /// Best kept on this side.
    Prefer(Side),
    /// The device should reach it without faults, wherever it lies.
    AccessedByDevice,
    /// Withdraws all of the above.
    Normal,
    /// A vendor's own value: a `CUmem_advise` or a `cl_mem_advice_intel`. A refusal is an error.
    Raw(u32),
}

/// The entry points of `backends/kernels/helpers.c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Helper {
    Fill,
    Copy,
    CopyRect,
    CopyParts,
}

impl Helper {
    /// The work-items in a group.
    pub(crate) const GROUP: usize = 256;
    /// In the order of the variants.
    #[cfg(any(feature = "opencl", feature = "cuda"))]
    pub(crate) const NAMES: [&std::ffi::CStr; 4] =
        [c"memdom_fill", c"memdom_copy", c"memdom_copy_rect", c"memdom_copy_parts"];
}

/// Ranges are not empty, and the source and destination of a copy do not overlap.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "each backend takes some")]
pub(crate) enum Command<'a> {
    /// Nothing, for the sake of its [`Then`].
    Marker,
    /// Holds back later commands until a fence of this driver is reached.
    Await(&'a dyn DriverFence),
    Copy {
        dst: Place,
        src: Place,
        len: usize,
    },
    /// Both pitches are at least `width`, and are equal if the ends are in one allocation.
    CopyRows {
        dst: (Place, usize),
        src: (Place, usize),
        width: usize,
        rows: usize,
    },
    /// There is at least one run, and none writes what another reads or writes. No step is negative.
    CopyRuns {
        dst: Place,
        src: Place,
        strips: &'a [Strip],
    },
    /// The pattern is within `longest_fill`. It divides the address and the length, unless the
    /// driver `fills_anywhere`.
    Fill {
        dst: Place,
        len: usize,
        pattern: &'a [u8],
    },
    /// The arguments are the base of each place, then `values` as one struct.
    Helper {
        kernel: Helper,
        memory: &'a [Place],
        values: &'a [u64],
        groups: usize,
    },
    Unmap {
        at: Place,
        address: usize,
    },
    /// Brings imported host memory up to date with what the device wrote.
    Publish {
        at: Place,
        len: usize,
    },
    Migrate {
        at: Place,
        len: usize,
        to: Side,
    },
    Advise {
        at: Place,
        len: usize,
        advice: Advice,
    },
    /// A kernel that this driver built. The conditions of `Queue::launch` apply too.
    Launch(&'a Call<'a>),
}

impl Command<'_> {
    /// Whether each range that it may touch passes `check`. Where they cannot be listed, it is not so.
    pub(crate) fn touches_only(&self, check: impl Fn(Place, usize) -> bool) -> bool {
        let rows_pass = |(at, pitch): (Place, usize), width: usize, rows: usize| {
            check(at, pitch.saturating_mul(rows - 1).saturating_add(width))
        };
        match *self {
            Self::Copy { dst, src, len } => check(dst, len) && check(src, len),
            Self::CopyRows { dst, src, width, rows } => {
                rows_pass(dst, width, rows) && rows_pass(src, width, rows)
            }
            Self::CopyRuns { dst, src, strips } => strips.iter().all(|it| {
                rows_pass((dst.add(it.at[0]), it.step[0]), it.width, it.count)
                    && rows_pass((src.add(it.at[1]), it.step[1]), it.width, it.count)
            }),
            Self::Fill { dst: at, len, .. }
            | Self::Migrate { at, len, .. }
            | Self::Advise { at, len, .. } => check(at, len),
            _ => false,
        }
    }
}

/// What follows a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Then {
    /// Return at once. The command may wait for the next, which follows straight away.
    More,
    /// Return at once. The command runs without further calls.
    Return,
    /// Return when the stream is empty.
    Wait,
    /// Return at once, with a fence behind the command.
    Fence { timed: bool },
}
