//! Programs, and the kernels in them.

mod build;
mod image;
mod launch;
mod signature;
mod typedefs;

use std::{ffi::CStr, ptr, sync::Arc};

use cl3::{ext::*, info_type::InfoType};
pub(super) use launch::Function;

use super::{
    Context, OpenCl,
    command::Enqueue,
    library::{self, Owned, cl, owned},
    query::Answer,
};
use crate::{
    Error, Image, Result,
    base::Place,
    driver::kernel::{self, Build, Code, Compiler, Language, Limits, c_string},
};

impl Context {
    fn ask_kernel(&self, kernel: &Owned, name: cl_kernel_work_group_info) -> Answer {
        let answer = cl3::kernel::get_kernel_work_group_data(kernel.raw(), self.device(), name);
        Answer("clGetKernelWorkGroupInfo", answer)
    }
}

pub(crate) struct Program {
    object: Owned,
    context: Arc<Context>,
    /// What the compiler said.
    log: String,
    twin: Option<build::Twin>,
}

impl Program {
    /// Neither the text nor the options may have a NUL.
    pub(super) fn from_text(context: &Arc<Context>, text: &str, options: &str) -> Result<Self> {
        let (raw, text) = (context.raw(), c_string(text));
        // SAFETY: the context is open, and the text ends in a NUL.
        let object = unsafe {
            owned!(clCreateProgramWithSource(raw, 1, &text.as_ptr(), ptr::null()), clReleaseProgram)
        };
        Self::build(context, object?, &c_string(options))
    }

    fn build(context: &Arc<Context>, object: Owned, options: &CStr) -> Result<Self> {
        let (raw, device) = (object.raw(), context.device());
        // A driver may start its compiler here, which installs signal handlers.
        let built = crate::backends::signals::preserved(|| {
            // SAFETY: the program is live, and the device is its context's.
            unsafe { cl!(clBuildProgram(raw, 1, &device, options.as_ptr(), None, ptr::null_mut())) }
        });
        let log = cl3::program::get_program_build_data(raw, device, CL_PROGRAM_BUILD_LOG);
        let log = Answer("clGetProgramBuildInfo", log).text().unwrap_or_default();
        built.map_err(|error| kernel::refusal(error, &log))?;
        Ok(Self { object, context: context.clone(), log, twin: None })
    }

    fn ask(&self, name: cl_program_info) -> Answer {
        Answer("clGetProgramInfo", cl3::program::get_program_data(self.object.raw(), name))
    }

    fn own_binary(&self) -> Result<Vec<u8>> {
        // An adopted context may have other devices, for which nothing was built.
        match cl3::program::get_program_info(self.object.raw(), CL_PROGRAM_BINARIES) {
            Ok(InfoType::VecVecUchar(all)) => all.into_iter().find(|binary| !binary.is_empty()),
            Ok(_) => None,
            Err(code) => return Err(library::error("clGetProgramInfo", code)),
        }
        .ok_or_else(|| Error::unsupported("the driver gives no binary"))
    }

    fn create_kernel(&self, name: &CStr) -> Result<Owned> {
        // SAFETY: the program is live.
        unsafe { owned!(clCreateKernel(self.object.raw(), name.as_ptr()), clReleaseKernel) }
    }
}

impl Compiler for OpenCl {
    fn languages(&self) -> &'static [Language] {
        &[Language::OpenCl]
    }

    fn stored_name(&self) -> &'static str {
        "OpenCl"
    }

    fn compile(&self, code: &Code) -> Result<Build> {
        Program::from_source(self.context()?, code, &self.info.quirks)
    }

    unsafe fn load(&self, binary: &[u8]) -> Result<Arc<dyn kernel::Module>> {
        let context = self.context()?;
        let (device, len, start) = (context.device(), binary.len(), binary.as_ptr());
        // SAFETY: the context is open, and the caller vouches for the binary.
        let object = unsafe {
            owned!(
                clCreateProgramWithBinary(context.raw(), 1, &device, &len, &start, ptr::null_mut()),
                clReleaseProgram
            )
        };
        let object = object.map_err(|error| kernel::refusal(error, ""))?;
        Ok(Arc::new(Program::build(context, object, c"")?))
    }

    unsafe fn shows_in_place(&self, image: &Image, place: Place) -> bool {
        // SAFETY: the caller's condition.
        self.context().is_ok_and(|context| unsafe { image::is_in_place(context, image, place) })
    }
}

impl kernel::Module for Program {
    fn binary(&self) -> Result<Vec<u8>> {
        self.export()
    }

    fn function(self: Arc<Self>, name: &CStr) -> Result<(Arc<dyn kernel::Function>, Limits)> {
        let (function, limits) = Function::new(self, name)?;
        Ok((Arc::new(function), limits))
    }
}
