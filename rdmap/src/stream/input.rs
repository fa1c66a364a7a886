//! From stream bytes to placed and delivered messages.

use iwarp_ddp::{self as ddp, Header, HeaderBytes, Sink, Source, Stag, TaggedBuffers, Target};
use iwarp_mpa::Rtr;

use super::{
    inbound::Hold,
    machine::{Phase, Role, Stream},
    responder::{Response, check_read},
};
use crate::{
    Error, Fault, ImmediateUse, Received, Scratch,
    wire::{Address, AtomicRequest, AtomicResponse, Opcode, Queue, ReadRequest, Terminate},
};

/// What an initiator reads beyond the Reply while the ULP decides. TCP holds back the rest.
const EARLY_LIMIT: usize = 64 * 1024;

impl<B: Source + Sink + Default> Stream<B> {
    /// Whether to read from TCP. Reading only then is what bounds the input that is held.
    #[inline]
    pub fn wants_input(&self) -> bool {
        match self.phase {
            _ if self.inbound.eof => false,
            Phase::Idle | Phase::Finished => false,
            Phase::Replied => {
                self.inbound.hold.is_none() && self.inbox.as_slice().len() < EARLY_LIMIT
            }
            Phase::AwaitingReply { .. } | Phase::Open => self.inbound.hold.is_none(),
        }
    }

    /// Whether input is held because a Send has found no receive.
    #[inline]
    pub fn awaits_receive(&self) -> bool {
        self.inbound.hold == Some(Hold::ReceiverNotReady) || self.has_aside()
    }

    /// Takes the next bytes of the stream, split anywhere, after going on with any that are held.
    pub fn handle_input(
        &mut self,
        mut input: &[u8],
        scratch: &mut Scratch,
        memory: &mut impl TaggedBuffers,
    ) {
        self.counters.bytes_received += input.len() as u64;
        if !input.is_empty() {
            self.inbound.heard = true;
            self.rtr_pending &= !self.outbound.opened;
            // A failed connection only discards its input, which is no progress.
            self.timers.moved |= self.error.is_none();
            self.watchdog.heard |= self.error.is_none();
        }
        if self.has_aside() {
            self.take_aside(memory);
        }
        let mut inbox = std::mem::take(&mut self.inbox);
        // Only the FPDU that straddles two reads is copied. The rest is used where it lies.
        while !inbox.is_empty() {
            let used = self.consume(inbox.as_slice(), scratch, memory);
            inbox.consume(used, &mut scratch.spares);
            if inbox.is_empty() || input.is_empty() {
                break;
            }
            let held = inbox.as_slice();
            let wanted = match self.phase {
                Phase::Open if self.inbound.hold.is_none() => {
                    self.inbound.deframer.needed(held) - held.len()
                }
                _ => input.len(),
            };
            let (head, rest) = input.split_at(wanted.min(input.len()));
            inbox.extend(head, &mut scratch.spares);
            input = rest;
        }
        if inbox.is_empty() {
            let used = self.consume(input, scratch, memory);
            inbox.extend(&input[used..], &mut scratch.spares);
        }
        self.inbox = inbox;
        self.conclude_input();
    }

