//! A loader in front of lavapipe, which gives it the properties of a card, and their consequences.
//!
//! Non-coherent memory gets a cache of its own. Each queue holds its submissions back until they
//! are waited for, or have been polled a few times, so that a missing wait gives wrong bytes.
#![allow(unsafe_op_in_unsafe_fn, reason = "every hook is called under Vulkan's own conditions")]

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::{CStr, c_char, c_void},
    mem::transmute,
    slice,
    sync::OnceLock,
};

use ash::vk::{self, Handle, MemoryPropertyFlags as Flags, Result as Code};

use super::cache::Cache;
use crate::base::Mutex;

pub(super) const ATOM: usize = 256;

#[derive(Clone)]
pub(super) struct Card {
    pub(super) heaps: &'static [u64],
    /// Each with its heap.
    pub(super) types: Vec<(Flags, u32)>,
    /// Each with its number of queues. None has a clock.
    pub(super) families: Vec<(vk::QueueFlags, u32)>,
    pub(super) max_allocations: u32,
    pub(super) max_allocation: u64,
    pub(super) max_buffer: u64,
    /// Allocations of this type fail.
    pub(super) exhausted_type: Option<u32>,
    /// Buffers have no room, and fills are only counted.
    pub(super) is_hollow: bool,
}

/// What was done with one device.
#[derive(Clone, Default)]
pub(super) struct Record {
    pub(super) family: u32,
    /// The type of each allocation so far.
    pub(super) types: Vec<u32>,
    /// The bytes that each submission filled.
    pub(super) submissions: Vec<u64>,
    /// How many times a pipeline was asked for.
    pub(super) pipelines: usize,
    pub(super) refuses_pipelines: bool,
    /// Polls find no progress.
    pub(super) is_paused: bool,
    pub(super) is_lost: bool,
}

struct Submission {
    commands: vk::CommandBuffer,
    waits: Vec<(vk::Semaphore, u64)>,
    signal: (vk::Semaphore, u64),
}

pub(super) struct Device {
    card: Card,
    real: ash::Device,
    pub(super) record: Record,
    memory: BTreeMap<vk::DeviceMemory, (Flags, u64, Option<Cache>)>,
    held: Vec<VecDeque<Submission>>,
    polls: usize,
}

/// The card that is being listed and opened.
pub(super) static CARD: Mutex<Option<Card>> = Mutex::new(None);
/// In the order of opening. A fake queue's handle holds an index here, and its own.
pub(super) static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());
static FILLED: Mutex<BTreeMap<vk::CommandBuffer, u64>> = Mutex::new(BTreeMap::new());
static HOLLOW: Mutex<Vec<vk::Buffer>> = Mutex::new(Vec::new());
static LOADER: OnceLock<ash::Entry> = OnceLock::new();
/// The loader's own functions, which serve every instance and device.
static REAL: OnceLock<(ash::Instance, ash::Device)> = OnceLock::new();

fn card() -> Card {
    CARD.lock().clone().expect("a card is being opened")
}

fn real() -> &'static (ash::Instance, ash::Device) {
    REAL.get().expect("there is an instance")
}

fn with<T>(device: vk::Device, work: impl FnOnce(&mut Device) -> T) -> T {
    work(DEVICES.lock().iter_mut().find(|it| it.real.handle() == device).expect("it is open"))
}

pub(super) fn loader() -> ash::Entry {
    // SAFETY: the real loader's initialisers have no conditions, and `look_up` passes on to it.
    unsafe {
        LOADER.get_or_init(|| ash::Entry::load().expect("this test needs a Vulkan loader"));
        ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr: look_up })
    }
}

unsafe extern "system" fn look_up(of: vk::Instance, name: *const c_char) -> vk::PFN_vkVoidFunction {
    let loader = LOADER.get()?;
    if !of.is_null() {
        let function = |name: &CStr| transmute(loader.get_instance_proc_addr(of, name.as_ptr()));
        let device = || ash::Device::load_with(function, vk::Device::null());
        REAL.get_or_init(|| (ash::Instance::load(loader.static_fn(), of), device()));
    }
    hook(name).or_else(|| loader.get_instance_proc_addr(of, name))
}

