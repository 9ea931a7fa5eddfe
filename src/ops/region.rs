//! Memory that an operation may use, as types. Only `unsafe` code can make a [`Region`], so the
//! routes that take one are safe, down to the copy or the driver call that trusts it.

use std::ops::{Deref, Range};

use crate::{
    Domain, Kind,
    base::Place,
    device::{Device, discover},
    driver::{HostAccess, KindInfo},
    layout::{Role, Window},
};

/// A place, with what is known about its memory. It gives no right to touch that.
#[derive(Clone, Copy)]
pub(super) struct Location<'a> {
    pub(super) place: Place,
    pub(super) device: &'a Device,
    pub(super) info: &'a KindInfo,
    /// It is RAM that somebody takes back when the call returns.
    pub(super) is_lent: bool,
    /// See [`Allocation::export`](crate::access::Allocation::export).
    pub(super) is_shareable: bool,
}

impl<'a> Location<'a> {
    pub(super) fn new(domain: &'a Domain, place: Place) -> Self {
        Self::in_slot(domain.device(), domain.slot, place)
    }

    pub(super) fn ram(address: usize, is_lent: bool) -> Self {
        Self { is_lent, ..Self::in_slot(discover::host(), 0, Place::new(Kind::Host, address)) }
    }

    pub(super) fn in_slot(device: &'a Device, slot: usize, place: Place) -> Self {
        Self { place, device, info: &device.slots[slot].info, is_lent: false, is_shareable: false }
    }

    /// Whether the host's cores are the fastest way to move it.
    pub(super) fn is_resident(&self) -> bool {
        self.info.host == HostAccess::Resident
    }

    /// Whether a map gives the memory itself, not a copy.
    pub(super) fn maps_freely(&self) -> bool {
        self.info.host == HostAccess::Mappable
            && self.device.tuning.shares_ram
            && !self.is_shareable
    }

    /// Whether the copy engine of `device` uses it in place.
    pub(super) fn is_pinned_for(&self, device: &Device) -> bool {
        self.info.pinned && (self.device.is(device) || self.device.info().pins_for(device.info()))
    }

    pub(super) fn is_reached_by_kernels_of(&self, device: &Device) -> bool {
        self.info.kernel_reach && self.device.is(device)
    }

    /// The place as the driver of `device` should be told it. Others' host memory is just RAM.
    pub(super) fn place_for(&self, device: &Device) -> Place {
        match self.is_resident() && !self.device.is(device) {
            true => Place::new(Kind::Host, self.place.address()),
            false => self.place,
        }
    }

    /// How far after `other` this starts, if they may be parts of one allocation.
    pub(super) fn distance_from(&self, other: &Location<'_>) -> Option<isize> {
        let same = self.place.id() == other.place.id() && self.place.kind == other.place.kind;
        (same && self.device.is(other.device))
            .then(|| self.place.offset.wrapping_sub(other.place.offset).cast_signed())
    }
}

/// Bytes that one operation may use. It hands no two threads the same part to write.
#[derive(Clone, Copy)]
pub(super) struct Region<'a> {
    at: Location<'a>,
    len: usize,
}

/// The length of a region that is scattered over the caller's memory, and so has no bounds.
pub(super) const UNBOUNDED: usize = usize::MAX;

impl<'a> Region<'a> {
    /// # Safety
    /// The bytes are live for `'a`, and until any work that is submitted on them has ended. Nothing
    /// else writes them meanwhile, or reads those that the operation writes. If `len` is
    /// [`UNBOUNDED`], that holds for the bytes which the operation's layout names.
    pub(super) unsafe fn new(at: Location<'a>, len: usize) -> Self {
        Self { at, len }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { len: range.len(), ..self.skip(range.start) }
    }

    pub(super) fn skip(mut self, bytes: usize) -> Self {
        self.at.place = self.at.place.add(bytes);
        if self.len != UNBOUNDED {
            self.len = self.len.checked_sub(bytes).expect("the offset is within the region");
        }
        self
    }

    /// Whether `len` bytes from `place` lie within it. The place may name it by its address alone.
    pub(super) fn contains(&self, place: Place, len: usize) -> bool {
        let start = place.address().wrapping_sub(self.place.address());
        (place.object == self.place.object || (place.object == 0 && self.place.base != 0))
            && (self.len == UNBOUNDED || (start <= self.len && len <= self.len - start))
    }

