//! The device's clock, for timed fences.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use ash::vk;

use super::{Context, context::Point, library::Named};
use crate::{Error, Result};

const POOL_SIZE: u32 = 256;

/// A pool, and an index in it.
pub(super) type Query = (vk::QueryPool, u32);

#[derive(Default)]
pub(super) struct Timestamps {
    of_fences: HashMap<Point, Query>,
    /// Those with no fence, each with the point after which the device no longer writes it.
    free: VecDeque<(Query, Point)>,
}

impl Context {
    /// Has `submit` write a query, which is then its point's until that is released.
    pub(super) fn timed(&self, submit: impl FnOnce(Query) -> Result<Point>) -> Result<Point> {
        let query = self.take_query()?;
        let (submitted, mut timestamps) = (submit(query), self.timestamps.lock());
        match submitted {
            Ok(point) => _ = timestamps.of_fences.insert(point, query),
            Err(_) => timestamps.free.push_back((query, Point::default())),
        }
        submitted
    }

    fn take_query(&self) -> Result<Query> {
        let free = &mut self.timestamps.lock().free;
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

    pub(super) fn release_timestamp(&self, point: Point) {
        let Timestamps { of_fences, free } = &mut *self.timestamps.lock();
        free.extend(of_fences.remove(&point).map(|query| (query, point)));
    }

    /// The time between two timed points. It fails unless both are reached.
    pub(super) fn time_between(&self, points: [Point; 2]) -> Result<Duration> {
        let [from, to] = points.map(|point| {
            let query = self.timestamps.lock().of_fences.get(&point).copied();
            let (pool, index) =
                query.ok_or_else(|| Error::unsupported("the device's queues have no clock"))?;
            let (mut ticks, flags) = ([0u64], vk::QueryResultFlags::TYPE_64);
            // SAFETY: the pool is live, and the result has room for one query.
            unsafe { self.device.get_query_pool_results(pool, index, &mut ticks, flags) }
                .named("vkGetQueryPoolResults")
                .map(|()| ticks[0])
        });
        // The counter wraps. Shifted to the top, a difference that is negative shows as one.
        let unused = 64 - self.adapter.timestamp_bits;
        let ticks = (to?.wrapping_sub(from?) << unused).cast_signed() >> unused;
        let nanos =
            ticks.max(0) as f64 * f64::from(self.adapter.properties.limits.timestamp_period);
        Duration::try_from_secs_f64(nanos / 1e9)
            .map_err(|_| Error::unsupported("the device's clock has no usable period"))
    }
}
