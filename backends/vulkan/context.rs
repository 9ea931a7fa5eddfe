//! An open device, and the points on its queues.

use std::{collections::VecDeque, time::Duration};

use ash::vk;
use once_cell::sync::OnceCell;

use super::{
    adapter::Adapter,
    fence::Query,
    library::Named,
    memory::{Buffer, Usage},
    queue::{MAX_QUEUES, Queue},
    shader::CopyShader,
};
use crate::{
    Kind, Result,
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
    /// Those with no fence, each with the point after which the device no longer writes it.
    pub(super) free_queries: Mutex<VecDeque<(Query, Point)>>,
    pub(super) shader: OnceCell<CopyShader>,
    byte_table: OnceCell<Buffer>,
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
        // SAFETY: the device was made with these queues. After a failure, none has been used.
        let queues = unsafe {
            let queues =
                (0..adapter.queues).map(|index| Queue::new(&device, adapter.family, index));
            queues.collect::<Result<_>>().inspect_err(|_| device.destroy_device(None))?
        };
        let (usage, free_queries, shader, byte_table) = Default::default();
        Ok(Self {
            adapter: adapter.clone(),
            device,
            queues,
            usage,
            free_queries,
            shader,
            byte_table,
        })
    }

    /// A buffer whose byte `n` is `n`. Vulkan fills only whole words, so the ends of a fill are
    /// copied from here.
    pub(super) fn byte_table(&'static self) -> Result<&'static Buffer> {
        self.byte_table.get_or_try_init(|| {
            let table = Buffer::new(self, Kind::VulkanPinned, 256)?;
            let bytes: Vec<u8> = (0..=255).collect();
            // SAFETY: the buffer is new, mapped and that long.
            unsafe { (table.base as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), 256) };
            Ok(table)
        })
    }

    /// Whether the point was reached. If so, the host sees what was written before it.
    pub(super) fn poll(&self, point: Point) -> Result<bool> {
        let reached = self.queues[point.queue].has_reached(point.value)?;
        if reached && !self.adapter.is_coherent() {
            // All queues take part, because a point on one may stand for work that it awaited on another.
            self.queues.iter().try_for_each(Queue::invalidate_finished)?;
        }
        Ok(reached)
    }

    pub(super) fn wait(&self, point: Point) -> Result<()> {
        let mut backoff = Backoff::new(POLL_FOR);
        while !self.poll(point)? {
            if self.adapter.shares_ram || !backoff.spin() {
                self.queues[point.queue].wait(point.value)?;
            }
        }
        Ok(())
    }

    /// Submits from outside the streams, and waits.
    pub(super) fn run(&self, submit: impl FnOnce(&Queue) -> Result<u64>) -> Result<()> {
        // Streams take the first queue that is idle, so the last is in their way least.
        let queue = self.queues.len() - 1;
        self.wait(Point { queue, value: submit(&self.queues[queue])? })
    }

    /// Runs a user's command buffer. It must be valid, and of the adapter's family.
    pub(crate) unsafe fn submit_and_wait(&self, commands: vk::CommandBuffer) -> Result<()> {
        // SAFETY: the caller's condition.
        self.run(|queue| unsafe { queue.submit_foreign(commands) })
    }
}
