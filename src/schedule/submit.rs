//! Queueing a task: on the stream within the call if the driver can order it, or else as a job.

use std::{cell::Cell, sync::Arc, time::Duration};

use super::{
    Cost, Dependencies, Detach, Event, Fence, Placement, Reserved, SyncPoint, Task, Timeline,
    WaitPolicy,
    callbacks::{self, Callback},
    deadlock,
    recorder::Resources,
    submission::{MAX_SHARING_A_FENCE, MAX_STREAM_DEPTH, Submission},
    timeline::State,
    timing::Ticket,
};
use crate::{
    Error, Result,
    base::sync::{self, MutexGuard, atomic::Ordering},
    driver::Then,
};

/// A task that could not start within its call.
pub(super) struct Job {
    pub(super) task: Box<dyn Task + Send>,
    pub(super) after: Dependencies,
    pub(super) ticket: Ticket,
}

impl Timeline {
    /// Drops `garbage` on the worker, once `after` has ended.
    pub(crate) fn dispose(self: &Arc<Self>, garbage: impl Send + 'static, after: Dependencies) {
        self.enqueue(Disposal(Cell::new(Some(garbage))), after);
    }

    /// Queues `task` behind `after`, and behind whatever it lists when it is admitted.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        mut task: impl Task + Send + 'static,
        mut after: Dependencies,
    ) -> Event {
        let observer = task.observer();
        let _deferral = callbacks::defer();
        let mut issued = self.issued.lock();
        *issued += 1;
        let number = *issued;
        let point = SyncPoint { timeline: self.clone(), number };
        let mut ticket = Ticket::new(number, task.admit(&point, &mut after), self.timed, observer);
        let event = Event { point, outcome: ticket.outcome.clone() };
        // Without this poll, work that nobody waits for would be a dependency for ever.
        after.retain(|earlier| !earlier.poll().unwrap_or(false));

        let placement = task.placement(&self.connection);
        let by_caller = matches!(placement, Placement::Caller);
        if let Placement::Stream(cost, reserved) = placement
            && self.has_started(number - 1)
            && self.has_room_for(number)
            && let Some(fences) = self.fences_for(&after)
        {
            self.put_on_stream(&task, &fences, (cost, reserved), ticket);
            drop(issued);
            self.retire_now_and_then(number);
            return event;
        }
        let ready = (by_caller || task.borrows())
            && after.is_empty()
            && self.poll(number - 1).unwrap_or(false);
        if ready && by_caller {
            ticket.start_on_host();
            let outcome = task.end(ticket.admitted.clone().and_then(|()| task.run()));
            self.complete(self.note_end(ticket, outcome), number);
            return event;
        }

        let may_wait = ready || deadlock::current_job().is_none();
        let urgency = match ready {
            true => Detach::Ready,
            false if may_wait => Detach::Behind,
            false => Detach::Required,
        };
        let borrows = task.borrows() && !task.detach(urgency);
        if borrows && !may_wait {
            // A task that has failed reads nothing, so it may outlive what it borrows.
            ticket.admitted = Err(Error::out_of_memory("there is no room to copy the data"));
        }
        // The worker can overlap such a task with the next, which a caller that ran it could not.
        let released = (borrows && may_wait).then(|| task.release_flag()).flatten();
        let by_worker = !(borrows && may_wait) || released.is_some();
        let mut state = self.state.lock();
        state.depends_on.extend(after.iter().map(|earlier| (number, earlier.clone())));
        let job = Job { task: Box::new(task), after, ticket };
        let has_worker = by_worker && self.start_worker(&mut state).is_ok();
        if !has_worker && may_wait {
            drop((state, issued));
            self.perform(job, WaitPolicy::Eager);
        } else {
            state.backlog.push_back(job);
            self.handed_over.store(number, Ordering::Relaxed);
            drop((state, issued));
            released.inspect(|released| self.wait_for_release(number, released));
        }
        event
    }

    /// Carries out a job, waiting as long as it takes. The caller defers callbacks meanwhile.
    pub(super) fn perform(&self, Job { task, after, mut ticket }: Job, policy: WaitPolicy) {
        let (number, placement) = (ticket.number, task.placement(&self.connection));
        // The job before may be one that its own caller is carrying out. This wait fails only at
        // exit, where ending this job would pass the earlier ones off as done.
        if !self.has_started(number - 1) && retry(|| self.wait_until_started(number - 1)).is_err() {
            return;
        }
        let on_stream = matches!(placement, Placement::Stream(..));
        let fences = on_stream.then(|| self.fences_for(&after)).flatten().unwrap_or_else(|| {
            // Its own predecessors come first, so that their callbacks are not kept waiting.
            self.retire_until(number - 1, policy);
            for SyncPoint { timeline, number } in &after {
                if let Err(error) = retry(|| timeline.wait(*number, policy)) {
                    ticket.admitted = Err(error);
                }
            }
            Vec::new()
        });
        if let Placement::Stream(cost, reserved) = placement {
            if !self.has_room_for(number) {
                let half_way = number.saturating_sub(MAX_STREAM_DEPTH / 2);
                self.retire_until(half_way.max(self.ran_short.load(Ordering::Relaxed)), policy);
            }
            self.put_on_stream(&*task, &fences, (cost, reserved), ticket);
            callbacks::call(Box::new(move || drop(task)));
            return self.retire_now_and_then(number);
        }
        _ = callbacks::before_blocking();
        let job = Job { task, after, ticket };
        // Only the worker may take further jobs.
        let alone = if let WaitPolicy::Idle = policy { self.run_group(job) } else { Some(job) };
        let Some(mut job) = alone else { return };
        job.ticket.start_on_host();
        let run = |()| deadlock::as_job(&self.point(number), || job.task.run());
        let outcome = job.ticket.admitted.clone().and_then(run);
        self.end_job(job, outcome);
    }

    /// Completes a job that ran on the host.
    pub(super) fn end_job(&self, Job { task, ticket, .. }: Job, outcome: Result<()>) {
        let (number, outcome) = (ticket.number, task.end(outcome));
        let task = Some(task).filter(|task| task.owns_user_data());
        let mut state = self.note_end(ticket, outcome);
        state.reports.extend(task.map(|task| (number, Box::new(move || drop(task)) as Callback)));
        self.complete(state, number);
    }

    fn note_end(&self, ticket: Ticket, result: Result<()>) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        ticket.outcome.note(&mut state, result);
        let report = ticket.timing.and_then(|timing| timing.close(None, false));
        state.reports.extend(report.map(|report| (ticket.number, report)));
        state
    }

    /// Submits a task whose predecessors have all started, behind the fences of its dependencies.
    fn put_on_stream(
        &self,
        task: &dyn Task,
        fences: &[Fence],
        (cost, reserved): (Cost, Option<Reserved>),
        Ticket { number, admitted, outcome, mut timing }: Ticket,
    ) {
        let state = &mut *self.state.lock();
        // On an adopted stream, a late fence could land behind the user's own work.
        let shares_fence =
            cost == Cost::Small && fences.is_empty() && timing.is_none() && !self.adopted;
        if !shares_fence || state.unfenced == MAX_SHARING_A_FENCE {
            self.record_fence(state);
        }
        let stream = self.open_stream(state);
        for fence in fences {
            let is_ordered = (stream.as_ref()).is_ok_and(|s| {
                self.connection.watch(s.submit_marker(Some(fence), Then::Return)).is_ok()
            });
            // Even work that fails must not end before its dependencies.
            if !is_ordered && !fence.wait_for_end(WaitPolicy::Eager) {
                self.connection.abandon();
            }
        }
        if let Some(timing) = &mut timing {
            timing.start(self.timed.then(|| state.start_on_device()).flatten());
        }

        // On OpenCL a later fence is a command of its own, which can land behind other queues' work.
        let then =
            if shares_fence || self.timed { Then::Return } else { Then::Fence { timed: false } };
        let mut held = Resources::default();
        let submitted = admitted.and(stream).and_then(|stream| {
            stream.record(then, &mut held, |recorder| {
                recorder.reserved = reserved;
                task.submit(recorder)
            })
        });
        if held.ran_short {
            self.ran_short.store(number, Ordering::Relaxed);
        }
        let mut fence = None;
        outcome.note(state, task.end(submitted.map(|behind| fence = behind)));

        let joins = state.unfenced > 0;
        state.unfenced += u64::from(fence.is_none());
        if let Some(submission) = state.in_flight.back_mut().filter(|_| joins) {
            submission.last = number;
            submission.held.append(held);
        } else {
            state.in_flight.push_back(Submission { last: number, fence, held, timing });
        }
        if !shares_fence {
            self.record_fence(state);
        }
        self.note_started(state, number);
        _ = self.start_worker_if_needed(state);
    }

    /// Waits for the submissions up to operation `number`, one by one unless all have ended.
    fn retire_until(&self, number: u64, policy: WaitPolicy) {
        while !self.poll(number).unwrap_or(true) {
            // Another thread may have seen them all end just now, and the next is the caller's own.
            let oldest = number.min(self.completed.load(Ordering::Acquire) + 1);
            _ = self.wait(oldest, policy);
        }
    }
}

/// Repeats a wait that failed because no thread could be started. A job must not end before the
/// work that it waits for, since later work and the pools take it to stand for that work.
pub(super) fn retry<T>(wait: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match wait() {
            Err(Error::Io { .. }) => sync::sleep(Duration::from_millis(1)),
            waited => return waited,
        }
    }
}

struct Disposal<T>(Cell<Option<T>>);

impl<T> Task for Disposal<T> {
    fn run(&self) -> Result<()> {
        callbacks::run(|| drop(self.0.take()));
        Ok(())
    }
}
