//! The calls that this end makes.
//!
//! A call outlives its caller's interest: to revoke a request while the server reads it would fail
//! the connection, so it stays exposed until the server has released it or answered.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Instant,
};

use bytes::{Bytes, BytesMut};
use hashlink::{LinkedHashMap, LinkedHashSet};
use iwarp::{Buffer, RemoteBuffer};
use slab::Slab;

use super::bodies::Landed;
use crate::Error;

/// Names a call until its result is taken or it is cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub(super) u32);

/// Where the body of a response is to land.
#[derive(Debug)]
pub enum Window {
    /// In the channel's own memory, if it is no longer than this.
    Limit(u32),
    /// In this buffer, if its capacity holds it.
    Sink(Buffer),
}

pub(super) struct Client<E> {
    pub(super) calls: Slab<Call<E>>,
    /// Large requests that wait for the budget.
    pub(super) over_budget: LinkedHashSet<CallId>,
    /// Requests that wait their turn.
    pub(super) queued: LinkedHashSet<CallId>,
    /// Large responses that wait for the budget.
    pub(super) offered: LinkedHashMap<CallId, RemoteBuffer>,
    /// Calls that may need a Forget. Their stage tells.
    pub(super) forgets: VecDeque<CallId>,
    pub(super) deadlines: BTreeSet<(Instant, CallId)>,
    pub(super) headers: BytesMut,
    /// The calls that count against the server's limit.
    pub(super) active: u16,
    /// The calls that have no result yet.
    pub(super) pending: usize,
    /// The sums of the calls' fields of these names.
    pub(super) backlog: u64,
    pub(super) lent: u64,
    pub(super) reserved: u64,
}

pub(super) struct Call<E> {
    pub(super) window: u32,
    pub(super) deadline: Option<Instant>,
    pub(super) stage: Stage<E>,
    pub(super) caller: Caller,
    /// The request's until that is sent, and then the response's.
    pub(super) header: Bytes,
    /// A large one stays for the caller to let go of, so that it is free once the result is taken.
    pub(super) request: Bytes,
    pub(super) sink: Option<Buffer>,
    /// What the request costs, until the server has it.
    pub(super) backlog: u64,
    /// The same for a large request, from when the budget lets it go.
    pub(super) lent: u64,
    /// The channel's own memory that the response is being read into.
    pub(super) reserved: u64,
}

pub(super) enum Stage<E> {
    Queued,
    Sent {
        exposure: Option<E>,
        forgotten: bool,
    },
    /// The response is exposed: it waits to be read, or is being read.
    Offered,
    /// The server must be told that it can revoke the response.
    Fetched,
    Over,
}

pub(super) enum Caller {
    Waiting,
    Answered(Result<Landed, Error>),
    Gone,
}

/// About what a call takes beside its request, so that empty calls too use up the budget.
pub(super) const CALL_COST: u64 = 256;

impl<E> Client<E> {
    pub(super) fn new() -> Self {
        Self {
            calls: Slab::new(),
            over_budget: LinkedHashSet::new(),
            queued: LinkedHashSet::new(),
            offered: LinkedHashMap::new(),
            forgets: VecDeque::new(),
            deadlines: BTreeSet::new(),
            headers: BytesMut::new(),
            active: 0,
            pending: 0,
            backlog: 0,
            lent: 0,
            reserved: 0,
        }
    }

    /// Whether there is nothing to write or read.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        let sent = self.queued.is_empty() && self.over_budget.is_empty();
        sent && self.offered.is_empty() && self.forgets.is_empty()
    }

    /// Whether every call has its result.
    pub(super) fn is_answered(&self) -> bool {
        self.pending == 0
    }

    /// Whether Close may be sent.
    pub(super) fn is_settled(&self) -> bool {
        self.forgets.is_empty()
    }

    pub(super) fn call(&mut self, id: CallId) -> &mut Call<E> {
        &mut self.calls[id.0 as usize]
    }

    pub(super) fn ids(&self) -> Vec<CallId> {
        self.calls.iter().map(|(key, _)| CallId(key as u32)).collect()
    }

    pub(super) fn forget_response(&mut self, id: CallId) {
        self.call(id).stage = Stage::Fetched;
        self.forgets.push_back(id);
    }
}
