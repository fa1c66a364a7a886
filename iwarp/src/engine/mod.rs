//! The connections of one completion queue, and what each change to one of them entails.

mod handle;
mod post;
mod slot;
mod trim;
mod turn;

use std::{
    collections::{BTreeSet, VecDeque},
    time::Instant,
};

use arrayvec::ArrayVec;
use mio::Token;
use slab::Slab;

pub(crate) use self::{handle::Handle, slot::Milestone};
use self::{
    slot::Slot,
    turn::{POLLED_LINKS, Ticks},
};
use crate::{
    Completion, ConnectionId, Error, Event, Result, State,
    completion::Completions,
    link::{Context, Link, Status},
    reactor::Io,
    tcp,
};

#[derive(Default)]
pub(crate) struct Engine {
    pub(crate) completions: Completions,
    slots: Slab<Slot>,
    /// The slots that have work, each once.
    ready: VecDeque<usize>,
    /// The slots whose input waits for a receive, longest first.
    starved: VecDeque<usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// The slots whose queues may have grown, and have not been trimmed since.
    grown: BTreeSet<usize>,
    /// When to trim those of them that have done nothing since the turn given.
    sweep: Option<(Instant, u64)>,
    /// How many responders wait for their first FPDU.
    held: usize,
    /// How many links are not finished.
    live: usize,
    turn: u64,
    /// Posts that were served on the spot since the last turn.
    unturned: u32,
    /// The keys of all slots, if the last turn found that all can be skimmed.
    skimmed: ArrayVec<usize, POLLED_LINKS>,
    ticks: Ticks,
    tcp: tcp::Workspace,
}

/// An application that never finds the queue empty still has its input read this often.
const POSTS_PER_TURN: u32 = 64;

impl Engine {
    /// Lets the connections that wait for a receive try again, for as long as `available` says.
    pub(crate) fn feed_starved(&mut self, io: &mut Io, available: impl Fn() -> bool) {
        for _ in 0..self.starved.len() {
            let Some(key) = available().then(|| self.starved.pop_front()).flatten() else {
                break;
            };
            self.slots[key].status.starved = false;
            self.unturned += 1;
            self.change(io, key, |link, cx| link.receive(cx));
        }
    }

    pub(crate) fn watch(&mut self, io: &mut Io, key: usize, id: u64, event: Event) {
        self.slots[key].watches.push((id, event));
        self.settle(io, key, self.completions.len());
    }

    pub(crate) fn state(&self, key: usize) -> State {
        self.slots[key].status.state
    }

    /// Whether there is a completion, and the application has not posted for too long without a turn.
    #[inline]
    pub(crate) fn can_pop(&self) -> bool {
        self.completions.len() > 0 && self.unturned <= POSTS_PER_TURN
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Completion> {
        if self.can_pop() { self.completions.pop() } else { None }
    }

    pub(crate) fn elapsed(&self) -> Error {
        Error::Elapsed { held: self.held > 0 }
    }

    fn insert(
        &mut self,
        io: &mut Io,
        make: impl FnOnce(&mut Context<'_>) -> Result<Box<dyn Link>>,
    ) -> Result<(usize, ConnectionId)> {
        let (entry, id) = (self.slots.vacant_entry(), ConnectionId::next());
        let key = entry.key();
        let (completions, tcp) = (&mut self.completions, &mut self.tcp);
        let link = make(&mut Context { io, token: Token(key), id, completions, tcp })?;
        entry.insert(Slot::new(id, link));
        self.live += 1;
        self.skimmed.clear();
        Ok((key, id))
    }

    /// Calls `f` on a link, and then acts on whatever that changed.
    #[inline]
    fn change<T>(
        &mut self,
        io: &mut Io,
        key: usize,
        f: impl FnOnce(&mut dyn Link, &mut Context<'_>) -> T,
    ) -> T {
        self.change_boxed(io, key, |link, cx| f(&mut **link, cx))
    }

    #[inline]
    fn change_boxed<T>(
        &mut self,
        io: &mut Io,
        key: usize,
        f: impl FnOnce(&mut Box<dyn Link>, &mut Context<'_>) -> T,
    ) -> T {
        let before = self.completions.len();
        let (link, mut cx) = self.lend(io, key);
        let value = f(link, &mut cx);
        self.settle(io, key, before);
        value
    }

    #[inline(always)]
    fn lend<'a>(&'a mut self, io: &'a mut Io, key: usize) -> (&'a mut Box<dyn Link>, Context<'a>) {
        let (slot, completions, tcp) = (&mut self.slots[key], &mut self.completions, &mut self.tcp);
        (&mut slot.link, Context { io, token: Token(key), id: slot.id, completions, tcp })
    }

    /// Acts on a change to a link. `before` is how many completions there were before it.
    fn settle(&mut self, io: &mut Io, key: usize, before: usize) {
        let (link, mut cx) = self.lend(io, key);
        let status = link.settle(&mut cx);
        let slot = &mut self.slots[key];
        let old = std::mem::replace(&mut slot.status, status);
        if old.state == State::AwaitingFirstFpdu
            && matches!(status.state, State::PeerClosed | State::Closed)
        {
            slot.unreleased =
                !slot.link.is_offloaded() && slot.link.details().counters.fpdus_received == 0;
        }
        if !slot.watches.is_empty() {
            slot.complete_watches(&mut self.completions);
        }
        let completed = self.completions.len() - before;
        slot.count(self.turn, completed);
        if completed > 0 && !slot.grown {
            slot.grown = true;
            self.grown.insert(key);
            self.plan_sweep(io);
        }
        io.changed |= completed > 0;
        if status.busy {
            self.schedule(key);
        }
        if (Status { busy: old.busy, ..status }) != old {
            self.track(io, key, old, status);
        }
    }

    /// Keeps the engine's indexes in step with a link's status.
    #[cold]
    fn track(&mut self, io: &mut Io, key: usize, old: Status, new: Status) {
        if new.state != old.state {
            let slot = &self.slots[key];
            let error = slot.link.error().map(tracing::field::display);
            tracing::debug!(connection = %slot.id, peer = %slot.link.details().peer, error, "{}", new.state);
            io.changed = true;
            self.held += usize::from(new.state == State::AwaitingFirstFpdu);
            self.held -= usize::from(old.state == State::AwaitingFirstFpdu);
        }
        if new.deadline != old.deadline {
            if let Some(deadline) = old.deadline {
                self.deadlines.remove(&(deadline, key));
            }
            if let Some(deadline) = new.deadline {
                self.deadlines.insert((deadline, key));
                io.set_alarm(deadline);
            }
        }
        match (old.starved, new.starved) {
            (false, true) => self.starved.push_back(key),
            (true, false) => self.starved.retain(|&starved| starved != key),
            _ => {}
        }
        if new.finished && !old.finished {
            self.live -= 1;
            io.changed = true;
            self.remove_if_done(key);
        }
    }

    fn remove_if_done(&mut self, key: usize) {
        let slot = &self.slots[key];
        if slot.released && slot.status.finished {
            if slot.scheduled {
                self.ready.retain(|&ready| ready != key);
            }
            self.grown.remove(&key);
            self.slots.remove(key);
            self.skimmed.clear();
        }
    }

    #[inline]
    fn schedule(&mut self, key: usize) {
        if !std::mem::replace(&mut self.slots[key].scheduled, true) {
            self.ready.push_back(key);
        }
    }
}
