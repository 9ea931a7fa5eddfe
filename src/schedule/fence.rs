//! Points in a stream, and waiting for them.

#![forbid(unsafe_code)]

use std::{sync::Arc, time::Duration};

use super::Connection;
use crate::{
    Error, Result,
    base::{Backoff, Unforked},
    driver::DriverFence,
};

/// How long a wait may keep its core busy before it sleeps.
#[derive(Clone, Copy)]
pub(crate) enum WaitPolicy {
    /// A caller is blocked, and a late wake-up would show beside a short wait.
    Eager,
    Idle,
}

/// A point in a stream, with the connection that a failure loses.
#[derive(Clone)]
pub(crate) struct Fence {
    pub(super) connection: Arc<Connection>,
    pub(super) driver: Unforked<dyn DriverFence>,
}

impl Fence {
    /// Whether the fence was reached. A failure loses the device.
    pub(super) fn poll(&self) -> Result<bool> {
        self.driver.poll().map_err(|error| self.connection.lose(error))
    }

    /// Waits for the fence, and returns whether the work before it is known to be over. A failure
    /// loses the device, and nobody waits for a lost one.
    pub(crate) fn wait_for_end(&self, policy: WaitPolicy) -> bool {
        match self.connection.check() {
            Ok(()) => self.wait(policy).map_or_else(|error| self.is_over(Some(error)), |()| true),
            Err(_) => self.is_over(None),
        }
    }

    /// As [`Fence::wait_for_end`], but returns `None` in place of waiting.
    pub(crate) fn poll_for_end(&self) -> Option<bool> {
        match self.driver.poll() {
            Ok(reached) => (reached || self.connection.check().is_err()).then_some(reached),
            Err(error) => Some(self.is_over(Some(error))),
        }
    }

    /// Whether work on a failed device is known to be over, by the failure or by one more poll.
    fn is_over(&self, failure: Option<Error>) -> bool {
        failure.is_some_and(|error| self.connection.lose_by_wait(error))
            || self.driver.poll().unwrap_or_else(|error| self.connection.lose_by_wait(error))
    }

    fn wait(&self, policy: WaitPolicy) -> Result<()> {
        if !self.connection.info().waits_spin {
            return self.driver.wait();
        }
        let mut backoff = Backoff::new(match policy {
            WaitPolicy::Eager => Duration::from_millis(2),
            WaitPolicy::Idle => Duration::ZERO,
        });
        while !self.driver.poll()? {
            backoff.wait();
        }
        Ok(())
    }

    /// The time from `earlier`. Both must be timed and reached, or there is none.
    pub(super) fn since(&self, earlier: &Fence) -> Option<Duration> {
        self.driver.since(&**earlier.driver).ok()
    }
}
