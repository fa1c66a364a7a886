//! A shard's turns, and the handing over of it from one thread to the next.
//!
//! Whatever is ready is seen to by someone: a thread that is in a turn, the thread that sleeps in
//! epoll, an application that holds a lease, or the worker. [`Core::hand_over`] restores that after
//! every change.

use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    task::Wake,
    time::{Duration, Instant},
};

use super::{
    poller::{Batch, DOORBELL, Poller, Timer},
    schedule::Schedule,
    sleeper::Sleeper,
    task::{Readiness, Turn},
    worker::{Assignment, Cause, Served},
};
use crate::{
    activity::{Activity, Interval},
    clock::Clock,
    fork::Process,
    preemption::take_preempted_time,
    progress::{Expiry, FLUSH_DELAY, PROMPT, Progress, Visit},
    signal::Signal,
    sync::{Mutex, MutexGuard},
};

pub(super) struct Core {
    pub(super) source: Source,
    pub(super) worker: Option<Assignment>,
    pub(super) process: Process,
    pub(super) activity: Activity,
    /// Notified when there is work that no event will prompt.
    pub(super) on_work: Signal,
    /// The runtimes that have a task to drive the shard.
    #[cfg(feature = "tokio")]
    pub(super) runtimes: Mutex<Vec<::tokio::runtime::Id>>,
    state: Mutex<State>,
}

/// Where events and the time come from.
pub(super) enum Source {
    Kernel { poller: Arc<Poller>, alarm: Timer },
    Simulated(Arc<dyn Clock>),
}

pub(super) struct State {
    pub(super) schedule: Schedule,
    pub(super) progress: Progress,
    /// The application's event loops that have the poller among their sources.
    pub(super) event_loops: usize,
    /// The application's threads that are polling or waiting here, and those that are waiting.
    visitors: usize,
    waiters: usize,
    /// One of the waiters sleeps in epoll, and nobody else looks there. The others park.
    sleeping: bool,
    parked: VecDeque<Arc<Sleeper>>,
    /// The worker is woken by the poller's events.
    watched: bool,
    /// The doorbell has rung, and nobody has heard it yet.
    rung: bool,
    /// The worker's timer is set for gathered posts.
    flush_due: bool,
    /// Epoll may hold more events than were taken. An outer event loop gets no edge for those.
    backlog: bool,
    /// How many threads are running a task, and whether one is to run a further task next.
    running: usize,
    followed: bool,
    /// An event loop has left epoll to the sleeper, which may have been on its way out.
    deferred: bool,
    last_epoll: Instant,
    alarm: Option<Instant>,
}

/// Why a thread of the application drives a shard once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It has looked at all its completions, and comes for more.
    Polling,
    /// Its [event loop](super::EventLoop) has woken it.
    Prompted,
    /// It is about to sleep where the shard's events will not wake it, and so must get no lease.
    Passing,
}

/// How soon a task that was made ready must run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// It has gathered posts, and more are likely to follow.
    Soon,
}

/// A thread's stay in a shard while it waits.
pub(super) struct Stay<'a> {
    core: &'a Core,
    visit: Visit,
    /// When it last woke, and whether it has had a turn.
    awake_since: Instant,
    turned: bool,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

const ALARM: u64 = DOORBELL - 1;

/// While all tasks are polled directly, epoll is still asked this often, for their other descriptors.
const EPOLL_INTERVAL: Duration = Duration::from_millis(1);

impl Source {
    pub(super) fn kernel() -> io::Result<Self> {
        let poller = Arc::new(Poller::new()?);
        Ok(Self::Kernel { alarm: poller.add_timer(ALARM)?, poller })
    }

    #[inline]
    pub(super) fn poller(&self) -> Option<&Arc<Poller>> {
        match self {
            Self::Kernel { poller, .. } => Some(poller),
            Self::Simulated(_) => None,
        }
    }

    #[inline]
    pub(super) fn now(&self) -> Instant {
        match self {
            Self::Kernel { .. } => Poller::now(),
            Self::Simulated(clock) => clock.now(),
        }
    }
}

