//! A timeline's thread. It starts on first need, and ends when it has been idle for a while.

use std::{sync::Arc, time::Duration};

use super::{
    Timeline,
    timeline::{State, Worker},
};
use crate::{
    backoff::Backoff,
    device::Patience,
    process,
    sync::{self, atomic::Ordering},
};

const LINGER: Duration = Duration::from_secs(1);

impl Timeline {
    /// Makes sure that a worker will look at the state again.
    pub(super) fn rouse_worker(&self, state: &mut State) -> std::io::Result<()> {
        match state.worker {
            Worker::Busy => {}
            Worker::Idle => self.wake_worker.notify_all(),
            Worker::Absent => {
                let timeline = self.this.upgrade().ok_or(std::io::ErrorKind::NotFound)?;
                sync::spawn("memdom-queue", move || timeline.serve())?;
            }
        }
        state.worker = Worker::Busy;
        Ok(())
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let watched = state.closed || !state.callbacks.is_empty();
            if let Some(job) = state.backlog.pop_front() {
                let last =
                    state.backlog.is_empty().then(|| self.handed_over.load(Ordering::Relaxed));
                drop(state);
                process::in_background(|| self.perform(job, Patience::Idle));
                // A caller who was waiting often has the next job ready at once.
                Backoff::drowsy().linger(|| last != Some(self.handed_over.load(Ordering::Relaxed)));
            } else if let Some(oldest) =
                state.flying.front().map(|flight| flight.last).filter(|_| watched)
            {
                drop(state);
                _ = process::in_background(|| self.wait(oldest, Patience::Idle));
            } else if state.closed {
                state.worker = Worker::Absent;
                return process::in_background(|| self.release_stream(&mut state));
            } else {
                state.worker = Worker::Idle;
                state = self.wake_worker.wait_timeout(state, LINGER).0;
                if state.worker == Worker::Idle {
                    state.worker = Worker::Absent;
                    return;
                }
                continue;
            }
            state = self.state.lock();
        }
    }

    /// Lets the queued work finish unattended, then gives up the stream. Never blocks.
    pub(crate) fn close(self: &Arc<Self>) {
        if !self.generation.is_current() {
            return std::mem::forget(self.clone());
        }
        let mut state = self.state.lock();
        state.closed = true;
        let watched = match state.worker {
            Worker::Absent if state.flying.is_empty() => return self.release_stream(&mut state),
            Worker::Absent => self.link.orphans.add(self),
            _ => self.rouse_worker(&mut state),
        };
        if watched.is_err() {
            // Nobody will see the flights end, so what they hold must stay.
            std::mem::forget(self.clone());
        }
    }

    pub(super) fn release_stream(&self, state: &mut State) {
        state.clock = None;
        state.stream_owner = None;
        if let Some(stream) = state.stream.take().filter(|_| !self.adopted) {
            // SAFETY: nothing is flying, and the stream goes back to where `open_stream` got it.
            unsafe {
                match self.timed {
                    true => self.link.driver().release_stream(stream),
                    false => self.link.return_stream(stream),
                }
            }
        }
    }
}
