//! The gate that every access passes. It alone settles work in flight, deferred zeroing, open
//! maps and deferred errors.
//!
//! Rust's borrows already order the *calls* on one handle, so a blocking call only has to wait for
//! queued work. It is recorded as work in flight only where pieces share an allocation that counts
//! as one range.

#![forbid(unsafe_code)]

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{Allocation, Dependencies};
use crate::{
    DriverCode, Error, Result,
    base::{Mutex, leaks},
    device::discover,
    layout::{Layout, Role},
    schedule::{BlockingCall, SyncPoint, Timeline},
};

/// What an operation does to a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Writes every byte, and reads none.
    Overwrite,
    /// Deferred zeroing. It logically precedes every write, so it heals none that has failed.
    Zero,
    /// May read and write any byte.
    Modify,
    /// Changes no byte, but needs the range to itself.
    Hint,
}

impl Access {
    pub(super) fn is_exclusive(self) -> bool {
        self != Access::Read
    }

    fn reads(self) -> bool {
        matches!(self, Access::Read | Access::Modify)
    }

    pub(crate) fn writes(self) -> bool {
        !matches!(self, Access::Read | Access::Hint)
    }
}

/// The bytes of an allocation that an operation uses. There is at least one.
pub(crate) struct Claim<'a> {
    pub(crate) allocation: &'a Arc<Allocation>,
    /// The bounding range, which decides the order of operations.
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    /// Where a rect or a batch leaves gaps in the range: its layout, and which end of it this is.
    pub(crate) runs: Option<(&'a Layout, Role)>,
}

impl<'a> Claim<'a> {
    pub(crate) fn new(
        allocation: &'a Arc<Allocation>,
        range: Range<usize>,
        access: Access,
    ) -> Self {
        Self { allocation, range, access, runs: None }
    }

    /// Visits exactly the bytes that the operation names.
    pub(super) fn for_each_range(&self, mut visit: impl FnMut(Range<usize>)) {
        let Some((layout, role)) = self.runs else { return visit(self.range.clone()) };
        let origin = self.range.start - layout.span(role).start;
        layout.whole().for_each_run(|at, len| {
            let start = origin + at[role as usize];
            visit(start..start + len);
        });
    }
}

/// A range on which a foreign stream may be given work for as long as a guard borrows the handle.
#[derive(Clone)]
pub(crate) struct Loan {
    pub(crate) range: Range<usize>,
    pub(crate) writable: bool,
    /// The timeline that has adopted the stream.
    pub(crate) timeline: Arc<Timeline>,
}

impl Loan {
    pub(super) fn is(&self, other: &Loan) -> bool {
        (&self.range, self.writable) == (&other.range, other.writable)
            && Arc::ptr_eq(&self.timeline, &other.timeline)
    }

    /// The borrow rules out such a claim, unless the guard was forgotten.
    pub(super) fn conflicts_with(&self, claim: &Claim<'_>) -> bool {
        let overlaps = self.range.start < claim.range.end && claim.range.start < self.range.end;
        overlaps && (self.writable || claim.access.is_exclusive())
    }
}

/// An operation's claims. Those that read come first, so that an overwrite of the same bytes does
/// not cancel their zeroing.
pub(crate) type Claims<'a> = SmallVec<[Claim<'a>; 4]>;

/// Zeroes a range that nothing has touched yet, at once or by work that the result stands for.
pub(crate) type Zero = fn(&Arc<Allocation>, Range<usize>) -> Result<Option<SyncPoint>>;

/// Held while entering allocations that two threads may claim in opposite orders.
static SHARED_RANGES: Mutex<()> = Mutex::new(());

fn takes_turns(claims: &[Claim<'_>]) -> bool {
    claims.iter().any(|claim| claim.allocation.takes_turns())
}

/// Whether the devices can still be called. If not, nothing has changed.
pub(crate) fn check_devices(claims: &[Claim<'_>]) -> Result<()> {
    if crate::base::process::is_fast_path_open() {
        return Ok(());
    }
    claims.iter().try_for_each(|Claim { allocation, access, .. }| {
        allocation.domain.device().connection.check()?;
        if access.is_exclusive() && leaks::contains(allocation.place.id()) {
            let (call, name) = ("a wait for work on this memory", "no answer");
            return Err(Error::lost(DriverCode { call, name, code: 0 }));
        }
        Ok(())
    })
}

/// Records the work that `point` stands for, and adds what it must wait for to `after`. Even on an
/// error, the work must wait for those, and then have its outcome [noted](note_outcome).
pub(crate) fn enter(
    claims: &[Claim<'_>],
    point: &SyncPoint,
    zero: Zero,
    after: &mut Dependencies,
) -> Result<()> {
    // The gate queues its own zeroing under the allocation's lock, and records that itself.
    if claims.iter().any(|claim| claim.access == Access::Zero) {
        return Ok(());
    }
    let _together = takes_turns(claims).then(|| SHARED_RANGES.lock());
    let admit = |claim: &Claim<'_>| claim.allocation.admit(claim, Some(point), zero, after);
    claims.iter().map(admit).fold(Ok(()), Result::and)
}

/// Runs `work` on this thread, once the claims are free.
pub(crate) fn pass<T>(
    claims: &[Claim<'_>],
    zero: Zero,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    check_devices(claims)?;
    let unsettled = || claims.iter().filter(|claim| !claim.allocation.is_settled());
    if unsettled().next().is_none() {
        return carry_out(claims, Ok(()), work);
    }
    // The wait comes first, so that a wait which is refused changes nothing.
    let mut after = Dependencies::new();
    unsettled().for_each(|claim| claim.allocation.conflicts(claim, &mut after));
    after.drain(..).try_for_each(|earlier| earlier.wait())?;

    if takes_turns(claims) {
        let call = BlockingCall::new(&discover::host().connection);
        let admitted = enter(claims, call.point(), zero, &mut after);
        return carry_out(claims, admitted.and(call.wait_for(&after)), work);
    }
    let prepare = |claim: &Claim<'_>| claim.allocation.admit(claim, None, zero, &mut after);
    let prepared = unsettled().map(prepare).fold(Ok(()), Result::and);
    carry_out(claims, prepared.and(after.iter().try_for_each(SyncPoint::wait)), work)
}

/// Does `work`, whose dependencies have ended, unless what it reads is spoiled.
fn carry_out<T>(
    claims: &[Claim<'_>],
    admitted: Result<()>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    note_outcome(claims, admitted.and_then(|()| check_usable(claims)).and_then(|()| work()))
}

/// A failure spoils what the work was to write, and a success heals what it overwrites.
pub(crate) fn note_outcome<T>(claims: &[Claim<'_>], outcome: Result<T>) -> Result<T> {
    for claim @ Claim { allocation, access, .. } in claims {
        match &outcome {
            Err(error) if access.writes() => allocation.spoil_claim(claim, error),
            Ok(_) if *access == Access::Overwrite => allocation.heal(claim),
            _ => {}
        }
    }
    outcome
}

/// Fails if a device cannot be called, or if what the claims read is spoiled.
pub(crate) fn check_usable(claims: &[Claim<'_>]) -> Result<()> {
    let mut reads = claims.iter().filter(|claim| claim.access.reads());
    check_devices(claims)?;
    reads.try_for_each(|claim| claim.allocation.check_unspoiled(claim))
}