impl Core {
    pub(super) fn new(source: Source, worker: Option<Assignment>) -> Arc<Self> {
        let now = source.now();
        let core = Arc::new(Self {
            state: Mutex::new(State {
                schedule: Schedule::default(),
                progress: Progress::new(),
                event_loops: 0,
                visitors: 0,
                waiters: 0,
                sleeping: false,
                parked: VecDeque::new(),
                watched: worker.is_some(),
                rung: false,
                flush_due: false,
                backlog: false,
                running: 0,
                followed: false,
                deferred: false,
                last_epoll: now,
                alarm: None,
            }),
            source,
            worker,
            process: Process::current(),
            activity: Activity::new(now),
            on_work: Signal::default(),
            #[cfg(feature = "tokio")]
            runtimes: Mutex::default(),
        });
        core.worker.as_ref().inspect(|worker| worker.serve(Arc::<Self>::downgrade(&core)));
        core
    }

    #[inline]
    pub(super) fn lock(&self) -> Locked<'_> {
        self.state.lock()
    }

    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        self.state.try_lock()
    }

    /// One turn for the application, without blocking.
    pub(super) fn poll(&self, caller: Caller) {
        let start = self.source.now();
        let mut state = self.lock();
        if caller == Caller::Passing {
            self.activity.begin_turn();
            self.activity.end_turn(start);
            return self.hand_over(self.turn(state, start, Turn::Occasional).0);
        }
        let Interval { absent: mut absence, present } = self.since_last_turn(start);
        if caller == Caller::Prompted && (state.progress.is_leased() || absence < EPOLL_INTERVAL) {
            absence = Duration::ZERO;
        }
        state.visitors += 1;
        let turn = match self.expected_back(&state) {
            Turn::Leased
                if state.event_loops + state.waiters == 0 && self.source.poller().is_some() =>
            {
                Turn::Spinning(state.schedule.live())
            }
            turn => turn,
        };
        self.activity.begin_turn();
        let (state, found_work) = self.turn(state, start, turn);
        // A turn that found nothing is too short to be worth a second look at the clock.
        let now = if found_work { self.source.now() } else { start };
        self.leave(state, Visit { absence, found_work, presence: present + (now - start) }, now);
    }

    /// Makes a task ready, from outside a turn.
    pub(super) fn wake(&self, key: usize, urgency: Urgency) {
        let mut state = self.lock();
        state.schedule.wake(key, 0, Readiness::empty());
        match &self.worker {
            Some(worker) if urgency == Urgency::Soon && state.watched => {
                if !std::mem::replace(&mut state.flush_due, true) {
                    worker.set_timer(FLUSH_DELAY);
                }
                drop(state);
                self.on_work.notify();
            }
            _ => self.hand_over(state),
        }
    }

    pub(super) fn wake_next(&self, key: usize) {
        let mut state = self.lock();
        state.schedule.wake_first(key);
        match state.running {
            0 => self.hand_over(state),
            _ => state.followed = true,
        }
    }

    pub(super) fn set_deadline(&self, key: usize, deadline: Option<Instant>) {
        let mut state = self.lock();
        state.schedule.set_deadline(key, deadline);
        if deadline.is_some_and(|deadline| state.alarm.is_none_or(|alarm| deadline < alarm)) {
            self.set_alarm(&mut state, deadline);
        }
    }

    /// Unlocks, and wakes whoever must now see to the shard.
    pub(super) fn hand_over(&self, mut state: Locked<'_>) {
        self.update_watch(&mut state);
        // If every waiter is parked, one must take the place in epoll.
        let heir =
            (state.waiters == state.parked.len()).then(|| state.parked.pop_front()).flatten();
        let work = state.has_work();
        let ring =
            work && (state.sleeping || state.watched) && !std::mem::replace(&mut state.rung, true);
        drop(state);
        if let Some(heir) = heir {
            heir.wake();
        }
        if ring {
            self.source.poller().inspect(|poller| poller.ring());
        }
        if work {
            self.on_work.notify();
        }
    }

    #[inline]
    fn update_watch(&self, state: &mut State) {
        let watched = state.waiters == 0 && !state.progress.is_leased();
        if let Some(worker) = &self.worker
            && std::mem::replace(&mut state.watched, watched) != watched
        {
            worker.watch(watched);
        }
    }

    #[inline]
    fn since_last_turn(&self, now: Instant) -> Interval {
        let mut interval = self.activity.since_last_turn(now);
        if interval.absent > PROMPT && self.worker.is_some() {
            interval.absent = interval.absent.saturating_sub(take_preempted_time(now));
        }
        interval
    }

    #[inline]
    fn expected_back(&self, state: &State) -> Turn {
        match self.worker.is_none() || state.progress.is_leased() {
            true => Turn::Leased,
            false => Turn::Occasional,
        }
    }

    #[inline]
    fn leave(&self, mut state: Locked<'_>, visit: Visit, now: Instant) {
        state.visitors -= 1;
        self.activity.end_turn(now);
        if let Some(worker) = &self.worker
            && let Some(term) = state.progress.visited(visit, now)
        {
            state.flush_due = false;
            worker.set_timer(term);
            // Only a preemption within the next absence is to count.
            take_preempted_time(now);
        }
        self.hand_over(state);
    }

    /// Takes the events that there are, and runs each ready task once. Gives whether one found work.
    #[inline]
    fn turn<'a>(
        &'a self,
        mut state: Locked<'a>,
        mut now: Instant,
        turn: Turn,
    ) -> (Locked<'a>, bool) {
        let polled = matches!(turn, Turn::Spinning(_)) && state.schedule.all_are_polled();
        match &self.source {
            _ if state.sleeping => state.deferred |= state.event_loops > 0,
            _ if polled && now < state.last_epoll + EPOLL_INTERVAL => {}
            Source::Kernel { poller, .. } => {
                // Cleared before the look, since another thread's later one may be dispatched first.
                state.backlog = false;
                drop(state);
                let mut batch = Batch::new();
                poller.wait(&mut batch, Some(Duration::ZERO));
                state = self.lock();
                self.dispatch(&mut state, &batch, &mut now);
            }
            Source::Simulated(_) => {
                for key in state.schedule.keys() {
                    state.schedule.wake(key, 0, Readiness::all() - Readiness::DEADLINE);
                }
            }
        }
        self.run_ready(state, now, turn)
    }

    fn dispatch(&self, state: &mut State, batch: &Batch, now: &mut Instant) {
        state.backlog |= batch.is_full();
        state.last_epoll = *now;
        for (token, readiness) in batch.iter() {
            match token {
                // This thread looked just before another lay down, whom the ring may be meant for.
                DOORBELL if state.sleeping => _ = self.source.poller().map(|poller| poller.ring()),
                DOORBELL => state.rung = false,
                ALARM => *now = self.source.now(),
                _ => state.schedule.wake(token as u32 as usize, (token >> 32) as u32, readiness),
            }
        }
    }

    #[inline]
    fn run_ready<'a>(
        &'a self,
        mut state: Locked<'a>,
        now: Instant,
        turn: Turn,
    ) -> (Locked<'a>, bool) {
        if state.alarm.is_some_and(|alarm| alarm <= now) {
            state.schedule.expire(now);
            let next = state.schedule.next_deadline();
            self.set_alarm(&mut state, next);
        }
        let mut found_work = false;
        // Each task that is ready may bring one follower, so that a turn has an end.
        let (mut left, mut followers) = (state.schedule.ready(), state.schedule.ready());
        while left > 0 {
            let Some((key, task, events)) = state.schedule.start() else { break };
            state.running += 1;
            drop(state);
            let ran = task.run(events, turn);
            found_work |= ran.found_work;
            state = self.lock();
            state.running -= 1;
            match std::mem::take(&mut state.followed) && followers > 0 {
                true => followers -= 1,
                false => left -= 1,
            }
            if !state.schedule.finish(key, ran.next) {
                // This may be the last reference, and the task may hold the application's buffers.
                drop(state);
                drop(task);
                state = self.lock();
            }
        }
        (state, found_work)
    }

    fn set_alarm(&self, state: &mut State, deadline: Option<Instant>) {
        state.alarm = deadline;
        if let (Source::Kernel { alarm, .. }, Some(deadline)) = (&self.source, deadline) {
            alarm.set(deadline.saturating_duration_since(Poller::now()));
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // So that the event loops let go of the poller.
        if !self.process.is_ancestor() {
            self.on_work.notify();
        }
    }
}

