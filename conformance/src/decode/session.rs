//! The two byte streams of a connection, followed through MPA startup into FPDUs.

use std::mem;

use iwarp_rdmap::mpa::{self, Frame, FrameKind, Framing};

use super::rules::Rules;
use super::scanner::{Found, Scanner};
use super::tcp::Piece;
use super::{Gap, Kind, Violation, startup};

/// Takes a finding and the side that it concerns.
pub(super) type Report<'a> = dyn FnMut(usize, Kind) + 'a;

#[derive(Default)]
pub(super) struct Session {
    sides: [Side; 2],
    /// Present once the connection has shown itself to be iWARP.
    rules: Option<Box<Rules>>,
    hold: Option<Hold>,
}

/// A responder that has sent nothing since its Reply. Offsets are in the initiator's stream.
struct Hold {
    responder: usize,
    request_end: u64,
    /// Where the first FPDU ends, once the decoder has seen it.
    first_end: Option<u64>,
}

#[derive(Default)]
struct Side {
    stage: Stage,
    /// No byte of this stream can have escaped the decoder.
    whole: bool,
    /// Otherwise, the bytes that have passed with no frame or FPDU in sight.
    skipped: u64,
}

enum Stage {
    /// Not in MPA. Holds what may be the start of a frame.
    Idle(Vec<u8>),
    /// This side's frame has passed, and the other's has not. Holds what came after it.
    Framed {
        frame: Frame,
        /// The stream offset at which the frame ends.
        end: u64,
        after: Vec<u8>,
    },
    Open(Scanner),
}

/// What is kept of the bytes that follow one startup frame and precede the other.
const MAX_AFTER: usize = 128 << 10;

/// A tagged header with no payload.
const SHORTEST_FPDU: u64 = 20;

impl Session {
    /// Notes the SYN of `side`.
    pub(super) fn opened(&mut self, side: usize) {
        self.sides[side].whole |= self.rules.is_none();
    }

    /// Notes that one side has received what the decoder has not.
    pub(super) fn out_of_step(&mut self) {
        if let Some(rules) = &mut self.rules {
            rules.stop_matching();
        }
    }

    pub(super) fn handle(&mut self, side: usize, piece: Piece<'_>, report: &mut Report<'_>) {
        match piece {
            Piece::Data { bytes, offset, acked } => self.data(side, bytes, offset, acked, report),
            Piece::Hole(gap) => self.hole(side, gap, report),
            Piece::End => self.end(side, report),
        }
    }

    /// The heap memory in use.
    pub(super) fn memory(&self) -> usize {
        let held = |side: &Side| match &side.stage {
            Stage::Idle(start) => start.capacity(),
            Stage::Framed { after, .. } => mpa::MAX_PRIVATE_DATA + after.capacity(),
            Stage::Open(scanner) => scanner.memory(),
        };
        let rules = self.rules.as_deref().map_or(0, Rules::memory);
        rules + self.sides.iter().map(held).sum::<usize>()
    }

    fn data(
        &mut self,
        side: usize,
        bytes: &[u8],
        offset: u64,
        acked: Option<u64>,
        report: &mut Report<'_>,
    ) {
        match &mut self.sides[side].stage {
            Stage::Idle(start) => {
                let end = offset + bytes.len() as u64;
                if start.is_empty() {
                    return self.idle(side, bytes, end, acked, report);
                }
                let mut joined = mem::take(start);
                joined.extend_from_slice(bytes);
                self.idle(side, &joined, end, acked, report);
            }
            Stage::Framed { frame, end, after } => {
                let (request, first) = (frame.kind == FrameKind::Request, *end == offset);
                after.extend_from_slice(bytes);
                let overflow = after.len() > MAX_AFTER;
                // In step, the sender has received nothing that the decoder has not: no Reply.
                if request && first && acked.is_some() && self.is_in_step() {
                    report(side, Kind::Violation(startup::before_reply()));
                }
                if overflow {
                    self.abandon_startup(report);
                }
            }
            Stage::Open(_) => {
                self.check_hold(side, acked, report);
                self.scan(side, report, |scanner, found| scanner.push(bytes, found));
            }
        }
    }

