//! Queues: work that overlaps with the caller, and with other queues.

mod download;
mod files;
mod shapes;

use std::{fmt, ops::RangeBounds, sync::Arc};

pub use download::Download;

use crate::{
    Advice, Domain, Event, MemoryHandle, Result, Side,
    access::Dependencies,
    base::ALIGNMENT,
    ops::{Barrier, Endpoint, HintKind, Transfer, Work},
    schedule::{Cost, Placement, Timeline},
};

/// Runs operations in order, beside the caller and beside other queues.
///
/// It takes handles of any domain, and borrows them for the call alone: accesses to a handle take
/// effect in the order of the calls, whichever queues or threads make them. Bad arguments are
/// refused at once. A later failure goes to the [`Event`] and to [`Queue::finish`], and spoils the
/// range that was to be written. Dropping a queue lets its work finish, and does not block.
///
/// ```
/// let domain = memdom::Domain::preferred()?;
/// let (uploads, downloads) = (domain.queue()?, domain.queue()?);
/// let mut handle = domain.create(4)?;
/// uploads.write(&mut handle, 0, b"data")?;
/// let download = downloads.read(&handle, ..)?; // follows the write, though on another queue
/// assert_eq!(download.wait()?, b"data");
/// # Ok::<(), memdom::Error>(())
/// ```
pub struct Queue {
    domain: Domain,
    pub(crate) timeline: Arc<Timeline>,
}

impl Queue {
    pub(crate) fn new(domain: &Domain, timed: bool) -> Result<Self> {
        let connection = &domain.device().connection;
        let queue = connection
            .open()
            .and_then(|_| Self::with_timeline(domain, Timeline::new(connection, timed)));
        queue.map_err(|error| domain.with_site("queue", error))
    }

    pub(crate) fn with_timeline(domain: &Domain, timeline: Arc<Timeline>) -> Result<Self> {
        let queue = Self { domain: domain.clone(), timeline };
        if !domain.device().info().is_host() {
            // CUDA can wait for the whole device to make a stream, and a queue's methods must not.
            domain.device().zeroing_queue().take_stream()?;
            queue.timeline.take_stream()?;
        }
        Ok(queue)
    }

