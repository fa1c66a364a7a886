//! What input must do to the endpoint.

use iwarp_rdmap::{
    Operation, Outcome, Received,
    ddp::{Access, AccessError, Stag},
    mpa::Rtr,
    wire::Address,
};
use iwarp_testkit::{Segment, naive, op};

use super::{Code, Due, Failure, Incoming, Oracle, Stage, advanced, is_strict, read_len};
use crate::grants::start_within;

const NO_BUFFER: Code = [1, 2, 2];
const UNEXPECTED: Code = [0, 2, 6];
const MALFORMED: Code = [0, 2, 7];

impl Oracle {
    /// Lets the endpoint read its socket for as long as it wants to.
    pub(crate) fn read(&mut self) {
        self.input(&[]);
        let socket = std::mem::take(&mut self.socket);
        let mut rest = &socket[..];
        while !rest.is_empty() && self.end.conn.wants_input() {
            let bytes;
            (bytes, rest) = rest.split_at(self.chunk.max(rest.len() / 256).min(rest.len()));
            self.input(bytes);
        }
        self.socket = rest.to_vec();
        if self.end.conn.wants_input() {
            self.report_fin();
        }
    }

    /// Reports the peer's FIN if it is next, as a driver may even while input is paused.
    pub(crate) fn report_fin(&mut self) {
        if self.socket_fin && self.socket.is_empty() && !self.eof {
            self.eof = true;
            self.end.conn.handle_eof();
            self.input(&[]);
        }
    }

    fn input(&mut self, bytes: &[u8]) {
        if self.failure.is_none() {
            self.inbox.extend_from_slice(bytes);
        }
        self.answered |= self.fpdus_out > 0 && !bytes.is_empty();
        let heap = allocation_counter::measure(|| self.end.input(bytes));
        let (grown, peak) = &mut self.heap;
        *peak = self.inbox.len().max(*peak);
        let bound = (32 << 10) + 16 * *peak + 128 * self.posts as usize;
        assert!(*grown + heap.bytes_max as i64 <= bound as i64, "input grows the heap");
        *grown += heap.bytes_current;
        self.follow_input();
        self.check();
    }

    pub(super) fn follow_input(&mut self) {
        if let (Stage::AwaitingReply { pause }, Some(len)) = (self.stage, self.inbox.get(18..20)) {
            let len = 20 + naive::number(len) as usize;
            if self.inbox.len() >= len && self.failure.is_none() {
                if self.inbox[16] & 0x20 != 0 {
                    return self.fail(Failure::Local, None);
                }
                self.inbox.drain(..len);
                self.stream.framing = self.agreed().receive;
                self.stage = if pause { Stage::Replied } else { Stage::Open };
            }
        }
        let replied = self.initiator && matches!(self.stage, Stage::Replied | Stage::Open);
        if replied && self.fpdus_out == 0 && !self.inbox.is_empty() && is_strict(&self.config) {
            self.fault([2, 0, 5], &[], false);
        }
        self.follow_fpdus();
        let paused =
            self.starved_since.is_some() || matches!(self.stage, Stage::Idle | Stage::Replied);
        if self.eof && !paused && !self.ended && self.failure.is_none() {
            let cut = self.stage != Stage::Open
                || !self.inbox.is_empty()
                || self.writing.is_some()
                || self.incoming.iter().any(|it| it.opcode.is_some())
                || self.work.iter().any(|it| it.outcome.is_none() || self.held);
            if cut {
                return self.fail(Failure::Cut, None);
            }
            self.ended = true;
            self.closing |= self.held;
            self.outstanding.clear();
        }
    }

    fn follow_fpdus(&mut self) {
        let mut used = 0;
        while self.stage == Stage::Open && self.failure.is_none() {
            let mut stream = self.stream;
            let (ulpdu, len) = match stream.parse(&self.inbox[used..]) {
                None => break,
                Some(Err(code)) => return self.fault([2, 0, code], &[], false),
                Some(Ok(fpdu)) => fpdu,
            };
            self.held = false;
            if let Err(code) = self.segment(&ulpdu) {
                self.fault(code, &ulpdu, false);
            }
            if self.starved_since.is_some() {
                break;
            }
            (self.stream, used) = (stream, used + len);
            self.fpdus_in += 1;
        }
        self.inbox.drain(..used);
    }

