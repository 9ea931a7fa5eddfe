//! A physical device: its limits, and the memory types and queue family that its properties select.

use std::{cmp::Reverse, ffi::CStr};

use ash::vk::{self, MemoryPropertyFlags as Flags, QueueFlags};

use super::{library::Named, queue::MAX_QUEUES};
use crate::{Error, Kind, Result};

pub(super) const MAPPABLE: Flags =
    Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());

pub(super) const BUFFER_USAGE: vk::BufferUsageFlags = vk::BufferUsageFlags::from_raw(
    vk::BufferUsageFlags::TRANSFER_SRC.as_raw()
        | vk::BufferUsageFlags::TRANSFER_DST.as_raw()
        | vk::BufferUsageFlags::STORAGE_BUFFER.as_raw(),
);

pub(super) const OPAQUE_FD: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD;

#[derive(Clone, Copy)]
pub(super) struct MemoryType {
    pub(super) index: u32,
    pub(super) flags: Flags,
    pub(super) heap: usize,
    pub(super) heap_size: u64,
}

impl MemoryType {
    /// `set` has a bit for each type.
    pub(super) fn is_among(&self, set: u32) -> bool {
        set >> self.index & 1 == 1
    }
}

/// What is known of a device without opening it.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(crate) instance: ash::Instance,
    pub(crate) raw: vk::PhysicalDevice,
    pub(crate) device_uuid: [u8; 16],
    pub(crate) driver_uuid: [u8; 16],
    pub(super) properties: vk::PhysicalDeviceProperties,
    pub(super) driver: String,
    pub(super) has_nvidias_driver: bool,
    pub(super) largest_buffer: u64,
    /// The optional extensions that it has, all of which get enabled.
    pub(super) extensions: Vec<&'static CStr>,
    /// Imported host memory starts and ends at multiples of this.
    pub(super) import_alignment: Option<usize>,
    /// What it can do with descriptors of buffers' memory.
    pub(super) sharing: vk::ExternalMemoryFeatureFlags,
    /// The types for `vulkan` and for `vulkan-pinned`, the best first. Neither list is empty.
    pub(super) device_types: Vec<MemoryType>,
    pub(super) pinned_types: Vec<MemoryType>,
    pub(crate) family: u32,
    pub(super) queues: u32,
    pub(super) timestamp_bits: u32,
    /// The device works in the host's cached RAM.
    pub(super) shares_ram: bool,
    /// It has memory of its own, and can run the copy shader.
    pub(super) copies_by_shader: bool,
}

