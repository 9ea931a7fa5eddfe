//! The one place that calls users' wakers, observers and destructors.
//!
//! Such code may call the library again, so it runs only while its thread holds no lock and no
//! unfinished operation. Until then it waits in a list of that thread's.

#![forbid(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    marker::PhantomData,
    mem::ManuallyDrop,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::{Timeline, threads};
use crate::{
    Error, Result,
    base::{Mutex, process, sync::thread_local},
};

pub(crate) type Callback = Box<dyn FnOnce() + Send>;

/// It has no destructor, so it works while a thread's other locals are being dropped.
struct Context {
    deferring: Cell<bool>,
    in_callback: Cell<bool>,
    pending: RefCell<ManuallyDrop<VecDeque<Callback>>>,
    /// The timeline whose worker this thread is, while it runs callbacks between jobs.
    serving: RefCell<ManuallyDrop<Option<Arc<Timeline>>>>,
}

thread_local!(static CONTEXT: Context = const {
    Context {
        deferring: Cell::new(false),
        in_callback: Cell::new(false),
        pending: RefCell::new(ManuallyDrop::new(VecDeque::new())),
        serving: RefCell::new(ManuallyDrop::new(None)),
    }
});

/// Holds this thread's callbacks back until it is dropped. Make it before taking a lock.
pub(crate) struct Deferral {
    was_deferring: bool,
    stays_on_thread: PhantomData<*const ()>,
}

pub(crate) fn defer() -> Deferral {
    let was_deferring = CONTEXT.with(|context| context.deferring.replace(true));
    Deferral { was_deferring, stays_on_thread: PhantomData }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let has_pending = CONTEXT.with(|context| {
            context.deferring.set(self.was_deferring);
            !context.pending.borrow().is_empty()
        });
        if has_pending && !self.was_deferring {
            run_pending();
        }
    }
}

impl Deferral {
    /// Ends the deferral on the worker of `timeline`. Returns whether this thread is still that
    /// worker: a callback that blocks hands the role to another thread.
    pub(super) fn end_as_worker(self, timeline: &Arc<Timeline>) -> bool {
        CONTEXT.with(|context| context.serving.borrow_mut().replace(timeline.clone()));
        drop(self);
        take_role().is_some()
    }
}

fn take_role() -> Option<Arc<Timeline>> {
    CONTEXT.with(|context| context.serving.borrow_mut().take())
}

fn take_pending() -> VecDeque<Callback> {
    CONTEXT.with(|context| std::mem::take(&mut **context.pending.borrow_mut()))
}

#[inline(never)]
fn run_pending() {
    // One at a time, so that the rest can go to another thread if one blocks.
    while let Some(callback) = CONTEXT.with(|context| context.pending.borrow_mut().pop_front()) {
        run(callback);
    }
    drop(take_pending());
}

/// Calls `callback` as soon as no deferral is left on this thread.
pub(crate) fn call(callback: Callback) {
    let _deferral = defer();
    CONTEXT.with(|context| context.pending.borrow_mut().push_back(callback));
}

/// Calls users' code now. A panic in it must not stop the callbacks after it.
pub(super) fn run(callback: impl FnOnce()) {
    let was_in_callback = CONTEXT.with(|context| context.in_callback.replace(true));
    _ = catch_unwind(AssertUnwindSafe(callback));
    CONTEXT.with(|context| context.in_callback.set(was_in_callback));
}

/// Whether this thread is running callbacks or holding some back. If so, it must not wait for any.
pub(super) fn are_owed() -> bool {
    CONTEXT.with(|context| context.deferring.get() || context.in_callback.get())
}

/// Gives other threads whatever this one would hold up by blocking: its callbacks, and the jobs of
/// the queue that it serves. Fails if the jobs can get no thread.
pub(super) fn before_blocking() -> Result<()> {
    if !are_owed() {
        return Ok(());
    }
    let pending = take_pending();
    if !pending.is_empty() {
        // Shared, so that they come back if there is no thread for them.
        let shared = Arc::new(Mutex::new(pending));
        let take = move |shared: &Mutex<_>| std::mem::take(&mut *shared.lock());
        let theirs = shared.clone();
        let call_all = move || {
            process::in_background(|| {
                let _deferral = defer();
                take(&theirs).into_iter().for_each(call);
            });
        };
        if threads::spawn(Box::new(call_all)).is_err() {
            CONTEXT.with(|context| **context.pending.borrow_mut() = take(&shared));
        }
    }
    let Some(timeline) = take_role() else { return Ok(()) };
    timeline.replace_worker().map_err(|error| {
        CONTEXT.with(|context| context.serving.borrow_mut().replace(timeline));
        Error::io(error)
    })
}
