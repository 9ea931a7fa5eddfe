//! Property tests that prove domains agree byte for byte.

mod injection;
mod required;
mod sandbox;
mod stall;

pub use injection::*;
pub use required::missing_required;
pub use sandbox::Sandbox;
pub use stall::Stall;

pub use crate::device::Tuning;
