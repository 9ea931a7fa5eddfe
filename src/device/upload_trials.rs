//! Whether a large upload fills its ring through the cache.
//!
//! Past the cache, each byte crosses the memory bus three times. Through it, the copy engine may
//! find the ring in the shared cache, but the copiers are slower. Which wins differs from one
//! machine to the next by a fifth either way, so each device tries both on its own uploads.
//! It starts through the cache, which wins on the machines that the figures come from.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::{base::Mutex, cpu::Stores};

/// Shorter uploads end before a ring has settled in the cache.
pub(crate) const WORTH_TRYING_FROM: usize = 256 << 20;
/// The slower way gets one upload in this many, since the first tries may have been unlucky.
const RETRY_EVERY: u32 = 16;

#[derive(Default)]
struct Record {
    uploads: u32,
    /// The latest speed of streaming stores, then of cached ones, in bytes a second.
    speeds: [f64; 2],
}

impl Record {
    fn way(&self, faster: bool) -> Stores {
        if (self.speeds[1] >= self.speeds[0]) == faster {
            Stores::Cached
        } else {
            Stores::Streaming
        }
    }
}

#[derive(Default)]
pub(crate) struct UploadTrials(Mutex<Record>);

impl UploadTrials {
    pub(crate) fn choose(&self) -> Stores {
        let mut record = self.0.lock();
        record.uploads = record.uploads.wrapping_add(1);
        // The first upload also pays for its ring, so the second goes the same way.
        let tries_slower = record.uploads % RETRY_EVERY == 3;
        record.way(!tries_slower)
    }

    pub(crate) fn leader(&self) -> Stores {
        self.0.lock().way(true)
    }

    pub(crate) fn note(&self, stores: Stores, len: usize, time: Duration) {
        self.0.lock().speeds[usize::from(stores == Stores::Cached)] =
            len as f64 / time.as_secs_f64();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_uploads_go_the_faster_way() {
        for faster in [Stores::Cached, Stores::Streaming] {
            let trials = UploadTrials::default();
            let upload = || {
                let stores = trials.choose();
                trials.note(
                    stores,
                    1000,
                    Duration::from_millis(if stores == faster { 4 } else { 5 }),
                );
                stores
            };
            let slower = (0..64).filter(|_| upload() != faster).count();
            assert!((3..=5).contains(&slower), "{slower} uploads went the slower way");
        }
    }
}
