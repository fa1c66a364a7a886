use std::{
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::{Buffer, RemoteBuffer, Stag};
use iwarp_channel::{
    Error,
    machine::{CallId, Machine, RequestId, Stop, Ticket, Transport, Window},
    wire::{Body, Failure, Frame, Hello, Limits},
};

use crate::dice::Dice;

/// One end of a channel against any hello and nearly lawful frames, mixed with its application's
/// calls. It must keep to its credits and limits, deliver only what was sent, and end every call.
pub fn channel(input: &[u8]) {
    let dice = &mut Dice::new(input);
    let Some(mut end) = End::new(dice) else {
        return;
    };
    while !dice.is_empty() {
        match dice.upto(3) {
            0 => end.hear(dice),
            1 => end.complete(dice),
            _ => end.act(dice),
        }
        if !dice.rarely() {
            end.transmit(dice.upto(3) < 3);
        }
    }
    end.machine.close(end.now);
    end.transmit(true);
    end.machine.handle_timeout(end.now + CLOSE_TIMEOUT);
    end.transmit(true);
    assert!(end.machine.is_over() && end.port.hung_up, "a close that never ends");
    for (call, _) in end.calls {
        assert!(
            !matches!(end.machine.response(call), Err(Stop::Wait(_))),
            "a call that never ends"
        );
    }
    assert!(end.port.exposed() == 0, "exposed after the end");
}

const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

struct End {
    machine: Machine<Rc<()>>,
    port: Port,
    now: Instant,
    calls: Vec<(CallId, u32)>,
    requests: Vec<RequestId>,
    /// Those whose bodies are on their way into a sink.
    reading: Vec<RequestId>,
    tickets: Vec<Ticket>,
    /// What the peer has sent on each stream, and the application has not taken.
    unread: BTreeMap<u16, VecDeque<Vec<u8>>>,
}

/// The connection, and what a peer learns from it.
struct Port {
    version: u8,
    local: Limits,
    peer: Limits,
    /// The Sends that the peer has not granted again.
    ungranted: u16,
    unfinished: VecDeque<Buffer>,
    reads: VecDeque<(u64, Buffer)>,
    /// Each exposure is a clone.
    exposures: Rc<()>,
    /// The ids of the calls that went out.
    called: Vec<u32>,
    /// Those of them whose requests were exposed.
    lent: Vec<u32>,
    /// The messages sent on each stream, and the bytes of window that they use.
    sent: BTreeMap<u16, (u64, u64)>,
    closed: bool,
    hung_up: bool,
}

impl End {
    fn new(dice: &mut Dice<'_>) -> Option<Self> {
        let (initiator, first_call) =
            (dice.any::<bool>(), dice.rarely().then_some((300, &b"first"[..])));
        let [ours, theirs] = [initiator, !initiator].map(|requests: bool| Hello {
            version: if requests != initiator && dice.rarely() { 1 } else { Hello::VERSION },
            early: false,
            limits: Limits {
                credits: !dice.rarely(),
                receives: dice.pick(&[4, 3, 40]),
                receive_size: dice.pick(&[64, 200]),
                calls: dice.pick(&[2, 1, 8]),
                streams: dice.pick(&[3, 0, 1 << 16]),
                stream_window: dice.pick(&[64, 300]),
                max_body: dice.pick(&[256, 2000, 3 << 20]),
            },
            first_call: first_call.filter(|_| requests),
        });
        let mut bytes = theirs.emit();
        assert_eq!(Hello::parse(&bytes).ok(), Some(theirs));
        while dice.fault() {
            let at = dice.upto(bytes.len() - 1);
            bytes[at] = dice.any();
        }
        bytes.truncate(if dice.fault() { dice.upto(50) } else { usize::MAX });
        let theirs = Hello::parse(&bytes).ok()?;
        let (mut machine, first) = match initiator {
            true => Machine::initiator(&ours, &theirs, None, CLOSE_TIMEOUT),
            false => (Machine::responder(ours.limits, &theirs, CLOSE_TIMEOUT), None),
        };
        if dice.any() {
            machine.set_budget(0);
        }
        let port = Port {
            version: ours.version.min(theirs.version),
            local: ours.limits,
            peer: theirs.limits,
            ungranted: 0,
            unfinished: VecDeque::new(),
            reads: VecDeque::new(),
            exposures: Rc::default(),
            called: first.iter().map(|_| 0).collect(),
            lent: Vec::new(),
            sent: BTreeMap::new(),
            closed: false,
            hung_up: false,
        };
        Some(Self {
            machine,
            port,
            now: Instant::now(),
            calls: first.map(|call| (call, 300)).into_iter().collect(),
            requests: Vec::new(),
            reading: Vec::new(),
            tickets: Vec::new(),
            unread: BTreeMap::new(),
        })
    }

    /// One Send from the peer.
    fn hear(&mut self, dice: &mut Dice<'_>) {
        let mut packet = Vec::new();
        for _ in 0..=dice.upto(2) {
            let credits =
                if self.port.uses_credits() && dice.any() { self.port.ungranted } else { 0 };
            self.port.ungranted -= credits;
            let frame = self.frame(dice);
            if let Frame::Call(id, ..) | Frame::Response(id, _) = frame
                && dice.rarely()
            {
                Frame::Header(id, b"head").emit(0, &mut packet);
            }
            frame.emit(credits, &mut packet);
        }
        match dice.fault().then(|| (dice.upto(packet.len() - 1), dice.any())) {
            Some((at, 0)) => packet.truncate(at),
            Some((at, byte)) => {
                packet[at] = byte;
                // That may have changed a grant, so credits can no longer be counted.
                self.port.peer.receives = u16::MAX;
            }
            None => {}
        }
        let mut rest = &packet[..];
        while let Ok((frame, credits)) = Frame::parse(&mut rest) {
            let mut again = Vec::new();
            frame.emit(credits, &mut again);
            assert_eq!(Frame::parse(&mut &again[..]), Ok((frame, credits)));
            if let Frame::Message(stream, message) = frame {
                self.unread.entry(stream).or_default().push_back(message.to_vec());
            }
        }
        let heap = allocation_counter::measure(|| self.machine.handle_packet(&packet, || self.now));
        assert!(heap.bytes_max < 2 << 20, "{heap:?}");
        for unread in self.unread.values().filter(|_| !self.machine.is_over()) {
            let bytes: usize = unread.iter().map(|it| Frame::HEADER + it.len()).sum();
            assert!(bytes <= self.port.local.stream_window as usize, "beyond the window");
        }
    }

    fn frame<'a>(&mut self, dice: &mut Dice<'a>) -> Frame<'a> {
        let (stream, id) = (stream(dice), dice.upto(8) as u32);
        let len = dice.upto(20);
        let bytes = dice.bytes(len);
        let len = if dice.fault() { dice.any() } else { 1 + dice.len() as u64 };
        let len = if dice.rarely() { len.wrapping_add(2 << 20) } else { len };
        let remote = RemoteBuffer { stag: Stag(1), offset: dice.pick(&[0, u64::MAX]), len };
        let body = dice.pick(&[Body::Inline(bytes), Body::Remote(remote)]);
        let called = &mut self.port.called;
        match dice.upto(11) {
            0 | 1 => Frame::Message(stream, bytes),
            2 => Frame::Ask(stream),
            3 => {
                let (messages, bytes) = self.port.sent.get(&stream).copied().unwrap_or_default();
                Frame::Taken(stream, messages, bytes)
            }
            4 | 5 => Frame::Call(id, dice.pick(&[2000, 10]), body),
            6 | 7 if !called.is_empty() => {
                Frame::Response(called.remove(id as usize % called.len()), body)
            }
            8 if !called.is_empty() => Frame::Failure(
                called.remove(0),
                dice.pick(&[Failure::Unanswered, Failure::TooLong(len), Failure::Refused]),
            ),
            9 => Frame::Forget(id),
            10 if dice.rarely() => Frame::Close,
            11 if !self.port.lent.is_empty() => Frame::Release(self.port.lent.remove(0)),
            _ => Frame::Grant,
        }
    }

    /// One completion, or the end of the connection.
    fn complete(&mut self, dice: &mut Dice<'_>) {
        match dice.any::<u8>() {
            ..128 => self.port.unfinished.drain(..).for_each(|it| self.machine.handle_sent(it)),
            128..250 => {
                if let Some((id, sink)) = self.port.reads.pop_front() {
                    self.machine.handle_read(id, sink);
                }
            }
            250.. => self.machine.handle_end(dice.pick(&[None, Some(iwarp::Error::Aborted)])),
        }
    }

    /// One call by the application.
    fn act(&mut self, dice: &mut Dice<'_>) {
        let Self { machine, calls, requests, reading, tickets, .. } = self;
        let (stream, index, len) = (stream(dice), dice.upto(3), dice.len());
        let bytes = Bytes::from(vec![7; len]);
        let mut taken = None;
        let header = dice.pick(&[&b""[..], b"head"]);
        match dice.upto(13) {
            0 => tickets.extend(machine.send(stream, &bytes).ok()),
            1 => _ = tickets.get(index).map(|&ticket| machine.confirm(ticket)),
            2 => taken = machine.receive(stream).ok().flatten().map(|it| (stream, it)),
            3 => taken = machine.receive_any().ok().flatten(),
            4 | 5 => {
                let (window, deadline) =
                    (dice.pick(&[2000, 10, 3 << 20]), dice.pick(&[None, Some(self.now)]));
                let place = match dice.any() {
                    true => Window::Sink(Buffer::zeroed(window as usize)),
                    false => Window::Limit(window),
                };
                let call = machine.call_with_header(header, bytes, place, deadline);
                calls.extend(call.map(|call| (call, window)));
            }
            6 if index < calls.len() => match machine.response(calls[index].0) {
                Err(Stop::Wait(_)) => {}
                result => {
                    assert!(result.map_or(0, |it| it.len()) <= calls.remove(index).1 as usize)
                }
            },
            7 if index < calls.len() => machine.cancel(calls.remove(index).0),
            8 => {
                if let Ok(Some((request, body))) = machine.request() {
                    requests.push(request);
                    assert!(body.len() <= self.port.local.max_body as usize);
                    assert!(requests.len() <= self.port.local.calls.into(), "too many requests");
                }
            }
            9 if index < requests.len() => {
                let request = requests.remove(index);
                reading.retain(|&it| it != request);
                _ = match len {
                    0 => machine.respond(request, None),
                    _ => machine.respond_with_header(request, header, bytes),
                };
            }
            10 => {
                self.now += Duration::from_secs(1);
                machine.handle_timeout(self.now);
            }
            11 if dice.any() => machine.close(self.now),
            11 if dice.any() => machine.close_gracefully(self.now),
            12 => {
                if let Ok(Some((request, _, len))) = machine.unread_request() {
                    requests.push(request);
                    if dice.any() && machine.read_request(request, Buffer::zeroed(len)).is_ok() {
                        reading.push(request);
                    }
                }
            }
            13 => reading.retain(|&it| matches!(machine.request_body(it), Err(Stop::Wait(_)))),
            _ => {}
        }
        if let Some((stream, message)) = taken {
            let sent = self.unread.get_mut(&stream).and_then(VecDeque::pop_front);
            assert_eq!(Some(message.to_vec()), sent);
        }
    }

    fn transmit(&mut self, flush: bool) {
        if self.machine.transmit(&mut self.port) && flush {
            self.machine.flush();
            self.machine.transmit(&mut self.port);
        }
        while self.machine.poll_topic().is_some() {}
        let most = 2 * usize::from(self.port.local.calls);
        assert!(self.port.reads.len() <= most && self.port.exposed() <= most);
        if let Err(error @ Error::Lost { .. }) = self.machine.check_open() {
            assert!(self.port.hung_up && !error.to_string().contains(char::is_control));
        }
    }
}

