//! The connections of one completion queue, and whose turn it is.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use mio::Token;
use slab::Slab;

use crate::{
    Completion, CompletionQueue, ConnectionId, Error, Event, Kind, Memory, Outcome, PostError,
    Result, State, Wait, Work,
    link::{Completions, Context, DEVICE_KEY, KEY_BITS, Link, Status, Ticks},
    reactor::{Driven, Io, Reactor},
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
    ticks: Ticks,
    tcp: tcp::Workspace,
}

/// A share in one connection. Its slot stays until the last share is gone and the link is finished.
#[derive(Clone)]
pub(crate) struct Handle(Arc<Share>);

struct Share {
    queue: CompletionQueue,
    key: usize,
}

struct Slot {
    id: ConnectionId,
    link: Box<dyn Link>,
    status: Status,
    scheduled: bool,
    /// Posts are being gathered for the next turn.
    gathering: bool,
    released: bool,
    grown: bool,
    /// The peer closed without ever releasing this responder.
    unreleased: bool,
    /// The turn in which `burst` was counted.
    turn: u64,
    /// Posts and completions since that turn began.
    burst: usize,
    watches: Vec<(u64, Event)>,
}

/// With more posts and completions than this on its hands, the application is streaming and will
/// be back soon, so its posts wait to share a system call.
const LONE_POSTS: usize = 4;

/// An application that never finds the queue empty still has its input read this often.
const POSTS_PER_TURN: u32 = 64;

/// A connection that does nothing for this long gives back the room that its bursts took.
const IDLE: Duration = Duration::from_millis(500);

/// Up to this many offloaded links are polled directly, which takes no system call.
const POLLED_LINKS: usize = 16;

