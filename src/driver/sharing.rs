//! Allocations that another API or process can attach to.
#![forbid(unsafe_code)]

use super::DeviceInfo;
use crate::Kind;

/// The system's handle to an allocation, which lives at least as long as this does.
#[cfg(unix)]
pub(crate) type Descriptor = std::os::fd::OwnedFd;
/// No backend exports memory on this system.
#[cfg(not(unix))]
pub(crate) type Descriptor = std::convert::Infallible;

/// Names a device or a driver in the same way in every API and process.
pub(crate) type Uuid = [u8; 16];

/// What an importer must know about an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Description {
    /// The kind of its maker.
    pub(crate) kind: Kind,
    /// Zeros where the maker has none.
    pub(crate) device_uuid: Uuid,
    pub(crate) driver_uuid: Uuid,
    /// The size of the allocation, which is not zero.
    pub(crate) size: usize,
    /// How many of those bytes a handle has. The rest is padding.
    pub(crate) len: usize,
    /// Vulkan's index of the memory type.
    pub(crate) memory_type: Option<u32>,
    /// It is a dedicated allocation, in Vulkan's sense.
    pub(crate) is_dedicated: bool,
}

impl Description {
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "few backends export here"))]
    pub(crate) fn new(maker: &DeviceInfo, kind: Kind, size: usize) -> Self {
        Self {
            kind,
            device_uuid: maker.device_uuid.unwrap_or_default(),
            driver_uuid: maker.driver_uuid,
            size,
            len: size,
            memory_type: None,
            is_dedicated: false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Export {
    #[cfg_attr(not(unix), allow(dead_code, reason = "there is none"))]
    pub(crate) descriptor: Descriptor,
    pub(crate) description: Description,
}

#[cfg(unix)]
impl Export {
    /// Has the descriptor close on exec.
    pub(crate) fn new(descriptor: Descriptor, description: Description) -> crate::Result<Self> {
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)
            .map_err(|errno| crate::Error::io(errno.into()))?;
        Ok(Self { descriptor, description })
    }
}
