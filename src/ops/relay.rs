//! A copy between two devices, by way of buffers that both can use. One device fills them while
//! the other drains them, and each is given all the work that is ready for it.
#![forbid(unsafe_code)]

use super::{
    native,
    region::{Region, RegionCopy},
};
use crate::{Result, base::Backoff, layout::Role, schedule::Chunks};

/// The buffers have one size. Each is given as the two devices see it, by [`Role`].
pub(super) fn copy(copy: &RegionCopy<'_>, buffers: &[[Region<'_>; 2]]) -> Result<()> {
    let size = buffers[0][0].len();
    // A stage starts the chunks before a limit, and returns how many have finished.
    let stage = |role: Role| {
        let device = copy.ends()[role as usize].device;
        let (mut chunks, mut submitted) = (Chunks::new(&device.connection)?, 0);
        Result::<_>::Ok(move |limit: usize| {
            for chunk in std::mem::replace(&mut submitted, limit)..limit {
                let part = copy.part(chunk * size..copy.len().min((chunk + 1) * size));
                let half =
                    part.replacing(role.other(), buffers[chunk % buffers.len()][role as usize]);
                chunks.submit(chunk, |recorder| native::copy(recorder, device, &half))?;
            }
            Result::<_>::Ok(chunks.oldest()?.unwrap_or(limit))
        })
    };
    let (mut fill, mut drain) = (stage(Role::Src)?, stage(Role::Dst)?);
    let (count, mut finished, mut backoff) = (copy.len().div_ceil(size), [0, 0], Backoff::alert());
    while finished[1] < count {
        // A chunk is filled once its buffer is drained, and drained once it is filled.
        let filled = fill(count.min(finished[1] + buffers.len()))?;
        let before = std::mem::replace(&mut finished, [filled, drain(filled)?]);
        if finished == before { backoff.wait() } else { backoff.reset() }
    }
    Ok(())
}
