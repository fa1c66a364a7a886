//! Whether a worker that has served a peer spins before it sleeps.
//!
//! **The rule.** Waking a thread on an idle processor takes longer than a round trip. So a worker that has
//! found work looks for more for a moment. Each time in a row that none comes, it passes twice as many
//! such chances by. If it is preempted meanwhile, someone else needs the processor, and it stays away for
//! long.
//!
//! This module only decides. It reads no clock and makes no system call.

use std::time::{Duration, Instant};

use crate::tuning::Optimisation;

const LINGER: Duration = Duration::from_micros(60);
const MOST_PASSED: u32 = 1023;

/// Two looks this far apart show a preemption. It bars lingering for a multiple of the time lost.
const PREEMPTED: Duration = Duration::from_micros(500);
const BAR: u32 = 64;
const LONGEST_BAR: Duration = Duration::from_secs(2);

/// The record of one worker.
#[derive(Debug, Default)]
pub(crate) struct Lingering {
    /// How many chances the next failure costs, and how many are still to pass.
    penalty: u32,
    to_pass: u32,
    barred_until: Option<Instant>,
}

impl Lingering {
    /// Calls `look` until it finds something, if it is worth a try. Gives whether it found any.
    pub(crate) fn linger(
        &mut self,
        now: impl Fn() -> Instant,
        mut look: impl FnMut() -> bool,
    ) -> bool {
        if self.to_pass > 0 || !Optimisation::Lingering.is_on() {
            self.to_pass = self.to_pass.saturating_sub(1);
            return false;
        }
        let start = now();
        let mut last = start;
        while self.barred_until.is_none_or(|end| end <= start) && last < start + LINGER {
            let found = look();
            let gap = now() - last;
            last += gap;
            if gap > PREEMPTED {
                self.barred_until = Some(last + (gap * BAR).min(LONGEST_BAR));
            }
            if found {
                self.penalty /= 2;
                return true;
            }
        }
        if last > start {
            self.to_pass = self.penalty;
            self.penalty = MOST_PASSED.min(2 * self.penalty + 1);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Worker(Lingering, Cell<Instant>);

    impl Worker {
        fn new() -> Self {
            Self(Lingering::default(), Instant::now().into())
        }

        /// Has a chance in which work comes after `micros`, with looks of `step`. Gives whether it looked.
        fn looks(&mut self, micros: u64, step: u64) -> bool {
            let (start, mut looked) = (self.1.get(), false);
            let look = || {
                self.1.set(self.1.get() + Duration::from_micros(step));
                looked = true;
                self.1.get() >= start + Duration::from_micros(micros)
            };
            self.0.linger(|| self.1.get(), look);
            self.1.set(self.1.get().max(start + Duration::from_micros(micros)));
            looked
        }
    }

    #[test]
    fn it_spins_for_a_quick_peer_and_hardly_ever_for_a_slow_one() {
        let mut worker = Worker::new();
        assert!((0..100).all(|_| worker.looks(20, 1)));
        assert!((0..10_000).filter(|_| worker.looks(200, 1)).count() < 25);
        assert!((0..2000).filter(|_| worker.looks(20, 1)).count() > 950);
    }

    #[test]
    fn it_leaves_a_processor_that_another_thread_wants() {
        let mut worker = Worker::new();
        assert!(worker.looks(20, 3000));
        assert_eq!((0..).find(|_| worker.looks(20, 1)), Some(3000 * 64 / 20));
    }
}
