//! What the library keeps for one device: its pools, its staging memory and its thresholds.
//!
//! It uses `schedule`, `backends` and the layers below them.

mod builds;
pub(crate) mod discover;
mod domain;
pub(crate) mod pool;
mod releases;
mod rings;
mod shared_scratch;
mod sharing;
mod tuning;
pub(crate) mod upload_trials;

use std::{ops::Deref, sync::Arc};

use builds::BuildCache;
pub use domain::Domain;
use pool::{Block, Pool, Scratch};
use releases::Releases;
use rings::Rings;
pub(crate) use rings::{Reservation, Ring};
pub(crate) use shared_scratch::SharedScratch;
pub(crate) use sharing::{Genuine, uuid_text};
pub use tuning::Tuning;
use upload_trials::UploadTrials;

use crate::{
    Error, Kind, Result,
    base::PerProcess,
    driver::{DeviceInfo, Driver, KindInfo, RamCopies},
    schedule::{Connection, Timeline},
};

const DEFAULT_STAGING: usize = 256 << 20;

/// One kind of memory on a device.
pub(crate) struct Slot {
    pub(crate) name: String,
    pub(crate) info: KindInfo,
    pub(crate) pool: Arc<Pool>,
}

pub(crate) struct Device {
    pub(crate) connection: Arc<Connection>,
    pub(crate) tuning: Tuning,
    pub(crate) slots: Vec<Slot>,
    /// The slot of the host memory that this device transfers fastest. For the host, its own.
    pub(crate) pinned_slot: usize,
    pub(crate) rings: Rings,
    pub(crate) upload_trials: UploadTrials,
    pub(crate) builds: Arc<BuildCache>,
    plain_scratch: Arc<Pool>,
    pinned_scratch: Arc<Pool>,
    /// A driver's free may wait for the whole device, so it gets a thread of its own.
    free_queue: Option<Arc<Timeline>>,
    zeroing_queue: PerProcess<Arc<Timeline>>,
    releases: PerProcess<Releases>,
    returns: PerProcess<Arc<Timeline>>,
    /// When the last successful wait for the whole device began.
    #[allow(dead_code, reason = "only some backends lend memory to other libraries")]
    pub(crate) waited_from: crate::base::sync::Mutex<Option<std::time::Instant>>,
}

/// Discovered devices live for the process, so that a handle counts no shared reference to them.
#[derive(Clone)]
pub(crate) enum DeviceRef {
    Discovered(&'static Device),
    #[allow(dead_code, reason = "only tests and adopted contexts make one")]
    Private(Arc<Device>),
}

impl Deref for DeviceRef {
    type Target = Device;

    #[inline]
    fn deref(&self) -> &Device {
        match self {
            DeviceRef::Discovered(device) => device,
            DeviceRef::Private(device) => device,
        }
    }
}

impl Device {
    /// `label` follows the colon in the names of its domains.
    pub(crate) fn new(driver: Arc<dyn Driver>, label: &str, tuning: Tuning) -> Self {
        let is_host = driver.info().is_host();
        let name = |kind: Kind| if is_host { kind.to_string() } else { format!("{kind}:{label}") };
        let plain = name(driver.info().kinds[0].kind);
        let connection = Arc::new(Connection::new(driver, plain));
        let free_queue = (!is_host).then(|| Timeline::new(&connection, false));
        let kinds = &connection.info().kinds;
        let pool = |slot: usize, page| {
            Arc::new(Pool::new(&connection, (slot, &kinds[slot]), free_queue.clone(), page))
        };
        let slot = |(slot, info): (usize, &KindInfo)| {
            let pool = pool(slot, tuning.slab_page_for(info));
            Slot { name: name(info.kind), info: info.clone(), pool }
        };
        let pinned_slot = kinds.iter().position(|info| info.pinned).unwrap_or(0);
        let in_ram = connection.info().shares_ram
            && tuning.shares_ram
            && connection.info().ram_copies != RamCopies::Never;
        // A device that works in host RAM gains nothing from pinned memory, and a CPU driver's map
        // of it would wait for running kernels.
        let pinned_scratch = match (!is_host && in_ram).then(discover::host) {
            Some(host) => {
                let slot = (pinned_slot, &host.slots[0].info);
                Arc::new(Pool::new(&host.connection, slot, None, None))
            }
            None => pool(pinned_slot, None),
        };
        let device = Self {
            slots: kinds.iter().enumerate().map(slot).collect(),
            rings: Rings::default(),
            upload_trials: UploadTrials::default(),
            builds: Arc::default(),
            plain_scratch: pool(0, None),
            pinned_scratch,
            zeroing_queue: PerProcess::new(),
            releases: PerProcess::new(),
            returns: PerProcess::new(),
            waited_from: Default::default(),
            pinned_slot,
            free_queue,
            tuning,
            connection,
        };
        device.set_staging_limit(DEFAULT_STAGING);
        device
    }

