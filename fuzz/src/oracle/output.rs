//! What the endpoint may send, and what it must.

use iwarp_rdmap::{
    Operation,
    ddp::{Access, Stag},
    mpa::Rtr,
    wire::Address,
};
use iwarp_testkit::{Segment, naive, op};

use super::{Oracle, Outstanding, Posted, Stage, read_len};
use crate::grants::Assembly;

/// What an RTR and a nudge aim at.
const NOWHERE: Address = Address { stag: Stag(1), offset: 0 };

impl Oracle {
    /// Lets the endpoint write once, to a TCP that has `room`.
    pub(crate) fn transmit(&mut self, room: usize) {
        let frames = self.end.untaken.is_empty() && !self.end.conn.is_finished();
        if frames && self.may_send() {
            if self.agreed().ord == 0
                && self.next_work().is_some_and(|it| it.operation.is_request())
            {
                self.give_up();
            }
            self.run_atomics();
        }
        self.end.transmit(room);
        for index in self.fpdus_out..self.end.sent.len() {
            self.sent(self.end.sent[index].clone());
            self.fpdus_out += 1;
        }
        assert!(!frames || !self.terminate_is_due(), "no Terminate was sent");
        // A Read whose source has gone is found out when its turn comes.
        if let (Some(_), Some(due)) = (self.end.conn.error(), self.due.front())
            && due.request.opcode == op::READ
        {
            self.check_source(&due.request.clone(), self.sending.map_or(0, |it| it.1));
        }
        if self.end.untaken.is_empty() && self.failure.is_none() {
            self.work.iter_mut().for_each(|it| it.taken = it.framed);
        }
        self.check();
    }

    /// Lets the endpoint write all it has.
    pub(crate) fn flush(&mut self) {
        while self.end.conn.wants_transmit() {
            self.transmit(usize::MAX);
        }
    }

    pub(super) fn has_output(&self) -> bool {
        let ready = || !self.due.is_empty() || self.next_work().is_some_and(|it| !self.blocks(it));
        self.terminate_is_due() && !self.end.conn.is_finished() || self.may_send() && ready()
    }

    fn terminate_is_due(&self) -> bool {
        self.terminate.is_some() && !(self.rtr_pending() && self.fpdus_out > 0)
    }

    fn may_send(&self) -> bool {
        self.stage == Stage::Open && self.failure.is_none() && !self.held && !self.end.fin
    }

    fn next_work(&self) -> Option<&Posted> {
        self.work.iter().find(|it| !it.framed)
    }

    /// The fence and ORD (RFC 5040 sections 5.5 and 6.1).
    fn blocks(&self, work: &Posted) -> bool {
        work.fence && !self.outstanding.is_empty()
            || work.operation.is_request() && self.outstanding.len() >= self.agreed().ord.into()
    }

