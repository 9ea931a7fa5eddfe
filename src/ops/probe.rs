//! Trying a route between two devices before it is trusted, once for each pair.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use super::{
    Endpoint,
    region::{Region, RegionCopy},
    route,
};
use crate::{
    Error, Result,
    base::{Mutex, PerProcess},
    cpu::pages,
    device::Device,
    schedule::Connection,
};

pub(super) const PROBE_LEN: usize = 64 << 10;

struct Verdict {
    pair: [Weak<Connection>; 2],
    outcome: Result<()>,
}

/// What the probes of one route have found, for each pair of devices.
pub(super) struct Verdicts(PerProcess<Mutex<Vec<Verdict>>>);

impl Verdicts {
    pub(super) const fn new() -> Self {
        Self(PerProcess::new())
    }

    /// Threads may probe one pair at once. Any failure among them decides.
    fn of(&self, devices: [&Device; 2]) -> Option<Result<()>> {
        let is_member = |connection: &Weak<Connection>| {
            devices
                .iter()
                .any(|device| std::ptr::eq(Arc::as_ptr(&device.connection), connection.as_ptr()))
        };
        let verdicts = self.0.get()?.lock();
        let of_pair = verdicts.iter().filter(|verdict| verdict.pair.iter().all(is_member));
        of_pair.map(|verdict| &verdict.outcome).min_by_key(|outcome| outcome.is_ok()).cloned()
    }

    pub(super) fn has_failed(&self, devices: [&Device; 2]) -> bool {
        self.of(devices).is_some_and(|outcome| outcome.is_err())
    }

    /// The verdict on a pair, which `probe` gives if there is none yet.
    pub(super) fn decide(
        &self,
        devices: [&Device; 2],
        probe: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if let Some(outcome) = self.of(devices) {
            return outcome;
        }
        let outcome = probe();
        // A lack of memory or of descriptors may pass, so the next copy tries again.
        if !matches!(outcome, Err(Error::OutOfMemory { .. } | Error::Io { .. })) {
            let mut verdicts = self.0.get_or_init(Mutex::default).lock();
            verdicts.retain(|it| it.pair.iter().all(|connection| connection.strong_count() > 0));
            let pair = devices.map(|device| Arc::downgrade(&device.connection));
            verdicts.push(Verdict { pair, outcome: outcome.clone() });
        }
        outcome
    }
}

/// Whether bytes that one device writes to `written` are in another's `read` after `between`. The
/// reader clears its region first, so that neither old bytes nor a stale cache can pass.
pub(super) fn arrives(
    written: Region<'_>,
    read: Region<'_>,
    between: impl FnOnce() -> Result<()>,
) -> Result<bool> {
    let len = read.len();
    let (mut sent, mut found) = (pages::reserve::<u8>(len)?, pages::zeroed::<u8>(len)?);
    // The period is a prime, so that bytes from a wrong page differ.
    sent.extend((1..=251).cycle().take(len));
    let ram = [Endpoint::source(&sent), Endpoint::destination(&mut found)];
    let [from, to] = ram.each_ref().map(Endpoint::own_region);
    let copy = |ends| route::copy(&RegionCopy::run(ends, len), &read.device.tuning);
    copy([read, to])?;
    copy([written, from])?;
    between()?;
    copy([to, read])?;
    drop(ram);
    Ok(found == sent)
}
