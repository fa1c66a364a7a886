//! Choosing the next message, and cutting it into FPDUs.

use std::collections::VecDeque;

use iwarp_ddp::{Header, ReadSource, Segment, Segmenter, Source, Stag, TaggedBuffers, Target};
use iwarp_mpa::{Batch, Frame, Framer, Framing, Rtr};

use super::{
    responder::{Denied, Responder, Response, read_source},
    send_queue::{Expects, Progress},
};
use crate::{
    Counters, Operation, Work,
    wire::{Address, AtomicRequest, Opcode, Queue, ReadRequest, Terminate},
};

/// How large one write may grow. It ends with the FPDU that reaches either limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    /// In all. That bounds what must be copied aside when TCP takes only a part.
    pub total: usize,
    /// Of that, in bytes that are copied rather than borrowed.
    pub copied: usize,
}

/// What lies behind the bytes of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Nothing that is ready.
    Nothing,
    /// More FPDUs, for the next write.
    Ready,
}

pub(super) struct Outbound {
    pub(super) framer: Framer,
    pub(super) emss: usize,
    pub(super) startup: Option<Box<Frame>>,
    /// An RTR or a nudge.
    pub(super) opener: Option<Rtr>,
    pub(super) terminate: Option<Box<Terminate>>,
    /// The Terminate is dropped when its time comes, so that the peer sees only a FIN.
    pub(super) abandoned: bool,
    /// No FPDU may leave until one has been validated (RFC 5044 section 7.1.2 rule 4).
    pub(super) held: bool,
    /// An FPDU has been framed.
    pub(super) opened: bool,
    /// The FIN is out.
    pub(super) shut: bool,
    /// The sink of this stream's Reads. It is open to the Read Response that is due, and no Write.
    sink: Address,
    msns: [u32; 4],
    /// A message that an earlier batch began. Messages never interleave (RFC 5041 section 5.3).
    current: Option<(Turn, Segmenter)>,
    last_turn: Turn,
}

/// The two sources of messages, which take turns so that neither starves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Work,
    Response,
}

/// Everything that filling one batch uses.
pub(super) struct Filler<'a, 'b> {
    pub(super) batch: &'b mut Batch<'a>,
    pub(super) out: &'b mut Outbound,
    pub(super) counters: &'b mut Counters,
    pub(super) mulpdu: usize,
    pub(super) limits: BatchLimits,
}

/// Cards refuse STag 0 even in an empty message, and know an RTR's response by STag 1.
const NOWHERE: Address = Address { stag: Stag(1), offset: 0 };

/// The largest FPDU, so that a driver with no opinion holds little back.
impl Default for BatchLimits {
    fn default() -> Self {
        Self { total: u16::MAX.into(), copied: u16::MAX.into() }
    }
}

impl Outbound {
    pub(super) fn new(first_msn: u32, sink: Stag) -> Self {
        Self {
            framer: Framer::new(Framing::default()),
            emss: 1448,
            startup: None,
            opener: None,
            terminate: None,
            abandoned: false,
            held: false,
            opened: false,
            shut: false,
            sink: Address { stag: sink, offset: 0 },
            msns: [first_msn; 4],
            current: None,
            last_turn: Turn::Work,
        }
    }

    pub(super) fn is_mid_message(&self) -> bool {
        self.current.is_some()
    }

    pub(super) fn is_mid_work(&self) -> bool {
        matches!(self.current, Some((Turn::Work, _)))
    }

    #[inline]
    fn untagged(&mut self, queue: Queue, ulp_data: u32) -> Target {
        let msn = self.msns[queue as usize];
        self.msns[queue as usize] = msn.wrapping_add(1);
        Target::Untagged { ulp_data, queue: queue as u32, msn, offset: 0 }
    }
}

