//! The end of a queued operation.

#![forbid(unsafe_code)]

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use super::{SyncPoint, timing::Outcome, wait::new_listener_id};
use crate::{Result, Times, base::sync::atomic::Ordering};

/// The end of a queued operation. It can be waited for, polled, or awaited on any executor.
///
/// Dropping it changes nothing: the work goes on, and [`Queue::finish`](crate::Queue::finish)
/// reports its error.
#[derive(Clone)]
pub struct Event {
    pub(crate) point: SyncPoint,
    pub(super) outcome: Arc<Outcome>,
}

impl Event {
    /// An event that ends with `point`, and has no error or times of its own.
    pub(crate) fn at(point: SyncPoint) -> Self {
        Self { point, outcome: Arc::default() }
    }

    /// Blocks until the operation has ended, and returns its error if it failed.
    pub fn wait(&self) -> Result<()> {
        self.point.wait().and_then(|()| self.result()).map_err(|error| self.with_site(error))
    }

    /// Whether the operation has ended, or its error if it failed. Does not block.
    pub fn try_wait(&self) -> Result<bool> {
        let polled = self.point.poll();
        polled
            .and_then(|done| if done { self.result().map(|()| true) } else { Ok(false) })
            .map_err(|error| self.with_site(error))
    }

    /// When the operation ran. `None` until it has ended, and unless its queue is a
    /// [timed one](crate::Domain::timed_queue). An operation on zero bytes has no times.
    pub fn times(&self) -> Option<Times> {
        self.point.poll().ok().filter(|&done| done)?;
        self.outcome.times.get().copied()
    }

    /// Waits until the operation is on its stream or over, and returns its error if it was refused.
    #[allow(dead_code, reason = "only some backends meet users' streams")]
    pub(crate) fn wait_until_submitted(&self) -> Result<()> {
        self.point.timeline.wait_until_started(self.point.number).and_then(|_| self.result())
    }

    fn result(&self) -> Result<()> {
        let SyncPoint { timeline, number } = &self.point;
        match self.outcome.error.get() {
            Some(error) => Err(error.clone()),
            None if *number >= timeline.lost_from.load(Ordering::Relaxed) => {
                timeline.connection.check()
            }
            None => Ok(()),
        }
    }

    fn with_site(&self, error: crate::Error) -> crate::Error {
        error.at("wait", &self.point.timeline.connection.name, None)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("number", &self.point.number).finish_non_exhaustive()
    }
}

/// An [`Event`] being awaited.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct EventFuture {
    pub(crate) event: Event,
    /// Its waker's id among the timeline's listeners, once it has stored one.
    id: Option<u64>,
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture { event: self, id: None }
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        self.clone().into_future()
    }
}

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.event.try_wait()? {
            return Poll::Ready(Ok(()));
        }
        let id = *self.id.get_or_insert_with(new_listener_id);
        let SyncPoint { timeline, number } = &self.event.point;
        timeline.check_awaitable(*number).map_err(|error| self.event.with_site(error))?;
        timeline.wake_after((*number, id), context.waker().clone());
        Poll::Pending
    }
}

impl Drop for EventFuture {
    fn drop(&mut self) {
        let SyncPoint { timeline, number } = &self.event.point;
        if let Some(id) = self.id {
            timeline.forget_waker((*number, id));
        }
    }
}
