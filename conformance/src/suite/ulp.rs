//! What a case can ask of the target's ULP. All of it is plain data, so the ULP may be on any host.

use std::time::Duration;

use super::check::{Check, fail};
use crate::peer::{Address, Atomic, Frame, RtrSet, Stag, TerminateCode};

/// What runs on the implementation, and so what a case can have it do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Application {
    /// Stock rping, which cannot be directed.
    Rping,
    /// `iwarp agent`, which does all that the verbs can express.
    Agent,
    /// The suite itself, on our own library.
    Own,
}

/// How the ULP sets its connections up. `None` leaves the target's default, and a target that the
/// suite cannot direct ignores all of it.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) crc: Option<bool>,
    pub(super) markers: Option<bool>,
    pub(super) rtr: Option<RtrSet>,
    pub(super) ird: Option<u16>,
    pub(super) startup_timeout: Option<Duration>,
    /// How long a message may wait for a receive to be posted.
    pub(super) receive_timeout: Option<Duration>,
    pub(super) private_data: &'static [u8],
    pub(super) rejects: bool,
}

/// The target's end of one connection, for a case to direct. What the target cannot express skips
/// the case.
pub(super) trait App {
    /// Waits until the ULP is told that the connection is up.
    fn established(&mut self) -> Check;

    /// Opens a copy of `bytes` to the suite.
    fn expose(&mut self, bytes: &[u8], access: iwarp::Access) -> Check<Address>;

    /// Like [`expose`](Self::expose), under an STag that the suite is sure to be allowed to
    /// invalidate. Gives `None` if the target has no such STags.
    fn expose_window(&mut self, bytes: &[u8], access: iwarp::Access) -> Check<Option<Address>> {
        self.expose(bytes, access).map(Some)
    }

    /// Takes back what [`expose`](Self::expose) opened last, and gives its bytes.
    fn revoke(&mut self) -> Check<Vec<u8>>;

    fn post(&mut self, work: Work<'_>) -> Check;

    fn post_receive(&mut self, len: usize) -> Check;

    /// The next completion, which must be a success.
    fn completion(&mut self) -> Check<Completion>;

    /// Checks that the next completion has failed, and not as for a graceful close. Gives the code
    /// of the Terminate, if the ULP's interface has a place for it.
    fn terminated(&mut self) -> Check<Option<TerminateCode>>;

    /// The suite's startup frame, as the ULP is shown it.
    fn peer_frame(&mut self) -> Check<Frame>;

    /// Begins a graceful close.
    fn shutdown(&mut self) -> Check;

    /// Ends the connection as for an error of the target's own.
    fn abort(&mut self) -> Check;

    /// The next completion, which must be a receive that took a Send.
    fn received(&mut self) -> Check<Vec<u8>> {
        match self.completion()? {
            Completion::Received(message) => Ok(message),
            other => fail("the ULP to get a message", format!("{other:?}")),
        }
    }
}

/// An operation for the send queue.
pub(super) enum Work<'a> {
    Send { data: &'a [u8], solicited: bool, invalidate: Option<Stag> },
    Write(&'a [u8], Address),
    Read(u32, Address),
    Atomic(Atomic, Address),
    Immediate(u64),
}

/// Work that has succeeded.
#[derive(Debug, PartialEq)]
pub(super) enum Completion {
    /// A Send, a Write or Immediate Data has left.
    Sent,
    Read(Vec<u8>),
    Fetched(u64),
    Received(Vec<u8>),
    /// All 8 bytes, or the 4 that the verbs have room for.
    Immediate(Vec<u8>),
    /// The peer's graceful close has flushed a receive.
    Closed,
}

impl<'a> Work<'a> {
    /// A plain Send.
    pub(super) fn send(data: &'a [u8]) -> Self {
        Self::Send { data, solicited: false, invalidate: None }
    }
}