/// Defines each function with Vulkan's convention, and `hook`, which finds it by its name there.
macro_rules! hooks {
    ($($text:literal fn $name:ident($($argument:tt: $type:ty),*) $(-> $out:ty)? $body:block)*) => {
        $(unsafe extern "system" fn $name($($argument: $type),*) $(-> $out)? $body)*

        unsafe fn hook(name: *const c_char) -> vk::PFN_vkVoidFunction {
            let function = match CStr::from_ptr(name).to_str().ok()? {
                $($text => $name as *const (),)*
                _ => return None,
            };
            transmute::<*const (), vk::PFN_vkVoidFunction>(function)
        }
    };
}

type Physical = vk::PhysicalDevice;
type Unused = *const vk::AllocationCallbacks<'static>;

hooks! {
    "vkGetDeviceProcAddr" fn look_up_in(device: vk::Device, name: *const c_char) -> vk::PFN_vkVoidFunction {
        hook(name).or_else(|| real().0.get_device_proc_addr(device, name))
    }

    "vkGetPhysicalDeviceProperties" fn properties(of: Physical, out: &mut vk::PhysicalDeviceProperties) {
        *out = real().0.get_physical_device_properties(of);
        // It stays a CPU, by which the tests tell lavapipe from a real card.
        out.limits.max_memory_allocation_count = card().max_allocations;
        out.limits.non_coherent_atom_size = ATOM as u64;
    }

    "vkGetPhysicalDeviceProperties2" fn limits(of: Physical, out: &mut vk::PhysicalDeviceProperties2<'_>) {
        real().0.get_physical_device_properties2(of, out);
        let mut next = out.p_next.cast::<vk::BaseOutStructure<'_>>();
        while !next.is_null() {
            if (*next).s_type == vk::StructureType::PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES {
                let v11 = next.cast::<vk::PhysicalDeviceVulkan11Properties<'_>>();
                (*v11).max_memory_allocation_size = card().max_allocation;
            } else if (*next).s_type == vk::StructureType::PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES {
                let v13 = next.cast::<vk::PhysicalDeviceVulkan13Properties<'_>>();
                (*v13).max_buffer_size = card().max_buffer;
            }
            next = (*next).p_next;
        }
    }

    "vkGetPhysicalDeviceMemoryProperties" fn memory(_: Physical, out: *mut vk::PhysicalDeviceMemoryProperties) {
        let (card, mut all) = (card(), vk::PhysicalDeviceMemoryProperties::default());
        for (slot, &size) in all.memory_heaps.iter_mut().zip(card.heaps) {
            (slot.size, all.memory_heap_count) = (size, all.memory_heap_count + 1);
        }
        for (slot, (property_flags, heap_index)) in all.memory_types.iter_mut().zip(card.types) {
            *slot = vk::MemoryType { property_flags, heap_index };
            all.memory_type_count += 1;
        }
        out.write(all);
    }

    "vkGetPhysicalDeviceQueueFamilyProperties" fn families(_: Physical, count: *mut u32, out: *mut vk::QueueFamilyProperties) {
        count.write(0);
        for (index, (queue_flags, queue_count)) in card().families.into_iter().enumerate() {
            *count += 1;
            if !out.is_null() {
                let family = vk::QueueFamilyProperties { queue_flags, queue_count, ..Default::default() };
                out.add(index).write(family);
            }
        }
    }

    "vkEnumerateDeviceExtensionProperties" fn extensions(_: Physical, _: *const c_char, count: *mut u32, out: *mut vk::ExtensionProperties) -> Code {
        count.write(1);
        if !out.is_null() {
            let named = vk::ExtensionProperties::default().extension_name(ash::khr::push_descriptor::NAME);
            out.write(named.expect("the name is short"));
        }
        Code::SUCCESS
    }

    "vkCreateDevice" fn open(of: Physical, info: &vk::DeviceCreateInfo<'_>, _: Unused, out: *mut vk::Device) -> Code {
        let (card, asked) = (card(), *info.p_queue_create_infos);
        assert!(asked.queue_count <= card.families[asked.queue_family_index as usize].1);
        let one = [asked.queue_family_index(0).queue_priorities(&[0.5])];
        let real = real().0.create_device(of, &info.queue_create_infos(&one), None).expect("it opens");
        out.write(real.handle());
        let record = Record { family: asked.queue_family_index, ..Record::default() };
        let held = (0..asked.queue_count).map(|_| VecDeque::new()).collect();
        DEVICES.lock().push(Device { card, real, record, memory: BTreeMap::new(), held, polls: 0 });
        Code::SUCCESS
    }

    "vkGetDeviceQueue" fn queue(_: vk::Device, _: u32, index: u32, out: *mut vk::Queue) {
        out.write(vk::Queue::from_raw((DEVICES.lock().len() as u64) << 8 | u64::from(index)));
    }

    "vkCreateCommandPool" fn pool(device: vk::Device, info: &vk::CommandPoolCreateInfo<'_>, none: Unused, out: *mut vk::CommandPool) -> Code {
        assert_eq!(info.queue_family_index, with(device, |it| it.record.family));
        (real().1.fp_v1_0().create_command_pool)(device, &info.queue_family_index(0), none, out)
    }

    "vkCreateBuffer" fn buffer(device: vk::Device, info: &vk::BufferCreateInfo<'_>, none: Unused, out: *mut vk::Buffer) -> Code {
        let Card { max_buffer, is_hollow, .. } = with(device, |it| it.card.clone());
        assert!(info.size <= max_buffer);
        let info = info.size(if is_hollow { info.size.min(4096) } else { info.size });
        let code = (real().1.fp_v1_0().create_buffer)(device, &info, none, out);
        HOLLOW.lock().retain(|&freed| freed != *out);
        HOLLOW.lock().extend(is_hollow.then_some(*out));
        code
    }

    "vkGetBufferMemoryRequirements" fn needs(device: vk::Device, buffer: vk::Buffer, out: *mut vk::MemoryRequirements) {
        out.write(with(device, |it| it.real.get_buffer_memory_requirements(buffer)).memory_type_bits(!0));
    }

    "vkAllocateMemory" fn allocate(device: vk::Device, info: &vk::MemoryAllocateInfo<'_>, _: Unused, out: *mut vk::DeviceMemory) -> Code {
        with(device, |Device { card, real, record, memory, .. }| {
            let (flags, heap) = card.types[info.memory_type_index as usize];
            assert!(memory.len() < card.max_allocations as usize);
            assert!(info.allocation_size <= card.max_allocation.min(card.heaps[heap as usize]));
            if card.exhausted_type == Some(info.memory_type_index) {
                return Code::ERROR_OUT_OF_DEVICE_MEMORY;
            }
            record.types.push(info.memory_type_index);
            out.write(real.allocate_memory(&info.memory_type_index(0), None).expect("there is room"));
            memory.insert(*out, (flags, info.allocation_size, None));
            Code::SUCCESS
        })
    }

    "vkFreeMemory" fn free(device: vk::Device, memory: vk::DeviceMemory, _: Unused) {
        with(device, |it| it.memory.remove(&memory).map(|_| it.real.free_memory(memory, None)));
    }

    "vkMapMemory" fn map(device: vk::Device, of: vk::DeviceMemory, start: u64, len: u64, how: vk::MemoryMapFlags, out: *mut *mut c_void) -> Code {
        with(device, |Device { real, memory, .. }| {
            let (flags, size, cache) = memory.get_mut(&of).expect("the memory is live");
            assert!(flags.contains(Flags::HOST_VISIBLE) && (start, len) == (0, vk::WHOLE_SIZE));
            out.write(real.map_memory(of, start, len, how).expect("it maps"));
            if !flags.contains(Flags::HOST_COHERENT) {
                out.write(cache.insert(Cache::new(*out, *size)).address());
            }
            Code::SUCCESS
        })
    }

    "vkFlushMappedMemoryRanges" fn flush(device: vk::Device, count: u32, ranges: *const vk::MappedMemoryRange<'_>) -> Code {
        with(device, |it| it.for_caches(slice::from_raw_parts(ranges, count as usize), Cache::flush))
    }

    "vkInvalidateMappedMemoryRanges" fn invalidate(device: vk::Device, count: u32, ranges: *const vk::MappedMemoryRange<'_>) -> Code {
        with(device, |it| it.for_caches(slice::from_raw_parts(ranges, count as usize), Cache::invalidate))
    }

    "vkCmdFillBuffer" fn fill(commands: vk::CommandBuffer, buffer: vk::Buffer, start: u64, len: u64, word: u32) {
        *FILLED.lock().entry(commands).or_default() += len;
        if !HOLLOW.lock().contains(&buffer) {
            real().1.cmd_fill_buffer(commands, buffer, start, len, word);
        }
    }

    "vkCreateComputePipelines" fn pipeline(device: vk::Device, cache: vk::PipelineCache, count: u32, info: *const vk::ComputePipelineCreateInfo<'_>, none: Unused, out: *mut vk::Pipeline) -> Code {
        let is_refused = with(device, |Device { record, .. }| {
            record.pipelines += 1;
            record.refuses_pipelines
        });
        if is_refused {
            return Code::ERROR_OUT_OF_HOST_MEMORY;
        }
        (real().1.fp_v1_0().create_compute_pipelines)(device, cache, count, info, none, out)
    }

    "vkQueueSubmit" fn submit(queue: vk::Queue, count: u32, info: &vk::SubmitInfo<'_>, _: vk::Fence) -> Code {
        let [index, number, ..] = queue.as_raw().to_le_bytes().map(usize::from);
        let (device, commands) = (&mut DEVICES.lock()[number - 1], *info.p_command_buffers);
        assert_eq!((count, info.command_buffer_count), (1, 1));
        if device.record.is_lost {
            return Code::ERROR_DEVICE_LOST;
        }
        device.record.submissions.push(FILLED.lock().remove(&commands).unwrap_or(0));
        let values = &*info.p_next.cast::<vk::TimelineSemaphoreSubmitInfo<'_>>();
        let wait = |n| (*info.p_wait_semaphores.add(n), *values.p_wait_semaphore_values.add(n));
        let waits = (0..info.wait_semaphore_count as usize).map(wait).collect();
        let signal = (*info.p_signal_semaphores, *values.p_signal_semaphore_values);
        device.held[index].push_back(Submission { commands, waits, signal });
        Code::SUCCESS
    }

    "vkGetSemaphoreCounterValue" fn poll(device: vk::Device, semaphore: vk::Semaphore, out: *mut u64) -> Code {
        with(device, |it| {
            it.polls += 1;
            if it.polls % 7 == 0 && !it.record.is_paused {
                it.release((semaphore, u64::MAX));
            }
            it.unless_lost((it.real.fp_v1_2().get_semaphore_counter_value)(device, semaphore, out))
        })
    }

    "vkWaitSemaphores" fn wait(device: vk::Device, info: &vk::SemaphoreWaitInfo<'_>, timeout: u64) -> Code {
        with(device, |it| it.release((*info.p_semaphores, *info.p_values)));
        let code = (real().1.fp_v1_2().wait_semaphores)(device, info, timeout);
        with(device, |it| it.unless_lost(code))
    }
}

