//! The latest builds of one device. They go when the device does.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use super::backend::{Build, Code};
use crate::{Result, sync::Mutex};

const MOST_BUILDS: usize = 64;

struct Entry {
    code: Code,
    build: OnceLock<Result<Arc<Build>>>,
}

/// The most recently used come first.
#[derive(Default)]
pub(crate) struct BuildCache(Mutex<VecDeque<Arc<Entry>>>);

impl BuildCache {
    /// Threads that ask for the same code wait for one build. Other builds go on beside it.
    pub(super) fn get_or_build(
        &self,
        code: Code,
        build: impl FnOnce(&Code) -> Result<Build>,
    ) -> Result<Arc<Build>> {
        let mut entries = self.0.lock();
        let found = entries.iter().position(|entry| entry.code == code);
        let entry = found.and_then(|at| entries.remove(at));
        let entry = entry.unwrap_or_else(|| Arc::new(Entry { code, build: OnceLock::new() }));
        entries.push_front(entry.clone());
        let evicted = (entries.len() > MOST_BUILDS).then(|| entries.pop_back());
        // Unloading can wait for the device, so the lock goes first.
        drop((entries, evicted));

        let outcome = entry.build.get_or_init(|| build(&entry.code).map(Arc::new)).clone();
        if outcome.is_err() {
            // The cause may pass: a lack of memory, or a header that is missing.
            self.0.lock().retain(|other| !Arc::ptr_eq(other, &entry));
        }
        outcome
    }
}
