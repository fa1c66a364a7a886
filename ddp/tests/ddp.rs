//! DDP against RFC 5041.

use std::collections::HashSet;

use iwarp_ddp::{
    Access, AccessError, Error, Header, HeaderBytes, Queue, Segment, Segmenter, Source, Stag,
    Table, Target,
};
use iwarp_testkit::{Buffer, STALE, hex, pattern};
use proptest::{prelude::*, test_runner::RngSeed};

const TAGGED: Target = Target::Tagged { stag: Stag(0x0102_0304), offset: 0x0506_0708_090a_0b0c };
const UNTAGGED: Target = Target::Untagged { ulp_data: 0x0102_0304, queue: 5, msn: 6, offset: 0 };

fn segments(target: Target, len: usize, mulpdu: usize) -> Vec<Segment> {
    let (mut segmenter, mut all) =
        (Segmenter::new(0x43, target, len as u32), Vec::<Segment>::new());
    while !all.last().is_some_and(|it| it.header.last) {
        all.push(segmenter.next(mulpdu));
    }
    all
}

/// Sections 4.2 and 4.3.
#[test]
fn headers() {
    for (target, last, text) in [
        (TAGGED, true, "c1 43 01020304 05060708090a0b0c"),
        (TAGGED, false, "81 43 01020304 05060708090a0b0c"),
        (UNTAGGED, true, "41 43 01020304 00000005 00000006 00000000"),
        (UNTAGGED, false, "01 43 01020304 00000005 00000006 00000000"),
    ] {
        let (header, mut bytes) = (Header { last, ulp_control: 0x43, target }, hex(text));
        assert_eq!(*header.emit(), bytes);
        for len in 0..bytes.len() {
            assert_eq!(Header::parse(&bytes[..len]), Err(Error::Truncated));
            assert_eq!(HeaderBytes::of(&bytes[..len]), None);
        }
        // Reserved bits are ignored.
        bytes[0] |= 0x3c;
        bytes.push(9);
        assert_eq!(Header::parse(&bytes), Ok((header, &[9][..])));
        for version in [0, 2, 3] {
            bytes[0] = bytes[0] & !3 | version;
            let code = if target == TAGGED { (1, 4) } else { (2, 6) };
            assert_eq!(Header::parse(&bytes).unwrap_err().type_and_code(), code);
        }
    }
}

/// Section 5.2.
#[test]
fn the_example_of_segmentation() {
    let cuts = |target, len| {
        segments(target, len, 1500).into_iter().map(|it| it.payload.len()).collect::<Vec<_>>()
    };
    assert_eq!(cuts(UNTAGGED, 2048), [1482, 566]);
    assert_eq!(cuts(TAGGED, 2048), [1486, 562]);
    assert_eq!(cuts(TAGGED, 1486), [1486]);
    assert_eq!(cuts(TAGGED, 0), [0]);
}

#[test]
fn the_longest_message_is_cut_to_its_end() {
    let all = segments(UNTAGGED, u32::MAX as usize, 64768);
    assert_eq!(all.last().unwrap().payload.end, u32::MAX as usize);
}

/// Sections 7.1 and 7.2.
#[test]
fn tagged_checks() {
    let mut table = Table::new([1; 16]);
    let mut expose = |base, access| table.insert(vec![0; 8], base, access).unwrap();
    let [good, revoked, invalidated] = [(); 3].map(|()| expose(100, Access::WRITE));
    let (unwritable, top) = (expose(100, !Access::WRITE), expose(u64::MAX - 8, Access::WRITE));
    let foreign = Table::new([2; 16]).insert(vec![0; 8], 100, Access::WRITE).unwrap();
    assert_eq!(table.remove(revoked), Some(vec![0; 8]));
    assert_eq!(table.invalidate(invalidated), Ok(()));
    for (what, stag, offset, len, code) in [
        ("STag 0", Stag(0), 100, 1, 0),
        ("another stream's", foreign, 100, 1, 0),
        ("revoked", revoked, 100, 1, 0),
        ("invalidated", invalidated, 100, 1, 0),
        ("no right", unwritable, 100, 1, 0),
        ("starts before", good, 99, 2, 1),
        ("starts after", good, 108, 1, 1),
        ("ends after", good, 100, 9, 1),
        ("equal in 32 bits", good, (1 << 32) + 100, 1, 1),
        ("wraps", top, u64::MAX - 1, 4, 3),
    ] {
        let error = table.place(stag, offset, &vec![1; len]).unwrap_err();
        assert_eq!(Error::from(error).type_and_code(), (1, code), "{what}");
        assert_eq!(table.place(stag, offset, &[]), Ok(None), "{what}, but empty");
    }
    assert!(table.regions_mut().all(|region| *region == [0; 8]));
    for (stag, base) in [(good, 100), (top, u64::MAX - 8)] {
        table.place(stag, base, b"a").unwrap();
        table.place(stag, base + 6, b"yz").unwrap();
        assert_eq!(table.remove(stag).unwrap(), b"a\0\0\0\0\0yz");
    }
    assert_eq!(table.invalidate(invalidated), Err(AccessError::InvalidStag));
    assert_eq!(table.insert(vec![0; 8], u64::MAX - 7, Access::WRITE), Err(vec![0; 8]));
}

