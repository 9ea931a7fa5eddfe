//! Events, as fences.

use std::{any::Any, sync::Arc, time::Duration};

use cudarc::driver::sys::{self, CUevent_flags::*};

use super::{
    Context, Cuda,
    library::{Library, check, cu},
};
use crate::{Result, base::Mutex, driver::DriverFence};

/// Untimed events, kept because making one costs as much as queueing a copy.
pub(super) type Spares = Arc<Mutex<Vec<usize>>>;

const MAX_SPARES: usize = 1024;

/// A `CUevent`, which is live until this is dropped.
pub(super) struct Event {
    raw: usize,
    context: Context,
    library: Library,
    /// Where it goes then, unless it is timed.
    spares: Option<Spares>,
}

impl Event {
    /// The context must be current, and the stream live.
    pub(super) unsafe fn record(cuda: &Cuda, stream: sys::CUstream, timed: bool) -> Result<Self> {
        let (context, spares) = (cuda.context()?, (!timed).then(|| cuda.spare_events.clone()));
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let raw = match spares.as_ref().and_then(|spares| spares.lock().pop()) {
            Some(spare) => spare,
            // SAFETY: the context is current.
            None => unsafe { cu!(cuEventCreate(out, flags as u32)) }? as usize,
        };
        let event = Self { raw, context, library: cuda.library, spares };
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
        let spares = self.spares.as_ref().map(|spares| spares.lock());
        if let Some(mut spares) = spares.filter(|spares| spares.len() < MAX_SPARES) {
            spares.push(self.raw);
        } else if let Ok(_entered) = self.context.enter() {
            // SAFETY: this is the event's one owner.
            unsafe { sys::cuEventDestroy_v2(self.raw()) };
        }
    }
}
