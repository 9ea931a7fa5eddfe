//! Events, as fences.

use std::{any::Any, ptr, time::Duration};

use cl3::ext::*;

use super::library::{Owned, cl};
use crate::{Result, driver::DriverFence};

/// A `cl_event`.
pub(super) struct Event(pub(super) Owned);

impl Event {
    /// When its command ended, in nanoseconds.
    fn end(&self) -> Result<u64> {
        let mut nanos = 0u64;
        let (name, value) = (CL_PROFILING_COMMAND_END, (&raw mut nanos).cast());
        // SAFETY: the event is live, and a time has eight bytes.
        unsafe { cl!(clGetEventProfilingInfo(self.0.raw(), name, 8, value, ptr::null_mut())) }?;
        Ok(nanos)
    }
}

impl DriverFence for Event {
    fn backend(&self) -> &dyn Any {
        self
    }

    fn poll(&self) -> Result<bool> {
        let mut status: cl_int = 0;
        let (name, value) = (CL_EVENT_COMMAND_EXECUTION_STATUS, (&raw mut status).cast());
        // SAFETY: the event is live, and a status has four bytes.
        unsafe { cl!(clGetEventInfo(self.0.raw(), name, 4, value, ptr::null_mut())) }?;
        // Only a wait synchronises, and it reports a failure.
        if status > CL_COMPLETE { Ok(false) } else { self.wait().map(|()| true) }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { cl!(clWaitForEvents(1, &self.0.raw())) }
    }

    fn since(&self, earlier: &dyn DriverFence) -> Result<Duration> {
        Ok(Duration::from_nanos(self.end()?.saturating_sub(earlier.downcast::<Self>().end()?)))
    }
}