impl Device {
    /// How many submissions have not been given to the real driver.
    pub(super) fn held(&self) -> usize {
        self.held.iter().map(VecDeque::len).sum()
    }

    /// Submits what is needed for a semaphore to reach a value, and no more.
    unsafe fn release(&mut self, (semaphore, value): (vk::Semaphore, u64)) {
        let is_due = |it: &Submission| it.signal.0 == semaphore && it.signal.1 <= value;
        while let Some(queue) = self.held.iter_mut().find(|it| it.front().is_some_and(is_due))
            && let Some(Submission { commands, waits, signal }) = queue.pop_front()
        {
            waits.iter().for_each(|&wait| self.release(wait));
            let (semaphores, values): (Vec<_>, Vec<_>) = waits.into_iter().unzip();
            let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; values.len()];
            let mut timeline = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&values)
                .signal_semaphore_values(slice::from_ref(&signal.1));
            let info = vk::SubmitInfo::default()
                .wait_semaphores(&semaphores)
                .wait_dst_stage_mask(&stages)
                .command_buffers(slice::from_ref(&commands))
                .signal_semaphores(slice::from_ref(&signal.0))
                .push_next(&mut timeline);
            let queue = self.real.get_device_queue(0, 0);
            self.real.queue_submit(queue, &[info], vk::Fence::null()).expect("it is submitted");
        }
    }

    /// A lost device has stopped, so the real one must have too.
    unsafe fn unless_lost(&self, code: Code) -> Code {
        if self.record.is_lost {
            self.real.device_wait_idle().expect("the real device works");
            return Code::ERROR_DEVICE_LOST;
        }
        code
    }

    fn for_caches(
        &mut self,
        ranges: &[vk::MappedMemoryRange<'_>],
        action: fn(&mut Cache, u64, u64),
    ) -> Code {
        for range in ranges {
            let cache = self.memory.get_mut(&range.memory).and_then(|(.., cache)| cache.as_mut());
            action(
                cache.expect("the memory is mapped, and not coherent"),
                range.offset,
                range.size,
            );
        }
        Code::SUCCESS
    }
}
