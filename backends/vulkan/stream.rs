//! In-order streams, which Vulkan lacks. One gathers steps, and submits them to the best queue.

use std::ops::Range;

use ash::vk;

use super::{
    Context,
    context::Point,
    fence::{Fence, Query},
    library::Named,
    memory::Buffer,
    queue::MAX_QUEUES,
    shader::{MAX_REGION, MAX_REGIONS, MAX_ROWS, MIN_BYTES, MIN_REGIONS, Runs},
    step::{self, Regions, Span, Step},
};
use crate::{
    Advice, Error, Result,
    base::Place,
    driver::{Command, Then},
    layout::Strip,
};

/// The most that a submission moves within a card's own memory. Systems reset a GPU that spends
/// about two seconds on one.
const MAX_COST: u64 = 1 << 30;
/// A byte costs this much if it crosses the link, or if the device works in host RAM.
const SLOW_BYTE: u64 = 4;
/// Starting a region takes about as long as moving this many bytes.
const REGION_COST: u64 = 16 << 10;
/// The same for a dispatch and its barrier.
const DISPATCH_COST: u64 = 256 << 10;
/// No card's cache has longer lines.
const LINE: u64 = 256;

/// Short regions that are to share a step.
struct List {
    /// The destination and the source.
    buffers: [&'static Buffer; 2],
    regions: Regions,
    cost: u64,
}

pub(super) struct Stream {
    context: &'static Context,
    steps: Vec<Step>,
    cost: u64,
    /// How many of the steps belong to calls that have already succeeded.
    accepted: usize,
    /// What the next submission must follow on each queue: its own last one, and awaited fences.
    after: [u64; MAX_QUEUES],
}

impl Stream {
    pub(super) fn new(context: &'static Context) -> Self {
        Self { context, steps: Vec::new(), cost: 0, accepted: 0, after: [0; MAX_QUEUES] }
    }

    /// As `Driver::submit`, but for [`Then::Wait`] it gives the fence to wait for. If it fails,
    /// those of its steps that were not submitted never will be.
    pub(super) unsafe fn call(
        &mut self,
        command: Command<'_>,
        then: Then,
    ) -> Result<Option<Fence>> {
        self.accepted = self.steps.len();
        // SAFETY: the caller's conditions.
        let outcome = unsafe { self.add(command) }.and_then(|()| match then {
            Then::More => Ok(None),
            Then::Return if self.steps.is_empty() => Ok(None),
            Then::Return => self.submit(None).map(|_| None),
            Then::Fence { .. } | Then::Wait => {
                let mut fence = Fence::new(self.context, then == Then::Fence { timed: true })?;
                fence.point =
                    if fence.query.is_some() { self.submit(fence.query) } else { self.end() }?;
                Ok(Some(fence))
            }
        });
        outcome.inspect_err(|_| self.steps.truncate(self.accepted))
    }

    /// The conditions of `Driver::submit` apply.
    unsafe fn add(&mut self, command: Command<'_>) -> Result<()> {
        // SAFETY: each arm passes on places and lengths that the caller vouches for.
        unsafe {
            match command {
                Command::Await(fence) => {
                    let Point { queue, value } = fence.downcast::<Fence>().point;
                    self.after[queue] = self.after[queue].max(value);
                    Ok(())
                }
                Command::Copy { dst, src, len } => {
                    self.copy(dst, src, &[Strip::single([0; 2], len)])
                }
                Command::CopyRuns { dst, src, strips } => self.copy(dst, src, strips),
                Command::Fill { dst, len, pattern } => self.fill(dst, len, pattern),
                Command::Advise { advice: Advice::Raw(_), .. } => {
                    Err(Error::unsupported("Vulkan takes no vendor's advice"))
                }
                Command::Marker
                | Command::Unmap { .. }
                | Command::Publish { .. }
                | Command::Migrate { .. }
                | Command::Advise { .. } => Ok(()),
                Command::CopyRows { .. } | Command::Helper { .. } | Command::Launch(_) => {
                    Err(Error::unsupported("Vulkan has no such command"))
                }
            }
        }
    }

