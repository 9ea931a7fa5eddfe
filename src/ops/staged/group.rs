//! One pipeline for consecutive transfers of a queue.

use std::{collections::VecDeque, ops::Range};

use super::{Pipeline, StagedTransfer};
use crate::{
    Domain, Error, Result,
    device::Ring,
    layout::Role,
    schedule::{JobGroup, OpenGroup},
};

struct SharedPipeline {
    /// After a device's error it is dropped, and each transfer gets that error.
    pipeline: Result<Pipeline<'static>, Error>,
    role: Role,
    /// What each unfinished transfer writes.
    written: VecDeque<(usize, Range<usize>)>,
    /// Keeps the device alive. It drops after the pipeline, which borrows that.
    domain: Domain,
}

/// Adds the transfer to the open group, or opens one. Returns whether it did.
pub(in crate::ops) fn join(
    open: &mut OpenGroup,
    domain: &Domain,
    transfer: StagedTransfer<'static>,
) -> bool {
    let (device, role) = (transfer.memory.0.device, transfer.memory.1);
    if open.group.is_none() {
        // SAFETY: it borrows only what is `'static`, so leaking it would do no harm.
        let new = |ring| unsafe { Pipeline::new((device, role), ring, usize::MAX) };
        let Some(pipeline @ Ok(_)) = Ring::pinned(device).map(new) else { return false };
        let (written, domain) = (VecDeque::new(), domain.clone());
        open.group = Some(Box::new(SharedPipeline { pipeline, role, written, domain }));
    }
    let Some(SharedPipeline { pipeline: Ok(pipeline), role: own_role, written, domain }) =
        open.downcast()
    else {
        return false;
    };
    // Transfers may overtake one another, so no two transfers may write the same bytes.
    let (object, new) = transfer.written();
    let overlaps = |(other, earlier): &(usize, Range<usize>)| {
        *other == object && earlier.start < new.end && new.start < earlier.end
    };
    let fits = domain.device().is(device) && *own_role == role && !written.iter().any(overlaps);
    let fits = fits && pipeline.has_room_for(transfer.window.len());
    if fits {
        written.push_back((object, new));
        pipeline.push(transfer);
    }
    fits
}

impl JobGroup for SharedPipeline {
    fn advance(&mut self) -> Option<Result<()>> {
        let result = match self.pipeline.as_mut().map(Pipeline::next_result) {
            Ok(Ok(result)) => result?,
            Ok(Err(error)) => {
                self.pipeline = Err(error.clone());
                Err(error)
            }
            Err(error) => Err(error.clone()),
        };
        self.written.pop_front();
        Some(result)
    }
}
