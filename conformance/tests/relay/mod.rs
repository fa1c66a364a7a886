//! A relay that makes our own stack look as if it had a bug, or had chosen otherwise.
#![allow(dead_code, reason = "the faulty and the lawful tests each use a part")]

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use iwarp_conformance::{
    peer::{
        Codec, Flaws, Fpdu, Frame, FrameKind, Framing, Opcode, Segment, Terminate, TerminateCode,
    },
    suite::{Role, Target},
};

/// What the relay refuses with. The stack itself never sends this code.
pub(crate) const REFUSAL: TerminateCode = TerminateCode::new(0, 2, 0xff);

/// One way in which the target differs from our stack.
pub(crate) enum Hook {
    /// Changes the target's startup frame.
    Says(fn(&mut Frame)),
    /// Changes the suite's, before the stack sees it.
    Hears(fn(&mut Frame)),
    /// Closes on a startup frame of the suite's.
    Rejects(fn(&Frame) -> bool),
    /// Mends the suite's first write, given the key that it should open with.
    Mends(fn(&mut Vec<u8>, &[u8; 16])),
    /// Acts on each FPDU that the target sends.
    Sends(Box<dyn Fn(&mut Unit<'_>) + Send + Sync>),
    /// Acts on each FPDU that it gets.
    Gets(Box<dyn Fn(&mut Unit<'_>) + Send + Sync>),
    /// Acts once, as soon as the connection is in such a state.
    When(fn(&State) -> bool, Impulse),
    /// Never closes.
    Lingers,
}

pub(crate) enum Impulse {
    /// Sends the suite a Send.
    Blurt,
    /// Sends the stack an FPDU, so that it lets go of the work that it holds.
    Release,
    Close,
}

/// An FPDU on its way through.
pub(crate) struct Unit<'a> {
    pub(crate) segment: Segment,
    pub(crate) flaws: Flaws,
    pub(crate) fate: Fate,
    pub(crate) fpdu: &'a Fpdu,
    pub(crate) state: &'a State,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    Pass,
    Drop,
    /// Let the next FPDU overtake it.
    Delay,
    /// Keep it until the next FPDU comes.
    Hold,
    Twice,
    Split(usize),
    /// Cut it in three, and send the second piece first.
    Scatter,
    /// Send the suite a Terminate with [`REFUSAL`], and close.
    Refuse,
    Close,
    PassAndReset,
}

#[derive(Default)]
pub(crate) struct State {
    /// How many connections the case made before this one.
    pub(crate) index: usize,
    pub(crate) suite: Half,
    pub(crate) stack: Half,
}

/// What has come from one side, as it came.
#[derive(Default)]
pub(crate) struct Half {
    pub(crate) frame: Option<Frame>,
    pub(crate) segments: Vec<Segment>,
    /// Bytes that have not been dealt with.
    pub(crate) pending: Vec<u8>,
    pub(crate) ended: bool,
    /// Whether an FPDU has failed its CRC.
    pub(crate) corrupt: bool,
    /// The frame as it was passed on.
    passed: Option<Frame>,
    decoder: Codec,
    encoder: Codec,
    delayed: Option<Segment>,
    held: Option<Segment>,
    /// Bytes for the other side.
    out: Vec<u8>,
}

/// Acts on each FPDU from the target that passes `test`.
pub(crate) fn sends(test: fn(&Unit<'_>) -> bool, act: fn(&mut Unit<'_>)) -> Hook {
    Hook::Sends(Box::new(move |u| _ = test(u).then(|| act(u))))
}

/// Acts on each FPDU for the target that passes `test`.
pub(crate) fn gets(test: fn(&Unit<'_>) -> bool, act: fn(&mut Unit<'_>)) -> Hook {
    Hook::Gets(Box::new(move |u| _ = test(u).then(|| act(u))))
}

/// The places in the list of those hooks that have changed a frame or an FPDU.
pub(crate) type Used = Arc<Mutex<BTreeSet<usize>>>;

/// Our stack behind these hooks.
pub(crate) fn behind(hooks: Vec<Hook>) -> Target {
    behind_noting(hooks, Used::default())
}

pub(crate) fn behind_noting(hooks: Vec<Hook>, used: Used) -> Target {
    let (hooks, count) = (Arc::<[Hook]>::from(hooks), AtomicUsize::new(0));
    Target::own_behind(move |stream, role| {
        spawn(hooks.clone(), used.clone(), stream, role, count.fetch_add(1, Ordering::Relaxed))
    })
}

/// Puts a relay in front of `stack`, and gives the suite's end of it.
fn spawn(hooks: Arc<[Hook]>, used: Used, stack: TcpStream, role: Role, index: usize) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let sockets = [listener.accept().unwrap().0, stack].map(Arc::new);
    let (sender, chunks) = mpsc::channel();
    for (socket, side) in sockets.clone().into_iter().zip([Side::Suite, Side::Stack]) {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(None).unwrap();
        let sender = sender.clone();
        thread::spawn(move || {
            let mut chunk = vec![0; 1 << 16];
            while let Ok(len @ 1..) = (&*socket).read(&mut chunk) {
                _ = sender.send((side, chunk[..len].to_vec()));
            }
            _ = sender.send((side, Vec::new()));
        });
    }
    let mut relay = Relay {
        hooks,
        used,
        role,
        sockets,
        state: State { index, ..State::default() },
        acted: false,
        end: None,
    };
    thread::spawn(move || {
        relay.flush();
        while let (None, Ok((side, chunk))) = (&relay.end, chunks.recv()) {
            relay.take(side, chunk);
            relay.flush();
        }
    });
    near
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Suite,
    Stack,
}

enum End {
    Fin,
    Reset,
}

struct Relay {
    hooks: Arc<[Hook]>,
    used: Used,
    role: Role,
    sockets: [Arc<TcpStream>; 2],
    state: State,
    acted: bool,
    end: Option<End>,
}

impl Relay {
    fn half(&mut self, side: Side) -> &mut Half {
        match side {
            Side::Suite => &mut self.state.suite,
            Side::Stack => &mut self.state.stack,
        }
    }

    fn take(&mut self, side: Side, chunk: Vec<u8>) {
        self.half(side).ended = chunk.is_empty();
        self.half(side).pending.extend(chunk);
        if self.half(side).frame.is_none() {
            self.take_frame(side);
        }
        while self.state.is_open() && self.end.is_none() {
            let half = self.half(side);
            let Some(fpdu) = half.decoder.deframe(&half.pending) else {
                break;
            };
            half.pending.drain(..fpdu.wire.len());
            self.take_fpdu(side, &fpdu);
        }
    }

    fn take_frame(&mut self, side: Side) {
        let kind = match (side == Side::Stack) == (self.role == Role::Initiator) {
            true => FrameKind::Request,
            false => FrameKind::Reply,
        };
        let hooks = self.hooks.clone();
        if let (Side::Suite, [Hook::Mends(mend)]) = (side, &*hooks) {
            mend(&mut self.state.suite.pending, kind.key());
        }
        let half = self.half(side);
        let (mut frame, len) = match Frame::parse(kind, &half.pending) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return,
            Err(_) => return half.out.append(&mut half.pending),
        };
        half.pending.drain(..len);
        half.frame = Some(frame.clone());
        for (place, hook) in hooks.iter().enumerate() {
            let before = frame.clone();
            match (side, hook) {
                (Side::Stack, Hook::Says(change)) | (Side::Suite, Hook::Hears(change)) => {
                    change(&mut frame)
                }
                (Side::Suite, Hook::Rejects(test)) if test(&frame) => {
                    self.end = Some(End::Fin);
                    return;
                }
                _ => {}
            }
            self.used.lock().unwrap().extend((frame != before).then_some(place));
        }
        frame.emit(&mut self.half(side).out);
        self.half(side).passed = Some(frame);
        self.state.settle();
    }

    fn take_fpdu(&mut self, side: Side, fpdu: &Fpdu) {
        let checked = self.half(side).decoder.framing().crc;
        let flaws = Flaws {
            pad: fpdu.pad.first().copied().unwrap_or(0),
            marker: fpdu.markers.first().map_or(0, |it| it.value ^ it.due),
            crc: (checked && !fpdu.crc_matches).into(),
        };
        self.half(side).corrupt |= flaws.crc != 0;
        let Some(original) = Segment::parse(&fpdu.ulpdu) else {
            return self.half(side).pass(&fpdu.ulpdu, flaws);
        };
        // Whether the stack nudges is a matter of timing, which no fault should depend on.
        let is_empty_write = original.is(Opcode::Write) && original.payload.is_empty();
        if side == Side::Stack && is_empty_write && !self.state.stack.segments.is_empty() {
            return self.state.stack.pass(&fpdu.ulpdu, flaws);
        }
        let mut unit =
            Unit { segment: original.clone(), flaws, fate: Fate::Pass, fpdu, state: &self.state };
        for (place, hook) in self.hooks.iter().enumerate() {
            if let (Side::Stack, Hook::Sends(act)) | (Side::Suite, Hook::Gets(act)) = (side, hook) {
                let before = (unit.segment.clone(), unit.flaws, unit.fate);
                act(&mut unit);
                let changed = before != (unit.segment.clone(), unit.flaws, unit.fate);
                self.used.lock().unwrap().extend(changed.then_some(place));
            }
        }
        let Unit { segment, flaws, fate, .. } = unit;
        self.half(side).segments.push(original);
        if let Some(held) = self.half(side).held.take() {
            self.half(side).pass(&held.emit(), Flaws::default());
        }
        let mut segments: Vec<_> = self.half(side).delayed.take().into_iter().collect();
        match fate {
            Fate::Pass => segments.insert(0, segment),
            Fate::Drop => {}
            Fate::Delay => self.half(side).delayed = Some(segment),
            Fate::Hold => self.half(side).held = Some(segment),
            Fate::Scatter => {
                let len = segment.payload.len() / 3;
                segments = segment.split(len);
                segments.swap(0, 1);
            }
            Fate::Twice => segments = vec![segment; 2],
            Fate::Split(len) => segments = segment.split(len),
            Fate::Refuse => {
                let refusal = Segment::terminate(Terminate::new(REFUSAL));
                self.state.stack.pass(&refusal.emit(), Flaws::default());
                self.end = Some(End::Fin);
            }
            Fate::Close => self.end = Some(End::Fin),
            Fate::PassAndReset => {
                segments.push(segment);
                self.end = Some(End::Reset);
            }
        }
        for segment in segments {
            self.half(side).pass(&segment.emit(), flaws);
        }
    }

    /// Acts on an impulse that is due, and passes on bytes and FINs.
    fn flush(&mut self) {
        let awake = self.role == Role::Responder || self.state.stack.frame.is_some();
        if let [Hook::When(due, impulse)] = &*self.hooks
            && awake
            && !self.acted
            && due(&self.state)
        {
            self.acted = true;
            let State { suite, stack, .. } = &mut self.state;
            match impulse {
                Impulse::Blurt => stack.pass(&Segment::send(b"early").emit(), Flaws::default()),
                Impulse::Release => {
                    suite.pass(&Segment::new(Opcode::Write, []).emit(), Flaws::default())
                }
                Impulse::Close => self.end = Some(End::Fin),
            }
        }
        let ([to_suite, to_stack], State { suite, stack, .. }) = (&self.sockets, &mut self.state);
        _ = (&**to_stack).write_all(&std::mem::take(&mut suite.out));
        _ = (&**to_suite).write_all(&std::mem::take(&mut stack.out));
        // A FIN right behind a mended frame could end the connection before the stack acts on it.
        let (mends, lingers) =
            (matches!(*self.hooks, [Hook::Mends(_)]), matches!(*self.hooks, [Hook::Lingers]));
        if self.end.is_some() || suite.ended && !mends {
            _ = to_stack.shutdown(Shutdown::Write);
        }
        match self.end {
            Some(End::Reset) => {
                let socket = socket2::SockRef::from(&**to_suite);
                socket.set_linger(Some(Duration::ZERO)).unwrap();
                // Wakes the reader, so that the socket is dropped.
                _ = to_suite.shutdown(Shutdown::Read);
            }
            None if !stack.ended || lingers => {}
            _ => _ = to_suite.shutdown(Shutdown::Write),
        }
        // Nothing more can come, but the suite must not see the socket close.
        if lingers && suite.ended && stack.ended {
            std::mem::forget(to_suite.clone());
        }
    }
}

impl State {
    /// Whether both startup frames have passed.
    pub(crate) fn is_open(&self) -> bool {
        self.suite.passed.is_some() && self.stack.passed.is_some()
    }

    /// Each side frames as the two frames that it has seen say.
    fn settle(&mut self) {
        let Self { suite, stack, .. } = self;
        let (Some(sent), Some(heard), Some(said), Some(shown)) =
            (&suite.frame, &suite.passed, &stack.frame, &stack.passed)
        else {
            return;
        };
        let codec = |to: &Frame, from: &Frame| {
            Codec::new(Framing { markers: to.markers, crc: to.crc || from.crc })
        };
        (suite.decoder, suite.encoder) = (codec(shown, sent), codec(said, heard));
        (stack.decoder, stack.encoder) = (codec(heard, said), codec(heard, said));
    }
}

impl Half {
    fn pass(&mut self, ulpdu: &[u8], flaws: Flaws) {
        self.out.extend(self.encoder.frame(ulpdu, flaws));
    }
}