impl Handle {
    /// Adds the link that `make` gives to the engine of `queue`.
    pub(crate) fn new(
        queue: &CompletionQueue,
        make: impl FnOnce(&mut Context<'_>) -> Result<Box<dyn Link>>,
    ) -> Result<(Self, ConnectionId)> {
        let mut locked = queue.reactor().lock();
        let inner = &mut *locked;
        let (key, id) = inner.state.insert(&mut inner.io, make)?;
        Ok((
            Self(Arc::new(Share {
                queue: queue.clone(),
                key,
            })),
            id,
        ))
    }

    #[inline]
    pub(crate) fn reactor(&self) -> &Reactor<Engine> {
        self.0.queue.reactor()
    }

    /// Calls `f` with the engine and this connection's key.
    #[inline(always)]
    pub(crate) fn with<T>(&self, f: impl FnOnce(&mut Engine, &mut Io, usize) -> T) -> T {
        let mut locked = self.reactor().lock();
        let inner = &mut *locked;
        f(&mut inner.state, &mut inner.io, self.0.key)
    }

    /// For calls that make no work and complete none.
    #[inline]
    pub(crate) fn with_link<T>(&self, f: impl FnOnce(&mut dyn Link) -> T) -> T {
        self.with(|engine, _, key| f(&mut *engine.slots[key].link))
    }

    /// For calls that may make work or complete some.
    #[inline]
    pub(crate) fn change<T>(&self, f: impl FnOnce(&mut dyn Link, &mut Context<'_>) -> T) -> T {
        self.with(|engine, io, key| engine.change(io, key, f))
    }

    /// Lets `f` put another link in the place of an idle one.
    pub(crate) fn replace<T>(
        &self,
        f: impl FnOnce(&mut Box<dyn Link>, &mut Context<'_>) -> T,
    ) -> T {
        self.with(|engine, io, key| engine.change_boxed(io, key, f))
    }

    /// Whether `event` has happened, or never will.
    pub(crate) fn reached(&self, engine: &mut Engine, event: Milestone) -> Option<Result<()>> {
        engine.slots[self.0.key].reached(event)
    }
}

/// A point in a connection's life that can be waited for.
#[derive(Clone, Copy)]
pub(crate) enum Milestone {
    Replied,
    Event(Event),
    /// Both halves are closed.
    Finished,
}

impl Engine {
    /// Queues `work`, and sends it unless `more` follows or the application is streaming.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        io: &mut Io,
        key: usize,
        mut work: Work<'_>,
        more: bool,
    ) -> Result<(), PostError> {
        if let Err(error) = work.prepare(|bytes| self.completions.copy(bytes)) {
            return Err(PostError {
                error,
                memory: work.inner.buffer,
            });
        }
        // Unsignalled work leaves no completion to wait for, so gathering must not be what stops it.
        if !work.inner.signalled && self.slots[key].gathering && self.slots[key].link.is_full() {
            self.flush(io, key);
        }
        let alone = work.inner.signalled && self.completions.is_caught_up();
        let slot = &mut self.slots[key];
        if let Err(mut refused) = slot.link.post(work.inner) {
            self.completions.reclaim(&mut refused.memory);
            return Err(refused);
        }
        if slot.gathering {
            return Ok(());
        }
        if slot.count(self.turn, 1) > LONE_POSTS && !alone || more {
            slot.gathering = true;
            self.schedule(key);
        } else {
            self.unturned += 1;
            self.flush(io, key);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn post_receive(
        &mut self,
        io: &mut Io,
        key: usize,
        id: u64,
        memory: Memory,
    ) -> Result<(), PostError> {
        if let Err(error) = memory.check() {
            return Err(PostError { error, memory });
        }
        if self.slots[key].link.post_receive(id, memory)? {
            self.change(io, key, |_, _| ());
        }
        Ok(())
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
        self.change(io, key, |_, _| ());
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
        if self.can_pop() {
            self.completions.pop()
        } else {
            None
        }
    }

    pub(crate) fn elapsed(&self) -> Error {
        Error::Elapsed {
            held: self.held > 0,
        }
    }

    fn insert(
        &mut self,
        io: &mut Io,
        make: impl FnOnce(&mut Context<'_>) -> Result<Box<dyn Link>>,
    ) -> Result<(usize, ConnectionId)> {
        let (entry, id) = (self.slots.vacant_entry(), ConnectionId::next());
        let key = entry.key();
        let (completions, tcp) = (&mut self.completions, &mut self.tcp);
        let link = make(&mut Context {
            io,
            token: Token(key),
            id,
            completions,
            tcp,
        })?;
        entry.insert(Slot {
            id,
            link,
            status: Status {
                state: State::Idle,
                busy: false,
                starved: false,
                finished: false,
                deadline: None,
            },
            scheduled: false,
            gathering: false,
            released: false,
            grown: false,
            unreleased: false,
            turn: 0,
            burst: 0,
            watches: Vec::new(),
        });
        self.live += 1;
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
        let slot = &mut self.slots[key];
        let before = self.completions.len();
        let (completions, tcp) = (&mut self.completions, &mut self.tcp);
        let cx = &mut Context {
            io,
            token: Token(key),
            id: slot.id,
            completions,
            tcp,
        };
        let value = f(&mut slot.link, cx);
        let status = slot.link.settle(cx);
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
        if (Status {
            busy: old.busy,
            ..status
        }) != old
        {
            self.track(io, key, old, status);
        }
        value
    }

    /// Keeps the engine's indexes in step with a link's status.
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
        }
    }

    #[inline]
    fn schedule(&mut self, key: usize) {
        if !std::mem::replace(&mut self.slots[key].scheduled, true) {
            self.ready.push_back(key);
        }
    }

    /// Passes on an event of a whole device, if it is one that concerns every link on it.
    #[cold]
    fn handle_device_event(&mut self, event: &mio::event::Event) {
        if !crate::link::is_device_failure(event) {
            return;
        }
        let offloaded = self.slots.iter().filter(|(_, it)| it.link.is_offloaded());
        for key in offloaded.map(|(key, _)| key).collect::<Vec<_>>() {
            self.slots[key].link.handle_event(event);
            self.schedule(key);
        }
    }

    /// Whether all links are on devices, and few enough to be polled in turn.
    #[inline]
    fn can_poll_devices(&self) -> bool {
        let count = self.slots.len();
        let mut slots = self.slots.iter().take(count);
        (1..=POLLED_LINKS).contains(&count) && slots.all(|(_, it)| it.link.is_offloaded())
    }

    #[cold]
    fn plan_sweep(&mut self, io: &mut Io) {
        // A simulation's time runs on for as long as an alarm is set.
        if io.clock().is_none() {
            let (due, _) = *self.sweep.get_or_insert((io.now() + IDLE, self.turn));
            io.set_alarm(due);
        }
    }

    /// Trims the connections that have gone idle. Busy ones keep their room, and so never allocate.
    fn sweep(&mut self, io: &mut Io, now: Instant) {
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

    #[inline]
    fn probe(&mut self, io: &Io) -> bool {
        let simulated = io.clock().is_some();
        let polled = io.spinning && self.can_poll_devices();
        if !simulated && !polled && (self.slots.len() != 1 || !self.deadlines.is_empty()) {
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
        // Connection events and the alarm still come through epoll, so it gets a look each tick.
        enough || simulated || polled && !self.ticks.has_ticked()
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
                if gathered {
                    link.flush_gathered(cx)
                } else {
                    link.flush(cx)
                }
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

impl Slot {
    #[inline]
    fn count(&mut self, turn: u64, events: usize) -> usize {
        self.burst = events + if self.turn == turn { self.burst } else { 0 };
        self.turn = turn;
        self.burst
    }

    fn reached(&self, milestone: Milestone) -> Option<Result<()>> {
        use State::*;
        let reached = match (milestone, self.status.state) {
            // The Terminate gets its chance to leave before a close returns.
            (Milestone::Finished, _) => self.status.finished,
            (Milestone::Event(Event::Established), _) if self.unreleased => {
                return Some(Err(Error::Cut(Wait::FirstFpdu)));
            }
            (_, Failed | Closed | PeerClosed) => true,
            (_, Idle | AwaitingReply) => false,
            (Milestone::Replied, _) => true,
            (Milestone::Event(Event::Established), state) => matches!(state, Established | Closing),
            (Milestone::Event(Event::Closed), _) => false,
        };
        reached.then(|| self.link.error().map_or(Ok(()), Err))
    }

    fn complete_watches(&mut self, completions: &mut Completions) {
        let mut watches = std::mem::take(&mut self.watches);
        watches.retain(|&(id, event)| {
            let Some(result) = self.reached(Milestone::Event(event)) else {
                return true;
            };
            let result = result.map(|()| match event {
                Event::Established => Outcome::Done,
                Event::Closed => Outcome::Closed,
            });
            let (connection, kind, memory) = (self.id, Kind::Watch, Memory::None);
            completions.push(
                Completion {
                    id,
                    connection,
                    kind,
                    result,
                    memory,
                },
                true,
            );
            false
        });
        self.watches = watches;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let engine = &mut self.queue.reactor().lock().state;
        engine.slots[self.key].released = true;
        engine.remove_if_done(self.key);
    }
}
