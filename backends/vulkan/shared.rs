//! Memory that other APIs and processes hold too, through `VK_KHR_external_memory_fd`.
//!
//! Each submission that uses such a buffer [acquires and releases](super::step::record) it.

use std::os::fd::{FromRawFd, OwnedFd};

use ash::vk::{self, ExternalMemoryFeatureFlags as Features, MemoryPropertyFlags as Flags};

use super::{
    Context,
    adapter::{Adapter, MemoryType, OPAQUE_FD},
    library::Named,
    memory::{Buffer, Origin},
};
use crate::{
    Error, Kind, Result,
    base::Memory,
    driver::{Description, Export},
};

/// Sizes are multiples of this, which suits every importer's buffers.
const PAGE: usize = 4096;

/// The types in which memory of `kind` may be shared, the best first.
fn types(adapter: &Adapter, kind: Kind) -> Vec<MemoryType> {
    if kind == Kind::VulkanPinned {
        let best = adapter.pinned_types[0].flags;
        return adapter.pinned_types.iter().filter(|it| it.flags == best).copied().collect();
    }
    // NVIDIA's driver exports no memory of the card that the host can map.
    let mut types = adapter.device_types.clone();
    types.sort_by_key(|it| it.flags.contains(Flags::HOST_VISIBLE));
    types
}

/// `description` has the kind, and the least size.
pub(super) fn allocate(
    context @ Context { adapter, device, .. }: &'static Context,
    mut description: Description,
) -> Result<(Memory, Export)> {
    let (kind, len) = (description.kind, description.size.next_multiple_of(PAGE));
    let largest = usize::try_from(adapter.largest_buffer).unwrap_or(usize::MAX) / PAGE * PAGE;
    if len > largest {
        return Err(Error::too_large(len as u128, largest));
    }
    // The buffer must reach all that the driver adds, so that it can be zeroed.
    let size = Buffer::unbound(context, len, OPAQUE_FD)?.0.size;
    let size = usize::try_from(size).map_err(|_| Error::too_large(size.into(), largest))?;
    (description.size, description.len) = (size, size);
    description.is_dedicated = adapter.sharing.contains(Features::DEDICATED_ONLY);
    let origin = Origin::Exported(&description);
    // SAFETY: nothing is imported.
    let buffer = unsafe { Buffer::create(context, (kind, &types(adapter, kind)), size, origin) }?;
    description.memory_type = buffer.memory_type.map(|it| it.index);

    let calls = ash::khr::external_memory_fd::Device::new(&adapter.instance, device);
    let which = vk::MemoryGetFdInfoKHR::default().memory(buffer.memory).handle_type(OPAQUE_FD);
    // SAFETY: the extension is enabled, and the descriptor is new.
    let descriptor = unsafe { calls.get_memory_fd(&which).map(|raw| OwnedFd::from_raw_fd(raw)) };
    let export = Export::new(descriptor.named("vkGetMemoryFdKHR")?, description)?;
    // The validation layers know an export by its number until the memory is freed, and would take
    // a later descriptor with that number for this one.
    let descriptor = export.descriptor.try_clone().map_err(Error::io)?;
    let mut memory = buffer.into_memory();
    memory.owner = Box::new((memory.owner, export));
    Ok((memory, Export { descriptor, description }))
}

/// The conditions of `Driver::attach` apply.
pub(super) unsafe fn attach(
    context: &'static Context,
    kind: Kind,
    export: &Export,
) -> Result<Buffer> {
    let Description { size, memory_type, .. } = export.description;
    #[cfg(target_os = "linux")]
    if context.adapter.has_nvidias_driver && context.adapter.is_discrete() {
        super::screen::check_descriptor(&export.descriptor, "/dev/nvidiactl")?;
    }
    let mut types = types(&context.adapter, kind);
    types.retain(|it| memory_type.is_none_or(|index| index == it.index));
    if let (Some(index), []) = (memory_type, &types[..]) {
        return Err(Error::invalid(format!("{kind} memory is never of the type {index}")));
    }
    // SAFETY: the caller's conditions, and an import holds the memory by itself.
    unsafe { Buffer::create(context, (kind, &types), size, Origin::Attached(export)) }
}
