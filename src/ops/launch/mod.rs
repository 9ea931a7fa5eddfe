//! Running a user's kernel, as one operation of a queue.

pub(crate) mod host;
mod progress;
mod ready;

use std::{ops::Range, sync::Arc};

pub(crate) use progress::Progress;
use ready::Ready;
use smallvec::SmallVec;

use super::{Cleared, Label, Work};
use crate::{
    Domain, Result, Route,
    access::{Access, Allocation, Claim, Claims},
    base::Unforked,
    driver::kernel::{Binding, Function, Limits, Shape, Signature, Usage},
    schedule::{Connection, Cost, Placement, Recorder},
};

/// A kernel that is ready to run.
pub(crate) struct Executable {
    pub(crate) body: Body,
    pub(crate) signature: Signature,
    pub(crate) limits: Limits,
    pub(crate) domain: Domain,
}

pub(crate) enum Body {
    Host(host::Closure),
    Device(Unforked<dyn Function>),
}

/// The bytes of an allocation that an argument refers to.
pub(crate) struct ArgumentRange {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) range: Range<usize>,
}

/// A kernel with its grid and arguments. The grid is not empty once it is queued.
pub(crate) struct Launch {
    kernel: Arc<Executable>,
    pub(crate) shape: Shape,
    pub(crate) bindings: SmallVec<[Binding; 8]>,
    /// Those that are not empty, each with the position of its binding.
    regions: SmallVec<[(usize, ArgumentRange); 6]>,
    bytes: usize,
    /// Without it there is one pass, which cannot be cancelled.
    passes: Option<Arc<Progress>>,
}

impl Launch {
    /// The conditions of `Queue::launch` must hold for the arguments that are then bound, and
    /// those must pass the kernel's checks before the launch is queued.
    #[inline]
    pub(crate) unsafe fn new(
        kernel: &Arc<Executable>,
        shape: Shape,
        passes: Option<Arc<Progress>>,
    ) -> Self {
        let (bindings, regions) = Default::default();
        Self { kernel: kernel.clone(), shape, bindings, regions, bytes: 0, passes }
    }

    /// Adds the next argument.
    #[inline]
    pub(crate) fn bind(&mut self, binding: Binding, region: Option<ArgumentRange>) {
        if let Some(region) = region.filter(|region| !region.range.is_empty()) {
            self.bytes = self.bytes.saturating_add(region.range.len());
            self.regions.push((self.bindings.len(), region));
        }
        self.bindings.push(binding);
    }

    #[inline]
    fn connection(&self) -> &Arc<Connection> {
        &self.kernel.domain.device().connection
    }

    /// The regions that need a stand-in.
    #[inline]
    fn unreachable(&self) -> impl Iterator<Item = &(usize, ArgumentRange)> {
        self.regions.iter().filter(|(index, region)| match self.bindings[*index] {
            Binding::Memory { usage: Usage::Image(_), place, .. } => {
                Some(place.kind) != self.kernel.limits.image_memory
            }
            _ => !region.allocation.domain.info().kernel_reach,
        })
    }
}

impl Work for Launch {
    fn label(&self) -> Option<Label<'_>> {
        Some(Label { operation: "launch", domain: &self.kernel.domain, bytes: self.bytes })
    }

    /// A host closure owns what it captures.
    fn owns_user_data(&self) -> bool {
        matches!(self.kernel.body, Body::Host(_))
    }

    fn kernel(&self) -> Option<&str> {
        Some(&self.kernel.signature.name)
    }

    #[inline]
    fn claims(&self) -> Claims<'_> {
        let mut claims = Claims::new();
        // The order does not matter, because neither kind of access cancels pending zeroing.
        for (index, ArgumentRange { allocation, range }) in &self.regions {
            let written = matches!(self.bindings[*index], Binding::Memory { written: true, .. });
            let access = if written { Access::Modify } else { Access::Read };
            claims.push(Claim::new(allocation, range.clone(), access));
        }
        claims
    }

    fn route(&self) -> Route {
        if let Body::Host(_) = self.kernel.body { Route::Direct } else { Route::Native }
    }

    #[inline]
    fn placement(&self, connection: &Connection) -> Placement {
        // Making a stand-in may copy its bytes, so the worker must first wait for earlier work.
        let on_stream = matches!(self.kernel.body, Body::Device(_))
            && std::ptr::eq(connection, &**self.connection())
            && self.passes.is_none()
            && self.unreachable().next().is_none();
        // A fence costs about as much as a small launch, so small ones share theirs.
        let is_small = self.shape.count() <= self.kernel.domain.device().tuning.small_up_to;
        let cost = if is_small { Cost::Small } else { Cost::Large };
        if on_stream { Placement::Stream(cost, None) } else { Placement::Worker }
    }

    #[inline]
    fn submit(&self, cleared: Cleared<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
        Ready::new(self, cleared).record(recorder)
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        Ready::new(self, cleared).run()
    }
}
