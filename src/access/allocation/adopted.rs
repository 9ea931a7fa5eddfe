//! Allocations over somebody else's memory, and giving that back.

use std::sync::Arc;

use super::Allocation;
use crate::{
    Domain, Result,
    access::{Access, Claim, Piece, Zero, gate},
    base::{ALIGNMENT, Memory, leaks},
    cpu::headroom,
    device::Genuine,
    schedule::Dependencies,
};

/// Who else can see an allocation's bytes. Unless it is private, the process's exit waits for queued
/// writes to it.
pub(crate) enum Exposure {
    Private,
    /// Other processes may, as with a mapped file.
    External,
    /// The same, and nobody has promised that other queued work leaves such a file alone.
    Aliased,
    /// Others can attach to it by this. Its driver then neither maps it nor shows it to peers.
    #[cfg_attr(not(unix), expect(dead_code))]
    Exported(Arc<Genuine>),
}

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
    pub(crate) fn export(&self) -> Option<&Arc<Genuine>> {
        if let Exposure::Exported(export) = &self.exposure { Some(export) } else { None }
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

impl Piece {
    /// The memory must be of the domain's kind and device, and hold `len` initialised bytes. Nobody
    /// else may write them while a handle uses them, or read them while it writes.
    pub(crate) unsafe fn adopt(
        domain: &Domain,
        memory: Memory,
        len: usize,
        exposure: Exposure,
    ) -> Self {
        let mut allocation = Allocation::new(domain, None, (memory.place, len, ALIGNMENT), 0..0);
        (allocation.adopted, allocation.exposure) = (Some(Box::new(memory)).into(), exposure);
        Self { allocation: Arc::new(allocation), offset: 0, len }
    }

    /// Takes back the owner of adopted memory, once the work on that has ended, if it is an `O` and
    /// this is the only piece. The piece is then an empty one.
    pub(crate) fn take_owner<O: 'static>(&mut self, zero: Zero) -> Result<Option<O>> {
        if self.allocation.is_split() || self.len == 0 {
            return Ok(None);
        }
        // Pieces that were dropped may have left work in flight on the rest.
        let whole = Claim::new(&self.allocation, 0..self.allocation.capacity, Access::Hint);
        gate::pass(&[self.claim(&(0..self.len), Access::Read), whole], zero, || Ok(()))?;
        let (empty, mut adopted) =
            (Self::allocate(self.domain(), 0, ALIGNMENT)?, self.allocation.adopted.take());
        let Some(memory) = adopted.take_if(|memory| memory.owner.is::<O>()) else {
            self.allocation.adopted.store(adopted);
            return Ok(None);
        };
        *self = empty;
        Ok(memory.owner.downcast().ok().map(|owner| *owner))
    }
}
