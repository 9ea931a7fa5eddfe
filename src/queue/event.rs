//! The end of a queued operation.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use super::{Mark, receipt::Outcome};
use crate::{
    Result, Times,
    sync::{Mutex, atomic::Ordering},
};

/// The end of a queued operation. It can be waited for, polled, or awaited on any executor.
///
/// Dropping it changes nothing: the work goes on, and [`Queue::finish`](crate::Queue::finish)
/// reports its error.
#[derive(Clone)]
pub struct Event {
    pub(crate) mark: Mark,
    pub(super) outcome: Option<Arc<Outcome>>,
}

impl Event {
    /// Blocks until the operation has ended, and returns its error if it failed.
    pub fn wait(&self) -> Result<()> {
        self.mark.wait().and_then(|()| self.result()).map_err(|error| self.blame(error))
    }

    /// Whether the operation has ended, or its error if it failed. Does not block.
    pub fn try_wait(&self) -> Result<bool> {
        let polled = self.mark.poll();
        polled
            .and_then(|done| if done { self.result().map(|()| true) } else { Ok(false) })
            .map_err(|error| self.blame(error))
    }

    /// When the operation ran. `None` until it has ended, and unless its queue is a
    /// [timed one](crate::Domain::timed_queue). An operation on zero bytes has no times.
    pub fn times(&self) -> Option<Times> {
        self.mark.poll().ok().filter(|&done| done)?;
        self.outcome.as_ref()?.times.get().copied()
    }

    fn result(&self) -> Result<()> {
        let Mark { timeline, number } = &self.mark;
        match self.outcome.as_ref().and_then(|outcome| outcome.error.get()) {
            Some(error) => Err(error.clone()),
            None if *number >= timeline.lost_from.load(Ordering::Relaxed) => timeline.link.check(),
            None => Ok(()),
        }
    }

    fn blame(&self, error: crate::Error) -> crate::Error {
        error.at("wait", &self.mark.timeline.link.name, None)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("number", &self.mark.number).finish_non_exhaustive()
    }
}

/// An [`Event`] being awaited.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct EventFuture {
    pub(super) event: Event,
    waker: Option<Arc<Mutex<Waker>>>,
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture { event: self, waker: None }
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
        // The waker is stored before the look, so that an end in between wakes the right task.
        if let Some(waker) = &self.waker {
            waker.lock().clone_from(context.waker());
        }
        if self.event.try_wait()? {
            return Poll::Ready(Ok(()));
        }
        if self.waker.is_none() {
            let waker = self.waker.insert(Arc::new(Mutex::new(context.waker().clone()))).clone();
            self.event.mark.when_done(Box::new(move || {
                let current = waker.lock().clone();
                current.wake();
            }));
        }
        Poll::Pending
    }
}