    /// The domain that made it. Work on that domain's device goes straight to a native stream.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub(crate) fn submit(&self, work: impl Work + Send + 'static) -> Result<Event> {
        if work.label().is_some_and(|label| label.bytes == 0) {
            return Ok(Event::at(self.timeline.latest()));
        }
        self.enqueue(work)
    }

    /// As [`Queue::submit`], even if the work has no bytes.
    pub(crate) fn enqueue(&self, work: impl Work + Send + 'static) -> Result<Event> {
        let timeline = &self.timeline;
        // By its turn, work becomes the host's if the scratch memory that it needs is gone, or if
        // it is large, in RAM, and cores have come free.
        let stays_on_stream = || match work.placement(&timeline.connection) {
            Placement::Stream(cost, None) => {
                cost == Cost::Small || !self.domain.device().tuning.shares_ram
            }
            _ => false,
        };
        if timeline.adopted && !stays_on_stream() {
            // The host's part must follow the user's own work on the stream too.
            timeline
                .submit(Barrier::default(), Dependencies::new())
                .map_err(|error| work.with_site(error))?;
        }
        timeline.submit(work, Dependencies::new())
    }

    /// Queues a transfer from borrowed RAM, and returns once that is no longer needed.
    pub(crate) fn submit_borrowed(&self, mut transfer: Transfer<'_>) -> Result<Event> {
        transfer.pin_source(&self.timeline);
        // SAFETY: only the lifetime changes. Before the timeline returns, a task that borrows has
        // copied or read all of that, or has ended.
        self.submit(unsafe { std::mem::transmute::<Transfer<'_>, Transfer<'static>>(transfer) })
    }

    /// Queues [`MemoryHandle::write`], and returns once `data` is consumed.
    ///
    /// Up to 1 MiB is copied, and waits for no other work while the device's
    /// [staging memory](Domain::set_staging_limit) has room. Otherwise the call blocks until the
    /// data has been read. [`Queue::write_owned`] never blocks.
    pub fn write(&self, dst: &mut MemoryHandle, offset: usize, data: &[u8]) -> Result<Event> {
        self.submit_borrowed(dst.piece().write(offset, Endpoint::source(data))?)
    }

    /// Queues a write of `data`, such as a `Vec<u8>` or an `Arc<[u8]>`, which it keeps until then.
    pub fn write_owned(
        &self,
        dst: &mut MemoryHandle,
        offset: usize,
        data: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Event> {
        let mut transfer = dst.piece().write(offset, Endpoint::owning(data))?;
        // Up to here, a copy takes less time than a hand-off to the worker.
        if transfer.len() < transfer.tuning().stage_from && !self.timeline.has_backlog() {
            transfer.pin_source(&self.timeline);
        }
        self.submit(transfer)
    }

    /// Queues a read of `range` into a new `Vec`.
    pub fn read(&self, src: &MemoryHandle, range: impl RangeBounds<usize>) -> Result<Download> {
        self.download(src.piece().download("read", range)?)
    }

    /// Queues [`MemoryHandle::fill`].
    pub fn fill(
        &self,
        dst: &mut MemoryHandle,
        range: impl RangeBounds<usize>,
        pattern: &[u8],
    ) -> Result<Event> {
        self.submit(dst.piece().fill(range, pattern)?.into_owned(&self.timeline)?)
    }

    /// Queues [`MemoryHandle::copy_from`].
    pub fn copy(
        &self,
        dst: &mut MemoryHandle,
        offset: usize,
        src: &MemoryHandle,
        range: impl RangeBounds<usize>,
    ) -> Result<Event> {
        self.submit(dst.piece().copy("copy", offset, src.piece(), range)?)
    }

    /// Queues [`MemoryHandle::copy_within`].
    pub fn copy_within(
        &self,
        handle: &mut MemoryHandle,
        range: impl RangeBounds<usize>,
        offset: usize,
    ) -> Result<Event> {
        self.submit(handle.piece().copy("copy_within", offset, handle.piece(), range)?)
    }

    /// Queues [`MemoryHandle::to_domain`]. The new handle can be used at once.
    pub fn to_domain(&self, src: &MemoryHandle, domain: &Domain) -> Result<(MemoryHandle, Event)> {
        let copy = domain.create_as("to_domain", src.len(), ALIGNMENT)?;
        let event = self.submit(copy.piece().copy("to_domain", 0, src.piece(), ..)?)?;
        Ok((copy, event))
    }

    /// Moves the pages of `range` to one side ahead of their use. Where memory does not migrate,
    /// this does nothing.
    pub fn migrate(
        &self,
        handle: &mut MemoryHandle,
        range: impl RangeBounds<usize>,
        to: Side,
    ) -> Result<Event> {
        self.submit(handle.piece().hint(range, HintKind::Migrate(to))?)
    }

    /// Tells the driver how `range` will be used. Portable advice that means nothing in the
    /// handle's domain succeeds; the refusal of [`Advice::Raw`] comes back through the event.
    pub fn advise(
        &self,
        handle: &mut MemoryHandle,
        range: impl RangeBounds<usize>,
        advice: Advice,
    ) -> Result<Event> {
        self.submit(handle.piece().hint(range, HintKind::Advise(advice))?)
    }

    /// Holds later work back until `event` has ended, well or not, on any device. Does not block.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        if !event.point.is_done() && !Arc::ptr_eq(&event.point.timeline, &self.timeline) {
            let after = Dependencies::from_iter([event.point.clone()]);
            self.timeline
                .submit(Barrier::default(), after)
                .map_err(|error| self.domain.with_site("wait_for", error))?;
        }
        Ok(())
    }

    /// Blocks until all queued work has ended, and returns the first error since the last call.
    pub fn finish(&self) -> Result<()> {
        self.timeline.finish().map_err(|error| self.domain.with_site("finish", error))
    }

    /// [`Queue::finish`] for async code, on any executor. It blocks no thread.
    ///
    /// The future covers the work queued before this call, and does not borrow the queue. If it is
    /// dropped early, the first error is kept for the next `finish`.
    ///
    /// ```
    /// let domain = memdom::Domain::preferred()?;
    /// let (queue, mut handle) = (domain.queue()?, domain.create(4)?);
    /// queue.write(&mut handle, 0, b"data")?;
    /// pollster::block_on(async { queue.finish_async().await })?;
    /// # Ok::<(), memdom::Error>(())
    /// ```
    pub fn finish_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (last, domain) = (Event::at(self.timeline.latest()), self.domain.clone());
        async move {
            (&last).await?;
            last.point.timeline.take_error().map_err(|error| domain.with_site("finish", error))
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.timeline.close();
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.domain).finish()
    }
}
