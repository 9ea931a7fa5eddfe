//! Kernels' source: a text for each API, and closures for the host.
#![forbid(unsafe_code)]

use std::{collections::BTreeMap, fmt, sync::Arc};

use crate::{
    HostCall, Result,
    driver::kernel::{Code, Language, options},
    ops::launch::host::Closure,
};

/// The same kernels, written for any of OpenCL, CUDA and the host. Each domain builds the form
/// that is written for it. Nothing is translated.
///
/// ```
/// let source = memdom::Source::new()
///     .opencl("kernel void twice(global uint *x) { x[get_global_id(0)] *= 2; }")
///     .cuda(r#"extern "C" __global__ void twice(unsigned *x) {
///         x[blockIdx.x * blockDim.x + threadIdx.x] *= 2;
///     }"#)
///     .host("twice", |call| {
///         let x = call.output::<u32>(0)?;
///         call.items().for_each(|[i, _, _]| x[i].set(x[i].get() * 2));
///         Ok(())
///     });
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Source {
    opencl: Option<String>,
    opencl_options: Vec<String>,
    cuda: Option<String>,
    cuda_options: Vec<String>,
    ptx: Option<String>,
    pub(super) closures: Arc<BTreeMap<String, Closure>>,
}

impl Source {
    /// An empty source, with no text and no closure.
    pub fn new() -> Self {
        Self::default()
    }

    /// OpenCL C, for the OpenCL, SVM and USM domains.
    pub fn opencl(self, text: impl Into<String>) -> Self {
        Self { opencl: Some(text.into()), ..self }
    }

    /// Adds an option for the OpenCL compiler, such as `-cl-std=CL2.0` or `-DTILE=16`.
    ///
    /// A folder or a value may have spaces, as in `-I/my kernels`. One string may hold several options.
    pub fn opencl_option(mut self, option: impl Into<String>) -> Self {
        self.opencl_options.push(option.into());
        self
    }

    /// CUDA C, which needs NVRTC at run time. It may include the CUDA toolkit's headers.
    pub fn cuda(self, text: impl Into<String>) -> Self {
        Self { cuda: Some(text.into()), ..self }
    }

    /// Adds an option for NVRTC, such as `--use_fast_math` or `-DTILE=16`.
    pub fn cuda_option(mut self, option: impl Into<String>) -> Self {
        self.cuda_options.push(option.into());
        self
    }

    /// PTX, which needs only the CUDA driver. If the source has CUDA C too, the PTX is used when
    /// NVRTC is missing or too new for the driver.
    pub fn ptx(self, text: impl Into<String>) -> Self {
        Self { ptx: Some(text.into()), ..self }
    }

    /// The kernel `name` for the host. The closure is called on many threads at once, each time
    /// for another part of the grid. Its error, or its panic, fails the launch. It must not wait
    /// for the queue that runs it.
    pub fn host(
        mut self,
        name: impl Into<String>,
        closure: impl Fn(&HostCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.closures).insert(name.into(), Arc::new(closure));
        self
    }

    pub(super) fn code(&self, language: Language) -> Result<Option<Code>> {
        let (text, options) = match language {
            Language::OpenCl => (&self.opencl, options::split(&self.opencl_options)),
            Language::Cuda => (&self.cuda, self.cuda_options.clone()),
            Language::Ptx => (&self.ptx, Vec::new()),
        };
        text.as_ref().map(|text| Code::new(language, text, options)).transpose()
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source")
            .field("opencl", &self.opencl.is_some())
            .field("cuda", &self.cuda.is_some())
            .field("ptx", &self.ptx.is_some())
            .field("host", &self.closures.keys())
            .finish()
    }
}
