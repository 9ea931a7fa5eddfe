//! Choosing how a copy travels. This is a pure function of facts and thresholds.

#![forbid(unsafe_code)]

use crate::{
    device::Tuning,
    driver::RamCopies,
    layout::{Layout, Role, Window},
};

/// A kernel reads pinned memory across the link at a useful rate only in runs this long.
const LINK_RUN: usize = 256;
/// Up to this many bytes, uncached loads across the link are quicker than a command and its wait.
const APERTURE_READ: usize = 256;
/// A submission takes so long that one core writing through an aperture wins this far past staging.
const APERTURE_WRITE_FACTOR: usize = 16;
/// Up to this many rows, a driver's own rect copy is quicker than packing them.
pub(super) const FEW_ROWS: usize = 64;

/// What one end of a copy is to the device that would carry the copy out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// Host memory that the device has not pinned.
    Ram,
    /// Host memory that its copy engine uses in place, and perhaps its kernels too.
    Pinned { kernel_reach: bool },
    /// A device's memory, whose map gives the memory itself.
    Mappable,
    /// A device's memory that the host cannot use.
    Device,
}

impl End {
    fn is_resident(self) -> bool {
        matches!(self, End::Ram | End::Pinned { .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    /// By [`Role`].
    pub(super) ends: [End; 2],
    /// Both ends are on the device, or on peers that can copy straight.
    pub(super) is_within_reach: bool,
    /// The ends are in two APIs of one card, and scratch memory that both see would be a gain.
    pub(super) shares_scratch: bool,
    /// The driver has a copy for these two kinds of memory.
    pub(super) driver_copies: bool,
    /// The device's memory has an aperture for the host.
    pub(super) has_aperture: bool,
    /// The layout is a rect that the driver's own call takes.
    pub(super) driver_takes_rows: bool,
    pub(super) overlaps: bool,
    pub(super) ram_copies: RamCopies,
    /// How many threads the copy can count on.
    pub(super) threads: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Direct,
    /// Map the ends that are mappable, and plan again.
    Mapped,
    /// The host copies through an aperture onto the device's memory.
    Aperture,
    Native,
    Shared,
    Staged,
}

pub(super) fn plan(facts: &Facts, window: &Window<'_>, tuning: &Tuning) -> Plan {
    let is_native = match facts.ends.map(End::is_resident) {
        [true, true] => return Plan::Direct,
        _ if facts.ends.contains(&End::Mappable) && gains_by_mapping(facts, window, tuning) => {
            return Plan::Mapped;
        }
        _ if facts.has_aperture && gains_by_aperture(facts, window, tuning) => {
            return Plan::Aperture;
        }
        [true, false] => crosses_link_natively(facts, Role::Dst, window, tuning),
        [false, true] => crosses_link_natively(facts, Role::Src, window, tuning),
        [false, false] if facts.shares_scratch && !facts.is_within_reach => return Plan::Shared,
        [false, false] => facts.is_within_reach,
    };
    if is_native { Plan::Native } else { Plan::Staged }
}

/// Pinned memory is left to the copy engine, so that a stream can take the copy.
fn gains_by_aperture(facts: &Facts, window: &Window<'_>, tuning: &Tuning) -> bool {
    match facts.ends {
        [_, End::Ram] => {
            tuning.shares_ram
                || window.cost() < tuning.stage_from.saturating_mul(APERTURE_WRITE_FACTOR)
        }
        [End::Ram, _] => tuning.shares_ram || window.cost() <= APERTURE_READ,
        _ => false,
    }
}

fn gains_by_mapping(facts: &Facts, window: &Window<'_>, tuning: &Tuning) -> bool {
    let has_resident_end = facts.ends.iter().any(|end| end.is_resident());
    let driver_can_copy = facts.is_within_reach && facts.driver_copies;
    if !has_resident_end && !driver_can_copy {
        return true;
    }
    if facts.overlaps {
        // Drivers refuse an overlap, and the host needs no temporary copy for it.
        return window.len() >= tuning.map_cost();
    }
    if window.is_flat() {
        let host_sees_both = !facts.ends.contains(&End::Device);
        return window.len() >= tuning.map_from && facts.threads > 1 && host_sees_both;
    }
    let maps = facts.ends.iter().filter(|&&end| end == End::Mappable).count();
    !(facts.driver_takes_rows && window.cost() < tuning.map_from)
        && (window.layout.runs() / maps > tuning.few_runs || window.len() >= tuning.map_from)
}

/// For a copy whose end in host memory has the role `host`.
fn crosses_link_natively(facts: &Facts, host: Role, window: &Window<'_>, tuning: &Tuning) -> bool {
    let (end, runs, is_short) =
        (facts.ends[host as usize], window.layout.runs(), window.len() < tuning.stage_from);
    let driver_keeps_up = match (end, facts.ram_copies) {
        (End::Pinned { .. }, _) => true,
        (_, RamCopies::Never) => false,
        _ if tuning.shares_ram => true,
        // A driver sends a short write with its command, but waits for each read into plain RAM.
        _ if is_short => {
            let is_many_writes =
                matches!(window.layout, Layout::Parts(_)) && runs > tuning.few_runs;
            host == Role::Src && !is_many_writes
        }
        (_, copies) => copies == RamCopies::Quick && facts.threads == 1 && runs <= tuning.few_runs,
    };
    let takes_few_calls = runs <= tuning.few_runs
        || window.mean_run() >= tuning.long_run
        || window.dense(host).is_some()
        || (facts.driver_takes_rows && runs <= FEW_ROWS);
    let kernel_reads_it =
        end == End::Pinned { kernel_reach: true } && window.mean_run() >= LINK_RUN;
    (driver_keeps_up && takes_few_calls) || kernel_reads_it
}

#[cfg(test)]
mod tests {
    use super::{End::*, Plan::*, *};
    use crate::layout::{Axis, Grid};

    const PINNED: End = Pinned { kernel_reach: true };

    #[test]
    fn each_pair_of_ends_takes_its_route() {
        let flat = Layout::Flat;
        let rect = |width, count| Grid::layout(width, [Axis { count, stride: [2 * width; 2] }]);
        let same: fn(&mut Facts) = |_| {};
        let across_apis: fn(&mut Facts) =
            |it| (it.is_within_reach, it.shares_scratch) = (false, true);
        let cases = [
            ([Ram, PINNED], flat(1 << 30), same, Direct),
            ([Device, Ram], flat(100), same, Native),
            ([Ram, Device], flat(100), same, Staged),
            ([Device, Ram], flat(1 << 30), same, Staged),
            ([Device, Ram], flat(1 << 30), |facts| facts.threads = 1, Native),
            ([Device, Ram], rect(1 << 20, 3), |facts| facts.threads = 1, Native),
            ([Device, Ram], rect(1 << 20, 30), |facts| facts.threads = 1, Staged),
            ([Device, Ram], flat(100), |facts| facts.ram_copies = RamCopies::Never, Staged),
            ([Device, Ram], flat(64 << 10), |facts| facts.has_aperture = true, Plan::Aperture),
            ([Device, Ram], flat(1 << 30), |facts| facts.has_aperture = true, Staged),
            ([Ram, Device], flat(64), |facts| facts.has_aperture = true, Plan::Aperture),
            ([Ram, Device], flat(64 << 10), |facts| facts.has_aperture = true, Staged),
            ([Device, PINNED], flat(64), |facts| facts.has_aperture = true, Native),
            ([PINNED, Device], flat(1 << 30), same, Native),
            ([Device, PINNED], rect(8, 1 << 20), same, Staged),
            ([Device, PINNED], rect(512, 1 << 20), same, Native),
            ([Device, Device], flat(100), same, Native),
            ([Device, Device], flat(100), |facts| facts.is_within_reach = false, Staged),
            ([Device, Device], flat(1 << 30), |facts| facts.shares_scratch = true, Native),
            ([Device, Device], flat(1 << 30), across_apis, Shared),
            ([Mappable, Ram], flat(100), same, Native),
            ([Mappable, Ram], flat(1 << 30), same, Mapped),
            ([Mappable, Mappable], rect(8, 1000), same, Mapped),
            ([Mappable, Device], flat(100), |facts| facts.driver_copies = false, Mapped),
        ];
        for (ends, layout, change, expected) in cases {
            let mut facts = Facts {
                ends,
                is_within_reach: true,
                shares_scratch: false,
                driver_copies: true,
                has_aperture: false,
                driver_takes_rows: false,
                overlaps: false,
                ram_copies: RamCopies::Quick,
                threads: 8,
            };
            change(&mut facts);
            let shares_ram = ends.contains(&Mappable);
            let tuning = Tuning { shares_ram, ..Tuning::for_card() };
            assert_eq!(plan(&facts, &layout.whole(), &tuning), expected, "{facts:?}");
        }
    }
}
