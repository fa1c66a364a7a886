//! What the completions of a device do to its connection.

use super::{phase::Phase, state::RnicLink};
use crate::{error::Error, failure, ffi::*, memory::Memory, tag::Tag, verbs::POLL_BATCH};

/// The most completions in one turn.
const POLL_LIMIT: usize = 128;

impl<B: Memory> RnicLink<B> {
    /// Takes a bounded number of completions. Gives how many.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> usize {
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
                self.complete(&{ wire.qp.cq.polled[index] });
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
    fn complete(&mut self, done: &ibv_wc) {
        let tag = Tag::from(done.wr_id);
        if done.status != IBV_WC_SUCCESS {
            return self.complete_badly(tag, done);
        }
        let received = match (tag, &self.shared) {
            (Tag::Send(sequence), _) => {
                self.counters.operations_sent +=
                    self.sends.complete(sequence, &mut self.completions);
                return self.note_progress();
            }
            (Tag::Nudge, _) => return self.sends.complete_probe(),
            (Tag::Opener, _) => {
                self.sends.complete_probe();
                if let Phase::Opening = self.phase {
                    self.open();
                }
                return;
            }
            (Tag::Shared(key), Some(shared)) => shared.complete(key, done),
            (Tag::Shared(_) | Tag::Receive, _) => self.receives.complete(done),
        };
        self.completions.extend(received);
        self.counters.messages_received += 1;
        if let Phase::Held = self.phase {
            self.open();
        }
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
        let device = self.wire.as_ref().map(|wire| wire.device());
        if let Some(error) =
            device.and_then(|it| failure::of_completion(done, room, it, self.startup.peer))
        {
            self.fail(error);
        }
    }
}
