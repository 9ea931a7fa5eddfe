//! CUDA C, through whichever NVRTC is installed.
//!
//! cudarc's own binding panics where the library is missing, and would make a crate that links
//! CUDA at build time link NVRTC too.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
};

use libloading::Library;
use once_cell::sync::OnceCell;

use super::toolkit;
use crate::{
    DriverCode, Error, Result,
    backends::{cuda::library::version_name, library_of},
    driver::kernel::{Code, c_string, refusal, with_advice},
};

const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"]
};

const OUT_OF_MEMORY: c_int = 1;

pub(super) struct Output {
    pub(super) ptx: CString,
    /// Empty where this NVRTC does not know the device.
    pub(super) cubin: Vec<u8>,
    pub(super) log: String,
}

fn missing(what: &str) -> Error {
    Error::unavailable(format!(
        "CUDA C needs NVRTC 11.2 or later, and {what} could not be loaded; \
         install the CUDA toolkit, or give the source as PTX"
    ))
}

/// `F` must be the function's type.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F> {
    static LOADED: OnceCell<Library> = OnceCell::new();
    // SAFETY: NVRTC's initialisers have no conditions.
    let load = || NAMES.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
    // A failure is not cached, because its cause may be temporary.
    let library = LOADED.get_or_try_init(|| load().ok_or_else(|| missing(NAMES[0])))?;
    // SAFETY: the caller gives the type, and the library is never unloaded.
    unsafe { library.get::<F>(name) }.map(|function| *function).map_err(|_| missing(name))
}

/// Calls a function, given its name and each argument with its type from `nvrtc.h`.
macro_rules! nvrtc {
    ($name:expr, $($argument:expr => $type:ty),*) => {
        symbol::<unsafe extern "C" fn($($type),*) -> c_int>($name)
            .and_then(|function| check($name, function($($argument),*)))
    };
}

fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the type is the one in `nvrtc.h`, and any code gives a constant of the library.
    let name = unsafe {
        CStr::from_ptr(symbol::<unsafe extern "C" fn(c_int) -> *const c_char>(
            "nvrtcGetErrorString",
        )?(code))
    };
    let cause = DriverCode { call, name: name.to_str().unwrap_or_default(), code };
    Err(if code == OUT_OF_MEMORY { Error::out_of_memory(cause) } else { Error::driver(cause) })
}

/// An `nvrtcProgram`.
struct Program(usize);

