//! Exchanging memory with NumPy, PyTorch, CuPy and others through DLPack, without a copy.
//!
//! The tensors are those of [`dlpark`], versioned or legacy, which also makes Python capsules.
//!
//! ```
//! use memdom::Domain;
//! use memdom::dlpack::{Tensor, dlpark::{ffi::DLDataType, versioned::Dlpack}};
//!
//! let handle = Domain::open("cuda,host")?.create_from(&[1, 2, 3, 4, 5, 6])?;
//! let tensor = Tensor::new(handle, DLDataType::U8, &[2, 3]);
//! let exported: Dlpack = tensor.export().map_err(|(error, _tensor)| error)?;
//!
//! // SAFETY: nobody else has the tensor.
//! let imported = unsafe { Tensor::import(exported) }?;
//! assert_eq!(imported.shape, [2, 3]);
//! assert_eq!(imported.handle.to_vec()?, [1, 2, 3, 4, 5, 6]);
//! # Ok::<(), memdom::Error>(())
//! ```

#[cfg(feature = "cuda")]
mod cuda;
mod layout;

pub use dlpark;
use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{DLDataType, DLDevice, DLDeviceType, DLManagedTensorVersioned},
    metadata::Dynamic,
};

use super::{ReadOnly, foreign::Foreign};
use crate::{Domain, Error, MemoryHandle, Result, access::Exposure, driver::HostAccess};

/// A handle, and how its bytes form an array.
///
/// The items cover the handle with no gap and no overlap, in any order of the axes.
#[derive(Debug)]
#[non_exhaustive]
pub struct Tensor<H = MemoryHandle> {
    /// The bytes: a [`MemoryHandle`] or a [`ReadOnly`].
    pub handle: H,
    /// The type of an item.
    pub dtype: DLDataType,
    /// The items along each axis.
    pub shape: Vec<usize>,
    /// The step along each axis, in items.
    pub strides: Vec<usize>,
}

impl<H> Tensor<H> {
    /// A row-major array. Its size is checked on export.
    pub fn new(handle: H, dtype: DLDataType, shape: &[usize]) -> Self {
        Self { handle, dtype, shape: shape.to_vec(), strides: layout::row_major(shape) }
    }

    fn map<G>(self, convert: impl FnOnce(H) -> G) -> Tensor<G> {
        let Self { handle, dtype, shape, strides } = self;
        Tensor { handle: convert(handle), dtype, shape, strides }
    }
}

