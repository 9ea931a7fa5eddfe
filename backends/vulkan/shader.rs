//! The one shader, which does the copies that `vkCmdCopyBuffer` does slowly. A driver may give that
//! command to a copy engine, which is several times slower than the card's memory, is slower still at
//! odd offsets, and takes microseconds to start each region.

use std::{io::Cursor, ops::Range};

use ash::vk;

use super::{Buffer, Context, library::Named, queue::MAX_QUEUES};
use crate::{Error, Kind, Result, backends::signals};

/// As in `copy.comp`.
const GROUP_THREADS: u32 = 128;
/// What one thread copies of a run of the mean length.
const THREAD_BYTES: u64 = 32;
/// Every device takes a dispatch of this many threads.
const MAX_THREADS: u64 = 1 << 22;
/// Each run gets at least this many threads, to fetch the bytes at its ends together.
const MIN_THREADS: u64 = 4;
pub(super) const MAX_ROWS: u64 = MAX_THREADS / MIN_THREADS;
/// Every device takes a descriptor of this range.
pub(super) const MAX_REGION: u64 = 64 << 20;
pub(super) const MAX_REGIONS: usize = 1 << 14;
const TABLE_BYTES: usize = MAX_REGIONS * size_of::<Run>();
/// The most that `vkCmdUpdateBuffer` takes.
const MAX_UPDATE: usize = 64 << 10;
/// Fewer regions, and fewer bytes, take less time than their submission does.
pub(super) const MIN_REGIONS: u64 = 32;
pub(super) const MIN_BYTES: u64 = 1 << 20;

/// The offsets in the destination and the source, and the length, as `copy.comp` has them.
type Run = [u32; 3];

/// It lives as long as the device.
pub(super) struct CopyShader {
    pipeline: vk::Pipeline,
    layout: vk::PipelineLayout,
    push_descriptors: vk::PFN_vkCmdPushDescriptorSetKHR,
    /// One table of runs for each queue.
    tables: Buffer,
}

/// Up to [`MAX_REGIONS`] regions, or else one region that is repeated as up to [`MAX_ROWS`] rows.
#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    pub(super) regions: &'a [vk::BufferCopy],
    pub(super) rows: u64,
    /// From one row to the next, in the destination and in the source.
    pub(super) step: [u64; 2],
}

impl Runs<'_> {
    /// The bounding ranges in the destination and in the source.
    pub(super) fn bounds(&self) -> [Range<u64>; 2] {
        [0, 1].map(|end| {
            let start = |it: &vk::BufferCopy| [it.dst_offset, it.src_offset][end];
            let first_row_end =
                self.regions.iter().map(|it| start(it) + it.size).max().unwrap_or(0);
            self.regions.iter().map(start).min().unwrap_or(0)
                ..first_row_end + (self.rows - 1) * self.step[end]
        })
    }
}

/// One launch of the shader.
pub(super) struct Dispatch {
    shader: &'static CopyShader,
    table: Vec<Run>,
    /// As `Values` in `copy.comp`.
    values: [u32; 7],
}

impl Context {
    /// The runs as a dispatch, if that is quicker than a copy command, and the ranges of the
    /// destination's descriptor and the source's.
    #[expect(clippy::cast_possible_truncation, reason = "a descriptor's range has 32 bits")]
    pub(super) fn dispatch_for(
        &'static self,
        runs: Runs<'_>,
        is_on_card: bool,
    ) -> Option<(Dispatch, [Range<u64>; 2])> {
        let Runs { regions, rows, step } = runs;
        let count = regions.len() as u64 * rows;
        let bytes = regions.iter().map(|it| it.size).sum::<u64>() * rows;
        let is_misaligned =
            |it: &vk::BufferCopy| !(it.dst_offset | it.src_offset).is_multiple_of(4);
        let gains = count >= MIN_REGIONS
            || (bytes >= MIN_BYTES && (is_on_card || regions.iter().any(is_misaligned)));
        if !(gains && self.adapter.copies_by_shader) {
            return None;
        }
        let limits = &self.adapter.properties.limits;
        let alignment = limits.min_storage_buffer_offset_alignment.max(16);
        let ranges = runs.bounds().map(|range| range.start / alignment * alignment..range.end);
        let fits =
            ranges.iter().all(|it| it.end - it.start <= limits.max_storage_buffer_range.into());
        // After a failed build, the next copy tries again.
        let build = || signals::preserved(|| CopyShader::new(self));
        let shader = fits.then(|| self.shader.get_or_try_init(build).ok())??;

        let run = |it: &vk::BufferCopy| {
            [it.dst_offset - ranges[0].start, it.src_offset - ranges[1].start, it.size]
                .map(|n| n as u32)
        };
        let ([dst, src, len], table) = match regions {
            [only] => (run(only), Vec::new()),
            _ => ([0; 3], regions.iter().map(run).collect()),
        };
        let threads = (bytes / count / THREAD_BYTES).clamp(MIN_THREADS, MAX_THREADS / count);
        let values = [dst, src, len, step[0] as u32, step[1] as u32, count as u32, threads.ilog2()];
        Some((Dispatch { shader, table, values }, ranges))
    }
}

