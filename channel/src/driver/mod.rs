//! Joins a machine to a connection. Both fronts run the same operations through here.
//!
//! One party at a time, the leader, waits on the completion queue: a thread of the application if
//! one is waiting anyway, and otherwise the helper.

mod helper;
mod transport;
mod waiter;

use std::{
    collections::BTreeMap,
    task::Waker,
    time::{Duration, Instant},
};

use iwarp::{Completion, CompletionQueue, Connection, Event, Exposed, Kind, SharedBuffer};
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::transport::Transport;
pub(crate) use self::waiter::Waiter;
use crate::{
    Error, Result,
    machine::{self, Stop, Topic},
};

pub(crate) type Machine = machine::Machine<Exposed<SharedBuffer>>;

pub(crate) struct Driver {
    pub(crate) connection: Connection,
    queue: CompletionQueue,
    state: Mutex<State>,
    /// For the threads that wait while another party leads.
    followers: Condvar,
    /// For the helper thread.
    bell: Condvar,
}

struct State {
    machine: Machine,
    /// Why this end aborted the connection, if a post was refused.
    refusal: Option<iwarp::Error>,
    /// The sum of the connection's counters at the last alarm.
    moved: u64,
    leader: Option<Leader>,
    wakers: BTreeMap<(Topic, u64), Waker>,
    waker_count: u64,
    /// The operations that have had frames to send since the last flush.
    burst: u32,
    /// Counts the operations of the blocking front.
    visits: u64,
    /// The helper thread has left everything to the leader, and has stopped ticking.
    helper_parked: bool,
}

struct Leader {
    is_helper: bool,
    /// The machine's deadline when it went to sleep.
    alarm: Option<Instant>,
    woken: bool,
}

/// After this many, the application is streaming, and its frames wait to share a Send.
const LONE_POSTS: u32 = 4;

/// A peer that never pauses cannot prolong a wait of zero beyond this many completions.
const MAX_POLLED: usize = 64;

/// The ids of the completions of kind `Watch`.
const WOKEN: u64 = 0;
const ENDED: u64 = 1;

impl Driver {
    pub(crate) fn new(connection: Connection, queue: CompletionQueue, machine: Machine) -> Self {
        connection.watch(ENDED, Event::Closed);
        let driver = Self {
            connection,
            queue,
            state: Mutex::new(State {
                machine,
                refusal: None,
                moved: 0,
                leader: None,
                wakers: BTreeMap::new(),
                waker_count: 0,
                burst: 0,
                visits: 0,
                helper_parked: false,
            }),
            followers: Condvar::new(),
            bell: Condvar::new(),
        };
        driver.with(|_| ());
        driver
    }

    /// Runs an operation that never waits.
    #[inline]
    pub(crate) fn with<T>(&self, operation: impl FnOnce(&mut Machine) -> T) -> T {
        self.run(&mut self.state.lock(), operation)
    }

