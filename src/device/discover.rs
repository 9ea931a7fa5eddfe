//! The devices of each backend, listed on first need.
#![forbid(unsafe_code)]

use std::sync::{Mutex, OnceLock};

use super::{Device, Tuning};
use crate::{
    Kind,
    backends::{BACKENDS, Backend, Discovery},
    base::{ForkSafeMutex, Generation, NoFork},
    schedule::exit,
};

#[derive(Clone, Default)]
pub(crate) struct Listing {
    /// A device's position here is the `N` of its names.
    pub(crate) devices: &'static [Result<Device, String>],
    /// What kept a driver from listing its devices.
    pub(crate) problems: Vec<String>,
}

/// One for each row of the table. The host's is the first.
static LISTINGS: [Kept; BACKENDS.len()] = [const { Kept::new() }; BACKENDS.len()];

struct Kept {
    listing: OnceLock<Listing>,
    /// Drivers do not survive being listed by two threads at once.
    loading: Mutex<()>,
}

impl Kept {
    const fn new() -> Self {
        Self { listing: OnceLock::new(), loading: Mutex::new(()) }
    }

    /// A listing is final, unless it found no working device because resources ran short.
    fn get_or_load(&self, discover: impl FnOnce() -> Discovery) -> Listing {
        let _loading = self.loading.lock();
        if let Some(listing) = self.listing.get() {
            return listing.clone();
        }
        let Discovery { devices, mut problems, ran_short } = discover();
        if ran_short && devices.iter().all(Result::is_err) {
            problems.extend(devices.into_iter().filter_map(Result::err));
            return Listing { devices: &[], problems };
        }
        if devices.iter().flatten().any(|driver| !driver.info().is_host()) {
            exit::stop_before_driver_unloads();
        }
        let devices = devices.into_iter().enumerate().map(|(number, driver)| {
            driver.map(|driver| {
                let tuning = Tuning::for_device(driver.info());
                Device::new(driver, &number.to_string(), tuning)
            })
        });
        self.listing
            .get_or_init(|| Listing { devices: Vec::leak(devices.collect()), problems })
            .clone()
    }
}

/// The devices that may have this kind of memory. Loads their drivers if need be.
pub(crate) fn listing(kind: Kind) -> Listing {
    /// The process that began to load each row.
    static LOADERS: ForkSafeMutex<[Option<Generation>; BACKENDS.len()]> =
        ForkSafeMutex::new([None; BACKENDS.len()]);
    let row = Backend::row_of(Backend::of(kind).plain);
    let (None, Some(discover)) = (LISTINGS[row].listing.get(), BACKENDS[row].discover) else {
        return LISTINGS[row].listing.get().cloned().unwrap_or_default();
    };
    // Only the host's listing holds forks up. A driver takes too long, and may itself fork.
    let _no_fork = if kind == Kind::Host {
        Some(NoFork::new())
    } else {
        host();
        None
    };
    let same_process = LOADERS.lock()[row].get_or_insert_with(Generation::current).check();
    match same_process {
        Ok(()) => LISTINGS[row].get_or_load(discover),
        // The parent was loading this driver when it forked.
        Err(error) => Listing { devices: &[], problems: vec![error.reason()] },
    }
}

pub(crate) fn host() -> &'static Device {
    match LISTINGS[0].listing.get().map_or_else(|| listing(Kind::Host).devices, |it| it.devices) {
        [Ok(host)] => host,
        _ => unreachable!("the host backend always lists one device"),
    }
}

/// The devices listed so far. Loads no driver.
pub(crate) fn loaded() -> impl Iterator<Item = &'static Device> {
    LISTINGS.iter().filter_map(|kept| kept.listing.get()).flat_map(|it| it.devices).flatten()
}

#[test]
fn only_a_shortage_is_tried_again() {
    use crate::Error;
    let problems_after = |first: Error| {
        let (kept, mut failed) = (Kept::new(), Discovery::default());
        failed.fail(&first);
        assert_eq!(kept.get_or_load(|| failed).problems, [first.reason()]);
        kept.get_or_load(Discovery::default).problems.len()
    };
    assert_eq!(problems_after(Error::out_of_memory("for now")), 0);
    assert_eq!(problems_after(Error::unsupported("for good")), 1);
}
