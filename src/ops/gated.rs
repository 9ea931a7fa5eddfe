//! An operation as a timeline's task.

use std::sync::{Arc, atomic::AtomicBool};

use super::{Cleared, Work, pipeline, profile, zero_soon};
use crate::{
    Error, Event, Profile, Result,
    access::{Claim, Dependencies, Exposure, gate},
    schedule::{
        Connection, Detach, JobGroup, OnEnd, Placement, Recorder, SyncPoint, Task, Timeline,
    },
};

/// Work as a timeline sees it: each step goes through the gate. Only a timeline is given one, and
/// that starts it once the work which `admit` listed comes before it.
struct Gated<W>(W);

impl Timeline {
    /// Queues `work` behind `after` and behind whatever its claims conflict with.
    pub(crate) fn submit(
        self: &Arc<Self>,
        work: impl Work + Send + 'static,
        after: Dependencies,
    ) -> Result<Event> {
        if !crate::base::process::is_fast_path_open() {
            let usable = self.check().and_then(|()| gate::check_devices(&work.claims()));
            usable.map_err(|error| work.with_site(error))?;
        }
        Ok(self.enqueue(Gated(work), after))
    }
}

impl<W: Work> Gated<W> {
    fn clear(&self) -> Result<Cleared<'_>> {
        gate::check_usable(&self.0.claims()).map(|()| Cleared::GRANTED)
    }
}

impl<W: Work + 'static> Task for Gated<W> {
    fn admit(&self, point: &SyncPoint, after: &mut Dependencies) -> Result<()> {
        let claims = self.0.claims();
        let writes_outside = |claim: &Claim<'_>| {
            claim.access.writes() && !matches!(claim.allocation.exposure, Exposure::Private)
        };
        if self.0.is_external() || claims.iter().any(writes_outside) {
            point.finish_before_exit();
        }
        gate::enter(&claims, point, zero_soon, after)
    }

    fn placement(&self, connection: &Connection) -> Placement {
        self.0.placement(connection)
    }

    fn observer(&self) -> Option<OnEnd> {
        let draft = profile::is_observed().then(|| profile::draft(&self.0)).flatten()?;
        Some(Box::new(move |times, failed| profile::publish(&Profile { times, failed, ..draft })))
    }

    fn borrows(&self) -> bool {
        self.0.borrows()
    }

    fn owns_user_data(&self) -> bool {
        self.0.owns_user_data()
    }

    fn detach(&mut self, urgency: Detach) -> bool {
        self.0.detach(urgency)
    }

    fn release_flag(&mut self) -> Option<Arc<AtomicBool>> {
        self.0.release_flag()
    }

    unsafe fn join(&self, group: &mut Option<Box<dyn JobGroup>>, has_company: bool) -> bool {
        // SAFETY: the caller keeps the work in place for as long as the group uses it. A pipeline also
        // keeps its first job's device, which each job that it admits holds too.
        let this: &'static Self = unsafe { &*std::ptr::from_ref(self) };
        let transfer = this.clear().ok().and_then(|it| this.0.pipelined(it, has_company));
        // Addresses do not show that a later job reads the file behind such memory.
        let writes_an_alias = |claim: &Claim<'_>| {
            claim.access.writes() && matches!(claim.allocation.exposure, Exposure::Aliased)
        };
        transfer
            .filter(|it| it.device_end.is_some() || !self.0.claims().iter().any(writes_an_alias))
            .is_some_and(|transfer| pipeline::join(group, transfer))
    }

    fn submit(&self, recorder: &mut Recorder<'_>) -> Result<()> {
        self.0.submit(self.clear()?, recorder)
    }

    fn run(&self) -> Result<()> {
        let run = std::panic::AssertUnwindSafe(|| self.0.run(self.clear()?));
        std::panic::catch_unwind(run)
            .unwrap_or_else(|_| Err(Error::invalid("the queued work panicked")))
    }

    fn end(&self, outcome: Result<()>) -> Result<()> {
        gate::note_outcome(&self.0.claims(), outcome.map_err(|error| self.0.with_site(error)))
    }
}
