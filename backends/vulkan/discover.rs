//! Listing Vulkan devices.

use ash::vk::{self, ExternalMemoryFeatureFlags as Features};

use super::{
    Vulkan,
    adapter::{Adapter, MAPPABLE, text},
    library::Named,
};
use crate::{
    Kind, Result,
    backends::Discovery,
    driver::{DeviceInfo, HostAccess, KindInfo, RamCopies},
};

pub(crate) fn discover() -> Discovery {
    // SAFETY: the loader's initialisers have no conditions.
    match unsafe { ash::Entry::load() } {
        Ok(loader) => discover_through(loader),
        Err(_) => {
            let problems = vec!["the Vulkan loader could not be loaded".to_owned()];
            Discovery { problems, ..Discovery::default() }
        }
    }
}

pub(crate) fn discover_through(loader: ash::Entry) -> Discovery {
    let mut found = Discovery::default();
    match adapters(&loader) {
        Ok(adapters) => adapters.into_iter().for_each(|adapter| found.add(adapter.map(describe))),
        Err(error) => found.fail(&error),
    }
    // The instance lives as long as the process, so its loader must too.
    std::mem::forget(loader);
    found
}

fn adapters(loader: &ash::Entry) -> Result<Vec<Result<Adapter>>> {
    let program =
        vk::ApplicationInfo::default().engine_name(c"memdom").api_version(vk::API_VERSION_1_3);
    let info = vk::InstanceCreateInfo::default().application_info(&program);
    // SAFETY: the description is complete, and the instance is never destroyed.
    unsafe {
        let instance = loader.create_instance(&info, None).named("vkCreateInstance")?;
        let devices = instance.enumerate_physical_devices().named("vkEnumeratePhysicalDevices")?;
        Ok(devices.into_iter().map(|device| Adapter::new(&instance, device)).collect())
    }
}

fn describe(adapter: Adapter) -> Vulkan {
    let kind = |kind, host| {
        let memory = adapter.types(kind)[0];
        let size = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
        KindInfo {
            largest_allocation: size(adapter.largest_buffer.min(memory.heap_size)),
            kernel_reach: false,
            // Ranges start at multiples of 256, which is the largest atom that Vulkan allows.
            sub_allocated: true,
            ..KindInfo::new(kind, host, size(memory.heap_size))
        }
    };
    let [exports, attaches] =
        [Features::EXPORTABLE, Features::IMPORTABLE].map(|it| adapter.sharing.contains(it));
    let kinds = vec![
        KindInfo {
            has_addresses: false,
            exports,
            attaches: match attaches {
                false => &[],
                // No specification promises that CUDA's descriptors are opaque ones, but they are.
                true if adapter.has_nvidias_driver => &[Kind::Vulkan, Kind::Cuda],
                true => &[Kind::Vulkan],
            },
            has_aperture: adapter.device_types[0].flags.contains(MAPPABLE),
            ..kind(Kind::Vulkan, HostAccess::Hidden)
        },
        KindInfo {
            pinned: true,
            // One holder's flushes and invalidations would not cover another's work.
            exports: exports && adapter.is_coherent(),
            attaches: if attaches && adapter.is_coherent() { &[Kind::VulkanPinned] } else { &[] },
            // Flushing or invalidating one piece's bytes also touches its neighbours'.
            one_range: !adapter.is_coherent(),
            imports: adapter.import_alignment.map(|alignment| [alignment; 2]),
            ..kind(Kind::VulkanPinned, HostAccess::Resident)
        },
    ];
    let name = text(adapter.properties.device_name_as_c_str());
    let info = DeviceInfo {
        device_uuid: Some(adapter.device_uuid),
        driver_uuid: adapter.driver_uuid,
        is_gpu: adapter.properties.device_type != vk::PhysicalDeviceType::CPU,
        shares_ram: adapter.shares_ram,
        import_pins: adapter.import_alignment.is_some(),
        ram_copies: RamCopies::Never,
        copies_runs: true,
        longest_fill: 4,
        fills_anywhere: true,
        fast_fills: &[1, 2, 4],
        ..DeviceInfo::new(name, adapter.driver.clone(), kinds)
    };
    Vulkan { info, adapter, context: Default::default() }
}
