use iwarp_mpa::{Error, Frame, FrameKind, Revision, Rtr, RtrSet, Settings};
use iwarp_testkit::{
    hex,
    naive::{REPLY, REQUEST, startup},
};

/// The frame with `text` behind its key.
fn parse(kind: FrameKind, text: &str) -> Frame {
    let key = if kind == FrameKind::Request { REQUEST } else { REPLY };
    Frame::parse(kind, &[key, &hex(text)].concat()).unwrap().unwrap().0
}

fn emit(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.emit(&mut bytes);
    bytes
}

fn settings(change: fn(&mut Settings)) -> Settings {
    let mut settings = Settings::default();
    change(&mut settings);
    settings
}

/// RFC 5044 section 7.1.1, RFC 6581 sections 6 and 9.
#[test]
fn requests() {
    for (settings, expected) in [
        (settings(|_| {}), "50 02 0006 8020 4020 6869"),
        (settings(|it| it.revision = Revision::One), "40 01 0002 6869"),
        (settings(|it| (it.markers, it.crc) = (true, false)), "90 02 0006 8020 4020 6869"),
        (settings(|it| it.rtr = RtrSet::empty()), "50 02 0006 0020 0020 6869"),
        (settings(|it| it.rtr = RtrSet::SEND), "50 02 0006 c020 0020 6869"),
        (settings(|it| it.rtr = RtrSet::WRITE), "50 02 0006 8020 8020 6869"),
        (settings(|it| (it.ird, it.ord) = (0, 0)), "50 02 0006 8000 4001 6869"),
        (settings(|it| (it.ird, it.ord) = (0x3fff, 0xffff)), "50 02 0006 bffe 7ffe 6869"),
        (settings(|it| it.negotiate_reads = false), "50 02 0006 bfff 7fff 6869"),
    ] {
        let request = settings.request(b"hi").unwrap();
        assert_eq!(emit(&request), [REQUEST, &hex(expected)].concat(), "{expected}");
        assert_eq!(parse(FrameKind::Request, expected), request);
    }
}

/// RFC 6581 sections 9.1, 9.2 and 10.
#[test]
fn replies() {
    use Rtr::*;
    for (what, request, reply, agreed) in [
        ("plain", "00 01 0000", "40 01 0000", (32, 32, None)),
        ("revision 2 without S", "40 02 0004 8001 4001", "40 02 0000", (32, 32, None)),
        ("S in revision 1", "50 01 0004 8001 4001", "40 01 0000", (32, 32, None)),
        ("reserved bits and R", "7f 02 0004 0001 0001", "50 02 0004 0001 0001", (1, 1, None)),
        ("the depths cross", "50 02 0004 0003 0005", "50 02 0004 0005 0003", (5, 3, None)),
        ("the depths are capped", "50 02 0004 0100 0100", "50 02 0004 0020 0020", (32, 32, None)),
        ("IRD is left open", "50 02 0004 3fff 0005", "50 02 0004 0005 3fff", (5, 32, None)),
        ("ORD is left open", "50 02 0004 0005 3fff", "50 02 0004 3fff 0005", (32, 5, None)),
        ("B, C and D without A", "50 02 0004 4001 c001", "50 02 0004 0001 0001", (1, 1, None)),
        ("B alone", "50 02 0004 c001 0001", "50 02 0004 c001 0001", (1, 1, Some(Send))),
        ("B and C", "50 02 0004 c001 8001", "50 02 0004 8001 8001", (1, 1, Some(Write))),
        ("B, C and D", "50 02 0004 c001 c001", "50 02 0004 8001 4001", (1, 1, Some(Read))),
        ("A alone", "50 02 0004 8001 0001", "50 02 0004 8001 4001", (1, 1, Some(Read))),
        ("D with ORD 0", "50 02 0004 8000 4000", "50 02 0004 8001 4000", (1, 0, Some(Read))),
    ] {
        let (frame, it) =
            Settings::default().accept(&parse(FrameKind::Request, request), b"").unwrap();
        assert_eq!(emit(&frame), [REPLY, &hex(reply)].concat(), "{what}");
        assert_eq!((it.ird, it.ord, it.rtr), agreed, "{what}");
    }
}

#[test]
fn a_responder_picks_its_own_rtr_first() {
    let request = parse(FrameKind::Request, "50 02 0004 c001 c001");
    let (_, agreed) = settings(|it| it.rtr = RtrSet::SEND).accept(&request, b"").unwrap();
    assert_eq!(agreed.rtr, Some(Rtr::Send));
}