impl CopyShader {
    fn new(context @ Context { adapter, device, .. }: &'static Context) -> Result<Self> {
        let tables = Buffer::new(context, Kind::Vulkan, MAX_QUEUES * TABLE_BYTES)?;
        let code = ash::util::read_spv(&mut Cursor::new(include_bytes!("../kernels/copy.spv")));
        let (code, compute) = (code.map_err(Error::io)?, vk::ShaderStageFlags::COMPUTE);
        let bindings = [0, 1, 2].map(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(compute)
        });
        let set = vk::DescriptorSetLayoutCreateInfo::default()
            .flags(vk::DescriptorSetLayoutCreateFlags::PUSH_DESCRIPTOR_KHR)
            .bindings(&bindings);
        let values = [vk::PushConstantRange::default().stage_flags(compute).size(7 * 4)];
        let (mut sets, mut layout, mut module) = <([vk::DescriptorSetLayout; 1], _, _)>::default();
        // SAFETY: each description is complete, the code is valid, and `copies_by_shader` says that
        // what it needs is enabled. Destroying a null object does nothing.
        let pipeline = unsafe {
            let pipeline = (|| {
                sets[0] = device.create_descriptor_set_layout(&set, None)?;
                let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
                layout =
                    device.create_pipeline_layout(&info.push_constant_ranges(&values), None)?;
                let info = vk::ShaderModuleCreateInfo::default().code(&code);
                module = device.create_shader_module(&info, None)?;
                let stage = vk::PipelineShaderStageCreateInfo::default().stage(compute);
                let info = vk::ComputePipelineCreateInfo::default()
                    .stage(stage.module(module).name(c"main"))
                    .layout(layout);
                let made = device.create_compute_pipelines(Default::default(), &[info], None);
                made.map(|pipelines| pipelines[0]).map_err(|(_, code)| code)
            })();
            device.destroy_shader_module(module, None);
            if pipeline.is_err() {
                device.destroy_pipeline_layout(layout, None);
                device.destroy_descriptor_set_layout(sets[0], None);
            }
            pipeline.named("vkCreateComputePipelines")?
        };
        let extension = ash::khr::push_descriptor::Device::new(&adapter.instance, device);
        let push_descriptors = extension.fp().cmd_push_descriptor_set_khr;
        Ok(Self { pipeline, layout, push_descriptors, tables })
    }
}

impl Dispatch {
    /// # Safety
    /// `commands` is recording, on the shader's device, for the queue with the index `queue`. The
    /// descriptors have the ranges that came with it. `barrier` orders transfers and shaders, both ways.
    pub(super) unsafe fn record(
        &self,
        (device, commands, queue): (&ash::Device, vk::CommandBuffer, usize),
        [dst, src]: [vk::DescriptorBufferInfo; 2],
        barrier: impl Fn(),
    ) {
        let Self { shader, table: runs, values: values @ [.., count, thread_bits] } = self;
        let (offset, range) = ((queue * TABLE_BYTES) as u64, TABLE_BYTES as u64);
        let table = vk::DescriptorBufferInfo { buffer: shader.tables.raw, offset, range };
        let buffers = [[dst], [src], [table]];
        let writes = [0, 1, 2].map(|binding| {
            vk::WriteDescriptorSet::default()
                .dst_binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .buffer_info(&buffers[binding as usize])
        });
        let (point, stage) = (vk::PipelineBindPoint::COMPUTE, vk::ShaderStageFlags::COMPUTE);
        // SAFETY: the caller's conditions. The descriptors and the values match the shader's, and
        // only this queue uses this table.
        unsafe {
            if !runs.is_empty() {
                barrier();
                let updates = bytemuck::cast_slice(runs.as_flattened()).chunks(MAX_UPDATE);
                for (offset, bytes) in (offset..).step_by(MAX_UPDATE).zip(updates) {
                    device.cmd_update_buffer(commands, table.buffer, offset, bytes);
                }
                barrier();
            }
            device.cmd_bind_pipeline(commands, point, shader.pipeline);
            (shader.push_descriptors)(commands, point, shader.layout, 0, 3, writes.as_ptr());
            device.cmd_push_constants(
                commands,
                shader.layout,
                stage,
                0,
                bytemuck::cast_slice(values),
            );
            device.cmd_dispatch(commands, (count << thread_bits).div_ceil(GROUP_THREADS), 1, 1);
        }
    }
}