fn stream(dice: &mut Dice<'_>) -> u16 {
    if dice.fault() { dice.any() } else { dice.upto(2) as u16 }
}

impl Port {
    fn uses_credits(&self) -> bool {
        self.local.credits || self.peer.credits
    }

    fn exposed(&self) -> usize {
        Rc::strong_count(&self.exposures) - 1
    }
}

impl Transport for Port {
    type Exposure = Rc<()>;

    fn send(&mut self, packet: Buffer) {
        assert!(!self.hung_up, "a Send after the end");
        assert!(packet.len() <= self.local.receive_size.min(self.peer.receive_size) as usize);
        self.ungranted += u16::from(self.uses_credits());
        assert!(self.ungranted <= self.peer.receives, "a Send with no credit");
        let mut rest = &packet[..];
        while !rest.is_empty() {
            let (frame, _) = Frame::parse(&mut rest).expect("a good frame");
            assert!(!self.closed || frame == Frame::Grant, "{frame:?} after the Close");
            match frame {
                Frame::Message(stream, message) => {
                    let (messages, bytes) = self.sent.entry(stream).or_default();
                    *messages += 1;
                    *bytes += (Frame::HEADER + message.len()) as u64;
                }
                Frame::Call(id, _, body) => {
                    self.called.push(id);
                    self.lent.extend(matches!(body, Body::Remote(_)).then_some(id));
                }
                Frame::Header(..) | Frame::Release(_) | Frame::Failure(_, Failure::Refused) => {
                    assert!(self.version >= 2, "{frame:?} in version 1");
                }
                Frame::Close => self.closed = true,
                _ => {}
            }
        }
        self.unfinished.push_back(packet);
        assert!(self.unfinished.len() <= Machine::<()>::MAX_SENDS);
    }

    fn read(&mut self, id: u64, sink: Buffer, from: RemoteBuffer) {
        assert!(!self.hung_up, "a Read after the end");
        assert!(sink.len() as u64 == from.len && from.len <= self.local.max_body.into());
        self.reads.push_back((id, sink));
    }

    fn expose(&mut self, body: Bytes) -> Option<(Rc<()>, RemoteBuffer)> {
        let remote = RemoteBuffer { stag: Stag(1), offset: 0, len: body.len() as u64 };
        Some((self.exposures.clone(), remote))
    }

    fn shutdown(&mut self) {
        self.hung_up = true;
    }

    fn abort(&mut self) {
        self.hung_up = true;
    }
}
