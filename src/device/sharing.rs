//! Making memory that others can attach to, and attaching to theirs.

use super::Device;
use crate::{
    Error, Result,
    base::Memory,
    driver::{Description, Export, Uuid},
};

/// An export whose description is its descriptor's own, or else the driver can tell that it is not.
pub(crate) struct Genuine(Export);

#[cfg(unix)]
impl Genuine {
    /// The export must be as [`Genuine`] says.
    pub(crate) unsafe fn new(export: Export) -> Self {
        Self(export)
    }
}

impl std::ops::Deref for Genuine {
    type Target = Export;

    fn deref(&self) -> &Export {
        &self.0
    }
}

/// The usual text form of a UUID.
pub(crate) fn uuid_text(uuid: Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl Device {
    /// An allocation of its own for a handle, making room if there is none, and whether it is zeroed.
    #[cfg(unix)]
    pub(crate) fn allocate_shared(
        &self,
        slot: usize,
        len: usize,
    ) -> Result<(super::pool::Lease, Genuine, bool)> {
        let super::Slot { info, pool, .. } = &self.slots[slot];
        if !info.exports {
            return Err(Error::unsupported(format!("this {} memory cannot be shared", info.kind)));
        } else if len > info.largest_allocation {
            return Err(Error::too_large(len as u128, info.largest_allocation));
        }
        let allocate = || {
            let (memory, export) = pool.while_reserved(len, || self.export(slot, len))?;
            let (zeroed, size) = (memory.zeroed, export.description.size);
            Ok((pool.adopt(memory, size, size)?, export, zeroed))
        };
        match allocate() {
            Err(Error::OutOfMemory { .. }) => self.make_room(pool, len, allocate),
            made => made,
        }
    }

    pub(super) fn export(&self, slot: usize, len: usize) -> Result<(Memory, Genuine)> {
        let (connection, kind) = (&self.connection, self.slots[slot].info.kind);
        connection.check()?;
        let (memory, mut export) =
            connection.watch(connection.driver().allocate_shared(kind, len.max(1)))?;
        export.description.len = len;
        Ok((memory, Genuine(export)))
    }

    pub(crate) fn attach(&self, slot: usize, export: &Genuine) -> Result<Memory> {
        self.connection.check()?;
        self.check_attachable(slot, export)?;
        let (kind, Description { kind: maker, size, .. }) =
            (self.slots[slot].info.kind, export.description);
        let explain = |error| {
            let Error::Driver { cause, .. } = &error else { return error };
            let reason =
                format!("the driver refused the descriptor as {size} bytes of {maker}: {cause}");
            if maker == kind { Error::invalid(reason) } else { Error::unsupported(reason) }
        };
        self.connection.open()?;
        // SAFETY: the checks have passed, and the export is genuine.
        let attached = unsafe { self.connection.driver().attach(kind, export) };
        self.connection.watch(attached).map_err(explain)
    }

    fn check_attachable(&self, slot: usize, export: &Export) -> Result<()> {
        let (device, info) = (self.info(), &self.slots[slot].info);
        let Description { kind, device_uuid, driver_uuid, size, .. } = export.description;
        let same = |what, theirs: Uuid, ours: Uuid| {
            (theirs == ours).then_some(()).ok_or_else(|| {
                let [theirs, ours] = [theirs, ours].map(uuid_text);
                Error::invalid(format!("the memory is of the {what} {theirs}, and this is {ours}"))
            })
        };
        if !info.attaches.contains(&kind) {
            let reason = format!("this {} device cannot attach {kind} memory", info.kind);
            return Err(Error::unsupported(reason));
        }
        same("device", device_uuid, device.device_uuid.unwrap_or_default())?;
        if kind == info.kind {
            same("driver", driver_uuid, device.driver_uuid)?;
        }
        // A card's descriptor is a device file, whose size only its driver knows.
        #[cfg(unix)]
        if let Ok(stat) = rustix::fs::fstat(&export.descriptor)
            && rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file()
            && let held = stat.st_size.try_into().unwrap_or(usize::MAX)
            && held < size
        {
            let reason = format!("the description claims {size} bytes, of a file of {held}");
            return Err(Error::invalid(reason));
        }
        if size > info.largest_allocation {
            return Err(Error::too_large(size as u128, info.largest_allocation));
        }
        Ok(())
    }
}
