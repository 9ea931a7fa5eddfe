//! One allocation, held by several APIs or processes.

mod description;
mod shared;
mod socket;

use std::sync::Arc;

pub use shared::Shared;

use crate::{
    Domain, Error, MemoryHandle, Result,
    access::{Access, Exposure, Piece, gate},
    base::Memory,
    device::{Genuine, pool::Lease},
    driver::{Description, Export},
    ops::zero_now,
};

/// The right to a handle over `len` bytes of a domain's memory, which others use only as
/// [`MemoryHandle::share`] allows.
struct Holder<'a> {
    domain: &'a Domain,
    memory: Arc<Lease>,
    len: usize,
    export: Arc<Genuine>,
}

impl<'a> Holder<'a> {
    fn create(domain: &'a Domain, len: usize) -> Result<Self> {
        let (memory, export, zeroed) = domain.device().allocate_shared(domain.slot, len)?;
        let (size, memory, export) = (export.description.size, Arc::new(memory), Arc::new(export));
        if !zeroed {
            // Other holders can reach the padding too.
            let whole = Self { domain, memory: memory.clone(), len: size, export: export.clone() };
            zero_now(&whole.into_handle().piece().allocation, 0..size)?;
        }
        Ok(Self { domain, memory, len, export })
    }

    /// The conditions of [`MemoryHandle::share`] must hold.
    unsafe fn attach(domain: &'a Domain, export: Arc<Genuine>, is_counted: bool) -> Result<Self> {
        let Description { len, size, .. } = export.description;
        let memory = domain.device().attach(domain.slot, &export)?;
        let memory = domain.slot().pool.adopt(memory, size, if is_counted { size } else { 0 })?;
        Ok(Self { domain, memory: Arc::new(memory), len, export })
    }

    fn into_handle(self) -> MemoryHandle {
        let Self { domain, memory, len, export } = self;
        let memory = Memory { place: memory.place(), zeroed: false, owner: Box::new(memory) };
        // SAFETY: each constructor makes sure of what `Holder` says.
        MemoryHandle::from_piece(unsafe {
            Piece::adopt(domain, memory, len, Exposure::Exported(export))
        })
    }
}

impl Domain {
    /// `len` bytes that read as zeros, and that can be [shared](MemoryHandle::share).
    ///
    /// It works in `host` on Linux, in `cuda` and in Vulkan's kinds, as
    /// [`Capabilities::shareable`](crate::Capabilities::shareable) says. Elsewhere it is
    /// `Unsupported`.
    ///
    /// The memory is an allocation of its own, which is zeroed at once and never recycled, so this
    /// is much slower than [`Domain::create`]. CUDA rounds it up to 2 MiB, and the handle keeps a
    /// file descriptor or two open. Put many small things in one.
    pub fn create_shared(&self, len: usize) -> Result<MemoryHandle> {
        let handle = Holder::create(self, len).map(Holder::into_handle);
        handle.map_err(|error| error.at("create_shared", self.name(), Some(len)))
    }

    /// A handle over shared memory, without a copy. The memory may come from another API of this
    /// device, or from another process. [`Shared::domain`] finds the device.
    ///
    /// Memory of a kind that is not in [`Capabilities::attaches`](crate::Capabilities::attaches), or
    /// that another API's driver refuses, is `Unsupported`. Memory of another device or driver, or
    /// a description that claims more than its descriptor holds, is `InvalidArgument`. The bytes do
    /// not count in [`Domain::stats`].
    ///
    /// # Safety
    ///
    /// 1. The conditions of [`MemoryHandle::share`] hold.
    /// 2. If `shared` is of a device's memory, its descriptor and its description come from one
    ///    call of `share`. Drivers need not notice a pair that does not.
    pub unsafe fn attach(&self, shared: Shared) -> Result<MemoryHandle> {
        let len = shared.len();
        // SAFETY: the caller's conditions.
        unsafe { Holder::attach(self, Arc::new(Genuine::new(shared.0)), false) }
            .map(Holder::into_handle)
            .map_err(|error| error.at("attach", self.name(), Some(len)))
    }
}

impl MemoryHandle {
    /// What another API or process needs to [attach](Domain::attach) to these bytes. It waits for
    /// the handle's queued work.
    ///
    /// The handle must come from [`Domain::create_shared`] or [`Domain::attach`]. Any other is
    /// `InvalidArgument`, as is one that is split, resized or spoiled. The memory lives until its
    /// last holder lets go, even if its maker is killed.
    ///
    /// # Safety
    ///
    /// The library orders the work of one handle, and knows nothing of other holders.
    ///
    /// 1. While one holder has a call, a guard or queued work on some bytes, no other writes them,
    ///    nor reads them if it writes.
    /// 2. If any holder is in `opencl` or in one of Vulkan's kinds, holders take turns at the whole
    ///    allocation, also to read it.
    ///
    /// ```
    /// # #[cfg(target_os = "linux")] {
    /// let host = memdom::Domain::host();
    /// let mut first = host.create_shared(4)?;
    /// // SAFETY: the two handles are used in turns.
    /// let second = unsafe { host.attach(first.share()?) }?;
    /// first.write(0, b"both")?;
    /// assert_eq!(second.to_vec()?, b"both");
    /// # }
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub unsafe fn share(&mut self) -> Result<Shared> {
        let shared = self.settled_export().and_then(|export| {
            let descriptor = export.descriptor.try_clone().map_err(Error::io)?;
            Ok(Shared(Export { descriptor, description: export.description }))
        });
        shared.map_err(|error| self.domain().with_site("share", error))
    }

    /// Moves shareable memory to `domain` without a copy, and returns whether that could be done.
    pub(crate) fn move_by_attaching(&mut self, domain: &Domain) -> bool {
        // SAFETY: the new handle takes this one's place, so the holders and their turns are as
        // they were.
        let attach = |export| unsafe { Holder::attach(domain, export, true) };
        self.piece().allocation.export().is_some()
            && self.settled_export().and_then(attach).map(|it| *self = it.into_handle()).is_ok()
    }

    /// The export of a whole and unspoiled handle, once its queued work has ended.
    fn settled_export(&mut self) -> Result<Arc<Genuine>> {
        let piece = self.piece_mut();
        let Some(export) = piece.allocation.export().cloned() else {
            return Err(Error::invalid("only memory from `create_shared` can be shared"));
        };
        if piece.allocation.is_split() || piece.len != piece.allocation.capacity {
            return Err(Error::invalid("a handle that is split or shrunk cannot be shared"));
        }
        piece.domain().device().connection.check()?;
        if piece.len > 0 {
            let pass =
                |access| gate::pass(&[piece.claim(&(0..piece.len), access)], zero_now, || Ok(()));
            pass(Access::Hint)?;
            pass(Access::Read).map_err(|error| {
                Error::invalid(format!("a spoiled handle cannot be shared ({error})"))
            })?;
        }
        Ok(export)
    }
}
