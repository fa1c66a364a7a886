//! Posting work, and whether it leaves at once or is gathered for the next turn.

use iwarp_rdmap as rdmap;

use super::Engine;
use crate::{Error, Memory, PostError, Result, reactor::Io};

/// With more posts and completions than this on its hands, the application is streaming and will
/// be back soon, so its posts wait to share a system call.
const LONE_POSTS: usize = 4;

impl Engine {
    /// Queues `work`, and sends it unless `more` follows or the application is streaming.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        io: &mut Io,
        key: usize,
        (mut work, borrowed): (rdmap::Work<Memory>, &[u8]),
        more: bool,
    ) -> Result<(), PostError> {
        if !borrowed.is_empty() {
            work.buffer = Memory::Copied(self.completions.copy(borrowed));
        }
        // Unsignalled work leaves no completion to wait for, so gathering must not be what stops it.
        if !work.signalled && self.slots[key].gathering && self.slots[key].link.is_full() {
            self.flush(io, key);
        }
        let alone = work.signalled && self.completions.is_caught_up();
        let slot = &mut self.slots[key];
        let gathers = slot.gathering || slot.count(self.turn, 1) > LONE_POSTS && !alone || more;
        let posted = match gathers {
            true => slot.link.post(work).map(|()| self.gather(key)),
            false => {
                let (link, mut cx) = self.lend(io, key);
                let before = cx.completions.len();
                link.post_now(work, &mut cx).map(|changed| {
                    self.unturned += 1;
                    if changed {
                        self.settle(io, key, before);
                    }
                })
            }
        };
        posted.map_err(|mut refused| {
            self.completions.reclaim(&mut refused.memory);
            refused
        })
    }

    #[inline(always)]
    pub(crate) fn post_receive(
        &mut self,
        io: &mut Io,
        key: usize,
        id: u64,
        memory: Memory,
    ) -> Result<(), PostError> {
        if let Some(flaw) = memory.flaw() {
            return Err(PostError { error: Error::Invalid(flaw), memory });
        }
        if self.slots[key].link.post_receive(id, memory)? {
            self.settle(io, key, self.completions.len());
        }
        Ok(())
    }

    #[inline(always)]
    fn gather(&mut self, key: usize) {
        if !std::mem::replace(&mut self.slots[key].gathering, true) {
            self.schedule(key);
        }
    }

    pub(crate) fn flush(&mut self, io: &mut Io, key: usize) {
        self.slots[key].gathering = false;
        self.change(io, key, |link, cx| link.flush(cx));
        // A list that has left needs no turn.
        if !self.slots[key].status.busy && self.ready.back() == Some(&key) {
            self.ready.pop_back();
            self.slots[key].scheduled = false;
        }
    }
}