impl<'a> Filler<'a, '_> {
    /// Frames work and responses until the batch is full or nothing more may go.
    #[inline]
    pub(super) fn fill<B: Source>(
        &mut self,
        (entries, progress): (&'a VecDeque<Work<B>>, &mut Progress),
        (responder, memory): (&mut Responder, &'a impl TaggedBuffers),
        ord: usize,
    ) -> Result<Rest, Box<Denied>> {
        loop {
            if self.out.current.is_none()
                && let Some(rtr) = self.out.opener
            {
                self.out.opener = None;
                self.opener(rtr, progress);
            }
            let work = entries.get(progress.framed).filter(|work| !progress.blocks(work, ord));
            let response = responder.queue.front();
            let response = response.filter(|it| !matches!(it, Response::Deferred { .. }));
            if !self.has_room() {
                return Ok(if work.is_some() || response.is_some() {
                    Rest::Ready
                } else {
                    Rest::Nothing
                });
            }
            let current = self.out.current.take();
            let turn = match (current, work, response) {
                (Some((turn, _)), ..) => turn,
                (None, Some(_), Some(_)) if self.out.last_turn == Turn::Work => Turn::Response,
                (None, Some(_), _) => Turn::Work,
                (None, None, _) => Turn::Response,
            };
            self.out.last_turn = turn;
            let resume = current.map(|(_, segmenter)| segmenter);
            let unfinished = match (turn, work, response) {
                (Turn::Work, Some(work), _) => self.work(work, resume, progress),
                (Turn::Response, _, Some(response)) => self.response(response, resume, memory)?,
                _ => return Ok(Rest::Nothing),
            };
            match (unfinished, turn) {
                (Some(segmenter), _) => self.out.current = Some((turn, segmenter)),
                (None, Turn::Work) => {
                    progress.framed += 1;
                    self.counters.operations_sent += 1;
                }
                // The IRD slot is free before the peer can have the last byte.
                (None, Turn::Response) => {
                    responder.queue.pop_front();
                    self.counters.requests_served += 1;
                }
            }
        }
    }

    #[cold]
    pub(super) fn terminate(&mut self, terminate: &Terminate) {
        let mut payload = Vec::new();
        terminate.emit(&mut payload);
        self.short(Opcode::Terminate, &payload);
    }

    /// Frames a message that fits any MULPDU.
    #[inline(always)]
    fn short(&mut self, opcode: Opcode, payload: &[u8]) {
        let target = opcode.queue().map_or(NOWHERE.into(), |queue| self.out.untagged(queue, 0));
        let segment =
            Segmenter::new(opcode.control(), target, payload.len() as u32).next(self.mulpdu);
        self.out.framer.frame_copied(self.batch, &segment.header.emit(), [payload]);
        self.counters.fpdus_sent += 1;
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.batch.len() < self.limits.total
            && self.batch.copied_len() < self.limits.copied
            && !self.batch.is_full()
    }

    #[cold]
    pub(super) fn opener(&mut self, rtr: Rtr, progress: &mut Progress) {
        match rtr {
            Rtr::Send => self.short(Opcode::Send, &[]),
            Rtr::Write => self.short(Opcode::Write, &[]),
            Rtr::Read => {
                let request = ReadRequest { sink: NOWHERE, len: 0, source: NOWHERE };
                self.short(Opcode::ReadRequest, &request.emit());
                progress.expect(Expects::read(NOWHERE, 0, false), true);
            }
        }
    }

    /// Frames `work`, and gives the place to resume at if the batch fills first.
    #[inline]
    fn work<B: Source>(
        &mut self,
        work: &'a Work<B>,
        resume: Option<Segmenter>,
        progress: &mut Progress,
    ) -> Option<Segmenter> {
        let len = work.buffer.size() as u32;
        let mut segmenter = match (resume, work.operation) {
            (Some(segmenter), _) => segmenter,
            (None, Operation::Write(at)) => Segmenter::new(Opcode::Write.control(), at.into(), len),
            (None, Operation::Send { solicited, invalidate }) => {
                let opcode = match (solicited, invalidate) {
                    (false, None) => Opcode::Send,
                    (false, Some(_)) => Opcode::SendInvalidate,
                    (true, None) => Opcode::SendSolicited,
                    (true, Some(_)) => Opcode::SendSolicitedInvalidate,
                };
                let target = self.out.untagged(Queue::Send, invalidate.map_or(0, |stag| stag.0));
                Segmenter::new(opcode.control(), target, len)
            }
            (None, Operation::Read(source)) => {
                // Each Read gets offsets of its own, so a repeated response matches no later one.
                let sink = self.out.sink;
                self.out.sink.offset = (sink.offset + u64::from(len)) % (1 << 62);
                return self.read(ReadRequest { sink, len, source }, false, progress);
            }
            (None, Operation::ReadInto { source, sink, len }) => {
                return self.read(ReadRequest { sink, len, source }, true, progress);
            }
            (None, Operation::Atomic(target, atomic)) => {
                let id = self.out.msns[Queue::Request as usize];
                self.short(Opcode::AtomicRequest, &AtomicRequest { id, target, atomic }.emit());
                progress.expect(Expects::Atomic { id }, false);
                return None;
            }
            (None, Operation::Immediate { data, solicited }) => {
                let opcode = if solicited { Opcode::ImmediateSolicited } else { Opcode::Immediate };
                self.short(opcode, &data.to_be_bytes());
                return None;
            }
        };
        // With no CRC, bytes that change as they are sent break nothing.
        let stable = work.buffer.is_stable() || !self.out.framer.framing().crc;
        loop {
            let Segment { header, payload } = segmenter.next(self.mulpdu);
            match work.buffer.contiguous(payload.clone()) {
                Some(payload) => self.frame(header, payload, stable),
                None => self.gather(header, work.buffer.pieces(payload), stable),
            }
            self.counters.fpdus_sent += 1;
            if header.last {
                return None;
            }
            if !self.has_room() {
                return Some(segmenter);
            }
        }
    }

    #[inline(always)]
    fn frame(&mut self, header: Header, payload: &'a [u8], stable: bool) {
        let framer = &mut self.out.framer;
        if framer.framing().markers {
            return self.gather(header, std::iter::once(payload), stable);
        }
        let bytes = header.emit();
        // With its length known, the header is written straight from registers.
        let (tagged, untagged) = (..Header::TAGGED_LEN, ..Header::UNTAGGED_LEN);
        match (header.target, stable) {
            (Target::Tagged { .. }, true) => framer.frame(self.batch, &bytes[tagged], [payload]),
            (Target::Tagged { .. }, false) => {
                framer.frame_copied(self.batch, &bytes[tagged], [payload])
            }
            (Target::Untagged { .. }, true) => {
                framer.frame(self.batch, &bytes[untagged], [payload])
            }
            (Target::Untagged { .. }, false) => {
                framer.frame_copied(self.batch, &bytes[untagged], [payload])
            }
        }
    }

    #[inline(never)]
    fn gather(
        &mut self,
        header: Header,
        pieces: impl Iterator<Item = &'a [u8]> + Clone,
        stable: bool,
    ) {
        match stable {
            true => self.out.framer.frame(self.batch, &header.emit(), pieces),
            false => self.out.framer.frame_copied(self.batch, &header.emit(), pieces),
        }
    }

    #[inline(always)]
    fn read(
        &mut self,
        request: ReadRequest,
        into_region: bool,
        progress: &mut Progress,
    ) -> Option<Segmenter> {
        self.short(Opcode::ReadRequest, &request.emit());
        progress.expect(Expects::read(request.sink, request.len, into_region), false);
        None
    }

    /// Like [`work`](Self::work), for a response.
    fn response(
        &mut self,
        response: &Response,
        resume: Option<Segmenter>,
        memory: &'a impl TaggedBuffers,
    ) -> Result<Option<Segmenter>, Box<Denied>> {
        let &Response::Read { request, msn } = response else {
            if let Response::Atomic(response) = response {
                self.short(Opcode::AtomicResponse, &response.emit());
            }
            return Ok(None);
        };
        let start =
            Segmenter::new(Opcode::ReadResponse.control(), request.sink.into(), request.len);
        let mut segmenter = resume.unwrap_or(start);
        // Checked anew for each batch, since the STag may have been revoked in between.
        let done = segmenter.done() as usize;
        let source = read_source(memory, &request.after(segmenter.done()), msn)?;
        while self.has_room() {
            let Segment { header, payload } = segmenter.next(self.mulpdu);
            match &source {
                None => self.gather(header, std::iter::empty(), true),
                Some(source) => {
                    let range = payload.start - done..payload.end - done;
                    match source.stable() {
                        Some(bytes) => self.frame(header, &bytes[range], true),
                        None => {
                            let (header, len) = (header.emit(), range.len());
                            self.out.framer.frame_appended(self.batch, &header, len, |out| {
                                source.copy(range, out)
                            });
                        }
                    }
                }
            }
            self.counters.fpdus_sent += 1;
            if header.last {
                return Ok(None);
            }
        }
        Ok(Some(segmenter))
    }
}
