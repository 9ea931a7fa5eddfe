//! Listing OpenCL devices, and what each can do.

use std::sync::OnceLock;

use cl3::{ext::*, types::cl_device_info};

use super::{
    OpenCl,
    extensions::Extensions,
    identity::{self, Identity},
    library,
    query::{Answer, DeviceId},
};
use crate::{
    Error, Kind, Result,
    backends::Discovery,
    base::ALIGNMENT,
    cpu::machine,
    driver::{DeviceInfo, HostAccess, KindInfo, Quirks},
};

pub(crate) fn discover() -> Discovery {
    let mut found = Discovery::default();
    let platforms = cl3::platform::get_platform_ids().unwrap_or_else(|code| {
        match (cl3::load_library(), code) {
            (Err(why), _) => {
                found.problems.push(format!("the ICD loader could not be loaded ({why})"))
            }
            (_, CL_PLATFORM_NOT_FOUND_KHR) => {
                found.problems.push("the ICD loader found no driver".into())
            }
            _ => found.fail(&library::error("clGetPlatformIDs", code)),
        }
        Vec::new()
    });
    let mut empty = Vec::new();
    for platform in platforms {
        match cl3::device::get_device_ids(platform, CL_DEVICE_TYPE_ALL) {
            Ok(devices) if devices.is_empty() => empty.push(identity::platform_name(platform)),
            Ok(devices) => {
                // SAFETY: the devices that a platform lists are never released.
                let devices = devices.into_iter().map(|id| unsafe { DeviceId::new(id) });
                devices.for_each(|device| found.add(OpenCl::describe(device)));
            }
            Err(code) => found.fail(&library::error("clGetDeviceIDs", code)),
        }
    }
    empty.retain(|platform| found.devices.is_empty() || !identity::is_often_empty(platform));
    found.problems.extend(empty.iter().map(|platform| identity::why_empty(platform)));
    found
}

impl OpenCl {
    pub(super) fn describe(device: DeviceId) -> Result<Self> {
        let ask = |name| device.ask(name);
        let full_version = ask(CL_DEVICE_VERSION).text()?;
        // The specification fixes the form "OpenCL <major>.<minor> <anything>".
        let version = full_version.split(' ').nth(1).unwrap_or_default();
        if version < "1.2" {
            return Err(Error::unsupported(format!("{full_version:?} is older than OpenCL 1.2")));
        }
        if ask(CL_DEVICE_AVAILABLE).number::<u32>()? == 0 {
            return Err(Error::unsupported("the driver reports the device as not available"));
        }
        if full_version.contains("Oclgrind") {
            super::confine::start().map_err(Error::io)?;
        }
        let platform = ask(CL_DEVICE_PLATFORM).number::<usize>()?;
        let extensions = ask(CL_DEVICE_EXTENSIONS).text()?;
        // SAFETY: the platform is the device's.
        let functions = unsafe { Extensions::resolve(platform as _, &extensions) };
        // A simulator claims every type at once.
        let device_type = ask(CL_DEVICE_TYPE).number::<u64>()? & !CL_DEVICE_TYPE_DEFAULT;
        let is_cpu = device_type == CL_DEVICE_TYPE_CPU;
        let shares_ram = is_cpu
            || ask(CL_DEVICE_HOST_UNIFIED_MEMORY).number::<u32>().is_ok_and(|unified| unified != 0);

        let identity = Identity::of(device, device_type, &extensions)?;
        let driver_version = ask(CL_DRIVER_VERSION).text()?;
        let mut numbers = driver_version.split(['.', '-']).map(|number| number.parse().ok());
        let release = [(); 2].map(|()| numbers.next().flatten().unwrap_or(0));
        let quirks = identity.quirks(release, is_cpu);

        let is_gpu = device_type == CL_DEVICE_TYPE_GPU;
        let mut kinds = kinds(ask, version >= "2.0", functions.has_usm(), shares_ram, &quirks)?;
        // Drivers that work in RAM use it in place only from a page on, and GPUs only whole lines.
        kinds[0].imports = shares_ram.then_some([4096, if is_gpu { 64 } else { 1 }]);
        if functions.clImportMemoryARM.is_some() {
            // An import must have its cache lines to itself, and be aligned for any kernel's type.
            let line =
                (ask(CL_DEVICE_GLOBAL_MEM_CACHELINE_SIZE).number::<u32>()? as usize).max(ALIGNMENT);
            kinds[0].imports = Some([line.max(kinds[0].kernel_alignment), line]);
        }
        let has_uuid = extensions.contains("cl_khr_device_uuid");
        let device_uuid = has_uuid.then(|| ask(CL_DEVICE_UUID_KHR).number().ok()).flatten();
        if cfg!(unix) && device_uuid.is_some() && functions.has_external_memory() {
            // No specification promises that CUDA's descriptors are opaque ones, but NVIDIA's are.
            let is_nvidia = identity == Identity::Nvidia;
            kinds[0].attaches =
                if is_nvidia { &[Kind::Vulkan, Kind::Cuda] } else { &[Kind::Vulkan] };
        }
        let driver = format!("{full_version}, driver {driver_version}");
        let info = DeviceInfo {
            device_uuid,
            is_gpu,
            shares_ram,
            waits_spin: identity == Identity::Nvidia,
            runs_inline: identity == Identity::IntelCpu,
            longest_fill: 128,
            fast_fills: if shares_ram { &[1] } else { &[] },
            quirks,
            ..DeviceInfo::new(ask(CL_DEVICE_NAME).text()?, driver, kinds)
        };
        Ok(Self {
            info,
            platform,
            device,
            extensions: functions,
            attached: Default::default(),
            migrates_svm: version >= "2.1",
            forces_host_memory: extensions.contains("cl_intel_mem_force_host_memory"),
            context: OnceLock::new(),
            opening: Default::default(),
            helpers: OnceLock::new(),
            latest_launches: Default::default(),
        })
    }
}

