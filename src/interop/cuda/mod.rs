//! Working beside [`cudarc`], in each device's primary context.
//!
//! | to | use |
//! |---|---|
//! | speed up the transfers of a `CudaSlice` | [`FastWrite`], [`FastRead`] |
//! | give a handle to a kernel or to cuBLAS | [`Buffer::on_stream`], [`Buffer::on_stream_mut`] |
//! | take over a `CudaSlice` | [`Buffer::from_cudarc`] |
//! | queue work on a `CudaStream` | [`Queue::from_cudarc`] |
//! | exchange events | [`Event::from_cudarc`], [`Event::to_cudarc`] |
//!
//! Objects of any other context are `InvalidArgument`. Unlike cudarc's own calls, these leave the
//! thread's current context as it was.
//!
//! [`Buffer::on_stream`]: crate::Buffer::on_stream
//! [`Buffer::on_stream_mut`]: crate::Buffer::on_stream_mut
//! [`Buffer::from_cudarc`]: crate::Buffer::from_cudarc
//! [`Queue::from_cudarc`]: crate::Queue::from_cudarc
//! [`Event::from_cudarc`]: crate::Event::from_cudarc
//! [`Event::to_cudarc`]: crate::Event::to_cudarc

mod guard;
mod slice;
pub(super) mod stream;

pub use cudarc;
use cudarc::driver::{CudaContext, sys};
pub use guard::{OnStream, OnStreamMut};
pub use slice::{FastRead, FastWrite};

use crate::{
    Domain, Error, Kind, Native, Result, backend,
    backends::cuda::{Context, Cuda},
    device::{DeviceRef, discover},
};

impl Domain {
    /// The `cuda` domain of the device whose primary context this is.
    pub fn from_cudarc(context: &CudaContext) -> Result<Domain> {
        within("from_cudarc", context, |domain| Ok(domain.clone()))
    }
}

impl Native<'_, backend::Cuda> {
    /// The address of the first byte. For pinned and managed memory it is the host's too.
    pub fn device_ptr(&self) -> sys::CUdeviceptr {
        self.place.address() as _
    }

    /// The device's primary context.
    pub fn context(&self) -> sys::CUcontext {
        let context = driver_of(self.piece.domain()).and_then(Cuda::context);
        context.expect("the guard has opened its CUDA device").0 as _
    }
}

/// The `cuda` domain of a device.
pub(super) fn numbered(ordinal: usize) -> Result<Domain> {
    match discover::listing(Kind::Cuda).devices.get(ordinal) {
        Some(Ok(device)) => Ok(Domain { device: DeviceRef::Discovered(device), slot: 0 }),
        // This fails too, and knows why.
        _ => Domain::open(&format!("cuda:{ordinal}")),
    }
}

/// Runs `body` with the domain of cudarc's context, and names `operation` in any error.
///
/// The context is current meanwhile, since cudarc's safe layer would otherwise leave it so.
fn within<T>(
    operation: &'static str,
    context: &CudaContext,
    body: impl FnOnce(&Domain) -> Result<T>,
) -> Result<T> {
    let domain = numbered(context.ordinal())?;
    let entered = check_context(&domain, context).and_then(Context::enter);
    entered.and_then(|_entered| body(&domain)).map_err(|error| domain.with_site(operation, error))
}

fn check_context(domain: &Domain, theirs: &CudaContext) -> Result<Context> {
    let context = context_of(domain)?;
    if context.0 != theirs.cu_ctx() as usize {
        return Err(Error::invalid(format!(
            "cudarc's context, on device {}, is not the primary context of {}",
            theirs.ordinal(),
            domain.device().connection.name
        )));
    }
    Ok(context)
}

pub(super) fn driver_of(domain: &Domain) -> Result<&Cuda> {
    let other = || Error::invalid("a CUDA stream takes only CUDA memory; see `to_domain`");
    domain.device().connection.driver().backend().downcast_ref().ok_or_else(other)
}

pub(super) fn context_of(domain: &Domain) -> Result<Context> {
    let cuda = driver_of(domain)?;
    domain.device().connection.check().and_then(|()| cuda.context())
}
