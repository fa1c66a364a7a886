//! Joins a machine to a connection. Both fronts run the same operations through here.
//!
//! Whoever drives the connection's queue runs the driver for its completions and deadlines. An
//! operation of the application's runs it too, and posts what it can at once.

mod transport;
mod waiter;

use std::{
    mem,
    sync::{Arc, Weak},
    time::Instant,
};

use iwarp::{
    Completion, CompletionQueue, Connection, Event, Exposed, Handled, Handler, Hook, Kind,
    SharedBuffer,
};
use parking_lot::{Mutex, MutexGuard};

use self::transport::Posts;
pub(crate) use self::waiter::{Waiter, cooperate};
use crate::{
    machine::{self, Landed, Topic},
    wakers::{Wakers, Woken},
};

pub(crate) type Machine = machine::Machine<Exposed<SharedBuffer>>;

pub(crate) struct Driver {
    pub(crate) connection: Connection,
    hook: Hook,
    state: Mutex<State>,
}

struct State {
    machine: Machine,
    posts: Posts,
    /// Empty, and kept for its room.
    completions: Vec<Completion>,
    wakers: Wakers<Topic>,
    /// The sum of the connection's counters at the last alarm.
    moved: u64,
    /// The hook's deadline.
    alarm: Option<Instant>,
    pace: Pace,
}

/// When the frames of the application's next operation leave.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    /// At once, as may those of so many more before the next flush.
    Lone(u8),
    /// With those that follow: the application is streaming, or has several calls to see to.
    Burst,
    /// With those that have gathered. The hook is scheduled to flush them.
    Gathering,
}

const LONE: Pace = Pace::Lone(3);

impl Driver {
    pub(crate) fn start(
        connection: Connection,
        queue: &CompletionQueue,
        machine: Machine,
    ) -> Arc<Self> {
        connection.watch(0, Event::Closed);
        let state = Mutex::new(State {
            machine,
            posts: Posts::default(),
            completions: Vec::new(),
            wakers: Wakers::default(),
            moved: 0,
            alarm: None,
            pace: LONE,
        });
        let driver = Arc::new_cyclic(|this: &Weak<Self>| Self {
            connection,
            hook: Hook::new(queue, this.clone()),
            state,
        });
        // A channel closes in the background.
        driver.hook.keep_alive(true);
        driver.run();
        driver
    }

    /// The present, by the clock that deadlines go by.
    pub(crate) fn now(&self) -> Instant {
        self.hook.queue().now()
    }

    /// Runs an operation that never waits.
    #[inline]
    pub(crate) fn with<T>(&self, operation: impl FnOnce(&mut Machine) -> T) -> T {
        let mut state = self.state.lock();
        let value = operation(&mut state.machine);
        self.transmit_or_gather(&mut state);
        self.unlock(state);
        value
    }

