//! What this machine has, and what it lacks.

use super::names::domains_of;
use crate::{
    Domain, Kind,
    backends::{BACKENDS, Backend, HAS_NO_DEVICE},
    device::discover,
    driver::HostAccess,
};

/// The backends and domains of this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// `host`, `opencl`, `svm`, `usm`, `cuda` and `vulkan`, in that order.
    pub backends: Vec<BackendReport>,
    /// In the order of [`Domain::all`].
    pub domains: Vec<DomainReport>,
}

/// Whether one backend can be used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendReport {
    /// Its name, which is also its Cargo feature.
    pub name: &'static str,
    /// `None` if it has a domain. Otherwise why not, and what to install.
    pub unavailable: Option<String>,
    /// Broken drivers and devices, which were passed over.
    pub problems: Vec<String>,
}

/// One domain's device and limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DomainReport {
    /// The domain.
    pub domain: Domain,
    /// The device's name, as its driver gives it.
    pub device: String,
    /// The driver and its version.
    pub driver: String,
    /// Equal for all domains of one device, in every API and process, if the driver gives one.
    pub device_uuid: Option<[u8; 16]>,
    /// The size of the memory that the domain draws on, in bytes.
    pub memory: u64,
    /// The most bytes that one handle can have.
    pub largest_allocation: usize,
    /// What the memory can do.
    pub capabilities: Capabilities,
}

/// What a domain's memory can do. Apart from sharing, the flags affect speed, and never results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The device is a GPU.
    pub gpu: bool,
    /// The host can use its address.
    pub host_visible: bool,
    /// A map of a handle that is not split copies nothing.
    pub maps_in_place: bool,
    /// It is host memory that the device transfers without staging.
    pub pinned: bool,
    /// Work on different ranges of one allocation can run at the same time.
    pub independent_ranges: bool,
    /// A range that is given to a kernel must start at a multiple of this many bytes from the start
    /// of its allocation. It is 1 where the device asks for no more than the items' own alignment.
    pub kernel_alignment: usize,
    /// The driver exports such memory, which `Domain::create_shared` needs.
    pub shareable: bool,
    /// The kinds whose shared memory, on the same device, `Domain::attach` takes.
    pub attaches: &'static [Kind],
}

impl Report {
    /// Loads the drivers and lists what they have. Opens no device.
    pub fn gather() -> Self {
        let backends = BACKENDS.iter().map(|backend| {
            let available = backend.kinds.iter().any(|&kind| !domains_of(kind).is_empty());
            // Backends that share devices share problems too, which are told once.
            let tells = available && backend.has_devices();
            BackendReport {
                name: backend.name,
                unavailable: (!available).then(|| why_missing(backend.kinds[0])),
                problems: if tells { problems(backend.plain) } else { Vec::new() },
            }
        });
        Self {
            backends: backends.collect(),
            domains: Domain::all().iter().map(Domain::report).collect(),
        }
    }
}

impl Domain {
    /// This domain's device, limits and capabilities.
    pub fn report(&self) -> DomainReport {
        let (device, info) = (self.device(), self.info());
        let host_visible = info.is_host_visible();
        DomainReport {
            domain: self.clone(),
            device: device.info().name.clone(),
            driver: device.info().driver.clone(),
            device_uuid: device.info().device_uuid,
            memory: info.memory,
            largest_allocation: info.largest_allocation,
            capabilities: Capabilities {
                gpu: device.info().is_gpu,
                host_visible,
                maps_in_place: host_visible
                    || (info.host == HostAccess::Mappable && device.tuning.shares_ram),
                pinned: info.pinned,
                independent_ranges: !info.one_range,
                kernel_alignment: info.kernel_alignment,
                shareable: info.exports,
                attaches: info.attaches,
            },
        }
    }
}

fn problems(kind: Kind) -> Vec<String> {
    let listing = discover::listing(kind);
    let devices = listing.devices.iter().enumerate();
    let broken = devices.filter_map(|(number, device)| {
        Some(format!("device {number}: {}", device.as_ref().err()?))
    });
    listing.problems.into_iter().chain(broken).collect()
}

/// Why no device has this kind, and what to do about it.
pub(super) fn why_missing(kind: Kind) -> String {
    let backend = Backend::of(kind);
    if backend.discover.is_none() {
        return format!("memdom was built without its `{}` feature", backend.name);
    }
    let problems = problems(kind);
    let lists_nothing = discover::listing(kind).devices.is_empty();
    if lists_nothing && problems.iter().any(|problem| problem.contains(HAS_NO_DEVICE)) {
        return problems.join(", ");
    }
    let cause = if problems.is_empty() {
        "no device has such memory".to_owned()
    } else {
        problems.join(", ")
    };
    format!("{cause}; install {}", backend.install)
}
