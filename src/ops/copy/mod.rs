//! Every write, read and copy, of any shape, as one operation.
#![forbid(unsafe_code)]

mod placement;
mod source;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use super::{
    Cleared, Endpoint, Label, Route, Work, direct,
    endpoint::Backing,
    native, peers,
    pipeline::Pipelined,
    plan::Plan,
    region::{Location, RegionCopy},
    route, staged,
};
use crate::{
    Domain, Result,
    access::{Access, Claims, Piece},
    base::leaks,
    cpu::pages,
    device::Tuning,
    layout::{Layout, Role},
    schedule::{Connection, Detach, Placement, Recorder},
};

pub(crate) struct Transfer<'a> {
    operation: &'static str,
    /// By [`Role`]. At least one is a handle's memory.
    ends: [Endpoint<'a>; 2],
    layout: Layout,
    /// Room for the packed source, where a shape may overlap itself.
    pub(crate) via: Option<Box<Piece>>,
    /// The source is the library's own copy of a borrowed one.
    is_detached: bool,
    /// Set once a borrowed source has been read.
    released: Option<Arc<AtomicBool>>,
}

impl<'a> Transfer<'a> {
    /// The layout must lie within both ends, and a shape that may overlap itself needs `via`.
    pub(crate) fn new(operation: &'static str, ends: [Endpoint<'a>; 2], layout: Layout) -> Self {
        assert!(ends[0].fits(&layout, Role::Dst) && ends[1].fits(&layout, Role::Src));
        Self { operation, ends, layout, via: None, is_detached: false, released: None }
    }

    /// Gives a read the destination that it lacked.
    pub(crate) fn aimed_at<'b>(self, destination: Endpoint<'b>) -> Transfer<'b>
    where
        'a: 'b,
    {
        let [_, source] = self.ends;
        Transfer::new(self.operation, [destination, source], self.layout)
    }

    pub(crate) fn len(&self) -> usize {
        self.layout.bytes()
    }

    pub(crate) fn is_flat(&self) -> bool {
        matches!(self.layout, Layout::Flat(_))
    }

    /// The domain of the destination handle, or else of the source.
    pub(crate) fn domain(&self) -> &Domain {
        let handle = self.ends.iter().find(|end| matches!(end.backing, Backing::Handle(_)));
        handle.and_then(Endpoint::domain).expect("a transfer has a handle at one end")
    }

    pub(crate) fn tuning(&self) -> &Tuning {
        &self.domain().device().tuning
    }

    fn locations(&self) -> [Location<'_>; 2] {
        [self.ends[0].location(), self.ends[1].location()]
    }

    fn regions<'b>(&'b self, cleared: Cleared<'b>) -> RegionCopy<'b> {
        RegionCopy::new(self.ends.each_ref().map(|end| end.region(cleared)), self.layout.whole())
    }

    /// The role of the host's end, if the transfer crosses a link, and the plan for it.
    fn across_link(&self) -> Option<(Role, Plan)> {
        let ends = self.locations();
        let host = match ends.map(|end| end.is_resident()) {
            [true, false] => Role::Dst,
            [false, true] => Role::Src,
            _ => return None,
        };
        Some((host, route::plan_for(ends, &self.layout.whole(), peers::are_expected)))
    }

    /// Copiers take small neighbouring pieces, and would all fault on the same huge page.
    fn prefault(&self, copy: &RegionCopy<'_>) {
        let is_fresh = matches!(self.ends[0].backing, Backing::Fresh { .. });
        if is_fresh && copy.len() >= 4 * pages::HUGE_PAGE && self.route() == Route::Staged {
            direct::prefault(copy.ends()[0]);
        }
    }

    fn copy(&self, cleared: Cleared<'_>) -> Result<()> {
        let (copy, tuning) = (self.regions(cleared), self.tuning());
        self.prefault(&copy);
        let Some(via) = self.via.as_ref().map(|via| via.end(0)) else {
            return route::copy(&copy, tuning);
        };
        // Nobody else knows of `via`, so it needs no claim.
        copy.via(via.region(cleared)).iter().try_for_each(|half| route::copy(half, tuning))
    }
}

