//! Lending a handle to the caller's stream.

use std::{fmt, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
    sys::CUdeviceptr,
};

use super::stream::{Stream, place};
use crate::{
    Buffer, MemoryHandle, Result,
    access::{Dependencies, Loan, Piece},
    ops::Barrier,
};

struct Lent<'a> {
    piece: &'a Piece,
    stream: &'a Arc<CudaStream>,
    /// A kernel's argument is a reference to this.
    pointer: CUdeviceptr,
    /// An empty handle needs no ordering.
    open: Option<Loan>,
}

impl<'a> Lent<'a> {
    /// If it is `writable`, the caller holds the piece exclusively.
    fn new(piece: &'a Piece, stream: &'a Arc<CudaStream>, writable: bool) -> Result<Self> {
        piece.checked(if writable { "on_stream_mut" } else { "on_stream" }, || {
            let timeline = Stream::new(piece.domain(), stream)?.timeline();
            if piece.len == 0 {
                return Ok(Self { piece, stream, pointer: 0, open: None });
            }
            let loan = Loan { range: piece.span(), writable, timeline };
            place(Barrier::on(piece, writable), &loan.timeline)?;
            piece.allocation.open_loan(loan.clone());
            let pointer = piece.place(0).address() as CUdeviceptr;
            Ok(Self { piece, stream, pointer, open: Some(loan) })
        })
    }

    /// cudarc's safe calls take any stream, so another one first joins ours, and is waited for
    /// after the call.
    fn pointer_for<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        if stream == &**self.stream {
            return (self.pointer, SyncOnDrop::Sync(None));
        }
        stream.context().record_err(stream.join(self.stream));
        (self.pointer, SyncOnDrop::sync_stream(stream))
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        let Some(loan) = self.open.take() else { return };
        let allocation = &self.piece.allocation;
        if !allocation.domain.device().connection.is_loaded() {
            return;
        }
        allocation.close_loan(&loan);
        let closing = Barrier::on(self.piece, loan.writable);
        // This fails only once the device is lost, which every later access reports.
        if loan.timeline.submit(closing, Dependencies::new()).is_err() {
            allocation.open_loan(loan);
        }
    }
}

/// A handle that a cudarc stream may read: as a kernel's argument, or as a [`DevicePtr`].
///
/// See [`Buffer::on_stream_mut`].
pub struct OnStream<'a, T = u8>(Lent<'a>, PhantomData<&'a [T]>);

/// A handle that a cudarc stream may read and write: as a kernel's argument, or as a
/// [`DevicePtrMut`].
///
/// See [`Buffer::on_stream_mut`].
pub struct OnStreamMut<'a, T = u8>(Lent<'a>, PhantomData<&'a mut [T]>);

macro_rules! readable {
    ($guard:ident) => {
        impl<T: Pod> DeviceSlice<T> for $guard<'_, T> {
            fn len(&self) -> usize {
                self.0.piece.len / size_of::<T>()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.0.stream
            }
        }

        impl<T: Pod> DevicePtr<T> for $guard<'_, T> {
            fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
                self.0.pointer_for(stream)
            }
        }

        // SAFETY: the argument is a device pointer, which stays borrowed until the launch.
        unsafe impl<'l, 'g: 'l, T> PushKernelArg<&'g $guard<'_, T>> for LaunchArgs<'l> {
            fn arg(&mut self, guard: &'g $guard<'_, T>) -> &mut Self {
                self.arg(&guard.0.pointer)
            }
        }

        impl<T> fmt::Debug for $guard<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let piece = self.0.piece;
                write!(f, "{}({} bytes in {})", stringify!($guard), piece.len, piece.domain())
            }
        }
    };
}
readable!(OnStream);
readable!(OnStreamMut);

impl<T: Pod> DevicePtrMut<T> for OnStreamMut<'_, T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.pointer_for(stream)
    }
}

// SAFETY: as for a shared reference.
unsafe impl<'l, 'g: 'l, T> PushKernelArg<&'g mut OnStreamMut<'_, T>> for LaunchArgs<'l> {
    fn arg(&mut self, guard: &'g mut OnStreamMut<'_, T>) -> &mut Self {
        self.arg(&guard.0.pointer)
    }
}

impl MemoryHandle {
    /// [`Buffer::on_stream`], for bytes.
    pub fn on_stream<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<OnStream<'a>> {
        Ok(OnStream(Lent::new(self.piece(), stream, false)?, PhantomData))
    }

    /// [`Buffer::on_stream_mut`], for bytes.
    pub fn on_stream_mut<'a>(&'a mut self, stream: &'a Arc<CudaStream>) -> Result<OnStreamMut<'a>> {
        Ok(OnStreamMut(Lent::new(self.piece(), stream, true)?, PhantomData))
    }
}

impl<T: Pod> Buffer<T> {
    /// As [`Buffer::on_stream_mut`], for work that only reads.
    pub fn on_stream<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<OnStream<'a, T>> {
        Ok(OnStream(Lent::new(self.as_handle().piece(), stream, false)?, PhantomData))
    }

    /// Lends memory of any CUDA kind to `stream`, without a copy.
    ///
    /// What is put on the stream while the guard lives follows the work queued on the buffer
    /// before, and precedes every access after. The device keeps that order: the call blocks only
    /// for earlier work that the host or another device has a part in, and dropping never does.
    /// A kernel that takes the guard must be launched on this stream.
    ///
    /// If the guard is forgotten, the next access waits for the stream, or else the memory leaks.
    /// Memory of another API or context is `InvalidArgument`, and a stream that is capturing a
    /// graph is `Unsupported`.
    ///
    /// ```
    /// use memdom::{Buffer, Domain, cuda::cudarc::driver::CudaContext};
    ///
    /// if let Ok(domain) = Domain::open("cuda:0") {
    ///     let stream = CudaContext::new(0)?.new_stream()?;
    ///     let mut buffer = Buffer::from_slice(&domain, &[1.0f32, 2.0])?;
    ///     stream.memset_zeros(&mut buffer.on_stream_mut(&stream)?)?;
    ///     assert_eq!(buffer.to_vec()?, [0.0, 0.0]);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn on_stream_mut<'a>(
        &'a mut self,
        stream: &'a Arc<CudaStream>,
    ) -> Result<OnStreamMut<'a, T>> {
        Ok(OnStreamMut(Lent::new(self.as_handle().piece(), stream, true)?, PhantomData))
    }
}
