//! The virtual clock, and whose turn it is.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Network, link::Link};

pub(crate) struct World {
    pub(crate) epoch: Instant,
    state: Mutex<State>,
    handover: Condvar,
    /// The time is that of a paused runtime, and nobody takes turns.
    on_tokio: bool,
}

pub(crate) struct State {
    pub(crate) network: Network,
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    pub(crate) links: Vec<Link>,
    pub(crate) sides: [Side; 2],
    /// For each address that is listened on, the links that wait to be accepted.
    pub(crate) ports: BTreeMap<SocketAddr, VecDeque<usize>>,
    /// What the first host to panic said.
    pub(crate) panic: Option<Box<dyn Any + Send>>,
    turn: Turn,
}

#[derive(Default)]
pub(crate) struct Side {
    /// When something reaches this host.
    pub(crate) alarms: BTreeSet<Duration>,
    /// The links that wait to be accepted.
    pub(crate) backlog: VecDeque<usize>,
    /// The ULP's code is over, and the host only finishes its connections.
    pub(crate) returned: bool,
    /// When its present wait ends by itself.
    deadline: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Of(usize),
    /// This side's wait will never end, for this reason.
    Stuck(usize, &'static str),
    Over,
}

/// What each turn takes, so that time passes for a host whose timeouts are zero.
const TICK: Duration = Duration::from_micros(1);
pub(crate) const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);

impl World {
    pub(crate) fn new(network: Network) -> Self {
        let mut sides = <[Side; 2]>::default();
        sides[1].deadline = Some(Duration::ZERO);
        Self {
            epoch: Instant::now(),
            state: Mutex::new(State {
                rng: Rng::with_seed(network.seed),
                network,
                now: Duration::ZERO,
                links: Vec::new(),
                sides,
                ports: BTreeMap::new(),
                panic: None,
                turn: Turn::Of(0),
            }),
            handover: Condvar::new(),
            on_tokio: false,
        }
    }

    /// A world whose time is that of the caller's runtime.
    pub(crate) fn on_tokio(network: Network) -> Self {
        Self { epoch: tokio::time::Instant::now().into_std(), on_tokio: true, ..Self::new(network) }
    }

    pub(crate) fn now(&self) -> Instant {
        self.epoch + self.lock().now
    }

    pub(crate) fn key(&self) -> [u8; 16] {
        self.lock().rng.u128(..).to_le_bytes()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        // Outside the runtime, tokio gives the real time.
        if self.on_tokio && tokio::runtime::Handle::try_current().is_ok() {
            let now = tokio::time::Instant::now().into_std().saturating_duration_since(self.epoch);
            state.now = state.now.max(now);
        }
        state
    }

    /// Lets others run until something reaches `side`, or until `deadline`. Gives false once the
    /// run is over.
    pub(crate) fn pause(&self, side: usize, deadline: Option<Instant>) -> bool {
        let mut state = self.lock();
        if state.turn != Turn::Over {
            state.sides[side].deadline =
                deadline.map(|at| at.saturating_duration_since(self.epoch));
            state.turn = state.next_turn();
            self.handover.notify_all();
        }
        drop(state);
        self.await_turn(side)
    }

    pub(crate) fn await_turn(&self, side: usize) -> bool {
        let mut state = self.lock();
        loop {
            match state.turn {
                Turn::Of(next) if next == side => return true,
                Turn::Stuck(stuck, why) if stuck == side => panic!("{why}"),
                Turn::Over => return false,
                _ => self.handover.wait(&mut state),
            }
        }
    }
}

impl State {
    /// When something next reaches either side.
    pub(crate) fn next_alarm(&self) -> Option<Duration> {
        self.sides.iter().filter_map(|side| side.alarms.first().copied()).min()
    }

    /// Forgets the alarms of both sides that have rung.
    pub(crate) fn clear_alarms(&mut self) {
        self.sides.iter_mut().for_each(|side| side.alarms.retain(|&alarm| alarm > self.now));
    }

    fn next_turn(&mut self) -> Turn {
        let due = |side: usize| {
            let Side { alarms, deadline, .. } = &self.sides[side];
            Some((*alarms.first().into_iter().chain(deadline).min()?.max(&self.now), side))
        };
        // The seed breaks ties.
        let order = if self.rng.bool() { [0, 1] } else { [1, 0] };
        let next = order.into_iter().filter_map(due).min_by_key(|it| it.0);
        let why = match next {
            Some((time, side)) if time <= LONGEST_RUN => {
                self.now = time + TICK;
                self.sides[side].alarms.retain(|&alarm| alarm > self.now);
                return Turn::Of(side);
            }
            Some(_) => "the hosts are still waiting after a day of virtual time",
            None => "deadlock: nothing is in flight, and no wait has a timeout",
        };
        let waiting = self.sides.iter().position(|side| !side.returned);
        waiting.map_or(Turn::Over, |side| Turn::Stuck(side, why))
    }
}
