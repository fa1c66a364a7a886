//! What a queue pair asks of the link that carries its work.

use std::time::Instant;

use iwarp_rdmap::State;

use super::context::Context;
use crate::{
    completion_queue::Entry,
    shard::{Events, Next},
};

/// The work queues of a queue pair, and whatever carries them out.
///
/// A front of the engine implements it around a [`TcpLink`](crate::TcpLink), or around any other back
/// end, and turns what that finishes into its own completions. Every method runs under the queue
/// pair's lock, so none may block or call the application's code.
pub trait Link: Send + Sized + 'static {
    /// The memory of one operation.
    type Buffer: Send;
    /// What the application takes from a completion queue.
    type Completion: Entry;

    /// Notes `events`, and takes a bounded amount of input.
    fn receive(&mut self, events: &Events, cx: &mut Cx<'_, Self>);

    /// Sends a bounded amount.
    fn transmit(&mut self, transmit: Transmit, cx: &mut Cx<'_, Self>);

    /// Acts on the deadlines that have passed by `now`.
    fn handle_timeout(&mut self, now: Instant, cx: &mut Cx<'_, Self>);

    /// Hands over what has completed, and says where things stand. Called after every change.
    fn settle(&mut self, cx: &mut Cx<'_, Self>) -> Status;

    /// Frees the room in queues that nothing is using.
    fn trim(&mut self);
}

type Cx<'a, L> = Context<'a, <L as Link>::Completion, <L as Link>::Buffer>;

/// What is likely to follow a transmission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transmit {
    /// Nothing, so all of it must leave.
    Everything,
    /// More gathered posts, for which the link may hold its end back until the next turn.
    Streaming,
}

/// Where a link stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The state of its connection.
    pub state: State,
    /// When it needs to run again.
    pub next: Next,
    /// It holds nothing that needs driving.
    pub finished: bool,
    /// When to call [`Link::handle_timeout`].
    pub deadline: Option<Instant>,
}