impl Work for Transfer<'_> {
    fn label(&self) -> Option<Label<'_>> {
        Some(Label { operation: self.operation, domain: self.domain(), bytes: self.len() })
    }

    fn claims(&self) -> Claims<'_> {
        let claim = |role, access| self.ends[role as usize].claim((&self.layout, role), access);
        let mut claims = Claims::new();
        claims.extend(claim(Role::Src, Access::Read));
        claims.extend(claim(Role::Dst, Access::Overwrite));
        claims
    }

    fn route(&self) -> Route {
        route::route(self.locations(), &self.layout.whole())
    }

    fn placement(&self, connection: &Connection) -> Placement {
        self.place(connection)
    }

    fn borrows(&self) -> bool {
        matches!(self.ends[1].backing, Backing::Ram { owner: None, .. })
    }

    fn owns_user_data(&self) -> bool {
        matches!(self.ends[1].backing, Backing::Ram { owner: Some(_), .. })
    }

    fn detach(&mut self, urgency: Detach) -> bool {
        self.copy_source(urgency)
    }

    fn submit(&self, cleared: Cleared<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
        recorder.hold(self.ends.iter().filter_map(Endpoint::owner));
        let copy = self.regions(cleared);
        native::copy(recorder, route::device_of(copy.locations()), &copy)
    }

    fn release_flag(&mut self) -> Option<Arc<AtomicBool>> {
        let gains = self.across_link() == Some((Role::Src, Plan::Staged));
        gains.then(|| self.released.insert(Arc::default()).clone())
    }

    fn pipelined<'a>(&'a self, cleared: Cleared<'a>, has_company: bool) -> Option<Pipelined<'a>> {
        let Some((host, plan)) = self.across_link() else {
            let (copy, tuning) = (self.regions(cleared), self.tuning());
            let is_direct =
                self.via.is_none() && self.locations().iter().all(Location::is_resident);
            let stores = direct::stores_for_copy(&copy, tuning);
            return (has_company && is_direct && !direct::is_shift(&copy))
                .then(|| Pipelined::copy(copy, None, stores, tuning));
        };
        let domain = self.ends[host.other() as usize].domain()?;
        let (tuning, len) = (&domain.device().tuning, self.len());
        // The pipeline would have to drain for a transfer to go another way. That pays only for a
        // large one from pinned memory.
        let is_pinned = self.ends[host as usize].location().is_pinned_for(domain.device());
        let can_join = !tuning.shares_ram && (len <= tuning.detach_up_to || !is_pinned);
        let is_worth_it = match plan {
            Plan::Staged => has_company || len >= tuning.stage_from,
            Plan::Native | Plan::Aperture => has_company && can_join,
            Plan::Direct | Plan::Mapped | Plan::Shared => false,
        };
        let copy = is_worth_it.then(|| self.regions(cleared))?;
        self.prefault(&copy);
        // The next borrowed source comes only once this one has been read.
        let stores = staged::stores_for(&copy, host, has_company && self.released.is_none());
        let mut staged = Pipelined::copy(copy, Some(host.other()), stores, tuning);
        if let Some(released) = &self.released {
            let (move_piece, left) = (staged.move_piece, AtomicUsize::new(len));
            staged.move_piece = Box::new(move |range, room| {
                let (len, moved) = (range.len(), move_piece(range, room));
                if left.fetch_sub(len, Ordering::AcqRel) == len {
                    released.store(true, Ordering::Release);
                }
                moved
            });
        }
        Some(staged)
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        self.copy(cleared).inspect_err(|_| {
            let leaked = self.ends.iter().filter(|end| leaks::contains(end.location().place.id()));
            leaked.for_each(|end| std::mem::forget(end.owner()));
        })
    }
}
