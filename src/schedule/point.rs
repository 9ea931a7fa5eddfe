//! Names for operations, by which the gate and the pools follow work in flight.

#![forbid(unsafe_code)]

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Connection, Timeline, WaitPolicy,
    callbacks::{self, Deferral},
};
use crate::Result;

/// Work that must end first: the latest from each queue. Two queues need no allocation.
pub(crate) type Dependencies = SmallVec<[SyncPoint; 2]>;

/// One operation of one timeline.
#[derive(Clone)]
pub(crate) struct SyncPoint {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) number: u64,
}

impl PartialEq for SyncPoint {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number && self.shares_queue(other)
    }
}

impl Eq for SyncPoint {}

impl SyncPoint {
    /// Whether its end has been seen. Calls no driver.
    pub(crate) fn is_done(&self) -> bool {
        self.timeline.is_done(self.number)
    }

    pub(crate) fn shares_queue(&self, other: &SyncPoint) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }

    /// Adds this to a list that keeps the latest unfinished operation of each queue.
    pub(crate) fn merge_into(&self, points: &mut Dependencies) {
        match points.iter_mut().find(|point| point.shares_queue(self)) {
            Some(point) => point.number = point.number.max(self.number),
            None => {
                points.retain(|point| !point.is_done());
                points.push(self.clone());
            }
        }
    }

    /// Waits for the end, good or bad. Fails only where waiting is impossible.
    pub(crate) fn wait(&self) -> Result<()> {
        self.timeline.wait(self.number, WaitPolicy::Eager)
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        self.timeline.poll(self.number)
    }
}

/// A blocking call's place among the work in flight. It ends when dropped.
pub(crate) struct BlockingCall {
    point: SyncPoint,
    /// A callback could wait for this very call.
    _deferral: Deferral,
}

impl BlockingCall {
    /// `host` is the connection of the host device.
    pub(crate) fn new(host: &Arc<Connection>) -> Self {
        let timeline = Timeline::new(host, false);
        Self { point: SyncPoint { timeline, number: 1 }, _deferral: callbacks::defer() }
    }

    pub(crate) fn point(&self) -> &SyncPoint {
        &self.point
    }

    /// Waits for the work that comes before this call.
    pub(crate) fn wait_for(&self, after: &[SyncPoint]) -> Result<()> {
        let edges = after.iter().map(|earlier| (self.point.number, earlier.clone()));
        self.point.timeline.state.lock().depends_on.extend(edges);
        after.iter().try_for_each(SyncPoint::wait)
    }
}

impl Drop for BlockingCall {
    fn drop(&mut self) {
        let SyncPoint { timeline, number } = &self.point;
        let state = timeline.state.lock();
        let earlier = state.depends_on.iter().map(|(_, earlier)| earlier);
        let unfinished: Dependencies = earlier.filter(|point| !point.is_done()).cloned().collect();
        if unfinished.is_empty() {
            return timeline.complete(state, *number);
        }
        // The wait was refused. Later work takes this call to stand for the earlier work too.
        drop(state);
        timeline.dispose((), unfinished);
    }
}
