use std::collections::VecDeque;

use iwarp_rdmap::{
    ddp::{Access, Stag},
    wire::Address,
};
use iwarp_testkit::{Segment, naive, op};

use crate::{
    dice::Dice,
    oracle::read_len,
    solo::{self, Solo},
};

/// An endpoint against nearly lawful messages, mixed with local posts, revocations and closes.
pub fn sequence(input: &[u8]) {
    solo::play(input, |solo, dice| {
        let len = 64 + dice.len();
        solo.oracle.expose(dice.buffer(len), 0x1000, dice.access());
        // Segments wait here, so that local calls fall in the middle of messages.
        let mut queued = VecDeque::new();
        while !dice.is_empty() {
            match dice.upto(15) {
                0..=4 => {
                    queued.extend(message(solo, dice).into_iter().flat_map(|it| cut(it, dice)));
                    let kept = usize::from(dice.upto(3) == 3).min(queued.len());
                    queued.drain(..queued.len() - kept).for_each(|it| send(solo, it, dice));
                }
                5..=7 => solo.read(),
                8..=9 => _ = solo.oracle.post_any(dice, &solo.remote),
                10 => {
                    let len = dice.len();
                    solo.oracle.post_receive(dice.buffer(len));
                }
                11 => match dice.any::<u8>() {
                    248.. => solo.put(&[0]),
                    224.. => solo.fin = true,
                    _ => {}
                },
                _ => solo.oracle.act(dice),
            }
        }
    });
}

/// A whole message with the MSN that is due.
fn message(solo: &mut Solo, dice: &mut Dice<'_>) -> Option<Segment> {
    let oracle = &mut solo.oracle;
    let mut message = match dice.upto(9) {
        0 | 1 => {
            let opcode = dice.pick(&[3, 5, 8, 9, 4, 6]);
            let len = if opcode >= op::IMMEDIATE { 8 } else { dice.len() };
            let stag = dice.aim(&oracle.grants, Access::empty()).map_or(0, |it| it.0.stag.0);
            if !dice.rarely() {
                let room = len + dice.upto(2);
                oracle.post_receive(dice.buffer(room));
            }
            Segment { stag, ..Segment::untagged(opcode, 0, &dice.buffer(len).bytes) }
        }
        2 | 3 => {
            let (at, len) = dice.aim(&oracle.grants, Access::WRITE)?;
            Segment::tagged(op::WRITE, at, &dice.buffer(len).bytes)
        }
        4 | 5 => {
            let (source, len) = dice.aim(&oracle.grants, Access::READ)?;
            let sink = Address { stag: Stag(7), offset: dice.pick(&[0, u64::MAX - 9]) };
            Segment::read(0, sink, if dice.fault() { u32::MAX } else { len as u32 }, source)
        }
        6 => Segment::atomic(0, 9, dice.aim(&oracle.grants, Access::ATOMIC)?.0, dice.atomic()),
        7 if dice.fault() => {
            let len = dice.upto(60);
            Segment::untagged(op::TERMINATE, 0, dice.bytes(len))
        }
        _ => {
            // A response, with the last one read first so that it answers the next request.
            solo.read();
            solo.oracle.flush();
            let request = &solo.oracle.outstanding.front()?.request;
            match request.opcode {
                op::READ => Segment::tagged(
                    op::READ_RESPONSE,
                    request.address(0),
                    &dice.buffer(read_len(request)).bytes,
                ),
                _ => Segment::atomic_response(
                    0,
                    naive::number(&request.payload[4..8]) as u32,
                    dice.any(),
                ),
            }
        }
    };
    solo.number(&mut message);
    Some(message)
}

/// The segments of `message`, now and then out of order, repeated or with one missing.
fn cut(message: Segment, dice: &mut Dice<'_>) -> Vec<Segment> {
    let (mut segments, mut cuts) = (vec![message], dice.pick(&[0, 0, 1, 2]));
    while let Some(rest) = segments.pop_if(|it| cuts > 0 || it.payload.len() > 60_000) {
        let at = if cuts > 0 { dice.upto(rest.payload.len()) } else { 60_000 };
        segments.extend(rest.split(at.min(60_000)));
        cuts -= 1;
    }
    match (dice.fault().then(|| dice.upto(3)), segments.len()) {
        (Some(0), 2..) => segments.swap(0, 1),
        (Some(1), 2..) => segments[1].offset = segments[0].offset,
        (Some(2), _) => _ = segments.remove(0),
        (Some(_), _) => segments.insert(0, segments[0].clone()),
        (None, _) => {}
    }
    segments
}

fn send(solo: &mut Solo, mut segment: Segment, dice: &mut Dice<'_>) {
    match dice.fault().then(|| dice.upto(9)) {
        Some(0) => segment.last ^= true,
        Some(1) => segment.opcode = dice.upto(15) as u8,
        Some(2) => segment.queue = dice.pick(&[None, Some(0), Some(1), Some(2), Some(3), Some(4)]),
        Some(3) => segment.offset = segment.offset.wrapping_add(dice.pick(&[1, !0, 1 << 31])),
        Some(4) => segment.payload.push(0),
        Some(5) => _ = segment.payload.pop(),
        Some(6) => {
            let mut ulpdu = segment.emit();
            let at = dice.upto(ulpdu.len().min(70) - 1);
            ulpdu[at] ^= 1 << dice.upto(7);
            return solo.frame(&ulpdu);
        }
        Some(7) if segment.payload.len() < 64 => {
            // A flood, for whatever grows with each message.
            for _ in 0..dice.upto(255) * 4 {
                solo.frame(&segment.emit());
                solo.number(&mut segment);
            }
        }
        _ => {}
    }
    solo.frame(&segment.emit());
}
