//! The parameters of a program's kernels, as the driver describes them.
#![forbid(unsafe_code)]

use cl3::ext::*;

use super::{
    Answer, Owned, Program,
    typedefs::{Type, Types},
};
use crate::{
    Result,
    driver::kernel::{Parameter, Signature, Takes, c_string},
};

/// A parameter, as the driver describes it.
pub(super) struct Declaration {
    pub(super) name: String,
    pub(super) type_name: String,
    space: cl_kernel_arg_address_qualifier,
    access: cl_kernel_arg_access_qualifier,
}

impl Program {
    /// The kernels, with what `describe` makes of each parameter.
    pub(super) fn signatures(
        &self,
        mut describe: impl FnMut(Declaration) -> Parameter,
    ) -> Result<Vec<Signature>> {
        // Some drivers refuse to list no names.
        if self.ask(CL_PROGRAM_NUM_KERNELS).number::<usize>()? == 0 {
            return Ok(Vec::new());
        }
        let signature = |name: &str| {
            let kernel = self.create_kernel(&c_string(name))?;
            let count = cl3::kernel::get_kernel_data(kernel.raw(), CL_KERNEL_NUM_ARGS);
            let slots = 0..Answer("clGetKernelInfo", count).number()?;
            let parameters = slots.map(|slot| Declaration::of(&kernel, slot).map(&mut describe));
            let group =
                self.context.ask_kernel(&kernel, CL_KERNEL_COMPILE_WORK_GROUP_SIZE).number()?;
            Ok(Signature {
                name: name.to_owned(),
                parameters: parameters.collect::<Result<_>>()?,
                required_group: (group != [0; 3]).then_some(group),
            })
        };
        let names = self.ask(CL_PROGRAM_KERNEL_NAMES).text()?;
        names.split(';').filter(|name| !name.is_empty()).map(signature).collect()
    }
}

impl Declaration {
    fn of(kernel: &Owned, slot: cl_uint) -> Result<Self> {
        let ask = |name| {
            Answer("clGetKernelArgInfo", cl3::kernel::get_kernel_arg_data(kernel.raw(), slot, name))
        };
        Ok(Self {
            name: ask(CL_KERNEL_ARG_NAME).text()?,
            type_name: ask(CL_KERNEL_ARG_TYPE_NAME).text()?,
            space: ask(CL_KERNEL_ARG_ADDRESS_QUALIFIER).number()?,
            access: ask(CL_KERNEL_ARG_ACCESS_QUALIFIER).number()?,
        })
    }

    /// Only images and pipes have one.
    pub(super) fn has_access_qualifier(&self) -> bool {
        (CL_KERNEL_ARG_ACCESS_READ_ONLY..=CL_KERNEL_ARG_ACCESS_READ_WRITE).contains(&self.access)
    }

    /// The kind and size of a pointer, or of one of the language's own types.
    pub(super) fn plain_type(&self) -> Option<(Takes, usize)> {
        let is_read_only = self.access == CL_KERNEL_ARG_ACCESS_READ_ONLY;
        let takes = match (&*self.type_name, self.space) {
            ("image2d_t", _) if is_read_only => Takes::Image2d,
            ("image3d_t", _) if is_read_only => Takes::Image3d,
            ("image2d_t", _) => Takes::WrittenImage2d,
            ("image3d_t", _) => Takes::WrittenImage3d,
            ("sampler_t", _) => Takes::Sampler,
            ("queue_t", _) => Takes::Other,
            _ if self.has_access_qualifier() => return None,
            (_, CL_KERNEL_ARG_ADDRESS_GLOBAL | CL_KERNEL_ARG_ADDRESS_CONSTANT) => Takes::Pointer,
            (_, CL_KERNEL_ARG_ADDRESS_LOCAL) => Takes::Local,
            (name, _) => return built_in(name),
        };
        Some((takes, 0))
    }

    /// With `needs_plain_objects`, the driver cannot bind an image or a sampler behind a `typedef`.
    pub(super) fn parameter(&self, types: &Types, needs_plain_objects: bool) -> Parameter {
        let Self { name, type_name, space, .. } = self;
        let fits = |it: &&Type| it.object.is_some() || !self.has_access_qualifier();
        let (takes, size) = match (self.plain_type(), types.get(type_name).filter(fits)) {
            (Some(plain), _) => plain,
            (_, Some(&Type { object: Some(plain), .. })) if needs_plain_objects => {
                let advice = format!("this driver needs the type written as {plain}");
                let declaration = format!("{type_name} {name} /* {advice} */");
                return Parameter { takes: Takes::Other, size: 0, declaration };
            }
            (_, Some(resolved)) => (resolved.takes, resolved.size),
            _ if self.has_access_qualifier() => (Takes::Other, 0),
            _ => (Takes::Bytes, 0),
        };
        let qualifier = match takes {
            Takes::Image2d | Takes::Image3d => "read_only ",
            Takes::WrittenImage2d | Takes::WrittenImage3d => "writable ",
            Takes::Pointer if *space == CL_KERNEL_ARG_ADDRESS_CONSTANT => "constant ",
            Takes::Pointer => "global ",
            Takes::Local => "local ",
            _ => "",
        };
        Parameter { takes, size, declaration: format!("{qualifier}{type_name} {name}") }
    }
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
