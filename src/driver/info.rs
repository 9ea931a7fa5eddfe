//! What a device can do, as data. The router decides from these alone.
#![forbid(unsafe_code)]

use super::{Quirks, Uuid};
use crate::{Kind, base::kind::Api};

/// How the host may touch a kind of memory, by its specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "each backend has some")]
pub(crate) enum HostAccess {
    /// Through its address, and the CPU is the fastest way to move it.
    Resident,
    /// Through its address, but at the price of page faults, so transfers go through the driver.
    Faulting,
    /// Between a map and an unmap.
    Mappable,
    /// Not at all.
    Hidden,
}

#[derive(Clone, Debug)]
pub(crate) struct KindInfo {
    pub(crate) kind: Kind,
    pub(crate) memory: u64,
    pub(crate) largest_allocation: usize,
    pub(crate) host: HostAccess,
    /// Whether its places have addresses. If not, they are offsets into objects.
    pub(crate) has_addresses: bool,
    /// It is `Hidden`, but [`Driver::aperture`](super::Driver::aperture) may let the host copy to and
    /// from it. Unless the device shares RAM, loads from there are uncached.
    pub(crate) has_aperture: bool,
    /// The device's copy engine reads and writes it in place, in host RAM.
    pub(crate) pinned: bool,
    /// A kernel takes its place as it is.
    pub(crate) kernel_reach: bool,
    /// A write to any part excludes every other access to the allocation.
    pub(crate) one_range: bool,
    /// Handles get ranges of larger allocations. Work on different ranges must be independent.
    pub(crate) sub_allocated: bool,
    /// A kernel's range must start at a multiple of this.
    pub(crate) kernel_alignment: usize,
    /// The driver's own object takes no commands, so users get an import of the same bytes.
    pub(crate) lends_an_alias: bool,
    /// A user's own RAM can become this kind in place, if its address and its length are
    /// multiples of these.
    pub(crate) imports: Option<[usize; 2]>,
    /// The driver can allocate it with a descriptor, for other APIs and processes.
    pub(crate) exports: bool,
    /// The kinds whose exports on this device can become this kind, the best supported first.
    pub(crate) attaches: &'static [Kind],
}

impl KindInfo {
    /// Memory that has addresses, that kernels take, and that has no restrictions.
    pub(crate) fn new(kind: Kind, host: HostAccess, memory: usize) -> Self {
        Self {
            kind,
            memory: memory as u64,
            largest_allocation: memory,
            host,
            has_addresses: true,
            has_aperture: false,
            pinned: false,
            kernel_reach: true,
            one_range: false,
            sub_allocated: false,
            kernel_alignment: 1,
            lends_an_alias: false,
            imports: None,
            exports: false,
            attaches: &[],
        }
    }

    pub(crate) fn is_host_visible(&self) -> bool {
        matches!(self.host, HostAccess::Resident | HostAccess::Faulting)
    }
}

/// How a driver copies to and from RAM that it has not pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "each backend has one")]
pub(crate) enum RamCopies {
    /// As quickly as one thread of ours would stage it.
    Quick,
    Slow,
    /// Not at all: every such copy goes through its pinned memory.
    Never,
}

#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    pub(crate) api: Api,
    pub(crate) name: String,
    pub(crate) driver: String,
    /// Equal in every API and process that sees the device.
    pub(crate) device_uuid: Option<Uuid>,
    /// Within an API, an exporter and an importer must agree in this too. It may be all zeros.
    pub(crate) driver_uuid: Uuid,
    pub(crate) is_gpu: bool,
    /// The device works in host RAM: no bus lies between them, and maps are free.
    pub(crate) shares_ram: bool,
    /// The driver's waits keep a core busy.
    pub(crate) waits_spin: bool,
    /// A thread that waits for commands runs them itself.
    pub(crate) runs_inline: bool,
    /// Importing host memory pins it.
    pub(crate) import_pins: bool,
    pub(crate) ram_copies: RamCopies,
    /// It takes [`Command::CopyRuns`](super::Command::CopyRuns) for any kinds that it copies.
    pub(crate) copies_runs: bool,
    /// The longest pattern that the driver's own fill takes. Patterns are aligned powers of two.
    pub(crate) longest_fill: usize,
    /// That fill also takes any address and length.
    pub(crate) fills_anywhere: bool,
    /// The pattern lengths at which that fill runs at the speed of the memory.
    pub(crate) fast_fills: &'static [usize],
    pub(crate) quirks: Quirks,
    /// The device's plain memory comes first.
    pub(crate) kinds: Vec<KindInfo>,
}

impl DeviceInfo {
    /// A card with its own memory, no fill and no quirks. Each backend says how its devices differ.
    pub(crate) fn new(name: String, driver: String, kinds: Vec<KindInfo>) -> Self {
        Self {
            api: kinds[0].kind,
            name,
            driver,
            device_uuid: None,
            driver_uuid: Uuid::default(),
            is_gpu: true,
            shares_ram: false,
            waits_spin: false,
            runs_inline: false,
            import_pins: false,
            ram_copies: RamCopies::Slow,
            copies_runs: false,
            longest_fill: 0,
            fills_anywhere: false,
            fast_fills: &[],
            quirks: Quirks::default(),
            kinds,
        }
    }

    /// Whether importing host memory speeds up copies that name it by its plain address.
    pub(crate) fn pins_by_address(&self) -> bool {
        self.import_pins && self.ram_copies != RamCopies::Never
    }

    /// Whether what this device has pinned is pinned for `other` too.
    pub(crate) fn pins_for(&self, other: &Self) -> bool {
        self.api == other.api && self.pins_by_address()
    }

    /// Whether this is the host itself, which has no driver and no streams.
    pub(crate) fn is_host(&self) -> bool {
        self.api == Kind::Host
    }
}
