//! Whether two devices can copy straight between their memories.
//!
//! A driver's offer is not enough: behind an IOMMU, and on some cards, such copies succeed and
//! give wrong bytes. So each pair is probed once, before its first copy.

use std::sync::Arc;

use super::{
    native,
    probe::{self, PROBE_LEN, Verdicts},
    region::{Region, RegionCopy},
};
use crate::{
    Advice, Error, Result,
    device::{Device, pool::Scratch},
    driver::Command,
    schedule::Recorder,
};

static VERDICTS: Verdicts = Verdicts::new();

fn verdict(devices: [&Device; 2]) -> Option<bool> {
    VERDICTS.of(devices).map(|outcome| outcome.is_ok())
}

fn is_offered(dst: &Device, src: &Device) -> bool {
    dst.info().api == src.info().api
        && src.connection.open().is_ok()
        && dst.connection.driver().reaches(src.connection.driver())
}

/// Whether a copy would go straight, as far as is known. It enables and probes nothing.
pub(super) fn are_expected(dst: &Device, src: &Device) -> bool {
    is_offered(dst, src) && verdict([dst, src]) != Some(false)
}

/// Whether a copy may go straight. The first call for a pair enables access and probes it.
pub(super) fn are_proven(dst: &Device, src: &Device) -> bool {
    is_offered(dst, src) && verdict([dst, src]).unwrap_or_else(|| probe([dst, src]))
}

/// One device's part in a probe.
#[derive(Clone, Copy)]
struct Side<'a> {
    device: &'a Device,
    scratch: &'a Arc<Scratch>,
}

#[cold]
fn probe(devices: [&Device; 2]) -> bool {
    let [Ok(first), Ok(second)] =
        devices.map(|device| device.plain_scratch(PROBE_LEN).map(Arc::new))
    else {
        // This copy is staged, and the next one tries again.
        return false;
    };
    let near = Side { device: devices[0], scratch: &first };
    let far = Side { device: devices[1], scratch: &second };
    let ways = [(near, far), (far, near)].into_iter();
    let mut ways = ways.filter(|(dst, src)| is_offered(dst.device, src.device));
    let all_ways = ways.clone();
    let works = ways.all(|(dst, src)| {
        dst.advise(src, Advice::AccessedByDevice).and_then(|()| dst.receives(src)).unwrap_or(false)
    });
    VERDICTS
        .record(devices, if works { Ok(()) } else { Err(Error::unsupported("the probe failed")) });
    if !works {
        // With access left on, the user's own copies between the two would go wrong too.
        all_ways.for_each(|(dst, src)| _ = dst.advise(src, Advice::Normal));
    }
    works
}

impl<'a> Side<'a> {
    fn region(self) -> Region<'a> {
        self.scratch.region(self.device)
    }

    /// Tells this device how it will use the memory of `peer`.
    fn advise(self, peer: Self, advice: Advice) -> Result<()> {
        let command = Command::Advise { at: peer.scratch.place(), len: PROBE_LEN, advice };
        // SAFETY: the place is live, and advice touches no byte.
        Recorder::run(&self.device.connection, |recorder| unsafe { recorder.conclude(command) })
    }

    /// Whether every byte arrives from `src`.
    fn receives(self, src: Self) -> Result<bool> {
        let copy = RegionCopy::run([self.region(), src.region()], PROBE_LEN);
        probe::arrives(src.region(), self.region(), || {
            Recorder::run(&self.device.connection, |recorder| {
                recorder.hold([self.scratch.clone() as _, src.scratch.clone() as _]);
                native::copy(recorder, self.device, &copy)
            })
        })
    }
}
