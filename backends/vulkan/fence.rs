//! Fences, and the device's clock for timed ones.

use std::{any::Any, time::Duration};

use ash::vk;

use super::{Context, context::Point, library::Named};
use crate::{Error, Result, driver::DriverFence};

const POOL_SIZE: u32 = 256;

/// A pool of timestamps, and an index in it.
pub(super) type Query = (vk::QueryPool, u32);

pub(super) struct Fence {
    context: &'static Context,
    pub(super) point: Point,
    /// The timestamp that the submission writes, if it is timed.
    pub(super) query: Option<Query>,
}

impl Fence {
    /// It stands for no work until it is given a point.
    pub(super) fn new(context: &'static Context, timed: bool) -> Result<Self> {
        let is_timed = timed && context.adapter.timestamp_bits > 0;
        let query = is_timed.then(|| context.take_query()).transpose()?;
        Ok(Self { context, point: Point::default(), query })
    }

    fn ticks(&self) -> Result<u64> {
        let no_clock = || Error::unsupported("the device's queues have no clock");
        let (pool, index) = self.query.ok_or_else(no_clock)?;
        let (mut ticks, flags) = ([0u64], vk::QueryResultFlags::TYPE_64);
        // SAFETY: the query is this fence's. One that is not written yet gives an error.
        unsafe { self.context.device.get_query_pool_results(pool, index, &mut ticks, flags) }
            .named("vkGetQueryPoolResults")
            .map(|()| ticks[0])
    }
}

impl DriverFence for Fence {
    fn backend(&self) -> &dyn Any {
        self
    }

    fn poll(&self) -> Result<bool> {
        self.context.poll(self.point)
    }

    fn wait(&self) -> Result<()> {
        self.context.wait(self.point)
    }

    fn since(&self, earlier: &dyn DriverFence) -> Result<Duration> {
        let (adapter, from) = (&self.context.adapter, earlier.downcast::<Self>().ticks()?);
        // The counter wraps. Shifted to the top, a difference that is negative shows as one.
        let unused = 64 - adapter.timestamp_bits;
        let ticks = (self.ticks()?.wrapping_sub(from) << unused).cast_signed() >> unused;
        let nanos = ticks.max(0) as f64 * f64::from(adapter.properties.limits.timestamp_period);
        Duration::try_from_secs_f64(nanos / 1e9)
            .map_err(|_| Error::unsupported("the device's clock has no usable period"))
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Some(query) = self.query {
            self.context.free_queries.lock().push_back((query, self.point));
        }
    }
}

impl Context {
    fn take_query(&self) -> Result<Query> {
        let free = &mut self.free_queries.lock();
        loop {
            if let Some(&((pool, index), Point { queue, value })) = free.front()
                && self.queues[queue].has_reached(value)?
            {
                free.pop_front();
                // SAFETY: nothing else has the query, and no command that uses it is pending.
                unsafe { self.device.reset_query_pool(pool, index, 1) };
                return Ok((pool, index));
            }
            let info = vk::QueryPoolCreateInfo::default()
                .query_type(vk::QueryType::TIMESTAMP)
                .query_count(POOL_SIZE);
            // SAFETY: the description is complete. The pool lives as long as the device.
            let pool =
                unsafe { self.device.create_query_pool(&info, None) }.named("vkCreateQueryPool")?;
            (0..POOL_SIZE).for_each(|index| free.push_front(((pool, index), Point::default())));
        }
    }
}
