//! Memory that somebody else allocated, with the proof that a handle may use it.

use std::any::{Any, TypeId};

use scopeguard::guard;

use super::ReadOnly;
use crate::{
    Domain, Error, MemoryHandle, Result,
    access::{Exposure, Piece},
    base::{ALIGNMENT, Memory, Place},
    driver::Command,
    schedule::Recorder,
};

/// Keeps an owner at one address, because its bytes may lie within it. A `Box` would not do: moving
/// one asserts that no other pointer leads into it.
pub(super) type Fixed<O> = Vec<O>;

/// `len` initialised bytes of the domain's kind and device, valid until the owner is dropped. Nobody
/// else writes them while a handle uses them, or reads them while it writes.
pub(super) struct Foreign {
    domain: Domain,
    memory: Memory,
    len: usize,
    pub(super) exposure: Exposure,
}

impl Foreign {
    /// The memory must be as [`Foreign`] says.
    #[cfg(feature = "opencl")]
    pub(super) unsafe fn new(domain: Domain, memory: Memory, len: usize) -> Self {
        Self { domain, memory, len, exposure: Exposure::Private }
    }

    /// The bytes at `address` must be as [`Foreign`] says.
    pub(super) unsafe fn at(
        domain: &Domain,
        address: usize,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::of_range(domain.clone(), (address, len), Box::new(owner))
    }

    fn of_range(
        domain: Domain,
        (address, len): (usize, usize),
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let memory = Memory { place: Place::new(domain.kind(), address), zeroed: false, owner };
        Self { domain, memory, len, exposure: Exposure::Private }
    }

    /// The bytes are borrowed exclusively from an owner that nobody can reach or move afterwards.
    pub(super) fn of_owner<O: AsMut<[u8]> + Send + Sync + 'static>(owner: O) -> Self {
        let is_private =
            [TypeId::of::<Vec<u8>>(), TypeId::of::<Box<[u8]>>()].contains(&TypeId::of::<O>());
        let mut owner: Fixed<_> = vec![owner];
        let bytes = owner[0].as_mut();
        let range = (bytes.as_mut_ptr() as usize, bytes.len());
        let exposure = if is_private { Exposure::Private } else { Exposure::Aliased };
        Self { exposure, ..Self::of_range(Domain::host(), range, Box::new(owner)) }
    }

    /// Undoes [`Foreign::of_owner`].
    pub(super) fn into_owner<O: 'static>(self) -> O {
        let owner = self.memory.owner.downcast::<Fixed<O>>().ok().and_then(|mut owner| owner.pop());
        owner.expect("the owner has the type that it was given with")
    }

    /// Others may read these bytes. Every write needs a `&mut` handle, which `ReadOnly` never gives.
    pub(super) fn read_only(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> ReadOnly {
        let owner: Fixed<_> = vec![owner];
        let bytes = owner[0].as_ref();
        let range = (bytes.as_ptr() as usize, bytes.len());
        Self::of_range(Domain::host(), range, Box::new(owner)).into_handle().into()
    }

    pub(super) fn into_handle(mut self) -> MemoryHandle {
        // Routes and kernels judge alignment by the offset alone.
        let (place, skew) = (self.memory.place, self.memory.place.base % ALIGNMENT);
        self.memory.place = Place { base: place.base - skew, ..place }.add(skew);
        // SAFETY: each constructor makes sure of what `Foreign` says.
        MemoryHandle::from_piece(unsafe {
            Piece::adopt(&self.domain, self.memory, self.len, self.exposure)
        })
    }

    /// Makes host memory into memory of `domain` in place, or gives it back and says why not.
    #[expect(clippy::result_large_err, reason = "the memory comes back")]
    pub(super) fn register(mut self, domain: &Domain) -> Result<Self, (Error, Self)> {
        let (address, len, device) = (self.memory.place.address(), self.len, domain.device());
        if domain.kind() != self.domain.kind() {
            let import = || {
                device.connection.check().and_then(|()| check_import(domain, address, len))?;
                device.releases().keep_pace();
                // SAFETY: `registered` drops the driver's memory before the host's.
                device
                    .connection
                    .watch(unsafe { device.connection.driver().import(address, len, false) })
            };
            let imported = match import() {
                Ok(imported) => imported,
                Err(error) => return Err((error, self)),
            };
            let (place, host) = (imported.place, self.memory);
            let registered = guard(domain.clone(), move |domain| {
                let (device, in_driver) =
                    (domain.device(), domain.device().releases().in_driver.lock());
                if !domain.info().has_addresses {
                    // Only a map obliges the driver to put what it wrote into the owner's bytes.
                    let publish = Command::Publish { at: place, len };
                    // SAFETY: the buffer is live, and all work on it has ended.
                    _ = Recorder::run(&device.connection, |it| unsafe { it.submit(publish, true) });
                }
                drop((imported, in_driver));
                std::mem::forget(device.connection.is_abandoned().then_some(host));
            });
            // A map or an unpinning may wait for the whole device, and dropping a handle must not.
            let owner =
                guard(domain.clone(), move |it| it.device().releases().add(len, registered));
            self.memory = Memory { place, zeroed: false, owner: Box::new(owner) };
        }
        Ok(Self { domain: domain.clone(), ..self })
    }
}

fn check_import(domain: &Domain, address: usize, len: usize) -> Result<()> {
    let largest = domain.info().largest_allocation;
    let needs = match domain.info().imports {
        None => return Err(Error::unsupported("this domain cannot use host memory in place")),
        Some(_) if !(1..=largest).contains(&len) => format!("have from 1 to {largest} bytes"),
        Some([start, _]) if !address.is_multiple_of(start) => {
            format!("start at a multiple of {start}")
        }
        Some([_, unit]) if !len.is_multiple_of(unit) => format!("have a multiple of {unit} bytes"),
        Some(_) => return Ok(()),
    };
    Err(Error::unsupported(format!("to be used in place, the memory must {needs}")))
}
