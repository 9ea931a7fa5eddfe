//! A launch that the gate has cleared, and stand-ins for memory that its kernel cannot take.

use std::borrow::Cow;

use super::{Body, Launch, host};
use crate::{
    Error, Result,
    access::{Access, Claim, Piece},
    base::ALIGNMENT,
    driver::{
        Command,
        kernel::{Binding, Call, Usage},
    },
    layout::Layout,
    ops::{Alias, Cleared, Endpoint, Transfer, Work},
    schedule::{KeepAlive, Recorder},
};

/// A buffer that the kernel gets in place of an argument's own memory.
enum StandIn<'a> {
    Alias(Alias<'a>),
    /// A copy of an image's pixels, since only a buffer can be copied to an image.
    Copy(Piece),
}

fn end(claim: &Claim<'_>) -> Endpoint<'static> {
    Endpoint::of_range(claim.allocation, claim.range.clone())
}

fn copy(ends: [Endpoint<'_>; 2], cleared: Cleared<'_>) -> Result<()> {
    let layout = Layout::Flat(ends[0].len());
    Transfer::new("launch", ends, layout).run(cleared)
}

/// Each place in its bindings is either cleared by the gate, or in a stand-in that `run` keeps.
pub(super) struct Ready<'a> {
    pub(super) launch: &'a Launch,
    cleared: Cleared<'a>,
    pub(super) bindings: Cow<'a, [Binding]>,
}

impl<'a> Ready<'a> {
    pub(super) fn new(launch: &'a Launch, cleared: Cleared<'a>) -> Self {
        Self { launch, cleared, bindings: Cow::Borrowed(&launch.arguments.0) }
    }

    /// Makes the stand-ins, runs each pass to its end, and copies the stand-ins back.
    pub(super) fn run(mut self) -> Result<()> {
        let (launch, mut stand_ins) = (self.launch, Vec::new());
        if let Body::Device(_) = launch.kernel.body {
            launch.connection().check()?;
            for (index, claim) in launch.unreachable() {
                stand_ins.push((self.stand_in(index, &claim)?, claim));
            }
        }
        match &launch.passes {
            Some(passes) => passes.drive(|pass| self.run_pass(pass)),
            None => self.run_pass(0),
        }?;
        let mut written = stand_ins.into_iter().filter(|(_, claim)| claim.access == Access::Modify);
        written.try_for_each(|(stand_in, claim)| match stand_in {
            StandIn::Copy(pixels) => copy([end(&claim), pixels.end(0)], self.cleared),
            StandIn::Alias(alias) => alias.publish(),
        })
    }

    fn run_pass(&mut self, pass: u32) -> Result<()> {
        for binding in self.bindings.to_mut() {
            if let Binding::Pass(number) = binding {
                *number = pass;
            }
        }
        match &self.launch.kernel.body {
            Body::Host(closure) => host::run(closure, self),
            Body::Device(_) => {
                Recorder::run(self.launch.connection(), |recorder| self.record(recorder))
            }
        }
    }

    /// Points the binding at `index` to a new stand-in for what it claims.
    fn stand_in(&mut self, index: usize, claim: &Claim<'a>) -> Result<StandIn<'a>> {
        let Binding::Memory { place, len, usage, .. } = &mut self.bindings.to_mut()[index] else {
            unreachable!("only memory has a claim");
        };
        if let Usage::Image(_) = usage {
            let pixels = Piece::allocate(&claim.allocation.domain.sibling(0), *len, ALIGNMENT)?;
            *place = pixels.place(0);
            return copy([pixels.end(0), end(claim)], self.cleared).map(|()| StandIn::Copy(pixels));
        }
        let alias = Alias::new(claim.allocation, claim.range.clone(), self.cleared)?;
        *place = alias.place;
        Ok(StandIn::Alias(alias))
    }

    /// Starts one pass on a stream. Any stand-ins that it needs have been made.
    pub(super) fn record(&self, recorder: &mut Recorder<'_>) -> Result<()> {
        let Body::Device(function) = &self.launch.kernel.body else {
            return Err(Error::unsupported("a closure cannot go on a stream"));
        };
        let call = Call::new(&***function, &self.bindings, self.launch.shape);
        // SAFETY: each place is cleared, or is a stand-in, which `run` keeps until the pass has
        // ended. The caller of `Launch::new` promised the rest.
        let recorded = unsafe { recorder.submit(Command::Launch(&call), true) };
        recorder.hold(call.temporaries.into_inner().into_iter().map(KeepAlive::from));
        recorded
    }
}
