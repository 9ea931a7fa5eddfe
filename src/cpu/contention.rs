//! How many threads a short job can count on, as learnt from how promptly copiers get a core.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// A thread gets an idle core well within this time, and a busy one at the scheduler's next tick.
const PROMPT: Duration = Duration::from_micros(500);
/// After a delay, no more threads are tried for this many times as long, so that failed tries cost
/// a percent or two.
const HOLD_FACTOR: u32 = 64;
const MAX_HOLD: Duration = Duration::from_millis(250);
/// Fewer threads gain little over one, and each can be preempted with a piece in hand.
const MIN_TEAM: usize = 4;
/// Even an idle machine now and then puts a copier behind another, which soon gives way. So a wait
/// up to this long is excused, once for each few prompt copiers. A few excuses can be saved up.
const EXCUSABLE: Duration = Duration::from_micros(1500);
const PROMPT_PER_EXCUSE: usize = 4;
const MAX_CREDIT: usize = 4 * PROMPT_PER_EXCUSE;

pub(super) struct Contention {
    /// How many threads, the caller included, have lately all had a core.
    threads: usize,
    held_until: Option<Instant>,
    /// The prompt copiers that have not yet excused a late one.
    credit: usize,
}

impl Default for Contention {
    fn default() -> Self {
        Self { threads: usize::MAX, held_until: None, credit: 0 }
    }
}

impl Contention {
    /// Whether a copier was late a short while ago.
    pub(super) fn is_held(&self, now: Instant) -> bool {
        self.held_until.is_some_and(|until| now < until)
    }

    pub(super) fn threads(&self, now: Instant) -> usize {
        if self.is_held(now) { self.threads } else { self.threads.saturating_mul(2).max(MIN_TEAM) }
    }

    /// Notes that a copier, one of `threads` at work out of `max`, has waited so long for a core.
    pub(super) fn note(&mut self, (threads, max): (usize, usize), waited: Duration, now: Instant) {
        if waited <= PROMPT {
            self.credit = MAX_CREDIT.min(self.credit + 1);
            if !self.is_held(now) && threads >= MIN_TEAM.min(max) {
                self.threads = self.threads.max(threads);
            }
        } else if let Some(left) = self.credit.checked_sub(PROMPT_PER_EXCUSE)
            && waited <= EXCUSABLE
        {
            self.credit = left;
        } else {
            let half = self.threads.min(max) / 2;
            (self.threads, self.credit) = (if half < MIN_TEAM { 1 } else { half }, 0);
            self.held_until = self.held_until.max(Some(now + MAX_HOLD.min(HOLD_FACTOR * waited)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_copiers_cut_the_estimate_and_prompt_ones_restore_it() {
        let (mut contention, mut now) = (Contention::default(), Instant::now());
        for threads in [8, 4, 1, 1] {
            contention.note((16, 16), 2 * PROMPT, now);
            contention.note((16, 16), PROMPT, now);
            assert_eq!(contention.threads(now), threads);
        }
        now += HOLD_FACTOR * 2 * PROMPT;
        for threads in [4, 8, 16] {
            assert_eq!(contention.threads(now), threads);
            contention.note((threads, 16), PROMPT, now);
        }
    }

    #[test]
    fn only_a_few_late_copiers_among_prompt_ones_are_excused() {
        let (mut contention, now) = (Contention::default(), Instant::now());
        let mut job = |prompt, late| {
            (0..prompt).for_each(|_| contention.note((16, 16), PROMPT, now));
            (0..late).for_each(|_| contention.note((16, 16), 2 * PROMPT, now));
            contention.threads(now).min(16)
        };
        assert!((0..100).all(|_| job(13, 2) == 16));
        assert_eq!((job(0, 6), job(16, 0)), (1, 1));

        let mut contention = Contention { credit: MAX_CREDIT, ..Contention::default() };
        contention.note((16, 16), 2 * EXCUSABLE, now);
        assert_eq!(contention.threads(now), 8);
    }
}
