//! What a timeline needs to know about an operation.

use std::sync::{Arc, atomic::AtomicBool};

use super::{Connection, Dependencies, JobGroup, OnEnd, Recorder, Reserved, SyncPoint};
use crate::{Error, Result};

/// One operation for a timeline. It is admitted, and then submitted, run or joined to a group,
/// unless it has already failed. In every case, [`Task::end`] is then given its outcome.
pub(crate) trait Task {
    /// Adds the work on other timelines that the task must follow to `after`.
    fn admit(&self, _point: &SyncPoint, _after: &mut Dependencies) -> Result<()> {
        Ok(())
    }

    /// Where a timeline on the device of `connection` can carry it out.
    fn placement(&self, _connection: &Connection) -> Placement {
        Placement::Worker
    }

    /// What to call when it has ended.
    fn observer(&self) -> Option<OnEnd> {
        None
    }

    /// Whether it reads the caller's memory, so that it must end before the call does.
    fn borrows(&self) -> bool {
        false
    }

    /// Whether dropping it runs users' code, which must have ended before a wait for it returns.
    fn owns_user_data(&self) -> bool {
        false
    }

    /// Copies what it borrows, and returns whether it did.
    fn detach(&mut self, _urgency: Detach) -> bool {
        false
    }

    /// For a task that borrows, and would join a group: a flag that it sets once it has read all
    /// that it borrows.
    fn release_flag(&mut self) -> Option<Arc<AtomicBool>> {
        None
    }

    /// Adds the task to `group`, or opens one. Returns whether it did. It `has_company` if another
    /// job is in the group, or is queued behind it.
    ///
    /// # Safety
    /// The task must not move or be dropped until the group has given its result, or is dropped.
    /// The group must not be leaked, and must not outlive the last task in it.
    unsafe fn join(&self, _group: &mut Option<Box<dyn JobGroup>>, _has_company: bool) -> bool {
        false
    }

    /// Starts the task on a stream that waits for its dependencies.
    fn submit(&self, _recorder: &mut Recorder<'_>) -> Result<()> {
        Err(Error::unsupported("this work cannot go on a stream"))
    }

    /// Does the task to its end, now that its dependencies have ended.
    fn run(&self) -> Result<()>;

    /// Notes the outcome before any later work starts, and returns it as it should be reported.
    fn end(&self, outcome: Result<()>) -> Result<()> {
        outcome
    }
}

/// Why a task is asked to copy what it borrows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detach {
    /// It could run at once, so only a device could keep the caller waiting.
    Ready,
    /// The caller would have to wait for earlier work.
    Behind,
    /// The caller is a job, which might be waiting for itself.
    Required,
}

/// How long work takes, beside the microsecond or two that a fence costs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cost {
    /// It may share a fence with its neighbours.
    Small,
    Large,
}

/// Where a queue can carry an operation out.
pub(crate) enum Placement {
    /// On its stream, by [`Task::submit`], with any scratch memory that it would block without.
    Stream(Cost, Option<Reserved>),
    /// By [`Task::run`] in the call, which is quicker than handing it to another thread.
    Caller,
    /// By [`Task::run`], on its worker.
    Worker,
}
