//! cudarc's streams and events, as queues and events of ours.

use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use super::{check_context, within};
use crate::{
    Domain, Error, Event, Queue, Result,
    backends::cuda::{
        Context,
        foreign::{Exchange, LEGACY_STREAM, translate},
    },
    base::{Mutex, PerProcess},
    driver::RawStream,
    ops::Barrier,
    schedule::{Connection, Dependencies, Timeline},
};

/// A live stream of a domain's context.
pub(in crate::interop) struct Stream<'a> {
    connection: Arc<Connection>,
    context: Context,
    /// `None` for the legacy stream, which lives as long as its context.
    theirs: Option<&'a Arc<CudaStream>>,
}

impl<'a> Stream<'a> {
    /// Refuses a stream of another context, and one that is capturing: its events cannot be waited
    /// for, which would look like a lost device.
    pub(super) fn new(domain: &Domain, stream: &'a Arc<CudaStream>) -> Result<Self> {
        let context = check_context(domain, stream.context())?;
        if context.is_capturing(stream)? {
            return Err(Error::unsupported("the stream is capturing a graph"));
        }
        Ok(Self { connection: domain.device().connection.clone(), context, theirs: Some(stream) })
    }

    #[cfg(feature = "dlpack")]
    pub(in crate::interop) fn legacy(domain: &Domain) -> Result<Self> {
        Ok(Self {
            connection: domain.device().connection.clone(),
            context: super::context_of(domain)?,
            theirs: None,
        })
    }

    /// The stream on which any thread can order itself with this one.
    fn raw(&self) -> RawStream {
        /// `CU_STREAM_PER_THREAD` means a different stream on each thread. All of those wait for
        /// the legacy stream, and it waits for them.
        const PER_THREAD: usize = 2;
        let handle = self.theirs.map(|stream| stream.cu_stream() as usize);
        handle.filter(|&handle| handle != PER_THREAD).map_or(LEGACY_STREAM, RawStream)
    }

    pub(super) fn keep<T>(&self, object: T) -> Kept<T> {
        Kept(Some(object), self.connection.clone(), self.context)
    }

    pub(super) fn new_timeline(&self) -> Arc<Timeline> {
        let owner = Arc::new(self.keep(self.theirs.cloned()));
        // SAFETY: the context was checked, and the owner keeps the stream alive.
        unsafe { Timeline::adopt(&self.connection, self.raw(), owner) }
    }

    /// All barriers on one stream share a timeline, so that the gate keeps only the latest of them.
    pub(in crate::interop) fn timeline(&self) -> Arc<Timeline> {
        /// A live timeline keeps its connection and its stream, so their addresses are unique.
        type Known = Vec<((usize, RawStream), Weak<Timeline>)>;
        static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new();

        let key = (Arc::as_ptr(&self.connection) as usize, self.raw());
        let mut known = KNOWN.get_or_init(Mutex::default).lock();
        let same = known.iter().find(|(other, _)| *other == key);
        if let Some(timeline) = same.and_then(|(_, timeline)| timeline.upgrade()) {
            return timeline;
        }
        known.retain(|(_, timeline)| timeline.strong_count() > 0);
        let others: Vec<_> = known.iter().filter_map(|(_, timeline)| timeline.upgrade()).collect();
        let timeline = self.new_timeline();
        known.push((key, Arc::downgrade(&timeline)));
        drop(known);
        // The gate keeps a stream until its work is seen to have ended, and nobody else polls these.
        others.iter().for_each(|other| other.poll_fenced());
        timeline
    }
}

/// Returns when the barrier is on the stream. That is at once, unless it has to follow work that
/// the driver cannot wait for, or the stream is very far behind.
pub(in crate::interop) fn place(barrier: Barrier, timeline: &Arc<Timeline>) -> Result<Event> {
    let event = timeline.submit(barrier, Dependencies::new())?;
    event.wait_until_submitted().map(|()| event)
}

/// Puts a wait for the event, or its record, on a queue's stream, and gives what ends with that. It
/// follows the queue's work so far. This runs [`within`] the context that both are of.
fn exchange(what: Exchange, event: &CudaEvent, queue: &Queue) -> Result<Event> {
    let timeline = &queue.timeline;
    Event::at(timeline.latest()).wait_until_submitted()?;
    let stream = timeline.take_stream()?;
    // SAFETY: the queue keeps its stream alive, and its context is current.
    timeline.connection.watch(unsafe { what.put(event, stream) })?;
    place(Barrier::default(), timeline)
}

/// One of cudarc's objects, whose destructor needs its context and would leave it current.
pub(super) struct Kept<T>(Option<T>, Arc<Connection>, Context);

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        let Self(object, connection, context) = self;
        match connection.check().and_then(|()| context.enter()) {
            Ok(_entered) => *object = None,
            Err(_) => std::mem::forget(object.take()),
        }
    }
}

impl Queue {
    /// A queue that works on `stream`, which it keeps alive.
    ///
    /// Each operation follows what is on the stream already. One that the host has a part in, or
    /// that waits for such a one, may reach the stream after the call has returned. Work that must
    /// follow it therefore takes the handle through [`on_stream`](crate::Buffer::on_stream), or
    /// waits for [`Event::to_cudarc`]. The stream must not capture a graph while the queue is used.
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Queue> {
        within("from_cudarc", stream.context(), |domain| {
            Queue::with_timeline(domain, Stream::new(domain, stream)?.new_timeline())
        })
    }
}

impl Event {
    /// Ends with the work that `event` has recorded now. Any queue can wait for it, and `event` can
    /// be recorded again or dropped. It uses a queue of its own, and blocks only as
    /// [`Domain::queue`] may.
    pub fn from_cudarc(event: &CudaEvent) -> Result<Event> {
        within("from_cudarc", event.context(), |domain| {
            exchange(Exchange::Await, event, &domain.queue()?)
        })
    }

    /// An event of `context` that ends with this one.
    ///
    /// It does not block for work that is on a stream of the same device. Any other work it waits
    /// for, since CUDA cannot. An error that is known by then is returned.
    pub fn to_cudarc(&self, context: &Arc<CudaContext>) -> Result<CudaEvent> {
        within("to_cudarc", context, |domain| {
            let queue = domain.queue()?;
            let event = translate("cuEventCreate", context.new_event(None))?;
            queue.wait_for(self)?;
            exchange(Exchange::Record, &event, &queue)?;
            self.try_wait().map(|_| event)
        })
    }
}