    /// Like [`with`](Self::with), for a caller that may hold a lock. The hook wakes those concerned.
    pub(crate) fn with_deferred<T>(&self, operation: impl FnOnce(&mut Machine) -> T) -> T {
        let mut state = self.state.lock();
        let value = operation(&mut state.machine);
        self.flush(&mut state);
        drop(state);
        self.hook.schedule();
        value
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&Machine) -> T) -> T {
        look(&self.state.lock().machine)
    }

    #[inline]
    fn transmit_or_gather(&self, state: &mut State) {
        if !self.transmit(state) {
            return;
        }
        match state.pace {
            Pace::Gathering => {}
            Pace::Burst => {
                state.pace = Pace::Gathering;
                self.hook.schedule();
            }
            Pace::Lone(more) => {
                self.flush(state);
                state.pace = more.checked_sub(1).map_or(Pace::Burst, Pace::Lone);
            }
        }
    }

    fn flush(&self, state: &mut State) {
        state.pace = LONE;
        while self.transmit_with(state, Machine::flush) {}
    }

    /// Posts what is due. Gives whether frames are left to gather.
    #[inline]
    fn transmit(&self, state: &mut State) -> bool {
        self.transmit_with(state, |_| {})
    }

    /// The same, with a step between writing the frames and posting them.
    #[inline]
    fn transmit_with(&self, state: &mut State, step: impl Fn(&mut Machine)) -> bool {
        loop {
            let State { machine, posts, .. } = state;
            let open = machine.transmit(&mut posts.to(&self.connection)) && {
                step(machine);
                machine.transmit(&mut posts.to(&self.connection))
            };
            if posts.is_empty() {
                return open;
            }
            self.post(state);
        }
    }

    #[inline(never)]
    fn post(&self, state: &mut State) {
        // A Send completes as it is posted, and that is no reason to wake another thread.
        self.hook.disarm();
        state.posts.to(&self.connection).post();
        self.take_completions(state);
    }

    fn take_completions(&self, state: &mut State) {
        let mut completions = mem::take(&mut state.completions);
        self.hook.arm_and_take(&mut completions);
        completions.drain(..).for_each(|completion| self.complete(state, completion));
        state.completions = completions;
    }

    fn complete(&self, State { machine, posts, .. }: &mut State, completion: Completion) {
        let closed = completion.is_closed();
        let Completion { id, kind, result, memory, .. } = completion;
        // Only the watch for the connection's end has none.
        let Some(buffer) = memory.into_buffer() else {
            return machine.handle_end(posts.refusal.take().or(result.err()));
        };
        match (kind, result) {
            // It is not acted on: messages that came before the failure may be behind it.
            (_, Err(_)) => posts.released.push(Landed::Sink(buffer)),
            (Kind::Send, _) => machine.handle_sent(buffer),
            (Kind::Read, _) => machine.handle_read(id, buffer),
            _ if closed => {}
            _ => {
                machine.handle_packet(&buffer, || self.now());
                posts.to(&self.connection).receive(buffer);
            }
        }
    }

    fn handle_timeout(&self, state: &mut State) {
        if let Some(alarm) = state.machine.poll_timeout()
            && let now = self.now()
            && alarm <= now
        {
            if state.machine.check_open().is_err() && self.has_moved(state) {
                state.machine.handle_progress(now);
            }
            state.machine.handle_timeout(now);
        }
    }

    /// Whether the connection has moved since the last call. While TCP is delivering, the connection's
    /// own deadline tells a slow peer from a silent one.
    fn has_moved(&self, state: &mut State) -> bool {
        let it = self.connection.counters();
        // A device counts operations, and no bytes.
        let moved = it.bytes_sent + it.bytes_received + it.operations_sent + it.messages_received;
        mem::replace(&mut state.moved, moved) != moved || self.connection.is_delivering()
    }

    /// Unlocks, and then does all that may run the application's code.
    #[inline]
    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        let alarm = state.machine.poll_timeout();
        if state.alarm != alarm {
            state.alarm = alarm;
            self.hook.set_deadline(alarm);
        }
        let topic = state.machine.poll_topic();
        if topic.is_some() || !state.posts.released.is_empty() {
            self.announce(state, topic);
        }
    }

    #[inline(never)]
    fn announce(&self, mut state: MutexGuard<'_, State>, mut next: Option<Topic>) {
        let (mut woken, mut calls) = (Woken::default(), 0);
        while let Some(topic) = next {
            match topic {
                Topic::All => state.wakers.take_all(&mut woken),
                topic => state.wakers.take(topic, &mut woken),
            }
            calls += usize::from(matches!(topic, Topic::Request | Topic::Answer(_)));
            next = state.machine.poll_topic();
        }
        if calls > 1 && state.pace != Pace::Gathering {
            state.pace = Pace::Burst;
        }
        let over = state.machine.is_over();
        let released = mem::take(&mut state.posts.released);
        drop(state);
        // First, so that whoever is woken finds an arena's ranges back.
        drop(released);
        if over {
            self.hook.keep_alive(false);
        }
        woken.wake();
    }
}

impl Handler for Driver {
    fn run(&self) -> Handled {
        let mut state = self.state.lock();
        let before = state.posts.count;
        self.take_completions(&mut state);
        self.handle_timeout(&mut state);
        self.flush(&mut state);
        let posted = state.posts.count != before;
        self.unlock(state);
        if posted { Handled::Posted } else { Handled::Quietly }
    }
}