    #[inline]
    pub(crate) fn info(&self) -> &DeviceInfo {
        self.connection.info()
    }

    #[inline]
    pub(crate) fn is(&self, other: &Device) -> bool {
        std::ptr::eq(self, other)
    }

    pub(crate) fn has_helpers(&self) -> bool {
        self.tuning.helper_kernels && self.connection.driver().has_helpers()
    }

    /// Takes a block for a handle, making room if there is none.
    #[inline]
    pub(crate) fn allocate(&self, slot: usize, len: usize) -> Result<Block> {
        let pool = &self.slots[slot].pool;
        match pool.take(len) {
            Err(Error::OutOfMemory { .. }) => self.make_room(pool, len, || pool.take(len)),
            taken => taken,
        }
    }

    #[cold]
    fn make_room<T>(
        &self,
        pool: &Arc<Pool>,
        len: usize,
        take: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let wait_for_pending = |pool: &Arc<Pool>| pool.collect(|point| _ = point.wait());
        if pool.stats().in_use.saturating_add(len) > pool.limit() {
            return take();
        }
        wait_for_pending(pool);
        pool.wait_for_frees();
        match take() {
            Err(Error::OutOfMemory { .. }) => {}
            taken => return taken,
        }
        self.slots.iter().for_each(|slot| wait_for_pending(&slot.pool));
        self.trim();
        // One card can appear under two APIs, and all pinned memory is the same RAM.
        discover::loaded().filter(|other| other.connection.check().is_ok()).for_each(Device::trim);
        take()
    }

    /// Device memory for the length of one operation. It never waits for room.
    pub(crate) fn plain_scratch(&self, len: usize) -> Result<Scratch> {
        match self.plain_scratch.scratch(len) {
            Err(_) if self.free_shared_scratch() => self.plain_scratch.scratch(len),
            taken => taken,
        }
    }

    /// How much of a copy of `len` bytes should go through plain scratch memory at a time. Chunks
    /// are smaller when that memory runs short, and in host RAM, where they then stay in the cache.
    pub(crate) fn bounce_for(&self, len: usize) -> usize {
        let (full, small) = (self.tuning.bounce, self.tuning.smallest_bounce());
        let pool = &self.plain_scratch;
        let is_short = || pool.stats().in_use + len.min(full) > pool.limit() / 4 * 3;
        len.min(if len > small && (self.tuning.shares_ram || is_short()) { small } else { full })
    }

    /// As [`Device::plain_scratch`], of host memory that can stand for the kind in `pinned_slot`.
    pub(crate) fn pinned_scratch(&self, len: usize) -> Result<Scratch> {
        self.pinned_scratch.scratch(len)
    }

    pub(crate) fn set_staging_limit(&self, bytes: usize) {
        self.free_shared_scratch();
        // The host has no scratch memory to leave room for.
        self.rings.set_limit(if self.info().is_host() { bytes } else { bytes / 2 });
        self.plain_scratch.force_limit(bytes / 8 * 3);
        self.pinned_scratch.force_limit(bytes / 8);
    }

    pub(crate) fn staging_bytes(&self) -> usize {
        let reserved = |pool: &Pool| {
            let stats = pool.stats();
            stats.in_use + stats.cached
        };
        self.rings.bytes() + reserved(&self.plain_scratch) + reserved(&self.pinned_scratch)
    }

    pub(crate) fn trim_staging(&self) {
        self.free_shared_scratch();
        self.rings.trim();
        self.plain_scratch.trim();
        self.pinned_scratch.trim();
    }

    fn trim(&self) {
        self.slots.iter().for_each(|slot| slot.pool.trim());
        self.trim_staging();
    }

    /// A queue that no user can stall, for zeroing on behalf of queued work.
    pub(crate) fn zeroing_queue(&self) -> &Arc<Timeline> {
        self.zeroing_queue.get_or_init(|| Timeline::new(&self.connection, false))
    }

    pub(crate) fn releases(&self) -> &Releases {
        self.releases.get_or_init(|| Releases::new(&self.connection))
    }

    /// A queue for memory that other libraries give back. Users can stall it, and their deleters
    /// run on it, so nothing else may need it.
    #[allow(dead_code, reason = "only some backends lend memory to other libraries")]
    pub(crate) fn returns(&self) -> &Arc<Timeline> {
        self.returns.get_or_init(|| Timeline::new(&self.connection, false))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.free_shared_scratch();
        let releases = self.releases.get().map(|releases| &releases.timeline);
        let queues =
            [self.zeroing_queue.get(), releases, self.returns.get(), self.free_queue.as_ref()];
        queues.into_iter().flatten().for_each(Timeline::close);
    }
}
