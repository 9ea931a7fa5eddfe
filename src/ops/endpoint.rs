//! The ends of an operation, as it holds them until it runs.

use std::{marker::PhantomData, mem::MaybeUninit, sync::Arc};

use super::{
    Cleared,
    region::{Location, Region, UNBOUNDED},
};
use crate::{
    Domain, Result,
    access::{Access, Allocation, Claim, Piece},
    base::ALIGNMENT,
    cpu::pages,
    device::{Device, pool::Scratch},
    layout::{Layout, Role},
    schedule::{Connection, KeepAlive},
};

#[derive(Clone)]
pub(super) enum Backing {
    Handle(Arc<Allocation>),
    /// RAM at the address `offset`, which can have only `role`. Without an owner it is borrowed.
    Ram {
        role: Role,
        owner: Option<KeepAlive>,
    },
    /// New memory, such as the room in a `Vec`, whose pages may never have been touched.
    Fresh {
        owner: Option<KeepAlive>,
        /// The user's memory cannot be leaked. A new `Vec` is ours until the call returns.
        is_lent: bool,
    },
    /// Pinned memory of the library's own.
    Scratch(Domain, Arc<Scratch>),
    /// A destination that is yet to be made.
    Missing,
}

/// `len` bytes, which live for `'a`.
#[derive(Clone)]
pub(crate) struct Endpoint<'a> {
    pub(super) backing: Backing,
    offset: usize,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl Piece {
    /// The piece from `offset` on.
    pub(crate) fn end(&self, offset: usize) -> Endpoint<'static> {
        Endpoint::new(Backing::Handle(self.allocation.clone()), self.offset, self.len).skip(offset)
    }
}

impl<'a> Endpoint<'a> {
    pub(crate) const MISSING: Self = Self::new(Backing::Missing, 0, UNBOUNDED);

    const fn new(backing: Backing, offset: usize, len: usize) -> Self {
        Self { backing, offset, len, borrow: PhantomData }
    }

    pub(crate) fn of_range(allocation: &Arc<Allocation>, range: std::ops::Range<usize>) -> Self {
        assert!(range.end <= allocation.capacity);
        Self::new(Backing::Handle(allocation.clone()), range.start, range.len())
    }

    pub(crate) fn source(data: &'a [u8]) -> Self {
        Self::new(Backing::Ram { role: Role::Src, owner: None }, data.as_ptr() as usize, data.len())
    }

    /// A source that keeps `data` alive.
    pub(crate) fn owning(data: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(data);
        let Endpoint { offset, len, .. } = Endpoint::source((*owner).as_ref());
        Self::new(Backing::Ram { role: Role::Src, owner: Some(owner) }, offset, len)
    }

    pub(crate) fn destination(out: &'a mut [u8]) -> Self {
        let address = out.as_mut_ptr() as usize;
        Self::new(Backing::Ram { role: Role::Dst, owner: None }, address, out.len())
    }

    pub(crate) fn fresh<T>(room: &'a mut [MaybeUninit<T>]) -> Self {
        let backing = Backing::Fresh { owner: None, is_lent: false };
        Self::new(backing, room.as_mut_ptr() as usize, size_of_val(room))
    }

    /// As [`Endpoint::fresh`], for memory that the user allocated.
    pub(crate) fn fresh_destination(out: &'a mut [MaybeUninit<u8>]) -> Self {
        let backing = Backing::Fresh { owner: None, is_lent: true };
        Self::new(backing, out.as_mut_ptr() as usize, out.len())
    }

    /// RAM that is not one slice. Its layout's offsets count from `address`.
    ///
    /// # Safety
    /// The bytes that the layout names are borrowed for `'a`, exclusively if `role` is `Dst`.
    pub(crate) unsafe fn scattered(address: usize, role: Role) -> Self {
        Self::new(Backing::Ram { role, owner: None }, address, UNBOUNDED)
    }

    /// `len` bytes of new RAM that only its clones know of. They keep `also` alive.
    pub(super) fn temporary(len: usize, also: impl Send + Sync + 'static) -> Result<Self> {
        // The system copies to and from whole cache lines faster.
        let mut vec = pages::reserve::<u8>(len.saturating_add(ALIGNMENT))?;
        let address = (vec.as_mut_ptr() as usize).next_multiple_of(ALIGNMENT);
        let owner = Arc::new((vec, also));
        Ok(Self::new(Backing::Fresh { owner: Some(owner), is_lent: false }, address, len))
    }

    pub(super) fn scratch(domain: Domain, scratch: Scratch) -> Self {
        let len = scratch.len();
        Self::new(Backing::Scratch(domain, Arc::new(scratch)), 0, len)
    }