impl Program {
    /// The names must be those of a pair such as `nvrtcGetPTXSize` and `nvrtcGetPTX`.
    unsafe fn fetch(&self, size_of: &'static str, get: &'static str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the second call writes as much as the first says.
        unsafe {
            nvrtc!(size_of, self.0 => usize, &raw mut size => *mut usize)?;
            let mut bytes = vec![0; size];
            if size > 0 {
                nvrtc!(get, self.0 => usize, bytes.as_mut_ptr() => *mut u8)?;
            }
            Ok(bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is destroyed once.
        _ = unsafe { nvrtc!("nvrtcDestroyProgram", &raw mut self.0 => *mut usize) };
    }
}

/// The option for a device's own machine code, or else for the newest PTX that it can run.
fn target(capability: usize) -> Result<String> {
    let mut count = 0;
    // SAFETY: the second call writes as many numbers as the first says.
    let known = unsafe {
        nvrtc!("nvrtcGetNumSupportedArchs", &raw mut count => *mut u32)?;
        let mut known = vec![0; count as usize];
        nvrtc!("nvrtcGetSupportedArchs", known.as_mut_ptr() => *mut u32)?;
        known
    };
    match known.iter().map(|&arch| arch as usize).filter(|&arch| arch <= capability).max() {
        Some(arch) if arch == capability => Ok(format!("-arch=sm_{arch}")),
        Some(arch) => Ok(format!("-arch=compute_{arch}")),
        None => {
            let reason = format!("this NVRTC is too new for a device of capability {capability}");
            Err(Error::unavailable(reason))
        }
    }
}

/// NVRTC's version, counted as the driver counts its own: 12040 for 12.4.
pub(super) fn version() -> Result<c_int> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes only the two numbers.
    unsafe { nvrtc!("nvrtcVersion", &raw mut major => *mut c_int, &raw mut minor => *mut c_int) }?;
    Ok(1000 * major + 10 * minor)
}

/// Explains the driver's refusal of NVRTC's output, where NVRTC is too new for it. A driver loads
/// the cubins of its own major version, and no PTX that is newer than itself.
///
/// The error is then `Unavailable`, so that the source's own PTX is used if it has any.
pub(super) fn blame_versions(refusal: Error, nvrtc: c_int, driver: c_int, is_ptx: bool) -> Error {
    let is_too_new = if is_ptx { nvrtc > driver } else { nvrtc / 1000 > driver / 1000 };
    if !is_too_new {
        return refusal;
    }
    Error::unavailable(format!(
        "NVRTC is from {}, and the driver supports only {}; update the driver, install an older \
         NVRTC, or give the source as PTX too ({})",
        version_name(nvrtc),
        version_name(driver),
        refusal.reason()
    ))
}

/// The options that let a source include the toolkit's headers.
fn toolkit_options() -> Result<Vec<CString>> {
    // SAFETY: the function is not called, and any function's address fits a pointer.
    let function = unsafe { symbol::<*const c_void>("nvrtcVersion") }?;
    let folders = toolkit::include_folders(library_of(function as usize).as_deref());
    let option = |folder: &std::path::PathBuf| {
        CString::new([b"-I", folder.as_os_str().as_encoded_bytes()].concat()).ok()
    };
    Ok(folders.iter().filter_map(option).collect())
}

/// Makes a build error, with advice where NVRTC's log does not show the cause.
fn explained(error: Error, log: &str, has_toolkit: bool) -> Error {
    let advice = if log.contains('\u{feff}') {
        "NVRTC cannot read a header that has a byte-order mark. Save it as UTF-8 without one."
    } else if !has_toolkit && log.contains("open source file") {
        "The CUDA toolkit's headers were not found. If this is one of them, install the toolkit \
         and set CUDA_PATH to its folder."
    } else {
        return refusal(error, log);
    };
    with_advice(refusal(error, log), advice)
}

/// `capability` is 90 for a device of compute capability 9.0.
pub(super) fn compile(code: &Code, capability: usize) -> Result<Output> {
    let names_target =
        |option: &String| option.starts_with("-arch") || option.starts_with("--gpu-architecture");
    let target =
        (!code.options.iter().any(names_target)).then(|| target(capability)).transpose()?;
    let own: Vec<_> = code.options.iter().chain(&target).map(|option| c_string(option)).collect();
    // The toolkit comes last, so that the user's own folders are searched first.
    let (toolkit, source) = (toolkit_options()?, c_string(&code.text));
    let options: Vec<_> = own.iter().chain(&toolkit).map(|text| text.as_ptr()).collect();
    let count = c_int::try_from(options.len()).map_err(|_| Error::invalid("too many options"))?;
    let text = |bytes: Vec<u8>| CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_owned();

    let mut raw = 0;
    // SAFETY: each text ends in a NUL and outlives the call, and each pair of names belongs together.
    unsafe {
        nvrtc!(
            "nvrtcCreateProgram",
            &raw mut raw => *mut usize,
            source.as_ptr() => *const c_char,
            c"source.cu".as_ptr() => *const c_char,
            0 => c_int,
            ptr::null() => *const *const c_char,
            ptr::null() => *const *const c_char
        )?;
        let program = Program(raw);
        let compiled = nvrtc!(
            "nvrtcCompileProgram",
            raw => usize,
            count => c_int,
            options.as_ptr() => *const *const c_char
        );
        let log = text(program.fetch("nvrtcGetProgramLogSize", "nvrtcGetProgramLog")?);
        let log = log.to_string_lossy().trim().to_owned();
        compiled.map_err(|error| explained(error, &log, !toolkit.is_empty()))?;
        Ok(Output {
            ptx: text(program.fetch("nvrtcGetPTXSize", "nvrtcGetPTX")?),
            cubin: program.fetch("nvrtcGetCUBINSize", "nvrtcGetCUBIN")?,
            log,
        })
    }
}

/// The ignored tests need NVRTC and the toolkit's headers, but no card.
#[cfg(test)]
mod tests {
    use super::{super::ptx::signatures, *};
    use crate::driver::kernel::Language;

