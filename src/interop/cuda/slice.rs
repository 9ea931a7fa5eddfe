//! cudarc's own memory: taken over, or borrowed for one transfer.

use std::{
    fs::File,
    ops::RangeBounds,
    sync::{Arc, OnceLock},
};

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
    sys::CUdeviceptr,
};

use super::{
    stream::{Stream, place},
    within,
};
use crate::{
    Buffer, Error, Result, backends::cuda::foreign::translate, interop::foreign::Foreign,
    ops::Barrier,
};

mod sealed {
    /// Anybody can implement `DevicePtr`, with any pointer. Only cudarc's own types are trusted.
    pub trait Sealed {}
}
impl<T> sealed::Sealed for CudaSlice<T> {}
impl<T> sealed::Sealed for CudaView<'_, T> {}
impl<T> sealed::Sealed for CudaViewMut<'_, T> {}

/// The memory of one of cudarc's own slices. cudarc has put its tracked work before `stream`.
struct Borrowed<'a> {
    address: usize,
    bytes: usize,
    _tracked: SyncOnDrop<'a>,
}

impl<'a> Borrowed<'a> {
    fn shared<T, S: DevicePtr<T> + sealed::Sealed + ?Sized>(slice: &'a S) -> Result<Self> {
        Self::new(slice.num_bytes(), slice.device_ptr(slice.stream()), slice.stream())
    }

    fn exclusive<T, S>(slice: &'a mut S, stream: &'a CudaStream) -> Result<Self>
    where
        S: DevicePtrMut<T> + sealed::Sealed + ?Sized,
    {
        Self::new(slice.num_bytes(), slice.device_ptr_mut(stream), stream)
    }

    #[expect(clippy::cast_possible_truncation, reason = "unified addresses fit a pointer")]
    fn new(
        bytes: usize,
        (at, _tracked): (CUdeviceptr, SyncOnDrop<'a>),
        stream: &CudaStream,
    ) -> Result<Self> {
        // cudarc keeps the error of a wait for its own events in the context.
        translate("a call of cudarc's", stream.context().check_err())?;
        Ok(Self { address: at as usize, bytes, _tracked })
    }
}

/// Gives a slice's memory to one blocking transfer, which writes only if the borrow is exclusive.
fn with_buffer<'a, T: Pod, R>(
    operation: &'static str,
    stream: &Arc<CudaStream>,
    borrow: impl FnOnce() -> Result<Borrowed<'a>>,
    transfer: impl FnOnce(Buffer<T>) -> Result<R>,
) -> Result<R> {
    within(operation, stream.context(), |domain| {
        let (stream, slice) = (Stream::new(domain, stream)?, borrow()?);
        stream.new_timeline().drain_adopted()?;
        // SAFETY: the stream is empty, so the memory is free for the access that was borrowed, and
        // the buffer ends with the transfer.
        let memory = unsafe { Foreign::at(domain, slice.address, slice.bytes, ()) };
        transfer(Buffer::from_handle(memory.into_handle()).map_err(|(error, _)| error)?)
    })
}

/// memdom's downloads, for a `CudaSlice` or a view that stays cudarc's.
///
/// Each follows the slice's stream and the writes that cudarc tracks, and returns when the items
/// have landed. Offsets count items, and a range outside the slice is `OutOfBounds`.
pub trait FastRead<T: Pod>: DevicePtr<T> + sealed::Sealed {
    /// Fills `out` with the items from `offset` on.
    fn fast_read(&self, offset: usize, out: &mut [T]) -> Result<()> {
        with_buffer(
            "fast_read",
            self.stream(),
            || Borrowed::shared(self),
            |it| it.read(offset, out),
        )
    }

    /// All the items, in a new `Vec`.
    fn fast_to_vec(&self) -> Result<Vec<T>> {
        with_buffer("fast_to_vec", self.stream(), || Borrowed::shared(self), |it| it.to_vec())
    }

    /// Writes `range` to `file` from its byte `file_offset` on, as [`Buffer::store`] does.
    fn fast_store(
        &self,
        range: impl RangeBounds<usize>,
        file: &File,
        file_offset: u64,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let store = |items: Buffer<T>| items.store(range, file, file_offset);
        with_buffer("fast_store", self.stream(), || Borrowed::shared(self), store)
    }
}

impl<T: Pod, S: DevicePtr<T> + sealed::Sealed> FastRead<T> for S {}

/// memdom's uploads, for a `CudaSlice` or a mutable view that stays cudarc's.
///
/// ```
/// use memdom::cuda::{FastRead, FastWrite, cudarc::driver::CudaContext};
///
/// if memdom::Domain::open("cuda:0").is_ok() {
///     let mut slice = CudaContext::new(0)?.default_stream().alloc_zeros::<f32>(3)?;
///     slice.fast_write(1, &[1.0, 2.0])?; // in place of `stream.memcpy_htod`
///     assert_eq!(slice.fast_to_vec()?, [0.0, 1.0, 2.0]);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait FastWrite<T: Pod>: DevicePtrMut<T> + sealed::Sealed {
    /// Copies `data` in, from item `offset` on. It follows the slice's stream and the accesses that
    /// cudarc tracks, and returns when the items have landed.
    fn fast_write(&mut self, offset: usize, data: &[T]) -> Result<()> {
        let stream = self.stream().clone();
        let write = |mut items: Buffer<T>| items.write(offset, data);
        with_buffer("fast_write", &stream, || Borrowed::exclusive(self, &stream), write)
    }

    /// Fills `range` from `file`, from its byte `file_offset` on, as [`Buffer::load`] does. It is
    /// ordered as [`FastWrite::fast_write`] is. After a failure midway, the range may hold anything.
    fn fast_load(
        &mut self,
        range: impl RangeBounds<usize>,
        file: &File,
        file_offset: u64,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let stream = self.stream().clone();
        let load = |mut items: Buffer<T>| items.load(range, file, file_offset);
        with_buffer("fast_load", &stream, || Borrowed::exclusive(self, &stream), load)
    }
}

impl<T: Pod, S: DevicePtrMut<T> + sealed::Sealed> FastWrite<T> for S {}

impl<T: Pod> Buffer<T> {
    /// Takes over `slice`, without a copy and without blocking. Every access follows the work that
    /// cudarc has in flight on it, and cudarc frees it after the last.
    ///
    /// A slice of a context that is not a primary one is `InvalidArgument`, and comes back.
    #[expect(clippy::result_large_err, reason = "the slice comes back")]
    pub fn from_cudarc(mut slice: CudaSlice<T>) -> Result<Self, (Error, CudaSlice<T>)> {
        let theirs = slice.stream().clone();
        // The buffer gets the slice last, so that it can come back until then.
        let owner = Arc::new(OnceLock::new());
        let taken = within("from_cudarc", theirs.context(), |domain| {
            let stream = Stream::new(domain, &theirs)?;
            let borrowed = Borrowed::exclusive(&mut slice, &theirs)?;
            // SAFETY: the context was checked, the owner will have the memory, and the barrier
            // puts all of cudarc's work on it before ours.
            let memory =
                unsafe { Foreign::at(domain, borrowed.address, borrowed.bytes, owner.clone()) };
            let buffer = Self::from_handle(memory.into_handle()).map_err(|(error, _)| error)?;
            place(Barrier::on(buffer.as_handle().piece(), true), &stream.timeline())?;
            Ok((buffer, stream))
        });
        match taken {
            Ok((buffer, stream)) => {
                owner.get_or_init(|| stream.keep(slice));
                Ok(buffer)
            }
            Err(error) => Err((error, slice)),
        }
    }
}
