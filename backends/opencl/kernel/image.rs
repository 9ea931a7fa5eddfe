//! Images over buffers, and samplers. Each is made for one launch.

use std::ptr;

use cl3::ext::*;

use super::{Enqueue, Owned, launch::keep, owned};
use crate::{
    Addressing, ChannelType, Channels, Error, Image, Kind, Result, Sampler,
    backends::opencl::{
        Context, arm, buffer,
        library::{self, enqueue},
    },
    base::Place,
    driver::kernel::Call,
};

const ORIGIN: [usize; 3] = [0; 3];

fn format(image: &Image) -> cl_image_format {
    cl_image_format {
        image_channel_order: match image.channels {
            Channels::R => CL_R,
            Channels::Rg => CL_RG,
            Channels::Rgba => CL_RGBA,
            Channels::Bgra => CL_BGRA,
        },
        image_channel_data_type: match image.channel_type {
            ChannelType::U8 => CL_UNSIGNED_INT8,
            ChannelType::U16 => CL_UNSIGNED_INT16,
            ChannelType::U32 => CL_UNSIGNED_INT32,
            ChannelType::I8 => CL_SIGNED_INT8,
            ChannelType::I16 => CL_SIGNED_INT16,
            ChannelType::I32 => CL_SIGNED_INT32,
            ChannelType::Unorm8 => CL_UNORM_INT8,
            ChannelType::Unorm16 => CL_UNORM_INT16,
            ChannelType::F16 => CL_HALF_FLOAT,
            ChannelType::F32 => CL_FLOAT,
        },
    }
}

fn object_type(image: &Image) -> cl_mem_object_type {
    if image.is_3d { CL_MEM_OBJECT_IMAGE3D } else { CL_MEM_OBJECT_IMAGE2D }
}

fn flags(written: bool) -> cl_mem_flags {
    if written { CL_MEM_READ_WRITE } else { CL_MEM_READ_ONLY }
}

/// Checks that the device has images of this format and size.
pub(super) fn check(context: &Context, image: &Image, written: bool) -> Result<()> {
    let known =
        cl3::memory::get_supported_image_formats(context.raw(), flags(written), object_type(image))
            .map_err(|code| library::error("clGetSupportedImageFormats", code))?;
    let codes =
        |format: &cl_image_format| (format.image_channel_order, format.image_channel_data_type);
    if !known.iter().any(|known| codes(known) == codes(&format(image))) {
        let Image { channels, channel_type, .. } = image;
        let reason = format!("the device has no such image of {channels:?} in {channel_type:?}");
        return Err(Error::unsupported(reason));
    }
    let sides: &[_] = match image.is_3d {
        true => &[
            CL_DEVICE_IMAGE3D_MAX_WIDTH,
            CL_DEVICE_IMAGE3D_MAX_HEIGHT,
            CL_DEVICE_IMAGE3D_MAX_DEPTH,
        ],
        false => &[CL_DEVICE_IMAGE2D_MAX_WIDTH, CL_DEVICE_IMAGE2D_MAX_HEIGHT],
    };
    for (&name, side) in sides.iter().zip(image.extent) {
        let longest = context.ask(name).number::<usize>()?;
        if side > longest {
            let reason = format!("a side of {side} pixels is past the device's {longest}");
            return Err(Error::unsupported(reason));
        }
    }
    Ok(())
}

