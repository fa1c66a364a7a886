//! Answering calls.

use std::mem;

use bytes::Bytes;
use iwarp::Buffer;

use super::{
    Machine, Stop, Topic, Transport,
    bodies::Landed,
    reader::Finished,
    server::{Request, RequestId, Served, Server, Stage, read_id},
    state::Phase,
};
use crate::{
    Error, Violation,
    wire::{Body, Failure, Frame},
};

impl<E> Machine<E> {
    /// Takes the next whole request. There is none once the channel is closing. From this call on, large
    /// requests are read as they come.
    pub fn request(&mut self) -> Result<Option<(RequestId, Bytes)>, Stop> {
        Ok(self.request_with_header()?.map(|(id, _, body)| (id, body)))
    }

    /// Like [`request`](Self::request), and gives the header before the body.
    pub fn request_with_header(&mut self) -> Result<Option<(RequestId, Bytes, Bytes)>, Stop> {
        self.server.reads_ahead = true;
        let next = self.hand_out(self.server.whole.front().copied())?;
        Ok(next.map(|(id, call)| match mem::replace(&mut call.request, Request::Gone) {
            Request::Whole(body) => (id, mem::take(&mut call.header), body.into()),
            _ => unreachable!("it was among the whole ones"),
        }))
    }

    /// Takes the next request, with its header and the length of its body. From this call on, a large
    /// request waits for [`read_request`](Self::read_request).
    pub fn unread_request(&mut self) -> Result<Option<(RequestId, Bytes, usize)>, Stop> {
        let Server { calls, offered, whole, reads_ahead, .. } = &mut self.server;
        *reads_ahead = false;
        let fronts = offered.front().into_iter().chain(whole.front());
        let oldest = fronts.copied().min_by_key(|id| calls[id].number);
        Ok(self.hand_out(oldest)?.map(|(id, call)| (id, mem::take(&mut call.header), call.len())))
    }

    /// Starts to move the body of an [unread](Self::unread_request) request into `sink`, once.
    pub fn read_request(&mut self, request: RequestId, mut sink: Buffer) -> Result<(), Error> {
        let id = request.id;
        let allowed = self
            .check_wanted(request)
            .and_then(|()| Error::check_len(self.server.call(id).len(), sink.capacity()));
        if allowed.is_err() {
            self.released.push(Landed::Sink(sink));
            return allowed;
        }
        let call = self.server.call(id);
        match mem::replace(&mut call.request, Request::Reading) {
            Request::Offered(from) => self.reader.start(read_id(id), from, Some(sink)),
            Request::Whole(Landed::Own(body)) => {
                sink.assign(&body);
                call.request = Request::Whole(Landed::Sink(sink));
            }
            _ => panic!("a request was read twice"),
        }
        Ok(())
    }

    /// Takes back the sink of [`read_request`](Self::read_request), once it holds the body.
    pub fn request_body(&mut self, request: RequestId) -> Result<Buffer, Stop> {
        self.check_wanted(request)?;
        let body = &mut self.server.call(request.id).request;
        match mem::replace(body, Request::Reading) {
            Request::Reading => Err(Stop::Wait(Topic::Served(request))),
            Request::Whole(Landed::Sink(sink)) => {
                *body = Request::Gone;
                Ok(sink)
            }
            _ => panic!("a request has no sink"),
        }
    }

    /// Answers a request, with `None` if it has no response. This is the last use of `request`.
    pub fn respond(&mut self, request: RequestId, response: Option<Bytes>) -> Result<(), Error> {
        match response {
            Some(body) => self.respond_with_header(request, &[], body),
            None => {
                self.check_open().map(|()| self.answer_call(request.id, Err(Failure::Unanswered)))
            }
        }
    }

    /// Like [`respond`](Self::respond), with a header.
    pub fn respond_with_header(
        &mut self,
        request: RequestId,
        header: &[u8],
        body: Bytes,
    ) -> Result<(), Error> {
        let (header, body) = self.parts_for_peer(header, body);
        let (len, open) = (body.len(), self.check_open());
        let fits = Error::check_len(header.len(), self.max_header())
            .map_err(|error| (error, Failure::Unanswered))
            .and(
                Error::check_len(len, request.window())
                    .map_err(|error| (error, Failure::TooLong(len as u64))),
            );
        if open.is_ok() && fits.is_ok() {
            self.server.call(request.id).header = self.bodies.copy(header);
            self.answer_call(request.id, Ok(body));
            return Ok(());
        }
        self.released.push(Landed::Own(body));
        open?;
        fits.map_err(|(error, failure)| {
            self.answer_call(request.id, Err(failure));
            error
        })
    }

