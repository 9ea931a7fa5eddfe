//! Domains: a kind of memory on one device.
#![forbid(unsafe_code)]

mod names;
mod report;

#[cfg(unix)]
pub(super) use names::domains_of;
pub use report::{BackendReport, Capabilities, DomainReport, Report};

use crate::{Domain, Error, Kind, MemoryHandle, Queue, Result, Route, Stats, base::ALIGNMENT};

impl Domain {
    /// Another kind of memory on the same device, or `Unsupported` if the device has none.
    pub fn with_kind(&self, kind: Kind) -> Result<Domain> {
        let slot = self.device.slots.iter().position(|slot| slot.info.kind == kind);
        let missing = || Error::unsupported(format!("the device has no {kind} memory"));
        Ok(self.sibling(slot.ok_or_else(|| self.with_site("with_kind", missing()))?))
    }

    /// `len` bytes that read as zeros.
    ///
    /// Memory is recycled, and zeroed only where it is read before it is written, so a warm call
    /// costs the same at any size.
    #[inline]
    pub fn create(&self, len: usize) -> Result<MemoryHandle> {
        self.create_as("create", len, ALIGNMENT)
    }

    /// As [`Domain::create`], at an address that is a multiple of `alignment`, a power of two.
    ///
    /// A `cl_mem` has no address, so there the alignment holds for maps alone.
    pub fn create_aligned(&self, len: usize, alignment: usize) -> Result<MemoryHandle> {
        if !alignment.is_power_of_two() {
            let reason = format!("the alignment {alignment} is not a power of two");
            return Err(self.with_site("create_aligned", Error::invalid(reason)));
        }
        self.create_as("create_aligned", len, alignment.max(ALIGNMENT))
    }

    #[inline]
    pub(crate) fn create_as(
        &self,
        operation: &'static str,
        len: usize,
        alignment: usize,
    ) -> Result<MemoryHandle> {
        self.allocate_as(operation, len, alignment).map(MemoryHandle::from_piece)
    }

    /// A copy of `data`.
    pub fn create_from(&self, data: &[u8]) -> Result<MemoryHandle> {
        let mut handle = self.create_as("create_from", data.len(), ALIGNMENT)?;
        handle.write(0, data)?;
        Ok(handle)
    }

    /// A new queue on this domain's device.
    ///
    /// With more than about 32 in use, CUDA can wait for running kernels to make another.
    pub fn queue(&self) -> Result<Queue> {
        Queue::new(self, crate::ops::profile::is_observed())
    }

    /// A new queue whose events give their [times](crate::Event::times).
    pub fn timed_queue(&self) -> Result<Queue> {
        Queue::new(self, true)
    }

    /// The route that a flat copy of `len` bytes from `source` into this domain takes.
    /// For `write` and `read`, the other domain is [`Domain::host`].
    ///
    /// Below 48 MiB, the answer can change with the machine's load.
    pub fn route_from(&self, source: &Domain, len: usize) -> Route {
        crate::ops::route_between(self, source, len)
    }

    /// How much memory the domain holds, in this process.
    pub fn stats(&self) -> Stats {
        Stats { staging: self.device.staging_bytes(), ..self.slot().pool.stats() }
    }

    /// Limits `in_use + cached`, for every user of the domain in this process.
    ///
    /// A create that would pass the limit is `OutOfMemory`. A limit below what is in use now is
    /// `InvalidArgument`.
    ///
    /// Under a limit, the driver is asked for exactly what each handle needs. Free parts of
    /// [slabs](Domain::set_plain_allocations) that were made before it are still used, but may keep
    /// `cached` past it, so set the limit before the first create.
    pub fn set_limit(&self, bytes: Option<usize>) -> Result<()> {
        self.slot().pool.set_limit(bytes).map_err(|error| self.with_site("set_limit", error))
    }

    /// Limits the staging memory of this domain's device, which is 256 MiB at first. Less can
    /// only make transfers slower.
    pub fn set_staging_limit(&self, bytes: usize) {
        self.device.set_staging_limit(bytes);
    }

    /// Gives the cached memory, and the device's idle staging memory, back to the driver. A
    /// [slab](Domain::set_plain_allocations) goes only once it holds no handle.
    pub fn trim(&self) {
        self.slot().pool.trim();
        self.device.trim_staging();
    }
}
