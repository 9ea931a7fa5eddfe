//! Memory that a lost device may still be using. It is never freed, reused or written again.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;

use super::{process::SlowPath, sync::ForkSafeMutex};

/// The id of each allocation. None is freed, so no other allocation can get its address.
static LEAKED: ForkSafeMutex<BTreeSet<usize>> = ForkSafeMutex::new(BTreeSet::new());

#[cold]
pub(crate) fn insert(base: usize) {
    LEAKED.lock().insert(base);
    SlowPath::Leaked.raise();
}

pub(crate) fn contains(base: usize) -> bool {
    SlowPath::Leaked.is_raised() && LEAKED.lock().contains(&base)
}
