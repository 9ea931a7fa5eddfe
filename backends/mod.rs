//! Thin, unsafe translations of [`Driver`] to each API.
//!
//! A backend is a folder here and a row in `table.rs`. Backends use `base`, `cpu` and `driver`, and
//! never one another.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(all(unix, any(feature = "opencl", feature = "cuda", feature = "vulkan")))]
mod descriptor;
pub(crate) mod host;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
#[cfg(any(feature = "opencl", feature = "cuda", feature = "vulkan"))]
pub(crate) mod signals;
mod table;
#[cfg(feature = "vulkan")]
pub(crate) mod vulkan;

use std::sync::Arc;

pub(crate) use table::{BACKENDS, Backend};

use crate::{Error, driver::Driver};

/// Marks the problem of a driver that is installed but lists nothing. Its text names its own cure.
pub(crate) const HAS_NO_DEVICE: &str = "has no device";

/// The devices of one API.
#[derive(Default)]
pub(crate) struct Discovery {
    /// A broken device keeps its number, and says what is wrong with it.
    pub(crate) devices: Vec<Result<Arc<dyn Driver>, String>>,
    /// What kept a driver from listing its devices.
    pub(crate) problems: Vec<String>,
    /// Memory or threads ran short, so another try may find more.
    pub(crate) ran_short: bool,
}

#[cfg_attr(not(any(feature = "opencl", feature = "cuda")), allow(dead_code))]
impl Discovery {
    pub(crate) fn add(&mut self, device: Result<impl Driver + 'static, Error>) {
        let device = device.map(|driver| Arc::new(driver) as _).map_err(|error| self.note(&error));
        self.devices.push(device);
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        let problem = self.note(error);
        self.problems.push(problem);
    }

    fn note(&mut self, error: &Error) -> String {
        self.ran_short |= matches!(error, Error::OutOfMemory { .. } | Error::Io { .. });
        error.reason()
    }
}

/// Builds helper kernels on first need, and returns whether they work. A build that ran out of
/// memory is tried again at the next call.
#[cfg(any(feature = "opencl", feature = "cuda"))]
fn build_once<T>(
    built: &std::sync::OnceLock<Option<T>>,
    build: impl FnOnce() -> crate::Result<T>,
) -> bool {
    built.get().map_or_else(
        || match build() {
            Err(crate::Error::OutOfMemory { .. }) => false,
            outcome => built.get_or_init(|| outcome.ok()).is_some(),
        },
        Option::is_some,
    )
}

/// The file of the loaded library or executable that holds `code`. Only Unix tells.
#[allow(dead_code, unused_variables, reason = "only some systems and backends ask")]
fn library_of(code: usize) -> Option<std::path::PathBuf> {
    #[cfg(not(unix))]
    return None;
    // SAFETY: zeros are a valid `Dl_info`. `dladdr` does not read through the address, and the name
    // that it gives is copied at once.
    #[cfg(unix)]
    unsafe {
        use std::{
            ffi::{CStr, OsStr},
            os::unix::ffi::OsStrExt,
        };
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(code as *const _, &raw mut info) != 0 && !info.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// Memory at an address. `free` runs when it is dropped.
#[cfg(any(feature = "opencl", feature = "cuda"))]
fn memory_at(
    kind: crate::Kind,
    address: usize,
    free: impl Fn() + Send + Sync + 'static,
) -> crate::base::memory::Memory {
    use crate::base::{Memory, Place};
    struct Owner<F: Fn()>(F);

    impl<F: Fn()> Drop for Owner<F> {
        fn drop(&mut self) {
            self.0();
        }
    }
    Memory { place: Place::new(kind, address), zeroed: false, owner: Box::new(Owner(free)) }
}
