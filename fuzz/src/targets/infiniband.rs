use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use iwarp_rdmap::{Config, Operation, Outcome, ddp::Access, wire::Address};
use iwarp_testkit::{End, Script, Segment, naive, op};
use iwarp_verbs::infiniband::{
    receiver::Receiver,
    waiting::{Endpoint, MAX_WAITING, Waiting},
    wire::{Control, Hello},
};

use crate::dice::Dice;

/// The private data of `iwarp run`, its matching of connections to queue pairs, and its waiting Sends.
pub fn infiniband(input: &[u8]) {
    let dice = &mut Dice::new(input);
    match dice.upto(2) {
        0 => parse(dice),
        1 => match_connections(dice),
        _ => set_aside(dice),
    }
}

fn parse(dice: &mut Dice<'_>) {
    let data = u64::MAX << dice.upto(63) ^ u64::from(dice.any::<u16>()) << 24;
    let control = Control::parse(data);
    assert_eq!(control.is_some(), data >> 40 == 0xff_ffff);
    assert_eq!(control.and_then(|it| Control::parse(it.emit())), control);

    let bytes = [dice.pick(&[&b"iwRC\x01"[..], b"iwRC", b""]), dice.bytes(usize::MAX)].concat();
    let is_lawful = bytes.len() >= 12 && bytes.starts_with(b"iwRC\x01") && bytes[5] < 2;
    let parsed = Hello::parse(&bytes);
    assert_eq!(parsed.is_ok(), is_lawful);
    if let Ok((hello, rest)) = parsed {
        let used = if bytes[5] == 0 { 12 } else { 8 };
        assert_eq!((&hello.emit(&[])[..used], rest), (&bytes[..used], &bytes[12..]));
    }
}

/// A connection is taken only for its own sender, and none is lost or kept beyond the limit.
fn match_connections(dice: &mut Dice<'_>) {
    let (mut waiting, mut model) = (Waiting::default(), BTreeMap::new());
    let endpoint = |dice: &mut Dice<'_>| Endpoint {
        address: dice.pick(&[IpAddr::from([127, 0, 0, 1]), [127, 0, 0, 2].into(), [1; 16].into()]),
        number: dice.upto(3) as u32,
    };
    for serial in 0.. {
        let (from, other) = (endpoint(dice), endpoint(dice));
        assert_eq!(
            u8::from(from.dials(other)) + u8::from(other.dials(from)),
            u8::from(from != other)
        );
        if dice.is_empty() {
            break;
        } else if dice.upto(2) == 0 {
            assert_eq!(waiting.take(from), model.remove(&from));
            continue;
        }
        let oldest = model.iter().min_by_key(|it| *it.1).map(|it| *it.0);
        let displaced = model.insert(from, serial);
        let excess = oldest.filter(|_| model.len() > MAX_WAITING).and_then(|it| model.remove(&it));
        assert_eq!(waiting.push(from, serial), displaced.or(excess));
    }
}

/// Receives that come late change nothing but when a stream acts, and hold up none of its responses.
fn set_aside(dice: &mut Dice<'_>) {
    let [(mut prompt, at), (mut late, _)] = [open(), open()];
    let (mut msns, mut posted) = ([0, 0], 0);
    (0..RECEIVES).for_each(|id| prompt.receive(id, 8));
    while !dice.is_empty() && u64::from(msns[0]) < RECEIVES && msns[1] < 8 {
        let mut next = |queue: usize| {
            msns[queue] += 1;
            msns[queue]
        };
        let (len, stray) = (if dice.fault() { 9 } else { dice.upto(8) }, dice.upto(8) as u64);
        let (payload, target) =
            (vec![dice.any(); len], Address { offset: at.offset + stray, ..at });
        let segment = match dice.upto(5) {
            0 => Segment::untagged(op::SEND, next(0), &payload),
            1 => {
                let data =
                    [0xff, 0xff, dice.pick(&[0xff, 0]), dice.pick(&[0, 1, 3, 9]), 0, 0, 0, 7];
                Segment::untagged(op::IMMEDIATE, next(0), &data)
            }
            2 => Segment::tagged(op::WRITE, target, &payload),
            3 => Segment::read(next(1), at, 0, at),
            4 if late.conn.error().is_none() => {
                late.post(RECEIVES, Operation::Read(at), Vec::new());
                late.drive();
                let sink = late.sent.pop().expect("the Read Request").address(0);
                late.send([&Segment::tagged(op::READ_RESPONSE, sink, &[])]);
                assert_eq!(late.completions.pop().map(|it| it.outcome), Some(Outcome::Done));
                continue;
            }
            _ => {
                post_receives(&mut late, &mut posted, 1);
                continue;
            }
        };
        prompt.send([&segment]);
        late.send([&segment]);
    }
    post_receives(&mut late, &mut posted, RECEIVES);
    let [prompt, late] = [prompt, late].map(|mut end| {
        let delivered = end.completions.iter().filter(|it| it.outcome != Outcome::Flushed);
        let delivered: Vec<_> =
            delivered.map(|it| (it.id, it.outcome, it.buffer.bytes.clone())).collect();
        (delivered, end.memory(at).to_vec(), end.opcodes(), end.conn.error().copied())
    });
    assert_eq!(prompt, late);
}

const RECEIVES: u64 = 32;

/// A responder that may send, and a region of 16 bytes.
fn open() -> (Script, Address) {
    let mut end = End::responder(Config::default(), &naive::startup(naive::REQUEST, 0x40, 1, &[]));
    end.conn.set_reception(Arc::new(Receiver::default()));
    end.conn.set_read_limits(8, 8);
    end.conn.accept(b"").expect("an acceptable Request");
    let mut script = Script::new(end);
    let at = script.expose(vec![0; 16], Access::WRITE);
    script.send([&Segment::tagged(op::WRITE, at, &[])]);
    (script, at)
}

fn post_receives(end: &mut Script, posted: &mut u64, count: u64) {
    for id in (*posted..RECEIVES).take(count as usize) {
        if end.conn.error().is_none() {
            end.receive(id, 8);
            end.drive();
        }
        *posted += 1;
    }
}
