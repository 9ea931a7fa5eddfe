//! Putting work on a timeline: inline where the driver can order it, and otherwise for the worker.

use std::sync::Arc;

use super::{
    Event, Mark, Timeline,
    receipt::{Receipt, Ticket},
    stream::{DEEPEST_STREAM, Fences},
    timeline::Due,
};
use crate::{
    Error, Result,
    device::Patience,
    gate::{self, Claim, Claims, Dependencies},
    profile,
    sync::atomic::Ordering,
    transfer::{self},
    work::{Placement, Work},
};

pub(super) struct Job {
    work: Box<dyn Work + Send>,
    after: Dependencies,
    ticket: Ticket,
}

impl Timeline {
    /// Queues `work` behind `after` and behind whatever its claims conflict with.
    #[inline]
    pub(crate) fn submit(
        self: &Arc<Self>,
        work: impl Work + Send + 'static,
        after: Dependencies,
    ) -> Result<Event> {
        if !crate::process::is_calm() {
            let usable = self.generation.check().and_then(|()| self.link.check());
            usable
                .and_then(|()| gate::check_devices(&work.claims()))
                .map_err(|error| work.blame(error))?;
        }
        Ok(self.enqueue(work, after, true))
    }

    /// Queues work for the gate itself, which has cleared its claims.
    pub(crate) fn submit_cleared(self: &Arc<Self>, work: impl Work + Send + 'static) -> Mark {
        self.enqueue(work, Dependencies::new(), false).mark
    }

    /// Drops `garbage` on the worker.
    pub(crate) fn dispose(self: &Arc<Self>, garbage: impl Send + 'static) {
        self.submit_cleared(Disposal { _garbage: garbage });
    }

    fn enqueue(
        self: &Arc<Self>,
        mut work: impl Work + Send + 'static,
        mut after: Dependencies,
        gated: bool,
    ) -> Event {
        // Dropped after the lock, since callbacks may queue more work here.
        let mut due = Due::default();
        let mut issued = self.issued.lock();
        *issued += 1;
        let mark = Mark { timeline: self.clone(), number: *issued };
        let mut ticket =
            Ticket { number: mark.number, admitted: Ok(()), outcome: None, receipt: None };
        if self.timed || profile::is_observed() {
            let draft = profile::is_observed().then(|| profile::draft(&work)).flatten();
            ticket.receipt =
                Some(Receipt::new(ticket.outcome.get_or_insert_default().clone(), draft));
        }
        let claims = work.claims();
        if gated {
            ticket.admitted = gate::enter(&claims, &mark, transfer::zero_soon, &mut after);
        }

        for Mark { timeline, number } in &after {
            // Work that nobody waits for would otherwise be a dependency for ever.
            if timeline.awaited.fetch_max(*number, Ordering::Relaxed) >= *number {
                _ = timeline.poll_under_lock(*number, &mut due);
            }
        }
        let placement = work.placement(&self.link);
        let by_caller = matches!(placement, Placement::Caller);
        if let Placement::Stream(length, reserved) = placement
            && let Some(fences) = self.fences_for(&after)
            && let state = self.state.lock()
            && state.deferred == 0
            && !state.is_draining()
            && self.has_room_for(mark.number)
        {
            self.put_on_stream(state, &work, &claims, &fences, (length, reserved), &mut ticket);
            drop(issued);
            self.retire_now_and_then(mark.number);
            return Event { mark, outcome: ticket.outcome };
        }
        let mut has_ended =
            |timeline: &Self, number| timeline.poll_under_lock(number, &mut due).unwrap_or(false);
        let ready = (by_caller || work.borrows())
            && has_ended(self, mark.number - 1)
            && after.iter().all(|earlier| has_ended(&earlier.timeline, earlier.number));
        if ready && by_caller {
            let outcome = self.run(&work, &claims, &mut ticket);
            let mut state = self.state.lock();
            ticket.note(&mut state, outcome);
            // Callbacks may queue more work here.
            drop(issued);
            self.complete(state, mark.number);
            return Event { mark, outcome: ticket.outcome };
        }
        drop(claims);

        // SAFETY: what the work borrows lasts for this call.
        let stays_here = work.borrows() && !unsafe { work.detach(ready) };
        let outcome = Some(ticket.outcome.get_or_insert_default().clone());
        let job = Job { work: Box::new(work), after, ticket };
        let mut state = self.state.lock();
        state.deferred += 1;
        if !stays_here && self.rouse_worker(&mut state).is_ok() {
            state.backlog.push_back(job);
            self.handed_over.store(mark.number, Ordering::Relaxed);
        } else {
            drop((state, issued, due));
            self.perform(job, Patience::Eager);
        }
        Event { mark, outcome }
    }