/// Whether an image can be made over the buffer itself. The place must be live.
pub(super) unsafe fn is_in_place(context: &Context, image: &Image, pixels: Place) -> bool {
    let fits = || -> Result<bool> {
        let ask = |name| context.ask(name).number::<u32>().map(|number| number as usize);
        let image_start = ask(CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT)? * image.pixel_size();
        let sub_buffer_start = ask(CL_DEVICE_MEM_BASE_ADDR_ALIGN)? / 8;
        // SAFETY: the caller's condition, and the place is in a buffer.
        let flags = unsafe { buffer::ask(pixels.object as _, CL_MEM_FLAGS) }.number::<u64>()?;
        // A device without the extension gives no pitch alignment, or 0.
        Ok(image.extent[0].checked_rem(ask(CL_DEVICE_IMAGE_PITCH_ALIGNMENT)?) == Some(0)
            && context.ask(CL_DEVICE_EXTENSIONS).text()?.contains("cl_khr_image2d_from_buffer")
            && pixels.offset.is_multiple_of(image_start.max(sub_buffer_start).max(1))
            // The alignment of a host pointer behind the buffer is unknown.
            && flags & CL_MEM_USE_HOST_PTR == 0)
    };
    let is_plain_buffer = pixels.kind == Kind::OpenCl && !arm::is_import(pixels);
    !image.is_3d && is_plain_buffer && fits().unwrap_or(false)
}

/// Makes an image object for `pixels`, and returns it with whether it is a copy of them.
///
/// The queue must be live, and the launch must have the right to read the pixels.
pub(super) unsafe fn create(
    context: &Context,
    to: Enqueue,
    image: &Image,
    (pixels, len): (Place, usize),
    written: bool,
    call: &Call<'_>,
) -> Result<(cl_mem, bool)> {
    // SAFETY: the caller's conditions.
    let over =
        unsafe { is_in_place(context, image, pixels).then(|| buffer::sub_buffer(pixels, len)) };
    let (copied, none) = (over.is_none(), ptr::null_mut());
    let description = cl_image_desc {
        image_type: object_type(image),
        image_width: image.extent[0],
        image_height: image.extent[1],
        image_depth: image.extent[2],
        image_array_size: 0,
        image_row_pitch: 0,
        image_slice_pitch: 0,
        num_mip_levels: 0,
        num_samples: 0,
        buffer: over.transpose()?.map_or(none, |buffer| keep(call, buffer)),
    };
    let (raw, flags, format) = (context.raw(), flags(written), format(image));
    // SAFETY: the context is open, and the buffer in the description is live.
    let made = unsafe {
        owned!(clCreateImage(raw, flags, &format, &description, none), clReleaseMemObject)
    };
    let object = keep(call, made.map_err(library::exhaustion)?);
    // A written image is copied in too, since the kernel may leave some pixels alone.
    if copied {
        let (buffer, origin, extent) = (pixels.object as _, ORIGIN.as_ptr(), image.extent.as_ptr());
        // SAFETY: the caller's conditions, and the driver checks the bounds.
        unsafe {
            enqueue!(to, clEnqueueCopyBufferToImage(buffer, object, pixels.offset, origin, extent))
        }?;
    }
    Ok((object, copied))
}

/// Copies an image object from [`create`] back. The launch must have the right to write the pixels.
pub(super) unsafe fn write_back(
    to: Enqueue,
    object: cl_mem,
    (image, pixels): (&Image, Place),
) -> Result<()> {
    let (buffer, origin, extent) = (pixels.object as _, ORIGIN.as_ptr(), image.extent.as_ptr());
    // SAFETY: the caller's conditions, and the driver checks the bounds.
    unsafe {
        enqueue!(to, clEnqueueCopyImageToBuffer(object, buffer, origin, extent, pixels.offset))
    }
}

pub(super) fn sampler(context: &Context, sampler: Sampler) -> Result<Owned> {
    let addressing = match sampler.addressing {
        Addressing::Edge => CL_ADDRESS_CLAMP_TO_EDGE,
        Addressing::Border => CL_ADDRESS_CLAMP,
        Addressing::Repeat => CL_ADDRESS_REPEAT,
        Addressing::Mirror => CL_ADDRESS_MIRRORED_REPEAT,
    };
    let filter = if sampler.linear { CL_FILTER_LINEAR } else { CL_FILTER_NEAREST };
    // SAFETY: the context is open.
    unsafe {
        owned!(
            clCreateSampler(context.raw(), sampler.normalized.into(), addressing, filter),
            clReleaseSampler
        )
    }
}
