//! Work that does nothing but keep its place in an order.
#![forbid(unsafe_code)]

use std::{ops::Range, sync::Arc};

use super::{Cleared, Work};
use crate::{
    Result,
    access::{Access, Allocation, Claim, Claims, Piece},
    schedule::{Connection, Cost, Placement, Recorder},
};

/// The default has nothing but its dependencies.
#[derive(Default)]
pub(crate) struct Barrier {
    memory: Option<(Arc<Allocation>, Range<usize>)>,
    writable: bool,
}

impl Barrier {
    /// The gate takes this one for foreign work on the piece, before or after it on its stream.
    #[allow(dead_code, reason = "only some backends meet users' streams")]
    pub(crate) fn on(piece: &Piece, writable: bool) -> Self {
        Self { memory: (piece.len > 0).then(|| (piece.allocation.clone(), piece.span())), writable }
    }
}

impl Work for Barrier {
    fn claims(&self) -> Claims<'_> {
        let Some((allocation, range)) = &self.memory else { return Claims::new() };
        // As for a map: a refusal spoils nothing, since nothing was written.
        let accesses = [Access::Read].into_iter().chain(self.writable.then_some(Access::Hint));
        accesses.map(|access| Claim::new(allocation, range.clone(), access)).collect()
    }

    fn placement(&self, connection: &Connection) -> Placement {
        if connection.info().is_host() {
            Placement::Caller
        } else {
            Placement::Stream(Cost::Small, None)
        }
    }

    fn submit(&self, _: Cleared<'_>, _: &mut Recorder<'_>) -> Result<()> {
        Ok(())
    }

    fn run(&self, _: Cleared<'_>) -> Result<()> {
        Ok(())
    }
}
