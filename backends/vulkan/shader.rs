//! The one shader, which does the copies that `vkCmdCopyBuffer` does slowly. A driver may give that
//! command to a copy engine, which is several times slower than the card's memory, is slower still at
//! odd offsets, and takes microseconds to start each region.

use std::{io::Cursor, ops::Range};

use ash::vk;

use super::{Buffer, Context, library::Named, queue::MAX_QUEUES};
use crate::{Error, Result};

/// What one work group copies, unless its run is longer than the mean.
const GROUP_BYTES: u64 = 4 << 10;
/// Every device takes a descriptor of this range, and a dispatch with that many groups.
pub(super) const MAX_REGION: u64 = 64 << 20;
pub(super) const MAX_REGIONS: usize = 1 << 14;
const TABLE_BYTES: usize = MAX_REGIONS * size_of::<Run>();
/// The most that `vkCmdUpdateBuffer` takes.
const MAX_UPDATE: usize = 64 << 10;
/// Fewer regions, and fewer bytes on the card, take less time than their submission does.
const MIN_REGIONS: usize = 32;
const MIN_BYTES: u64 = 1 << 20;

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

/// One run of the shader.
pub(super) struct Dispatch {
    shader: &'static CopyShader,
    /// The ranges of the destination's descriptor and the source's.
    pub(super) ranges: [Range<u64>; 2],
    runs: Vec<Run>,
}

impl Context {
    /// The regions as a dispatch, if that is quicker than a copy command. There are at most
    /// [`MAX_REGIONS`], and `bounds` are their bounding ranges in the destination and the source.
    pub(super) fn dispatch_for(
        &'static self,
        regions: &[vk::BufferCopy],
        bounds: [Range<u64>; 2],
        is_on_card: bool,
    ) -> Option<Dispatch> {
        let limits = &self.adapter.properties.limits;
        let alignment = limits.min_storage_buffer_offset_alignment.max(16);
        let ranges = bounds.map(|range| range.start / alignment * alignment..range.end);
        let fits =
            ranges.iter().all(|it| it.end - it.start <= limits.max_storage_buffer_range.into());
        let gains = regions.len() >= MIN_REGIONS
            || (is_on_card && regions.iter().map(|it| it.size).sum::<u64>() >= MIN_BYTES);
        let shader = (self.adapter.copies_by_shader && fits && gains).then(|| self.shader())??;
        #[expect(clippy::cast_possible_truncation, reason = "the ranges fit in 32 bits")]
        let run = |it: &vk::BufferCopy| {
            [it.dst_offset - ranges[0].start, it.src_offset - ranges[1].start, it.size]
                .map(|n| n as u32)
        };
        Some(Dispatch { shader, runs: regions.iter().map(run).collect(), ranges })
    }

    /// Builds it on first need. After a failure, the next copy tries again.
    fn shader(&'static self) -> Option<&'static CopyShader> {
        let mut shader = self.shader.lock();
        if shader.is_none() {
            let built = crate::backends::signals::preserved(|| CopyShader::new(self));
            *shader = built.ok().map(|built| &*Box::leak(Box::new(built)));
        }
        *shader
    }
}

impl CopyShader {
    fn new(context @ Context { adapter, device, .. }: &'static Context) -> Result<Self> {
        let tables = Buffer::on_device(context, MAX_QUEUES * TABLE_BYTES)?;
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
        let values = [vk::PushConstantRange::default().stage_flags(compute).size(3 * 4)];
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
    /// regions lie within the buffers. `barrier` orders transfers and shaders, both ways.
    pub(super) unsafe fn record(
        &self,
        (device, commands, queue): (&ash::Device, vk::CommandBuffer, usize),
        [dst, src]: [vk::Buffer; 2],
        barrier: impl Fn(),
    ) {
        let Self { shader, ranges: [to, from], runs } = self;
        let table = (queue * TABLE_BYTES) as u64..((queue + 1) * TABLE_BYTES) as u64;
        let buffers = [(dst, to), (src, from), (shader.tables.raw, &table)].map(|(buffer, it)| {
            [vk::DescriptorBufferInfo { buffer, offset: it.start, range: it.end - it.start }]
        });
        let writes = [0, 1, 2].map(|binding| {
            vk::WriteDescriptorSet::default()
                .dst_binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .buffer_info(&buffers[binding as usize])
        });
        let bytes: u64 = runs.iter().map(|[.., len]| u64::from(*len)).sum();
        #[expect(clippy::cast_possible_truncation, reason = "the regions are within their limits")]
        let [groups, rows] =
            [bytes.div_ceil(runs.len() as u64 * GROUP_BYTES) as u32, runs.len() as u32];
        let (point, stage) = (vk::PipelineBindPoint::COMPUTE, vk::ShaderStageFlags::COMPUTE);
        // SAFETY: the caller's conditions. The descriptors and the values match the shader's, and
        // only this queue uses this table.
        unsafe {
            if rows > 1 {
                barrier();
                let updates = bytemuck::cast_slice(runs.as_flattened()).chunks(MAX_UPDATE);
                for (offset, bytes) in table.step_by(MAX_UPDATE).zip(updates) {
                    device.cmd_update_buffer(commands, shader.tables.raw, offset, bytes);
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
                bytemuck::cast_slice(&runs[0]),
            );
            device.cmd_dispatch(commands, groups, rows, 1);
        }
    }
}