/// RFC 6581 section 9.1.
#[test]
fn a_rejection_carries_private_data_and_the_ord_wanted() {
    for (request, reply) in [
        ("00 01 0000", "60 01 0002 6e6f"),
        ("50 02 0004 0002 0002", "70 02 0006 0002 0020 6e6f"),
        ("50 02 0004 3fff 3fff", "70 02 0006 3fff 3fff 6e6f"),
    ] {
        let frame = Settings::default().reject(&parse(FrameKind::Request, request), b"no").unwrap();
        assert_eq!(emit(&frame), [REPLY, &hex(reply)].concat());
    }
}

#[test]
fn conclusions() {
    use Rtr::*;
    let settings = settings(|it| it.rtr = RtrSet::READ | RtrSet::WRITE);
    for (reply, expected) in [
        ("40 01 0000", Ok((32, 32, None))),
        ("50 02 0004 8004 4002", Ok((32, 4, Some(Read)))),
        ("50 02 0004 8100 8080", Ok((128, 32, Some(Write)))),
        ("50 02 0004 bfff ffff", Ok((32, 32, Some(Read)))),
        ("50 02 0004 8000 c000", Ok((32, 0, Some(Write)))),
        ("50 02 0004 4004 c004", Ok((32, 4, None))),
        ("50 02 0004 8004 4081", Err(Error::InsufficientIrd { ord: 129, max_ird: 128 })),
        ("50 02 0004 c004 0004", Err(Error::NoMatchingRtr)),
        ("40 00 0000", Err(Error::Revision(0))),
        ("40 81 0000", Err(Error::Revision(129))),
    ] {
        let agreed = settings.conclude(&parse(FrameKind::Reply, reply));
        assert_eq!(agreed.map(|it| (it.ird, it.ord, it.rtr)), expected, "{reply}");
    }
}

#[test]
fn a_revision_1_end_refuses_revision_2() {
    let request = Settings::default().request(b"").unwrap();
    let result = settings(|it| it.revision = Revision::One).accept(&request, b"");
    assert_eq!(result, Err(Error::Revision(2)));
}

#[test]
fn the_longest_private_data_parses_only_when_whole() {
    for (revision, max) in [(Revision::One, 512), (Revision::Two, 508)] {
        let settings = Settings { revision, max_private_data: usize::MAX, ..Settings::default() };
        let too_long = Error::PrivateDataTooLong { len: max + 1, max };
        assert_eq!(settings.request(&vec![7; max + 1]), Err(too_long));
        let request = settings.request(&vec![7; max]).unwrap();
        assert_eq!(settings.accept(&request, &vec![7; max + 1]), Err(too_long));
        let bytes = [emit(&request), b"more".to_vec()].concat();
        for len in 0..=bytes.len() {
            let expected = (len >= 532).then(|| (request.clone(), 532));
            assert_eq!(Frame::parse(FrameKind::Request, &bytes[..len]), Ok(expected));
        }
    }
}

#[test]
fn malformed_frames() {
    let too_long = Error::PrivateDataTooLong { len: 513, max: 512 };
    for (bytes, error) in [
        (b"G".to_vec(), Error::Key),
        (b"MPA ID Req Framf".to_vec(), Error::Key),
        (startup(REPLY, 0x40, 1, b""), Error::SameRole),
        (startup(REQUEST, 0x40, 1, &[0; 513])[..20].to_vec(), too_long),
        (startup(REQUEST, 0x50, 2, &[0; 3]), Error::MissingEnhancedData),
    ] {
        assert_eq!(Frame::parse(FrameKind::Request, &bytes), Err(error));
        assert_eq!(error.code(), 4);
        assert!(
            ["RFC 5044 section 7.1", "RFC 6581 section 6"]
                .iter()
                .any(|it| error.section().starts_with(it))
        );
    }
}

#[test]
fn what_was_agreed_reads_well() {
    for (markers, reply, expected) in [
        (false, "50 02 0004 8004 4002", "2, CRC on, markers off, IRD 32, ORD 4, Read RTR"),
        (false, "80 01 0000", "1, CRC off, markers sent, IRD 32, ORD 32, no RTR"),
        (true, "00 01 0000", "1, CRC off, markers received, IRD 32, ORD 32, no RTR"),
        (true, "c0 01 0000", "1, CRC on, markers both ways, IRD 32, ORD 32, no RTR"),
    ] {
        let settings = Settings { markers, crc: false, ..Settings::default() };
        let agreed = settings.conclude(&parse(FrameKind::Reply, reply)).unwrap();
        assert_eq!(agreed.to_string(), format!("MPA revision {expected}"));
    }
}