    /// Runs an operation until it has a result, and drives the connection meanwhile.
    #[inline]
    pub(crate) fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut operation: impl FnMut(&mut Machine) -> Result<T, Stop>,
    ) -> Result<T> {
        let mut state = self.state.lock();
        let (mut began, mut limit) = (None, None);
        loop {
            state.visits += 1;
            match self.run(&mut state, &mut operation) {
                Ok(value) => return Ok(value),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Wait(_)) if limit == Some(Duration::ZERO) => return Err(Error::Elapsed),
                Err(Stop::Wait(_)) => {}
            }
            limit = timeout.map(|timeout| {
                timeout.saturating_sub(began.get_or_insert_with(Instant::now).elapsed())
            });
            self.block(&mut state, limit);
        }
    }

    #[inline]
    fn run<T>(&self, state: &mut State, operation: impl FnOnce(&mut Machine) -> T) -> T {
        let value = operation(&mut state.machine);
        if self.transmit(state) && state.burst <= LONE_POSTS {
            state.burst += 1;
            if state.burst <= LONE_POSTS {
                state.machine.flush();
                self.transmit(state);
            } else {
                self.rouse_helper(state);
            }
        }
        let changed = self.announce(state);
        if let Some(leader) = &mut state.leader
            && (changed || leader.alarm != state.machine.poll_timeout())
        {
            self.wake(leader);
        }
        value
    }

    /// One round of waiting, which may end for any reason.
    fn block(&self, state: &mut MutexGuard<'_, State>, limit: Option<Duration>) {
        if state.leader.is_none() {
            self.lead(state, false, limit);
            return self.unpark_helper(state);
        }
        self.flush(state);
        match limit {
            Some(limit) => _ = self.followers.wait_for(state, limit),
            None => self.followers.wait(state),
        }
    }

    /// Acts on the next completion or, with a limit of zero, on those that are there.
    fn lead(&self, state: &mut MutexGuard<'_, State>, is_helper: bool, limit: Option<Duration>) {
        for _ in 0..MAX_POLLED {
            if !self.lead_once(state, is_helper, limit) || limit != Some(Duration::ZERO) {
                return;
            }
        }
    }

    /// Gives whether a completion came.
    fn lead_once(
        &self,
        state: &mut MutexGuard<'_, State>,
        is_helper: bool,
        limit: Option<Duration>,
    ) -> bool {
        let alarm = self.take_lead(state, is_helper);
        let alarm = alarm.map(|alarm| alarm.saturating_duration_since(Instant::now()));
        let limit = limit.into_iter().chain(alarm).min();
        let completion = MutexGuard::unlocked(state, || self.queue.wait(limit).ok());
        state.leader = None;
        let came = completion.is_some();
        self.handle(state, completion);
        came
    }

    /// Gives when the new leader must wake.
    fn take_lead(&self, state: &mut State, is_helper: bool) -> Option<Instant> {
        self.flush(state);
        let alarm = state.machine.poll_timeout();
        state.leader = Some(Leader { is_helper, alarm, woken: false });
        alarm
    }

    fn handle(&self, state: &mut State, completion: Option<Completion>) {
        if let Some(completion) = completion {
            self.complete(state, completion);
        }
        if let Some(alarm) = state.machine.poll_timeout()
            && let now = Instant::now()
            && alarm <= now
        {
            if self.has_moved(state) {
                state.machine.handle_progress(now);
            }
            state.machine.handle_timeout(now);
        }
        self.flush(state);
        self.announce(state);
        // One of them may have to lead.
        self.followers.notify_all();
    }

    /// Whether the connection has moved since the last call. While TCP is delivering, the connection's
    /// own deadline tells a slow peer from a silent one.
    fn has_moved(&self, state: &mut State) -> bool {
        let it = self.connection.counters();
        // A device counts operations, and no bytes.
        let moved = it.bytes_sent + it.bytes_received + it.operations_sent + it.messages_received;
        std::mem::replace(&mut state.moved, moved) != moved || self.connection.is_delivering()
    }

    fn complete(&self, state: &mut State, completion: Completion) {
        let (id, machine) = (completion.id, &mut state.machine);
        if (completion.kind, id) == (Kind::Watch, ENDED) {
            return machine.handle_end(state.refusal.take().or(completion.result.err()));
        }
        // Work that fails is not acted on: messages that came before the failure may be behind it.
        let (kind, closed) = (completion.kind, completion.is_closed());
        let (Ok(_), Some(buffer)) = (completion.result, completion.memory.into_buffer()) else {
            return;
        };
        match kind {
            Kind::Send => machine.handle_sent(buffer),
            Kind::Read => machine.handle_read(id, buffer),
            _ if closed => {}
            _ => {
                machine.handle_packet(&buffer, Instant::now);
                Transport::new(&self.connection, &mut state.refusal).receive(buffer);
            }
        }
    }

    /// Gives whether frames are left to gather.
    #[inline]
    fn transmit(&self, state: &mut State) -> bool {
        let mut transport = Transport::new(&self.connection, &mut state.refusal);
        state.machine.transmit(&mut transport)
    }

    fn flush(&self, state: &mut State) {
        state.burst = 0;
        if self.transmit(state) {
            state.machine.flush();
            self.transmit(state);
        }
    }

    /// Wakes those who wait for what has changed. Gives whether anything has.
    #[inline]
    fn announce(&self, state: &mut State) -> bool {
        let mut changed = false;
        while let Some(topic) = state.machine.poll_topic() {
            changed = true;
            if !state.wakers.is_empty() {
                state.wake_tasks(topic);
            }
        }
        if changed {
            self.followers.notify_all();
        }
        changed
    }

    fn wake(&self, leader: &mut Leader) {
        if !std::mem::replace(&mut leader.woken, true) {
            self.queue.notify(WOKEN);
        }
    }
}
