//! Streams, fences, timelines and their workers: the order in which work runs, and its end.
//!
//! It knows work only as a [`Task`], and nothing of transfers or handles. It uses `base`, `cpu`
//! and `driver`.

mod callbacks;
mod chunks;
mod connection;
mod deadlock;
mod dropped;
mod event;
pub(crate) mod exit;
mod fence;
mod group;
mod point;
mod recorder;
mod stream;
mod submission;
mod submit;
mod task;
mod threads;
mod timeline;
mod timing;
mod wait;
mod worker;

pub(crate) use chunks::Chunks;
pub(crate) use connection::{Connection, DriverMap};
pub(crate) use deadlock::{as_job, current_job};
pub use event::{Event, EventFuture};
use fence::{Fence, WaitPolicy};
pub(crate) use group::JobGroup;
pub(crate) use point::{BlockingCall, Dependencies, SyncPoint};
pub(crate) use recorder::{Recorder, Reserved};
use stream::Stream;
pub(crate) use task::{Cost, Detach, Placement, Task};
pub(crate) use timeline::Timeline;
pub(crate) use timing::OnEnd;
pub use timing::Times;

pub(crate) use crate::driver::KeepAlive;
