//! A range of a handle as chunks of host memory, with the device's transfer one chunk ahead of the
//! network or one behind it.

use std::{ops::Range, slice};

use crate::{
    Domain, MemoryHandle, Queue, Result,
    access::{Access, Piece, gate},
    base::ALIGNMENT,
    driver::{HostAccess, MapMode},
    ops::{self, run_now},
};

/// Part of the protocol: both sides cut a message alike.
pub(super) const CHUNK: usize = 4 << 20;

/// A checked range, with all that moving it needs.
pub(super) struct Chunks<'a> {
    operation: &'static str,
    piece: &'a Piece,
    range: Range<usize>,
    /// Chunks take turns in these. There are none where the memory goes in place.
    slots: Vec<MemoryHandle>,
    /// There is none for a single chunk, which has nothing to overlap with.
    queue: Option<Queue>,
}

/// What the network does with a chunk.
enum Wire<'a> {
    Reads(&'a mut dyn FnMut(&[u8]) -> Result<()>),
    /// The caller holds the piece exclusively.
    Overwrites(&'a mut dyn FnMut(&mut [u8]) -> Result<()>),
}

/// Calls `wire` with a range of memory that is resident or maps freely, inside the gate.
fn on_wire(piece: &Piece, range: Range<usize>, wire: Wire<'_>) -> Result<()> {
    let (end, len) = (piece.end(range.start), range.len());
    let (access, mode) = match wire {
        Wire::Reads(_) => (Access::Read, MapMode::Read),
        Wire::Overwrites(_) => (Access::Overwrite, MapMode::Overwrite),
    };
    // SAFETY: the gate clears the range for that access for as long as the call lasts.
    gate::pass(&[piece.claim(&range, access)], ops::zero_now, || unsafe {
        end.with_address(len, mode, |at| match wire {
            Wire::Reads(read) => read(slice::from_raw_parts(at, len)),
            Wire::Overwrites(write) => write(slice::from_raw_parts_mut(at, len)),
        })
    })
}

impl<'a> Chunks<'a> {
    pub(super) fn new(
        operation: &'static str,
        piece: &'a Piece,
        range: Range<usize>,
    ) -> Result<Self> {
        let (domain, tuning) = (piece.domain(), &piece.domain().device().tuning);
        domain.device().connection.check()?;
        // A turn at a shared allocation must not last for as long as another rank takes.
        let in_place = !piece.allocation.takes_turns()
            && match domain.info().host {
                HostAccess::Resident => true,
                _ if piece.allocation.export().is_some() => false,
                HostAccess::Mappable => tuning.shares_ram && range.len() >= tuning.map_cost(),
                _ => false,
            };
        let count = if in_place { 0 } else { range.len().div_ceil(CHUNK).min(2) };
        let room = |domain: &Domain| domain.create_as(operation, range.len().min(CHUNK), ALIGNMENT);
        let slots = (0..count).map(|_| domain.pinned().or_host(room));
        let (slots, queue) = (slots.collect::<Result<_>>()?, (count > 1).then(|| domain.queue()));
        Ok(Self { operation, piece, range, slots, queue: queue.transpose()? })
    }

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    /// Each chunk's range in the piece, and its slot.
    fn each(&self) -> impl Iterator<Item = (Range<usize>, Option<&Piece>)> {
        let mut slots = self.slots.iter().map(MemoryHandle::piece).cycle();
        let chunk = move |start: usize| (start..self.range.end.min(start + CHUNK), slots.next());
        self.range.clone().step_by(CHUNK).map(chunk)
    }

    /// The gate puts the next use of either end behind this.
    fn copy(&self, (dst, offset): (&Piece, usize), src: &Piece, range: Range<usize>) -> Result<()> {
        let copy = dst.copy(self.operation, offset, src, range)?;
        match &self.queue {
            Some(queue) => queue.submit(copy).map(drop),
            None => run_now(&copy),
        }
    }

    /// Gives `wire` each chunk to read, up to the first error.
    pub(super) fn drain(&self, mut wire: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let fetch = |(range, slot): (Range<usize>, Option<&Piece>)| {
            slot.map_or(Ok(()), |slot| self.copy((slot, 0), self.piece, range))
        };
        let mut ahead = self.each();
        ahead.next().map(fetch).transpose()?;
        self.each().try_for_each(|(range, slot)| {
            ahead.next().map(fetch).transpose()?;
            match slot {
                Some(slot) => on_wire(slot, 0..range.len(), Wire::Reads(&mut wire)),
                None => on_wire(self.piece, range, Wire::Reads(&mut wire)),
            }
        })
    }

    /// Gives `wire` each chunk to overwrite, up to the first error, which spoils the whole range.
    /// The caller holds the piece exclusively.
    pub(super) fn fill(&self, mut wire: impl FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        let received = self.each().try_for_each(|(range, slot)| match slot {
            Some(slot) => on_wire(slot, 0..range.len(), Wire::Overwrites(&mut wire))
                .and_then(|()| self.copy((self.piece, range.start), slot, 0..range.len())),
            None => on_wire(self.piece, range, Wire::Overwrites(&mut wire)),
        });
        let ended_now = received.and(self.queue.as_ref().map_or(Ok(()), Queue::finish));
        ended_now.map_err(|error| {
            let error = self.piece.domain().with_site(self.operation, error);
            // Through the gate, so that earlier work on the chunks that never came is not hit.
            let whole = [self.piece.claim(&self.range, Access::Overwrite)];
            _ = gate::pass(&whole, ops::zero_now, || Err::<(), _>(error.clone()));
            error
        })
    }
}
