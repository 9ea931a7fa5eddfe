//! Making driver calls fail.
#![forbid(unsafe_code)]

use std::{cell::Cell, sync::Arc};

use super::{
    Sandbox,
    interceptor::{Call, FATAL, Interceptor},
};
use crate::{
    DriverCode, Error, Result,
    base::{Memory, Mutex},
    driver::KeepAlive,
    driver::{Command, Then},
};

/// How a driver call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// This call runs out of memory, and the next ones work.
    Exhaustion,
    /// From this call until [`Injector::disarm`], the driver has no memory, stream, fence or map
    /// to give.
    LastingExhaustion,
    /// The device fails for good.
    DeviceLost,
    /// From this call until [`Injector::disarm`], waits and polls fail while the work goes on.
    FailedWaits,
}

/// What a driver has handed out and not got back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outstanding {
    /// Allocations, and imports of host memory.
    pub allocations: usize,
    /// Streams or command queues.
    pub streams: usize,
    /// Events.
    pub fences: usize,
}

/// Fails a chosen driver call of a [`Sandbox`], and counts what that driver has handed out.
///
/// ```
/// use memdom::{Domain, Error, testing::{Fault, Injector, Sandbox}};
///
/// let injector = Injector::default();
/// let domain = Sandbox::new(&Domain::host()).inject(&injector).open();
/// injector.arm(Fault::LastingExhaustion, 0);
/// assert!(matches!(domain.create(100), Err(Error::OutOfMemory { .. })));
/// injector.disarm();
/// let handle = domain.create(100)?;
/// assert_eq!(injector.outstanding().allocations, 1);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Injector(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    calls: usize,
    /// The fault, and the count of calls at which it strikes.
    plan: Option<(Fault, usize)>,
    polling: bool,
    strikes: usize,
    hid_an_end: bool,
    lost: bool,
    outstanding: Outstanding,
}

thread_local! {
    /// Whether the command that this thread is submitting is a marker or an unmap.
    static MOVES_NOTHING: Cell<bool> = const { Cell::new(false) };
}

impl Sandbox {
    /// Puts `injector` in front of the driver. It does nothing until it is armed.
    pub fn inject(self, injector: &Injector) -> Self {
        self.intercept(injector.clone())
    }
}

impl Injector {
    /// Lets `spared` more calls through, and fails the next. Releases never fail, nor count.
    pub fn arm(&self, fault: Fault, spared: usize) {
        let mut state = self.0.lock();
        state.polling = false;
        state.plan = Some((fault, state.calls.saturating_add(spared)));
    }

    /// Withdraws the fault. A device that was lost stays so.
    pub fn disarm(&self) {
        self.0.lock().plan = None;
    }

    /// How many calls were made so far, failed ones included. A run of polls counts as one.
    pub fn calls(&self) -> usize {
        self.0.lock().calls
    }

    /// How many calls were made to fail.
    pub fn strikes(&self) -> usize {
        self.0.lock().strikes
    }

    /// Whether a wait or an unmap ran out of memory or met a lost device. The state of the memory is then unknown, so
    /// the library gives the device up, whatever the fault.
    pub fn hid_an_end(&self) -> bool {
        self.0.lock().hid_an_end
    }

    /// What is still to be released.
    pub fn outstanding(&self) -> Outstanding {
        self.0.lock().outstanding
    }
}

impl State {
    fn fails_waits(&self) -> bool {
        matches!(self.plan, Some((Fault::FailedWaits, first)) if self.calls >= first)
    }

    fn admit(&mut self, call: Call) -> Result<()> {
        // How often a fence is polled depends on timing alone, so a run of polls counts once.
        let was_polling = std::mem::replace(&mut self.polling, call == Call::Poll);
        let number = self.calls;
        let fails_waits = self.fails_waits();
        if was_polling && self.polling && !(self.lost || self.hid_an_end || fails_waits) {
            return Ok(());
        }
        self.calls += 1;
        let shows_an_end = match call {
            Call::Poll | Call::Wait => true,
            Call::Submit(Then::Wait) => MOVES_NOTHING.get(),
            _ => false,
        };
        let exhausted = match self.plan.filter(|&(_, first)| number >= first) {
            Some((Fault::FailedWaits, _)) => matches!(call, Call::Poll | Call::Wait),
            // The second look finds that the device has stopped.
            _ if shows_an_end && self.hid_an_end => {
                self.lost = true;
                false
            }
            Some((Fault::Exhaustion, first)) => number == first,
            Some((Fault::LastingExhaustion, _)) => !matches!(
                call,
                Call::Poll | Call::Wait | Call::Submit(Then::More | Then::Return | Then::Wait)
            ),
            Some((Fault::DeviceLost, _)) => {
                self.lost = true;
                false
            }
            None => false,
        };
        if !exhausted && !self.lost {
            return Ok(());
        }
        self.strikes += 1;
        self.hid_an_end |= shows_an_end && !fails_waits;
        Err(match (self.lost, fails_waits) {
            (true, _) => Error::lost(FATAL),
            (false, true) => Error::lost(DriverCode { name: "INJECTED_FAILED_WAIT", ..FATAL }),
            (false, false) => Error::out_of_memory(FATAL),
        })
    }
}

/// Counts an allocation out when it is dropped.
struct Counted(Injector);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.lock().outstanding.allocations -= 1;
    }
}

impl Interceptor for Injector {
    fn around<T>(&self, call: Call, real: impl FnOnce() -> Result<T>) -> Result<T> {
        self.0.lock().admit(call)?;
        real()
    }

    fn made(&self, call: Call) -> KeepAlive {
        let count: fn(&mut Outstanding) -> &mut usize = match call {
            Call::CreateStream => |it| &mut it.streams,
            _ => |it| &mut it.fences,
        };
        *count(&mut self.0.lock().outstanding) += 1;
        Arc::new(scopeguard::guard(self.clone(), move |it| {
            *count(&mut it.0.lock().outstanding) -= 1
        }))
    }

    fn fails_waits(&self) -> bool {
        self.0.lock().fails_waits()
    }

    fn rewrite<'a>(&self, command: Command<'a>) -> Command<'a> {
        MOVES_NOTHING.set(matches!(command, Command::Marker | Command::Unmap { .. }));
        command
    }

    fn allocated(&self, memory: Memory) -> Memory {
        self.0.lock().outstanding.allocations += 1;
        // The owner comes first in the pair, so that `outstanding` never runs ahead of the free.
        Memory { owner: Box::new((memory.owner, Counted(self.clone()))), ..memory }
    }
}