    /// Looks for MPA at the start of `bytes`, which end at stream offset `end`.
    fn idle(
        &mut self,
        side: usize,
        bytes: &[u8],
        end: u64,
        acked: Option<u64>,
        report: &mut Report<'_>,
    ) {
        let parsed = match Frame::parse(FrameKind::Request, bytes) {
            Err(mpa::Error::SameRole) => Frame::parse(FrameKind::Reply, bytes),
            other => other,
        };
        let error = match parsed {
            Ok(None) => return self.sides[side].stage = Stage::Idle(bytes.to_vec()),
            Ok(Some((frame, len))) => {
                let rest = &bytes[len..];
                let end = end - rest.len() as u64;
                self.frame(side, frame, end, report);
                if !rest.is_empty() && !matches!(self.sides[side].stage, Stage::Idle(_)) {
                    self.data(side, rest, end, acked, report);
                }
                return;
            }
            Err(error) => error,
        };
        let is_answer = match self.sides[1 - side].stage {
            Stage::Framed { end, .. } => acked.is_some_and(|acked| acked >= end),
            _ => false,
        };
        if error != mpa::Error::Key || is_answer && self.sides[side].whole {
            self.rules.get_or_insert_default();
            self.sides[side].whole = false;
            report(side, Kind::Violation(Violation::of(error)));
        } else if !self.sides[side].whole && self.join(side, bytes, report) {
            self.abandon_startup(report);
        }
    }

    fn frame(&mut self, side: usize, frame: Frame, end: u64, report: &mut Report<'_>) {
        self.rules.get_or_insert_default();
        (self.sides[side].whole, self.sides[side].skipped) = (true, 0);
        report(side, Kind::Frame(frame.clone()));
        for violation in startup::check_frame(&frame) {
            report(side, Kind::Violation(violation));
        }
        let Stage::Framed { frame: other, end: other_end, after } = &mut self.sides[1 - side].stage
        else {
            let after = Vec::new();
            return self.sides[side].stage = Stage::Framed { frame, end, after };
        };
        let (other, other_end, after) = (other.clone(), *other_end, mem::take(after));
        self.sides[1 - side].stage = Stage::default();
        if other.kind == frame.kind {
            return report(side, Kind::Violation(Violation::of(mpa::Error::SameRole)));
        }
        // A capture merged from two can show the Reply first.
        let (request, request_end, reply, responder) = match frame.kind {
            FrameKind::Reply => (&other, other_end, &frame, side),
            FrameKind::Request => (&frame, end, &other, 1 - side),
        };
        if reply.reject {
            return;
        }
        for violation in startup::check_reply(request, reply) {
            report(responder, Kind::Violation(violation));
        }
        let rules = self.rules.get_or_insert_default();
        rules.start(responder, reply);
        if frame.kind == FrameKind::Request || !after.is_empty() {
            rules.stop_matching();
        }
        self.hold = Some(Hold { responder, request_end, first_end: None });

        let crc = request.crc || reply.crc;
        for (side, markers) in [(side, other.markers), (1 - side, frame.markers)] {
            self.sides[side].stage = Stage::Open(Scanner::new(Framing { markers, crc }));
        }
        if !after.is_empty() {
            self.scan(1 - side, report, |scanner, found| scanner.push(&after, found));
        }
    }

    /// RFC 5044 section 7.1.2 rule 4. The acknowledgment in the responder's first segment shows
    /// what it had received, wherever the capture was taken.
    fn check_hold(&mut self, side: usize, acked: Option<u64>, report: &mut Report<'_>) {
        let Some(hold) = self.hold.take_if(|hold| hold.responder == side) else {
            return;
        };
        let is_early = match acked.filter(|&acked| acked >= hold.request_end) {
            Some(acked) => acked < hold.first_end.unwrap_or(hold.request_end + SHORTEST_FPDU),
            // A generated capture may have no true acknowledgments. Then its order must do.
            None => hold.first_end.is_none() && self.is_in_step(),
        };
        if is_early {
            report(side, Kind::Violation(startup::early_fpdu()));
        }
    }

