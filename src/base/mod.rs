//! Errors, kinds of memory, addresses, locks, and what happens at a fork or an exit.
//!
//! The lowest layer: it uses no other.

pub(crate) mod backoff;
pub(crate) mod error;
pub(crate) mod fork;
pub(crate) mod kind;
pub(crate) mod leaks;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod sync;

pub(crate) use backoff::Backoff;
pub(crate) use fork::NoFork;
pub(crate) use memory::{ALIGNMENT, Memory, Place};
pub(crate) use process::{Generation, PerProcess, Unforked};
pub(crate) use sync::{Condvar, Counted, ForkSafeMutex, Mutex, Tally};
