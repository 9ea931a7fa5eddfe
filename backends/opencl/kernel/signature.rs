//! The parameters of a program's kernels, as the driver describes them.

use std::ffi::CString;

use cl3::ext::*;

use super::{Answer, Owned, Program};
use crate::{
    Result,
    kernel::backend::{Parameter, Signature, Takes},
};

impl Program {
    pub(super) fn signatures(&self) -> Result<Vec<Signature>> {
        // Some drivers refuse to list no names.
        if self.ask(CL_PROGRAM_NUM_KERNELS).number::<usize>()? == 0 {
            return Ok(Vec::new());
        }
        let names = self.ask(CL_PROGRAM_KERNEL_NAMES).text()?;
        names.split(';').filter(|name| !name.is_empty()).map(|name| self.signature(name)).collect()
    }

    fn signature(&self, name: &str) -> Result<Signature> {
        let kernel = self.create_kernel(&CString::new(name).unwrap_or_default())?;
        let count = cl3::kernel::get_kernel_data(kernel.raw(), CL_KERNEL_NUM_ARGS);
        let slots = 0..Answer("clGetKernelInfo", count).number()?;
        let group = self.context.ask_kernel(&kernel, CL_KERNEL_COMPILE_WORK_GROUP_SIZE).number()?;
        Ok(Signature {
            name: name.to_owned(),
            parameters: slots.map(|slot| parameter(&kernel, slot)).collect::<Result<_>>()?,
            required_group: (group != [0; 3]).then_some(group),
        })
    }
}

fn parameter(kernel: &Owned, slot: cl_uint) -> Result<Parameter> {
    let ask = |name| {
        Answer("clGetKernelArgInfo", cl3::kernel::get_kernel_arg_data(kernel.raw(), slot, name))
    };
    let type_name = ask(CL_KERNEL_ARG_TYPE_NAME).text()?;
    let space = ask(CL_KERNEL_ARG_ADDRESS_QUALIFIER).number()?;
    let access = ask(CL_KERNEL_ARG_ACCESS_QUALIFIER).number()?;
    let (takes, size, qualifier) = match (&*type_name, space, access) {
        ("image2d_t", _, CL_KERNEL_ARG_ACCESS_READ_ONLY) => (Takes::Image2d, 0, "read_only "),
        ("image3d_t", _, CL_KERNEL_ARG_ACCESS_READ_ONLY) => (Takes::Image3d, 0, "read_only "),
        ("image2d_t", ..) => (Takes::WrittenImage2d, 0, "writable "),
        ("image3d_t", ..) => (Takes::WrittenImage3d, 0, "writable "),
        ("sampler_t", ..) => (Takes::Sampler, 0, ""),
        // Only images and pipes have an access qualifier.
        ("queue_t", ..)
        | (.., CL_KERNEL_ARG_ACCESS_READ_ONLY..=CL_KERNEL_ARG_ACCESS_READ_WRITE) => {
            (Takes::Other, 0, "")
        }
        (_, CL_KERNEL_ARG_ADDRESS_GLOBAL, _) => (Takes::Pointer, 0, "global "),
        (_, CL_KERNEL_ARG_ADDRESS_CONSTANT, _) => (Takes::Pointer, 0, "constant "),
        (_, CL_KERNEL_ARG_ADDRESS_LOCAL, _) => (Takes::Local, 0, "local "),
        (name, ..) => built_in(name).map_or((Takes::Bytes, 0, ""), |(of, size)| (of, size, "")),
    };
    let declaration = format!("{qualifier}{type_name} {}", ask(CL_KERNEL_ARG_NAME).text()?);
    Ok(Parameter { takes, size, declaration })
}

/// The kind and size of one of the language's own scalars or vectors.
fn built_in(name: &str) -> Option<(Takes, usize)> {
    let scalar = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let (takes, size) = match scalar {
        "char" | "uchar" => (Takes::Integer, 1),
        "short" | "ushort" => (Takes::Integer, 2),
        "int" | "uint" => (Takes::Integer, 4),
        "long" | "ulong" => (Takes::Integer, 8),
        // Rust has no such float, so a `u16` may stand for it.
        "half" => (Takes::Bytes, 2),
        "float" => (Takes::Float, 4),
        "double" => (Takes::Float, 8),
        _ => return None,
    };
    match &name[scalar.len()..] {
        "" => Some((takes, size)),
        "2" => Some((Takes::Bytes, 2 * size)),
        "3" | "4" => Some((Takes::Bytes, 4 * size)),
        "8" => Some((Takes::Bytes, 8 * size)),
        "16" => Some((Takes::Bytes, 16 * size)),
        _ => None,
    }
}
