//! Pinned rings for staged transfers. A transfer borrows a whole ring, and only while it runs.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use super::Device;
use crate::{
    Result,
    base::{Counted, Memory, Mutex, PerProcess, Place, Tally, leaks},
    cpu::pages,
    driver::RamCopies,
    schedule::Connection,
};

/// Copies of this much in all fit under any limit, so that a small write need never wait.
const MIN_RESERVABLE: usize = 64 << 10;
/// A smaller ring takes so many driver calls that going without one is far quicker.
const MIN_RING: usize = 256 << 10;

/// Staging memory that is counted for a copy of a caller's data, until this is dropped.
pub(crate) type Reservation = Counted;

/// The memory of a ring, and what is remembered with it between transfers.
struct Storage {
    /// Other drivers' pins on the same pages. Declared first, so that they are dropped first.
    imports: Vec<(Arc<Connection>, Option<Memory>)>,
    memory: Memory,
    len: usize,
    position: usize,
    /// `None` for a spare ring, which is not kept.
    counted: Option<Counted>,
}

#[derive(Default)]
pub(crate) struct Rings {
    /// The largest last.
    idle: PerProcess<Mutex<Vec<Storage>>>,
    /// The bytes of the rings, idle and lent.
    pinned: Tally,
    reserved: Tally,
    /// On the rings and the reservations together.
    limit: AtomicUsize,
}

impl Rings {
    fn idle(&self) -> &Mutex<Vec<Storage>> {
        self.idle.get_or_init(Mutex::default)
    }

    pub(super) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Ordering::Relaxed);
        self.trim();
    }

    pub(super) fn bytes(&self) -> usize {
        self.pinned.total() + self.reserved.total()
    }

    /// Counts `len` bytes as staging memory, if they fit within the limit.
    pub(crate) fn reserve(&self, len: usize) -> Option<Reservation> {
        let reservation = self.force_reserve(len);
        let fits = self.bytes() <= self.limit.load(Ordering::Relaxed)
            || self.reserved.total() <= MIN_RESERVABLE;
        fits.then_some(reservation)
    }

    pub(crate) fn force_reserve(&self, len: usize) -> Reservation {
        self.reserved.add(len)
    }

    pub(super) fn trim(&self) {
        // They are freed once the lock is released.
        let _idle = std::mem::take(&mut *self.idle().lock());
    }
}

impl Device {
    /// Host memory for one operation, once the staging memory is taken. It is ordinary RAM, unless
    /// the driver cannot copy from that.
    pub(crate) fn spare_host_memory(&self, len: usize) -> Result<Memory> {
        match self.info().ram_copies {
            RamCopies::Never => self.allocate_pinned(len),
            RamCopies::Quick | RamCopies::Slow => pages::allocate(len),
        }
    }

    fn allocate_pinned(&self, len: usize) -> Result<Memory> {
        super::pool::allocate(&self.connection, self.slots[self.pinned_slot].info.kind, len)
    }
}

pub(crate) struct Ring<'a> {
    rings: &'a Rings,
    /// Only `drop` takes it.
    storage: Option<Storage>,
    pub(crate) place: Place,
    /// A power of two.
    pub(crate) len: usize,
}

impl Storage {
    fn new(memory: Memory, len: usize, counted: Option<Counted>) -> Self {
        Self { imports: Vec::new(), memory, len, position: 0, counted }
    }

    fn lend(self, rings: &Rings) -> Ring<'_> {
        Ring { rings, place: self.memory.place, len: self.len, storage: Some(self) }
    }
}

impl<'a> Ring<'a> {
    /// A ring that `device` has pinned, if one is idle or fits within the limit.
    pub(crate) fn pinned(device: &'a Device) -> Option<Self> {
        let rings = &device.rings;
        let limit = rings.limit.load(Ordering::Relaxed);
        if limit < MIN_RING.min(device.tuning.ring) {
            return None;
        }
        let mut idle = rings.idle().lock();
        if let Some(storage) = idle.pop() {
            return Some(storage.lend(rings));
        }
        let (lent, full) = (rings.pinned.total(), device.tuning.ring.min(1 << limit.ilog2()));
        // Idle rings stay, so they must leave room for the copies that keep queued writes from waiting.
        let room = if lent == 0 { limit } else { limit - limit / 8 };
        // Past one each way, transfers share the link and the cores, so small rings serve them.
        let len = if lent + full <= room.min(2 * full) { full } else { full.div_ceil(4) };
        let counted = (rings.bytes() + len <= room).then(|| rings.pinned.add(len))?;
        drop(idle);
        Some(Storage::new(device.allocate_pinned(len).ok()?, len, Some(counted)).lend(rings))
    }

    /// A small ring for one transfer, for when there is no pinned one to be had.
    pub(crate) fn spare(device: &'a Device) -> Result<Self> {
        let len = device.tuning.ring.min(4 << 20);
        Ok(Storage::new(device.spare_host_memory(len)?, len, None).lend(&device.rings))
    }

    /// Where the last download ended, rounded up to a page.
    pub(crate) fn position(&self) -> usize {
        self.storage.as_ref().map_or(0, |it| it.position.next_multiple_of(4096) % self.len)
    }

    pub(crate) fn set_position(&mut self, position: usize) {
        self.storage.iter_mut().for_each(|it| it.position = position % self.len);
    }

    /// Has a second driver pin the ring too. If it will not, its copies are only slower.
    pub(crate) fn share_with(&mut self, connection: &Arc<Connection>) {
        if let Some(Storage { imports, counted: Some(_), .. }) = &mut self.storage
            && !imports.iter().any(|(known, _)| Arc::ptr_eq(known, connection))
        {
            // SAFETY: the import is stored beside the memory, and dropped before it.
            let import =
                unsafe { connection.driver().import(self.place.address(), self.len, false) };
            imports.push((connection.clone(), connection.watch(import).ok()));
        }
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        if leaks::contains(self.place.id()) {
            return std::mem::forget(self.storage.take());
        }
        let mut idle = self.rings.idle().lock();
        let fits = self.rings.pinned.total() <= self.rings.limit.load(Ordering::Relaxed);
        idle.extend(self.storage.take_if(|it| fits && it.counted.is_some()));
        idle.sort_by_key(|it| it.len);
    }
}

#[test]
fn rings_leave_room_for_reservations() {
    let host = super::discover::host();
    let device = Device::new(host.connection.shared_driver(), "", host.tuning.clone());
    let rings: Vec<_> = std::iter::from_fn(|| Ring::pinned(&device)).collect();
    assert!(rings.len() > 2);
    drop(rings);
    let reservations: Vec<_> = (0..16).map(|_| device.rings.reserve(1 << 20)).collect();
    assert!(reservations.iter().all(Option::is_some));

    drop(reservations);
    device.rings.set_limit(2 * device.tuning.ring);
    let both_ways = [Ring::pinned(&device), Ring::pinned(&device)];
    assert!(both_ways.iter().all(Option::is_some));
}
