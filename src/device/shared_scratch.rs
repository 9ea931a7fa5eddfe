//! Scratch memory that two APIs of one card both see.
//!
//! Each buffer counts as plain scratch memory of one of the two devices. Making one takes longer
//! than a copy through it, so idle ones are kept until a device needs the room.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{Device, pool::Lease};
use crate::{
    Error, Result,
    base::{Mutex, PerProcess},
    cpu::HUGE_PAGE,
};

/// One allocation. It must outlive the work on it, at which the two devices take turns.
pub(crate) struct SharedScratch {
    views: [Lease; 2],
    len: usize,
}

static IDLE: PerProcess<Mutex<Vec<SharedScratch>>> = PerProcess::new();

impl SharedScratch {
    /// How many buffers a copy uses at most: the two that each device's limit has room for.
    pub(crate) const MAX_IN_USE: usize = 4;

    /// The exporter and then the importer, if the plain memory of either can attach to the other's.
    pub(crate) fn roles([a, b]: [&Device; 2]) -> Option<[&Device; 2]> {
        let rank = |[exporter, importer]: [&Device; 2]| {
            let (from, to) = (&exporter.slots[0].info, &importer.slots[0].info);
            to.attaches.iter().position(|&kind| from.exports && kind == from.kind)
        };
        let uuid = a.info().device_uuid?;
        let ways = [[a, b], [b, a]].into_iter().filter(|_| b.info().device_uuid == Some(uuid));
        let ranked = ways.filter_map(|way| Some((rank(way)?, way)));
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, way)| way)
    }

    /// The size of these devices' buffers, unless their staging limits make them too small to gain.
    pub(crate) fn len_for(devices: [&Device; 2]) -> Option<usize> {
        let [a, b] = devices.map(|device| {
            let room = device.plain_scratch.limit() / 2;
            // Drivers allocate in units of a huge page.
            device.tuning.shared_chunk.min(room / HUGE_PAGE * HUGE_PAGE)
        });
        let gains = |len: usize| {
            devices.iter().all(|it| len.saturating_mul(Self::MAX_IN_USE) >= it.tuning.shared_from)
        };
        Some(a.min(b)).filter(|&len| len > 0 && gains(len))
    }

    /// An idle buffer of the two devices, or a new one if a staging limit has room for it. A copy
    /// that `needs_it` makes room at the cost of other pairs' idle buffers.
    pub(crate) fn take(roles: [&Device; 2], len: usize, needs_it: bool) -> Result<Self> {
        let fits =
            |it: &Self| it.len == len && roles.iter().all(|device| it.view(device).is_some());
        let mut idle = IDLE.get_or_init(Mutex::default).lock();
        if let Some(index) = idle.iter().position(fits) {
            return Ok(idle.swap_remove(index));
        }
        drop(idle);
        let payer = || roles.iter().position(|device| device.has_scratch_room(len));
        if needs_it && payer().is_none() {
            roles.iter().for_each(|device| _ = device.free_shared_scratch());
        }
        let payer = payer().ok_or_else(|| Error::out_of_memory("the staging memory is taken"))?;
        let [exporter, importer] = roles;
        let (first, second, export) = roles[payer].plain_scratch.while_reserved(len, || {
            let (first, export) = exporter.export(0, len)?;
            Ok((first, importer.attach(0, &export)?, export))
        })?;
        let view = |role: usize, memory| {
            let counted = if role == payer { export.description.size } else { 0 };
            roles[role].plain_scratch.adopt(memory, len, counted)
        };
        Ok(Self { views: [view(0, first)?, view(1, second)?], len })
    }

    /// The buffer as one of its two devices sees it.
    pub(crate) fn view(&self, device: &Device) -> Option<&Lease> {
        self.views.iter().find(|view| Arc::ptr_eq(&view.pool, &device.plain_scratch))
    }

    /// Keeps it for the next copy, unless a limit has been lowered meanwhile. Its work has ended.
    pub(crate) fn keep(self, devices: [&Device; 2]) {
        if Self::len_for(devices) == Some(self.len)
            && devices.iter().all(|device| device.has_scratch_room(0))
        {
            IDLE.get_or_init(Mutex::default).lock().push(self);
        }
    }
}

impl Device {
    fn has_scratch_room(&self, len: usize) -> bool {
        self.plain_scratch.stats().in_use + len <= self.plain_scratch.limit()
    }

    /// Frees the idle buffers that this device sees, and returns whether there were any.
    pub(super) fn free_shared_scratch(&self) -> bool {
        let Some(idle) = IDLE.get() else { return false };
        let freed: Vec<_> = idle.lock().extract_if(.., |it| it.view(self).is_some()).collect();
        !freed.is_empty()
    }
}
