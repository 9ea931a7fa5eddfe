//! Listing CUDA devices.

use cudarc::driver::{
    result::device,
    sys::{self, CUdevice_attribute as Attribute},
};

use super::{
    Cuda,
    library::{Library, cu, translate, version_name},
};
use crate::{
    Kind, Result,
    backends::Discovery,
    cpu::machine,
    driver::{DeviceInfo, HostAccess, KindInfo, RamCopies},
};

pub(crate) fn discover() -> Discovery {
    let mut found = Discovery::default();
    match Library::start() {
        Ok(library) => match translate("cuDeviceGetCount", device::get_count()) {
            Ok(count) => (0..count).for_each(|ordinal| found.add(describe(library, ordinal))),
            Err(error) => found.fail(&error),
        },
        Err(problem) => found.problems.push(problem),
    }
    found
}

pub(super) fn attribute(device: sys::CUdevice, name: Attribute) -> Result<usize> {
    // SAFETY: the device came from the driver.
    let value = unsafe { cu!(cuDeviceGetAttribute(out, name, device)) };
    value.map(|value: i32| value.unsigned_abs() as usize)
}

fn describe(library: Library, ordinal: i32) -> Result<Cuda> {
    let device = translate("cuDeviceGet", device::get(ordinal))?;
    // SAFETY: the device came from the driver.
    let memory = unsafe { cu!(cuDeviceTotalMem_v2(out, device)) }?;
    let name = translate("cuDeviceGetName", device::get_name(device))?;
    let attribute = |name| attribute(device, name);
    if attribute(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? == 0 {
        return Err(crate::Error::unsupported("the device lacks unified addressing"));
    }
    let pages_on_demand = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0;

    let longest_pitch = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH)?;

    let pinned = KindInfo::new(Kind::CudaPinned, HostAccess::Resident, machine::memory());
    let mut kinds = vec![
        KindInfo { sub_allocated: true, ..KindInfo::new(Kind::Cuda, HostAccess::Hidden, memory) },
        KindInfo { pinned: true, sub_allocated: true, imports: Some([1, 1]), ..pinned },
    ];
    if attribute(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)? != 0 {
        // Without paging on demand, touching managed memory during any kernel crashes.
        let host = if pages_on_demand { HostAccess::Faulting } else { HostAccess::Hidden };
        kinds.push(KindInfo::new(Kind::CudaManaged, host, memory));
    }

    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the call writes only the UUID. Unlike its first version, it tells MIG instances apart.
    let has_uuid = unsafe { cu!(cuDeviceGetUuid_v2(&raw mut uuid, device)) }.is_ok();
    if cfg!(unix) && has_uuid {
        let needs = [
            Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        ];
        let exports = needs.into_iter().all(|name| attribute(name).is_ok_and(|has| has != 0));
        kinds[0].exports = exports;
        kinds[0].attaches = if exports { &[Kind::Vulkan, Kind::Cuda] } else { &[Kind::Vulkan] };
    }

    Ok(Cuda {
        info: DeviceInfo {
            device_uuid: has_uuid.then(|| bytemuck::cast(uuid.bytes)),
            waits_spin: true,
            import_pins: true,
            ram_copies: RamCopies::Quick,
            longest_fill: 4,
            fast_fills: &[1, 4],
            ..DeviceInfo::new(name, version_name(library.version), kinds)
        },
        library,
        device,
        pages_on_demand,
        enabled_peers: Default::default(),
        longest_pitch,
        context: Default::default(),
        helpers: Default::default(),
        spare_events: Default::default(),
    })
}
