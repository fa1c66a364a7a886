//! Reads the DDP and RDMAP content of FPDUs, and checks it against what went before.
//!
//! A rule is checked only while the capture has shown all that it depends on.

use std::collections::VecDeque;

use iwarp_rdmap::Fault;
use iwarp_rdmap::ddp::{self, AccessError, Header, Target};
use iwarp_rdmap::mpa::{self, Frame, MAX_ULPDU, NO_NEGOTIATION, RtrSet};
use iwarp_rdmap::wire::{AtomicRequest, AtomicResponse, Opcode, ReadRequest, Terminate};

use super::event::{Body, Crc, Fpdu, Kind, Segment, Violation};
use super::extent::Raw;
use super::startup;

#[derive(Default)]
pub(super) struct Rules {
    senders: [Sender; 2],
    /// Requests and responses can no longer be paired.
    unmatched: bool,
}

#[derive(Default)]
struct Sender {
    /// For an initiator that has sent no FPDU yet, the RTR types agreed on.
    opening: Option<RtrSet>,
    /// The MSN that is due on each queue.
    msn: [Option<u32>; 4],
    /// The opcode of the unfinished message on each queue.
    unfinished: [Option<Opcode>; 4],
    /// The start of the latest message on each queue, if RDMAP defines its content.
    content: [Vec<u8>; 4],
    /// What this sender has asked for, and the other side not yet answered in full.
    requests: VecDeque<Request>,
    /// The other side's IRD.
    depth: Option<u16>,
    terminated: bool,
    /// A sender that pads badly or sets reserved bits does so all the time. Once is enough.
    told_pad: bool,
    told_reserved: bool,
}

enum Request {
    Read { request: ReadRequest, done: u64 },
    Atomic { id: u32 },
}

/// More than any message whose content RDMAP defines.
const MAX_CONTENT: usize = 128;

impl Rules {
    /// Begins full operation after an accepting `reply` from `responder`.
    pub(super) fn start(&mut self, responder: usize, reply: &Frame) {
        let sender = |depth: Option<u16>, opening| Sender {
            opening,
            msn: [Some(1); 4],
            depth: depth.filter(|&depth| depth != NO_NEGOTIATION),
            ..Sender::default()
        };
        let answer = reply.enhanced;
        let rtr = answer.filter(|it| it.peer_to_peer);
        let rtr = rtr.map_or(RtrSet::empty(), |it| it.rtr);
        self.senders[responder] = sender(answer.map(|it| it.ord), None);
        self.senders[1 - responder] = sender(answer.map(|it| it.ird), Some(rtr));
    }

    /// Notes that FPDUs of `side` went unseen.
    pub(super) fn forget(&mut self, side: usize) {
        let sender = &mut self.senders[side];
        (sender.opening, sender.msn, sender.unfinished, sender.content) = Default::default();
        self.stop_matching();
    }

    pub(super) fn stop_matching(&mut self) {
        self.unmatched = true;
        for sender in &mut self.senders {
            sender.requests = VecDeque::new();
        }
    }

    pub(super) fn is_matching(&self) -> bool {
        !self.unmatched
    }

    pub(super) fn memory(&self) -> usize {
        let requests = self.senders.iter().map(|it| it.requests.capacity());
        size_of::<Self>() + 8 * MAX_CONTENT + requests.sum::<usize>() * size_of::<Request>()
    }

    /// Reports an FPDU from `side`, and then each rule that it breaks if it is proven to be one.
    pub(super) fn examine(
        &mut self,
        side: usize,
        raw: &Raw<'_>,
        is_proven: bool,
        report: &mut impl FnMut(Kind),
    ) {
        let mut broken = Vec::new();
        let sender = &mut self.senders[side];
        let before = (sender.terminated, sender.told_pad, sender.told_reserved);
        sender.check_framing(raw, &mut broken);
        let segment = sender.read(raw, &mut broken);
        if !is_proven {
            (sender.terminated, sender.told_pad, sender.told_reserved) = before;
            broken.clear();
            self.forget(side);
        }
        if let Some(segment) = segment.as_ref().filter(|_| !self.unmatched)
            && let Err(fault) = self.pair(side, segment)
        {
            broken.push(Violation::of(fault));
            self.stop_matching();
        }
        // What a damaged FPDU seems to say is not held against its sender.
        let damaged = raw.is_damaged();
        if damaged {
            broken = Vec::from_iter(raw.bad_marker.clone());
            broken.extend((raw.crc == Crc::Bad).then(|| Violation::of(mpa::Error::Crc)));
        }
        if damaged || segment.as_ref().is_none_or(|it| it.opcode.is_none()) {
            self.forget(side);
        }
        report(Kind::Fpdu(Fpdu {
            ulpdu_len: raw.ulpdu_len,
            markers: raw.markers,
            crc: raw.crc,
            segment,
        }));
        broken.into_iter().map(Kind::Violation).for_each(report);
    }

