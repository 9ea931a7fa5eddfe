//! A private copy of a device, with thresholds, pools and faults of its own.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{
    Tuning,
    interceptor::{Interceptor, Interposed},
};
use crate::{
    Domain,
    device::{Device, DeviceRef},
    driver::Driver,
};

/// Opens a real device again, as a device of its own: with other thresholds, and with pools,
/// limits and faults that touch no other test.
///
/// ```
/// use memdom::{Domain, testing::Sandbox};
///
/// let domain = Sandbox::new(&Domain::host()).tune(|tuning| tuning.parallel_from = 64).open();
/// domain.set_limit(Some(1000))?;
/// assert!(domain.create(1001).is_err());
/// assert!(Domain::host().create(1001).is_ok());
/// # Ok::<(), memdom::Error>(())
/// ```
#[must_use]
pub struct Sandbox {
    original: Domain,
    driver: Arc<dyn Driver>,
    tuning: Tuning,
}

impl Sandbox {
    /// Starts from the device of `domain`, and its thresholds.
    pub fn new(domain: &Domain) -> Self {
        let device = domain.device();
        Self {
            original: domain.clone(),
            driver: device.connection.shared_driver(),
            tuning: device.tuning.clone(),
        }
    }

    /// Changes thresholds. Sizes are rounded up to what their fields allow.
    pub fn tune(mut self, change: impl FnOnce(&mut Tuning)) -> Self {
        change(&mut self.tuning);
        self.tuning.make_valid();
        self
    }

    pub(crate) fn intercept(mut self, interceptor: impl Interceptor + 'static) -> Self {
        self.driver =
            Arc::new(Interposed { inner: self.driver, interceptor: Arc::new(interceptor) });
        self
    }

    /// The domain of the original's kind and name. [`Domain::with_kind`] gives the others.
    pub fn open(self) -> Domain {
        let label = self.original.name().split_once(':').map_or("", |(_, label)| label);
        let mut device = Device::new(self.driver, label, self.tuning);
        // The context is the same, and a test may open thousands of sandboxes.
        device.builds = self.original.device().builds.clone();
        Domain { device: DeviceRef::Private(Arc::new(device)), slot: self.original.slot }
    }
}

impl Tuning {
    /// Brings sizes that a test has chosen within what the routes can work with.
    fn make_valid(&mut self) {
        for size in [&mut self.piece, &mut self.ring] {
            *size = (*size).clamp(1, 1 << 30).next_power_of_two();
        }
        for size in
            [&mut self.smallest_chunk, &mut self.largest_chunk, &mut self.bounce, &mut self.share]
        {
            *size = (*size).clamp(1, 1 << 30);
        }
        self.slab_page = self.slab_page.clamp(1, 1 << 24).next_multiple_of(256);
        self.kernel_from = self.kernel_from.min(isize::MAX.unsigned_abs());
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Sandbox").field(&self.original).field(&self.tuning).finish()
    }
}

/// The same domains in one sandbox for each device, so that copies within a device stay native.
pub(super) fn reopen(domains: &[Domain], change: impl Fn(Sandbox) -> Sandbox) -> Vec<Domain> {
    let mut reopened: Vec<Domain> = Vec::new();
    for domain in domains {
        let same_device = |earlier: &Domain| earlier.device().is(domain.device());
        let twin = domains.iter().position(same_device).and_then(|first| reopened.get(first));
        let open = || change(Sandbox::new(domain)).open();
        reopened.push(twin.map_or_else(open, |twin| twin.sibling(domain.slot)));
    }
    reopened
}
