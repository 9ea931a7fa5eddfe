//! The devices of each API, listed once, on first need.

use std::sync::OnceLock;

use super::{Device, Tuning};
use crate::{backends, kind::Api, process};

pub(crate) struct Listing {
    /// A device's position here is the `N` of its names.
    pub(crate) devices: Vec<Result<Device, String>>,
    pub(crate) problems: Vec<String>,
}

pub(crate) const APIS: [Api; 3] = [Api::Host, Api::OpenCl, Api::Cuda];

static LISTINGS: [OnceLock<Listing>; APIS.len()] = [const { OnceLock::new() }; APIS.len()];

#[inline]
pub(crate) fn listing(api: Api) -> &'static Listing {
    LISTINGS[api as usize].get_or_init(|| {
        let found = backends::discover(api);
        if api != Api::Host && !found.devices.is_empty() {
            process::quiesce_at_exit();
        }
        let devices = found.devices.into_iter().enumerate().map(|(number, driver)| {
            driver.map(|driver| {
                let tuning = Tuning::for_device(driver.info());
                Device::new(driver, &number.to_string(), tuning)
            })
        });
        Listing { devices: devices.collect(), problems: found.problems }
    })
}

#[inline]
pub(crate) fn host() -> &'static Device {
    match listing(Api::Host).devices.first() {
        Some(Ok(host)) => host,
        _ => unreachable!("the host backend always lists one device"),
    }
}

/// The devices listed so far. Loads no driver.
pub(crate) fn loaded() -> impl Iterator<Item = &'static Device> {
    LISTINGS.iter().filter_map(OnceLock::get).flat_map(|listing| listing.devices.iter().flatten())
}
