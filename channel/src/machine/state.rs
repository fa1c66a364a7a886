//! The state of one end. Other modules each add the methods for one job.

use std::{
    fmt,
    time::{Duration, Instant},
};

use super::{
    Landed, Topic, bodies::Bodies, client::Client, link::Link, reader::Reader, server::Server,
    streams::Streams,
};
use crate::{Error, wire::Limits};

/// One end of a channel. `E` is its transport's [`Exposure`](super::Transport::Exposure).
pub struct Machine<E> {
    pub(super) local: Limits,
    pub(super) peer: Limits,
    pub(super) version: u8,
    pub(super) budget: u64,
    pub(super) link: Link,
    pub(super) streams: Streams,
    pub(super) client: Client<E>,
    pub(super) server: Server<E>,
    pub(super) reader: Reader,
    pub(super) bodies: Bodies,
    /// What may be the application's memory, on its way to [`Transport::release`](super::Transport::release).
    pub(super) released: Vec<Landed>,
    pub(super) topics: Vec<Topic>,
    pub(super) phase: Phase,
    /// When a graceful close began.
    pub(super) stopping: Option<Instant>,
    /// The peer's Close is in.
    pub(super) peer_closed: bool,
    pub(super) close_timeout: Duration,
    /// Never later than the first deadline, and often earlier.
    pub(super) alarm: Option<Instant>,
    /// How the connection is to be ended at the next chance.
    pub(super) hang_up: Option<HangUp>,
}

pub(super) enum Phase {
    Open,
    /// This end is finishing what it owes. It gives up at the deadline.
    Draining(Instant),
    /// This end's Close is written.
    Closing(Instant),
    Closed,
    Lost(Error),
}

pub(super) enum HangUp {
    Shutdown,
    Abort,
}

impl<E> fmt::Debug for Machine<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine")
            .field("local", &self.local)
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}
