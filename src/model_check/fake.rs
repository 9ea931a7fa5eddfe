//! A device whose streams run late and at random, and which notes what a real one would not forgive.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use shuttle::rand::{Rng, thread_rng};

use crate::{
    DriverCode, Error, Kind, Result,
    base::{Condvar, Memory, Mutex, Place, sync::MutexGuard},
    driver::{
        Command, DeviceInfo, Driver, DriverFence, HostAccess, KeepAlive, KindInfo, RawStream, Then,
    },
};

const STALE: u8 = 0xEE;

#[derive(Clone)]
pub(super) struct Fake(Arc<Shared>);

struct Shared {
    info: DeviceInfo,
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    /// Freed memory stays here, so that a late access is noted and harms nothing.
    blocks: Vec<Block>,
    streams: Vec<Stream>,
    /// Allocations, streams and fences that are not released.
    outstanding: usize,
    lost: bool,
    faults: Vec<&'static str>,
}

struct Block {
    kind: Kind,
    addresses: Range<usize>,
    live: bool,
    _bytes: Vec<u8>,
}

#[derive(Default)]
struct Stream {
    steps: VecDeque<Step>,
    done: usize,
}

/// As on a timeline semaphore: a stream, and the number of its steps that must be done.
#[derive(Clone, Copy)]
struct Point {
    stream: usize,
    steps: usize,
}

enum Step {
    Await(Point),
    Copy { dst: Place, src: Place, len: usize },
    Set { dst: Place, len: usize, byte: u8 },
}

impl Step {
    /// Each place, and whether it is written.
    fn touches(&self) -> Vec<(Place, bool)> {
        match *self {
            Step::Await(_) => vec![],
            Step::Copy { dst, src, .. } => vec![(dst, true), (src, false)],
            Step::Set { dst, .. } => vec![(dst, true)],
        }
    }
}

impl State {
    fn is_reached(&self, point: Point) -> bool {
        self.streams[point.stream].done >= point.steps
    }

    /// The step that a real device could be running on this stream now.
    fn running<'a>(&self, stream: &'a Stream) -> Option<&'a Step> {
        stream.steps.iter().find(|step| !matches!(step, Step::Await(f) if self.is_reached(*f)))
    }

    fn run_until(&mut self, stream: usize, steps: usize) {
        while self.streams[stream].done < steps {
            if let Some(&Step::Await(fence)) = self.streams[stream].steps.front() {
                self.run_until(fence.stream, fence.steps);
            }
            let step = self.streams[stream].steps.pop_front().unwrap();
            self.inspect(stream, &step);
            self.streams[stream].done += 1;
            // SAFETY: blocks are never freed, and other places are the caller's, by its condition.
            unsafe {
                match step {
                    Step::Copy { dst, src, len } => {
                        dst.pointer::<u8>().copy_from(src.pointer(), len)
                    }
                    Step::Set { dst, len, byte } => dst.pointer::<u8>().write_bytes(byte, len),
                    Step::Await(_) => {}
                }
            }
        }
    }

    fn inspect(&mut self, stream: usize, step: &Step) {
        let others = self.streams.iter().enumerate().filter(|&(other, _)| other != stream);
        let beside: Vec<_> =
            others.filter_map(|(_, other)| self.running(other)).flat_map(Step::touches).collect();
        for (place, writes) in step.touches() {
            if self.blocks.iter().any(|b| !b.live && b.addresses.contains(&place.address())) {
                self.faults.push("freed memory was used");
            }
            let clashes =
                |&(other, too): &(Place, bool)| other.id() == place.id() && (writes || too);
            if place.kind == Kind::OpenCl && beside.iter().any(clashes) {
                self.faults.push("two streams used one buffer at once");
            }
        }
    }

    fn end_of(&self, stream: usize) -> usize {
        self.streams[stream].done + self.streams[stream].steps.len()
    }
}

impl Fake {
    pub(super) fn new() -> Self {
        let kind = |kind, host| KindInfo {
            largest_allocation: 1 << 20,
            pinned: host == HostAccess::Resident,
            kernel_reach: false,
            one_range: kind == Kind::OpenCl,
            ..KindInfo::new(kind, host, 1 << 30)
        };
        let kinds = vec![
            kind(Kind::OpenCl, HostAccess::Hidden),
            kind(Kind::UsmDevice, HostAccess::Hidden),
            kind(Kind::UsmHost, HostAccess::Resident),
        ];
        let card = DeviceInfo::new("fake".to_owned(), "fake".to_owned(), kinds);
        let info = DeviceInfo { longest_fill: 1, fast_fills: &[1], ..card };
        Self(Arc::new(Shared { info, state: Mutex::default(), released: Condvar::default() }))
    }

