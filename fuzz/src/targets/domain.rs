use iwarp_engine::{Sharing, StreamId};
use iwarp_rdmap::{
    BatchLimits, Config, Scratch, Stream,
    ddp::{Access, Grant, Stag},
    mpa::{Frame, FrameKind, policy::FirstSend},
    wire::Address,
};
use iwarp_testkit::{Buffer, Segment, naive, op, pattern};

use crate::{dice::Dice, shared_keys::SharedKeys};

const BLOCK: usize = 1024;

/// Three streams on one domain, whose owner registers, binds, unbinds and revokes between their
/// messages and in the middle of them. No byte may be written or sent but through a live grant.
pub fn domain(input: &[u8]) {
    let dice = &mut Dice::new(input);
    let mut keys = SharedKeys::new(pattern(0, BLOCK));
    let mut ends = [(); 3].map(|()| End::new(&keys, dice));
    let whole = Grant { base: 0x1000, len: BLOCK / 2, access: Access::all() };
    keys.register(8, whole, Sharing::Domain, None);
    keys.allocate_window();
    while !dice.is_empty() {
        let end = &mut ends[dice.upto(2)];
        match dice.upto(9) {
            0..=2 => end.compose(&keys, dice),
            3..=4 => end.deliver(&keys, if dice.any() { dice.len() } else { usize::MAX }),
            5 => end.transmit(&keys, dice.len(), if dice.any() { dice.len() } else { usize::MAX }),
            _ => manage(&mut keys, end.id, dice),
        }
        if end.stream.error().is_some() {
            // Its keys stay, and must not pass to its successor.
            std::mem::replace(end, End::new(&keys, dice)).finish(&keys);
        }
        keys.check();
    }
    ends.into_iter().for_each(|end| end.finish(&keys));
    keys.check();
}

/// One call of the owner's.
fn manage(keys: &mut SharedKeys, stream: StreamId, dice: &mut Dice<'_>) {
    let grant =
        |dice: &mut Dice<'_>, len| Grant { base: dice.base(len), len, access: dice.access() };
    match dice.upto(7) {
        0..=1 => {
            let len = dice.len().min(BLOCK);
            let sharing = [Sharing::Domain, Sharing::Stream(stream), Sharing::Exclusive(stream)];
            let old = keys.grants(None).all;
            let stag = dice.rarely().then(|| near(old[dice.upto(old.len() - 1)].stag, dice));
            keys.register(dice.upto(BLOCK - len), grant(dice, len), dice.pick(&sharing), stag);
        }
        2 => keys.allocate_window(),
        3..=4 => {
            let window = pick(keys, true, dice);
            let window = if dice.any() { Stag(window.0 ^ dice.upto(3) as u32) } else { window };
            if let Some((at, len)) = dice.aim(&keys.grants(None), Access::empty()) {
                keys.bind(window, at, grant(dice, len), dice.pick(&[Some(stream), None]));
            }
        }
        5 => keys.unbind(pick(keys, true, dice)),
        _ => keys.revoke(pick(keys, dice.any(), dice)),
    }
}

/// The STag of a window, or else of a region, or a near miss.
fn pick(keys: &SharedKeys, window: bool, dice: &mut Dice<'_>) -> Stag {
    let stags = keys.stags(window != dice.fault());
    let stag = stags.get(dice.upto(stags.len().saturating_sub(1))).copied();
    near(stag.unwrap_or(Stag(0x100)), dice)
}

fn near(stag: Stag, dice: &mut Dice<'_>) -> Stag {
    if dice.fault() { Stag(stag.0 ^ 1 << dice.upto(9)) } else { stag }
}

/// A responder, and its peer's side of the wire.
struct End {
    stream: Stream<Buffer>,
    id: StreamId,
    scratch: Scratch,
    /// The peer's framer and deframer.
    inbound: naive::Stream,
    outbound: naive::Stream,
    /// What the peer has sent that has not been read, and what was framed that TCP has not taken.
    wire: Vec<u8>,
    untaken: usize,
    /// The MSN of the peer's last Send, and of its last request.
    msns: [u32; 2],
}

