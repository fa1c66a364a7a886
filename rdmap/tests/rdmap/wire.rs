//! Message formats, byte for byte.

use iwarp_rdmap::{
    ddp::HeaderBytes,
    mpa::RtrSet,
    wire::{Atomic, AtomicRequest, ReadRequest, Terminate, TerminateCode},
};
use proptest::{option, prelude::*, test_runner::RngSeed};

use super::*;

const READ_RTR: &str = "002e 4141 00000000 00000001 00000001 00000000
    00000001 0000000000000000 00000000 00000001 0000000000000000 27dbd7e7";

/// The CRCs here were computed apart from this project's code.
#[test]
fn the_three_rtrs() {
    for (rtr, word, expected) in [
        (RtrSet::SEND, "c001 0001", "0012 4143 00000000 00000000 00000001 00000000 587be8c4"),
        (RtrSet::WRITE, "8001 8001", "000e c140 00000001 0000000000000000 ebd34c5f"),
        (RtrSet::READ, "8001 4001", READ_RTR),
    ] {
        let mut end = Script::connecting(config(|it| it.mpa.rtr = rtr), false);
        end.send_bytes(&reply(&format!("50 02 0004 {word}")));
        assert_eq!(end.wire[24..], hex(expected));
    }
}

#[test]
fn a_read_response_and_a_terminate() {
    let mut end = Script::accepting(Config::default(), &request("50 02 0004 8001 4001"));
    end.send_bytes(&hex(READ_RTR));
    assert_eq!(end.wire[24..], hex("000e c142 00000001 0000000000000000 21a3e83e"));
    end.send_bytes(&[0; 8]);
    assert_eq!(
        end.wire[44..],
        hex("0016 4147 00000000 00000002 00000001 00000000 20020000 7fe42585")
    );
}

/// RFC 7306 figure 4.
#[test]
fn atomic_requests() {
    for (atomic, code, operands) in [
        (Atomic::fetch_add(5), 0, [5, 0, 0, u64::MAX]),
        (Atomic::compare_swap(5, 6), 2, [6, u64::MAX, 5, u64::MAX]),
        (
            Atomic::CompareSwap { compare: 1, compare_mask: 2, swap: 3, swap_mask: 4 },
            2,
            [3, 4, 1, 2],
        ),
    ] {
        let request = AtomicRequest { id: 9, target: REMOTE, atomic };
        let mut bytes = hex(&format!("{code:08x} 00000009 0000abcd 0000000000000100"));
        bytes.extend(operands.map(u64::to_be_bytes).as_flattened());
        assert_eq!(request.emit()[..], bytes);
        bytes[..4]
            .iter_mut()
            .zip([0xff, 0xff, 0xff, 0xf0])
            .for_each(|(byte, reserved)| *byte |= reserved);
        assert_eq!(AtomicRequest::parse(&bytes), Ok(request));
    }
}

/// Any word, or one with few bits set or clear, so that carries run far and comparisons match.
fn word() -> impl Strategy<Value = u64> {
    let sparse = any::<[u64; 5]>().prop_map(|words| words.into_iter().fold(!0, |a, b| a & b));
    prop_oneof![any::<u64>(), sparse.clone(), sparse.prop_map(|it| !it)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7306), ..Default::default() })]

    #[test]
    fn masked_atomics_match_the_bit_by_bit_model(
        [original, data, mask, compare, compare_mask] in [word(), word(), word(), word(), word()],
    ) {
        let swap = Atomic::CompareSwap { compare, compare_mask, swap: data, swap_mask: mask };
        for atomic in [Atomic::FetchAdd { add: data, mask }, swap] {
            let request = Segment::atomic(1, 1, REMOTE, atomic).payload;
            prop_assert_eq!(atomic.apply(original), naive::atomic(&request, original));
        }
    }

    #[test]
    fn a_terminate_survives_the_wire_and_any_cut(
        code in (0..3u8, 0..3u8, 0..10u8),
        header in any::<[u8; 18]>(),
        read in option::of(any::<u32>()),
        cut in 4..60usize,
    ) {
        let terminate = Terminate {
            segment_len: Some(46),
            ddp_header: HeaderBytes::of(&header),
            read_request: read.map(|len| ReadRequest { sink: at(1, 2), len, source: REMOTE }),
            ..Terminate::new(TerminateCode::new(code.0, code.1, code.2))
        };
        let mut bytes = Vec::new();
        terminate.emit(&mut bytes);
        let parsed = Terminate::parse(&bytes[..cut.min(bytes.len())], false)?;
        prop_assert_eq!(parsed.code, terminate.code);
        prop_assert_eq!(parsed == terminate, cut >= bytes.len());
    }
}
