//! Dropped queues with work still on their streams. One thread sees all of a device's out.

use std::{io, sync::Arc, time::Duration};

use super::{Timeline, timeline::Worker};
use crate::{
    process,
    sync::{self, Mutex},
};

const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Those that the thread has yet to take, or `None` while there is no thread.
#[derive(Default)]
pub(crate) struct Orphans(Mutex<Option<Vec<Arc<Timeline>>>>);

impl Orphans {
    pub(super) fn add(&self, timeline: &Arc<Timeline>) -> io::Result<()> {
        let mut waiting = self.0.lock();
        if waiting.is_none() {
            let link = timeline.link.clone();
            sync::spawn("memdom-orphans", move || {
                link.orphans.watch();
                process::in_background(|| drop(link));
            })?;
        }
        waiting.get_or_insert_default().push(timeline.clone());
        Ok(())
    }

    /// Polls, since a wait for one would keep the others' streams and scratch memory.
    fn watch(&self) {
        let (mut watched, mut nap) = (Vec::<Arc<Timeline>>::new(), SHORTEST_NAP);
        loop {
            let mut waiting = self.0.lock();
            watched.append(waiting.get_or_insert_default());
            if watched.is_empty() {
                return *waiting = None;
            }
            drop(waiting);
            process::in_background(|| watched.retain(|timeline| !timeline.release_if_ended()));
            sync::sleep(nap);
            nap = LONGEST_NAP.min(2 * nap);
        }
    }
}

impl Timeline {
    /// For one that is closed. Says whether it needs no more watching.
    fn release_if_ended(&self) -> bool {
        loop {
            let mut state = self.state.lock();
            // A callback has started its own worker, which sees it out.
            if state.worker != Worker::Absent {
                return true;
            }
            let Some(oldest) = state.flying.front().map(|flight| flight.last) else {
                self.release_stream(&mut state);
                return true;
            };
            drop(state);
            if !self.poll(oldest).unwrap_or(false) {
                return false;
            }
        }
    }
}
