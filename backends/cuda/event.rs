//! Events, as fences.

use std::{any::Any, time::Duration};

use cudarc::driver::sys::{self, CUevent_flags::*};

use super::{
    Context, Cuda,
    library::{Library, check, cu},
};
use crate::{Result, driver::DriverFence};

/// A `CUevent`, which is live until this is dropped.
pub(super) struct Event {
    raw: usize,
    context: Context,
    library: Library,
}

impl Event {
    /// The context must be current, and the stream live.
    pub(super) unsafe fn record(cuda: &Cuda, stream: sys::CUstream, timed: bool) -> Result<Self> {
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let (context, library) = (cuda.context()?, cuda.library);
        // SAFETY: the context is current.
        let raw = unsafe { cu!(cuEventCreate(out, flags as u32)) }? as usize;
        let event = Self { raw, context, library };
        // SAFETY: the caller's condition, and the event is live.
        unsafe { cu!(cuEventRecord(event.raw(), stream)) }.map(|()| event)
    }

    pub(super) fn raw(&self) -> sys::CUevent {
        self.raw as _
    }
}

impl DriverFence for Event {
    fn backend(&self) -> &dyn Any {
        self
    }

    fn poll(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.raw()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status as i32).map(|()| true),
        }
    }

    fn wait(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { cu!(cuEventSynchronize(self.raw())) }
    }

    fn since(&self, earlier: &dyn DriverFence) -> Result<Duration> {
        let (_entered, earlier, mut millis) =
            (self.context.enter()?, earlier.downcast::<Self>(), 0.0);
        // SAFETY: both events are live.
        let status = unsafe { (self.library.elapsed)(&raw mut millis, earlier.raw, self.raw) };
        check("cuEventElapsedTime", status)?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: this is the event's one owner.
            unsafe { sys::cuEventDestroy_v2(self.raw()) };
        }
    }
}
