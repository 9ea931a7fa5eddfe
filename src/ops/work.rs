//! One operation, for two callers: a blocking method, and its queued twin.
#![forbid(unsafe_code)]

use std::{
    marker::PhantomData,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use super::{Route, pipeline::Pipelined, profile, zero_now};
use crate::{
    Domain, Error, Result,
    access::{Claims, gate},
    schedule::{Connection, Detach, Placement, Recorder},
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
    pub(crate) fn with_site(&self, error: Error) -> Error {
        error.at(self.operation, self.domain.name(), Some(self.bytes))
    }
}

/// Proof that the gate has admitted the claims of the operation which is given it, and that all
/// the work which that depends on has ended, or is ahead of it on its stream.
#[derive(Clone, Copy)]
pub(crate) struct Cleared<'a>(PhantomData<&'a ()>);

impl Cleared<'_> {
    /// For the gate's own callers, and for memory that needs no claim.
    pub(super) const GRANTED: Self = Self(PhantomData);
}

/// An operation whose arguments are checked.
pub(crate) trait Work {
    /// The library's own work, such as zeroing, has none.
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

    /// For a queue on the device of `connection`.
    fn placement(&self, _connection: &Connection) -> Placement {
        Placement::Worker
    }

    /// Whether it reads the caller's memory, so that it must end before the call does.
    fn borrows(&self) -> bool {
        false
    }

    /// Copies what it borrows, if that is worth it. Returns whether it did.
    fn detach(&mut self, _urgency: Detach) -> bool {
        false
    }

    /// Whether dropping it runs users' code.
    fn owns_user_data(&self) -> bool {
        false
    }

    /// Whether it has an effect outside the process, beyond those of its claims.
    fn is_external(&self) -> bool {
        false
    }

    /// Starts the work. The recorder must be given whatever has to outlive it, claims aside.
    fn submit(&self, _: Cleared<'_>, _recorder: &mut Recorder<'_>) -> Result<()> {
        Err(Error::unsupported("this work cannot go on a stream"))
    }

    /// The work as a transfer for a pipeline that it shares with its neighbours in a queue. A small
    /// one is worth that only if it `has_company`. If it is not staged, it will not be used on memory
    /// that may be a map of a file.
    fn pipelined<'a>(&'a self, _: Cleared<'a>, _has_company: bool) -> Option<Pipelined<'a>> {
        None
    }

    /// See [`Task::release_flag`](crate::schedule::Task::release_flag).
    fn release_flag(&mut self) -> Option<Arc<AtomicBool>> {
        None
    }

    /// Does the work to its end. Even on an error, nothing of it is left in flight.
    fn run(&self, cleared: Cleared<'_>) -> Result<()>;

    #[cold]
    fn with_site(&self, error: Error) -> Error {
        match self.label() {
            Some(label) => label.with_site(error),
            None => error,
        }
    }
}

/// Runs `work` on the caller's thread.
pub(crate) fn run_now(work: &impl Work) -> Result<()> {
    let claims = work.claims();
    if claims.is_empty() {
        return Ok(());
    }
    let mut report = if profile::is_observed() { profile::draft(work) } else { None };
    let outcome = gate::pass(&claims, zero_now, || {
        if let Some(report) = &mut report {
            report.times.start = Instant::now();
        }
        work.run(Cleared::GRANTED).map_err(|error| work.with_site(error))
    });
    if let Some(mut report) = report {
        report.times.end = Instant::now();
        report.failed = outcome.is_err();
        profile::publish(&report);
    }
    outcome.map_err(|error| work.with_site(error))
}
