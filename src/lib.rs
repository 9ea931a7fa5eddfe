//! One handle for bytes wherever they live: host RAM, CUDA, OpenCL buffers, SVM, Intel USM and Vulkan.
//!
//! A [`Domain`] is a kind of memory on a device, and makes a [`MemoryHandle`]. The same call gives
//! the same bytes in every domain. Drivers load at run time, so one binary runs with or without them.
//!
//! ```
//! use memdom::Domain;
//!
//! let mut handle = Domain::preferred()?.create(1 << 20)?;
//! handle.write(0, b"hello")?;
//! handle.move_to(&Domain::host())?;
//! assert_eq!(handle.map(..6)?[..], *b"hello\0");
//! # Ok::<(), memdom::Error>(())
//! ```
//!
//! The repository's `docs/guide.md` has an example for each common task, and `docs/contract.md` has
//! the rules that hold in every domain.
//!
//! | to | see |
//! |---|---|
//! | count in items, or keep a host copy in step | [`Buffer`], [`Mirror`] |
//! | overlap transfers with other work | [`Queue`], [`Event`] |
//! | move rects, batches and files | [`MemoryHandle::write_rect`], [`MemoryHandle::write_many`], [`MemoryHandle::load`] |
//! | load and save checkpoints | the module `safetensors` |
//! | share memory with another API or process, on Unix | `Domain::create_shared`, `Shared` |
//! | run your own kernels | [`Kernel`], [`Queue::launch`] |
//! | make your own driver calls | [`View::native`] |
//! | watch and limit memory | [`Domain::stats`], [`Domain::set_limit`], [`Domain::trim`] |
//! | find out what a machine has | [`Report`] |
//!
//! | feature | adds |
//! |---|---|
//! | `opencl`, `svm`, `usm`, `cuda` | those backends. They are the defaults; without them, host RAM is left |
//! | `vulkan` | the Vulkan backend |
//! | `safetensors` | checkpoints, and `dlpack` for their tensors |
//! | `dlpack` | tensors to and from other libraries, without a copy |
//! | `mpi` | messages between ranks, from and to any domain |
//! | `ndarray` | transfers to and from arrays of any strides |
//! | `tracing` | a span for each operation |
//! | `testing` | the property-test harness |
//! | `cli` | the `memdom` command, with `safetensors`, `testing` and `vulkan` |

// The layers, lowest first. Each uses only those before it, which `tests/layers.rs` checks.
mod base;

mod cpu;

mod layout;

mod driver;

#[path = "../backends/mod.rs"]
mod backends;

mod schedule;

mod device;

mod access;

mod ops;

mod api;

mod interop;

#[cfg(feature = "safetensors")]
pub mod safetensors;

#[cfg(feature = "testing")]
pub mod testing;

#[cfg(all(test, memdom_model))]
mod model_check;

#[cfg(feature = "ndarray")]
pub use api::arrays::ArrayDownload;
#[cfg(unix)]
pub use api::sharing::Shared;
pub use api::{
    domain::{BackendReport, Capabilities, DomainReport, Report},
    handle::{Cursor, Mapped, MappedMut, MemoryHandle, Native, Strided, View, backend},
    kernel::{Arg, Choice, Grid, Kernel, Passes, Program, Readable, Sides, Source, Writable},
    queue::{Download, Queue},
    typed::{Buffer, Mirror},
};
pub use base::{
    error::{DriverCode, Error, Result, Site},
    kind::Kind,
};
pub use cpu::copiers::set_max_threads;
pub use device::{Domain, pool::Stats};
pub use driver::{
    Advice, Side,
    kernel::{Addressing, ChannelType, Channels, Image, Sampler},
};
#[cfg(feature = "cuda")]
pub use interop::cuda;
#[cfg(feature = "dlpack")]
pub use interop::dlpack;
#[cfg(feature = "mpi")]
pub use interop::mpi;
pub use interop::{Imported, ReadOnly};
pub use ops::{
    Route,
    launch::host::HostCall,
    profile::{Observer, Profile, observe},
};
pub use schedule::{Event, EventFuture, Times};

/// The examples in the manual run as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[cfg(feature = "safetensors")]
    #[doc = include_str!("../docs/checkpoints.md")]
    struct Checkpoints;
    #[doc = include_str!("../docs/kernels.md")]
    struct Kernels;
    #[cfg(all(feature = "cuda", feature = "opencl", feature = "mpi"))]
    #[doc = include_str!("../docs/interop.md")]
    struct Interop;
    #[cfg(unix)]
    #[doc = include_str!("../docs/sharing.md")]
    struct Sharing;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
}
