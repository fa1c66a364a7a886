//! Making calls.

use std::{mem, time::Instant};

use bytes::Bytes;

use super::{
    Machine, Stop, Topic, Transport,
    bodies::{self, Landed},
    client::{CALL_COST, Call, CallId, Caller, Stage, Window},
    reader::Finished,
};
use crate::{
    Error, Violation,
    wire::{Body, Failure, Frame},
};

impl<E> Machine<E> {
    /// Starts a call whose response may be `window` bytes long. It waits its turn if the server
    /// has as many as it takes, or the budget is spent.
    pub fn call(
        &mut self,
        request: Bytes,
        window: u32,
        deadline: Option<Instant>,
    ) -> Result<CallId, Error> {
        self.call_with_header(&[], request, Window::Limit(window), deadline)
    }

    /// Like [`call`](Self::call), with a header and perhaps a sink.
    pub fn call_with_header(
        &mut self,
        header: &[u8],
        body: Bytes,
        window: Window,
        deadline: Option<Instant>,
    ) -> Result<CallId, Error> {
        let (window, sink) = match window {
            Window::Limit(limit) => (limit, None),
            Window::Sink(sink) => (sink.capacity().try_into().unwrap_or(u32::MAX), Some(sink)),
        };
        let (header, request) = self.parts_for_peer(header, body);
        let allowed = self
            .check_calls_allowed()
            .and_then(|()| Error::check_len(header.len(), self.max_header()))
            .and_then(|()| Error::check_len(request.len(), self.peer.max_body as usize));
        if let Err(error) = allowed {
            self.released.push(Landed::Own(request));
            self.released.extend(sink.map(Landed::Sink));
            return Err(error);
        }
        let id = self.insert_call(window, deadline, Stage::Queued);
        let (client, len) = (&mut self.client, header.len() + request.len());
        match self.link.fits(header, Frame::Call(0, 0, Body::Inline(&request))) {
            true => client.queued.insert(id),
            false => client.over_budget.insert(id),
        };
        let call = &mut client.calls[id.0 as usize];
        call.header = bodies::copy(&mut client.headers, header);
        (call.request, call.sink, call.backlog) = (request, sink, CALL_COST + len as u64);
        client.backlog += call.backlog;
        Ok(id)
    }

    /// Succeeds if the requests that the server does not have yet are within the budget.
    pub fn ready(&self) -> Result<(), Stop> {
        self.check_calls_allowed()?;
        match self.client.backlog < self.budget {
            true => Ok(()),
            false => Err(Stop::Wait(Topic::Budget)),
        }
    }

    /// The body of the response to a call. Unless it must be waited for, this is the last use of `id`.
    pub fn response(&mut self, id: CallId) -> Result<Bytes, Stop> {
        self.response_with_header(id).map(|(_, body)| body.into())
    }

    /// Like [`response`](Self::response), for the header too.
    pub fn response_with_header(&mut self, id: CallId) -> Result<(Bytes, Landed), Stop> {
        let call = self.client.call(id);
        if matches!(call.caller, Caller::Waiting) {
            return Err(Stop::Wait(Topic::Answer(id)));
        }
        let Caller::Answered(result) = mem::replace(&mut call.caller, Caller::Gone) else {
            panic!("a call's id was used after its end");
        };
        let header = mem::take(&mut call.header);
        self.tidy_call(id);
        Ok((header, result?))
    }

    /// Cancels a call. This is the last use of `id`.
    pub fn cancel(&mut self, id: CallId) {
        self.give_up(id, Error::Unanswered);
        if let Ok((_, body)) = self.response_with_header(id) {
            self.released.push(body);
        }
    }

    pub(super) fn adopt_first_call(&mut self, window: u32, deadline: Option<Instant>) -> CallId {
        self.client.active += 1;
        self.insert_call(window, deadline, Stage::Sent { exposure: None, forgotten: false })
    }

    pub(super) fn handle_release(&mut self, id: u32) -> Result<(), Violation> {
        match self.client.calls.get_mut(id as usize).map(|call| &mut call.stage) {
            Some(Stage::Sent { exposure: exposure @ Some(_), .. }) => *exposure = None,
            _ => return Err(Violation::Call(id)),
        }
        self.tidy_call(CallId(id));
        Ok(())
    }