    fn byte_cost(&self, buffers: [&Buffer; 2]) -> u64 {
        let on_card = self.context.adapter.is_discrete() && buffers.iter().all(|it| it.base == 0);
        if on_card { 1 } else { SLOW_BYTE }
    }

    /// Adds a step, to the next submission if this one has no room.
    fn push(&mut self, step: Step, cost: u64) -> Result<()> {
        if self.cost + cost > MAX_COST && !self.steps.is_empty() {
            self.submit(None)?;
        }
        self.steps.push(step);
        self.cost += cost;
        Ok(())
    }

    unsafe fn copy(&mut self, dst: Place, src: Place, strips: &[Strip]) -> Result<()> {
        // SAFETY: the caller's places are live until the work ends.
        let ((dst, to), (src, from)) = unsafe { (Buffer::at(dst), Buffer::at(src)) };
        let mut list = List { buffers: [dst, src], regions: Regions::new(), cost: 0 };
        for strip in strips {
            let (size, step) = (strip.width as u64, strip.step.map(|step| step as u64));
            let row = |index: u64| vk::BufferCopy {
                dst_offset: to + strip.at[0] as u64 + index * step[0],
                src_offset: from + strip.at[1] as u64 + index * step[1],
                size,
            };
            let at_once = (MAX_REGION / size.max(step[0]).max(step[1])).clamp(1, MAX_ROWS);
            for part in parts(0..strip.count as u64, at_once) {
                let rows = part.end - part.start;
                let runs = Runs { regions: &[row(part.start)], rows, step };
                if rows >= MIN_REGIONS
                    && let Some(dispatch) = Step::by_shader(list.buffers, runs)
                {
                    let cost = rows * size.max(LINE) * self.byte_cost(list.buffers);
                    self.push(dispatch, cost.max(DISPATCH_COST))?;
                } else {
                    part.map(row).try_for_each(|region| self.add_region(&mut list, region))?;
                }
            }
        }
        self.push_list(&mut list)
    }

    /// A short region joins the list. A long one becomes steps of its own, so that it gets as many
    /// threads as it needs.
    fn add_region(&mut self, list: &mut List, region: vk::BufferCopy) -> Result<()> {
        let vk::BufferCopy { src_offset, dst_offset, size } = region;
        let byte_cost = self.byte_cost(list.buffers);
        if size >= MIN_BYTES {
            return parts(0..size, MAX_REGION).try_for_each(|Range { start, end }| {
                let part = vk::BufferCopy {
                    src_offset: src_offset + start,
                    dst_offset: dst_offset + start,
                    size: end - start,
                };
                self.push(Step::copy(list.buffers, [part].into()), part.size * byte_cost)
            });
        }
        let cost = REGION_COST.max(size * byte_cost);
        if list.cost + cost > MAX_COST || list.regions.len() == MAX_REGIONS {
            self.push_list(list)?;
        }
        list.regions.push(region);
        list.cost += cost;
        Ok(())
    }

    fn push_list(&mut self, List { buffers, regions, cost }: &mut List) -> Result<()> {
        if regions.is_empty() {
            return Ok(());
        }
        self.push(Step::copy(*buffers, std::mem::take(regions)), std::mem::take(cost))
    }

