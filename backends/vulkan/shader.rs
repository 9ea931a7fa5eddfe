//! The one shader, which copies within a card's memory. A driver may give `vkCmdCopyBuffer` to a
//! copy engine, which is several times slower than that memory, and slower still at odd offsets.

use std::{io::Cursor, ops::Range};

use ash::vk;

use super::{Context, library::Named};
use crate::{Error, Result};

/// The shader moves whole words of this size.
const WORD: u64 = 16;
/// What one work group of `backends/kernels/copy.comp` copies.
const GROUP_BYTES: u32 = 128 * 4 * 16;
/// A shorter copy takes about as long as its submission, whatever carries it out.
const MIN_COPY: u64 = 1 << 20;
/// Every device takes a descriptor of this range, and a dispatch of this many groups.
pub(super) const MAX_DISPATCH: u64 = 64 << 20;

/// Its objects live as long as the device.
#[derive(Clone, Copy)]
pub(super) struct CopyShader {
    pipeline: vk::Pipeline,
    layout: vk::PipelineLayout,
    push_descriptors: vk::PFN_vkCmdPushDescriptorSetKHR,
    /// Descriptors start at multiples of this.
    alignment: u64,
}

impl Context {
    /// The shader for a copy of `len` bytes within device memory, if it would gain. It is built on
    /// first need.
    pub(super) fn shader_for(&self, len: u64) -> Option<CopyShader> {
        if len < MIN_COPY || !self.adapter.copies_by_shader {
            return None;
        }
        let mut shader = self.shader.lock();
        if shader.is_none() {
            *shader = crate::backends::signals::preserved(|| CopyShader::new(self)).ok();
        }
        *shader
    }
}

impl CopyShader {
    fn new(Context { adapter, device, .. }: &Context) -> Result<Self> {
        let code = ash::util::read_spv(&mut Cursor::new(include_bytes!("../kernels/copy.spv")));
        let (code, compute) = (code.map_err(Error::io)?, vk::ShaderStageFlags::COMPUTE);
        let bindings = [0, 1].map(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(compute)
        });
        let set = vk::DescriptorSetLayoutCreateInfo::default()
            .flags(vk::DescriptorSetLayoutCreateFlags::PUSH_DESCRIPTOR_KHR)
            .bindings(&bindings);
        let values = [vk::PushConstantRange::default().stage_flags(compute).size(8)];
        let (mut sets, mut layout, mut module) = <([vk::DescriptorSetLayout; 1], _, _)>::default();
        // SAFETY: each description is complete, the code is valid, and `copies_by_shader` says that
        // the extension is enabled. Destroying a null object does nothing.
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
        let alignment = adapter.properties.limits.min_storage_buffer_offset_alignment.max(WORD);
        Ok(Self { pipeline, layout, push_descriptors, alignment })
    }

    /// The part of a copy that the shader can do without touching a byte outside the copy.
    pub(super) fn body(&self, copy: vk::BufferCopy) -> Range<u64> {
        let mut start = copy.dst_offset.next_multiple_of(self.alignment) - copy.dst_offset;
        let skip = (copy.src_offset + start) % self.alignment;
        if skip > start {
            start += self.alignment;
        }
        let read_ahead = skip.next_multiple_of(WORD) - skip;
        start..start + (copy.size - start - read_ahead) / WORD * WORD
    }

    /// The range of the source that a dispatch reads, which is wider than what it copies.
    pub(super) fn reads(&self, copy: vk::BufferCopy) -> Range<u64> {
        let start = copy.src_offset - copy.src_offset % self.alignment;
        start..(copy.src_offset + copy.size).next_multiple_of(WORD)
    }

    /// # Safety
    /// `commands` is recording, on the shader's device. The copy is a [body](Self::body) or a part
    /// of one that starts at a multiple of [`MAX_DISPATCH`], and is no longer than that.
    #[expect(clippy::cast_possible_truncation, reason = "the sizes are within MAX_DISPATCH")]
    pub(super) unsafe fn record(
        &self,
        (device, commands): (&ash::Device, vk::CommandBuffer),
        [dst, src]: [vk::Buffer; 2],
        copy: vk::BufferCopy,
    ) {
        let (read, size) = (self.reads(copy), copy.size as u32);
        let buffers = [
            vk::DescriptorBufferInfo { buffer: dst, offset: copy.dst_offset, range: copy.size },
            vk::DescriptorBufferInfo {
                buffer: src,
                offset: read.start,
                range: read.end - read.start,
            },
        ];
        let writes = [0, 1].map(|binding| {
            vk::WriteDescriptorSet::default()
                .dst_binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .buffer_info(std::slice::from_ref(&buffers[binding as usize]))
        });
        let values = [size / WORD as u32, (copy.src_offset - read.start) as u32];
        let (point, stage) = (vk::PipelineBindPoint::COMPUTE, vk::ShaderStageFlags::COMPUTE);
        // SAFETY: the caller's conditions. The descriptors and the values match the shader's.
        unsafe {
            device.cmd_bind_pipeline(commands, point, self.pipeline);
            (self.push_descriptors)(commands, point, self.layout, 0, 2, writes.as_ptr());
            device.cmd_push_constants(commands, self.layout, stage, 0, bytemuck::bytes_of(&values));
            device.cmd_dispatch(commands, size.div_ceil(GROUP_BYTES), 1, 1);
        }
    }
}
