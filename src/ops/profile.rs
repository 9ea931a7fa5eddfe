//! Reports of finished operations, for whoever asks.
#![forbid(unsafe_code)]

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use super::Work;
use crate::{
    Domain, Route, Times,
    base::process::is_traced,
    base::{ForkSafeMutex, process::SlowPath},
};

/// One finished transfer or launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The operation, such as `write`.
    pub operation: &'static str,
    /// The name of the kernel, for a `launch`.
    pub kernel: Option<String>,
    /// The domain of the kernel, or of the handle that it was called on.
    pub domain: Domain,
    /// The bytes that it moved or filled, or those of a kernel's memory arguments.
    pub bytes: usize,
    /// How they travelled.
    pub route: Route,
    /// When.
    pub times: Times,
    /// Whether it ended in an error.
    pub failed: bool,
    /// Open from the call until the report is published. Observers get a report without it.
    #[cfg(feature = "tracing")]
    pub(crate) span: Option<tracing::Span>,
}

type Callback = Arc<dyn Fn(&Profile) + Send + Sync>;

static OBSERVERS: ForkSafeMutex<Vec<Callback>> = ForkSafeMutex::new(Vec::new());

thread_local!(static IN_OBSERVER: Cell<bool> = const { Cell::new(false) });

/// Keeps an observer installed. See [`observe`].
#[must_use = "dropping it removes the observer"]
pub struct Observer(Callback);

/// Calls `observer` for each operation that ends, in any domain, until the result is dropped.
///
/// It runs before any wait for that operation returns, perhaps on a thread of the library's. It
/// may call the library, and what it does there is not observed. A queue made while an observer is installed takes its times from
/// the device; an older one gives the times at which the host submitted the work and saw it end.
///
/// ```
/// let (sender, reports) = std::sync::mpsc::channel();
/// let observer = memdom::observe(move |report| _ = sender.send(report.clone()));
/// memdom::Domain::preferred()?.create(64)?.write(0, b"data")?;
/// drop(observer);
/// assert!(reports.iter().any(|report| (report.operation, report.bytes) == ("write", 4)));
/// # Ok::<(), memdom::Error>(())
/// ```
pub fn observe(observer: impl Fn(&Profile) + Send + Sync + 'static) -> Observer {
    let callback: Callback = Arc::new(observer);
    let mut observers = OBSERVERS.lock();
    observers.push(callback.clone());
    SlowPath::Observed.raise();
    Observer(callback)
}

impl Drop for Observer {
    fn drop(&mut self) {
        let mut observers = OBSERVERS.lock();
        observers.retain(|other| !Arc::ptr_eq(other, &self.0));
        if observers.is_empty() {
            SlowPath::Observed.clear();
        }
    }
}

impl std::fmt::Debug for Observer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Observer").finish_non_exhaustive()
    }
}

pub(crate) fn is_observed() -> bool {
    (SlowPath::Observed.is_raised() || is_traced()) && !IN_OBSERVER.get()
}

/// A report that lacks its times and its outcome.
pub(crate) fn draft(work: &(impl Work + ?Sized)) -> Option<Profile> {
    let (label, now) = (work.label()?, Instant::now());
    Some(Profile {
        #[cfg(feature = "tracing")]
        span: Some(tracing::debug_span!(
            target: "memdom",
            "memdom",
            operation = label.operation,
            kernel = work.kernel(),
            domain = label.domain.name(),
            bytes = label.bytes,
            route = %work.route(),
            waited_ns = tracing::field::Empty,
            ran_ns = tracing::field::Empty,
            failed = tracing::field::Empty,
        )),
        operation: label.operation,
        kernel: work.kernel().map(str::to_owned),
        domain: label.domain.clone(),
        bytes: label.bytes,
        route: work.route(),
        times: Times { queued: now, start: now, end: now },
        failed: false,
    })
}

pub(crate) fn publish(profile: &Profile) {
    #[cfg(feature = "tracing")]
    let profile = &finish_span(profile);
    let observers = OBSERVERS.lock().clone();
    for observer in observers {
        // A panic here must not leave the operation's waiters hanging.
        let was_in_observer = IN_OBSERVER.replace(true);
        _ = catch_unwind(AssertUnwindSafe(|| observer(profile)));
        IN_OBSERVER.set(was_in_observer);
    }
}

/// Records the outcome, and gives a report that an observer can keep without keeping the span open.
#[cfg(feature = "tracing")]
fn finish_span(profile: &Profile) -> Profile {
    let Times { queued, start, end } = profile.times;
    let nanos = |length: std::time::Duration| u64::try_from(length.as_nanos()).unwrap_or(u64::MAX);
    if let Some(span) = &profile.span {
        span.record("waited_ns", nanos(start - queued))
            .record("ran_ns", nanos(end - start))
            .record("failed", profile.failed);
    }
    Profile { span: None, ..profile.clone() }
}