impl End {
    fn new(keys: &SharedKeys, dice: &mut Dice<'_>) -> Self {
        let mut stream = Stream::new(Config::default(), Stag(1));
        let request = naive::startup(naive::REQUEST, u8::from(dice.rarely()) << 7, 1, &[]);
        let request = Frame::parse(FrameKind::Request, &request).ok().flatten().expect("a Request");
        stream.handle_request(request.0).expect("a new stream");
        stream.accept(&[], FirstSend::Hold).expect("an acceptable Request");
        stream.set_emss(dice.pick(&[128, 1448]));
        let (id, mut scratch) = (StreamId::unique(), Scratch::default());
        let limits = BatchLimits::default();
        stream
            .poll_transmit(limits, &mut scratch, &mut keys.seen_by(id), |reply, _| reply[0].len());
        let agreed = stream.negotiated().expect("it has accepted");
        let [inbound, outbound] = [agreed.receive, agreed.transmit].map(naive::Stream::new);
        Self { stream, id, scratch, inbound, outbound, wire: Vec::new(), untaken: 0, msns: [0; 2] }
    }

    /// Has the peer send a message. Its key may be gone by the time that it is read.
    fn compose(&mut self, keys: &SharedKeys, dice: &mut Dice<'_>) {
        let right = dice.pick(&[Access::WRITE, Access::READ, Access::ATOMIC, Access::empty()]);
        let Some((at, len)) = dice.aim(&keys.grants(Some(self.id)), right) else { return };
        let mut msn = |queue: usize| {
            self.msns[queue] += 1;
            self.msns[queue]
        };
        let segments = match right {
            Access::WRITE => {
                let write = Segment::tagged(op::WRITE, at, &dice.buffer(len).bytes);
                write.split(dice.upto(len)).to_vec()
            }
            // With its source for a sink, each segment of the response tells where it is from.
            Access::READ => vec![Segment::read(msn(1), at, len as u32, at)],
            Access::ATOMIC => vec![Segment::atomic(msn(1), 0, at, dice.atomic())],
            _ => {
                self.stream.post_receive(0, Buffer::default()).expect("it has not failed");
                let send = Segment::untagged(op::SEND_INVALIDATE, msn(0), &[]);
                let send = Segment { stag: at.stag.0, ..send };
                // A stream remembers the key that it used last.
                let write = Segment::tagged(op::WRITE, at, &dice.buffer(len).bytes);
                if dice.rarely() { vec![write.clone(), send, write] } else { vec![send] }
            }
        };
        segments.iter().for_each(|segment| self.wire.extend(self.inbound.frame(&segment.emit())));
    }

    fn deliver(&mut self, keys: &SharedKeys, len: usize) {
        let input = self.wire.drain(..len.min(self.wire.len()));
        self.stream.handle_input(input.as_slice(), &mut self.scratch, &mut keys.seen_by(self.id));
    }

    /// Lets it frame about `batch` bytes, for a TCP that has `room`.
    fn transmit(&mut self, keys: &SharedKeys, batch: usize, room: usize) {
        let limits = BatchLimits { total: batch.max(1), copied: batch.max(1) };
        let memory = &mut keys.seen_by(self.id);
        self.stream.poll_transmit(limits, &mut self.scratch, memory, |slices, _| {
            let offer = Vec::from_iter(slices.iter().flat_map(|slice| slice.iter().copied()));
            let mut fresh = &offer[self.untaken..];
            while !fresh.is_empty() {
                let (ulpdu, len) = self.outbound.parse(fresh).expect("whole").expect("a good FPDU");
                let Segment { opcode, stag, offset, payload, .. } =
                    Segment::parse(&ulpdu).expect("a whole header");
                if opcode == op::READ_RESPONSE && !payload.is_empty() {
                    let at = Address { stag: Stag(stag), offset };
                    let granted = keys.granted(self.id, at, payload.len(), Access::READ);
                    assert!(granted.is_ok_and(|bytes| *bytes == payload), "a Read got other bytes");
                }
                fresh = &fresh[len..];
            }
            self.untaken = offer.len().saturating_sub(room);
            offer.len() - self.untaken
        });
    }

    fn finish(mut self, keys: &SharedKeys) {
        self.deliver(keys, usize::MAX);
        while self.stream.wants_transmit() {
            self.transmit(keys, BLOCK, usize::MAX);
        }
    }
}
