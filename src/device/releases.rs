//! Imports that were dropped, on their way back to their owners.

#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::{
    base::{Mutex, Tally, process},
    schedule::{Connection, Dependencies, Timeline},
};

/// While more than this many bytes wait for release, each new import waits for one release.
const MAX_WAITING: usize = 256 << 20;

pub(crate) struct Releases {
    /// Owners' destructors run on it, and may create, which can wait for the queue that frees blocks.
    pub(super) timeline: Arc<Timeline>,
    waiting: Tally,
    /// Held for the driver's calls alone. A destructor may import, or need an importer's lock.
    pub(crate) in_driver: Mutex<()>,
}

impl Releases {
    pub(super) fn new(connection: &Arc<Connection>) -> Self {
        let timeline = Timeline::new(connection, false);
        Self { timeline, waiting: Tally::default(), in_driver: Mutex::new(()) }
    }

    /// Drops an import of `len` bytes on another thread.
    pub(crate) fn add(&self, len: usize, import: impl Send + 'static) {
        let garbage = (import, self.waiting.add(len), process::delay_exit());
        self.timeline.dispose(garbage, Dependencies::new());
    }

    pub(crate) fn keep_pace(&self) {
        if self.waiting.total() > MAX_WAITING {
            drop(self.in_driver.lock());
        }
    }
}