    fn sent(&mut self, segment: Segment) {
        let mulpdu = self.agreed().transmit.mulpdu(self.emss);
        assert!(segment.header().len() + segment.payload.len() <= mulpdu, "beyond the MULPDU");
        if self.terminate.is_some()
            && self.rtr_pending()
            && (self.fpdus_out == 0 || segment.opcode != op::TERMINATE)
        {
            let msn = segment.queue.map_or(0, |queue| self.msns[queue as usize]);
            return assert_eq!(self.opener(&segment, msn), Some(segment));
        }
        if let Some(terminate) = self.terminate.take() {
            return assert_eq!(segment, Segment::untagged(op::TERMINATE, self.msns[2], &terminate));
        }
        assert!(self.may_send(), "an FPDU that may not be sent: {segment:?}");
        let (opcode, done) = self.sending.unwrap_or((segment.opcode, 0));
        assert_eq!(segment.opcode, opcode, "messages interleave");
        let (len, last) = (segment.payload.len(), segment.last);
        assert!(last || len > 0, "an empty segment in mid-message");
        // The part of a message that the segment should be.
        let part = |first: Segment, bytes: &[u8]| Segment {
            last: done + len == bytes.len(),
            offset: first.offset.wrapping_add(done as u64),
            payload: bytes[done..][..len].to_vec(),
            ..first
        };
        let msn = segment.queue.map_or(0, |queue| self.msns[queue as usize]);
        let mut id = None;
        let expected = if let Some(opener) = self.opener(&segment, msn) {
            opener
        } else if matches!(opcode, op::READ_RESPONSE | op::ATOMIC_RESPONSE) {
            let due = self.due.front().expect("a request to answer");
            let (request, original) = (due.request.clone(), due.original);
            self.due.drain(..usize::from(last));
            match original {
                Some(original) => Segment::atomic_response(
                    msn,
                    naive::number(&request.payload[4..8]) as u32,
                    original,
                ),
                None => {
                    assert_eq!(request.opcode, op::READ, "an atomic ran too soon");
                    let source = match read_len(&request) {
                        0 => &mut [],
                        size => self
                            .grants
                            .reach(request.address(16), size, Access::READ)
                            .expect("a grant to read"),
                    };
                    part(Segment::tagged(op::READ_RESPONSE, request.address(0), &[]), source)
                }
            }
        } else {
            assert!(!self.next_work().is_some_and(|it| self.blocks(it)), "past a fence or ORD");
            let work = self.work.iter_mut().find(|it| !it.framed).expect("posted work");
            (work.framed, id) = (last, Some(work.id));
            match work.operation {
                Operation::Send { solicited, invalidate } => {
                    let opcode =
                        op::SEND + u8::from(invalidate.is_some()) + 2 * u8::from(solicited);
                    let stag = invalidate.map_or(0, |stag| stag.0);
                    part(Segment { stag, ..Segment::untagged(opcode, msn, &[]) }, &work.bytes)
                }
                Operation::Write(at) => part(Segment::tagged(op::WRITE, at, &[]), &work.bytes),
                Operation::Read(source) => {
                    Segment::read(msn, segment.address(0), work.bytes.len() as u32, source)
                }
                Operation::ReadInto { source, sink, len } => Segment::read(msn, sink, len, source),
                Operation::Atomic(at, atomic) => {
                    Segment::atomic(msn, naive::number(&segment.payload[4..8]) as u32, at, atomic)
                }
                Operation::Immediate { data, solicited } => {
                    Segment::untagged(op::IMMEDIATE + u8::from(solicited), msn, &data.to_be_bytes())
                }
            }
        };
        assert_eq!(segment, expected);
        self.sending = (!last).then_some((opcode, done + len));
        if let (Some(queue), true) = (segment.queue, last) {
            self.msns[queue as usize] = msn.wrapping_add(1);
        }
        if segment.queue == Some(1) {
            self.outstanding.push_back(Outstanding {
                request: segment,
                id,
                response: Assembly::default(),
                placed: 0,
            });
        }
    }

    /// The RTR if one is due (RFC 6581 section 9.2), or else the nudge if `segment` is one.
    fn opener(&self, segment: &Segment, msn: u32) -> Option<Segment> {
        let write = Segment::tagged(op::WRITE, NOWHERE, &[]);
        let fallback = (!self.config.mpa.rtr.is_empty()).then_some(Rtr::Write);
        match self.agreed().rtr.or(fallback).filter(|_| self.fpdus_out == 0) {
            _ if !self.initiator => None,
            // Even a responder that has closed would take an empty Send for this one.
            Some(Rtr::Send) => Some(Segment::untagged(op::SEND, msn, &[])),
            Some(Rtr::Read) if !self.ended => Some(Segment::read(msn, NOWHERE, 0, NOWHERE)),
            Some(Rtr::Write) if !self.ended => Some(write),
            _ => (*segment == write && self.sending.is_none()).then_some(write),
        }
    }
}