    fn segment(&mut self, ulpdu: &[u8]) -> Result<(), Code> {
        let segment = Segment::parse(ulpdu).ok_or([1, 0, 0])?;
        ensure(
            segment.ddp_version == 1,
            if segment.queue.is_none() { [1, 1, 4] } else { [1, 2, 6] },
        )?;
        ensure(segment.queue < Some(4), [1, 2, 1])?;
        ensure(segment.rdmap_version == 1, [0, 2, 5])?;
        ensure(segment.opcode < 12 && segment.queue == op::queue(segment.opcode), UNEXPECTED)?;
        let at = Address { stag: Stag(segment.stag), offset: segment.offset };
        match segment.queue {
            None if segment.opcode == op::WRITE => self.write(at, &segment),
            None => self.read_response(at, &segment),
            Some(queue) => {
                let incoming = &self.incoming[queue as usize];
                ensure(incoming.opcode.is_none_or(|it| it == segment.opcode), UNEXPECTED)?;
                ensure(incoming.msn == segment.msn, [1, 2, 3])?;
                if queue == 0 { self.send(segment) } else { self.control(segment) }
            }
        }
    }

    fn write(&mut self, at: Address, segment: &Segment) -> Result<(), Code> {
        if !segment.payload.is_empty() {
            self.place(at, &segment.payload)?;
            self.writing = Some(at.stag);
        }
        if let Some(stag) = self.writing.take_if(|_| segment.last) {
            self.changed(stag);
        }
        Ok(())
    }

    fn place(&mut self, at: Address, payload: &[u8]) -> Result<(), Code> {
        let bytes = self.grants.reach(at, payload.len(), Access::WRITE).map_err(tagged_code)?;
        bytes.copy_from_slice(payload);
        Ok(())
    }

    fn read_response(&mut self, at: Address, segment: &Segment) -> Result<(), Code> {
        let payload = &segment.payload;
        let read = self.outstanding.front_mut().filter(|it| it.request.opcode == op::READ);
        let read = read.ok_or(if payload.is_empty() { UNEXPECTED } else { [1, 1, 0] })?;
        let (sink, len) = (read.request.address(0), read_len(&read.request));
        let work = self.work.iter_mut().find(|it| Some(it.id) == read.id);
        let mut buffer =
            work.filter(|it| matches!(it.operation, Operation::Read(_))).map(|it| &mut it.bytes);
        let into_region = buffer.is_none() && !payload.is_empty();
        if !payload.is_empty() {
            ensure(at.stag == sink.stag, [1, 1, 0])?;
            let start =
                start_within(sink.offset, len, at.offset, payload.len()).map_err(tagged_code)?;
            if let Some(buffer) = &mut buffer {
                read.response.place(buffer, start, payload);
            }
            read.placed += payload.len();
        }
        let whole = read.placed >= len;
        if let Some(buffer) = buffer.filter(|_| whole && segment.last) {
            read.response.place(buffer, len, &[]);
        }
        if into_region {
            self.place(at, payload)?;
        }
        if segment.last {
            ensure(whole, MALFORMED)?;
            self.answer(Outcome::Done);
        }
        Ok(())
    }

    fn answer(&mut self, outcome: Outcome) {
        let id = self.outstanding.pop_front().and_then(|it| it.id);
        if let Some(work) = self.work.iter_mut().find(|it| Some(it.id) == id) {
            work.outcome = Some(outcome);
        }
    }

    fn send(&mut self, segment: Segment) -> Result<(), Code> {
        let opening = !self.initiator && self.fpdus_in == 0 && self.agreed().rtr == Some(Rtr::Send);
        if opening && segment.opcode == op::SEND && segment.last && segment.payload.is_empty() {
            return self.incoming[0].place(&mut [], &segment).map(drop);
        }
        let since = self.starved_since.take().unwrap_or(self.end.now);
        let Some(receive) = self.receives.iter_mut().find(|it| it.outcome.is_none()) else {
            ensure(self.end.now < since + self.config.receive_timeout, NO_BUFFER)?;
            self.starved_since = Some(since);
            return Ok(());
        };
        let immediate = matches!(segment.opcode, op::IMMEDIATE | op::IMMEDIATE_SE);
        let room = if immediate { &mut [0; 32] } else { &mut receive.bytes[..] };
        let Some(message) = self.incoming[0].place(room, &segment)? else {
            return Ok(());
        };
        ensure(!immediate || message.len() == 8, MALFORMED)?;
        let invalidates = matches!(segment.opcode, op::SEND_INVALIDATE | op::SEND_SE_INVALIDATE);
        ensure(!invalidates || self.grants.invalidate(Stag(segment.stag)), [0, 1, 9])?;
        receive.outcome = Some(Outcome::Received(Received {
            len: if immediate { 0 } else { message.len() as u32 },
            solicited: matches!(
                segment.opcode,
                op::SEND_SE | op::SEND_SE_INVALIDATE | op::IMMEDIATE_SE
            ),
            invalidated: invalidates.then_some(Stag(segment.stag)),
            immediate: immediate.then(|| naive::number(&message)),
        }));
        Ok(())
    }

