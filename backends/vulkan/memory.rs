//! Allocations. Each is one `VkBuffer` over the whole of its own `VkDeviceMemory`.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{Arc, OnceLock},
};

use ash::vk::{self, MemoryPropertyFlags as Flags};

use super::{
    Context,
    adapter::{BUFFER_USAGE, MAPPABLE, MemoryType},
    library::Named,
};
use crate::{
    Error, Kind, Result,
    base::{Memory, Place},
};

const HOST_ALLOCATION: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// What is allocated. A driver need not refuse to pass its limits, so they are kept here.
#[derive(Default)]
pub(super) struct Usage {
    allocations: u32,
    heaps: [u64; vk::MAX_MEMORY_HEAPS],
}

/// Whether others hold a buffer's memory too.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(not(unix), allow(dead_code, reason = "only Unix shares memory"))]
pub(super) enum Origin {
    #[default]
    Private,
    Exported,
    Attached,
}

/// The `object` of a [`Place`] is the address of one of these.
pub(crate) struct Buffer {
    pub(super) context: &'static Context,
    pub(crate) raw: vk::Buffer,
    pub(crate) memory: vk::DeviceMemory,
    /// `Some` once the memory is counted in [`Usage`].
    memory_type: Option<MemoryType>,
    pub(super) size: u64,
    pub(super) origin: Origin,
    /// The address of pinned memory, or 0.
    pub(super) base: usize,
    aperture: OnceLock<Option<usize>>,
}

/// A range of non-coherent memory, widened to the units in which it is flushed and invalidated.
#[derive(Clone, Copy)]
pub(super) struct Atoms {
    pub(super) memory: vk::DeviceMemory,
    offset: u64,
    size: u64,
}