    /// As [`Endpoint::fresh`], for `len` bytes at `address`.
    ///
    /// # Safety
    /// They are live for as long as `owner` is, and nothing else uses them until the work has ended.
    pub(crate) unsafe fn fresh_in(owner: KeepAlive, address: usize, len: usize) -> Self {
        Self::new(Backing::Fresh { owner: Some(owner), is_lent: false }, address, len)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn skip(mut self, bytes: usize) -> Self {
        self.offset += bytes;
        if self.len != UNBOUNDED {
            self.len = self.len.checked_sub(bytes).expect("the offset was checked");
        }
        self
    }

    /// Whether it can be this end of `layout`.
    pub(super) fn fits(&self, layout: &Layout, role: Role) -> bool {
        !matches!(self.backing, Backing::Ram { role: own, .. } if own != role)
            && (self.len == UNBOUNDED || layout.span(role).end <= self.len)
    }

    pub(crate) fn domain(&self) -> Option<&Domain> {
        match &self.backing {
            Backing::Handle(allocation) => Some(&allocation.domain),
            Backing::Scratch(domain, _) => Some(domain),
            Backing::Ram { .. } | Backing::Fresh { .. } | Backing::Missing => None,
        }
    }

    pub(super) fn location(&self) -> Location<'_> {
        match &self.backing {
            Backing::Handle(of) => Location {
                is_shareable: of.export().is_some(),
                ..Location::new(&of.domain, of.place.add(self.offset))
            },
            Backing::Scratch(domain, scratch) => Location::new(domain, scratch.place()),
            Backing::Ram { owner, .. } => Location::ram(self.offset, owner.is_none()),
            Backing::Fresh { is_lent, .. } => Location::ram(self.offset, *is_lent),
            Backing::Missing => Location::ram(self.offset, false),
        }
    }

    /// The memory, for the operation that claims this end.
    pub(super) fn region<'b>(&'b self, _: Cleared<'b>) -> Region<'b> {
        assert!(!matches!(self.backing, Backing::Missing));
        // SAFETY: the gate has cleared a handle's memory, and keeps it until the work ends. Other
        // memory is borrowed for `'a`, or has an owner that the work holds.
        unsafe { Region::new(self.location(), self.len) }
    }

    /// The memory of an end that is not a handle's, and so needs no gate.
    pub(super) fn own_region(&self) -> Region<'_> {
        assert!(!matches!(self.backing, Backing::Handle(_)));
        self.region(Cleared::GRANTED)
    }

    /// Copies all of a stand-in whose work has ended.
    pub(crate) fn copy_to(&self, fresh: &Endpoint<'_>) {
        super::direct::copy_run([fresh.own_region(), self.own_region()]);
    }

    /// The claim on this end of a layout, unless it is empty or is not a handle's.
    pub(super) fn claim<'b>(
        &'b self,
        (layout, role): (&'b Layout, Role),
        access: Access,
    ) -> Option<Claim<'b>> {
        let Backing::Handle(allocation) = &self.backing else { return None };
        let (span, runs) = (layout.span(role), layout.dense(role).is_none());
        let claim =
            Claim::new(allocation, self.offset + span.start..self.offset + span.end, access);
        (!span.is_empty()).then_some(Claim { runs: runs.then_some((layout, role)), ..claim })
    }

    /// Whether a failure of a stream of `connection` would take this memory with it.
    pub(super) fn belongs_to(&self, connection: &Connection) -> bool {
        self.domain().is_some_and(|domain| std::ptr::eq(&*domain.device().connection, connection))
    }

    /// Whether the driver has an aperture onto this very allocation. The end is not empty.
    pub(super) fn has_aperture(&self) -> bool {
        let Location { device: Device { connection, .. }, place, .. } = self.location();
        // SAFETY: an endpoint's memory lives until its operation has ended.
        connection.check().is_ok() && unsafe { connection.driver().aperture(place) }.is_some()
    }

    /// What must outlive submitted work. The gate sees to a handle's memory.
    pub(super) fn owner(&self) -> Option<KeepAlive> {
        match &self.backing {
            Backing::Handle(_) | Backing::Missing => None,
            Backing::Ram { owner, .. } | Backing::Fresh { owner, .. } => owner.clone(),
            Backing::Scratch(_, scratch) => Some(scratch.clone()),
        }
    }

    /// Calls `work` with the address of `len` bytes that are resident or map freely.
    ///
    /// # Safety
    /// The gate has cleared those bytes for `mode`.
    #[cfg(feature = "mpi")]
    pub(crate) unsafe fn with_address(
        &self,
        len: usize,
        mode: crate::driver::MapMode,
        work: impl FnOnce(*mut u8) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let region = self.region(Cleared::GRANTED);
        let role = if mode == crate::driver::MapMode::Read { Role::Src } else { Role::Dst };
        super::mapped::with_maps([(region, role)], &crate::layout::Window::flat(len), |[region]| {
            work(region.pointer())
        })
    }
}
