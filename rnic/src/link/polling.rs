//! When an offloaded connection's completion queue is polled, and when it is armed.

use iwarp_engine::{Events, Io, Readiness, Turn};

use super::state::RnicLink;
use crate::{error::Error, memory::Memory};

/// A link that a spinning application has found idle this often waits for an event again.
const MAX_EMPTY_POLLS: u32 = 1 << 14;

impl<B: Memory> RnicLink<B> {
    /// Takes events and completions, and arms the queue unless the application is spinning.
    #[inline]
    pub fn receive(&mut self, events: &Events, io: &mut Io<'_>) {
        let (Some(wire), attention) = (&self.wire, &mut self.attention) else {
            return;
        };
        let mut failure = wire.device().failure();
        attention.events |= !events.others.is_empty();
        if events.readiness.contains(Readiness::READABLE) && wire.qp.cq.take_event() {
            attention.armed = false;
        }
        attention.spinning = matches!(io.turn, Turn::Spinning(_));
        // Arming comes before the poll, so that no completion falls between the two.
        if !attention.armed && (!attention.spinning || attention.empty_polls > MAX_EMPTY_POLLS) {
            attention.armed = true;
            if let Err(cause) = wire.qp.cq.arm() {
                failure.get_or_insert(Error::io("arming the device's completion queue", cause));
            }
        }
        if let Some(error) = failure {
            self.fail(error);
        }
        self.finish_call(io);
        self.poll();
        if std::mem::take(&mut self.attention.events) {
            self.take_events(io);
        }
    }
}
