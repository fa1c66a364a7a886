//! What the engine knows of one connection, and the watches on its life.

use crate::{
    ConnectionId, Error, Event, Outcome, Result, State, Wait,
    completion::Completions,
    link::{Link, Status},
};

pub(super) struct Slot {
    pub(super) id: ConnectionId,
    pub(super) link: Box<dyn Link>,
    pub(super) status: Status,
    pub(super) scheduled: bool,
    /// Posts are being gathered for the next turn.
    pub(super) gathering: bool,
    pub(super) released: bool,
    pub(super) grown: bool,
    /// The peer closed without ever releasing this responder.
    pub(super) unreleased: bool,
    /// The turn in which `burst` was counted.
    pub(super) turn: u64,
    /// Posts and completions since that turn began.
    burst: usize,
    pub(super) watches: Vec<(u64, Event)>,
}

/// A point in a connection's life that can be waited for.
#[derive(Clone, Copy)]
pub(crate) enum Milestone {
    Replied,
    Event(Event),
    /// Both halves are closed.
    Finished,
}

impl Slot {
    pub(super) fn new(id: ConnectionId, link: Box<dyn Link>) -> Self {
        Self {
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
        }
    }

    /// Adds `events` to the burst of `turn`, and gives the sum.
    #[inline]
    pub(super) fn count(&mut self, turn: u64, events: usize) -> usize {
        self.burst = events + if self.turn == turn { self.burst } else { 0 };
        self.turn = turn;
        self.burst
    }

    pub(super) fn reached(&self, milestone: Milestone) -> Option<Result<()>> {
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

    pub(super) fn complete_watches(&mut self, completions: &mut Completions) {
        let mut watches = std::mem::take(&mut self.watches);
        watches.retain(|&(id, event)| {
            let Some(result) = self.reached(Milestone::Event(event)) else {
                return true;
            };
            let result = result.map(|()| match event {
                Event::Established => Outcome::Done,
                Event::Closed => Outcome::Closed,
            });
            completions.push_watch(id, self.id, result);
            false
        });
        self.watches = watches;
    }
}
