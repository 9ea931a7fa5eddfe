//! One operation, for two callers: a blocking method, and its queued twin.

use std::time::Instant;

use crate::{
    Domain, Error, Result,
    device::Link,
    gate::{self, Claims},
    profile,
    transfer::{self, Bounce, Recorder, Route},
};

/// What an operation is, for errors and profiles.
#[derive(Clone, Copy)]
pub(crate) struct Label<'a> {
    pub(crate) operation: &'static str,
    pub(crate) domain: &'a Domain,
    pub(crate) bytes: usize,
}

impl Label<'_> {
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.at(self.operation, self.domain.name(), Some(self.bytes))
    }
}

/// How long work takes, beside the microsecond or two that a fence costs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Length {
    /// It may share a fence with its neighbours.
    Brief,
    /// A wait for it may do without a fence, and hold the queue up until it ends.
    Short,
    Long,
}

/// Where a queue can carry an operation out.
pub(crate) enum Placement {
    /// On its stream, by [`Work::submit`], with any scratch memory that it would block without.
    Stream(Length, Option<Box<Bounce>>),
    /// By [`Work::run`], which is quicker than handing it to another thread.
    Caller,
    /// By [`Work::run`], on its worker.
    Worker,
}

/// An operation whose arguments are checked. Both `unsafe` methods require that the gate has
/// admitted its claims, and that the work it depends on is ahead of it.
pub(crate) trait Work {
    /// The library's own chores have none.
    fn label(&self) -> Option<Label<'_>> {
        None
    }

    fn claims(&self) -> Claims<'_>;

    fn route(&self) -> Route {
        Route::Native
    }

    /// The name of the kernel, for a launch.
    fn kernel(&self) -> Option<&str> {
        None
    }

    /// For a queue on the device of `link`.
    fn placement(&self, _link: &Link) -> Placement {
        Placement::Worker
    }

    /// Whether nobody can wait for it before its sequel is queued, so that it needs no fence.
    fn has_sequel(&self) -> bool {
        false
    }

    /// Whether it reads the caller's memory, so that it must end before the call does.
    fn borrows(&self) -> bool {
        false
    }

    /// Copies what it borrows, which is still alive, if that is small and running it might wait.
    /// It is `ready` if all that it follows has ended. Says if it made the copy.
    unsafe fn detach(&mut self, _ready: bool) -> bool {
        false
    }

    /// Starts the work. The recorder must be given whatever has to outlive it, claims aside.
    unsafe fn submit(&self, _recorder: &mut Recorder<'_>) -> Result<()> {
        Err(Error::unsupported("this work cannot go on a stream"))
    }

    /// Does the work to its end. Even on an error, nothing of it is left in flight.
    unsafe fn run(&self) -> Result<()>;

    #[cold]
    fn blame(&self, error: Error) -> Error {
        match self.label() {
            Some(label) => label.blame(error),
            None => error,
        }
    }
}

/// Runs `work` on the caller's thread.
#[inline]
pub(crate) fn run_now(work: &impl Work) -> Result<()> {
    let claims = work.claims();
    if claims.is_empty() {
        return Ok(());
    }
    let mut report = if profile::is_observed() { profile::draft(work) } else { None };
    let outcome = gate::pass(&claims, transfer::zero_now, || {
        if let Some(report) = &mut report {
            report.times.start = Instant::now();
        }
        // SAFETY: the gate has admitted the claims, and waited for their dependencies.
        unsafe { work.run() }.map_err(|error| work.blame(error))
    });
    if let Some(mut report) = report {
        report.times.end = Instant::now();
        report.failed = outcome.is_err();
        profile::publish(&report);
    }
    outcome.map_err(|error| work.blame(error))
}