    /// Whether a response to `request` would be of no use. [`Topic::Served`] tells when that changes.
    pub fn is_cancelled(&self, request: RequestId) -> bool {
        self.check_wanted(request).is_err()
    }

    pub(super) fn handle_call(
        &mut self,
        id: u32,
        window: u32,
        header: &[u8],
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
        match (&self.phase, self.stopping) {
            (Phase::Open, None) => self.admit(id, window, header, body),
            (Phase::Open, Some(_)) if self.version >= 2 => {
                self.admit(id, window, header, body);
                self.answer_call(id, Err(Failure::Refused));
            }
            // This end's Close answers it.
            _ => {}
        }
        Ok(())
    }

    pub(super) fn admit(&mut self, id: u32, window: u32, header: &[u8], body: Body<'_>) {
        let server = &mut self.server;
        let (header, request) = match body {
            Body::Remote(remote) => {
                server.offered.insert(id);
                (self.bodies.copy(header), Request::Offered(remote))
            }
            Body::Inline(body) => {
                server.whole.insert(id);
                let (header, body) = self.bodies.copy_both(header, body);
                (header, Request::Whole(Landed::Own(body)))
            }
        };
        if !server.reads_ahead || matches!(request, Request::Whole(_)) {
            self.topics.push(Topic::Request);
        }
        let (number, stage) = (server.admitted, Stage::Unseen);
        let call = Served { number, window, header, request, stage, reserved: 0, cancelled: false };
        server.calls.insert(id, call);
        server.admitted += 1;
        server.unseen += 1;
    }

    pub(super) fn handle_request_read(&mut self, id: u32, Finished { body }: Finished) {
        let server = &mut self.server;
        let call = &mut server.calls[&id];
        call.request = body.map_or(Request::Gone, Request::Whole);
        match call.stage {
            Stage::Answered(_) => return server.answers.push_back(id),
            // It was stopped, for a close.
            Stage::Unseen if matches!(call.request, Request::Gone) => {}
            Stage::Unseen => {
                server.whole.insert(id);
                self.topics.push(Topic::Request);
            }
            _ => self.topics.push(Topic::Served(RequestId { id, window: call.window })),
        }
        self.owe_release(id);
    }

    pub(super) fn handle_forget(&mut self, id: u32) {
        // Otherwise it crossed the answer.
        let Some(call) = self.server.calls.get_mut(&id) else { return };
        let again = mem::replace(&mut call.cancelled, true);
        match call.stage {
            Stage::Exposed(..) => self.remove_served(id),
            Stage::Unseen => self.answer_call(id, Err(Failure::Unanswered)),
            Stage::InHand if !again => {
                self.topics.push(Topic::Served(RequestId { id, window: call.window }));
                if self.drop_request(id) {
                    self.owe_release(id);
                }
            }
            Stage::InHand | Stage::Answered(_) => {}
        }
    }

    #[inline]
    pub(super) fn write_answers(&mut self, transport: &mut impl Transport<Exposure = E>) {
        self.read_ahead();
        // First, so that none comes behind the answer to its call.
        while let Some(&id) = self.server.releases.front() {
            if !self.link.write(Frame::Release(id)) {
                return;
            }
            self.server.releases.pop_front();
        }
        while let Some(&id) = self.server.answers.front() {
            let Served { stage, header, cancelled, .. } = self.server.call(id);
            let mut fail = |why| self.link.write(Frame::Failure(id, why)).then_some(None);
            let written = match &*stage {
                Stage::Answered(Ok(body)) if !*cancelled => {
                    let exposure = self
                        .link
                        .write_body(id, header, body, transport, |body| Frame::Response(id, body));
                    exposure.map(|it| it.map(|it| Stage::Exposed(it, body.clone())))
                }
                Stage::Answered(Err(failure)) => fail(*failure),
                _ => fail(Failure::Unanswered),
            };
            match written {
                None => return,
                Some(None) => self.remove_served(id),
                Some(Some(exposed)) => *stage = exposed,
            }
            self.server.answers.pop_front();
        }
    }

