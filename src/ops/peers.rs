//! Whether two devices can copy straight between their memories.
//!
//! A driver's offer is not enough: behind an IOMMU, and on some cards, such copies succeed and
//! give wrong bytes. So each pair is probed once, before its first copy.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{
    native,
    probe::{self, PROBE_LEN, Verdicts},
    region::{Region, RegionCopy},
};
use crate::{Advice, Error, Result, device::Device, driver::Command, schedule::Recorder};

static VERDICTS: Verdicts = Verdicts::new();

fn is_offered(dst: &Device, src: &Device) -> bool {
    dst.info().api == src.info().api
        && src.connection.open().is_ok()
        && dst.connection.driver().reaches(src.connection.driver())
}

/// Whether a copy would go straight, as far as is known. It enables and probes nothing.
pub(super) fn are_expected(dst: &Device, src: &Device) -> bool {
    is_offered(dst, src) && !VERDICTS.has_failed([dst, src])
}

/// Whether a copy may go straight. The first call for a pair enables access and probes it.
pub(super) fn are_proven(dst: &Device, src: &Device) -> bool {
    is_offered(dst, src) && VERDICTS.decide([dst, src], || probe(dst, src)).is_ok()
}

#[cold]
fn probe(a: &Device, b: &Device) -> Result<()> {
    let scratch = [Arc::new(a.plain_scratch(PROBE_LEN)?), Arc::new(b.plain_scratch(PROBE_LEN)?)];
    let (a, b) = (scratch[0].region(a), scratch[1].region(b));
    let ways =
        || [[a, b], [b, a]].into_iter().filter(|[dst, src]| is_offered(dst.device, src.device));
    let works = |ends @ [dst, src]: [Region<'_>; 2]| {
        advise(ends, Advice::AccessedByDevice)?;
        probe::arrives(src, dst, || {
            Recorder::run(&dst.device.connection, |recorder| {
                recorder.hold(scratch.clone().map(|scratch| scratch as _));
                native::copy(recorder, dst.device, &RegionCopy::run(ends, PROBE_LEN))
            })
        })
    };
    if ways().all(|ends| works(ends).unwrap_or(false)) {
        return Ok(());
    }
    // With access left on, the user's own copies between the two would go wrong too.
    ways().for_each(|ends| _ = advise(ends, Advice::Normal));
    Err(Error::unsupported("the probe failed"))
}

/// Tells the device of `own` how it will use the memory of its peer.
fn advise([own, peer]: [Region<'_>; 2], advice: Advice) -> Result<()> {
    let command = Command::Advise { at: peer.place, len: PROBE_LEN, advice };
    Recorder::run(&own.device.connection, |recorder| recorder.submit_on(&[peer], command, true))
}
