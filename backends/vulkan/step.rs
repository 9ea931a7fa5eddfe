//! Commands that wait to be submitted, and the barriers between them.

use std::ops::Range;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use smallvec::SmallVec;

use super::{
    Context,
    memory::Buffer,
    shader::{Dispatch, Runs},
};

/// A step is compared with all since the last barrier, so there are at most this many of those.
const MAX_UNORDERED: usize = 32;

pub(super) type Regions = SmallVec<[vk::BufferCopy; 1]>;

/// The bounding range of what a step reads or writes.
pub(super) struct Span {
    pub(super) buffer: &'static Buffer,
    range: Range<u64>,
}

impl Span {
    fn meets(&self, other: &Span) -> bool {
        self.buffer.raw == other.buffer.raw
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }

    pub(super) fn atoms(&self) -> Option<vk::MappedMemoryRange<'static>> {
        self.buffer.atoms(&self.range)
    }
}

enum Call {
    Copy(Regions),
    Dispatch(Dispatch),
    Fill(u32),
}

/// One command. Its buffers live until it has ended, by the conditions of `Driver`.
pub(super) struct Step {
    /// The destination and the source. A fill has its destination as both.
    pub(super) spans: [Span; 2],
    call: Call,
}

impl Step {
    fn new([dst, src]: [&'static Buffer; 2], [to, from]: [Range<u64>; 2], call: Call) -> Self {
        Self { spans: [Span { buffer: dst, range: to }, Span { buffer: src, range: from }], call }
    }

    /// There is at least one region, and they are within the shader's limits.
    pub(super) fn copy(buffers: [&'static Buffer; 2], regions: Regions) -> Self {
        let runs = Runs { regions: &regions, rows: 1, step: [0; 2] };
        let (by_shader, bounds) = (Self::by_shader(buffers, runs), runs.bounds());
        by_shader.unwrap_or_else(|| Self::new(buffers, bounds, Call::Copy(regions)))
    }

    /// `None` if the shader cannot do the copy, or would not gain.
    pub(super) fn by_shader(buffers: [&'static Buffer; 2], runs: Runs<'_>) -> Option<Self> {
        let is_on_card = buffers.iter().all(|it| it.base == 0);
        let (dispatch, ranges) = buffers[0].context.dispatch_for(runs, is_on_card)?;
        Some(Self::new(buffers, ranges, Call::Dispatch(dispatch)))
    }

    /// The range starts and ends on a word.
    pub(super) fn fill(buffer: &'static Buffer, range: Range<u64>, word: u32) -> Self {
        Self::new([buffer; 2], [range.clone(), range], Call::Fill(word))
    }

    /// Whether it writes any bytes that `other` uses.
    fn disturbs(&self, other: &Self) -> bool {
        other.spans.iter().any(|span| span.meets(&self.spans[0]))
    }
}

/// Records the steps so that they act in order, after all earlier work on the queue, and so that
/// the host can see what they wrote. `commands` must be recording, on the device of the steps,
/// and be for its queue with the index `queue`.
///
/// Nothing tells us when another holder will use a shared buffer, so each is acquired from the
/// external queue family at the start, and released to it at the end.
pub(super) unsafe fn record(
    Context { device, adapter, .. }: &Context,
    (commands, queue): (vk::CommandBuffer, usize),
    steps: &[Step],
) {
    let buffers = steps.iter().flat_map(|step| &step.spans).map(|span| span.buffer);
    let mut shared: Vec<_> = buffers.filter(|it| it.is_shared).map(|it| it.raw).collect();
    shared.sort_unstable();
    shared.dedup();
    let hand_over = |[from, to]: [u32; 2], [made_available, made_visible]: [Access; 2]| {
        let transfer = vk::BufferMemoryBarrier::default()
            .src_queue_family_index(from)
            .dst_queue_family_index(to)
            .src_access_mask(made_available)
            .dst_access_mask(made_visible)
            .size(vk::WHOLE_SIZE);
        let (all, flags) = (Stage::ALL_COMMANDS, vk::DependencyFlags::empty());
        for &buffer in &shared {
            let transfer = [transfer.buffer(buffer)];
            // SAFETY: the caller's condition.
            unsafe { device.cmd_pipeline_barrier(commands, all, all, flags, &[], &transfer, &[]) };
        }
    };
    // A queue that only transfers must not be told of shaders.
    let has_dispatch = steps.iter().any(|step| matches!(step.call, Call::Dispatch(_)));
    let (mut stages, mut writes, mut reads) =
        (Stage::TRANSFER, Access::TRANSFER_WRITE, Access::TRANSFER_READ);
    if has_dispatch {
        stages |= Stage::COMPUTE_SHADER;
        (writes, reads) = (writes | Access::SHADER_WRITE, reads | Access::SHADER_READ);
    }
    hand_over([vk::QUEUE_FAMILY_EXTERNAL, adapter.family], [Access::NONE, reads | writes]);
    let barrier = |later, access| {
        let memory = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(access)];
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the caller's condition. The queue has the stages that its steps use.
        unsafe { device.cmd_pipeline_barrier(commands, stages, later, flags, &memory, &[], &[]) };
    };
    let order = || barrier(stages, reads | writes);
    let mut unordered = 0;
    for (index, step) in steps.iter().enumerate() {
        let earlier = &steps[unordered..index];
        if index == 0
            || earlier.len() == MAX_UNORDERED
            || earlier.iter().any(|it| it.disturbs(step) || step.disturbs(it))
        {
            order();
            unordered = index;
        }
        let [dst, src] = step.spans.each_ref().map(|Span { buffer, range }| {
            let (offset, range) = (range.start, range.end - range.start);
            vk::DescriptorBufferInfo { buffer: buffer.raw, offset, range }
        });
        // SAFETY: the caller's condition, and each step lies within its buffers.
        unsafe {
            match &step.call {
                Call::Copy(regions) => {
                    device.cmd_copy_buffer(commands, src.buffer, dst.buffer, regions)
                }
                Call::Dispatch(it) => it.record((device, commands, queue), [dst, src], order),
                Call::Fill(word) => {
                    device.cmd_fill_buffer(commands, dst.buffer, dst.offset, dst.range, *word)
                }
            }
        }
    }
    if has_dispatch {
        // The next submission's first barrier may name transfers alone.
        order();
    }
    if !steps.is_empty() {
        barrier(Stage::HOST, Access::HOST_READ | Access::HOST_WRITE);
    }
    hand_over([adapter.family, vk::QUEUE_FAMILY_EXTERNAL], [writes, Access::NONE]);
}