    /// Runs work whose predecessors and dependencies have all ended.
    fn run(
        &self,
        work: &(impl Work + ?Sized),
        claims: &[Claim<'_>],
        ticket: &mut Ticket,
    ) -> Result<()> {
        if let Some(receipt) = &mut ticket.receipt {
            receipt.start(None);
        }
        let outcome = gate::carry_out(claims, ticket.admission(), || {
            // SAFETY: the gate has admitted the claims, and all that came before has ended.
            let run = std::panic::AssertUnwindSafe(|| unsafe { work.run() });
            std::panic::catch_unwind(run)
                .unwrap_or_else(|_| Err(Error::invalid("the queued work panicked")))
                .map_err(|error| work.blame(error))
        })
        .map_err(|error| work.blame(error));
        if let Some(receipt) = ticket.receipt.take() {
            receipt.close(None, outcome.is_err());
        }
        outcome
    }

    /// Carries out a deferred job, waiting as long as it takes.
    pub(super) fn perform(&self, Job { work, after, mut ticket }: Job, patience: Patience) {
        let (number, placement) = (ticket.number, work.placement(&self.link));
        // The job before may be one that its caller is carrying out.
        if self.started.load(Ordering::Acquire) < number - 1
            && self.wait_until_submitted(number - 1).is_err()
        {
            // The exit has stopped the worker. Ending this job would pass the earlier ones off as
            // done, so it stays unsubmitted, and a wait for it fails as this one did.
            return;
        }
        let mut fences = self.fences_for(&after);
        if fences.is_none() || !matches!(placement, Placement::Stream(..)) {
            // Its own predecessors come first, so that their callbacks are not kept waiting.
            self.land_until(number - 1, patience);
            for earlier in &after {
                let waited = earlier.timeline.wait(earlier.number, patience);
                ticket.admitted = ticket.admitted.and(waited);
            }
            fences = Some(Fences::new());
        }
        let claims = work.claims();
        if let (Placement::Stream(length, reserved), Some(fences)) = (placement, fences) {
            if !self.has_room_for(number) {
                let half_way = number.saturating_sub(DEEPEST_STREAM / 2);
                self.land_until(half_way.max(self.ran_short.load(Ordering::Relaxed)), patience);
            }
            // No drain starts while a job is deferred.
            if self.state.lock().is_draining() {
                self.land_until(number - 1, patience);
            }
            let mut state = self.state.lock();
            state.deferred -= 1;
            self.put_on_stream(state, &*work, &claims, &fences, (length, reserved), &mut ticket);
            return self.retire_now_and_then(number);
        }
        let outcome = self.run(&*work, &claims, &mut ticket);
        drop(claims);
        // What the work owned is released before anyone sees it end.
        _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(work)));
        let mut state = self.state.lock();
        state.deferred -= 1;
        ticket.note(&mut state, outcome);
        self.complete(state, number);
    }

    /// Waits for the flights up to operation `number`, one by one unless all have ended.
    fn land_until(&self, number: u64, patience: Patience) {
        while !self.poll(number).unwrap_or(true) {
            // Another thread may have seen them all end just now, and the next is the caller's own.
            let oldest = number.min(self.completed.load(Ordering::Acquire) + 1);
            _ = self.wait(oldest, patience);
        }
    }
}

struct Disposal<T> {
    _garbage: T,
}

impl<T> Work for Disposal<T> {
    fn claims(&self) -> Claims<'_> {
        Claims::new()
    }

    unsafe fn run(&self) -> Result<()> {
        Ok(())
    }
}
