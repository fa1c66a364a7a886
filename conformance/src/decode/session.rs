//! The two byte streams of a connection, followed through MPA startup into FPDUs.

use std::mem;

use iwarp_rdmap::mpa::{self, Frame, FrameKind};

use super::event::{Gap, Kind, Stamp, Violation};
use super::rules::Rules;
use super::scanner::{Found, Known, Scanner};
use super::startup;
use super::tcp::Piece;
use super::window::{ORIGIN, Window};

/// Takes each finding, with the side that it concerns and the packet that showed it.
pub(super) struct Report<'a> {
    /// The packet in hand.
    pub(super) stamp: Stamp,
    pub(super) sink: &'a mut dyn FnMut(usize, Stamp, Kind),
}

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
    /// Present in full operation, and while an idle stream is searched for FPDUs.
    scanner: Option<Box<Scanner>>,
    history: History,
    /// What the other side's frame says about this stream.
    known: Known,
    /// The bytes that have been searched with no frame or FPDU in sight.
    skipped: u64,
}

enum Stage {
    /// Not known to be in MPA. Holds what may be the start of a frame.
    Idle(Vec<u8>),
    /// This side's frame has passed, and the other's has not.
    Framed(Box<Framed>),
    /// Full operation.
    Open,
}

struct Framed {
    frame: Frame,
    /// The stream offset at which the frame ends.
    end: u64,
    /// How much of the opposite stream its sender had received by then.
    acked: Option<u64>,
    /// What came after it.
    after: Window,
}

/// Whether an idle stream can have entered MPA unseen.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum History {
    #[default]
    Unknown,
    /// No: no byte of it can have escaped the decoder.
    Whole,
    /// No: it has gone on for too long without an FPDU.
    Foreign,
}

/// What is kept of the bytes that follow one startup frame and precede the other.
const MAX_AFTER: u64 = 128 << 10;

/// A tagged header with no payload.
const SHORTEST_FPDU: u64 = 20;

impl Report<'_> {
    fn push(&mut self, side: usize, kind: Kind) {
        (self.sink)(side, self.stamp, kind);
    }
}