    /// Bounds the bytes that `window` names in it, as the end that has `role`.
    pub(super) fn span(&self, window: &Window<'_>, role: Role) -> Span {
        let object = if self.place.base == 0 { self.place.object } else { 0 };
        if self.len == UNBOUNDED && window.dense(role).is_none() {
            return Span { object, range: 0..usize::MAX };
        }
        let (first, span) = (self.place.address(), window.span(role));
        Span { object, range: first + span.start..first + span.end }
    }

    /// The bytes of a resident region.
    pub(super) fn pointer(&self) -> *mut u8 {
        assert!(self.is_resident());
        self.place.pointer()
    }
}

impl<'a> Deref for Region<'a> {
    type Target = Location<'a>;

    fn deref(&self) -> &Location<'a> {
        &self.at
    }
}

/// A range of addresses, or of offsets into a driver's object. The default is empty.
#[derive(Default)]
pub(super) struct Span {
    object: usize,
    pub(super) range: Range<usize>,
}

impl Span {
    pub(super) fn meets(&self, Self { object, range }: &Self) -> bool {
        self.object == *object && self.range.start < range.end && range.start < self.range.end
    }
}

/// A copy whose window lies within both regions. Only a flat one may overlap itself.
#[derive(Clone)]
pub(super) struct RegionCopy<'a> {
    /// By [`Role`]. Those of a flat copy start at its first byte.
    ends: [Region<'a>; 2],
    window: Window<'a>,
}

impl<'a> RegionCopy<'a> {
    pub(super) fn new(ends: [Region<'a>; 2], window: Window<'a>) -> Self {
        if let Some([to, from]) = window.as_run() {
            return Self::run([ends[0].skip(to), ends[1].skip(from)], window.len());
        }
        let fits = |role| {
            let len = ends[role as usize].len();
            len == UNBOUNDED || len >= window.span(role).end
        };
        assert!(fits(Role::Dst) && fits(Role::Src));
        Self { ends, window }
    }

    /// A flat copy of the first `len` bytes.
    pub(super) fn run(ends: [Region<'a>; 2], len: usize) -> Self {
        Self { ends: ends.map(|end| end.slice(0..len)), window: Window::flat(len) }
    }

    pub(super) fn ends(&self) -> [Region<'a>; 2] {
        self.ends
    }

    pub(super) fn locations(&self) -> [Location<'a>; 2] {
        self.ends.map(|end| end.at)
    }

    pub(super) fn window(&self) -> &Window<'a> {
        &self.window
    }

    pub(super) fn len(&self) -> usize {
        self.window.len()
    }

    /// How far after the source the destination starts, if this is flat and overlaps itself.
    pub(super) fn overlap(&self) -> Option<isize> {
        let distance = self.ends[0].distance_from(&self.ends[1]);
        distance.filter(|distance| self.window.is_flat() && distance.unsigned_abs() < self.len())
    }

    /// A range of the packed order.
    pub(super) fn part(&self, within: Range<usize>) -> Self {
        let (window, [to, from]) = self.window.part(within);
        Self::new([self.ends[0].skip(to), self.ends[1].skip(from)], window)
    }

    /// A copy between `room`, in which the bytes lie packed, and the end of `window` that has `role`.
    pub(super) fn packed(
        room: Region<'a>,
        (end, role): (Region<'a>, Role),
        window: &Window<'a>,
    ) -> Self {
        match window.dense(role) {
            Some(start) => Self::run(role.pair(end.skip(start), room), window.len()),
            None => Self::new(role.pair(end, room), window.packing(role.other())),
        }
    }

    /// The copy with `room` in place of one end.
    pub(super) fn replacing(&self, role: Role, room: Region<'a>) -> Self {
        Self::packed(room, (self.ends[role.other() as usize], role.other()), &self.window)
    }

    /// The two halves of the copy by way of `room`, in order.
    pub(super) fn via(&self, room: Region<'a>) -> [Self; 2] {
        [self.replacing(Role::Dst, room), self.replacing(Role::Src, room)]
    }

    /// Gives `each` the runs as flat copies, up to its first error.
    pub(super) fn try_for_each_run<E>(
        &self,
        mut each: impl FnMut(&Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut outcome = Ok(());
        self.window.for_each_run(|[to, from], len| {
            if outcome.is_ok() {
                outcome = each(&Self::run([self.ends[0].skip(to), self.ends[1].skip(from)], len));
            }
        });
        outcome
    }
}
