//! One `VkQueue`, which streams share.
//!
//! Its timeline semaphore counts its submissions, so a fence is a plain number that needs no release.
//! A submission only ever waits for earlier ones, so sharing a queue cannot deadlock.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering},
};

use ash::vk;

use super::library::Named;
use crate::{Result, base::Mutex};

/// Enough for both directions of the link, work on the card, and a short call beside them.
pub(super) const MAX_QUEUES: usize = 4;
/// Past this many command buffers, those that have ended are freed.
const MAX_KEPT: usize = 64;

pub(super) struct Queue {
    device: ash::Device,
    pub(super) semaphore: vk::Semaphore,
    submitted: AtomicU64,
    /// The semaphore's value when it was last read.
    completed: AtomicU64,
    exclusive: Mutex<Exclusive>,
    /// Non-coherent memory that submissions write, the oldest first.
    written: Mutex<VecDeque<(u64, vk::MappedMemoryRange<'static>)>>,
}

/// What Vulkan lets only one thread use at a time.
struct Exclusive {
    queue: vk::Queue,
    pool: vk::CommandPool,
    /// Each with the value of its last submission, the oldest first.
    buffers: VecDeque<(u64, vk::CommandBuffer)>,
}

impl Queue {
    /// The device must have this queue. It must have no work when it is dropped.
    pub(super) unsafe fn new(device: &ash::Device, family: u32, index: u32) -> Result<Self> {
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        let reused = vk::CommandPoolCreateFlags::TRANSIENT
            | vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER;
        let pool = vk::CommandPoolCreateInfo::default().queue_family_index(family).flags(reused);
        // SAFETY: the caller's condition, and both descriptions are complete.
        unsafe {
            let semaphore = device.create_semaphore(&semaphore, None).named("vkCreateSemaphore")?;
            let pool = (device.create_command_pool(&pool, None).named("vkCreateCommandPool"))
                .inspect_err(|_| device.destroy_semaphore(semaphore, None))?;
            let queue = device.get_device_queue(family, index);
            let exclusive = Mutex::new(Exclusive { queue, pool, buffers: VecDeque::new() });
            let (submitted, completed, written) = Default::default();
            Ok(Self { device: device.clone(), semaphore, submitted, completed, exclusive, written })
        }
    }

    pub(super) fn has_reached(&self, value: u64) -> Result<bool> {
        if value <= self.completed.load(Ordering::Acquire) {
            return Ok(true);
        }
        // SAFETY: the semaphore is live.
        let now = match unsafe { self.device.get_semaphore_counter_value(self.semaphore) } {
            // Some drivers report a lost device only by releasing all who wait.
            Ok(u64::MAX) => Err(vk::Result::ERROR_DEVICE_LOST),
            now => now,
        };
        let now = now.or_lost("vkGetSemaphoreCounterValue")?;
        self.completed.fetch_max(now, Ordering::AcqRel);
        Ok(value <= now)
    }

