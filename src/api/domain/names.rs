//! Finding domains, by name or by preference.

use std::str::FromStr;

use super::report;
use crate::{
    Domain, Error, Kind, Result,
    backends::{BACKENDS, Backend},
    device::{Device, DeviceRef, discover},
};

/// A kind, and perhaps a device's number.
struct Name(Kind, Option<usize>);

impl Name {
    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let (kind, number) =
            text.split_once(':').map_or((text, None), |(kind, number)| (kind, Some(number)));
        let kind = Kind::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(kind.trim()));
        match (kind, number.map(|number| number.trim().parse()).transpose()) {
            (Some(&kind), Ok(number)) => Ok(Self(kind, number)),
            _ => {
                let valid: Vec<_> = Kind::ALL.iter().map(|kind| kind.name()).collect();
                Err(Error::invalid(format!(
                    "{text:?} is not a domain; the names are {}, with an optional device number, as in cuda:0",
                    valid.join(", ")
                )))
            }
        }
    }

    /// The error says why the domain cannot be opened.
    fn open(&self) -> Result<Domain, String> {
        let &Self(kind, number) = self;
        let mut candidates = domains_of(kind);
        if candidates.is_empty() {
            return Err(format!("{kind}: {}", report::why_missing(kind)));
        }
        if let Some(number) = number {
            let wanted = discover::listing(kind).devices.get(number);
            if let Some(Err(problem)) = wanted {
                return Err(format!("{kind}:{number}: {problem}"));
            }
            let present: Vec<_> = candidates.iter().map(Domain::to_string).collect();
            candidates
                .retain(|domain| matches!(wanted, Some(Ok(device)) if device.is(domain.device())));
            if candidates.is_empty() {
                return Err(format!("there is no {kind}:{number}, only {}", present.join(", ")));
            }
        }
        first_that_opens(candidates.into_iter().map(Domain::opened))
    }
}

fn first_that_opens(
    attempts: impl Iterator<Item = Result<Domain, String>>,
) -> Result<Domain, String> {
    let mut reasons = Vec::new();
    for attempt in attempts {
        match attempt {
            Ok(domain) => return Ok(domain),
            Err(reason) => reasons.push(reason),
        }
    }
    Err(reasons.join("; "))
}

fn domains_on(device: &'static Device) -> impl Iterator<Item = Domain> {
    (0..device.slots.len()).map(move |slot| Domain { device: DeviceRef::Discovered(device), slot })
}

/// The best first: a card before an integrated GPU, and that before a CPU.
pub(in crate::api) fn domains_of(kind: Kind) -> Vec<Domain> {
    if Backend::of(kind).discover.is_none() {
        return Vec::new();
    }
    let devices = discover::listing(kind).devices.iter().flatten();
    let mut domains: Vec<_> =
        devices.flat_map(domains_on).filter(|domain| domain.kind() == kind).collect();
    domains
        .sort_by_key(|domain| (!domain.device().info().is_gpu, domain.device().info().shares_ram));
    domains
}

impl Domain {
    /// Every domain of this machine: the host, then those of each OpenCL, CUDA and Vulkan device.
    /// Loads the drivers, but opens no device.
    pub fn all() -> Vec<Domain> {
        let backends = BACKENDS.iter().filter(|backend| backend.has_devices());
        let devices = backends.flat_map(|backend| discover::listing(backend.plain).devices);
        devices.flatten().flat_map(domains_on).collect()
    }

    /// The first of a comma list of names that opens, such as `svm-fine,opencl:1,host`.
    ///
    /// Without `:N`, a name means the best device that has that kind. A misspelt name anywhere in
    /// the list is `InvalidArgument`. If none opens, the error is `Unavailable`, with each reason.
    pub fn open(names: &str) -> Result<Domain> {
        let parsed: Result<Vec<_>> = names.split(',').map(Name::parse).collect();
        parsed
            .and_then(|parsed| {
                first_that_opens(parsed.iter().map(Name::open)).map_err(Error::unavailable)
            })
            .map_err(|error| error.at("open", names.trim(), None))
    }

    /// The domains that `MEMDOM_DOMAIN` lists, as for [`Domain::open`]. Where that is unset or
    /// blank, a GPU's own memory (CUDA before OpenCL), or else the host.
    pub fn preferred() -> Result<Domain> {
        let chosen = std::env::var_os("MEMDOM_DOMAIN").unwrap_or_default();
        let names = chosen.to_string_lossy();
        if !names.trim().is_empty() {
            return Self::open(&names);
        }
        let mut backends: Vec<_> = BACKENDS.iter().filter(|it| it.preference.is_some()).collect();
        backends.sort_by_key(|backend| backend.preference);
        let domains = backends.into_iter().flat_map(|backend| domains_of(backend.plain));
        let gpus = domains.filter(|domain| domain.device().info().is_gpu);
        Ok(first_that_opens(gpus.map(Domain::opened)).unwrap_or_else(|_| Self::host()))
    }

    fn opened(self) -> Result<Domain, String> {
        let connection = &self.device().connection;
        match connection.open() {
            Ok(()) => Ok(self),
            Err(error) => {
                Err(format!("{self}: {}", error.reason().trim_start_matches("unavailable: ")))
            }
        }
    }
}

impl FromStr for Domain {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self> {
        Self::open(names)
    }
}
