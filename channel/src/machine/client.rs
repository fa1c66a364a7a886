//! The calls that this end makes.
//!
//! A call outlives its caller's interest: to revoke a request while the server reads it would fail
//! the connection, so it stays exposed until the server's one answer has come.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;
use iwarp::RemoteBuffer;
use slab::Slab;

use super::{Machine, Stop, Topic, Transport, bodies::ReadAhead, remove};
use crate::{
    Error, Violation,
    wire::{Body, Failure, Frame},
};

/// Names a call until its result is taken or it is cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub(super) u32);

pub(super) struct Client<E> {
    calls: Slab<Call<E>>,
    /// Requests that wait their turn.
    queued: VecDeque<(CallId, Bytes)>,
    /// Large responses that wait to be read.
    offered: VecDeque<(CallId, RemoteBuffer)>,
    /// Calls that may need a Forget. Their stage tells.
    forgets: VecDeque<CallId>,
    reads: ReadAhead,
    /// The calls that count against the server's limit.
    active: u16,
}

struct Call<E> {
    window: u32,
    deadline: Option<Instant>,
    stage: Stage<E>,
    caller: Caller,
}

enum Stage<E> {
    Queued,
    Sent {
        _request: Option<E>,
        forgotten: bool,
    },
    /// The response is exposed: it waits to be read, or is being read.
    Offered,
    /// The server must be told that it can revoke the response.
    Released,
    Over,
}

enum Caller {
    Waiting,
    Answered(Result<Bytes, Error>),
    Gone,
}

impl<E> Machine<E> {
    /// Starts a call whose response may be `window` bytes long. It waits its turn if the server
    /// has as many as it takes.
    pub fn call(
        &mut self,
        request: Bytes,
        window: u32,
        deadline: Option<Instant>,
    ) -> Result<CallId, Error> {
        self.check_open()?;
        Error::check_len(request.len(), self.peer.max_body as usize)?;
        let id = self.insert_call(window, deadline, Stage::Queued);
        self.client.queued.push_back((id, request));
        Ok(id)
    }

    /// The response to a call. Unless it must be waited for, this is the last use of `id`.
    pub fn response(&mut self, id: CallId) -> Result<Bytes, Stop> {
        let caller = &mut self.client.call(id).caller;
        if matches!(caller, Caller::Waiting) {
            return Err(Stop::Wait(Topic::Answer(id)));
        }
        let Caller::Answered(result) = std::mem::replace(caller, Caller::Gone) else {
            panic!("a call's id was used after its end");
        };
        self.client.remove_if_done(id);
        Ok(result?)
    }

    /// Cancels a call. This is the last use of `id`.
    pub fn cancel(&mut self, id: CallId) {
        self.give_up(id, Error::Unanswered);
        self.client.call(id).caller = Caller::Gone;
        self.client.remove_if_done(id);
    }

    pub(super) fn adopt_first_call(&mut self, window: u32, deadline: Option<Instant>) -> CallId {
        self.client.active += 1;
        self.insert_call(window, deadline, Stage::sent(None))
    }

    pub(super) fn handle_answer(
        &mut self,
        id: u32,
        answer: Result<Body<'_>, Failure>,
    ) -> Result<(), Violation> {
        let Some(&mut Call { stage: Stage::Sent { forgotten, .. }, window, .. }) =
            self.client.calls.get_mut(id as usize)
        else {
            return Err(Violation::Call(id));
        };
        let (id, limit) = (CallId(id), window.into());
        match answer {
            Ok(body) if body.size() > limit => return Err(Violation::Body(body.size())),
            Ok(Body::Remote(_)) if forgotten => {}
            Ok(Body::Remote(remote)) => {
                let call = self.client.call(id);
                call.stage = Stage::Offered;
                match call.caller {
                    Caller::Waiting => self.client.offered.push_back((id, remote)),
                    _ => self.client.release(id),
                }
                return Ok(());
            }
            Ok(Body::Inline(body)) => {
                let body = self.bodies.copy(body);
                self.answer(id, Ok(body));
            }
            Err(Failure::Unanswered) => self.answer(id, Err(Error::Unanswered)),
            Err(Failure::TooLong(len)) => self.answer(id, Err(Error::TooLong { len, limit })),
        }
        self.client.finish(id);
        Ok(())
    }

    pub(super) fn handle_response_read(&mut self, id: CallId, body: Bytes) {
        self.client.reads.finish(&body);
        self.answer(id, Ok(body));
        self.client.release(id);
    }

