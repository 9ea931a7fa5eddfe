//! A timeline's work on its stream: submitting an operation, fencing it, and seeing it end.
//!
//! A fence costs about as much as a small operation does. So consecutive small operations share
//! one, which is recorded only when somebody asks for it.

#![forbid(unsafe_code)]

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Fence, Stream, SyncPoint, Timeline, callbacks, recorder::Resources, timeline::State,
    timing::Timing,
};
use crate::{Result, base::sync::atomic::Ordering, driver::RawStream};

/// Past this many operations on the stream, a driver's own queue may fill up and block its caller.
pub(super) const MAX_STREAM_DEPTH: u64 = 512;
pub(super) const MAX_SHARING_A_FENCE: u64 = 32;

/// Consecutive operations on the stream that end together.
pub(super) struct Submission {
    pub(super) last: u64,
    /// `None` while it has no fence yet, or if none could be had and the stream was drained.
    pub(super) fence: Option<Fence>,
    pub(super) held: Resources,
    pub(super) timing: Option<Box<Timing>>,
}

/// How far an operation has got.
pub(super) enum Status {
    /// It waits for the worker, or is being run.
    NotStarted,
    /// It is on the stream, and ends with operation `last`. Without a fence, it has been waited for.
    InFlight {
        last: u64,
        fence: Option<Fence>,
    },
    Done,
}

impl Timeline {
    pub(super) fn has_room_for(&self, number: u64) -> bool {
        self.is_done(number.saturating_sub(MAX_STREAM_DEPTH))
            && self.is_done(self.ran_short.load(Ordering::Relaxed))
    }

    /// Takes the stream now, which the first operation would otherwise do.
    pub(crate) fn take_stream(&self) -> Result<RawStream> {
        self.open_stream(&mut self.state.lock()).map(|stream| stream.raw)
    }

    pub(super) fn open_stream(&self, state: &mut State) -> Result<Arc<Stream>> {
        let stream = match &state.stream {
            Some(stream) => return Ok(stream.clone()),
            None if self.timed => self.connection.new_stream(true)?,
            None => self.connection.stream()?,
        };
        Ok(state.stream.insert(Arc::new(stream)).clone())
    }

    /// Waits for all that is on an adopted stream, the user's own work too.
    pub(crate) fn drain_adopted(&self) -> Result<()> {
        self.connection.check()?;
        let stream = self.state.lock().stream.clone();
        stream.map_or(Ok(()), |stream| stream.drain())
    }

    /// The fences that stand for `after`, if this timeline's stream can wait for all of it.
    pub(super) fn fences_for(&self, after: &[SyncPoint]) -> Option<Vec<Fence>> {
        let mut fences = Vec::new();
        for SyncPoint { timeline, number } in after.iter().filter(|point| !point.is_done()) {
            timeline.generation.check().ok()?;
            let is_same_driver = Arc::ptr_eq(&timeline.connection, &self.connection);
            match timeline.status(&mut timeline.state.lock(), *number) {
                Status::Done => {}
                Status::InFlight { fence, .. } if is_same_driver => fences.extend(fence),
                _ => return None,
            }
        }
        Some(fences)
    }

    /// Gives the last submission its fence, if it still needs one.
    pub(super) fn record_fence(&self, state: &mut State) {
        if std::mem::take(&mut state.unfenced) > 0
            && let (Some(stream), Some(submission)) = (&state.stream, state.in_flight.back_mut())
        {
            // If the drain fails too, it loses the device, which `retire` then sees.
            submission.fence = stream.fence(self.timed).inspect_err(|_| _ = stream.drain()).ok();
        }
    }

    pub(super) fn status(&self, state: &mut State, number: u64) -> Status {
        if self.is_done(number) {
            return Status::Done;
        }
        let index = state.in_flight.partition_point(|submission| submission.last < number);
        if index + 1 == state.in_flight.len() {
            self.record_fence(state);
        }
        let in_flight = |s: &Submission| Status::InFlight { last: s.last, fence: s.fence.clone() };
        state.in_flight.get(index).map_or(Status::NotStarted, in_flight)
    }

    /// Completes the submissions up to operation `last`. Unless they are known to have `ended`, the
    /// device is lost, and the memory that they use is leaked.
    pub(super) fn retire(&self, last: u64, ended: bool) {
        let _deferral = callbacks::defer();
        let mut state = self.state.lock();
        let count = state.in_flight.partition_point(|submission| submission.last <= last);
        if count == 0 {
            return;
        }
        let mut retired: SmallVec<[Submission; 2]> = state.in_flight.drain(..count).collect();
        let lost = self.connection.check().err();
        if let Some(error) = &lost {
            self.lost_from.fetch_min(self.completed.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
            state.first_error.get_or_insert_with(|| error.clone());
        }
        for Submission { last, fence, held, timing } in &mut retired {
            if !ended {
                std::mem::take(held).abandon(&self.connection);
            }
            let report = timing.take().and_then(|t| t.close(fence.as_ref(), lost.is_some()));
            state.reports.extend(report.map(|report| (*last, report)));
        }
        self.complete(state, last);
        retired.into_iter().for_each(|submission| submission.held.release());
    }

    /// Keeps the list of submissions short for a caller who never waits.
    pub(super) fn retire_now_and_then(&self, number: u64) {
        if number.is_multiple_of(2 * MAX_SHARING_A_FENCE) {
            let behind = number.saturating_sub(self.completed.load(Ordering::Relaxed));
            // Both lie far enough back to have their fences already.
            let lags = [MAX_SHARING_A_FENCE, MAX_SHARING_A_FENCE.max(behind / 2)];
            lags.into_iter().any(|lag| self.poll(number - lag).unwrap_or(true));
        }
    }
}