impl Session {
    /// Notes the SYN of `side`.
    pub(super) fn opened(&mut self, side: usize) {
        if self.rules.is_none() && self.sides[side].scanner.is_none() {
            self.sides[side].history = History::Whole;
        }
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
        let held = |side: &Side| {
            let stage = match &side.stage {
                Stage::Idle(start) => start.capacity(),
                Stage::Framed(it) => {
                    size_of::<Framed>() + mpa::MAX_PRIVATE_DATA + it.after.memory()
                }
                Stage::Open => 0,
            };
            stage + side.scanner.as_deref().map_or(0, Scanner::memory)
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
        let stamp = report.stamp;
        match &mut self.sides[side].stage {
            Stage::Idle(_) => {
                if self.idle(side, bytes, offset + bytes.len() as u64, acked, report).is_none() {
                    self.search(side, bytes, report);
                }
            }
            Stage::Framed(framed) => {
                framed.after.push(bytes, stamp);
                let overflow = framed.after.end() - ORIGIN > MAX_AFTER;
                let is_first = framed.frame.kind == FrameKind::Request && framed.end == offset;
                // What the sender has received since its Request is too short for a Reply.
                let lacks_reply = (framed.acked.zip(acked))
                    .is_some_and(|(then, now)| now < then + Frame::HEADER_LEN as u64);
                if is_first && lacks_reply && self.is_in_step() {
                    report.push(side, Kind::Violation(startup::before_reply()));
                }
                if overflow {
                    self.abandon_startup(report);
                }
            }
            Stage::Open => {
                self.check_hold(side, acked, report);
                self.scan(side, report, |window| window.push(bytes, stamp));
            }
        }
    }

    /// Takes the frame that `bytes` open or complete, if any. They end at stream offset `end`.
    fn idle(
        &mut self,
        side: usize,
        bytes: &[u8],
        end: u64,
        acked: Option<u64>,
        report: &mut Report<'_>,
    ) -> Option<()> {
        let joined = match mem::take(&mut self.sides[side].stage) {
            Stage::Idle(start) if !start.is_empty() => Some([&start, bytes].concat()),
            _ => None,
        };
        let bytes = joined.as_deref().unwrap_or(bytes);
        let parsed = match Frame::parse(FrameKind::Request, bytes) {
            Err(mpa::Error::SameRole) => Frame::parse(FrameKind::Reply, bytes),
            other => other,
        };
        match parsed {
            Ok(Some((frame, len))) => {
                let rest = &bytes[len..];
                let end = end - rest.len() as u64;
                self.frame(side, Framed { frame, end, acked, after: Window::new() }, report);
                if !rest.is_empty() {
                    self.data(side, rest, end, acked, report);
                }
                return Some(());
            }
            Ok(None) => self.sides[side].stage = Stage::Idle(bytes.to_vec()),
            Err(error) => {
                let is_answer = self.sides[side].history == History::Whole
                    && matches!(&self.sides[1 - side].stage,
                        Stage::Framed(other) if acked.is_some_and(|acked| acked >= other.end));
                if error != mpa::Error::Key || is_answer {
                    self.rules.get_or_insert_default();
                    self.sides[side].history = History::Unknown;
                    report.push(side, Kind::Violation(Violation::of(error)));
                    return Some(());
                }
            }
        }
        None
    }

    fn frame(&mut self, side: usize, framed: Framed, report: &mut Report<'_>) {
        self.rules.get_or_insert_default();
        // It may still hold back a hole.
        self.scan(side, report, Window::finish);
        self.sides[side] = Side { history: History::Whole, ..Side::default() };
        report.push(side, Kind::Frame(framed.frame.clone()));
        for violation in startup::check_frame(&framed.frame) {
            report.push(side, Kind::Violation(violation));
        }
        let other = &mut self.sides[1 - side];
        match mem::take(&mut other.stage) {
            Stage::Framed(first) => self.start(side, *first, framed, report),
            stage => {
                let Frame { markers, crc, .. } = framed.frame;
                let is_late = matches!(stage, Stage::Open);
                other.stage = stage;
                other.known =
                    Known { markers: Some(markers), crc: crc.then_some(true), origin: false };
                self.sides[side].stage = Stage::Framed(Box::new(framed));
                if is_late {
                    self.abandon_startup(report);
                }
            }
        }
    }

    /// Enters full operation, if the two frames agree on it. The `second` came from `side`.
    fn start(&mut self, side: usize, first: Framed, second: Framed, report: &mut Report<'_>) {
        if first.frame.kind == second.frame.kind {
            return report.push(side, Kind::Violation(Violation::of(mpa::Error::SameRole)));
        }
        // A capture merged from two can show the Reply first.
        let is_in_order = second.frame.kind == FrameKind::Reply;
        let (request, reply, responder) =
            if is_in_order { (first, second, side) } else { (second, first, 1 - side) };
        if reply.frame.reject {
            return;
        }
        for violation in startup::check_reply(&request.frame, &reply.frame) {
            report.push(responder, Kind::Violation(violation));
        }
        let rules = self.rules.get_or_insert_default();
        rules.start(responder, &reply.frame);
        if !is_in_order || request.after.end() > ORIGIN {
            rules.stop_matching();
        }
        // What a responder sent before the decoder saw the Request has come with no way to check it.
        self.hold = (reply.after.end() == ORIGIN).then_some(Hold {
            responder,
            request_end: request.end,
            first_end: None,
        });

        let crc = Some(request.frame.crc || reply.frame.crc);
        for (side, after, markers) in [
            (1 - responder, request.after, reply.frame.markers),
            (responder, reply.after, request.frame.markers),
        ] {
            let known = Known { markers: Some(markers), crc, origin: true };
            self.sides[side].scanner = Some(Box::new(Scanner::new(after, known)));
            self.sides[side].stage = Stage::Open;
            self.scan(side, report, |_| {});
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
            report.push(side, Kind::Violation(startup::early_fpdu()));
        }
    }

    /// Looks for FPDUs in an idle stream, if its startup can have gone unseen.
    fn search(&mut self, side: usize, bytes: &[u8], report: &mut Report<'_>) {
        let (this, stamp) = (&mut self.sides[side], report.stamp);
        match this.history {
            History::Whole => return,
            History::Foreign if self.rules.is_none() => return this.skipped += bytes.len() as u64,
            _ => this.start_search(),
        }
        self.scan(side, report, |window| window.push(bytes, stamp));
        let this = &mut self.sides[side];
        if let Some(scanner) = this.scanner.take_if(|it| self.rules.is_none() && it.is_fruitless())
        {
            this.skipped += scanner.unreported();
            this.history = History::Foreign;
        } else if matches!(this.stage, Stage::Open) {
            self.abandon_startup(report);
        }
    }

    /// Stops waiting for a second startup frame.
    fn abandon_startup(&mut self, report: &mut Report<'_>) {
        for side in 0..2 {
            let this = &mut self.sides[side];
            match mem::take(&mut this.stage) {
                Stage::Framed(framed) => {
                    let crc = framed.frame.crc.then_some(true);
                    let known = Known { markers: None, crc, origin: true };
                    this.scanner = Some(Box::new(Scanner::new(framed.after, known)));
                    this.history = History::Unknown;
                    self.scan(side, report, |_| {});
                }
                stage => this.stage = stage,
            }
        }
    }

    fn hole(&mut self, side: usize, gap: Gap, report: &mut Report<'_>) {
        // A frame that is cut short still shows that this is iWARP.
        if self.sides[side].take_unfinished_frame().is_some() {
            self.rules.get_or_insert_default();
        }
        self.abandon_startup(report);
        self.sides[side].history = History::Unknown;
        self.sides[side].start_search();
        let stamp = report.stamp;
        self.scan(side, report, |window| window.skip(gap, stamp));
        self.out_of_step();
        self.hold.take_if(|hold| hold.responder == side || hold.first_end.is_none());
    }

    fn end(&mut self, side: usize, report: &mut Report<'_>) {
        if let Some(len) = self.sides[side].take_unfinished_frame() {
            self.sides[side].scanner = None;
            report.push(side, Kind::Gap(Gap::Unfinished(len as u64)));
        }
        if matches!(&self.sides[side].stage, Stage::Framed(it) if it.after.end() > ORIGIN) {
            self.abandon_startup(report);
        }
        self.scan(side, report, Window::finish);
        // The other side may have ended before anything showed that this is iWARP.
        for (side, this) in self.sides.iter_mut().enumerate().filter(|_| self.rules.is_some()) {
            if let skipped @ 1.. = mem::take(&mut this.skipped) {
                report.push(side, Kind::Gap(Gap::Skipped(skipped)));
            }
        }
    }

    /// Gives the scanner of `side`, if it has one, more of its stream, and reports what it finds.
    fn scan(&mut self, side: usize, report: &mut Report<'_>, feed: impl FnOnce(&mut Window)) {
        let Side { scanner: Some(scanner), stage, skipped, .. } = &mut self.sides[side] else {
            return;
        };
        feed(&mut scanner.window);
        scanner.run(self.rules.is_some(), &mut |stamp, found| {
            let mut report = |kind| (report.sink)(side, stamp, kind);
            let is_open = matches!(stage, Stage::Open);
            match found {
                Found::Fpdu { raw, is_proven } => {
                    let rules = self.rules.get_or_insert_default();
                    if !is_open {
                        *stage = Stage::Open;
                        rules.forget(side);
                        report(Kind::Gap(Gap::NoStartup));
                        if let skipped @ 1.. = mem::take(skipped) {
                            report(Kind::Gap(Gap::Skipped(skipped)));
                        }
                    }
                    if let Some(hold) = &mut self.hold {
                        hold.first_end.get_or_insert(hold.request_end + raw.wire_len as u64);
                    }
                    rules.examine(side, raw, is_proven, &mut report);
                }
                Found::Gap(Gap::Skipped(len)) if !is_open => *skipped += len,
                Found::Gap(gap) => {
                    if let Some(rules) = &mut self.rules {
                        rules.forget(side);
                        report(Kind::Gap(gap));
                    }
                }
            }
        });
    }

    fn is_in_step(&self) -> bool {
        self.rules.as_deref().is_some_and(Rules::is_matching)
    }
}

impl Side {
    fn start_search(&mut self) {
        self.scanner.get_or_insert_with(|| Box::new(Scanner::new(Window::new(), self.known)));
    }

    /// Drops the start of a frame, and gives its length if it had a whole key.
    fn take_unfinished_frame(&mut self) -> Option<usize> {
        let Stage::Idle(start) = &mut self.stage else { return None };
        Some(mem::take(start).len()).filter(|&len| len >= FrameKind::Request.key().len())
    }
}

impl Default for Stage {
    fn default() -> Self {
        Self::Idle(Vec::new())
    }
}
