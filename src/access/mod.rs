//! An allocation, the pieces of it that handles own, and the gate that every access passes: work in
//! flight, deferred zeroing, failed writes and open maps.
//!
//! It uses `device`, `schedule` and the layers below them.

mod allocation;
pub(crate) mod gate;
pub(crate) mod piece;
mod quick;
mod spoiled;
mod state;
mod tracker;

pub(crate) use allocation::{Allocation, Exposure, MapShare};
pub(crate) use gate::{Access, Claim, Claims, Loan, Zero};
pub(crate) use piece::Piece;

pub(crate) use crate::schedule::Dependencies;