/// What the deleter of an export drops.
struct Exported(#[cfg_attr(not(feature = "cuda"), expect(dead_code))] MemoryHandle);

fn device_of(domain: &Domain) -> Result<DLDevice> {
    #[cfg(feature = "cuda")]
    if let Some(device) = cuda::device_of(domain)? {
        return Ok(device);
    }
    // Where host and device take turns at an allocation, no consumer would know to.
    if domain.info().host == HostAccess::Resident && !domain.info().one_range {
        return Ok(DLDevice::CPU);
    }
    Err(Error::unsupported("DLPack takes CUDA memory, and memory that is the host's to address"))
}

impl Tensor {
    /// Gives the memory to a consumer, once the work queued on it has ended, so that it can be
    /// used on any stream. The deleter drops the handle; CUDA memory is recycled only after the
    /// work that the device has at that moment.
    ///
    /// The CUDA kinds keep their kind. `host`, and other kinds that the host addresses freely, go
    /// as CPU memory. The rest are `Unsupported`. A layout that does not cover the handle, or a
    /// handle that is misaligned for the type, is `InvalidArgument`. The tensor then comes back.
    #[expect(clippy::result_large_err, reason = "the tensor comes back")]
    pub fn export<M: ManagedTensorBase>(self) -> Result<Managed<M>, (Error, Self)> {
        self.export_with(DlpackFlags::empty())
    }

    #[expect(clippy::result_large_err, reason = "the tensor comes back")]
    fn export_with<M: ManagedTensorBase>(
        self,
        flags: DlpackFlags,
    ) -> Result<Managed<M>, (Error, Self)> {
        let piece = self.handle.piece();
        let address = if piece.len == 0 { 0 } else { piece.place(0).address() };
        let prepared = piece.checked("export", || {
            let device = device_of(piece.domain())?;
            let len = layout::dense_size(self.dtype, &self.shape, &self.strides)?;
            if len != piece.len {
                return Err(Error::invalid(format!(
                    "the shape {:?} needs {len} bytes, and the handle has {}",
                    self.shape, piece.len
                )));
            }
            layout::check_alignment(self.dtype, address)?;
            let metadata = Dynamic::new(&self.shape[..], &self.strides[..]).prepare_as::<M>();
            let metadata = metadata.map_err(|error| Error::invalid(error.to_string()))?;
            if len > 0 {
                piece.lend(&(0..len), !flags.contains(DlpackFlags::READ_ONLY), || Ok(()))?;
            }
            Ok((device, metadata))
        });
        let (device, metadata) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err((error, self)),
        };
        let mut tensor = metadata.initialize(Box::new(Exported(self.handle)));
        tensor.set_data(address as _).set_device(device).set_dtype(self.dtype);
        // SAFETY: the flags claim no copy, and the checked layout lies within the handle, which
        // the tensor owns.
        unsafe {
            tensor.set_flags_unchecked(flags);
            Ok(tensor.finish())
        }
    }

    /// Takes over a producer's tensor. Its deleter runs once: on an error, or after the last piece
    /// of the handle and the last work queued on it, and then perhaps on another thread.
    ///
    /// CUDA memory is used only after what is now on the legacy default stream, which is the one
    /// that `__dlpack__(stream=1)` makes the producer's work precede. The call does not block.
    ///
    /// A tensor with gaps, repeats or reversed axes, or on another kind of device, is
    /// `Unsupported`. A read-only one is `InvalidArgument`: see [`Tensor::import_read_only`].
    ///
    /// # Safety
    ///
    /// 1. The tensor describes initialised memory truly.
    /// 2. Others write that memory only while the handle has no call, guard or queued work under
    ///    way, and read it only while none of those writes.
    pub unsafe fn import<M: ManagedTensorBase + 'static>(tensor: Managed<M>) -> Result<Self> {
        if tensor.flags().contains(DlpackFlags::READ_ONLY) {
            let reason = "the tensor is read-only; see `import_read_only`";
            return Err(Error::invalid(reason).at("import", "a DLPack tensor", None));
        }
        // SAFETY: the caller's conditions, and the producer allows writes.
        unsafe { Tensor::import_read_only(tensor) }.map(|tensor| tensor.map(|handle| handle.0))
    }
}

impl Tensor<ReadOnly> {
    /// As [`Tensor::export`], with the read-only flag, which only a versioned tensor can carry. It
    /// does not wait for queued work that only reads.
    #[expect(clippy::result_large_err, reason = "the tensor comes back")]
    pub fn export_read_only(self) -> Result<Managed<DLManagedTensorVersioned>, (Error, Self)> {
        let exported = self.map(|handle| handle.0).export_with(DlpackFlags::READ_ONLY);
        exported.map_err(|(error, tensor)| (error, tensor.map(ReadOnly)))
    }

    /// As [`Tensor::import`], for any tensor, as memory that cannot be written.
    ///
    /// # Safety
    ///
    /// The conditions of [`Tensor::import`] apply.
    pub unsafe fn import_read_only<M: ManagedTensorBase + 'static>(
        tensor: Managed<M>,
    ) -> Result<Self> {
        let take = || {
            if tensor.flags().contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED) {
                return Err(Error::unsupported("items of less than a byte must be packed"));
            }
            let theirs = tensor.validate().map_err(|error| Error::invalid(error.to_string()))?;
            let (dtype, device) = (theirs.dtype(), theirs.device());
            let (shape, strides) = layout::of(&theirs)?;
            let len = layout::dense_size(dtype, &shape, &strides)?;
            let address = layout::address_of(&theirs, len)?;
            let domain = match device.device_type {
                DLDeviceType::CPU => Domain::host(),
                #[cfg(feature = "cuda")]
                DLDeviceType::CUDA | DLDeviceType::CUDAHOST | DLDeviceType::CUDAMANAGED => {
                    cuda::domain_of(device, address, len)?
                }
                DLDeviceType(other) => {
                    let reason = format!("this build has no domain for device type {other}");
                    return Err(Error::unsupported(reason));
                }
            };
            // SAFETY: the items cover these bytes, and the rest is the caller's condition.
            let mut memory = unsafe { Foreign::at(&domain, address, len, tensor) };
            if device.device_type == DLDeviceType::CPU {
                memory.exposure = Exposure::External;
            }
            let handle = memory.into_handle();
            #[cfg(feature = "cuda")]
            if device.device_type != DLDeviceType::CPU {
                cuda::follow_producer(&handle)?;
            }
            Ok(Self { handle: handle.into(), dtype, shape, strides })
        };
        take().map_err(|error| error.at("import", "a DLPack tensor", None))
    }
}
