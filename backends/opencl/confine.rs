//! One thread for every call, where a driver is not thread-safe as the specification requires.
//!
//! Oclgrind runs commands inside the call that flushes them, without locks, and its checkers keep
//! state in the thread that made the context. So a lock would not be enough.

use std::sync::{
    OnceLock,
    mpsc::{Sender, SyncSender, channel, sync_channel},
};

struct Job(*mut (dyn FnMut() + 'static), SyncSender<()>);

// SAFETY: by the condition of `call` any thread may run the closure, and its owner waits.
unsafe impl Send for Job {}

static CONFINED: OnceLock<Sender<Job>> = OnceLock::new();

/// Confines all later calls. It must come before the driver has a context of ours.
pub(super) fn start() -> std::io::Result<()> {
    if is_on() {
        return Ok(());
    }
    let (sender, jobs) = channel::<Job>();
    std::thread::Builder::new().name("memdom-opencl".into()).spawn(move || {
        for Job(call, done) in jobs {
            // SAFETY: `call` keeps the closure alive, and untouched, until `done` is dropped.
            unsafe { (*call)() };
            drop(done);
        }
    })?;
    _ = CONFINED.set(sender);
    Ok(())
}

pub(super) fn is_on() -> bool {
    CONFINED.get().is_some()
}

/// Runs `call`, which must be fit to run on any thread although it is not `Send`.
pub(super) unsafe fn call<T>(mut call: impl FnMut() -> Option<T>) -> Option<T> {
    let Some(sender) = CONFINED.get() else { return call() };
    let mut result = None;
    let call: &mut dyn FnMut() = &mut || result = call();
    let (done, ended) = sync_channel(0);
    // SAFETY: only the lifetime changes, and this waits until the job is gone.
    let call = unsafe { std::mem::transmute::<&mut dyn FnMut(), *mut dyn FnMut()>(call) };
    if sender.send(Job(call, done)).is_ok() {
        _ = ended.recv();
    }
    result
}
