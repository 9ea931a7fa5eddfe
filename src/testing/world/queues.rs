//! Queues, their events and their downloads, and ways to hold them up.

use std::rc::Rc;

use super::{Checked, Waits, World, judge, require, same_bytes};
use crate::{
    Domain, Event, MemoryHandle, Queue, Result,
    access::{Access, Claims},
    ops::Cleared,
    ops::Work,
    schedule::{Connection, Cost, Placement, Recorder},
    testing::{
        Stall,
        case::{Ending, QueueAction, SLOTS},
        model::Refusal,
    },
};

pub(super) struct Line {
    queue: Rc<Queue>,
    /// All that must have ended when the queue has: its own work, and what it was told to wait for.
    ahead: Vec<Issued>,
    /// The errors that its first failure since the last `finish` may have.
    first_failure: Vec<Refusal>,
}

/// An event, and what the model expects of it.
#[derive(Clone)]
pub(super) struct Issued {
    number: usize,
    event: Event,
    /// It must end with one of these errors, if there are any.
    due: Vec<Refusal>,
}

impl Issued {
    fn has_ended(&self) -> Checked<bool> {
        match self.event.try_wait() {
            Ok(false) => Ok(false),
            ended => judge(ended, &self.due).map(|_| true),
        }
    }
}

/// Waits for a queued read, and gives its bytes.
pub(super) type Collect = Box<dyn FnOnce() -> Result<Vec<u8>>>;

pub(super) struct Pending {
    number: usize,
    collect: Collect,
    domain: Domain,
    expected: Vec<u8>,
    due: Vec<Refusal>,
}

fn pick<T>(list: &[T], back: usize) -> Option<usize> {
    (!list.is_empty()).then(|| list.len() - 1 - back % list.len())
}