    const SCALE: &str = r#"extern "C" __global__ void scale(float *x, float by) { *x *= by; }"#;

    fn cuda(text: &str) -> Code {
        Code::new(Language::Cuda, text, vec![]).unwrap()
    }

    #[test]
    fn a_missing_function_says_what_to_install() {
        // SAFETY: there is no such function.
        let error = unsafe { symbol::<*const c_void>("nvrtcNoSuchFunction") }.unwrap_err();
        assert!(matches!(error, Error::Unavailable { reason, .. } if reason.contains("install")));
    }

    #[test]
    fn an_nvrtc_that_is_too_new_is_unavailable() {
        let blamed = |nvrtc, is_ptx| {
            let cause = DriverCode { call: "cuModuleLoadDataEx", name: "REFUSED", code: 222 };
            blame_versions(refusal(Error::driver(cause), ""), nvrtc, 12040, is_ptx)
        };
        for (nvrtc, is_ptx, name) in [(13000, false, "CUDA 13.0"), (12090, true, "CUDA 12.9")] {
            let Error::Unavailable { reason, .. } = blamed(nvrtc, is_ptx) else { panic!("{name}") };
            assert!([name, "CUDA 12.4", "REFUSED"].iter().all(|word| reason.contains(word)));
        }
        for (nvrtc, is_ptx) in [(12090, false), (12040, true), (11080, true)] {
            assert!(matches!(blamed(nvrtc, is_ptx), Error::Build { .. }));
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn compiles_for_known_and_newer_cards() {
        let output = compile(&cuda(SCALE), 80).unwrap();
        let signatures = signatures(output.ptx.to_str().unwrap());
        assert!(signatures[0].parameters.iter().map(|parameter| parameter.size).eq([8, 4]));
        assert!(output.cubin.starts_with(b"\x7fELF"));
        assert!(compile(&cuda(SCALE), 990).unwrap().cubin.is_empty(), "a newer card gets PTX");
        let refused = compile(&cuda("int x = missing;"), 80);
        assert!(matches!(refused, Err(Error::Build { log, .. }) if log.contains("missing")));
        assert!(version().unwrap() >= 11020);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn compiles_source_as_editors_save_it() {
        let saved = format!("\u{feff}// Größe\r\n#define A \\\r\n 1\r\n\u{feff}{SCALE}\r\n");
        assert_eq!(
            compile(&cuda(&saved), 80).unwrap().cubin,
            compile(&cuda(SCALE), 80).unwrap().cubin
        );

        let folder = tempfile::Builder::new().prefix("my kernels").tempdir().unwrap();
        let with_header = |text: &str| {
            std::fs::write(folder.path().join("scale.h"), text).unwrap();
            let option = format!("-I{}", folder.path().display());
            compile(&Code::new(Language::Cuda, "#include <scale.h>", vec![option])?, 80)
        };
        assert_eq!(signatures(with_header(SCALE).unwrap().ptx.to_str().unwrap())[0].name, "scale");
        let refused = with_header(&saved);
        assert!(
            matches!(refused, Err(Error::Build { log, .. }) if log.contains("byte-order mark"))
        );
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn finds_the_toolkits_headers() {
        let text = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>
            __global__ void widen(float *x, __half a, __nv_bfloat16 b) { *x = float(a) + float(b); }";
        let signatures = signatures(compile(&cuda(text), 80).unwrap().ptx.to_str().unwrap());
        assert!(signatures[0].parameters.iter().map(|parameter| parameter.size).eq([8, 2, 2]));
    }
}
