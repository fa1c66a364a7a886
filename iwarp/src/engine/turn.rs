//! One turn of the engine: events in, each connection that has work served once, then deadlines.

use std::time::Instant;

use super::{Engine, POSTS_PER_TURN};
use crate::{
    link::{DEVICE_KEY, KEY_BITS},
    reactor::{Driven, Io},
    rnic::is_device_failure,
};

/// Up to this many offloaded links are polled directly, which takes no system call.
pub(super) const POLLED_LINKS: usize = 16;

impl Driven for Engine {
    fn handle_event(&mut self, event: &mio::event::Event) {
        // An event may outlive its link, and then at worst prompts the slot's next one to look.
        let key = event.token().0 & KEY_BITS;
        if key == DEVICE_KEY {
            return self.handle_device_event(event);
        }
        if let Some(slot) = self.slots.get_mut(key) {
            slot.link.handle_event(event);
            self.schedule(key);
        }
    }

    #[inline(always)]
    fn skim(&mut self, io: &mut Io) -> bool {
        // Connection events and the alarm still come through epoll, so each tick has a whole turn.
        if self.skimmed.is_empty() || self.ticks.has_ticked() {
            return false;
        }
        (self.turn, self.unturned) = (self.turn + 1, 0);
        let mut enough = true;
        for index in 0..self.skimmed.len() {
            let (key, before) = (self.skimmed[index], self.completions.len());
            let (link, mut cx) = self.lend(io, key);
            let steady = link.skim(&mut cx);
            let (slot, completed) = (&mut self.slots[key], self.completions.len() - before);
            slot.count(self.turn, completed);
            io.changed |= completed > 0;
            if !steady || slot.gathering {
                self.schedule(key);
                enough = false;
            }
        }
        if !enough {
            self.run(io);
        }
        true
    }

    #[inline]
    fn probe(&mut self, io: &Io) -> bool {
        let simulated = io.clock().is_some();
        if io.spinning && self.skimmed.is_empty() {
            self.choose_skimmed();
        }
        // The alarm comes through epoll, so with a deadline set each tick has a whole turn.
        if !simulated
            && (self.slots.len() != 1 || !self.deadlines.is_empty() && self.ticks.has_ticked())
        {
            return false;
        }
        let mut enough = true;
        // Taking no more than there are stops short of a long run of vacant slots.
        let count = self.slots.len();
        for (key, slot) in self.slots.iter_mut().take(count) {
            enough &= slot.link.probe();
            if !std::mem::replace(&mut slot.scheduled, true) {
                self.ready.push_back(key);
            }
        }
        enough || simulated
    }

    fn run(&mut self, io: &mut Io) {
        self.turn += 1;
        self.unturned = 0;
        for _ in 0..self.ready.len() {
            let Some(key) = self.ready.pop_front() else {
                break;
            };
            let slot = &mut self.slots[key];
            slot.scheduled = false;
            let gathered = std::mem::take(&mut slot.gathering);
            self.change(io, key, |link, cx| {
                link.receive(cx);
                if gathered { link.flush_gathered(cx) } else { link.flush(cx) }
            });
        }
        // After the input, so that what has arrived counts even if this turn comes late.
        if let Some(now) = io.take_alarm() {
            self.expire(io, now);
            self.sweep(io, now);
        }
    }

    #[inline]
    fn is_busy(&self) -> bool {
        !self.ready.is_empty() || self.unturned > POSTS_PER_TURN
    }

    fn is_drained(&self) -> bool {
        self.live == 0
    }
}

impl Engine {
    /// Passes on an event of a whole device, if it is one that concerns every link on it.
    #[cold]
    fn handle_device_event(&mut self, event: &mio::event::Event) {
        if !is_device_failure(event) {
            return;
        }
        let offloaded = self.slots.iter().filter(|(_, it)| it.link.is_offloaded());
        for key in offloaded.map(|(key, _)| key).collect::<Vec<_>>() {
            self.slots[key].link.handle_event(event);
            self.schedule(key);
        }
    }

    /// Has later polls skim the links, if all are on devices and few enough to be polled in turn.
    #[inline]
    fn choose_skimmed(&mut self) {
        let count = self.slots.len();
        let slots = || self.slots.iter().take(count);
        if count <= POLLED_LINKS && slots().all(|(_, it)| it.link.is_offloaded()) {
            self.skimmed = slots().map(|(key, _)| key).collect();
        }
    }

    fn expire(&mut self, io: &mut Io, now: Instant) {
        while let Some(&(deadline, key)) = self.deadlines.first() {
            if deadline > now {
                return io.set_alarm(deadline);
            }
            self.deadlines.pop_first();
            self.slots[key].status.deadline = None;
            self.change(io, key, |link, cx| link.handle_timeout(now, cx));
        }
    }
}

/// The kernel's coarse clock, which moves every few milliseconds and is read with no system call.
#[derive(Default)]
pub(super) struct Ticks(Option<nix::sys::time::TimeSpec>);

impl Ticks {
    /// Whether the clock has moved since the last call.
    #[inline]
    fn has_ticked(&mut self) -> bool {
        let now = nix::time::ClockId::CLOCK_MONOTONIC_COARSE.now().ok();
        now.is_none() || std::mem::replace(&mut self.0, now) != now
    }
}
