//! An open device, and the points on its queues.

use std::{sync::OnceLock, time::Duration};

use ash::vk;

use super::{
    adapter::Adapter,
    library::Named,
    memory::{Buffer, Usage},
    queue::{MAX_QUEUES, Queue},
    shader::CopyShader,
    timestamps::Timestamps,
};
use crate::{
    Result,
    base::{Backoff, Mutex},
};

/// A card's driver may sleep in its wait, and waking takes longer than a short submission does.
const POLL_FOR: Duration = Duration::from_micros(250);

/// A `VkDevice` that lives as long as the process.
pub(crate) struct Context {
    pub(crate) adapter: Adapter,
    pub(crate) device: ash::Device,
    pub(super) queues: Vec<Queue>,
    pub(super) usage: Mutex<Usage>,
    pub(super) timestamps: Mutex<Timestamps>,
    pub(super) shader: Mutex<Option<&'static CopyShader>>,
    byte_table: OnceLock<Buffer>,
}

/// A submission: the index of its queue, and the value that it gives that queue's semaphore.
/// The value 0 is reached from the start.
#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    pub(super) queue: usize,
    pub(super) value: u64,
}

impl Context {
    pub(super) fn open(adapter: &Adapter) -> Result<Self> {
        let priorities = [0.5; MAX_QUEUES];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(adapter.family)
            .queue_priorities(&priorities[..adapter.queues as usize])];
        let extensions: Vec<_> = adapter.extensions.iter().map(|name| name.as_ptr()).collect();
        // Every Vulkan 1.2 device has the first two.
        let mut features = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .host_query_reset(true)
            .storage_buffer8_bit_access(adapter.copies_by_shader);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .push_next(&mut features);
        // SAFETY: the description asks only for what the adapter has.
        let device = unsafe { adapter.instance.create_device(adapter.raw, &info, None) }
            .named("vkCreateDevice")?;
        let mut queues = Vec::new();
        for index in 0..adapter.queues {
            // SAFETY: the device was made with this queue. After a failure, none has been used.
            unsafe {
                match Queue::new(&device, adapter.family, index) {
                    Ok(queue) => queues.push(queue),
                    Err(error) => {
                        queues.into_iter().for_each(|queue| queue.destroy(&device));
                        device.destroy_device(None);
                        return Err(error);
                    }
                }
            }
        }
        let (usage, timestamps, shader, byte_table) = Default::default();
        Ok(Self { adapter: adapter.clone(), device, queues, usage, timestamps, shader, byte_table })
    }

    /// A buffer whose byte `n` is `n`. Vulkan fills only whole words, so the ends of a fill are
    /// copied from here.
    pub(super) fn byte_table(&'static self) -> Result<&'static Buffer> {
        if let Some(table) = self.byte_table.get() {
            return Ok(table);
        }
        let table = Buffer::pinned(self, 256)?;
        let bytes: Vec<u8> = (0..=255).collect();
        // SAFETY: the buffer is new, mapped and that long.
        unsafe { (table.base as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), 256) };
        Ok(self.byte_table.get_or_init(|| table))
    }

    /// Whether the point was reached. If so, the host sees what was written before it.
    pub(super) fn poll(&self, point: Point) -> Result<bool> {
        let reached = self.queues[point.queue].has_reached(&self.device, point.value)?;
        if reached {
            self.invalidate_finished()?;
        }
        Ok(reached)
    }

    pub(super) fn wait(&self, point: Point) -> Result<()> {
        let mut backoff = Backoff::new(POLL_FOR);
        while !self.poll(point)? {
            if self.adapter.shares_ram || !backoff.spin() {
                self.queues[point.queue].wait(&self.device, point.value)?;
            }
        }
        Ok(())
    }

    /// Submits a command buffer from outside the streams, and waits. It must be valid, and of the
    /// adapter's family.
    pub(crate) unsafe fn submit_and_wait(&self, commands: vk::CommandBuffer) -> Result<()> {
        // Streams take the first queue that is idle, so the last is in their way least.
        let queue = self.queues.len() - 1;
        // SAFETY: the caller's condition.
        let value = unsafe { self.queues[queue].submit_foreign(&self.device, commands) }?;
        self.wait(Point { queue, value })
    }

    /// All queues take part, because a point on one may stand for work that it awaited on another.
    fn invalidate_finished(&self) -> Result<()> {
        if self.adapter.is_coherent() {
            return Ok(());
        }
        self.queues.iter().try_for_each(|queue| queue.invalidate_finished(&self.device))
    }
}