    pub(super) fn handle_answer(
        &mut self,
        id: u32,
        header: &[u8],
        answer: Result<Body<'_>, Failure>,
    ) -> Result<(), Violation> {
        let call = self.client.calls.get_mut(id as usize).ok_or(Violation::Call(id))?;
        let Stage::Sent { forgotten, .. } = call.stage else {
            return Err(Violation::Call(id));
        };
        let (id, limit) = (CallId(id), call.window.into());
        let result = match answer {
            Ok(body) if body.size() > limit => return Err(Violation::Body(body.size())),
            Ok(Body::Remote(_)) if forgotten => Err(Error::Unanswered),
            Ok(Body::Remote(remote)) => {
                (call.stage, call.header) = (Stage::Offered, self.bodies.copy(header));
                match (&call.caller, call.sink.take()) {
                    (Caller::Waiting, None) => _ = self.client.offered.insert(id, remote),
                    (_, None) => self.client.forget_response(id),
                    (_, sink) => self.reader.start(id.0.into(), remote, sink),
                }
                self.tidy_call(id);
                return Ok(());
            }
            Ok(Body::Inline(body)) => Ok(match call.sink.take() {
                Some(mut sink) => {
                    call.header = self.bodies.copy(header);
                    sink.assign(body);
                    Landed::Sink(sink)
                }
                None => {
                    let (header, body) = self.bodies.copy_both(header, body);
                    call.header = header;
                    Landed::Own(body)
                }
            }),
            Err(Failure::Unanswered) => Err(Error::Unanswered),
            Err(Failure::Refused) => Err(Error::Refused),
            Err(Failure::TooLong(len)) => Err(Error::TooLong { len, limit }),
        };
        self.answer(id, result);
        self.finish_call(id);
        Ok(())
    }

    pub(super) fn handle_response_read(&mut self, id: CallId, Finished { body }: Finished) {
        self.client.reserved -= mem::take(&mut self.client.call(id).reserved);
        if let Some(body) = body {
            self.answer(id, Ok(body));
        }
        self.client.forget_response(id);
    }

    #[inline]
    pub(super) fn write_calls(&mut self, transport: &mut impl Transport<Exposure = E>) {
        self.spend_budget();
        while let Some(&id) = self.client.forgets.front() {
            if !self.write_forget(id) {
                return;
            }
            self.client.forgets.pop_front();
        }
        while let Some(&id) = self.client.queued.front()
            && self.client.active < self.local.calls.min(self.peer.calls)
        {
            let Call { window, stage, header, request, .. } = self.client.call(id);
            let Some(exposure) = self.link.write_body(id.0, header, request, transport, |body| {
                Frame::Call(id.0, *window, body)
            }) else {
                return;
            };
            if exposure.is_none() {
                self.released.push(Landed::Own(mem::take(request)));
            }
            (*stage, *header) = (Stage::Sent { exposure, forgotten: false }, Bytes::new());
            self.client.queued.pop_front();
            self.client.active += 1;
            self.tidy_call(id);
        }
    }

    pub(super) fn expire_calls(&mut self, now: Instant) {
        while let Some(&(deadline, id)) = self.client.deadlines.first() {
            if deadline > now {
                return self.set_alarm(deadline);
            }
            self.give_up(id, Error::Deadline);
        }
    }

    pub(super) fn cancel_calls(&mut self, error: &Error) {
        for id in self.client.ids() {
            self.give_up(id, error.clone());
        }
    }

    /// Lets go of every request, for a connection that has ended.
    pub(super) fn release_calls(&mut self) {
        for id in self.client.ids() {
            self.client.call(id).stage = Stage::Over;
            self.tidy_call(id);
        }
    }

    /// Starts the large requests and responses that the budget has room for.
    fn spend_budget(&mut self) {
        let client = &mut self.client;
        while let Some((&id, &from)) = client.offered.front()
            && client.reserved + from.len <= self.budget
        {
            client.offered.pop_front();
            client.call(id).reserved = from.len;
            client.reserved += from.len;
            self.reader.start(id.0.into(), from, None);
        }
        while let Some(&id) = client.over_budget.front()
            && let len = client.call(id).request.len() as u64
            && (client.lent == 0 || client.lent + len <= self.budget)
        {
            client.over_budget.pop_front();
            client.call(id).lent = len;
            client.lent += len;
            client.queued.insert(id);
        }
    }

