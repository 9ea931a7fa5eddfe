//! A launch that the gate has cleared, and stand-ins for memory that its kernel cannot take.

use std::{borrow::Cow, cell::RefCell};

use super::{ArgumentRange, Body, Launch, host};
use crate::{
    Error, Result,
    access::Piece,
    base::ALIGNMENT,
    driver::{
        Command,
        kernel::{Binding, Temporaries, Usage},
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

/// Each place in its bindings is either cleared by the gate, or in one of its own stand-ins.
pub(super) struct Ready<'a> {
    pub(super) launch: &'a Launch,
    cleared: Cleared<'a>,
    pub(super) bindings: Cow<'a, [Binding]>,
    /// Each with its region, and whether the kernel writes it.
    stand_ins: Vec<(StandIn<'a>, &'a ArgumentRange, bool)>,
}

impl ArgumentRange {
    fn end(&self) -> Endpoint<'static> {
        Endpoint::of_range(&self.allocation, self.range.clone())
    }

    fn copy(&self, cleared: Cleared<'_>, ends: [Endpoint<'_>; 2]) -> Result<()> {
        Transfer::new("launch", ends, Layout::Flat(self.range.len())).run(cleared)
    }
}

impl<'a> Ready<'a> {
    #[inline]
    pub(super) fn new(launch: &'a Launch, cleared: Cleared<'a>) -> Self {
        Self { launch, cleared, bindings: Cow::Borrowed(&launch.bindings), stand_ins: Vec::new() }
    }

    /// Makes the stand-ins, runs each pass to its end, and copies the stand-ins back.
    pub(super) fn run(mut self) -> Result<()> {
        let launch = self.launch;
        if let Body::Device(_) = launch.kernel.body {
            launch.connection().check()?;
            launch.unreachable().try_for_each(|(index, region)| self.stand_in(*index, region))?;
        }
        match &launch.passes {
            Some(passes) => passes.drive(|pass| self.run_pass(pass)),
            None => self.run_pass(0),
        }?;
        let mut written = self.stand_ins.into_iter().filter(|(.., written)| *written);
        written.try_for_each(|(stand_in, region, _)| match stand_in {
            StandIn::Copy(copy) => region.copy(self.cleared, [region.end(), copy.end(0)]),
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

    /// Points the binding at `index` to a new stand-in for its region.
    fn stand_in(&mut self, index: usize, region: &'a ArgumentRange) -> Result<()> {
        let Binding::Memory { place, len, written, usage } = &mut self.bindings.to_mut()[index]
        else {
            unreachable!("only memory has a region");
        };
        let stand_in = if let Usage::Image(_) = usage {
            let copy = Piece::allocate(&region.allocation.domain.sibling(0), *len, ALIGNMENT)?;
            region.copy(self.cleared, [copy.end(0), region.end()])?;
            *place = copy.place(0);
            StandIn::Copy(copy)
        } else {
            let alias = Alias::new(&region.allocation, region.range.clone(), self.cleared)?;
            *place = alias.place;
            StandIn::Alias(alias)
        };
        self.stand_ins.push((stand_in, region, *written));
        Ok(())
    }

    /// Starts one pass on a stream. Any stand-ins that it needs have been made.
    #[inline]
    pub(super) fn record(&self, recorder: &mut Recorder<'_>) -> Result<()> {
        let Body::Device(function) = &self.launch.kernel.body else {
            return Err(Error::unsupported("a closure cannot go on a stream"));
        };
        let (backend, made) =
            (self.launch.connection().driver().backend(), RefCell::new(Temporaries::new()));
        // SAFETY: each place is cleared, or is a stand-in, which `run` keeps until the pass has
        // ended. The caller of `Launch::new` promised the rest.
        let recorded = unsafe {
            recorder.submit(
                Command::Custom(&|target| {
                    function.launch(
                        backend,
                        target,
                        &self.bindings,
                        &self.launch.shape,
                        &mut made.borrow_mut(),
                    )
                }),
                true,
            )
        };
        recorder.hold(made.into_inner().into_iter().map(KeepAlive::from));
        recorded
    }
}
