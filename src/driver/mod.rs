//! The trait that backends implement, and the vocabulary that it speaks.
//!
//! It uses `base` and `layout`.

mod command;
mod info;
pub(crate) mod kernel;
mod quirks;
mod sharing;

use std::{any::Any, sync::Arc, time::Duration};

pub use command::{Advice, Side};
pub(crate) use command::{Command, Helper, Then};
pub(crate) use info::{DeviceInfo, HostAccess, KindInfo, RamCopies};
pub(crate) use quirks::Quirks;
pub(crate) use sharing::{Description, Export, Uuid};

use crate::{
    DriverCode, Error, Kind, Result,
    base::{Memory, Place},
};

/// An in-order queue of commands: a `CUstream`, a `cl_command_queue`, or a backend's own record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawStream(pub(crate) usize);

/// Something that must outlive submitted work. Dropping the last clone releases it.
pub(crate) type KeepAlive = Arc<dyn Any + Send + Sync>;

/// A point in a stream: an event, or a timeline semaphore and the value that it will reach. It
/// keeps the promises of its [`Driver`].
pub(crate) trait DriverFence: Send + Sync {
    /// The backend's own type, behind any wrapper.
    fn backend(&self) -> &dyn Any;

    /// Whether it was reached. `true` is a synchronisation point.
    fn poll(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;

    /// The time from `earlier`. It fails unless both are timed and reached.
    fn since(&self, _earlier: &dyn DriverFence) -> Result<Duration> {
        lacking("clock")
    }
}

impl dyn DriverFence + '_ {
    #[allow(dead_code, reason = "the host has no fences")]
    pub(crate) fn downcast<F: 'static>(&self) -> &F {
        self.backend().downcast_ref().expect("a backend is given only its own fences")
    }
}

/// What a driver's map will be used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MapMode {
    Read,
    Modify,
    Overwrite,
}

/// Copies as a program without this library would, with none of the backend's streams or commands.
#[cfg(feature = "testing")]
pub(crate) trait PlainCopy {
    /// Returns when the bytes have landed. One end is ordinary RAM, and the other is as a native
    /// guard lends it. The conditions of [`Driver`] apply.
    unsafe fn copy(&self, dst: Place, src: Place, len: usize) -> Result<()>;
}

fn lacking<T>(what: &str) -> Result<T> {
    Err(Error::unsupported(format!("this backend has no {what}")))
}

/// One device of one API. It translates calls and error codes, and trusts its arguments.
///
/// Every `unsafe` method requires that the streams and fences are this driver's, and that each stream
/// and place is live, with no conflicting access to the bytes named, until the work ends.
///
/// # Safety
///
/// The layers above hand out references to memory, and free it, on the strength of these promises:
///
/// 1. [`Driver::info`] never changes and is true, above all in what the host may touch.
/// 2. Memory from `allocate` has the length asked for, starts at a multiple of `ALIGNMENT`, overlaps
///    no other, and is valid until its owner is dropped. It holds zeros if it says so.
/// 3. A stream runs its commands in order. Each touches only the bytes that it names, and a command
///    that succeeds has written all of its destination.
/// 4. When `submit` with [`Then::Wait`] or a fence's `wait` succeeds, or its `poll` gives `true`, all
///    earlier commands of that stream have ended, and the host and other streams see what they wrote.
/// 5. `ends_work` is `true` only if the device will touch no memory again for that work.
/// 6. An address from `map` is valid for the length given, until its [`Command::Unmap`].
///    One from `aperture` is valid as long as its memory, and later commands see what is stored there.
/// 7. Any thread may call any method, also while others use the same stream or fence.
pub(crate) unsafe trait Driver: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// The backend's own type, behind any wrapper. That type gives its API's objects.
    #[allow(dead_code, reason = "only some backends lend their objects")]
    fn backend(&self) -> &dyn Any;

    /// Opens the device if need be.
    fn open(&self) -> Result<()> {
        Ok(())
    }

    /// `len` is neither zero nor past the kind's largest allocation.
    fn allocate(&self, kind: Kind, len: usize) -> Result<Memory>;

    /// Lets the device use host memory, which must outlive the result. If that `is_alias` of this
    /// driver's own pinned memory, the result takes every command.
    unsafe fn import(&self, _address: usize, _len: usize, _is_alias: bool) -> Result<Memory> {
        lacking("import of host memory")
    }

    /// An allocation of its own, of a kind that [`exports`](KindInfo::exports). It is as from
    /// `allocate`, for all of the size in its description.
    fn allocate_shared(&self, _kind: Kind, _len: usize) -> Result<(Memory, Export)> {
        lacking("shared memory")
    }

    /// The whole of an exported allocation, as memory of a kind that [`attaches`](KindInfo::attaches)
    /// it. The export must be of this device, and truly described. It is needed only for the call.
    ///
    /// Between commands, such memory and that from `allocate_shared` is released to other holders.
    /// It is never mapped.
    unsafe fn attach(&self, _kind: Kind, _export: &Export) -> Result<Memory> {
        lacking("shared memory")
    }

    /// A new stream, and its owner.
    fn create_stream(&self, _timed: bool) -> Result<(RawStream, KeepAlive)> {
        lacking("streams")
    }

    /// Starts `command`. There is a fence exactly when `then` asks for one.
    unsafe fn submit(
        &self,
        _stream: RawStream,
        _command: Command<'_>,
        _then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        lacking("streams")
    }

    /// Whether this error from a wait or a poll means that the work is over. If not, it may go on.
    fn ends_work(&self, _cause: &DriverCode) -> bool {
        false
    }

    /// Maps [`HostAccess::Mappable`] memory, and returns its address once it is there.
    unsafe fn map(&self, _stream: RawStream, _at: Place, _len: usize, _: MapMode) -> Result<usize> {
        lacking("maps")
    }

    /// The API's own blocking copies, which benchmarks time and the harness checks transfers by.
    #[cfg(feature = "testing")]
    fn baseline(&self) -> Result<Option<Box<dyn PlainCopy + '_>>> {
        Ok(None)
    }

    /// An address at which the host may use memory of a kind that [`has_aperture`](KindInfo::has_aperture),
    /// while no command does. A driver may have none for some allocations.
    unsafe fn aperture(&self, _at: Place) -> Option<usize> {
        None
    }

    /// Whether [`Command::Copy`] takes these kinds.
    fn copies(&self, _dst: Kind, _src: Kind) -> bool {
        false
    }

    /// Whether [`Command::CopyRows`] takes these kinds, at pitches up to `pitch`.
    fn copies_rows(&self, _dst: Kind, _src: Kind, _pitch: usize) -> bool {
        false
    }

    /// What builds users' kernels. A backend that has none says why, as `Unsupported`.
    fn compiler(&self) -> Result<&dyn kernel::Compiler> {
        lacking("compiler for kernels")
    }

    /// Builds the helper kernels on first need, and says whether [`Command::Helper`] works.
    fn has_helpers(&self) -> bool {
        false
    }

    /// Whether [`Command::Copy`] can also take the device memory of `peer`, which is open.
    fn reaches(&self, _peer: &dyn Driver) -> bool {
        false
    }
}
