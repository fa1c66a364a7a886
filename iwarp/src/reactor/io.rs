use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::Instant,
};

use mio::{Interest, Registry, Token, unix::SourceFd};

use super::{TIMER, timer::Timer};
use crate::sim::Clock;

/// What a driven state can ask of its reactor: events, an alarm, and the time.
pub(crate) struct Io {
    /// Set by the state when something happened that a waiter might be waiting for.
    pub(crate) changed: bool,
    /// This turn is a poll by an application that has no event loop, so no wake-up need be arranged
    /// as long as the state says that it is busy.
    pub(crate) spinning: bool,
    registry: Arc<Registry>,
    /// Being a descriptor, the alarm also wakes a loop that this reactor is nested in.
    timer: Timer,
    alarm: Option<Instant>,
    rung: bool,
    clock: Option<Arc<dyn Clock>>,
}

impl Io {
    pub(super) fn new(registry: Arc<Registry>, clock: Option<Arc<dyn Clock>>) -> io::Result<Self> {
        let io = Self {
            changed: false,
            spinning: false,
            registry,
            timer: Timer::new()?,
            alarm: None,
            rung: false,
            clock,
        };
        io.register(&io.timer, TIMER, Interest::READABLE)?;
        Ok(io)
    }

    /// Asks for edge-triggered events. They end when the descriptor is closed.
    pub(crate) fn register(
        &self,
        fd: &impl AsFd,
        token: Token,
        interest: Interest,
    ) -> io::Result<()> {
        self.registry.register(&mut SourceFd(&fd.as_fd().as_raw_fd()), token, interest)
    }

    pub(crate) fn deregister(&self, fd: &impl AsFd) {
        // It fails only for a descriptor that was not registered, which is the aim.
        _ = self.registry.deregister(&mut SourceFd(&fd.as_fd().as_raw_fd()));
    }

    pub(crate) fn now(&self) -> Instant {
        self.clock.as_ref().map_or_else(Instant::now, |clock| clock.now())
    }

    #[inline]
    pub(crate) fn clock(&self) -> Option<&Arc<dyn Clock>> {
        self.clock.as_ref()
    }

    /// When the alarm rings next.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.alarm
    }

    /// Has the alarm ring at `deadline`, unless it rings sooner.
    pub(crate) fn set_alarm(&mut self, deadline: Instant) {
        let now = self.now();
        let deadline = match self.alarm {
            Some(alarm) if now < alarm && alarm <= deadline => return,
            // One that rang during turns that skipped epoll must ring again to be noticed.
            Some(alarm) => alarm.min(deadline),
            None => deadline,
        };
        self.alarm = Some(deadline);
        if self.clock.is_none() {
            self.timer.set(deadline.saturating_duration_since(now));
        }
    }

    /// The time, if the alarm has rung. The state then sets it again for its next deadline.
    #[inline]
    pub(crate) fn take_alarm(&mut self) -> Option<Instant> {
        let rung = match &self.clock {
            None => std::mem::take(&mut self.rung),
            Some(clock) => self.alarm.is_some_and(|alarm| alarm <= clock.now()),
        };
        rung.then(|| {
            self.alarm = None;
            self.now()
        })
    }

    pub(super) fn handle_timer(&mut self) {
        self.rung = true;
    }
}