impl Atoms {
    pub(super) fn range(self) -> vk::MappedMemoryRange<'static> {
        vk::MappedMemoryRange::default().memory(self.memory).offset(self.offset).size(self.size)
    }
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
        handle_types: vk::ExternalMemoryHandleTypeFlags,
    ) -> Result<(Self, u32)> {
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(handle_types);
        let mut info = vk::BufferCreateInfo::default().size(len as u64).usage(BUFFER_USAGE);
        if !handle_types.is_empty() {
            info = info.push_next(&mut external);
        }
        // SAFETY: the description is complete, and the length is within the device's limit.
        let (raw, needs) = unsafe {
            let raw = context.device.create_buffer(&info, None).named("vkCreateBuffer")?;
            (raw, context.device.get_buffer_memory_requirements(raw))
        };
        let (memory, memory_type, origin, base, aperture) = Default::default();
        let buffer =
            Self { context, raw, memory, memory_type, size: needs.size, origin, base, aperture };
        Ok((buffer, needs.memory_type_bits))
    }

    /// Gives the buffer its memory. `info` may name memory to import, which must outlive it.
    pub(super) unsafe fn bind(
        &mut self,
        memory_type: MemoryType,
        info: vk::MemoryAllocateInfo<'_>,
    ) -> Result<()> {
        let (device, limits) = (&self.context.device, &self.context.adapter.properties.limits);
        let mut usage = self.context.usage.lock();
        let free = memory_type.heap_size - usage.heaps[memory_type.heap];
        if self.heap_bytes() > free {
            return Err(Error::out_of_memory(format!("the heap has {free} bytes free")));
        } else if usage.allocations >= limits.max_memory_allocation_count {
            let count = usage.allocations;
            return Err(Error::out_of_memory(format!("the driver allows {count} allocations")));
        }
        usage.allocations += 1;
        usage.heaps[memory_type.heap] += self.heap_bytes();
        drop(usage);
        self.memory_type = Some(memory_type);
        let info = info.allocation_size(self.size).memory_type_index(memory_type.index);
        // SAFETY: the size and type are those that the buffer needs.
        unsafe {
            self.memory = device.allocate_memory(&info, None).named("vkAllocateMemory")?;
            device.bind_buffer_memory(self.raw, self.memory, 0).named("vkBindBufferMemory")
        }
    }

    /// Takes the first of `types` that a buffer may have.
    fn allocate(context: &'static Context, len: usize, types: &[MemoryType]) -> Result<Self> {
        let (mut buffer, allowed) = Self::unbound(context, len, Default::default())?;
        let chosen = first_allowed(types.iter(), allowed)?;
        // SAFETY: nothing is imported.
        unsafe { buffer.bind(chosen, vk::MemoryAllocateInfo::default()) }?;
        Ok(buffer)
    }

    pub(super) fn on_device(context: &'static Context, len: usize) -> Result<Self> {
        let types = &context.adapter.device_types;
        Self::allocate(context, len, types).or_else(|error| {
            // The part of a heap that the host can map may run out before the heap does.
            match types.iter().position(|it| !it.flags.contains(MAPPABLE)) {
                Some(hidden @ 1..) if matches!(error, Error::OutOfMemory { .. }) => {
                    Self::allocate(context, len, &types[hidden..])
                }
                _ => Err(error),
            }
        })
    }

    pub(super) fn pinned(context: &'static Context, len: usize) -> Result<Self> {
        let mut buffer = Self::allocate(context, len, &context.adapter.pinned_types)?;
        // SAFETY: the memory is new and host-visible.
        buffer.base = unsafe { buffer.map() }?;
        Ok(buffer)
    }

    /// The range must outlive the result.
    pub(super) unsafe fn import(
        context: &'static Context,
        address: usize,
        len: usize,
    ) -> Result<Self> {
        let Context { adapter, device, .. } = context;
        let fits =
            |unit| (address | len).is_multiple_of(unit) && len as u64 <= adapter.largest_buffer;
        if !adapter.import_alignment.is_some_and(fits) {
            return Err(Error::unsupported("the driver cannot import this memory"));
        }
        #[cfg(target_os = "linux")]
        if adapter.has_nvidias_driver {
            super::screen::check_host_memory(address..address + len)?;
        }
        let (pointer, mut host) =
            (address as *mut c_void, vk::MemoryHostPointerPropertiesEXT::default());
        let calls = ash::ext::external_memory_host::Device::new(&adapter.instance, device);
        let ask = calls.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is enabled, and the address is aligned and live.
        unsafe { ask(device.handle(), HOST_ALLOCATION, pointer, &raw mut host) }
            .result()
            .named("vkGetMemoryHostPointerPropertiesEXT")
            .map_err(refused_import)?;
        let (mut buffer, allowed) = Self::unbound(context, len, HOST_ALLOCATION)?;
        if buffer.size > len as u64 {
            return Err(Error::unsupported("the driver wants more memory than there is to import"));
        }
        buffer.size = len as u64;
        // The host uses its own address, which no flush would reach.
        let coherent = adapter.pinned_types.iter().filter(|it| it.flags.contains(MAPPABLE));
        let chosen = first_allowed(coherent, allowed & host.memory_type_bits)?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(HOST_ALLOCATION)
            .host_pointer(pointer);
        // SAFETY: the caller's condition.
        unsafe { buffer.bind(chosen, vk::MemoryAllocateInfo::default().push_next(&mut import)) }
            .map_err(refused_import)?;
        buffer.base = address;
        Ok(buffer)
    }

    /// The memory must be host-visible and not mapped, with no other thread mapping it.
    pub(super) unsafe fn map(&self) -> Result<usize> {
        let (device, flags) = (&self.context.device, vk::MemoryMapFlags::empty());
        // SAFETY: the caller's condition. Freeing the memory unmaps it.
        let address = unsafe { device.map_memory(self.memory, 0, vk::WHOLE_SIZE, flags) };
        address.named("vkMapMemory").map(|address| address as usize)
    }

    /// It belongs to the external queue family, except during a submission.
    pub(super) fn is_shared(&self) -> bool {
        self.origin != Origin::Private
    }

    /// Attaching to memory takes no more of its heap.
    fn heap_bytes(&self) -> u64 {
        if self.origin == Origin::Attached { 0 } else { self.size }
    }

    fn has(&self, flags: Flags) -> bool {
        self.memory_type.is_some_and(|it| it.flags.contains(flags))
    }

    /// The host's address for device memory. It is mapped on first need, since most never is.
    pub(super) fn aperture(&self) -> Option<usize> {
        let is_mappable = self.base == 0 && self.has(MAPPABLE) && !self.is_shared();
        // SAFETY: only this maps device memory, and it runs once.
        *self.aperture.get_or_init(|| is_mappable.then(|| unsafe { self.map() }.ok())?)
    }

    /// Whether the host uses it, and needs flushes and invalidations for that.
    pub(crate) fn is_non_coherent(&self) -> bool {
        self.base != 0 && !self.has(Flags::HOST_COHERENT)
    }

    /// The atoms that hold `range`, if the memory is non-coherent.
    pub(super) fn atoms(&self, range: &Range<u64>) -> Option<Atoms> {
        self.is_non_coherent().then(|| {
            let atom = self.context.adapter.properties.limits.non_coherent_atom_size;
            let (offset, end) = (range.start / atom * atom, range.end.next_multiple_of(atom));
            Atoms { memory: self.memory, offset, size: end.min(self.size) - offset }
        })
    }
}

pub(super) fn first_allowed<'a>(
    mut types: impl Iterator<Item = &'a MemoryType>,
    allowed: u32,
) -> Result<MemoryType> {
    let found = types.find(|it| allowed >> it.index & 1 == 1);
    found.copied().ok_or_else(|| Error::unsupported("no memory type suits the buffer"))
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
            usage.heaps[memory_type.heap] -= self.heap_bytes();
        }
    }
}