    /// Ends all work where it stands, and fails every later call.
    pub(super) fn lose(&self) {
        self.0.state.lock().lost = true;
    }

    pub(super) fn live_bytes(&self, kind: Kind) -> usize {
        let state = self.0.state.lock();
        let live = state.blocks.iter().filter(|block| block.live && block.kind == kind);
        live.map(|block| block.addresses.len()).sum()
    }

    /// Waits until all is released, so that a leak shows as a deadlock.
    pub(super) fn assert_sound(&self) {
        let mut state = self.0.state.lock();
        while state.outstanding > 0 {
            state = self.0.released.wait(state);
        }
        let faults = std::mem::take(&mut state.faults);
        drop(state);
        assert!(faults.is_empty(), "{faults:?}");
    }

    /// Begins a driver call, by which time some stream may have got further.
    fn enter(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.0.state.lock();
        if state.lost {
            return Err(Error::lost(DriverCode { call: "the fake", name: "LOST", code: -1 }));
        }
        let stream = thread_rng().gen_range(0..=2 * state.streams.len());
        if let Some(done) = state.streams.get(stream).map(|stream| stream.done) {
            let next = state.end_of(stream).min(done + 1);
            state.run_until(stream, next);
        }
        Ok(state)
    }

    fn release(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock();
        state.outstanding -= 1;
        self.0.released.notify_all();
        state
    }
}

struct Owner(Fake, usize);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.release().blocks[self.1].live = false;
    }
}

struct Fence(Fake, Point);

impl DriverFence for Fence {
    fn backend(&self) -> &dyn std::any::Any {
        self
    }

    fn poll(&self) -> Result<bool> {
        Ok(self.0.enter()?.is_reached(self.1))
    }

    fn wait(&self) -> Result<()> {
        self.0.enter()?.run_until(self.1.stream, self.1.steps);
        Ok(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        drop(self.0.release());
    }
}

// SAFETY: the steps of a stream run in order, and blocks are never freed.
unsafe impl Driver for Fake {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn backend(&self) -> &dyn std::any::Any {
        self
    }

    fn allocate(&self, kind: Kind, len: usize) -> Result<Memory> {
        let (mut state, mut bytes) = (self.enter()?, vec![STALE; len + 64]);
        let start = (bytes.as_mut_ptr() as usize).next_multiple_of(64);
        let owner = Box::new(Owner(self.clone(), state.blocks.len()));
        state.blocks.push(Block { kind, addresses: start..start + len, live: true, _bytes: bytes });
        state.outstanding += 1;
        Ok(Memory { place: Place::new(kind, start), zeroed: false, owner })
    }

    fn create_stream(&self, _timed: bool) -> Result<(RawStream, KeepAlive)> {
        let mut state = self.enter()?;
        state.outstanding += 1;
        state.streams.push(Stream::default());
        let stream = state.streams.len() - 1;
        let owner = scopeguard::guard(self.clone(), move |fake| {
            let mut state = fake.release();
            if !state.lost && !state.streams[stream].steps.is_empty() {
                state.faults.push("a stream was released with work on it");
            }
        });
        Ok((RawStream(stream), Arc::new(owner)))
    }

    unsafe fn submit(
        &self,
        RawStream(stream): RawStream,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Arc<dyn DriverFence>>> {
        let mut state = self.enter()?;
        state.streams[stream].steps.extend(match command {
            Command::Marker => None,
            Command::Await(fence) => Some(Step::Await(fence.downcast::<Fence>().1)),
            Command::Copy { dst, src, len } => Some(Step::Copy { dst, src, len }),
            Command::Fill { dst, len, pattern } => Some(Step::Set { dst, len, byte: pattern[0] }),
            _ => return Err(Error::unsupported("the fake lacks this command")),
        });
        let end = state.end_of(stream);
        match then {
            Then::More | Then::Return => Ok(None),
            Then::Wait => {
                // Other threads may run while this one waits.
                drop(state);
                self.enter()?.run_until(stream, end);
                Ok(None)
            }
            Then::Fence { .. } => {
                state.outstanding += 1;
                Ok(Some(Arc::new(Fence(self.clone(), Point { stream, steps: end }))))
            }
        }
    }

    fn ends_work(&self, _: &DriverCode) -> bool {
        true
    }

    fn copies(&self, _: Kind, _: Kind) -> bool {
        true
    }
}