    /// The pattern has 1, 2 or 4 bytes.
    unsafe fn fill(&mut self, dst: Place, len: usize, pattern: &[u8]) -> Result<()> {
        // SAFETY: the caller's place is live until the work ends.
        let (buffer, start) = unsafe { Buffer::at(dst) };
        let end = start + len as u64;
        let byte_at =
            |offset: u64| pattern[(offset.wrapping_sub(start) % 4) as usize % pattern.len()];
        let first_word = start.next_multiple_of(4).min(end);
        let words = first_word..(end / 4 * 4).max(first_word);
        let ends: Regions = (start..words.start)
            .chain(words.end..end)
            .map(|at| vk::BufferCopy { src_offset: byte_at(at).into(), dst_offset: at, size: 1 })
            .collect();
        // Two steps, since the bounding range of one would span the words and need a barrier.
        for side in ends.chunk_by(|a, b| a.dst_offset + 1 == b.dst_offset) {
            self.push(Step::copy([buffer, self.context.byte_table()?], side.into()), 0)?;
        }
        let (word, byte_cost) =
            (u32::from_ne_bytes([0, 1, 2, 3].map(byte_at)), self.byte_cost([buffer; 2]));
        // A card fills at half its speed unless the range starts on a line.
        let first_line = words.start.next_multiple_of(LINE).min(words.end);
        let body = parts(first_line..words.end, MAX_COST / byte_cost);
        parts(words.start..first_line, LINE).chain(body).try_for_each(|part| {
            let cost = REGION_COST.max((part.end - part.start) * byte_cost);
            self.push(Step::fill(buffer, part, word), cost)
        })
    }

    /// A point behind all that the stream was given. It is submitted only if it has to be.
    fn end(&mut self) -> Result<Point> {
        let first_two = [0, 1].map(|n| self.awaited().nth(n));
        match first_two {
            [last, None] if self.steps.is_empty() => Ok(last.unwrap_or_default()),
            _ => self.submit(None),
        }
    }

    fn spans(&self) -> impl Iterator<Item = &Span> {
        self.steps.iter().flat_map(|step| &step.spans)
    }

    fn awaited(&self) -> impl Iterator<Item = Point> {
        let points = self.after.iter().enumerate().map(|(queue, &value)| Point { queue, value });
        points.filter(|point| point.value > 0)
    }

    /// A queue that the stream has to wait for in any case, so that its wait blocks no other.
    /// Otherwise the least busy one, so that other streams' long work does not hold it up.
    fn choose_queue(&self) -> Result<usize> {
        // On one queue, each acquire of a shared buffer follows the release before it.
        if self.spans().any(|span| span.buffer.is_shared) {
            return Ok(0);
        }
        let queues = &self.context.queues;
        for Point { queue, value } in self.awaited() {
            if !queues[queue].has_reached(value)? {
                return Ok(queue);
            }
        }
        let mut best = (u64::MAX, 0);
        for (index, queue) in queues.iter().enumerate() {
            best = best.min((queue.backlog()?, index));
        }
        Ok(best.1)
    }

    /// Submits the steps, with `timestamp` behind them.
    fn submit(&mut self, timestamp: Option<Query>) -> Result<Point> {
        let (Context { device, queues, .. }, queue) = (self.context, self.choose_queue()?);
        // A destination needs a flush too, or else the host's cache could later write old bytes over
        // the device's.
        let used: Vec<_> = self.spans().filter_map(Span::atoms).collect();
        // On its own queue, the first barrier orders it.
        let others = self.awaited().filter(|point| point.queue != queue);
        let waits = others.map(|point| (queues[point.queue].semaphore, point.value));
        // SAFETY: the steps are valid, and their buffers live, by the conditions of `add`. A query
        // is reset when it is taken.
        let value = unsafe {
            if !used.is_empty() {
                device.flush_mapped_memory_ranges(&used).named("vkFlushMappedMemoryRanges")?;
            }
            let written = self.steps.iter().filter_map(|step| step.spans[0].atoms());
            queues[queue].submit(waits, written, |commands| {
                step::record(self.context, (commands, queue), &self.steps);
                if let Some((pool, index)) = timestamp {
                    let stage = vk::PipelineStageFlags::BOTTOM_OF_PIPE;
                    device.cmd_write_timestamp(commands, stage, pool, index);
                }
            })
        }?;
        self.steps.clear();
        (self.cost, self.accepted, self.after) = (0, 0, [0; MAX_QUEUES]);
        self.after[queue] = value;
        Ok(Point { queue, value })
    }
}

fn parts(range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    let starts = (0..(range.end - range.start).div_ceil(size)).map(move |n| range.start + n * size);
    starts.map(move |start| start..range.end.min(start + size))
}