fn kinds(
    ask: impl Fn(cl_device_info) -> Answer,
    may_have_svm: bool,
    has_usm: bool,
    shares_ram: bool,
    quirks: &Quirks,
) -> Result<Vec<KindInfo>> {
    use HostAccess::{Faulting, Hidden, Mappable, Resident};
    // A map that copies is no quicker than a read or a write, so it is never used.
    let mappable_unless = |maps_copy| if maps_copy { Hidden } else { Mappable };
    // On a card, shared USM migrates when the host faults on it, and a system call gets `EFAULT`.
    let shared_usm = if shares_ram { Resident } else { Faulting };
    let memory = ask(CL_DEVICE_GLOBAL_MEM_SIZE).number::<u64>()?;
    let largest = ask(CL_DEVICE_MAX_MEM_ALLOC_SIZE).number::<u64>()?;
    let largest = isize::try_from(largest).unwrap_or(isize::MAX).unsigned_abs();
    let sub_buffer_alignment =
        (ask(CL_DEVICE_MEM_BASE_ADDR_ALIGN).number::<u32>()? as usize / 8).max(1);
    let info = |kind, host, one_range| {
        let pinned = matches!(kind, Kind::OpenClPinned | Kind::UsmHost);
        let padding = if kind == Kind::OpenClPinned { ALIGNMENT } else { 0 };
        KindInfo {
            memory: if pinned { machine::memory() as u64 } else { memory },
            pinned,
            has_addresses: kind != Kind::OpenCl,
            kernel_reach: kind != Kind::OpenClPinned,
            one_range,
            // A sub-buffer takes no further sub-buffers, and a map of SVM bars its whole allocation.
            sub_allocated: false,
            kernel_alignment: if kind == Kind::OpenCl { sub_buffer_alignment } else { 1 },
            lends_an_alias: kind == Kind::OpenClPinned,
            ..KindInfo::new(kind, host, largest.saturating_sub(padding))
        }
    };
    let mut kinds = vec![
        info(Kind::OpenCl, mappable_unless(quirks.buffer_maps_copy), true),
        info(Kind::OpenClPinned, Resident, false),
    ];

    let flags =
        |wanted: bool, name| wanted.then(|| ask(name).number::<u64>().ok()).flatten().unwrap_or(0);
    let svm = flags(cfg!(feature = "svm") && may_have_svm, CL_DEVICE_SVM_CAPABILITIES);
    if svm & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER != 0 {
        kinds.push(info(Kind::SvmCoarse, mappable_unless(quirks.svm_maps_copy), true));
    }
    if svm & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0 {
        kinds.push(info(Kind::SvmFine, Resident, false));
    }
    for (kind, host, name) in [
        (Kind::UsmHost, Resident, CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL),
        (Kind::UsmDevice, Hidden, CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL),
        (Kind::UsmShared, shared_usm, CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL),
    ] {
        let usm = flags(cfg!(feature = "usm") && has_usm, name);
        if usm & CL_UNIFIED_SHARED_MEMORY_ACCESS_INTEL != 0 {
            // Without concurrent access, host and device take turns at the whole allocation.
            let in_turns = usm & CL_UNIFIED_SHARED_MEMORY_CONCURRENT_ACCESS_INTEL == 0;
            kinds.push(info(kind, host, host != Hidden && in_turns));
        }
    }
    Ok(kinds)
}
