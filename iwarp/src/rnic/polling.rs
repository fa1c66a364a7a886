//! When an offloaded connection's completion queue is polled or armed, and what its completions do.

use iwarp_engine::{Next, Turn};

use super::{failure, ffi::*, link::RnicLink, startup::Phase, tag::Tag, verbs::POLL_BATCH};
use crate::{Error, rnic::Context};

#[derive(Default)]
pub(super) struct Attention {
    /// The identifier may have events.
    pub(super) events: bool,
    /// The completion channel may have an event.
    pub(super) notified: bool,
    /// The next completion will raise one. Until then, the link must be polled.
    armed: bool,
    /// The last poll left completions behind.
    more: bool,
    empty_polls: u32,
    /// The application was spinning in the last run.
    spinning: bool,
}

/// The most completions in one turn.
const POLL_LIMIT: usize = 128;

/// A link that a spinning application has found idle this often waits for an event again.
const PATIENCE: u32 = 1 << 14;

impl Attention {
    #[inline]
    pub(super) fn next(&self) -> Next {
        match self.armed {
            false if self.spinning => Next::Poll,
            true if !self.events && !self.more => Next::Event,
            _ => Next::Turn,
        }
    }
}

impl RnicLink {
    /// Takes events and completions, and arms the queue unless the application is spinning.
    #[inline]
    pub(super) fn attend(&mut self, cx: &mut Context<'_, '_>) {
        let (Some(wire), attention) = (&self.wire, &mut self.attention) else {
            return;
        };
        if std::mem::take(&mut attention.notified) && wire.qp.cq.take_event() {
            attention.armed = false;
        }
        attention.spinning = matches!(cx.io().turn, Turn::Spinning(_));
        // Arming comes before the poll, so that no completion falls between the two.
        if !attention.armed && (!attention.spinning || attention.empty_polls > PATIENCE) {
            attention.armed = true;
            if let Err(cause) = wire.qp.cq.arm() {
                self.fail(Error::io("arming the device's completion queue", cause));
            }
        }
        self.poll(cx);
        if std::mem::take(&mut self.attention.events) {
            self.take_events(cx);
        }
    }

    /// Takes a bounded number of completions. Gives how many.
    #[inline(always)]
    pub(super) fn poll(&mut self, cx: &mut Context<'_, '_>) -> usize {
        let (mut taken, mut more) = (0, true);
        while more
            && taken < POLL_LIMIT
            && let Some(wire) = &mut self.wire
        {
            let count = wire.qp.cq.poll().unwrap_or_else(|cause| {
                self.fail(Error::io("polling the device", cause));
                0
            });
            for index in 0..count {
                let Some(wire) = &self.wire else { break };
                self.complete(&{ wire.qp.cq.polled[index] }, cx);
            }
            (taken, more) = (taken + count, count == POLL_BATCH);
        }
        self.attention.more = more;
        self.attention.empty_polls = match taken {
            0 => self.attention.empty_polls.saturating_add(1),
            _ => 0,
        };
        taken
    }

    #[inline(always)]
    fn complete(&mut self, done: &ibv_wc, cx: &mut Context<'_, '_>) {
        let tag = Tag::from(done.wr_id);
        if done.status != IBV_WC_SUCCESS {
            return self.complete_badly(tag, done);
        }
        match (tag, &self.shared) {
            (Tag::Send(sequence), _) => {
                self.counters.operations_sent += self.sends.complete(sequence, cx);
                return self.note_progress();
            }
            (Tag::Nudge, _) => return self.sends.complete_probe(),
            (Tag::Opener, _) => {
                self.sends.complete_probe();
                return self.handle_opened();
            }
            (Tag::Shared(key), Some(shared)) => shared.complete(key, done, cx),
            (Tag::Shared(_) | Tag::Receive, _) => self.receives.complete(done, cx),
        }
        self.counters.messages_received += 1;
        self.handle_first_message();
        self.note_progress();
    }

    /// Completions are all that a device shows of a connection's progress. Each restarts a close.
    #[inline(always)]
    fn note_progress(&mut self) {
        if self.closing && matches!(self.phase, Phase::Open) {
            self.deadline = None;
        }
    }

    #[cold]
    fn complete_badly(&mut self, tag: Tag, done: &ibv_wc) {
        self.stop();
        let room = match (tag, &self.shared) {
            (Tag::Shared(key), Some(shared)) => {
                self.spoilt.push(key);
                Some(shared.capacity(key))
            }
            (Tag::Receive, _) => Some(self.receives.next_capacity()),
            // That the peer closed under a request of the library's own is no failure.
            (Tag::Opener | Tag::Nudge, _) => return,
            _ => None,
        };
        let device = self.wire.as_ref().map(|wire| &*wire.domain.pd.device);
        if let Some(error) =
            device.and_then(|it| failure::of_completion(done, room, it, self.startup.peer))
        {
            self.fail(error);
        }
    }
}
