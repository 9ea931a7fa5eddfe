//! The caller's own host memory, as handles.

use std::{any::Any, ops::Deref, sync::Arc};

use super::adopt;
use crate::{
    Domain, Error, Kind, MemoryHandle, Result,
    device::Link,
    driver::{ALIGNMENT, Command, Memory},
    gate::{self, Access},
    handle::Piece,
    queue::Timeline,
    transfer::{self, Recorder},
};

/// What OpenCL drivers that work in host RAM ask of memory that they are to use in place.
const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

/// Keeps an owner, whose bytes may lie within it, at one address. A `Box` would not do: moving one
/// asserts that no other pointer leads into it.
type Fixed<O> = Vec<O>;

/// An owner that is not moved or called again, so that its bytes stay where they are.
struct Owned {
    owner: Box<dyn Any + Send + Sync>,
    address: usize,
    len: usize,
}

impl Owned {
    fn new(owner: impl AsMut<[u8]> + Send + Sync + 'static) -> Self {
        let mut owner: Fixed<_> = vec![owner];
        let bytes = owner[0].as_mut();
        Self { address: bytes.as_mut_ptr() as usize, len: bytes.len(), owner: Box::new(owner) }
    }

    fn into_handle(self, host: &Domain) -> MemoryHandle {
        // SAFETY: the bytes were borrowed exclusively from an owner that nobody can reach now.
        unsafe { adopt(host, self.address, self.len, self.owner) }
    }
}

/// Host memory that a driver uses in place. The fields are dropped in this order.
struct Registered {
    memory: Memory,
    owned: Owned,
    link: Arc<Link>,
}

impl Registered {
    fn into_handle(self, domain: &Domain) -> MemoryHandle {
        let (place, address, len) = (self.memory.place, self.owned.address, self.owned.len);
        // SAFETY: the driver has made the bytes memory of this domain, and the owner has both.
        unsafe {
            if place.kind != Kind::OpenCl {
                return adopt(domain, address, len, Box::new(Pinned(Some(self))));
            }
            let memory = Memory { place, zeroed: false, owner: Box::new(self) };
            MemoryHandle::from_piece(Piece::adopt(domain, memory, len))
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if self.memory.place.kind == Kind::OpenCl {
            // Only a map obliges the driver to put what it wrote into the owner's bytes.
            let publish = Command::Publish { at: self.memory.place, len: self.owned.len };
            // SAFETY: the buffer is live, and all work on it has ended.
            _ = Recorder::run(&self.link, |recorder| unsafe { recorder.conclude(publish) });
        }
    }
}

/// Unpinning may wait for the whole device, and dropping a handle must not.
struct Pinned(Option<Registered>);

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(registered) = self.0.take() {
            let elsewhere = Timeline::new(&registered.link, false);
            elsewhere.dispose(registered);
            elsewhere.close();
        }
    }
}

impl MemoryHandle {
    /// A host handle over the bytes of `owner`, such as a `Vec<u8>` or a `memmap2::MmapMut`,
    /// without a copy. The owner is dropped after the last piece, and the last work queued on it.
    ///
    /// The bytes keep the alignment that they have, and do not count in [`Domain::stats`].
    /// For bytes that must not be written, see [`ReadOnly`].
    ///
    /// ```
    /// use memdom::MemoryHandle;
    ///
    /// let vec = b"data".to_vec();
    /// let address = vec.as_ptr();
    /// let mut handle = MemoryHandle::from_owner(vec);
    /// handle.write(0, b"l")?;
    /// let vec = handle.into_vec()?;
    /// assert_eq!((&vec[..], vec.as_ptr()), (&b"lata"[..], address));
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + Sync + 'static) -> MemoryHandle {
        Owned::new(owner).into_handle(&Domain::host())
    }

    /// The bytes, once the work queued on them has ended.
    ///
    /// A `Vec<u8>` given to [`MemoryHandle::from_owner`] comes back without a copy, if this is the
    /// only piece of it and starts where it does. Any other handle is copied.
    pub fn into_vec(self) -> Result<Vec<u8>> {
        let piece = self.piece();
        let alone = piece.offset == 0 && !piece.allocation.is_shared();
        if alone && piece.len > 0 && self.domain().kind() == Kind::Host {
            // Pieces that were dropped may have left work in flight on the rest.
            let (own, whole) = (0..piece.len, 0..piece.allocation.capacity);
            let claims = [piece.claim(&own, Access::Read), piece.claim(&whole, Access::Hint)];
            piece.checked("into_vec", || gate::pass(&claims, transfer::zero_now, || Ok(())))?;
            // SAFETY: the only piece has passed the gate, and is dropped next.
            let owner = unsafe { piece.allocation.take_owner::<Fixed<Vec<u8>>>() };
            if let Some(mut vec) = owner.and_then(|mut owner| owner.pop()) {
                vec.truncate(piece.len);
                return Ok(vec);
            }
        }
        self.to_vec()
    }
}

