//! Loading the driver, and its error codes.
//!
//! cudarc panics on a missing library or symbol, so both are probed here before any call to it.

use std::ffi::{CStr, c_int};

use cudarc::driver::{DriverError, sys};
use once_cell::sync::OnceCell;

use crate::{DriverCode, Error, Result};

/// The oldest driver that has every call that we make.
const OLDEST_VERSION: c_int = 11040;

const OUT_OF_MEMORY: c_int = 2;
const STUB_LIBRARY: c_int = 34;

/// Calls a function of cudarc's `sys`, and names it in the error. If the first argument is `out`, the
/// result is what the function writes there.
macro_rules! cu {
    ($function:ident(out $(, $argument:expr)* $(,)?)) => {{
        let mut out = Default::default();
        cu!($function(&raw mut out $(, $argument)*)).map(|()| out)
    }};
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backends::cuda::library::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*) as i32,
        )
    };
}
pub(crate) use cu;

/// CUDA 13 renamed these calls. We load their original forms, which every driver still exports.
#[derive(Clone, Copy)]
pub(super) struct Library {
    pub(super) prefetch: unsafe extern "C" fn(u64, usize, sys::CUdevice, sys::CUstream) -> c_int,
    pub(super) advise: unsafe extern "C" fn(u64, usize, u32, sys::CUdevice) -> c_int,
    pub(super) elapsed: unsafe extern "C" fn(*mut f32, usize, usize) -> c_int,
    pub(super) version: c_int,
}

/// `F` must be the function's type.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F, String> {
    /// The driver's library, found in the order in which cudarc looks.
    static LOADED: OnceCell<libloading::Library> = OnceCell::new();
    let file = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the CUDA driver's initialisers have no conditions.
    let open = |file: &str| unsafe { libloading::Library::new(file) };
    let library = LOADED.get_or_try_init(|| open("libcuda.so").or_else(|_| open(file)));
    let library = library.map_err(|_| format!("{file} could not be loaded"))?;
    // SAFETY: the caller gives the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|function| *function).map_err(|_| format!("the driver is too old: it has no {name}"))
}

impl Library {
    pub(super) fn start() -> Result<Self, String> {
        // SAFETY: each type is the one in `cuda.h`, and cudarc is called once the driver has started.
        unsafe {
            let status = symbol::<unsafe extern "C" fn(u32) -> c_int>("cuInit")?(0);
            if status != 0 {
                return Err(describe("cuInit", status).to_string());
            }
            let version = cu!(cuDriverGetVersion(out)).map_err(|error| error.reason())?;
            if version < OLDEST_VERSION {
                return Err(format!("the driver is too old: it gives {}", version_name(version)));
            }
            Ok(Self {
                prefetch: symbol("cuMemPrefetchAsync")?,
                advise: symbol("cuMemAdvise")?,
                elapsed: symbol("cuEventElapsedTime")?,
                version,
            })
        }
    }
}

pub(super) fn version_name(version: c_int) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

/// The errors that last for the process, and those of a driver or context that is gone. After
/// one, the context runs no more work.
pub(super) fn is_fatal(status: c_int) -> bool {
    matches!(status, 4 | 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 911)
}

pub(crate) fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(error(call, status)) }
}

/// The result of one of cudarc's wrappers, in our terms.
pub(crate) fn translate<T>(call: &'static str, result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|DriverError(status)| error(call, status as c_int))
}

#[cold]
fn error(call: &'static str, status: c_int) -> Error {
    // After a failed wait, nobody knows what became of the work.
    let is_wait = matches!(call, "cuStreamSynchronize" | "cuEventSynchronize" | "cuEventQuery");
    match status {
        _ if is_wait || is_fatal(status) => Error::lost(describe(call, status)),
        OUT_OF_MEMORY => Error::out_of_memory(describe(call, status)),
        _ => Error::driver(describe(call, status)),
    }
}

fn describe(call: &'static str, code: c_int) -> DriverCode {
    type GetName = unsafe extern "C" fn(c_int, *mut *const std::ffi::c_char) -> c_int;
    let mut text = std::ptr::null();
    // SAFETY: the type is the one in `cuda.h`, and a name is a constant of the loaded library.
    let name = unsafe {
        match symbol::<GetName>("cuGetErrorName") {
            Ok(get_name) if get_name(code, &raw mut text) == 0 => {
                CStr::from_ptr(text).to_str().ok()
            }
            _ => None,
        }
    };
    // A toolkit's stub answers every call, this one too, with its own code.
    let unnamed = if code == STUB_LIBRARY { "CUDA_ERROR_STUB_LIBRARY" } else { "an unknown code" };
    DriverCode { call, name: name.unwrap_or(unnamed), code }
}