    /// Queues a request, or checks a response against the oldest (RFC 5040 sections 5.5 and 6.1).
    fn pair(&mut self, side: usize, segment: &Segment) -> Result<(), Fault> {
        let asked = &mut self.senders[1 - side].requests;
        let request = match (segment.body, segment.header.target) {
            (Some(Body::Read(request)), _) => Request::Read { request, done: 0 },
            (Some(Body::Atomic(AtomicRequest { id, .. })), _) => Request::Atomic { id },
            (Some(Body::AtomicResponse(response)), _) => {
                return match asked.pop_front() {
                    Some(Request::Atomic { id }) if id == response.id => Ok(()),
                    _ => Err(Fault::Unrequested(Opcode::AtomicResponse)),
                };
            }
            (_, Target::Tagged { stag, offset })
                if segment.opcode == Some(Opcode::ReadResponse) =>
            {
                let stray = Fault::Unrequested(Opcode::ReadResponse);
                let Some(Request::Read { request, done }) = asked.front_mut() else {
                    return Err(stray);
                };
                let (len, total) = (segment.len as u64, u64::from(request.len));
                let start = offset.wrapping_sub(request.sink.offset);
                if len > 0 && (stag != request.sink.stag || start.saturating_add(len) > total) {
                    return Err(stray);
                }
                *done += len;
                if segment.header.last {
                    if *done < total {
                        return Err(Fault::ShortResponse);
                    }
                    asked.pop_front();
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        let sender = &mut self.senders[side];
        // An empty Read may be an RTR, which some responders answer with an IRD of 0.
        let least = matches!(request, Request::Read { request, .. } if request.len == 0);
        sender.requests.push_back(request);
        match sender.depth {
            Some(ird) if sender.requests.len() > ird.max(least.into()).into() => {
                return Err(Fault::Ird(ird));
            }
            None if sender.requests.len() > NO_NEGOTIATION.into() => self.stop_matching(),
            _ => {}
        }
        Ok(())
    }
}

impl Sender {
    fn check_framing(&mut self, raw: &Raw<'_>, broken: &mut Vec<Violation>) {
        if usize::from(raw.ulpdu_len) > MAX_ULPDU {
            let detail = format!("a ULPDU of {} bytes, above {MAX_ULPDU}", raw.ulpdu_len);
            broken.push(Violation::new("RFC 5044 section 3", detail));
        }
        if raw.pad.iter().any(|&byte| byte != 0) && first_time(&mut self.told_pad) {
            let detail = "the pad is not zero (reported once)";
            broken.push(Violation::new("RFC 5044 section 4.1", detail));
        }
        if std::mem::take(&mut self.terminated) {
            let detail = "an FPDU follows the sender's Terminate";
            broken.push(Violation::new("RFC 5040 section 5.4", detail));
        }
    }

    fn read(&mut self, raw: &Raw<'_>, broken: &mut Vec<Violation>) -> Option<Segment> {
        let opening = self.opening.take();
        let mut flag = |fault: Fault| broken.push(Violation::of(fault));
        let (header, payload) = Header::parse(&raw.ulpdu).map_err(|it| flag(it.into())).ok()?;
        let mut segment = Segment {
            header,
            opcode: Opcode::of(&header).map_err(&mut flag).ok(),
            len: usize::from(raw.ulpdu_len) - header.emit().len(),
            head: payload.iter().copied().take(32).collect(),
            body: None,
        };
        let Some(opcode) = segment.opcode else {
            return Some(segment);
        };
        match header.target {
            Target::Tagged { offset, .. } => {
                if offset.checked_add(segment.len as u64).is_none() {
                    flag(ddp::Error::Tagged(AccessError::Wrap).into());
                }
            }
            Target::Untagged { queue, msn, offset, .. } => {
                // A valid opcode vouches for the queue number.
                let queue = queue as usize;
                let next = msn.wrapping_add(header.last.into());
                if let Some(expected) = self.msn[queue].replace(next).filter(|&it| it != msn) {
                    flag(ddp::Error::Msn { expected, got: msn }.into());
                }
                let before = self.unfinished[queue].take();
                self.unfinished[queue] = (!header.last).then_some(opcode);
                if before.is_some_and(|before| before != opcode) {
                    flag(Fault::Opcode(opcode as u8));
                }
                let len = u64::from(offset) + segment.len as u64;
                if header.last && opcode.is_immediate() && len != 8 {
                    flag(Fault::Length(opcode));
                }
                if queue != 0
                    && let Some(content) = self.collect(queue, offset, payload)
                    && header.last
                    && payload.len() == segment.len
                {
                    let body = parse_body(opcode, content, opening.is_some());
                    segment.body = body.map_err(flag).ok();
                }
            }
        }
        self.check_reserved(&raw.ulpdu, &header, opcode, broken);
        self.check_message(&segment, opening, broken);
        Some(segment)
    }

    /// Adds a segment to the message on `queue`, and gives all of it so far if that has no hole.
    fn collect(&mut self, queue: usize, offset: u32, payload: &[u8]) -> Option<&[u8]> {
        let content = &mut self.content[queue];
        if offset == 0 {
            content.clear();
        }
        if offset as usize != content.len() {
            return None;
        }
        content.extend(payload.iter().take(MAX_CONTENT - content.len()));
        Some(content)
    }

    fn check_reserved(
        &mut self,
        ulpdu: &[u8],
        header: &Header,
        opcode: Opcode,
        broken: &mut Vec<Violation>,
    ) {
        let has_stag = matches!(header.target, Target::Untagged { ulp_data: 1.., .. });
        let (section, field) = if !ulpdu.starts_with(&header.emit()) {
            ("RFC 5041 section 4.1", "reserved bits of the DDP control field")
        } else if header.ulp_control != opcode.control() {
            ("RFC 5040 section 4.1", "reserved bits of the RDMAP control field")
        } else if has_stag && !opcode.invalidates() {
            ("RFC 5040 section 4.1", "bits of an unused Invalidate STag field")
        } else {
            return;
        };
        if first_time(&mut self.told_reserved) {
            let detail = format!("{field} are set (reported once)");
            broken.push(Violation::new(section, detail));
        }
    }

    fn check_message(
        &mut self,
        segment: &Segment,
        opening: Option<RtrSet>,
        broken: &mut Vec<Violation>,
    ) {
        if let Some(Body::Terminate(terminate)) = segment.body {
            self.terminated = true;
            if terminate.mirrored {
                let detail = "the bit fields of the Terminate's control word are in reverse order";
                broken.push(Violation::new("RFC 5040 section 4.8", detail));
            }
        }
        let Some(agreed) = opening.filter(|agreed| !agreed.is_empty()) else {
            return;
        };
        let sent = match (segment.opcode, segment.body) {
            (Some(Opcode::Terminate), _) => return,
            (Some(Opcode::Send), _) if segment.len == 0 => RtrSet::SEND,
            (Some(Opcode::Write), _) if segment.len == 0 => RtrSet::WRITE,
            (Some(Opcode::ReadRequest), None | Some(Body::Read(ReadRequest { len: 0, .. }))) => {
                RtrSet::READ
            }
            _ => RtrSet::empty(),
        };
        if !agreed.intersects(sent) {
            let detail = "the initiator's first FPDU is not an RTR that the Reply allows";
            broken.push(Violation::new(startup::MODEL, detail));
        }
    }
}

/// The content of a message on queue 1, 2 or 3.
fn parse_body(opcode: Opcode, content: &[u8], opening: bool) -> Result<Body, Fault> {
    match opcode {
        Opcode::ReadRequest => ReadRequest::parse(content).map(Body::Read),
        Opcode::AtomicRequest => AtomicRequest::parse(content).map(Body::Atomic),
        Opcode::AtomicResponse => AtomicResponse::parse(content).map(Body::AtomicResponse),
        _ => Terminate::parse(content, opening).map(Body::Terminate),
    }
}

fn first_time(told: &mut bool) -> bool {
    !std::mem::replace(told, true)
}
