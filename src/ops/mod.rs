//! Operations: copies, fills, files and hints. A copy is [planned](plan), and the plan is carried
//! out by the host's cores ([`direct`]), by a driver ([`native`]) or by both ([`staged`]).
//! A [`pipeline`] overlaps the steps of a staged transfer, and the transfers of a queue.
//!
//! It uses `access` and the layers below it.

mod barrier;
mod collect;
mod copy;
mod direct;
mod endpoint;
mod file;
mod fill;
mod gated;
mod hint;
pub(crate) mod launch;
mod lend;
mod mapped;
mod mapping;
mod native;
mod peers;
mod pipeline;
mod plan;
mod probe;
pub(crate) mod profile;
mod region;
mod relay;
mod route;
mod scratch;
pub(crate) mod shared;
mod staged;
mod work;

pub(crate) use barrier::Barrier;
pub(crate) use copy::Transfer;
pub(crate) use endpoint::Endpoint;
pub(crate) use file::{CheckedFile, Conversion, FileSync, FileTransfer};
pub(crate) use fill::{Fill, zero_now, zero_soon};
pub(crate) use hint::{Hint, HintKind};
pub(crate) use lend::Alias;
pub(crate) use mapping::Mapping;
pub use route::Route;
pub(crate) use route::route_between;
pub(crate) use work::{Cleared, Label, Work, run_now};