/// RFC 5042 section 6.3.5.
#[test]
fn no_right_implies_another() {
    let mut table = Table::new([1; 16]);
    for has in Access::all() {
        let stag = table.insert(vec![0; 8], 0, has).unwrap();
        for needs in Access::all() {
            let expected = (has == needs).then_some(0..8).ok_or(AccessError::Rights);
            assert_eq!(table.resolve(stag, 0, 8, needs).map(|it| it.1), expected);
            assert_eq!(table.resolve_mut(stag, 0, 8, needs).map(|it| it.1), expected);
        }
    }
}

/// RFC 5040 section 8.1.1.
#[test]
fn stags_spread_over_all_bits_and_are_not_soon_reused() {
    let mut table = Table::new([1; 16]);
    let mut draw = |_| {
        let stag = table.insert(Vec::new(), 0, Access::READ).unwrap();
        table.remove(stag).map(|_| stag.0).unwrap()
    };
    let stags: HashSet<_> = (0..1000).map(&mut draw).collect();
    assert_eq!(stags.len(), 1000);
    for bit in 0..32 {
        assert!((400..600).contains(&stags.iter().filter(|&it| it >> bit & 1 == 1).count()));
    }
}

/// Sections 7.1 and 7.2.
#[test]
fn untagged_checks() {
    let (mut queue, mut buffer) = (Queue::new(1), [STALE; 8]);
    for (what, posted, position, len, code) in [
        ("no buffer", false, (1, 0), 1, 2),
        ("no buffer for an empty message", false, (1, 0), 0, 2),
        ("MSN behind", true, (0, 0), 1, 3),
        ("MSN ahead", true, (2, 0), 1, 3),
        ("starts after", true, (1, 9), 0, 4),
        ("MO wraps", true, (1, u32::MAX), 2, 4),
        ("too long", true, (1, 0), 9, 5),
        ("ends after", true, (1, 7), 2, 5),
    ] {
        let result = queue.place(posted.then_some(&mut buffer[..]), position, true, &vec![1; len]);
        assert_eq!(result.unwrap_err().type_and_code(), (2, code), "{what}");
        assert!(buffer == [STALE; 8] && !queue.is_mid_message(), "{what}");
    }
}

/// Sections 5.3 and 5.4.
#[test]
fn segments_come_in_any_order_and_holes_show_nothing_stale() {
    let (mut queue, mut buffer) = (Queue::new(1), vec![STALE; 8]);
    assert_eq!(queue.place(Some(&mut buffer), (1, 4), false, b"ef"), Ok(None));
    assert_eq!(queue.place(Some(&mut buffer), (1, 0), false, b"xb"), Ok(None));
    assert_eq!(queue.place(Some(&mut buffer), (1, 0), false, b"a"), Ok(None));
    assert!(queue.is_mid_message());
    assert_eq!(queue.place(Some(&mut buffer), (1, 7), true, b""), Ok(Some(7)));
    assert_eq!(buffer, b"ab\0\0ef\0\xee");
}

/// Section 4.3.
#[test]
fn the_msn_wraps_to_zero() {
    let mut queue = Queue::new(u32::MAX);
    for msn in [u32::MAX, 0, 1] {
        assert_eq!(queue.place(Some(&mut [][..]), (msn, 0), true, b""), Ok(Some(0)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5041), ..Default::default() })]

    #[test]
    fn a_message_survives_any_cut(
        len in 0..5000usize,
        mulpdu in 19..2000usize,
        pieces in (0..300usize, 0..300usize),
        base in 0..u64::MAX - 5000,
    ) {
        let message = Buffer { bytes: pattern(1, len), piece: pieces.0 };
        let mut receive = Buffer { piece: pieces.1, ..Buffer::stale(len) };
        let (mut table, mut queue, mut delivered) = (Table::new([1; 16]), Queue::new(6), None);
        let stag = table.insert(vec![STALE; len], base, Access::WRITE).unwrap();
        let targets = [Target::Tagged { stag, offset: base }, UNTAGGED];
        for Segment { header, payload } in targets.into_iter().flat_map(|it| segments(it, len, mulpdu)) {
            let payload = message.pieces(payload).collect::<Vec<_>>().concat();
            let size = header.emit().len() + payload.len();
            prop_assert!(size == mulpdu || header.last && size < mulpdu);
            match header.target {
                Target::Tagged { stag, offset } => _ = table.place(stag, offset, &payload)?,
                Target::Untagged { msn, offset, .. } => {
                    delivered = queue.place(Some(&mut receive), (msn, offset), header.last, &payload)?;
                }
            }
        }
        prop_assert_eq!(delivered, Some(len as u32));
        prop_assert_eq!(&receive.bytes, &message.bytes);
        prop_assert_eq!(table.remove(stag), Some(message.bytes));
    }
}