impl World<'_> {
    pub(super) fn queue(&mut self, slot: usize) -> Checked<Rc<Queue>> {
        if let Some(line) = &self.queues[slot] {
            return Ok(line.queue.clone());
        }
        let (domain, timed) = (self.home(slot), slot == SLOTS - 1);
        let call = if timed { "timed_queue" } else { "queue" };
        self.note(Waits::Never, format!("q{slot} = {domain}.{call}()"));
        let queue = Rc::new(if timed { domain.timed_queue() } else { domain.queue() }?);
        self.queues[slot] =
            Some(Line { queue: queue.clone(), ahead: Vec::new(), first_failure: Vec::new() });
        Ok(queue)
    }

    /// Names what the latest call gave, in the journal.
    fn name_result(&mut self, letter: char) -> usize {
        let number = self.next_serial();
        if let Some(call) = self.journal.entries().calls.last_mut() {
            call.push_str(&format!(" -> {letter}{number}"));
        }
        number
    }

    fn put_ahead(&mut self, slot: usize, event: &Issued) {
        self.queues[slot].iter_mut().for_each(|line| line.ahead.push(event.clone()));
    }

    fn expect_at_finish(&mut self, slot: usize, due: &[Refusal]) {
        if let Some(line) = self.queues[slot].as_mut().filter(|it| it.first_failure.is_empty()) {
            line.first_failure = due.to_vec();
        }
    }

    /// For work that must succeed.
    pub(super) fn keep_event(&mut self, slot: usize, event: Event) {
        self.keep_event_with(slot, event, &[]);
    }

    /// For work that must end with one of the errors in `due`, if there are any.
    pub(super) fn keep_event_with(&mut self, slot: usize, event: Event, due: &[Refusal]) {
        let issued = Issued { number: self.name_result('e'), event, due: due.to_vec() };
        self.expect_at_finish(slot, due);
        self.put_ahead(slot, &issued);
        self.events.push(issued);
    }

    pub(super) fn keep_download(
        &mut self,
        slot: usize,
        collect: Collect,
        (domain, expected): (Domain, Vec<u8>),
        due: &[Refusal],
    ) {
        let number = self.name_result('d');
        self.expect_at_finish(slot, due);
        self.downloads.push(Pending { number, collect, domain, expected, due: due.to_vec() });
    }

    pub(super) fn act_on_queue(&mut self, slot: usize, action: QueueAction) -> Checked {
        match action {
            QueueAction::Stall => {
                let queue = self.queue(slot)?;
                self.note(Waits::Never, format!("Stall::new(q{slot})"));
                let stall = Stall::new(&queue)?;
                self.journal.entries().stalls.push_back(stall);
            }
            QueueAction::Release => {
                self.note(Waits::Never, "drop(the latest stall)".into());
                self.journal.entries().stalls.pop_back();
            }
            QueueAction::Burden => {
                let queue = self.queue(slot)?;
                self.note(Waits::Maybe, format!("q{slot}.fill(a large handle of its own)"));
                Burden::put_on(&queue)?;
            }
            QueueAction::WaitFor(back) => {
                let Some(index) = pick(&self.events, back) else { return Ok(()) };
                let (queue, issued) = (self.queue(slot)?, self.events[index].clone());
                self.note(Waits::Never, format!("q{slot}.wait_for(e{})", issued.number));
                queue.wait_for(&issued.event)?;
                self.put_ahead(slot, &issued);
            }
            QueueAction::Relay { distance, stall } => {
                let ahead = (slot + distance) % SLOTS;
                self.act_on_queue(
                    ahead,
                    if stall { QueueAction::Stall } else { QueueAction::Burden },
                )?;
                let (queue, mut empty) = (self.queue(ahead)?, Domain::host().create(0)?);
                self.note(Waits::Never, format!("q{ahead}.write(no bytes)"));
                self.keep_event(ahead, queue.write(&mut empty, 0, &[])?);
                self.act_on_queue(slot, QueueAction::WaitFor(0))?;
                self.finish(slot)?;
            }
            QueueAction::Poll(back) => {
                let Some(index) = pick(&self.events, back) else { return Ok(()) };
                let issued = &self.events[index];
                self.note(Waits::Never, format!("e{}.try_wait()", issued.number));
                issued.has_ended()?;
            }
            QueueAction::EndEvent(back, ending) => {
                let Some(index) = pick(&self.events, back) else { return Ok(()) };
                self.end_event(index, ending)?;
            }
            QueueAction::EndDownload(back, ending) => {
                let Some(index) = pick(&self.downloads, back) else { return Ok(()) };
                self.end_download(index, ending)?;
            }
            QueueAction::EndQueue(Ending::Finish) => self.finish(slot)?,
            QueueAction::EndQueue(ending) => {
                let Some(line) = self.queues[slot].take() else { return Ok(()) };
                self.discard(&format!("q{slot}"), line.queue, ending);
            }
        }
        Ok(())
    }

    fn end_event(&mut self, index: usize, ending: Ending) -> Checked {
        let issued = self.events.remove(index);
        let number = issued.number;
        if ending != Ending::Finish {
            self.discard(&format!("e{number}"), issued, ending);
            return Ok(());
        }
        self.note(Waits::Maybe, format!("e{number}.wait()"));
        judge(issued.event.wait(), &issued.due)?;
        require(issued.has_ended()?, "the event has not ended")
    }

    fn end_download(&mut self, index: usize, ending: Ending) -> Checked {
        let Pending { number, collect, domain, expected, due } = self.downloads.remove(index);
        if ending != Ending::Finish {
            self.discard(&format!("d{number}"), collect, ending);
            return Ok(());
        }
        self.note(Waits::Maybe, format!("d{number}.wait()"));
        judge(collect(), &due)?.map_or(Ok(()), |found| same_bytes(&domain, &expected, &found))
    }

    fn finish(&mut self, slot: usize) -> Checked {
        let Some(line) = &mut self.queues[slot] else { return Ok(()) };
        self.journal.begin(Waits::Maybe, format!("q{slot}.finish()"));
        judge(line.queue.finish(), &std::mem::take(&mut line.first_failure))?;
        line.ahead.iter().try_for_each(|it| require(it.has_ended()?, "work ahead has not ended"))
    }

    pub(super) fn audit_queues(&mut self) -> Checked {
        (0..self.downloads.len()).try_for_each(|_| self.end_download(0, Ending::Finish))?;
        (0..SLOTS).try_for_each(|slot| self.finish(slot))
    }
}

/// About a millisecond of the driver's own fills. A stall holds work back before it reaches the
/// driver, and this holds it back after.
struct Burden {
    ballast: MemoryHandle,
    rounds: usize,
}

impl Burden {
    fn put_on(queue: &Queue) -> Result<()> {
        let (plain, info) = (queue.domain().sibling(0), queue.domain().device().info());
        if !info.is_host() {
            let (len, rounds) = if info.is_gpu { (32 << 20, 64) } else { (2 << 20, 2) };
            let share = (plain.info().largest_allocation / 4096).next_power_of_two();
            queue.submit(Self { ballast: plain.create(share.min(len))?, rounds })?;
        }
        Ok(())
    }
}

impl Work for Burden {
    fn claims(&self) -> Claims<'_> {
        Claims::from_iter([self.ballast.piece().claim(&(0..self.ballast.len()), Access::Overwrite)])
    }

    fn placement(&self, _: &Connection) -> Placement {
        Placement::Stream(Cost::Large, None)
    }

    fn submit(&self, cleared: Cleared<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
        let fill = self.ballast.piece().fill(.., b"busy")?;
        recorder
            .in_a_row(|recorder| (0..self.rounds).try_for_each(|_| fill.submit(cleared, recorder)))
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        let connection = &self.ballast.domain().device().connection;
        Recorder::run(connection, |recorder| self.submit(cleared, recorder))
    }
}
