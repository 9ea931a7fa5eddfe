//! One handle for bytes wherever they live: host RAM, OpenCL buffers, SVM, Intel USM and CUDA.

#[path = "../backends/mod.rs"]
mod backends;
mod device;
mod domain;
#[cfg_attr(
    not(all(feature = "opencl", feature = "cuda")),
    allow(dead_code, reason = "each backend speaks a part of the vocabulary")
)]
mod driver;
mod error;
mod gate;
mod handle;
mod interop;
mod kernel;
mod kind;
#[cfg(all(test, memdom_model))]
mod model_check;
mod pool;
mod process;
mod profile;
mod queue;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod transfer;
mod typed;
mod work;

pub use domain::{BackendReport, Capabilities, Domain, DomainReport, Report};
pub use driver::{Advice, Side};
pub use error::{DriverCode, Error, Result, Site};
pub use handle::{Cursor, Mapped, MappedMut, MemoryHandle, Native, Strided, View, backend};
pub use interop::*;
pub use kernel::*;
pub use kind::Kind;
pub use pool::Stats;
pub use profile::{Observer, Profile, Times, observe};
pub use queue::{Download, Event, EventFuture, Queue};
pub use transfer::{Route, crew::set_max_threads};
pub use typed::{Buffer, Mirror};
