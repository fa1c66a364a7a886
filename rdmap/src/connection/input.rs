//! From stream bytes to placed and delivered messages.

use iwarp_ddp::{self as ddp, Header, HeaderBytes, Region, Sink, Source, Stag, Target};
use iwarp_mpa::{Deframer, Framing, Rtr};

use super::{
    Connection, Phase, Role,
    responder::{Response, read_source},
};
use crate::{
    Error, Fault, Received, Scratch,
    wire::{Address, AtomicRequest, AtomicResponse, Opcode, Queue, ReadRequest, Terminate},
};

pub(super) struct Inbound {
    pub(super) deframer: Deframer,
    /// The driver has seen the peer's FIN.
    pub(super) eof: bool,
    /// All input before that FIN is dealt with, and it was a clean close.
    pub(super) ended: bool,
    /// The next FPDU is a Send that has no receive.
    pub(super) starved: bool,
    /// The STag of a Write that has placed something and not ended.
    writing: Option<Stag>,
    /// The opcode of the last segment on each untagged queue.
    opcodes: [Opcode; 4],
    /// Queues 1 to 3, whose messages RDMAP takes itself. They too may come in several segments.
    control: [(ddp::Queue, [u8; CONTROL_ROOM]); 3],
}

/// Enough for a Terminate that quotes an Atomic Request, the longest such message.
const CONTROL_ROOM: usize = 96;

/// What an initiator reads beyond the Reply while the ULP decides. TCP holds back the rest.
const EARLY_LIMIT: usize = 64 * 1024;

impl Inbound {
    pub(super) fn new(first_msn: u32) -> Self {
        Self {
            deframer: Deframer::new(Framing::default()),
            eof: false,
            ended: false,
            starved: false,
            writing: None,
            opcodes: [Opcode::Send; 4],
            control: [(ddp::Queue::new(first_msn), [0; CONTROL_ROOM]); 3],
        }
    }

    pub(super) fn is_mid_message(&self) -> bool {
        self.writing.is_some() || self.control.iter().any(|(queue, _)| queue.is_mid_message())
    }
}

impl<B: Source + Sink + Default, R: Region> Connection<B, R> {
    /// Whether to read from TCP. Reading only then is what bounds the input that is held.
    #[inline]
    pub fn wants_input(&self) -> bool {
        match self.phase {
            _ if self.inbound.eof => false,
            Phase::Idle | Phase::Finished => false,
            Phase::Replied => self.inbox.as_slice().len() < EARLY_LIMIT,
            Phase::AwaitingReply { .. } | Phase::Open => !self.inbound.starved,
        }
    }

