//! An operation as a timeline's task.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use super::{Cleared, Work, direct, profile, staged, zero_soon};
use crate::{
    Error, Event, Profile, Result,
    access::{Claim, Dependencies, gate},
    schedule::{
        Connection, Detach, InCall, InOrder, OnEnd, OpenGroup, Placement, Recorder, SyncPoint,
        Task, Timeline,
    },
};

/// Work as a timeline sees it: each step goes through the gate.
struct Gated<W> {
    work: W,
    /// The gate itself has queued it, and has cleared its claims.
    is_cleared: bool,
}

impl Timeline {
    /// Queues `work` behind `after` and behind whatever its claims conflict with.
    #[inline]
    pub(crate) fn submit(
        self: &Arc<Self>,
        work: impl Work + Send + 'static,
        after: Dependencies,
    ) -> Result<Event> {
        if !crate::base::process::is_fast_path_open() {
            let usable = self.check().and_then(|()| gate::check_devices(&work.claims()));
            usable.map_err(|error| work.with_site(error))?;
        }
        Ok(self.enqueue(Gated { work, is_cleared: false }, after))
    }

    /// Queues work for the gate itself, which has cleared its claims.
    pub(crate) fn submit_cleared(self: &Arc<Self>, work: impl Work + Send + 'static) -> SyncPoint {
        self.enqueue(Gated { work, is_cleared: true }, Dependencies::new()).point
    }
}

impl<W: Work> Gated<W> {
    #[inline]
    fn carry_out(&self, admitted: Result<()>, step: impl FnOnce() -> Result<()>) -> Result<()> {
        let with_site = |error| self.work.with_site(error);
        gate::carry_out(&self.work.claims(), admitted.map_err(with_site), || {
            step().map_err(with_site)
        })
        .map_err(with_site)
    }
}

impl<W: Work + 'static> Task for Gated<W> {
    #[inline]
    fn admit(&self, point: &SyncPoint, after: &mut Dependencies) -> Result<()> {
        if self.is_cleared {
            return Ok(());
        }
        let claims = self.work.claims();
        let writes_outside = |claim: &Claim<'_>| {
            claim.access.writes() && claim.allocation.is_external.load(Ordering::Relaxed)
        };
        if self.work.is_external() || claims.iter().any(writes_outside) {
            point.finish_before_exit();
        }
        gate::enter(&claims, point, zero_soon, after)
    }

    #[inline]
    fn placement(&self, connection: &Connection) -> Placement {
        self.work.placement(connection)
    }

    #[inline]
    fn observer(&self) -> Option<OnEnd> {
        let draft = profile::is_observed().then(|| profile::draft(&self.work)).flatten()?;
        Some(Box::new(move |times, failed| profile::publish(&Profile { times, failed, ..draft })))
    }

    fn borrows(&self) -> bool {
        self.work.borrows()
    }

    fn owns_user_data(&self) -> bool {
        self.work.owns_user_data()
    }

    fn detach(&mut self, urgency: Detach, _: &InCall) -> bool {
        self.work.detach(urgency)
    }

    #[inline]
    fn submit(&self, recorder: Result<&mut Recorder<'_>>, order: &InOrder) -> Result<()> {
        let admitted = recorder.as_ref().map(drop).map_err(Error::clone);
        let submit = |recorder: &mut Recorder<'_>| {
            self.work.submit(Cleared::by(order), recorder).and_then(|()| recorder.finish())
        };
        self.carry_out(admitted, || recorder.and_then(submit))
    }

    fn run(&self, admitted: Result<&InOrder>) -> Result<()> {
        let run = |order| {
            let run = std::panic::AssertUnwindSafe(|| self.work.run(Cleared::by(order)));
            let panicked = |_| Err(Error::invalid("the queued work panicked"));
            std::panic::catch_unwind(run).unwrap_or_else(panicked)
        };
        self.carry_out(admitted.clone().map(drop), || admitted.and_then(run))
    }

    fn release_flag(&mut self) -> Option<Arc<AtomicBool>> {
        self.work.release_flag()
    }

    unsafe fn join(&self, open: &mut OpenGroup, order: &InOrder) -> bool {
        // SAFETY: the caller keeps the work in place for as long as the group uses it.
        let work: &'static W = unsafe { &*std::ptr::from_ref(&self.work) };
        let (cleared, has_company) =
            (Cleared::by(order), open.group.is_some() || open.has_followers);
        let claims = work.claims();
        if gate::check_usable(&claims).is_err() {
            return false;
        }
        // Addresses do not show that a later job reads the file behind such memory.
        let writes_an_alias = |claim: &Claim<'_>| {
            claim.access.writes() && claim.allocation.may_be_aliased.load(Ordering::Relaxed)
        };
        match work.staged(cleared, has_company) {
            Some((domain, transfer)) => staged::join(open, domain, transfer),
            None if !has_company || claims.iter().any(writes_an_alias) => false,
            None => work.direct(cleared).is_some_and(|transfer| direct::join(open, transfer)),
        }
    }

    fn leave(&self, result: Result<()>, _: &InOrder) -> Result<()> {
        self.carry_out(result, || Ok(()))
    }
}