    /// Drops the requests that have no answer, for a channel that is closing.
    pub(super) fn drop_requests(&mut self) {
        for id in self.server.ids() {
            self.drop_request(id);
        }
    }

    /// Lets go of everything, for a connection that has ended.
    pub(super) fn release_served(&mut self) {
        self.server.ids().into_iter().for_each(|id| self.remove_served(id));
        self.server = Server::new();
    }

    fn hand_out(&mut self, next: Option<u32>) -> Result<Option<(RequestId, &mut Served<E>)>, Stop> {
        let server = &mut self.server;
        let Some(id) = next.filter(|_| server.backlog <= self.budget) else {
            return match self.phase {
                Phase::Open if self.stopping.is_some() && server.unseen == 0 => Ok(None),
                Phase::Open | Phase::Lost(_) => Err(self.lost_or_wait(Topic::Request)),
                _ => Ok(None),
            };
        };
        _ = server.whole.remove(&id) || server.offered.remove(&id);
        server.in_hand += 1;
        self.note_seen();
        let call = self.server.call(id);
        call.stage = Stage::InHand;
        Ok(Some((RequestId { id, window: call.window }, call)))
    }

    fn note_seen(&mut self) {
        self.server.unseen -= 1;
        if self.stopping.is_some() && self.server.unseen == 0 {
            self.topics.push(Topic::Request);
        }
    }

    fn read_ahead(&mut self) {
        let server = &mut self.server;
        while let Some(&id) = server.offered.front().filter(|_| server.reads_ahead)
            && let call = &mut server.calls[&id]
            && let Request::Offered(from) = call.request
            && server.reserved + from.len <= self.budget
        {
            (call.request, call.reserved) = (Request::Reading, from.len);
            server.reserved += from.len;
            server.offered.pop_front();
            self.reader.start(read_id(id), from, None);
        }
    }

    fn check_wanted(&self, request: RequestId) -> Result<(), Error> {
        self.check_open()?;
        match self.server.calls.get(&request.id) {
            Some(call) if !call.cancelled => Ok(()),
            _ => Err(Error::Cancelled),
        }
    }

    fn owe_release(&mut self, id: u32) {
        if self.version >= 2 && matches!(self.phase, Phase::Open) {
            self.server.releases.push_back(id);
        }
    }

    fn answer_call(&mut self, id: u32, answer: Result<Bytes, Failure>) {
        self.drop_request(id);
        let server = &mut self.server;
        let call = &mut server.calls[&id];
        server.reserved -= mem::take(&mut call.reserved);
        server.backlog += answer.as_ref().map_or(0, Bytes::len) as u64;
        if !matches!(call.request, Request::Reading) {
            server.answers.push_back(id);
        }
        match mem::replace(&mut call.stage, Stage::Answered(answer)) {
            Stage::Unseen => self.note_seen(),
            _ => server.in_hand -= 1,
        }
    }

    /// Drops a request's body, or stops reading it. Gives whether that ends this end's use of the
    /// client's memory here and now.
    fn drop_request(&mut self, id: u32) -> bool {
        let server = &mut self.server;
        let call = &mut server.calls[&id];
        if matches!(call.stage, Stage::Unseen) {
            _ = server.whole.remove(&id) || server.offered.remove(&id);
        }
        match mem::replace(&mut call.request, Request::Gone) {
            Request::Offered(_) => return true,
            Request::Reading => match self.reader.stop(read_id(id), &mut self.released) {
                Some(_) => return true,
                None => call.request = Request::Reading,
            },
            Request::Whole(body) => self.released.push(body),
            Request::Gone => {}
        }
        false
    }

    fn remove_served(&mut self, id: u32) {
        let Some(call) = self.server.calls.remove(&id) else { return };
        if let Request::Whole(body) = call.request {
            self.released.push(body);
        }
        let response = match call.stage {
            Stage::Exposed(_revoked, body) => body,
            Stage::Answered(Ok(body)) => body,
            _ => return,
        };
        let before = self.server.backlog;
        self.server.backlog -= response.len() as u64;
        if before > self.budget && self.server.backlog <= self.budget {
            self.topics.push(Topic::Request);
        }
        self.released.push(Landed::Own(response));
    }
}
