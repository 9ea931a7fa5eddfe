//! Commands that wait to be submitted, and the barriers between them.

use std::ops::Range;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use smallvec::SmallVec;

use super::{
    memory::{Atoms, Buffer},
    shader::{Dispatch, Runs},
};

/// A step is compared with all since the last barrier, so there are at most this many of those.
const MAX_UNORDERED: usize = 32;

pub(super) type Regions = SmallVec<[vk::BufferCopy; 1]>;

/// The bounding range of what a step reads or writes.
struct Span<'a> {
    buffer: &'a Buffer,
    range: Range<u64>,
}

impl Span<'_> {
    fn meets(&self, other: &Span<'_>) -> bool {
        self.buffer.raw == other.buffer.raw
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }

    fn atoms(&self) -> Option<Atoms> {
        self.buffer.atoms(&self.range)
    }
}

enum Source<'a> {
    Buffer(Span<'a>, Regions),
    Shader(Span<'a>, Dispatch),
    Word(u32),
}

/// One `vkCmdCopyBuffer`, `vkCmdFillBuffer` or dispatch.
pub(super) struct Step<'a> {
    dst: Span<'a>,
    source: Source<'a>,
}

impl<'a> Step<'a> {
    /// There is at least one region, and they are within the shader's limits.
    pub(super) fn copy(dst: &'a Buffer, src: &'a Buffer, regions: Regions) -> Self {
        let runs = Runs { regions: &regions, rows: 1, step: [0; 2] };
        if let Some(step) = Self::by_shader(dst, src, runs) {
            return step;
        }
        let [to, from] = runs.bounds();
        let source = Source::Buffer(Span { buffer: src, range: from }, regions);
        Self { dst: Span { buffer: dst, range: to }, source }
    }

    /// `None` if the shader cannot do the copy, or would not gain.
    pub(super) fn by_shader(dst: &'a Buffer, src: &'a Buffer, runs: Runs<'_>) -> Option<Self> {
        let dispatch = dst.context.dispatch_for(runs, dst.base == 0 && src.base == 0)?;
        let [to, from] = dispatch.ranges.clone();
        let source = Source::Shader(Span { buffer: src, range: from }, dispatch);
        Some(Self { dst: Span { buffer: dst, range: to }, source })
    }

    /// The range starts and ends on a word.
    pub(super) fn fill(buffer: &'a Buffer, range: Range<u64>, word: u32) -> Self {
        Self { dst: Span { buffer, range }, source: Source::Word(word) }
    }

    fn src(&self) -> Option<&Span<'a>> {
        match &self.source {
            Source::Buffer(src, _) | Source::Shader(src, ..) => Some(src),
            Source::Word(_) => None,
        }
    }

    /// The non-coherent memory that it writes.
    pub(super) fn written(&self) -> Option<Atoms> {
        self.dst.atoms()
    }

    /// The non-coherent memory that it uses. A destination needs a flush too, or else the host's
    /// cache could later write old bytes over the device's.
    pub(super) fn used(&self) -> impl Iterator<Item = Atoms> {
        self.written().into_iter().chain(self.src().and_then(Span::atoms))
    }

    /// Its buffers that others hold too.
    pub(super) fn shared(&self) -> impl Iterator<Item = vk::Buffer> {
        let buffers = std::iter::once(&self.dst).chain(self.src()).map(|span| span.buffer);
        buffers.filter(|buffer| buffer.is_shared()).map(|buffer| buffer.raw)
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let reads = |step: &Self, span| step.src().is_some_and(|src| src.meets(span));
        self.dst.meets(&other.dst) || reads(self, &other.dst) || reads(other, &self.dst)
    }
}

/// Records the steps so that they act in order, after all earlier work on the queue, and so that
/// the host can see what they wrote. `commands` must be recording, on the device of the steps,
/// and be for the queue `queue` of the family `family`.
///
/// Nothing tells us when another holder will use a shared buffer, so each is acquired from the
/// external queue family at the start, and released to it at the end.
pub(super) unsafe fn record(
    device: &ash::Device,
    (commands, family, queue): (vk::CommandBuffer, u32, usize),
    steps: &[Step<'_>],
) {
    let mut shared: Vec<_> = steps.iter().flat_map(Step::shared).collect();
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
    let has_dispatch = steps.iter().any(|step| matches!(step.source, Source::Shader(..)));
    let (mut stages, mut writes, mut reads) =
        (Stage::TRANSFER, Access::TRANSFER_WRITE, Access::TRANSFER_READ);
    if has_dispatch {
        stages |= Stage::COMPUTE_SHADER;
        (writes, reads) = (writes | Access::SHADER_WRITE, reads | Access::SHADER_READ);
    }
    hand_over([vk::QUEUE_FAMILY_EXTERNAL, family], [Access::NONE, reads | writes]);
    let barrier = |later, access| {
        let memory = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(access)];
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the caller's condition. The queue has the stages that its steps use.
        unsafe { device.cmd_pipeline_barrier(commands, stages, later, flags, &memory, &[], &[]) };
    };
    let order = || barrier(stages, reads | writes);
    let mut unordered = 0;
    for (index, step @ Step { dst, source }) in steps.iter().enumerate() {
        let earlier = &steps[unordered..index];
        if index == 0
            || earlier.len() == MAX_UNORDERED
            || earlier.iter().any(|it| it.conflicts_with(step))
        {
            order();
            unordered = index;
        }
        let (to, Range { start, end }) = (dst.buffer.raw, dst.range.clone());
        // SAFETY: the caller's condition, and each step lies within its buffers.
        unsafe {
            match source {
                Source::Buffer(src, regions) => {
                    device.cmd_copy_buffer(commands, src.buffer.raw, to, regions);
                }
                Source::Shader(src, dispatch) => {
                    dispatch.record((device, commands, queue), [to, src.buffer.raw], order);
                }
                Source::Word(word) => {
                    device.cmd_fill_buffer(commands, to, start, end - start, *word)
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
    hand_over([family, vk::QUEUE_FAMILY_EXTERNAL], [writes, Access::NONE]);
}
