//! The calls that this end serves.
//!
//! Each gets one answer, once no Read of its request is under way. A cancelled call counts against
//! the limit until the application has let go of it, so cancelling buys a client no more of the server.

use std::collections::VecDeque;

use bytes::Bytes;
use hashlink::{LinkedHashMap, LinkedHashSet};
use iwarp::RemoteBuffer;

use super::bodies::Landed;
use crate::wire::Failure;

/// Names a request until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId {
    pub(super) id: u32,
    pub(super) window: u32,
}

pub(super) struct Server<E> {
    pub(super) calls: LinkedHashMap<u32, Served<E>>,
    /// Large requests that wait to be read.
    pub(super) offered: LinkedHashSet<u32>,
    /// Requests that wait for the application.
    pub(super) whole: LinkedHashSet<u32>,
    /// The calls that are owed a Release, and an answer.
    pub(super) releases: VecDeque<u32>,
    pub(super) answers: VecDeque<u32>,
    /// The application last asked for a whole request.
    pub(super) reads_ahead: bool,
    /// The calls that it has not seen, and those that it has and has not answered.
    pub(super) unseen: usize,
    pub(super) in_hand: usize,
    pub(super) admitted: u64,
    /// The bytes of large requests in the channel's own memory, until they are answered.
    pub(super) reserved: u64,
    /// The bytes of responses that the client does not have yet.
    pub(super) backlog: u64,
}

pub(super) struct Served<E> {
    /// Its place in the order of arrival.
    pub(super) number: u64,
    pub(super) window: u32,
    /// The request's, and then the response's.
    pub(super) header: Bytes,
    pub(super) request: Request,
    pub(super) stage: Stage<E>,
    pub(super) reserved: u64,
    pub(super) cancelled: bool,
}

/// Where the body of a request is.
pub(super) enum Request {
    Offered(RemoteBuffer),
    Reading,
    Whole(Landed),
    Gone,
}

pub(super) enum Stage<E> {
    Unseen,
    InHand,
    Answered(Result<Bytes, Failure>),
    /// The response is kept beside its exposure, so that revoking runs no code of the application's.
    Exposed(E, Bytes),
}

/// In the id of a Read, tells a request from a response.
pub(super) const REQUEST_READ: u64 = 1 << 32;

impl RequestId {
    /// The longest response that the client takes.
    pub fn window(self) -> usize {
        self.window as usize
    }
}

impl<E> Server<E> {
    pub(super) fn new() -> Self {
        Self {
            calls: LinkedHashMap::new(),
            offered: LinkedHashSet::new(),
            whole: LinkedHashSet::new(),
            releases: VecDeque::new(),
            answers: VecDeque::new(),
            reads_ahead: false,
            unseen: 0,
            in_hand: 0,
            admitted: 0,
            reserved: 0,
            backlog: 0,
        }
    }

    /// Whether there is nothing to write or read.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.offered.is_empty() && self.releases.is_empty() && self.answers.is_empty()
    }

    /// Whether the application has answered every call.
    pub(super) fn is_answered(&self) -> bool {
        self.unseen + self.in_hand == 0
    }

    /// Whether Close may be sent.
    pub(super) fn is_settled(&self) -> bool {
        let exposed = |call: &Served<E>| matches!(call.stage, Stage::Exposed(..));
        self.releases.is_empty() && self.answers.is_empty() && !self.calls.values().any(exposed)
    }

    pub(super) fn call(&mut self, id: u32) -> &mut Served<E> {
        let call = self.calls.get_mut(&id);
        call.expect("a call stays until its answer is written")
    }

    pub(super) fn ids(&self) -> Vec<u32> {
        self.calls.keys().copied().collect()
    }
}

impl<E> Served<E> {
    /// That of a body which the application has not asked for.
    pub(super) fn len(&self) -> usize {
        match &self.request {
            Request::Offered(from) => from.len as usize,
            Request::Whole(Landed::Own(body)) => body.len(),
            _ => 0,
        }
    }
}

pub(super) fn read_id(id: u32) -> u64 {
    REQUEST_READ | u64::from(id)
}
