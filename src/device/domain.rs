//! A kind of memory on one device. Its other methods are in `api`.

#![forbid(unsafe_code)]

use std::{
    fmt,
    hash::{Hash, Hasher},
};

use super::{Device, DeviceRef, Slot, discover};
use crate::{Error, Kind, Result, driver::KindInfo};

/// A kind of memory on one device, such as `cuda:0` or `svm-fine:1`. Cheap to clone.
///
/// ```
/// use memdom::Domain;
///
/// let domain = Domain::open("cuda,opencl,host")?;
/// let handle = domain.create_from(&[1, 2, 3])?;
/// assert_eq!(handle.to_vec()?, [1, 2, 3]);
/// # Ok::<(), memdom::Error>(())
/// ```
#[derive(Clone)]
pub struct Domain {
    pub(crate) device: DeviceRef,
    pub(crate) slot: usize,
}

impl Domain {
    /// Ordinary RAM. Loads no driver.
    pub fn host() -> Domain {
        Domain { device: DeviceRef::Discovered(discover::host()), slot: 0 }
    }

    /// The host memory that this domain's device transfers fastest. For the host, itself.
    pub fn pinned(&self) -> Domain {
        self.sibling(self.device.pinned_slot)
    }

    /// Makes something in this domain, or else on the host.
    pub(crate) fn or_host<T>(&self, make: impl Fn(&Domain) -> Result<T>) -> Result<T> {
        make(self).or_else(|_| make(&Domain::host()))
    }

    /// The kind of memory.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.info().kind
    }

    /// With `true`, each later handle of this domain gets an allocation of its own from the driver.
    ///
    /// Otherwise handles in `cuda`, `vulkan` and their pinned kinds are ranges of larger
    /// allocations, called slabs, which is far quicker. Choose plain ones for calls that act on a
    /// whole allocation, such as `cuIpcGetMemHandle`, and for checkers such as `compute-sanitizer`,
    /// which see no overrun within a slab. `MEMDOM_PLAIN_ALLOCATIONS=1` in the environment chooses
    /// them from the start.
    pub fn set_plain_allocations(&self, plain: bool) {
        self.slot().pool.set_plain(plain);
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    #[inline]
    pub(crate) fn slot(&self) -> &Slot {
        &self.device.slots[self.slot]
    }

    #[inline]
    pub(crate) fn info(&self) -> &KindInfo {
        &self.slot().info
    }

    pub(crate) fn name(&self) -> &str {
        &self.slot().name
    }

    pub(crate) fn sibling(&self, slot: usize) -> Domain {
        Domain { device: self.device.clone(), slot }
    }

    #[cold]
    pub(crate) fn with_site(&self, operation: &'static str, error: Error) -> Error {
        error.at(operation, self.name(), None)
    }
}

impl PartialEq for Domain {
    fn eq(&self, other: &Self) -> bool {
        self.device.is(&other.device) && self.slot == other.slot
    }
}

impl Eq for Domain {}

impl Hash for Domain {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Domain({self})")
    }
}
