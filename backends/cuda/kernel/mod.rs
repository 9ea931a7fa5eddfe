//! Users' kernels: loading modules, and launching their functions.

mod nvrtc;
mod ptx;
mod toolkit;

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::Arc,
};

use cudarc::driver::sys::{
    self, CUdevice_attribute as OfDevice, CUfunction_attribute as OfFunction,
    CUjit_option as JitOption,
};
use smallvec::SmallVec;

use super::{Context, Cuda, discover::attribute, library::cu};
use crate::{
    Error, Result,
    driver::kernel::{
        self, Binding, Build, Call, Code, Compiler, Language, Limits, Usage, c_string,
    },
};

struct Module {
    context: Context,
    device: sys::CUdevice,
    raw: usize,
    image: Image,
}

/// What a module was loaded from.
enum Image {
    Ptx(std::ffi::CString),
    Cubin(Vec<u8>),
}

pub(super) struct Function {
    raw: usize,
    /// The dynamic shared memory that a launch gets without opting in to more.
    default_shared: usize,
    /// The most that it can opt in to.
    max_shared: usize,
    _module: Arc<Module>,
}

/// Calls `jit` with options that collect the JIT compiler's log, and adds the log to a build error.
fn logged<T>(jit: impl FnOnce(u32, *mut JitOption, *mut *mut c_void) -> Result<T>) -> Result<T> {
    let mut log = vec![0u8; 64 << 10];
    let mut options =
        [JitOption::CU_JIT_ERROR_LOG_BUFFER, JitOption::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    jit(2, options.as_mut_ptr(), values.as_mut_ptr()).map_err(|error| {
        kernel::refusal(
            error,
            &CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy(),
        )
    })
}

impl Cuda {
    /// A cubin must be one that NVRTC or the driver made.
    unsafe fn load_module(&self, image: Image) -> Result<Arc<dyn kernel::Module>> {
        let context = self.context()?;
        let _entered = context.enter()?;
        let start = match &image {
            Image::Ptx(text) => text.as_ptr().cast(),
            Image::Cubin(bytes) => bytes.as_ptr().cast(),
        };
        // SAFETY: the image is a whole cubin or ends in a NUL, and the options are in pairs.
        let raw = logged(|count, options, values| unsafe {
            cu!(cuModuleLoadDataEx(out, start, count, options, values))
        })?;
        Ok(Arc::new(Module { context, device: self.device, raw: raw as usize, image }))
    }
}

impl Compiler for Cuda {
    fn languages(&self) -> &'static [Language] {
        &[Language::Cuda, Language::Ptx]
    }

    fn stored_name(&self) -> &'static str {
        "Cuda"
    }

    fn compile(&self, code: &Code) -> Result<Build> {
        let nvrtc::Output { ptx, cubin, log } = if code.language == Language::Cuda {
            let major =
                attribute(self.device, OfDevice::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor =
                attribute(self.device, OfDevice::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            nvrtc::compile(code, 10 * major + minor)?
        } else {
            nvrtc::Output { ptx: c_string(&code.text), cubin: Vec::new(), log: String::new() }
        };
        let signatures = ptx::signatures(&ptx.to_string_lossy());
        // A cubin also loads on a driver that is too old for this NVRTC's PTX.
        let is_ptx = cubin.is_empty();
        let image = if is_ptx { Image::Ptx(ptx) } else { Image::Cubin(cubin) };
        // SAFETY: the cubin is NVRTC's.
        match unsafe { self.load_module(image) } {
            Err(refusal @ Error::Build { .. }) if code.language == Language::Cuda => {
                Err(nvrtc::blame_versions(refusal, nvrtc::version()?, self.library.version, is_ptx))
            }
            module => Ok(Build::new(module?, signatures, log)),
        }
    }

    unsafe fn load(&self, binary: &[u8]) -> Result<Arc<dyn kernel::Module>> {
        // SAFETY: the caller's condition.
        unsafe { self.load_module(Image::Cubin(binary.to_vec())) }
    }
}

/// Compiles PTX to a cubin, for export. The context must be current.
unsafe fn assemble(ptx: &CStr) -> Result<Vec<u8>> {
    // SAFETY: the text ends in a NUL, and the options outlive the linker, which owns the cubin
    // until it is destroyed.
    logged(|count, options, values| unsafe {
        let (mut linker, mut cubin, mut len) = (ptr::null_mut(), ptr::null_mut(), 0);
        cu!(cuLinkCreate_v2(count, options, values, &raw mut linker))?;
        let linked = cu!(cuLinkAddData_v2(
            linker,
            sys::CUjitInputType::CU_JIT_INPUT_PTX,
            ptx.as_ptr().cast_mut().cast(),
            ptx.count_bytes() + 1,
            c"source.ptx".as_ptr(),
            0,
            ptr::null_mut(),
            ptr::null_mut(),
        ))
        .and_then(|()| cu!(cuLinkComplete(linker, &raw mut cubin, &raw mut len)))
        .map(|()| std::slice::from_raw_parts(cubin.cast::<u8>(), len).to_vec());
        sys::cuLinkDestroy(linker);
        linked
    })
}

impl kernel::Module for Module {
    fn binary(&self) -> Result<Vec<u8>> {
        let _entered = self.context.enter()?;
        match &self.image {
            Image::Cubin(bytes) => Ok(bytes.clone()),
            // SAFETY: the context is current.
            Image::Ptx(text) => unsafe { assemble(text) },
        }
    }

    fn function(self: Arc<Self>, name: &CStr) -> Result<(Arc<dyn kernel::Function>, Limits)> {
        use {OfDevice::*, OfFunction::*};
        let _entered = self.context.enter()?;
        // SAFETY: the module is loaded.
        let raw = unsafe { cu!(cuModuleGetFunction(out, self.raw as _, name.as_ptr())) }?;
        let of_device = |name| attribute(self.device, name);
        let of_function = |name| {
            // SAFETY: the function is loaded.
            unsafe { cu!(cuFuncGetAttribute(out, name, raw)) }
                .map(|it: i32| it.unsigned_abs() as usize)
        };
        let sides = |[x, y, z]: [OfDevice; 3]| -> Result<_> {
            Ok([of_device(x)?, of_device(y)?, of_device(z)?])
        };

        let fixed = of_function(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let usual = of_device(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?;
        let most = of_device(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?.max(usual);
        let (default_shared, max_shared) =
            (usual.saturating_sub(fixed), most.saturating_sub(fixed));
        let limits = Limits {
            largest_group: of_function(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            longest_sides: sides([
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
            ])?,
            max_groups: sides([
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
            ])?,
            preferred_multiple: of_device(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            local_memory: fixed,
            private_memory: of_function(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
            spare_local_memory: max_shared,
            needs_group: true,
            local_takes_slot: false,
            image_memory: None,
        };
        let function =
            Function { raw: raw as usize, default_shared, max_shared, _module: self.clone() };
        Ok((Arc::new(function), limits))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the module is ours. Launches do not hold it, so the wait lets them end first.
            unsafe {
                sys::cuCtxSynchronize();
                sys::cuModuleUnload(self.raw as sys::CUmodule);
            }
        }
    }
}

impl kernel::Function for Function {}

impl Function {
    /// The context must be current. The conditions of `Command::Launch` apply.
    #[expect(clippy::cast_possible_truncation, reason = "sizes are within the driver's int limits")]
    pub(super) unsafe fn launch(&self, stream: sys::CUstream, call: &Call<'_>) -> Result<()> {
        let Call { bindings, shape, .. } = *call;
        let address = |binding: &Binding| binding.place().map_or(0, |at| at.address() as u64);
        let addresses: SmallVec<[_; 16]> = bindings.iter().map(address).collect();
        let (mut parameters, mut shared) = (SmallVec::<[*const c_void; 16]>::new(), 0);
        for (binding, address) in bindings.iter().zip(&addresses) {
            match binding {
                Binding::Memory { usage: Usage::Pointer, .. } => {
                    parameters.push(ptr::from_ref(address).cast());
                }
                Binding::Value(bytes, _) => parameters.push(bytes.as_ptr().cast()),
                Binding::Pass(pass) => parameters.push(ptr::from_ref(pass).cast()),
                Binding::Local(bytes) => shared += bytes,
                Binding::Memory { .. } | Binding::Sampler(_) => {}
            }
        }
        let (function, group) = (self.raw as sys::CUfunction, shape.group.unwrap_or([1; 3]));
        let groups = |axis: usize| (shape.items[axis] / group[axis]) as u32;
        // SAFETY: the context is current, the parameters match the function's in number and size,
        // and the driver copies them before it returns.
        unsafe {
            if shared > self.default_shared {
                // Always the most, so that threads do not undo one another's setting.
                let limit = OfFunction::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                let most = (self.max_shared as u32).cast_signed();
                cu!(cuFuncSetAttribute(function, limit, most))?;
            }
            cu!(cuLaunchKernel(
                function,
                groups(0),
                groups(1),
                groups(2),
                group[0] as u32,
                group[1] as u32,
                group[2] as u32,
                shared as u32,
                stream,
                parameters.as_mut_ptr().cast(),
                ptr::null_mut(),
            ))
        }
    }
}
