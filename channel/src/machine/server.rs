//! The calls that this end serves.
//!
//! Each gets one answer. A cancelled call counts against the limit until the application has let
//! go of it, so cancelling buys a client no more of the server.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use iwarp::RemoteBuffer;

use super::{Machine, Phase, REQUEST_READ, Stop, Topic, Transport, bodies::ReadAhead, remove};
use crate::{
    Error, Violation,
    wire::{Body, Failure, Frame},
};

/// Names a request until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    id: u32,
    window: u32,
}

pub(super) struct Server<E> {
    calls: HashMap<u32, Served<E>>,
    /// Large requests that wait for memory.
    offered: VecDeque<(u32, RemoteBuffer)>,
    /// Requests that wait for the application.
    whole: VecDeque<(u32, Bytes)>,
    answers: VecDeque<(u32, Result<Bytes, Failure>)>,
    /// The bytes of large requests that are being read, or are whole.
    charged: u64,
    reads: ReadAhead,
}

struct Served<E> {
    window: u32,
    /// Its share of `charged`.
    charge: u64,
    cancelled: bool,
    response: Option<E>,
}

impl RequestId {
    /// The longest response that the client takes.
    pub fn window(self) -> usize {
        self.window as usize
    }
}

impl<E> Machine<E> {
    /// Takes the next whole request. There is none once the channel is closing.
    pub fn request(&mut self) -> Result<Option<(RequestId, Bytes)>, Stop> {
        match (self.server.whole.pop_front(), &self.phase) {
            (Some((id, body)), _) => {
                let window = self.server.discharge(id).window;
                Ok(Some((RequestId { id, window }, body)))
            }
            (None, Phase::Open | Phase::Lost(_)) => Err(self.lost_or_wait(Topic::Request)),
            (None, _) => Ok(None),
        }
    }

    /// Answers a request, with `None` if it has no response. This is the last use of `request`.
    pub fn respond(&mut self, request: RequestId, response: Option<Bytes>) -> Result<(), Error> {
        self.check_open()?;
        let len = response.as_ref().map_or(0, Bytes::len);
        let fits = Error::check_len(len, request.window());
        let answer = match fits {
            Ok(()) => response.ok_or(Failure::Unanswered),
            Err(_) => Err(Failure::TooLong(len as u64)),
        };
        self.server.answers.push_back((request.id, answer));
        fits
    }

    /// Whether a response to `request` would be of no use.
    pub fn is_cancelled(&self, request: RequestId) -> bool {
        let call = self.server.calls.get(&request.id);
        self.check_open().is_err() || call.is_none_or(|call| call.cancelled)
    }

    pub(super) fn handle_call(
        &mut self,
        id: u32,
        window: u32,
        body: Body<'_>,
    ) -> Result<(), Violation> {
        if self.server.calls.contains_key(&id) {
            return Err(Violation::Call(id));
        }
        if self.server.calls.len() >= self.local.calls.into() {
            return Err(Violation::TooManyCalls);
        }
        if body.size() > self.local.max_body.into() {
            return Err(Violation::Body(body.size()));
        }
        // Otherwise this end's Close answers it.
        if matches!(self.phase, Phase::Open) {
            self.admit(id, window, body);
        }
        Ok(())
    }

    pub(super) fn admit(&mut self, id: u32, window: u32, body: Body<'_>) {
        let call = Served { window, charge: 0, cancelled: false, response: None };
        self.server.calls.insert(id, call);
        match body {
            Body::Remote(remote) => self.server.offered.push_back((id, remote)),
            Body::Inline(body) => {
                self.server.whole.push_back((id, self.bodies.copy(body)));
                self.topics.push(Topic::Request);
            }
        }
    }

    pub(super) fn handle_request_read(&mut self, id: u32, body: Bytes) {
        self.server.reads.finish(&body);
        if self.server.call(id).cancelled {
            self.server.dismiss(id);
        } else if matches!(self.phase, Phase::Open) {
            self.server.whole.push_back((id, body));
            self.topics.push(Topic::Request);
        }
    }

    pub(super) fn handle_forget(&mut self, id: u32) {
        let server = &mut self.server;
        match server.calls.get_mut(&id) {
            // It crossed the answer.
            None => {}
            Some(call) if call.response.is_some() => drop(server.calls.remove(&id)),
            Some(call) => {
                call.cancelled = true;
                if remove(&mut server.offered, id) || remove(&mut server.whole, id) {
                    server.dismiss(id);
                }
            }
        }
    }

    #[inline]
    pub(super) fn write_answers(&mut self, transport: &mut impl Transport<Exposure = E>) {
        let server = &mut self.server;
        while let Some(&(id, from)) = server.offered.front()
            && server.charged + from.len <= self.local.max_body.into()
            && server.reads.start(from.len)
        {
            server.call(id).charge = from.len;
            server.charged += from.len;
            server.offered.pop_front();
            let sink = self.bodies.sink(from.len as usize);
            transport.read(REQUEST_READ | u64::from(id), sink, from);
        }
        while let Some(&(id, ref answer)) = server.answers.front() {
            let mut fail = |why| self.link.write(Frame::Failure(id, why)).then_some(None);
            let written = match answer {
                _ if server.calls[&id].cancelled => fail(Failure::Unanswered),
                Err(failure) => fail(*failure),
                Ok(body) => self.link.write_body(body, transport, |body| Frame::Response(id, body)),
            };
            match written {
                None => return,
                Some(None) => drop(server.calls.remove(&id)),
                Some(exposure) => server.call(id).response = exposure,
            }
            server.answers.pop_front();
        }
    }

    /// Drops the requests that the application has not seen.
    pub(super) fn drop_requests(&mut self) {
        self.server.offered.clear();
        self.server.whole.clear();
    }
}

impl<E> Server<E> {
    pub(super) fn new() -> Self {
        Self {
            calls: HashMap::new(),
            offered: VecDeque::new(),
            whole: VecDeque::new(),
            answers: VecDeque::new(),
            charged: 0,
            reads: ReadAhead::default(),
        }
    }

    /// Whether there is nothing to write or read.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.offered.is_empty() && self.answers.is_empty()
    }

    /// Whether Close may be sent.
    pub(super) fn is_settled(&self) -> bool {
        let exposed = |call: &Served<E>| call.response.is_some();
        self.answers.is_empty() && self.reads.is_idle() && !self.calls.values().any(exposed)
    }

    fn call(&mut self, id: u32) -> &mut Served<E> {
        let call = self.calls.get_mut(&id);
        call.expect("a call stays until its answer is written")
    }

    fn discharge(&mut self, id: u32) -> &mut Served<E> {
        self.charged -= std::mem::take(&mut self.call(id).charge);
        self.call(id)
    }

    /// Answers a call that the application will not see.
    fn dismiss(&mut self, id: u32) {
        self.discharge(id);
        self.answers.push_back((id, Err(Failure::Unanswered)));
    }
}
