//! One kernel, run several times over.
#![forbid(unsafe_code)]

use std::sync::{Arc, atomic::Ordering};

use crate::{Event, Result, ops::launch::Progress};

/// The passes of [`Queue::launch_passes`](crate::Queue::launch_passes). Dropping it lets them all run.
#[derive(Clone, Debug)]
pub struct Passes {
    pub(super) event: Event,
    pub(super) progress: Arc<Progress>,
}

impl Passes {
    /// Starts no further pass, and does not block. A pass that has begun runs to its end, so the
    /// memory holds the result of a whole number of them. Cancelling is no error.
    pub fn cancel(&self) {
        self.progress.cancelled.store(true, Ordering::SeqCst);
    }

    /// How many passes have ended so far.
    pub fn done(&self) -> u32 {
        self.progress.done.load(Ordering::SeqCst)
    }

    /// Blocks until the last pass has ended, and returns how many ran.
    pub fn wait(&self) -> Result<u32> {
        self.event.wait().map(|()| self.done())
    }

    /// The end of the last pass.
    pub fn event(&self) -> &Event {
        &self.event
    }
}
