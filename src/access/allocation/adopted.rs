//! Allocations over somebody else's memory, and giving that back.

use std::sync::Arc;

use super::Allocation;
use crate::{
    Domain,
    base::{ALIGNMENT, Memory, leaks},
    cpu::headroom,
    schedule::Dependencies,
};

/// Somebody else's memory, which goes back to them on drop unless a device may still use it.
struct Returned(Option<Box<Memory>>, Domain);

impl Drop for Returned {
    fn drop(&mut self) {
        let connection = &self.1.device().connection;
        let is_lost = connection.is_abandoned() || !connection.is_loaded();
        std::mem::forget(self.0.take_if(|memory| is_lost || leaks::contains(memory.place.id())));
    }
}

impl Allocation {
    /// Has one piece, of somebody else's memory.
    pub(crate) fn adopt(domain: &Domain, memory: Memory, len: usize) -> Arc<Self> {
        let allocation = Self::new(domain, None, (memory.place, len, ALIGNMENT), 0..0);
        allocation.adopted.store(Some(Box::new(memory)));
        allocation
    }

    /// Takes back adopted memory whose owner is an `O`. The caller holds the only piece, has passed
    /// the gate to have all of it to itself, and uses it no more.
    pub(crate) unsafe fn take_owner<O: 'static>(&self) -> Option<O> {
        let mut adopted = self.adopted.take();
        let memory = adopted.take_if(|memory| memory.owner.is::<O>());
        self.adopted.store(adopted);
        memory?.owner.downcast().ok().map(|owner| *owner)
    }

    pub(super) fn return_adopted(&self, work: Dependencies) {
        let adopted = Returned(self.adopted.take(), self.domain.clone());
        if work.is_empty() {
            return;
        } else if headroom::is_exhausted() {
            return std::mem::forget(adopted);
        }
        let adopted = Arc::new(adopted);
        for (point, adopted) in work.iter().zip(std::iter::repeat_n(adopted, work.len())) {
            point.when_done(Box::new(move || drop(adopted)));
        }
    }
}
