//! Taking memory back from connections that have gone idle.

use std::time::{Duration, Instant};

use super::Engine;
use crate::reactor::Io;

/// A connection that does nothing for this long gives back the room that its bursts took.
const IDLE: Duration = Duration::from_millis(500);

impl Engine {
    #[cold]
    pub(super) fn plan_sweep(&mut self, io: &mut Io) {
        // A simulation's time runs on for as long as an alarm is set.
        if io.clock().is_none() {
            let (due, _) = *self.sweep.get_or_insert((io.now() + IDLE, self.turn));
            io.set_alarm(due);
        }
    }

    /// Trims the connections that have gone idle. Busy ones keep their room, and so never allocate.
    pub(super) fn sweep(&mut self, io: &mut Io, now: Instant) {
        if let Some((_, since)) = self.sweep.take_if(|(due, _)| *due <= now) {
            self.grown.retain(|&key| {
                let slot = &mut self.slots[key];
                if slot.turn < since {
                    slot.link.trim();
                    slot.grown = false;
                }
                slot.grown
            });
        }
        if !self.grown.is_empty() {
            self.plan_sweep(io);
        }
    }
}