    /// Decodes `side` from `bytes` on without its startup, if they open with an FPDU.
    fn join(&mut self, side: usize, bytes: &[u8], report: &mut Report<'_>) -> bool {
        let Some(scanner) = Scanner::infer(bytes) else {
            self.sides[side].skipped += bytes.len() as u64;
            return false;
        };
        self.rules.get_or_insert_default().forget(side);
        report(side, Kind::Gap(Gap::NoStartup));
        self.report_skipped(side, report);
        self.sides[side].stage = Stage::Open(scanner);
        self.scan(side, report, |scanner, found| scanner.push(bytes, found));
        true
    }

    fn report_skipped(&mut self, side: usize, report: &mut Report<'_>) {
        if let skipped @ 1.. = mem::take(&mut self.sides[side].skipped) {
            report(side, Kind::Gap(Gap::Skipped(skipped)));
        }
    }

    /// Stops waiting for a second startup frame.
    fn abandon_startup(&mut self, report: &mut Report<'_>) {
        for side in 0..2 {
            if let Stage::Framed { after, .. } = &mut self.sides[side].stage {
                let after = mem::take(after);
                self.sides[side] = Side::default();
                self.join(side, &after, report);
            }
        }
    }

    fn hole(&mut self, side: usize, gap: Gap, report: &mut Report<'_>) {
        self.sides[side].whole = false;
        if let Stage::Idle(start) = &mut self.sides[side].stage {
            // A frame that is cut short still shows that this is iWARP.
            if mem::take(start).len() >= FrameKind::Request.key().len() {
                self.rules.get_or_insert_default();
            }
        }
        if self.rules.is_none() {
            return;
        }
        self.abandon_startup(report);
        let len = gap.bytes().unwrap_or(0);
        self.scan(side, report, |scanner, found| scanner.skip(len, found));
        report(side, Kind::Gap(gap));
        self.rules.get_or_insert_default().forget(side);
        self.hold.take_if(|hold| hold.responder == side || hold.first_end.is_none());
    }

    fn end(&mut self, side: usize, report: &mut Report<'_>) {
        match &self.sides[side].stage {
            Stage::Idle(start) if start.len() >= FrameKind::Request.key().len() => {
                report(side, Kind::Gap(Gap::Unfinished(start.len() as u64)));
            }
            Stage::Framed { after, .. } if !after.is_empty() => self.abandon_startup(report),
            _ => {}
        }
        if self.rules.is_some() {
            self.report_skipped(side, report);
        }
        self.scan(side, report, |scanner, found| scanner.finish(found));
    }

    /// Runs `step` on the scanner of `side`, if it has one, and reports what that finds.
    fn scan(
        &mut self,
        side: usize,
        report: &mut Report<'_>,
        step: impl FnOnce(&mut Scanner, &mut dyn FnMut(Found<'_>)),
    ) {
        let (Stage::Open(scanner), Some(rules)) = (&mut self.sides[side].stage, &mut self.rules)
        else {
            return;
        };
        step(scanner, &mut |found| match found {
            Found::Fpdu(raw) => {
                if let Some(hold) = &mut self.hold {
                    let end = hold.request_end + raw.wire_len as u64;
                    hold.first_end.get_or_insert(end);
                }
                rules.examine(side, &raw, &mut |kind| report(side, kind));
            }
            Found::Other(kind) => {
                rules.forget(side);
                report(side, kind);
            }
        });
    }

    fn is_in_step(&self) -> bool {
        self.rules.as_deref().is_some_and(Rules::is_matching)
    }
}

impl Default for Stage {
    fn default() -> Self {
        Self::Idle(Vec::new())
    }
}
