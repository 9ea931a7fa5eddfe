//! Lending a handle's memory to the host, or to a driver call that is not ours.

use std::{ops::Range, sync::Arc};

use super::{Cleared, zero_now};
use crate::{
    Result,
    access::{Access, Allocation, Piece, gate},
    base::{Memory, Place},
    driver::Command,
    schedule::{Connection, Recorder},
};

impl Piece {
    /// Waits until the host or foreign code may use `range`, which is checked and not empty, and
    /// then runs `work`. An error from `work` spoils no bytes, since it writes none.
    pub(crate) fn lend<T>(
        &self,
        range: &Range<usize>,
        writable: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let claims = [self.claim(range, Access::Read), self.claim(range, Access::Hint)];
        gate::pass(&claims[..1 + usize::from(writable)], zero_now, work)
    }

    /// Lends all of a piece that is not empty to a driver, with an alias if the driver needs one.
    pub(crate) fn lend_to_driver(&self, writable: bool) -> Result<Option<Alias<'_>>> {
        let alias = || Alias::new(&self.allocation, self.span(), Cleared::GRANTED);
        let needs_alias = self.domain().info().lends_an_alias;
        self.lend(&(0..self.len), writable, || needs_alias.then(alias).transpose())
    }
}

/// A second buffer over pinned memory, whose own buffer stays mapped and so takes no commands.
pub(crate) struct Alias<'a> {
    connection: &'a Arc<Connection>,
    pub(crate) place: Place,
    len: usize,
    buffer: Option<Memory>,
}

impl<'a> Alias<'a> {
    pub(super) fn new(of: &'a Allocation, range: Range<usize>, _: Cleared<'a>) -> Result<Self> {
        let (connection, len) = (&of.domain.device().connection, range.len());
        let address = of.place.add(range.start).address();
        // SAFETY: the gate has cleared the memory, which lives for `'a` and so outlives the alias.
        let buffer = connection.watch(unsafe { connection.driver().import(address, len, true) })?;
        Ok(Self { connection, place: buffer.place, len, buffer: Some(buffer) })
    }

    /// Brings the memory up to date with what the device wrote through the alias.
    pub(crate) fn publish(self) -> Result<()> {
        let command = Command::Publish { at: self.place, len: self.len };
        // SAFETY: the buffer is live, and work that uses it must end before the alias does.
        Recorder::run(self.connection, |recorder| unsafe { recorder.submit(command, true) })
    }
}

impl Drop for Alias<'_> {
    fn drop(&mut self) {
        // A forked child must not call the driver.
        std::mem::forget(self.buffer.take_if(|_| !self.connection.is_loaded()));
    }
}
