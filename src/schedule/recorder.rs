//! Putting one operation's commands on a stream.

use std::{any::Any, mem::ManuallyDrop, sync::Arc};

use smallvec::SmallVec;

use super::{Connection, Fence, Stream};
use crate::{
    Result,
    base::leaks,
    driver::{Command, KeepAlive, Then},
};

/// Scratch memory that a task's placement has set aside for it.
pub(crate) type Reserved = Box<dyn Any>;

/// What submitted work uses besides its own device's handles. Dropping it frees nothing, since the
/// work may still be running.
#[derive(Default)]
pub(super) struct Resources {
    owners: ManuallyDrop<SmallVec<[KeepAlive; 1]>>,
    /// The bases of allocations that others own, and keep alive until the work has ended.
    foreign: SmallVec<[usize; 2]>,
    /// One of those is the caller's own slice, which cannot be leaked.
    has_lent_memory: bool,
    /// It holds ordinary RAM because the device's staging memory was taken.
    pub(super) ran_short: bool,
}

impl Resources {
    pub(super) fn append(&mut self, mut other: Self) {
        self.owners.append(&mut other.owners);
        self.foreign.append(&mut other.foreign);
        other.release();
    }

    /// Frees it all. The work is known to be over.
    pub(super) fn release(self) {
        drop(ManuallyDrop::into_inner(self.owners));
    }

    /// Leaks it all, with the device's own memory, because the work may never end.
    #[cold]
    pub(super) fn abandon(self, connection: &Connection) {
        connection.abandon();
        self.foreign.into_iter().for_each(leaks::insert);
    }
}

pub(crate) struct Recorder<'a> {
    stream: &'a Stream,
    then: Then,
    held: &'a mut Resources,
    /// `Some` while the last command was followed by `then`, with the fence if that gave one.
    concluded: Option<Option<Fence>>,
    /// What the work's placement set aside for it.
    pub(crate) reserved: Option<Reserved>,
}

impl Stream {
    /// Records `steps`, followed by `then`, and returns the fence if that asks for one. What the
    /// commands use goes into `held`, after an error too.
    pub(super) fn record(
        &self,
        then: Then,
        held: &mut Resources,
        steps: impl FnOnce(&mut Recorder<'_>) -> Result<()>,
    ) -> Result<Option<Fence>> {
        // With no command, there is nothing to start.
        let concluded = (then == Then::Return).then_some(None);
        let mut recorder = Recorder { stream: self, then, held, concluded, reserved: None };
        steps(&mut recorder)?;
        recorder.concluded.map_or_else(|| self.connection.watch(self.submit_marker(None, then)), Ok)
    }

    /// Waits for work that has failed, or is no longer wanted, and lets go of what it holds.
    pub(super) fn settle(&self, held: Resources) {
        if held.has_lent_memory {
            self.drain_until_over();
        } else if self.drain().is_err() && self.connection.is_abandoned() {
            return held.abandon(&self.connection);
        }
        held.release();
    }
}

impl Recorder<'_> {
    /// Records on a stream of its own, and waits for it, after an error too.
    pub(crate) fn run(
        connection: &Arc<Connection>,
        steps: impl FnOnce(&mut Recorder<'_>) -> Result<()>,
    ) -> Result<()> {
        let (stream, mut held) = (connection.stream()?, Resources::default());
        let outcome = stream.record(Then::Wait, &mut held, steps).map(drop);
        if outcome.is_ok() {
            held.release()
        } else {
            stream.settle(held)
        }
        outcome
    }

    /// Submits a command, to which the conditions of [`Driver`](crate::driver::Driver) apply. It
    /// saves a driver call to say that it `is_last`, and does no harm if more follow after all.
    pub(crate) unsafe fn submit(&mut self, command: Command<'_>, is_last: bool) -> Result<()> {
        let (stream, then) = (self.stream, if is_last { self.then } else { Then::More });
        // SAFETY: the stream is live, and the rest is the caller's condition.
        let fence = unsafe { stream.connection.driver().submit(stream.raw, command, then) };
        let fence = stream.connection.watch(fence)?.map(|fence| stream.own_fence(fence));
        self.concluded = is_last.then_some(fence);
        Ok(())
    }

    /// Records `steps` as commands that more will follow, even those that say they are the last.
    pub(crate) fn in_a_row(&mut self, steps: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let then = std::mem::replace(&mut self.then, Then::More);
        let outcome = steps(self);
        (self.then, self.concluded) = (then, None);
        outcome
    }

    /// Blocks until the commands so far have ended.
    pub(crate) fn wait(&mut self) -> Result<()> {
        let waited = self.stream.submit_marker(None, Then::Wait);
        waited.map(drop).map_err(|error| self.connection().lose(error))
    }

    pub(crate) fn hold(&mut self, held: impl IntoIterator<Item = KeepAlive>) {
        self.held.owners.extend(held);
    }

    /// Notes that the work holds ordinary RAM in place of staging memory.
    pub(crate) fn note_shortage(&mut self) {
        self.held.ran_short = true;
    }

    /// Notes memory that the work uses and this device does not own, in case the work's end can
    /// never be known. `is_lent` means that it is the caller's, and so cannot be leaked.
    pub(crate) fn note_foreign(&mut self, base: usize, is_lent: bool) {
        self.held.has_lent_memory |= is_lent;
        self.held.foreign.push(base);
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.stream.connection
    }
}