impl Served for Core {
    fn serve(&self, cause: Cause) -> bool {
        let now = self.source.now();
        let mut state = self.lock();
        let mut expiry = Expiry::Harmless;
        if cause == Cause::Timer {
            let present = state.visitors > 0;
            (state.flush_due, expiry) = (false, state.progress.expire(now, present));
            if let (Expiry::Early(left), Some(worker)) = (expiry, &self.worker) {
                worker.set_timer(left);
            }
            self.update_watch(&mut state);
        }
        if !state.watched {
            return false;
        }
        let (mut state, found_work) = self.turn(state, now, Turn::Occasional);
        if found_work && expiry == Expiry::Lapsed {
            state.progress.lapsed();
        }
        self.hand_over(state);
        found_work
    }
}

impl State {
    /// Whether a turn is due that no new event will prompt.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.schedule.ready() > 0 || self.backlog
    }
}

impl<'a> Stay<'a> {
    pub(super) fn begin(core: &'a Core, now: Instant) -> Self {
        let mut state = core.lock();
        (state.visitors, state.waiters) = (state.visitors + 1, state.waiters + 1);
        core.update_watch(&mut state);
        let Interval { absent: absence, present: presence } = core.since_last_turn(now);
        let visit = Visit { absence, found_work: false, presence };
        Self { core, visit, awake_since: now, turned: false }
    }