    /// Whether input is held because a Send has found no receive.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.inbound.starved
    }

    /// Takes the next bytes of the stream, split anywhere, after going on with any that are held.
    pub fn handle_input(&mut self, mut input: &[u8], scratch: &mut Scratch) {
        self.counters.bytes_received += input.len() as u64;
        self.rtr_pending &= input.is_empty() || self.counters.fpdus_sent == 0;
        let mut inbox = std::mem::take(&mut self.inbox);
        // Only the FPDU that straddles two reads is copied. The rest is used where it lies.
        while !inbox.is_empty() {
            let used = self.consume(inbox.as_slice(), scratch);
            inbox.consume(used, &mut scratch.spares);
            if inbox.is_empty() || input.is_empty() {
                break;
            }
            let held = inbox.as_slice();
            let wanted = match self.phase {
                Phase::Open if !self.inbound.starved => {
                    self.inbound.deframer.needed(held) - held.len()
                }
                _ => input.len(),
            };
            let (head, rest) = input.split_at(wanted.min(input.len()));
            inbox.extend(head, &mut scratch.spares);
            input = rest;
        }
        if inbox.is_empty() {
            let used = self.consume(input, scratch);
            inbox.extend(&input[used..], &mut scratch.spares);
        }
        self.inbox = inbox;
        self.conclude_input();
    }

    /// Deals with as much of `input` as can be dealt with now, and gives its length.
    fn consume(&mut self, input: &[u8], scratch: &mut Scratch) -> usize {
        let mut used = 0;
        while used < input.len() {
            let step = match (self.error(), &self.phase) {
                (Some(Error::Rejected), _) | (None, Phase::Idle) => Ok(0),
                // RFC 5041 section 7.1: after an error everything is dropped.
                (Some(_), _) | (None, Phase::Finished) => return input.len(),
                (None, &Phase::AwaitingReply { pause, .. }) => self.take_reply(input, pause),
                (None, Phase::Replied) => self.judge_early_fpdu().map(|()| 0).map_err(Error::from),
                (None, Phase::Open) => {
                    self.take_fpdus(&input[used..], &mut scratch.ulpdu).map_err(Error::from)
                }
            };
            match step {
                Ok(0) if self.error.is_none() || self.is_finished() => break,
                Ok(len) => used += len,
                Err(error) => self.fail(error),
            }
        }
        used
    }

    fn take_fpdus(&mut self, input: &[u8], scratch: &mut Vec<u8>) -> Result<usize, Fault> {
        self.judge_early_fpdu()?;
        let mut used = 0;
        while let Some(fpdu) = self.inbound.deframer.peek(&input[used..], scratch)? {
            // RFC 5044 section 7.1.2 rule 4.
            self.outbound.held = false;
            let result = self.handle_segment(fpdu.ulpdu);
            if let Err(Fault::Ddp(error)) = result {
                let first_try = !self.inbound.starved;
                self.counters.receiver_not_ready +=
                    u64::from(first_try && error == ddp::Error::NoBuffer);
                if self.waits_out(error) {
                    self.inbound.starved = true;
                    break;
                }
            }
            self.inbound.starved = false;
            self.timers.restart_receive();
            self.counters.fpdus_received += 1;
            self.inbound.deframer.advance(fpdu.wire_len);
            used += fpdu.wire_len;
            if let Err(fault) = result {
                self.fail_with(fault.into(), Some(quoting(fault, fpdu.ulpdu)));
            }
            if self.error.is_some() {
                return Ok(input.len());
            }
        }
        Ok(used)
    }

    #[inline]
    fn handle_segment(&mut self, segment: &[u8]) -> Result<(), Fault> {
        let (header, payload) = Header::parse(segment)?;
        let opcode = Opcode::of(&header)?;
        match header.target {
            Target::Tagged { stag, offset } if opcode == Opcode::Write => {
                self.handle_write(Address { stag, offset }, header.last, payload)
            }
            Target::Tagged { stag, offset } => {
                let table = &mut self.regions.table;
                let place = || table.place(stag, offset, payload).map(drop);
                let at = Address { stag, offset };
                self.sends.handle_read_response(at, header.last, payload, place)
            }
            Target::Untagged { ulp_data, queue, msn, offset } => {
                let mid_message = match queue.checked_sub(1) {
                    None => self.receives.is_mid_message(),
                    Some(index) => self.inbound.control[index as usize].0.is_mid_message(),
                };
                // A message that changed its kind would end up half in one buffer, half in another.
                let before = std::mem::replace(&mut self.inbound.opcodes[queue as usize], opcode);
                if mid_message && before != opcode {
                    return Err(Fault::Opcode(opcode as u8));
                }
                match queue == Queue::Send as u32 {
                    true => self.handle_send(
                        opcode,
                        Stag(ulp_data),
                        (msn, offset),
                        header.last,
                        payload,
                    ),
                    false => {
                        self.handle_control(opcode, queue, (msn, offset), header.last, payload)
                    }
                }
            }
        }
    }

    #[inline]
    fn handle_write(&mut self, at: Address, last: bool, payload: &[u8]) -> Result<(), Fault> {
        let table = &mut self.regions.table;
        let placed = table.place(at.stag, at.offset, payload).map_err(ddp::Error::from)?;
        if !last {
            self.inbound.writing = placed.map(|_| at.stag).or(self.inbound.writing);
            return Ok(());
        }
        // The last segment may be empty.
        let region = match (placed, self.inbound.writing.take()) {
            (None, Some(stag)) => table.region_mut(stag),
            (placed, _) => placed,
        };
        if let Some(region) = region {
            self.counters.writes_received += 1;
            self.regions.watches.changed(region);
        }
        Ok(())
    }

    #[inline]
    fn handle_send(
        &mut self,
        opcode: Opcode,
        stag: Stag,
        position: (u32, u32),
        last: bool,
        payload: &[u8],
    ) -> Result<(), Fault> {
        if self.is_opening()
            && self.negotiated.is_some_and(|agreed| agreed.rtr == Some(Rtr::Send))
            && (opcode, last, payload.len()) == (Opcode::Send, true, 0)
        {
            return Ok(self.receives.skip(position)?);
        }
        let Some(len) = self.receives.place(opcode, position, last, payload)? else {
            return Ok(());
        };
        let mut received = Received { len, solicited: opcode.solicits(), ..Received::default() };
        if opcode.is_immediate() {
            received.immediate = Some(self.receives.immediate(len).ok_or(Fault::Length(opcode))?);
            received.len = 0;
        }
        if opcode.invalidates() {
            self.regions.table.invalidate(stag).map_err(|_| Fault::Invalidate(stag))?;
            received.invalidated = Some(stag);
        }
        self.counters.messages_received += 1;
        self.receives.deliver(received);
        Ok(())
    }

    fn handle_control(
        &mut self,
        opcode: Opcode,
        queue: u32,
        (msn, offset): (u32, u32),
        last: bool,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let opening = self.is_opening();
        let (queue, room) = &mut self.inbound.control[queue as usize - 1];
        let Some(len) = queue.place(Some(&mut room[..]), (msn, offset), last, payload)? else {
            return Ok(());
        };
        let message = &room[..len as usize];
        let response = match opcode {
            Opcode::ReadRequest => Response::Read { request: ReadRequest::parse(message)?, msn },
            Opcode::AtomicRequest => {
                Response::Deferred { request: AtomicRequest::parse(message)?, msn }
            }
            Opcode::AtomicResponse => {
                return self.sends.handle_atomic_response(AtomicResponse::parse(message)?);
            }
            _ => {
                let terminate = Terminate::parse(message, opening)?;
                self.fail(Error::Terminated(terminate));
                return Ok(());
            }
        };
        self.handle_request(response)
    }

    fn handle_request(&mut self, response: Response) -> Result<(), Fault> {
        // It crossed our FIN, which tells the peer that no response will come.
        if self.outbound.shut {
            return Ok(());
        }
        let empty = matches!(response, Response::Read { request, .. } if request.len == 0);
        self.responder.admit(self.negotiated.map_or(0, |agreed| agreed.ird), empty)?;
        self.responder.queue.push_back(response);
        let checked = match response {
            Response::Read { request, msn } => {
                read_source(&self.regions.table, &request, msn).map(drop)
            }
            _ => self.responder.run_atomics(&mut self.regions),
        };
        if let Err(denied) = checked {
            self.deny(*denied);
        }
        Ok(())
    }

    /// Whether the FPDU in hand is the initiator's first.
    #[inline]
    fn is_opening(&self) -> bool {
        self.counters.fpdus_received == 0 && self.role == Role::Responder
    }
}

/// The Terminate for a `fault` in `segment` (RFC 5040 section 4.8, figure 10).
fn quoting(fault: Fault, segment: &[u8]) -> Terminate {
    let ddp_header = HeaderBytes::of(segment);
    Terminate {
        segment_len: ddp_header.map(|_| segment.len() as u16),
        ddp_header,
        ..Terminate::new(fault.code())
    }
}
