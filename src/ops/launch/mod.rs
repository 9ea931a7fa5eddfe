//! Running a user's kernel, as one operation of a queue.

pub(crate) mod host;
mod progress;
mod ready;

use std::sync::Arc;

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

/// The arguments in order, and the allocation of each that is memory.
pub(crate) type Arguments = (SmallVec<[Binding; 8]>, SmallVec<[Option<Arc<Allocation>>; 8]>);

/// A kernel with its arguments, and a grid that is not empty.
pub(crate) struct Launch {
    kernel: Arc<Executable>,
    shape: Shape,
    arguments: Arguments,
    /// Without it there is one pass, which cannot be cancelled.
    passes: Option<Arc<Progress>>,
}

impl Launch {
    /// The conditions of `Queue::launch` must hold, and the grid and the arguments must have passed
    /// the kernel's checks.
    pub(crate) unsafe fn new(
        kernel: Arc<Executable>,
        (shape, arguments): (Shape, Arguments),
        passes: Option<Arc<Progress>>,
    ) -> Self {
        Self { kernel, shape, arguments, passes }
    }

    fn connection(&self) -> &Arc<Connection> {
        &self.kernel.domain.device().connection
    }

    /// The claim of the argument at `index`, unless that is empty or is not memory.
    fn claim(&self, index: usize) -> Option<Claim<'_>> {
        let (bindings, allocations) = &self.arguments;
        let Binding::Memory { len, written, .. } = bindings[index] else { return None };
        let (place, allocation) = bindings[index].place().zip(allocations[index].as_ref())?;
        let start = place.offset - allocation.place.offset;
        let access = if written { Access::Modify } else { Access::Read };
        Some(Claim::new(allocation, start..start + len, access))
    }

    /// The position and the claim of each argument that needs a stand-in.
    fn unreachable(&self) -> impl Iterator<Item = (usize, Claim<'_>)> {
        self.arguments.0.iter().enumerate().filter_map(|(index, binding)| {
            let claim = self.claim(index)?;
            let is_reached = match binding {
                Binding::Memory { usage: Usage::Image(_), place, .. } => {
                    Some(place.kind) == self.kernel.limits.image_memory
                }
                _ => claim.allocation.domain.info().kernel_reach,
            };
            (!is_reached).then_some((index, claim))
        })
    }
}

impl Work for Launch {
    fn label(&self) -> Option<Label<'_>> {
        let bytes =
            self.claims().iter().fold(0, |sum, claim| claim.range.len().saturating_add(sum));
        Some(Label { operation: "launch", domain: &self.kernel.domain, bytes })
    }

    /// A host closure owns what it captures.
    fn owns_user_data(&self) -> bool {
        matches!(self.kernel.body, Body::Host(_))
    }

    fn kernel(&self) -> Option<&str> {
        Some(&self.kernel.signature.name)
    }

    fn claims(&self) -> Claims<'_> {
        // The order does not matter, because neither kind of access cancels pending zeroing.
        (0..self.arguments.0.len()).filter_map(|index| self.claim(index)).collect()
    }

    fn route(&self) -> Route {
        if let Body::Host(_) = self.kernel.body { Route::Direct } else { Route::Native }
    }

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

    fn submit(&self, cleared: Cleared<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
        Ready::new(self, cleared).record(recorder)
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        Ready::new(self, cleared).run()
    }
}