/// A handle that cannot be written. It is a [`MemoryHandle`] to every call that only reads one.
///
/// ```
/// use memdom::{Domain, ReadOnly};
///
/// let source = ReadOnly::from_owner(b"constant");
/// assert_eq!(source.to_domain(&Domain::preferred()?)?.to_vec()?, b"constant");
/// # Ok::<(), memdom::Error>(())
/// ```
///
/// ```compile_fail,E0596
/// let mut source = memdom::ReadOnly::from_owner(b"constant");
/// source.write(0, b"x");
/// ```
#[derive(Debug)]
pub struct ReadOnly(pub(super) MemoryHandle);

impl ReadOnly {
    /// As [`MemoryHandle::from_owner`], for a `memmap2::Mmap`, an `Arc<[u8]>` and the like.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner: Fixed<_> = vec![owner];
        let bytes = owner[0].as_ref();
        let (address, len) = (bytes.as_ptr() as usize, bytes.len());
        // SAFETY: the bytes stay borrowed from the fixed owner, and every write needs a `&mut`
        // handle, which this type never gives.
        Self(unsafe { adopt(&Domain::host(), address, len, Box::new(owner)) })
    }
}

impl From<MemoryHandle> for ReadOnly {
    fn from(handle: MemoryHandle) -> Self {
        Self(handle)
    }
}

impl Deref for ReadOnly {
    type Target = MemoryHandle;

    fn deref(&self) -> &MemoryHandle {
        &self.0
    }
}

/// The result of [`Domain::import`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The bytes, in the domain.
    pub handle: MemoryHandle,
    /// Whether they were copied. If so, the owner has been dropped.
    pub copied: bool,
}

impl Domain {
    /// Brings the bytes of `owner` into this domain: in place where it can, and otherwise by a copy.
    ///
    /// | domain | in place |
    /// |---|---|
    /// | `host` | always |
    /// | `cuda-pinned` | if `cuMemHostRegister` takes the memory |
    /// | `opencl` | by `CL_MEM_USE_HOST_PTR`, if the device works in host RAM and the bytes start on a page; on a GPU their length must be a multiple of 64 too |
    ///
    /// The handle may be written, so a file's map shows the changes at the latest when the handle
    /// and its queued work are gone. Import in place is not subject to [`Domain::set_limit`].
    ///
    /// ```
    /// let pinned = memdom::Domain::preferred()?.pinned();
    /// let imported = pinned.import(vec![7; 1 << 20])?;
    /// println!("{pinned}: copied: {}", imported.copied);
    /// assert_eq!(imported.handle.map(..2)?[..], [7, 7]);
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn import(&self, owner: impl AsMut<[u8]> + Send + Sync + 'static) -> Result<Imported> {
        let owned = Owned::new(owner);
        if self.kind() == Kind::Host {
            return Ok(Imported { handle: owned.into_handle(self), copied: false });
        }
        if let Some(memory) = self.register(&owned).map_err(|error| self.blame("import", error))? {
            let registered = Registered { memory, owned, link: self.device().link.clone() };
            return Ok(Imported { handle: registered.into_handle(self), copied: false });
        }
        let mut handle = self.create_as("import", owned.len, ALIGNMENT)?;
        handle.copy_from(0, &owned.into_handle(&Domain::host()), ..)?;
        Ok(Imported { handle, copied: true })
    }

    /// The driver's view of the bytes in place, unless it has none to give.
    fn register(&self, &Owned { address, len, .. }: &Owned) -> Result<Option<Memory>> {
        let (link, device) = (&self.device().link, self.device().info());
        link.check()?;
        let suits = match self.kind() {
            Kind::OpenCl => {
                device.shares_ram
                    && address.is_multiple_of(PAGE)
                    && (!device.is_gpu || len.is_multiple_of(CACHE_LINE))
            }
            _ => self.info().pinned && device.import_pins,
        };
        if !suits || len == 0 || len > self.info().largest_allocation {
            return Ok(None);
        }
        // SAFETY: `Registered` drops the result before the owner.
        match link.watch(unsafe { link.driver().import(address, len) }) {
            Err(lost @ Error::DeviceLost { .. }) => Err(lost),
            imported => Ok(imported.ok()),
        }
    }
}
