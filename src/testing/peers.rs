//! Copies between two devices take the driver's own route exactly where it offers one that works.
//!
//! Two sandboxes of one device are two devices to the router, and the driver can really copy
//! between them, so both routes run on a machine with one device. A card that is simulated in RAM
//! runs them on a machine with none.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Sandbox, interceptor::Interceptor};
use crate::{
    Advice, Domain, Kind, Result, Route,
    base::{Memory, Place},
    cpu::pages,
    device::{Device, DeviceRef},
    driver::{Command, DeviceInfo, Driver, DriverFence, HostAccess, KeepAlive, RawStream, Then},
};

#[derive(Default)]
struct Counts {
    enabled: AtomicUsize,
    disabled: AtomicUsize,
    peer_copies: AtomicUsize,
}

struct Peer {
    offers: bool,
    corrupts: bool,
    counts: Arc<Counts>,
}

impl Interceptor for Peer {
    fn reaches(&self, _: bool) -> bool {
        self.offers
    }

    fn rewrite<'a>(&self, command: Command<'a>) -> Command<'a> {
        match command {
            Command::Advise { advice: Advice::Normal, .. } => count(&self.counts.disabled),
            Command::Advise { .. } => count(&self.counts.enabled),
            Command::Copy { dst, src, len } if dst.kind == src.kind => {
                count(&self.counts.peer_copies);
                return Command::Copy { dst, src, len: len - usize::from(self.corrupts) };
            }
            _ => {}
        }
        command
    }
}

fn count(counter: &AtomicUsize) {
    counter.fetch_add(1, Relaxed);
}

/// `corrupts` says whether copies into the near device, and into the far one, lose a byte.
fn copy_between_sandboxes(domain: &Domain, offers: bool, corrupts: [bool; 2]) -> Result<()> {
    let (counts, case) = (Arc::<Counts>::default(), format!("{domain}, {offers}, {corrupts:?}"));
    let [near, far] = corrupts.map(|corrupts| {
        let sandbox = Sandbox::new(domain).tune(|tuning| tuning.shares_ram = false);
        sandbox.intercept(Peer { offers, corrupts, counts: counts.clone() }).open()
    });
    let data: Vec<u8> = (0..=250).cycle().take((1 << 20) + 7).collect();
    let route = |straight| if straight { Route::Native } else { Route::Staged };
    assert_eq!(near.route_from(&far, data.len()), route(offers), "{case}");
    assert_eq!((counts.enabled.load(Relaxed), counts.peer_copies.load(Relaxed)), (0, 0), "{case}");

    let (mut dst, mut src) = (near.create(data.len() + 3)?, far.create(data.len())?);
    far.queue()?.write(&mut src, 0, &data)?;
    dst.copy_from(3, &src, ..)?;
    assert!(dst.to_vec()? == [&[0; 3], &data[..]].concat(), "{case}");
    near.queue()?.copy(&mut dst, 0, &src, ..)?;
    src.fill(.., &[0])?;
    src.copy_from(0, &dst, ..data.len())?;
    assert!(src.to_vec()? == data, "{case}, queued and back");

    let works = offers && corrupts == [false; 2];
    let routes = [near.route_from(&far, data.len()), far.route_from(&near, data.len())];
    assert_eq!(routes, [route(works); 2], "{case}");
    let (enabled, disabled) = (counts.enabled.load(Relaxed), counts.disabled.load(Relaxed));
    if works {
        assert_eq!((enabled, disabled), (2, 0), "{case}");
        assert!(counts.peer_copies.load(Relaxed) >= 5, "{case}");
    } else {
        assert!(enabled <= disabled && disabled == 2 * usize::from(offers), "{case}");
    }
    Ok(())
}

#[test]
fn the_route_follows_the_offer_and_the_probe() -> Result<()> {
    let mut domains = Domain::all();
    domains.retain(|domain| matches!(domain.kind(), Kind::Cuda | Kind::OpenCl));
    for domain in domains.iter().chain([&SimulatedCard::domain()]) {
        copy_between_sandboxes(domain, false, [false; 2])?;
        for corrupts in [[false, false], [true, false], [false, true]] {
            copy_between_sandboxes(domain, true, corrupts)?;
        }
    }
    Ok(())
}

/// A device whose memory only its commands touch. Each command has ended when it returns.
struct SimulatedCard(DeviceInfo);

impl SimulatedCard {
    fn domain() -> Domain {
        let mut info = Domain::host().device().info().clone();
        (info.api, info.shares_ram, info.longest_fill) = (Kind::Cuda, false, 1);
        info.fast_fills = &[1];
        let mut pinned = info.kinds[0].clone();
        (pinned.kind, pinned.pinned) = (Kind::CudaPinned, true);
        (info.kinds[0].kind, info.kinds[0].host) = (Kind::Cuda, HostAccess::Hidden);
        info.kinds.push(pinned);
        let tuning = crate::device::Tuning::for_device(&info);
        let device = Device::new(Arc::new(Self(info)), "simulated", tuning);
        Domain { device: DeviceRef::Private(Arc::new(device)), slot: 0 }
    }
}

struct Reached;

impl DriverFence for Reached {
    fn backend(&self) -> &dyn std::any::Any {
        self
    }

    fn poll(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

// SAFETY: each command has ended when `submit` returns.
unsafe impl Driver for SimulatedCard {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn backend(&self) -> &dyn std::any::Any {
        self
    }

    fn allocate(&self, kind: Kind, len: usize) -> Result<Memory> {
        let memory = pages::allocate(len)?;
        Ok(Memory { place: Place::new(kind, memory.place.address()), ..memory })
    }

    fn create_stream(&self, _: bool) -> Result<(RawStream, KeepAlive)> {
        Ok((RawStream(1), Arc::new(())))
    }

    unsafe fn submit(
        &self,
        _: RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        // SAFETY: every place is RAM, and the caller vouches for its length.
        unsafe {
            match command {
                Command::Copy { dst, src, len } => {
                    dst.pointer::<u8>().copy_from(src.pointer(), len)
                }
                Command::Fill { dst, len, pattern } => {
                    dst.pointer::<u8>().write_bytes(pattern[0], len)
                }
                _ => {}
            }
        }
        Ok(matches!(then, Then::Fence { .. }).then(|| Arc::new(Reached) as _))
    }

    fn copies(&self, _: Kind, _: Kind) -> bool {
        true
    }
}

#[test]
fn a_backend_without_a_compiler_refuses_kernels() {
    let source = crate::Source::new().opencl("kernel void idle() {}").host("idle", |_| Ok(()));
    let error = crate::Kernel::build(&SimulatedCard::domain(), &source, "idle").unwrap_err();
    assert!(
        matches!(error, crate::Error::Unsupported { reason, .. } if reason.contains("compiler"))
    );
}
