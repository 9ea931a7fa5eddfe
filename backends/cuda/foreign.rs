//! Questions about other libraries' streams, events and addresses.

use cudarc::driver::{CudaEvent, CudaStream};

pub(crate) use super::library::translate;
use super::{Context, library::cu};
use crate::{Result, driver::RawStream};

/// The default stream, which waits for all blocking streams of its context.
pub(crate) const LEGACY_STREAM: RawStream = RawStream(0);

/// What a stream does with one of cudarc's events.
pub(crate) enum Exchange {
    Await,
    Record,
}

impl Exchange {
    /// The stream must be a live one of CUDA's, and its context current.
    pub(crate) unsafe fn put(self, event: &CudaEvent, stream: RawStream) -> Result<()> {
        let (event, stream) = (event.cu_event(), stream.0 as _);
        // SAFETY: the caller's conditions, and neither call needs the event once it has returned.
        unsafe {
            match self {
                Self::Await => cu!(cuStreamWaitEvent(stream, event, 0)),
                Self::Record => cu!(cuEventRecord(event, stream)),
            }
        }
    }
}

impl Context {
    pub(crate) fn is_capturing(self, stream: &CudaStream) -> Result<bool> {
        let (_entered, mut status) = (self.enter()?, 0u32);
        // SAFETY: the stream is live, and the call writes only the status, which is a C enum.
        unsafe { cu!(cuStreamIsCapturing(stream.cu_stream(), (&raw mut status).cast())) }?;
        Ok(status != 0)
    }
}

#[cfg(feature = "dlpack")]
impl Context {
    /// A failure counts as busy.
    pub(crate) fn legacy_stream_is_idle(self) -> bool {
        // SAFETY: the context is current.
        self.enter()
            .and_then(|_entered| unsafe { cu!(cuStreamQuery(LEGACY_STREAM.0 as _)) })
            .is_ok()
    }

    /// Waits for all streams. Returns `false` if the driver refuses because one captures a graph.
    pub(crate) fn synchronize(self) -> Result<bool> {
        let _entered = self.enter()?;
        match translate("cuCtxSynchronize", cudarc::driver::result::ctx::synchronize()) {
            Err(crate::Error::Driver { cause, .. }) if (900..909).contains(&cause.code) => {
                Ok(false)
            }
            waited => waited.map(|()| true),
        }
    }

    /// Whether this context can use `address`, and if `on_card`, whether it is its device memory.
    pub(crate) fn can_use(self, address: usize, on_card: bool) -> Result<bool> {
        use cudarc::driver::sys::{CUmemorytype::CU_MEMORYTYPE_DEVICE, CUpointer_attribute::*};
        let mut names = [
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let (_entered, mut values) = (self.enter()?, [0usize; 3]);
        let mut rooms = values.each_mut().map(|value| (&raw mut *value).cast());
        // SAFETY: no attribute here is longer than a pointer, and the driver checks the address.
        let asked = unsafe {
            cu!(cuPointerGetAttributes(3, names.as_mut_ptr(), rooms.as_mut_ptr(), address as u64))
        };
        let [context, memory_type, on_device] = asked.map_or([0; 3], |()| values);
        // Memory from a stream's pool, or mapped by hand, has no context. Nor has ordinary RAM that
        // the device can page in, so only the type tells them apart.
        let is_ours =
            [0, self.0].contains(&context) && memory_type == CU_MEMORYTYPE_DEVICE as usize;
        Ok(on_device == address && (is_ours || !on_card))
    }
}

#[cfg(feature = "dlpack")]
impl super::Cuda {
    /// The number of the device for which memory was allocated or registered. It opens none.
    pub(crate) fn ordinal_of(&self, address: usize) -> Option<usize> {
        use cudarc::driver::sys::CUpointer_attribute::*;
        let (mut ordinal, name) = (-1i32, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        // SAFETY: the driver has started, it checks the address, and this attribute is an `int`.
        unsafe { cu!(cuPointerGetAttribute((&raw mut ordinal).cast(), name, address as u64)) }
            .ok()?;
        usize::try_from(ordinal).ok()
    }
}