    fn control(&mut self, segment: Segment) -> Result<(), Code> {
        let incoming = &mut self.incoming[segment.queue.unwrap_or(0) as usize];
        let Some(message) = incoming.place(&mut [0; 96], &segment)? else {
            return Ok(());
        };
        match (segment.opcode, message.len()) {
            (op::TERMINATE, 4..) => self.fail(Failure::Terminated, None),
            (op::ATOMIC_RESPONSE, 12) => {
                let request = self.outstanding.front().map(|it| &it.request);
                ensure(
                    request.is_some_and(|it| {
                        it.opcode == op::ATOMIC && it.payload[4..8] == message[..4]
                    }),
                    UNEXPECTED,
                )?;
                self.answer(Outcome::Fetched(naive::number(&message[4..])));
            }
            (op::ATOMIC, 52) if !matches!(message[3] & 0xf, 0 | 2) => return Err(UNEXPECTED),
            (op::READ, 28) | (op::ATOMIC, 52) => {
                self.request(Segment::untagged(segment.opcode, segment.msn, &message))?
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn request(&mut self, request: Segment) -> Result<(), Code> {
        if self.end.fin {
            return Ok(());
        }
        let is_read = request.opcode == op::READ;
        let room = match usize::from(self.agreed().ird) {
            0 => (is_read && read_len(&request) == 0).into(),
            ird => ird.next_power_of_two(),
        };
        ensure(self.due.len() < room, NO_BUFFER)?;
        self.due.push_back(Due { request: request.clone(), original: None });
        match is_read {
            true => self.check_source(&request, 0),
            false => self.run_atomics(),
        }
        Ok(())
    }

    /// Fails unless what is left of a Read after `done` bytes may be read.
    pub(super) fn check_source(&mut self, request: &Segment, done: usize) {
        let [sink, source] = [0, 16].map(|at| advanced(request.address(at), done));
        let len = read_len(request) - done;
        if let (Err(error), 1..) = (self.grants.reach(source, len, Access::READ), len) {
            let rest = Segment::read(request.msn, sink, len as u32, source);
            self.fault(protection_code(error), &rest.emit(), true);
        }
    }

    /// Runs the atomics that no unanswered Read precedes (RFC 7306 section 7).
    pub(super) fn run_atomics(&mut self) {
        loop {
            let next = self.due.iter_mut().find(|it| it.original.is_none());
            let Some(Due { request, original }) = next.filter(|it| it.request.opcode == op::ATOMIC)
            else {
                return;
            };
            let at = request.address(8);
            let word = ensure(at.offset % 8 == 0, MALFORMED)
                .and_then(|()| self.grants.reach(at, 8, Access::ATOMIC).map_err(protection_code));
            match word {
                Ok(word) => {
                    let old =
                        *original.insert(u64::from_ne_bytes((&*word).try_into().expect("8 bytes")));
                    word.copy_from_slice(&naive::atomic(&request.payload, old).to_ne_bytes());
                    self.changed(at.stag);
                }
                Err(code) => {
                    let ulpdu = request.emit();
                    return self.fault(code, &ulpdu, false);
                }
            }
        }
    }
}

impl Incoming {
    /// Places `segment` in `buffer`, and gives the message if that ends it.
    fn place(&mut self, buffer: &mut [u8], segment: &Segment) -> Result<Option<Vec<u8>>, Code> {
        let offset = segment.offset as usize;
        let end = offset + segment.payload.len();
        ensure(offset <= buffer.len(), [1, 2, 4])?;
        ensure(end <= buffer.len(), [1, 2, 5])?;
        self.message.place(buffer, offset, &segment.payload);
        self.opcode = (!segment.last).then_some(segment.opcode);
        self.msn = self.msn.wrapping_add(segment.last.into());
        Ok(segment.last.then(|| std::mem::take(&mut self.message).0[..end].to_vec()))
    }
}

fn ensure(condition: bool, code: Code) -> Result<(), Code> {
    condition.then_some(()).ok_or(code)
}

/// RFC 5041 section 7.2.
fn tagged_code(error: AccessError) -> Code {
    match error {
        AccessError::InvalidStag | AccessError::Rights => [1, 1, 0],
        AccessError::Bounds => [1, 1, 1],
        AccessError::Wrap => [1, 1, 3],
    }
}

/// RFC 5040 section 4.8.
fn protection_code(error: AccessError) -> Code {
    match error {
        AccessError::InvalidStag => [0, 1, 0],
        AccessError::Bounds => [0, 1, 1],
        AccessError::Rights => [0, 1, 2],
        AccessError::Wrap => [0, 1, 4],
    }
}
