//! The chunks of a long operation that are on one stream, each with its fence.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use super::{Connection, Fence, Recorder, Stream, recorder::Resources};
use crate::{Result, driver::Then};

/// Dropping it waits for the chunks.
pub(crate) struct Chunks {
    stream: Stream,
    /// Each chunk's position, its fence unless it failed, and its scratch memory.
    in_flight: VecDeque<(usize, Option<Fence>, Resources)>,
}

impl Chunks {
    pub(crate) fn new(connection: &Arc<Connection>) -> Result<Self> {
        Ok(Self { stream: connection.stream()?, in_flight: VecDeque::new() })
    }

    pub(crate) fn len(&self) -> usize {
        self.in_flight.len()
    }

    /// Starts the commands of the chunk at `position`.
    pub(crate) fn submit(
        &mut self,
        position: usize,
        steps: impl FnOnce(&mut Recorder<'_>) -> Result<()>,
    ) -> Result<()> {
        self.in_flight.push_back((position, None, Resources::default()));
        let (_, fence, held) = self.in_flight.back_mut().expect("one was just added");
        *fence = self.stream.record(Then::Fence { timed: false }, held, steps)?;
        Ok(())
    }

    /// The position of the oldest chunk that has not ended.
    pub(crate) fn oldest(&mut self) -> Result<Option<usize>> {
        while let Some((_, Some(fence), _)) = self.in_flight.front()
            && fence.poll()?
            && let Some((.., held)) = self.in_flight.pop_front()
        {
            held.release();
        }
        Ok(self.in_flight.front().map(|(position, ..)| *position))
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        self.in_flight.drain(..).for_each(|(.., held)| self.stream.settle(held));
    }
}
