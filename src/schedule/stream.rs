//! A driver's stream, and its reuse.

use std::{any::Any, sync::Arc, time::Duration};

use super::{Connection, Fence, Timeline};
use crate::{
    Error, Result,
    base::{Unforked, sync},
    driver::{Command, DriverFence, KeepAlive, RawStream, Then},
};

/// How many empty streams a connection keeps for its next callers.
const MAX_IDLE: usize = 32;

pub(super) type StreamOwner = Unforked<dyn Any + Send + Sync>;

/// A stream of its connection's driver, which stays alive for as long as this does.
pub(crate) struct Stream {
    pub(super) connection: Arc<Connection>,
    pub(super) raw: RawStream,
    owner: StreamOwner,
    /// It goes back to the connection when dropped, and must be empty by then.
    is_reused: bool,
}

impl Connection {
    /// An empty stream for one caller, who must leave it empty.
    pub(crate) fn stream(self: &Arc<Self>) -> Result<Stream> {
        let idle = self.idle_streams.lock().pop();
        let Some((raw, owner)) = idle else { return self.new_stream(false) };
        Ok(Stream { connection: self.clone(), raw, owner, is_reused: true })
    }

    pub(super) fn new_stream(self: &Arc<Self>, timed: bool) -> Result<Stream> {
        let (raw, owner) = self.watch(self.driver().create_stream(timed))?;
        Ok(Stream { connection: self.clone(), raw, owner: Unforked::new(owner), is_reused: !timed })
    }
}

impl Timeline {
    /// A timeline on a user's stream.
    ///
    /// # Safety
    /// `raw` is an in-order stream of this connection's context, and `owner` keeps it alive.
    #[allow(dead_code, reason = "only some backends meet users' streams")]
    pub(crate) unsafe fn adopt(
        connection: &Arc<Connection>,
        raw: RawStream,
        owner: KeepAlive,
    ) -> Arc<Self> {
        let owner = Unforked::new(owner);
        let stream = Stream { connection: connection.clone(), raw, owner, is_reused: false };
        Self::with_stream(connection, false, Some(stream))
    }
}

impl Stream {
    pub(super) fn own_fence(&self, fence: Arc<dyn DriverFence>) -> Fence {
        Fence { connection: self.connection.clone(), driver: Unforked::new(fence) }
    }

    /// Submits a marker, or with `after` a wait for that fence.
    pub(super) fn submit_marker(&self, after: Option<&Fence>, then: Then) -> Result<Option<Fence>> {
        assert!(after.is_none_or(|fence| Arc::ptr_eq(&fence.connection, &self.connection)));
        let command = after.map_or(Command::Marker, |fence| Command::Await(&**fence.driver));
        // SAFETY: the stream and `after` are this driver's, and neither command touches memory.
        let fence = unsafe { self.connection.driver().submit(self.raw, command, then) }?;
        Ok(fence.map(|fence| self.own_fence(fence)))
    }

    /// A fence behind all the work so far.
    pub(super) fn fence(&self, timed: bool) -> Result<Fence> {
        let fence = self.connection.watch(self.submit_marker(None, Then::Fence { timed }))?;
        fence.ok_or_else(|| Error::unsupported("the driver gave no fence"))
    }

    /// Waits once, and returns whether the work is known to be over.
    fn try_drain(&self) -> bool {
        self.submit_marker(None, Then::Wait)
            .map_or_else(|e| self.connection.lose_by_wait(e), |_| true)
    }

    /// Waits until the stream is empty, whatever failed on it before. If that cannot be known, the
    /// device is [abandoned](Connection::abandon).
    pub(crate) fn drain(&self) -> Result<()> {
        if !self.try_drain() && !self.try_drain() {
            self.connection.abandon();
        }
        self.connection.check()
    }

    /// As [`Stream::drain`], but never gives up, because the work uses memory that cannot be leaked.
    pub(super) fn drain_until_over(&self) {
        while !self.try_drain() {
            sync::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_reused && self.connection.is_loaded() {
            let mut idle = self.connection.idle_streams.lock();
            if idle.len() < MAX_IDLE {
                idle.push((self.raw, self.owner.clone()));
            }
        }
    }
}