    /// Has a turn if there is work, and otherwise sleeps first: until there is, until `sleeper` is
    /// woken, or for `limit`.
    pub(super) fn step(&mut self, sleeper: &Arc<Sleeper>, limit: Option<Duration>) {
        let core = self.core;
        let mut state = core.lock();
        core.activity.begin_turn();
        let first = !std::mem::replace(&mut self.turned, true);
        // Only a turn that does not sleep can tell what was waiting after an absence.
        let judged = first && self.visit.absence > PROMPT && state.progress.is_leased();
        let (turn, busy) = (core.expected_back(&state), state.has_work() || judged);
        match &core.source {
            Source::Simulated(clock) => {
                let until = limit.and_then(|limit| clock.now().checked_add(limit));
                let until = until.into_iter().chain(state.schedule.next_deadline()).min();
                if !busy && !first {
                    drop(state);
                    clock.idle(until);
                    state = core.lock();
                }
                drop(core.turn(state, clock.now(), turn));
            }
            _ if state.sleeping && state.schedule.ready() == 0 => {
                state.parked.push_back(sleeper.clone());
                drop(state);
                sleeper.park(limit);
                core.lock().parked.retain(|parked| !Arc::ptr_eq(parked, sleeper));
                self.awake_since = core.source.now();
            }
            Source::Kernel { poller, .. } if !busy && sleeper.enter(poller) => {
                state.sleeping = true;
                drop(state);
                let mut batch = Batch::new();
                poller.wait(&mut batch, limit);
                sleeper.reset();
                self.awake_since = core.source.now();
                state = core.lock();
                state.sleeping = false;
                state.backlog |= std::mem::take(&mut state.deferred);
                core.dispatch(&mut state, &batch, &mut self.awake_since);
                drop(core.run_ready(state, self.awake_since, turn));
            }
            _ => {
                let now = if first { self.awake_since } else { core.source.now() };
                self.visit.found_work |= core.turn(state, now, turn).1 && first;
            }
        }
    }
}

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        let now = self.core.source.now();
        let mut state = self.core.lock();
        state.waiters -= 1;
        let presence = self.visit.presence + now.saturating_duration_since(self.awake_since);
        self.core.leave(state, Visit { presence, ..self.visit }, now);
    }
}
