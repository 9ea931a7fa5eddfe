//! Moving bytes: choosing a route, and each of the routes.
//!
//! Unless it says more, an `unsafe` function here requires what [`Work`](crate::work::Work) does:
//! its places are live for the ranges given, and nothing else writes them, or reads those that it
//! writes, until its work ends.

mod copy;
pub(crate) mod crew;
mod direct;
mod end;
mod file;
mod fill;
mod hint;
pub(crate) mod layout;
mod native;
mod recorder;
mod route;
mod staged;

pub(crate) use copy::Transfer;
pub(crate) use direct::prefault;
pub(crate) use end::End;
pub(crate) use file::{Direction, FileTransfer};
pub(crate) use fill::{Fill, zero_now, zero_soon};
pub(crate) use hint::{Hint, HintKind};
pub(crate) use native::Bounce;
pub(crate) use recorder::{AllHeld, Held, Recorder};
pub use route::Route;
pub(crate) use route::route_between;
pub(crate) use staged::UploadTrials;