    #[inline]
    pub(super) fn write_calls(&mut self, transport: &mut impl Transport<Exposure = E>) {
        while let Some(&(id, from)) = self.client.offered.front()
            && self.client.reads.start(from.len)
        {
            self.client.offered.pop_front();
            transport.read(id.0.into(), self.bodies.sink(from.len as usize), from);
        }
        while let Some(&id) = self.client.forgets.front() {
            if !self.write_forget(id) {
                return;
            }
            self.client.forgets.pop_front();
        }
        while let Some(&(id, ref request)) = self.client.queued.front()
            && self.client.active < self.local.calls.min(self.peer.calls)
        {
            let Call { window, stage, .. } = &mut self.client.calls[id.0 as usize];
            let Some(exposure) =
                self.link.write_body(request, transport, |body| Frame::Call(id.0, *window, body))
            else {
                return;
            };
            *stage = Stage::sent(exposure);
            self.client.queued.pop_front();
            self.client.active += 1;
        }
    }

    pub(super) fn expire_calls(&mut self, now: Instant) {
        for (id, deadline) in self.client.waiting() {
            match deadline {
                Some(deadline) if deadline > now => self.set_alarm(deadline),
                Some(_) => self.give_up(id, Error::Deadline),
                None => {}
            }
        }
    }

    pub(super) fn cancel_calls(&mut self, error: &Error) {
        for (id, _) in self.client.waiting() {
            self.give_up(id, error.clone());
        }
    }

    /// Gives false if a Forget is still needed, and there is no room for it.
    fn write_forget(&mut self, id: CallId) -> bool {
        let Some(call) = self.client.calls.get_mut(id.0 as usize) else {
            return true;
        };
        let wanted = matches!(call.caller, Caller::Waiting);
        match &mut call.stage {
            Stage::Released => match self.link.write(Frame::Forget(id.0)) {
                true => self.client.finish(id),
                false => return false,
            },
            Stage::Sent { forgotten, .. } if !wanted && !*forgotten => {
                *forgotten = self.link.write(Frame::Forget(id.0));
                return *forgotten;
            }
            _ => {}
        }
        true
    }

    fn insert_call(&mut self, window: u32, deadline: Option<Instant>, stage: Stage<E>) -> CallId {
        if let Some(deadline) = deadline {
            self.set_alarm(deadline);
        }
        CallId(self.client.calls.insert(Call {
            window: window.min(self.local.max_body),
            deadline,
            stage,
            caller: Caller::Waiting,
        }) as u32)
    }

    fn answer(&mut self, id: CallId, result: Result<Bytes, Error>) {
        if let caller @ Caller::Waiting = &mut self.client.call(id).caller {
            *caller = Caller::Answered(result);
            self.topics.push(Topic::Answer(id));
        }
    }

    fn give_up(&mut self, id: CallId, error: Error) {
        self.answer(id, Err(error));
        let client = &mut self.client;
        match client.call(id).stage {
            Stage::Queued => {
                client.call(id).stage = Stage::Over;
                remove(&mut client.queued, id);
            }
            Stage::Sent { .. } => client.forgets.push_back(id),
            Stage::Offered => {
                if remove(&mut client.offered, id) {
                    client.release(id);
                }
            }
            Stage::Released | Stage::Over => {}
        }
    }
}

impl<E> Client<E> {
    pub(super) fn new() -> Self {
        Self {
            calls: Slab::new(),
            queued: VecDeque::new(),
            offered: VecDeque::new(),
            forgets: VecDeque::new(),
            reads: ReadAhead::default(),
            active: 0,
        }
    }

    /// Whether there is nothing to write or read.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.offered.is_empty() && self.forgets.is_empty()
    }

    /// Whether Close may be sent.
    pub(super) fn is_settled(&self) -> bool {
        self.forgets.is_empty() && self.reads.is_idle()
    }

    /// Lets go of every request, for a connection that has failed.
    pub(super) fn release_all(&mut self) {
        for (_, call) in &mut self.calls {
            call.stage = Stage::Over;
        }
    }

    fn call(&mut self, id: CallId) -> &mut Call<E> {
        &mut self.calls[id.0 as usize]
    }

    fn waiting(&self) -> Vec<(CallId, Option<Instant>)> {
        let calls = self.calls.iter();
        calls
            .filter(|(_, call)| matches!(call.caller, Caller::Waiting))
            .map(|(key, call)| (CallId(key as u32), call.deadline))
            .collect()
    }

    fn release(&mut self, id: CallId) {
        self.call(id).stage = Stage::Released;
        self.forgets.push_back(id);
    }

    /// Notes that the server is done with a call, or will be before it sees another.
    fn finish(&mut self, id: CallId) {
        self.call(id).stage = Stage::Over;
        self.active -= 1;
        self.remove_if_done(id);
    }

    fn remove_if_done(&mut self, id: CallId) {
        let call = self.call(id);
        if matches!((&call.stage, &call.caller), (Stage::Over, Caller::Gone)) {
            self.calls.remove(id.0 as usize);
        }
    }
}

impl<E> Stage<E> {
    fn sent(request: Option<E>) -> Self {
        Self::Sent { _request: request, forgotten: false }
    }
}
