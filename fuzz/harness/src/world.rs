//! The virtual clock, and whose turn it is.

use std::{
    any::Any,
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Network, socket::Link};

pub(crate) struct World {
    pub(crate) epoch: Instant,
    state: Mutex<State>,
    handover: Condvar,
}

pub(crate) struct State {
    pub(crate) network: Network,
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    pub(crate) links: Vec<Link>,
    pub(crate) sides: [Side; 2],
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
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);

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
                panic: None,
                turn: Turn::Of(0),
            }),
            handover: Condvar::new(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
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