    pub(super) fn wait(&self, value: u64) -> Result<()> {
        let (semaphores, values) = ([self.semaphore], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is live.
        unsafe { self.device.wait_semaphores(&info, u64::MAX) }.or_lost("vkWaitSemaphores")
    }

    /// How many submissions have yet to end.
    pub(super) fn backlog(&self) -> Result<u64> {
        let submitted = self.submitted.load(Ordering::Relaxed);
        self.has_reached(submitted)?;
        Ok(submitted.saturating_sub(self.completed.load(Ordering::Relaxed)))
    }

    /// Submits what `record` records, behind `waits`, and returns its value. After a failure
    /// nothing was submitted, unless the device is lost.
    ///
    /// # Safety
    /// The commands are valid, and what they use, `written` included, is live until they have ended.
    pub(super) unsafe fn submit(
        &self,
        waits: impl Iterator<Item = (vk::Semaphore, u64)>,
        written: impl Iterator<Item = vk::MappedMemoryRange<'static>>,
        record: impl FnOnce(vk::CommandBuffer),
    ) -> Result<u64> {
        let mut own = self.exclusive.lock();
        let commands = self.idle_buffer(&mut own)?;
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the lock covers the pool, the buffer is idle, and the rest is the caller's
        // condition.
        let value = unsafe {
            self.device.begin_command_buffer(commands, &once).named("vkBeginCommandBuffer")?;
            record(commands);
            self.device.end_command_buffer(commands).named("vkEndCommandBuffer")?;
            self.send(&mut own, waits, commands)?
        };
        own.buffers.pop_front();
        own.buffers.push_back((value, commands));
        written.for_each(|atoms| self.written.lock().push_back((value, atoms)));
        Ok(value)
    }

    /// Submits somebody else's command buffer, which must be valid, and returns its value.
    pub(super) unsafe fn submit_foreign(&self, commands: vk::CommandBuffer) -> Result<u64> {
        // SAFETY: the caller's condition.
        unsafe { self.send(&mut self.exclusive.lock(), std::iter::empty(), commands) }
    }

    /// `commands` must be ready to be submitted.
    unsafe fn send(
        &self,
        own: &mut Exclusive,
        waits: impl Iterator<Item = (vk::Semaphore, u64)>,
        commands: vk::CommandBuffer,
    ) -> Result<u64> {
        let (signals, value) = ([self.semaphore], [self.submitted.load(Ordering::Relaxed) + 1]);
        let (waits, wait_values): (Vec<_>, Vec<_>) = waits.unzip();
        let stages = [vk::PipelineStageFlags::ALL_COMMANDS; MAX_QUEUES];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&wait_values)
            .signal_semaphore_values(&value);
        let submission = vk::SubmitInfo::default()
            .wait_semaphores(&waits)
            .wait_dst_stage_mask(&stages[..waits.len()])
            .command_buffers(std::slice::from_ref(&commands))
            .signal_semaphores(&signals)
            .push_next(&mut values);
        // SAFETY: the lock covers the queue, and the rest is the caller's condition.
        unsafe { self.device.queue_submit(own.queue, &[submission], vk::Fence::null()) }
            .named("vkQueueSubmit")?;
        self.submitted.store(value[0], Ordering::Relaxed);
        Ok(value[0])
    }

    /// A command buffer that has ended, or a new one. It stays first in the list.
    fn idle_buffer(&self, own: &mut Exclusive) -> Result<vk::CommandBuffer> {
        let Exclusive { pool, buffers, .. } = own;
        while buffers.len() > MAX_KEPT && self.has_reached(buffers[1].0)? {
            // SAFETY: it ended before the next one did, and the caller holds the pool's lock.
            unsafe { self.device.free_command_buffers(*pool, &[buffers[0].1]) };
            buffers.pop_front();
        }
        if buffers.is_empty() || !self.has_reached(buffers[0].0)? {
            let one = vk::CommandBufferAllocateInfo::default()
                .command_pool(*pool)
                .command_buffer_count(1);
            // SAFETY: the caller holds the pool's lock.
            let new = unsafe { self.device.allocate_command_buffers(&one) };
            buffers.push_front((0, new.named("vkAllocateCommandBuffers")?[0]));
        }
        Ok(buffers[0].1)
    }

    /// Shows the host what finished submissions wrote to non-coherent memory. The lock is held
    /// throughout, so that no other thread reports them finished before that.
    pub(super) fn invalidate_finished(&self) -> Result<()> {
        let mut written = self.written.lock();
        while let Some(&(value, atoms)) = written.front()
            && self.has_reached(value)?
        {
            // SAFETY: the memory is mapped, since freeing it takes it off this list.
            unsafe { self.device.invalidate_mapped_memory_ranges(&[atoms]) }
                .or_lost("vkInvalidateMappedMemoryRanges")?;
            written.pop_front();
        }
        Ok(())
    }

    /// Call before non-coherent memory is freed. After a lost device, it may still be listed.
    pub(super) fn forget(&self, memory: vk::DeviceMemory) {
        self.written.lock().retain(|(_, atoms)| atoms.memory != memory);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue has no work, by the condition of `new`.
        unsafe {
            self.device.destroy_command_pool(self.exclusive.lock().pool, None);
            self.device.destroy_semaphore(self.semaphore, None);
        }
    }
}