pub(super) fn text(name: Result<&CStr, impl Sized>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

impl Adapter {
    /// The device must be one of the instance's, which is never destroyed.
    pub(super) unsafe fn new(instance: &ash::Instance, raw: vk::PhysicalDevice) -> Result<Self> {
        // SAFETY: the caller's condition. These calls only ask.
        let (properties, memory, families, offered) = unsafe {
            (
                instance.get_physical_device_properties(raw),
                instance.get_physical_device_memory_properties(raw),
                instance.get_physical_device_queue_family_properties(raw),
                instance.enumerate_device_extension_properties(raw),
            )
        };
        if properties.api_version < vk::API_VERSION_1_2 {
            let name = text(properties.device_name_as_c_str());
            return Err(Error::unsupported(format!("the driver of {name} predates Vulkan 1.2")));
        }
        let offered = offered.named("vkEnumerateDeviceExtensionProperties")?;
        let mut extensions = vec![
            ash::ext::external_memory_host::NAME,
            ash::khr::external_memory_fd::NAME,
            ash::khr::push_descriptor::NAME,
            // Only with this may timestamps of different submissions and queues be compared.
            ash::ext::calibrated_timestamps::NAME,
        ];
        extensions
            .retain(|&name| offered.iter().any(|it| it.extension_name_as_c_str() == Ok(name)));
        let imports = extensions.contains(&ash::ext::external_memory_host::NAME);

        let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut v13 = vk::PhysicalDeviceVulkan13Properties::default().max_buffer_size(u64::MAX);
        let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut all =
            vk::PhysicalDeviceProperties2::default().push_next(&mut v11).push_next(&mut v12);
        if properties.api_version >= vk::API_VERSION_1_3 {
            all = all.push_next(&mut v13);
        }
        if imports {
            all = all.push_next(&mut host);
        }
        let mut features = vk::PhysicalDeviceVulkan12Features::default();
        // SAFETY: the device knows each structure in the chains.
        unsafe {
            instance.get_physical_device_properties2(raw, &mut all);
            let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
            instance.get_physical_device_features2(raw, &mut all);
        }

        let mut external = vk::ExternalBufferProperties::default();
        if cfg!(unix) && extensions.contains(&ash::khr::external_memory_fd::NAME) {
            let buffer = vk::PhysicalDeviceExternalBufferInfo::default()
                .usage(BUFFER_USAGE)
                .handle_type(OPAQUE_FD);
            // SAFETY: the call only asks.
            unsafe {
                instance.get_physical_device_external_buffer_properties(raw, &buffer, &mut external)
            };
        }

        let types = ordinary_types(&memory);
        let (device_types, pinned_types) = (device_types(&types), pinned_types(&types));
        let usable = !device_types.is_empty() && !pinned_types.is_empty();
        let Some((family, queues)) = queue_family(&families).filter(|_| usable) else {
            return Err(Error::unsupported("the device has no memory or no queue for transfers"));
        };
        let (name, version) = (text(v12.driver_name_as_c_str()), text(v12.driver_info_as_c_str()));
        let minor = vk::api_version_minor(properties.api_version);
        let shares_ram = properties.device_type != vk::PhysicalDeviceType::DISCRETE_GPU
            && device_types[0].flags.contains(MAPPABLE | Flags::HOST_CACHED);
        Ok(Self {
            shares_ram,
            copies_by_shader: !shares_ram
                && features.storage_buffer8_bit_access == vk::TRUE
                && queues.queue_flags.contains(QueueFlags::COMPUTE)
                && extensions.contains(&ash::khr::push_descriptor::NAME),
            instance: instance.clone(),
            raw,
            device_uuid: v11.device_uuid,
            driver_uuid: v11.driver_uuid,
            properties,
            driver: format!("Vulkan 1.{minor}, {name} {version}"),
            has_nvidias_driver: v12.driver_id == vk::DriverId::NVIDIA_PROPRIETARY,
            largest_buffer: v11.max_memory_allocation_size.min(v13.max_buffer_size),
            extensions,
            import_alignment: usize::try_from(host.min_imported_host_pointer_alignment)
                .ok()
                .filter(|&alignment| alignment > 0),
            sharing: external.external_memory_properties.external_memory_features,
            device_types,
            pinned_types,
            family,
            queues: queues.queue_count.min(MAX_QUEUES.try_into().unwrap_or(1)),
            timestamp_bits: queues.timestamp_valid_bits,
        })
    }

    pub(super) fn types(&self, kind: Kind) -> &[MemoryType] {
        if kind == Kind::VulkanPinned { &self.pinned_types } else { &self.device_types }
    }

    pub(super) fn is_discrete(&self) -> bool {
        self.properties.device_type == vk::PhysicalDeviceType::DISCRETE_GPU
    }

    /// Whether the host and the device see each other's writes to pinned memory without being told.
    pub(super) fn is_coherent(&self) -> bool {
        self.pinned_types[0].flags.contains(Flags::HOST_COHERENT)
    }
}

/// Types with any other flag are for special uses, and most need a feature.
fn ordinary_types(memory: &vk::PhysicalDeviceMemoryProperties) -> Vec<MemoryType> {
    let ordinary = MAPPABLE | Flags::DEVICE_LOCAL | Flags::HOST_CACHED;
    let types = (0..).zip(memory.memory_types_as_slice()).map(|(index, it)| {
        let heap = it.heap_index as usize;
        MemoryType {
            index,
            flags: it.property_flags,
            heap,
            heap_size: memory.memory_heaps[heap].size,
        }
    });
    types.filter(|it| ordinary.contains(it.flags)).collect()
}

/// Those of the largest device-local heap. One that the host can map lets it do short writes itself.
fn device_types(all: &[MemoryType]) -> Vec<MemoryType> {
    let local = all.iter().filter(|it| it.flags.contains(Flags::DEVICE_LOCAL));
    let heap = local.clone().min_by_key(|it| Reverse(it.heap_size)).map(|it| it.heap);
    let mut types: Vec<_> = local.filter(|it| Some(it.heap) == heap).copied().collect();
    types.sort_by_key(|it| {
        Reverse([MAPPABLE, MAPPABLE | Flags::HOST_CACHED].map(|flags| it.flags.contains(flags)))
    });
    types
}

/// Cached memory comes before coherent memory, because the host reads any other many times slower.
fn pinned_types(all: &[MemoryType]) -> Vec<MemoryType> {
    let mut types = all.to_vec();
    types.retain(|it| it.flags.contains(Flags::HOST_VISIBLE));
    types.sort_by_key(|it| {
        let has = |flag| it.flags.contains(flag);
        let in_ram = !has(Flags::DEVICE_LOCAL);
        Reverse((has(Flags::HOST_CACHED), has(Flags::HOST_COHERENT), in_ram, it.heap_size))
    });
    // The layers above are told once whether the kind is coherent.
    if types.first().is_some_and(|best| best.flags.contains(Flags::HOST_COHERENT)) {
        types.retain(|it| it.flags.contains(Flags::HOST_COHERENT));
    }
    types
}

/// A family that only transfers may be far slower than the card's memory, so it is the last resort.
/// One without graphics leaves a program's rendering alone.
fn queue_family(all: &[vk::QueueFamilyProperties]) -> Option<(u32, vk::QueueFamilyProperties)> {
    let general = QueueFlags::COMPUTE | QueueFlags::GRAPHICS;
    let usable = (0..).zip(all.iter().copied()).filter(|(_, it)| {
        it.queue_count > 0 && it.queue_flags.intersects(general | QueueFlags::TRANSFER)
    });
    usable.min_by_key(|(_, it)| {
        let has = |flags| it.queue_flags.intersects(flags);
        (!has(general), has(QueueFlags::GRAPHICS), Reverse(it.queue_count))
    })
}
