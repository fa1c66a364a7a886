use iwarp_rdmap::{
    Operation,
    ddp::{Access, Stag},
    wire::{Address, Atomic},
};
use iwarp_testkit::{Buffer, Segment, op, pattern};

use crate::{
    dice::Dice,
    solo::{self, Solo},
};

/// A busy endpoint against any bytes, with framing, MSNs and STags repaired or not.
pub fn hostile(input: &[u8]) {
    solo::play(input, |solo, dice| {
        prepare(solo);
        while !dice.is_empty() {
            let (repairs, len) = (dice.any::<u8>(), dice.upto(255));
            let bytes = dice.bytes(len);
            match (repairs, Segment::parse(bytes)) {
                (255, _) => solo.fin = true,
                (248.., _) => solo.put(bytes),
                (..224, Some(segment)) => {
                    let segment = repair(solo, segment, repairs, dice);
                    solo.frame(&segment.emit());
                }
                _ => solo.frame(bytes),
            }
            if repairs & 1 == 0 {
                solo.read();
                solo.oracle.flush();
                solo.oracle.poll();
            }
        }
    });
}

/// Regions with each right, receives, and a request of each kind.
fn prepare(Solo { oracle, .. }: &mut Solo) {
    for access in [Access::all(), Access::READ, Access::WRITE, Access::ATOMIC] {
        oracle.expose(pattern(access.bits().into(), 64).into(), 8, access);
    }
    for len in [64, 200, 0, 8, 64, 64] {
        oracle.post_receive(Buffer::stale(len));
    }
    let source = Address { stag: Stag(0xabcd), offset: 0 };
    let sink = Address { stag: oracle.grants.all[0].stag, offset: 16 };
    oracle.post(Operation::Read(source), Buffer::stale(16), false);
    oracle.post(Operation::Atomic(source, Atomic::fetch_add(1)), Buffer::default(), false);
    oracle.post(Operation::ReadInto { source, sink, len: 8 }, Buffer::default(), false);
    oracle.flush();
}

fn repair(solo: &mut Solo, mut segment: Segment, repairs: u8, dice: &mut Dice<'_>) -> Segment {
    (segment.ddp_version, segment.rdmap_version) = (1, 1);
    segment.queue = op::queue(segment.opcode);
    solo.number(&mut segment);
    segment.offset %= if repairs & 2 == 0 { 1 } else { 128 };
    if repairs & 4 != 0 {
        return segment;
    }
    let stag = solo.oracle.grants.all[dice.upto(3)].stag.0;
    let request = solo.oracle.outstanding.front().map(|it| &it.request);
    let mut set = |at: usize, len: usize, bytes: &[u8]| {
        segment.payload.resize(len, 0);
        segment.payload[at..][..bytes.len()].copy_from_slice(bytes);
    };
    // An STag, and all but the last byte of the offset after it.
    let near = [&stag.to_be_bytes()[..], &[0; 7]].concat();
    match (segment.opcode, request) {
        (op::READ, _) => {
            set(12, 28, &[0; 3]);
            set(16, 28, &near);
        }
        (op::ATOMIC, _) => set(8, 52, &near),
        (op::ATOMIC_RESPONSE, Some(request)) => set(0, 12, &request.payload[4..8]),
        (op::READ_RESPONSE, Some(request)) => {
            segment.stag = request.address(0).stag.0;
            segment.offset = segment.offset.wrapping_add(request.address(0).offset);
        }
        (op::WRITE, _) => (segment.stag, segment.offset) = (stag, segment.offset + 8),
        _ => segment.stag = stag,
    }
    segment
}
