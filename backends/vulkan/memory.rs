//! Allocations. Each is one `VkBuffer` over the whole of its own `VkDeviceMemory`.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{Arc, OnceLock},
};

use ash::vk::{self, ExternalMemoryHandleTypeFlags as HandleType, MemoryPropertyFlags as Flags};

use super::{
    Context,
    adapter::{BUFFER_USAGE, MAPPABLE, MemoryType},
    library::Named,
};
use crate::{
    Error, Kind, Result,
    base::{Memory, Place},
    driver::Description,
};

/// What is allocated. A driver need not refuse to pass its limits, so they are kept here.
#[derive(Default)]
pub(super) struct Usage {
    allocations: u32,
    heaps: [u64; vk::MAX_MEMORY_HEAPS],
}

/// Where a buffer's memory comes from.
#[derive(Clone, Copy)]
#[cfg_attr(not(unix), allow(dead_code, reason = "only Unix shares memory"))]
pub(super) enum Origin<'a> {
    Private,
    /// The host's own memory, at this address.
    Host(usize),
    Exported(&'a Description),
    #[cfg(unix)]
    Attached(&'a crate::driver::Export),
}

/// The `object` of a [`Place`] is the address of one of these.
pub(crate) struct Buffer {
    pub(super) context: &'static Context,
    pub(crate) raw: vk::Buffer,
    pub(crate) memory: vk::DeviceMemory,
    /// `Some` once the memory is counted in [`Usage`].
    pub(super) memory_type: Option<MemoryType>,
    heap_bytes: u64,
    pub(super) size: u64,
    /// It belongs to the external queue family, except during a submission.
    pub(super) is_shared: bool,
    /// The address of pinned memory, or 0.
    pub(super) base: usize,
    aperture: OnceLock<Option<usize>>,
}

impl Buffer {
    /// The buffer of a place, and the offset in it. The place must be live for `'a`, and be Vulkan's.
    pub(crate) unsafe fn at<'a>(place: Place) -> (&'a Self, u64) {
        assert_ne!(place.object, 0, "Vulkan takes no ordinary RAM");
        // SAFETY: the caller's condition, and `into_memory` made the place.
        let buffer = unsafe { &*(place.object as *const Self) };
        (buffer, (place.address() - buffer.base) as u64)
    }

    pub(super) fn into_memory(self) -> Memory {
        let kind = if self.base == 0 { Kind::Vulkan } else { Kind::VulkanPinned };
        // Unlike a `Box`, an `Arc` may move while other pointers lead into it.
        let owner = Arc::new(self);
        let object = Arc::as_ptr(&owner) as usize;
        let place = Place { object, ..Place::new(kind, owner.base) };
        Memory { place, zeroed: false, owner: Box::new(owner) }
    }

    /// A buffer with no memory yet, and the types that it may have, as bits.
    pub(super) fn unbound(
        context: &'static Context,
        len: usize,
        handle_type: HandleType,
    ) -> Result<(Self, u32)> {
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(handle_type);
        let info = vk::BufferCreateInfo::default().size(len as u64).usage(BUFFER_USAGE);
        let info = if handle_type.is_empty() { info } else { info.push_next(&mut external) };
        // SAFETY: the description is complete, and the length is within the device's limit.
        let (raw, vk::MemoryRequirements { size, memory_type_bits, .. }) = unsafe {
            let raw = context.device.create_buffer(&info, None).named("vkCreateBuffer")?;
            (raw, context.device.get_buffer_memory_requirements(raw))
        };
        let (memory, memory_type, heap_bytes, base, aperture) = Default::default();
        let is_shared = handle_type == HandleType::OPAQUE_FD;
        let buffer =
            Self { context, raw, memory, memory_type, heap_bytes, size, is_shared, base, aperture };
        Ok((buffer, memory_type_bits))
    }

    /// Memory of `kind`, in the first of `types` that a buffer may have. Unless it is private, it
    /// has exactly `len` bytes. The conditions of `Driver::import` or `Driver::attach` apply to
    /// what `origin` names.
    pub(super) unsafe fn create(
        context @ Context { device, .. }: &'static Context,
        (kind, types): (Kind, &[MemoryType]),
        len: usize,
        origin: Origin<'_>,
    ) -> Result<Self> {
        let (handle_type, is_dedicated, takes_heap) = match origin {
            Origin::Private => (HandleType::empty(), false, true),
            Origin::Host(_) => (HandleType::HOST_ALLOCATION_EXT, false, true),
            Origin::Exported(description) => {
                (HandleType::OPAQUE_FD, description.is_dedicated, true)
            }
            #[cfg(unix)]
            Origin::Attached(it) => (HandleType::OPAQUE_FD, it.description.is_dedicated, false),
        };
        let (mut buffer, allowed) = Self::unbound(context, len, handle_type)?;
        let needed = buffer.size;
        if !handle_type.is_empty() {
            buffer.size = len as u64;
        }
        if needed > buffer.size {
            let reason = format!("a buffer of {len} bytes needs an allocation of {needed}");
            return Err(Error::unsupported(reason));
        }
        let chosen = types.iter().find(|it| it.is_among(allowed));
        let chosen =
            *chosen.ok_or_else(|| Error::unsupported("no memory type suits the buffer"))?;
        buffer.count(chosen, if takes_heap { buffer.size } else { 0 })?;

        let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(buffer.raw);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(buffer.size)
            .memory_type_index(chosen.index);
        let info = if is_dedicated { info.push_next(&mut dedicated) } else { info };
        // SAFETY: the size and type are those that the buffer needs, and the rest is the caller's
        // condition.
        let allocate = |info: vk::MemoryAllocateInfo<'_>| unsafe {
            device.allocate_memory(&info, None).named("vkAllocateMemory")
        };
        buffer.memory = match origin {
            Origin::Private => allocate(info),
            Origin::Host(address) => {
                let import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(handle_type);
                allocate(info.push_next(&mut import.host_pointer(address as *mut c_void)))
            }
            Origin::Exported(_) => {
                let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(handle_type);
                allocate(info.push_next(&mut export))
            }
            #[cfg(unix)]
            Origin::Attached(it) => crate::backends::descriptor::hand_over(&it.descriptor, |raw| {
                let import = vk::ImportMemoryFdInfoKHR::default().handle_type(handle_type);
                allocate(info.push_next(&mut import.fd(raw)))
            }),
        }?;
        // SAFETY: the memory is new, and was made for this buffer.
        unsafe { device.bind_buffer_memory(buffer.raw, buffer.memory, 0) }
            .named("vkBindBufferMemory")?;
        buffer.base = match origin {
            Origin::Host(address) => address,
            // SAFETY: the memory is new, and this kind's types are host-visible.
            _ if kind == Kind::VulkanPinned => unsafe { buffer.map() }?,
            _ => 0,
        };
        Ok(buffer)
    }

    fn count(&mut self, memory_type: MemoryType, heap_bytes: u64) -> Result<()> {
        let mut usage = self.context.usage.lock();
        let free = memory_type.heap_size - usage.heaps[memory_type.heap];
        let most = self.context.adapter.properties.limits.max_memory_allocation_count;
        if heap_bytes > free {
            return Err(Error::out_of_memory(format!("the heap has {free} bytes free")));
        } else if usage.allocations >= most {
            return Err(Error::out_of_memory(format!("the driver allows {most} allocations")));
        }
        usage.allocations += 1;
        usage.heaps[memory_type.heap] += heap_bytes;
        (self.memory_type, self.heap_bytes) = (Some(memory_type), heap_bytes);
        Ok(())
    }

    /// Private memory, of the best type for `kind`.
    pub(super) fn new(context: &'static Context, kind: Kind, len: usize) -> Result<Self> {
        // SAFETY: nothing is imported.
        let allocate =
            |types| unsafe { Self::create(context, (kind, types), len, Origin::Private) };
        let types = context.adapter.types(kind);
        // The part of a heap that the host can map may run out before the heap does.
        match (allocate(types), types.iter().position(|it| !it.flags.contains(MAPPABLE))) {
            (Err(Error::OutOfMemory { .. }), Some(hidden @ 1..)) if kind == Kind::Vulkan => {
                allocate(&types[hidden..])
            }
            (outcome, _) => outcome,
        }
    }

    /// The range must outlive the result.
    pub(super) unsafe fn import(
        context @ Context { adapter, device, .. }: &'static Context,
        address: usize,
        len: usize,
    ) -> Result<Self> {
        let fits =
            |unit| (address | len).is_multiple_of(unit) && len as u64 <= adapter.largest_buffer;
        if !adapter.import_alignment.is_some_and(fits) {
            return Err(Error::unsupported("the driver cannot import this memory"));
        }
        #[cfg(target_os = "linux")]
        if adapter.has_nvidias_driver {
            super::screen::check_host_memory(address..address + len)?;
        }
        let (handle_type, pointer) = (HandleType::HOST_ALLOCATION_EXT, address as *mut c_void);
        let mut host = vk::MemoryHostPointerPropertiesEXT::default();
        let calls = ash::ext::external_memory_host::Device::new(&adapter.instance, device);
        let ask = calls.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is enabled, and the address is aligned and live.
        unsafe { ask(device.handle(), handle_type, pointer, &raw mut host) }
            .result()
            .named("vkGetMemoryHostPointerPropertiesEXT")
            .map_err(refused_import)?;
        // The host uses its own address, which no flush would reach.
        let mut types = adapter.pinned_types.clone();
        types.retain(|it| it.flags.contains(MAPPABLE) && it.is_among(host.memory_type_bits));
        // SAFETY: the caller's condition.
        unsafe { Self::create(context, (Kind::VulkanPinned, &types), len, Origin::Host(address)) }
            .map_err(refused_import)
    }

    /// The memory must be host-visible and not mapped, with no other thread mapping it.
    unsafe fn map(&self) -> Result<usize> {
        let (device, flags) = (&self.context.device, vk::MemoryMapFlags::empty());
        // SAFETY: the caller's condition. Freeing the memory unmaps it.
        let address = unsafe { device.map_memory(self.memory, 0, vk::WHOLE_SIZE, flags) };
        address.named("vkMapMemory").map(|address| address as usize)
    }

    fn has(&self, flags: Flags) -> bool {
        self.memory_type.is_some_and(|it| it.flags.contains(flags))
    }

    /// The host's address for device memory. It is mapped on first need, since most never is.
    pub(super) fn aperture(&self) -> Option<usize> {
        let is_mappable = self.base == 0 && self.has(MAPPABLE) && !self.is_shared;
        // SAFETY: only this maps device memory, and it runs once.
        *self.aperture.get_or_init(|| is_mappable.then(|| unsafe { self.map() }.ok())?)
    }

    /// Whether the host uses it, and needs flushes and invalidations for that.
    pub(crate) fn is_non_coherent(&self) -> bool {
        self.base != 0 && !self.has(Flags::HOST_COHERENT)
    }

    /// If the memory is non-coherent: `range`, widened to the units in which that is flushed and
    /// invalidated.
    pub(super) fn atoms(&self, range: &Range<u64>) -> Option<vk::MappedMemoryRange<'static>> {
        self.is_non_coherent().then(|| {
            let atom = self.context.adapter.properties.limits.non_coherent_atom_size;
            let (offset, end) = (range.start / atom * atom, range.end.next_multiple_of(atom));
            let size = end.min(self.size) - offset;
            vk::MappedMemoryRange::default().memory(self.memory).offset(offset).size(size)
        })
    }
}

/// A driver may refuse any host memory. NVIDIA's then says that it is out of memory.
fn refused_import(error: Error) -> Error {
    match error {
        Error::DeviceLost { .. } => error,
        _ => {
            let reason = error.reason();
            Error::unsupported(format!("the driver would not use this memory in place: {reason}"))
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Context { device, queues, usage, .. } = self.context;
        if self.is_non_coherent() {
            queues.iter().for_each(|queue| queue.forget(self.memory));
        }
        // SAFETY: an owner is dropped only once its work has ended. Null memory is ignored.
        unsafe {
            device.destroy_buffer(self.raw, None);
            device.free_memory(self.memory, None);
        }
        if let Some(memory_type) = self.memory_type {
            let mut usage = usage.lock();
            usage.allocations -= 1;
            usage.heaps[memory_type.heap] -= self.heap_bytes;
        }
    }
}
