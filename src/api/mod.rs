//! The public types. They check arguments once, make an operation of them, and run or queue it.
//!
//! It uses `ops` and the layers below it.

#[cfg(feature = "ndarray")]
pub(crate) mod arrays;
pub(crate) mod domain;
pub(crate) mod handle;
pub(crate) mod kernel;
pub(crate) mod queue;
#[cfg(unix)]
pub(crate) mod sharing;
pub(crate) mod typed;