    /// Deals with as much of `input` as can be dealt with now, and gives its length.
    fn consume(
        &mut self,
        input: &[u8],
        scratch: &mut Scratch,
        memory: &mut impl TaggedBuffers,
    ) -> usize {
        let mut used = 0;
        while used < input.len() {
            let step = match (self.error(), &self.phase) {
                (Some(Error::Rejected), _) | (None, Phase::Idle) => Ok(0),
                // RFC 5041 section 7.1: after an error everything is dropped.
                (Some(_), _) | (None, Phase::Finished) => return input.len(),
                (None, &Phase::AwaitingReply { after, .. }) => self.take_reply(input, after),
                (None, Phase::Replied) => {
                    self.hold_early_fpdu();
                    Ok(0)
                }
                (None, Phase::Open) => {
                    self.take_fpdus(&input[used..], &mut scratch.ulpdu, memory).map_err(Error::from)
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

    fn take_fpdus(
        &mut self,
        input: &[u8],
        scratch: &mut Vec<u8>,
        memory: &mut impl TaggedBuffers,
    ) -> Result<usize, Fault> {
        self.hold_early_fpdu();
        if self.awaits_verdict() {
            return Ok(0);
        }
        let mut used = 0;
        while let Some(fpdu) = self.inbound.deframer.peek(&input[used..], scratch)? {
            // RFC 5044 section 7.1.2 rule 4.
            self.outbound.held = false;
            let mut result = match &self.aside {
                Some(aside) if aside.blocks(fpdu.ulpdu) => Err(ddp::Error::NoBuffer.into()),
                _ => self.handle_segment(fpdu.ulpdu, memory),
            };
            if let Err(Fault::Ddp(error)) = result {
                let first_try = !self.awaits_receive();
                self.counters.receiver_not_ready +=
                    u64::from(first_try && error == ddp::Error::NoBuffer);
                if self.waits_out(error) {
                    if !self.aside.as_mut().is_some_and(|aside| aside.push(fpdu.ulpdu)) {
                        self.inbound.hold = Some(Hold::ReceiverNotReady);
                        break;
                    }
                    result = Ok(());
                }
            }
            (self.inbound.hold, self.inbound.opened, self.timers.moved) = (None, true, true);
            if !self.has_aside() {
                self.timers.restart_receive();
            }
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

    /// Goes on with the segments that were set aside, as far as there are receives.
    #[cold]
    fn take_aside(&mut self, memory: &mut impl TaggedBuffers) {
        while let Some(segment) = self.aside.as_mut().and_then(|aside| aside.pop()) {
            match self.handle_segment(&segment, memory) {
                Ok(()) => self.timers.restart_receive(),
                Err(Fault::Ddp(error)) if self.waits_out(error) => {
                    return self.aside.as_mut().expect("it was just used").restore(segment);
                }
                Err(fault) => self.fail_with(fault.into(), Some(quoting(fault, &segment))),
            }
        }
        self.aside.iter_mut().for_each(|aside| aside.clear());
    }

    #[inline]
    pub(super) fn has_aside(&self) -> bool {
        self.aside.as_ref().is_some_and(|aside| !aside.is_empty())
    }

    #[inline(always)]
    fn handle_segment(
        &mut self,
        segment: &[u8],
        memory: &mut impl TaggedBuffers,
    ) -> Result<(), Fault> {
        let (header, payload) = Header::parse(segment)?;
        let opcode = Opcode::of(&header)?;
        match header.target {
            Target::Tagged { stag, offset } if opcode == Opcode::Write => {
                self.handle_write(Address { stag, offset }, header.last, payload, memory)
            }
            Target::Tagged { stag, offset } => {
                let place = || memory.place(stag, offset, payload);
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
                        memory,
                    ),
                    false => self.handle_control(
                        opcode,
                        queue,
                        (msn, offset),
                        header.last,
                        payload,
                        memory,
                    ),
                }
            }
        }
    }

    #[inline]
    fn handle_write(
        &mut self,
        at: Address,
        last: bool,
        payload: &[u8],
        memory: &mut impl TaggedBuffers,
    ) -> Result<(), Fault> {
        // An empty segment is not checked (RFC 5041 section 5.2), and may be the last of a Write.
        if !payload.is_empty() {
            memory.place(at.stag, at.offset, payload).map_err(ddp::Error::from)?;
            self.inbound.writing = Some(at.stag);
        }
        if let Some(stag) = self.inbound.writing.take_if(|_| last) {
            self.counters.writes_received += 1;
            self.watches.changed(stag, memory);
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
        memory: &mut impl TaggedBuffers,
    ) -> Result<(), Fault> {
        if self.is_opening()
            && self.negotiated.is_some_and(|agreed| agreed.rtr == Some(Rtr::Send))
            && (opcode, last, payload.len()) == (Opcode::Send, true, 0)
        {
            return Ok(self.receives.skip(position)?);
        }
        if let (Some(aside), true, Ok(data)) =
            (&mut self.aside, last && opcode.is_immediate(), payload.try_into())
        {
            let data = u64::from_be_bytes(data);
            match aside.reception.classify(data) {
                ImmediateUse::Message => {}
                ImmediateUse::Notice => return Ok(self.receives.skip(position)?),
                ImmediateUse::Prefix => {
                    self.receives.place(opcode, position, last, payload)?;
                    aside.prefix = Some(data);
                    return Ok(());
                }
            }
        }
        let Some(len) = self.receives.place(opcode, position, last, payload)? else {
            return Ok(());
        };
        let immediate = self.aside.as_mut().and_then(|aside| aside.prefix.take());
        let mut received =
            Received { len, solicited: opcode.solicits(), immediate, invalidated: None };
        if opcode.is_immediate() {
            received.immediate = Some(self.receives.immediate(len).ok_or(Fault::Length(opcode))?);
            received.len = 0;
        }
        if opcode.invalidates() {
            memory.invalidate(stag).map_err(|_| Fault::Invalidate(stag))?;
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
        memory: &mut impl TaggedBuffers,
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
        self.queue_response(response, memory)
    }

    fn queue_response(
        &mut self,
        response: Response,
        memory: &mut impl TaggedBuffers,
    ) -> Result<(), Fault> {
        // It crossed our FIN, which tells the peer that no response will come.
        if self.outbound.shut {
            return Ok(());
        }
        let empty = matches!(response, Response::Read { request, .. } if request.len == 0);
        self.responder.admit(self.negotiated.map_or(0, |agreed| agreed.ird), empty)?;
        self.responder.queue.push_back(response);
        let checked = match response {
            Response::Read { request, msn } => check_read(memory, &request, msn),
            _ => self.responder.run_atomics(memory, &mut self.watches),
        };
        if let Err(denied) = checked {
            self.deny(*denied);
        }
        Ok(())
    }

    /// Whether the FPDU in hand is the initiator's first.
    #[inline]
    fn is_opening(&self) -> bool {
        !self.inbound.opened && self.role == Role::Responder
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