    /// Gives false if a Forget is still needed, and there is no room for it.
    fn write_forget(&mut self, id: CallId) -> bool {
        let Some(call) = self.client.calls.get_mut(id.0 as usize) else {
            return true;
        };
        let wanted = matches!(call.caller, Caller::Waiting);
        match &mut call.stage {
            Stage::Fetched => match self.link.write(Frame::Forget(id.0)) {
                true => self.finish_call(id),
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

    fn check_calls_allowed(&self) -> Result<(), Error> {
        self.check_open()?;
        self.stopping.map_or(Ok(()), |_| Err(Error::Closed))
    }

    fn insert_call(&mut self, window: u32, deadline: Option<Instant>, stage: Stage<E>) -> CallId {
        let id = CallId(self.client.calls.insert(Call {
            window: window.min(self.local.max_body),
            deadline,
            stage,
            caller: Caller::Waiting,
            header: Bytes::new(),
            request: Bytes::new(),
            sink: None,
            backlog: 0,
            lent: 0,
            reserved: 0,
        }) as u32);
        self.client.pending += 1;
        if let Some(deadline) = deadline {
            self.client.deadlines.insert((deadline, id));
            self.set_alarm(deadline);
        }
        id
    }

    /// Gives the caller its result, unless it has had one.
    fn answer(&mut self, id: CallId, result: Result<Landed, Error>) {
        let call = &mut self.client.calls[id.0 as usize];
        if !matches!(call.caller, Caller::Waiting) {
            return self.released.extend(result);
        }
        call.caller = Caller::Answered(result);
        self.released.extend(call.sink.take().map(Landed::Sink));
        call.deadline.inspect(|&deadline| _ = self.client.deadlines.remove(&(deadline, id)));
        self.client.pending -= 1;
        self.topics.push(Topic::Answer(id));
    }

    fn give_up(&mut self, id: CallId, error: Error) {
        if !matches!(self.client.call(id).caller, Caller::Waiting) {
            return;
        }
        self.answer(id, Err(error));
        let client = &mut self.client;
        match client.calls[id.0 as usize].stage {
            Stage::Queued => {
                client.call(id).stage = Stage::Over;
                _ = client.queued.remove(&id) || client.over_budget.remove(&id);
            }
            Stage::Sent { .. } => client.forgets.push_back(id),
            Stage::Offered if client.offered.remove(&id).is_some() => client.forget_response(id),
            Stage::Offered => {
                if let Some(finished) = self.reader.stop(id.0.into(), &mut self.released) {
                    self.handle_response_read(id, finished);
                }
            }
            Stage::Fetched | Stage::Over => {}
        }
        self.tidy_call(id);
    }

    /// Notes that the server is done with a call, or will be before it sees another.
    fn finish_call(&mut self, id: CallId) {
        self.client.call(id).stage = Stage::Over;
        self.client.active -= 1;
        self.tidy_call(id);
    }

    /// Lets go of whatever a call no longer needs: its share of the budget, its request, or all of it.
    fn tidy_call(&mut self, id: CallId) {
        let client = &mut self.client;
        let call = &mut client.calls[id.0 as usize];
        if matches!(call.stage, Stage::Queued | Stage::Sent { exposure: Some(_), .. }) {
            return;
        }
        let before = client.backlog;
        client.backlog -= mem::take(&mut call.backlog);
        client.lent -= mem::take(&mut call.lent);
        if before >= self.budget && client.backlog < self.budget {
            self.topics.push(Topic::Budget);
        }
        if matches!(call.caller, Caller::Waiting | Caller::Answered(Ok(_))) {
            return;
        }
        if let Some(request) = Some(mem::take(&mut call.request)).filter(|it| !it.is_empty()) {
            self.released.push(Landed::Own(request));
        }
        if matches!((&call.stage, &call.caller), (Stage::Over, Caller::Gone)) {
            client.calls.remove(id.0 as usize);
        }
    }
}
