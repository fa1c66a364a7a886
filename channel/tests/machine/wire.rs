//! The formats, against bytes written out from docs/channel.md.

use iwarp::{RemoteBuffer, Stag};
use iwarp_channel::{
    HelloError, Violation,
    wire::{Body, Failure, Frame, Hello, Limits},
};

const HELLO: &str = "69576368 01 1c 0001 0003 0004 00000100 00000005 00000200 00000300";

const LIMITS: Limits = Limits {
    credits: true,
    receives: 3,
    calls: 4,
    receive_size: 0x100,
    streams: 5,
    stream_window: 0x200,
    max_body: 0x300,
};

#[test]
fn frames_match_their_bytes() {
    use Frame::{Ask, Call, Close, Forget, Grant, Message, Response, Taken};
    let (small, remote) = (Body::Inline(b"hi"), "0000000a 000000000000000b 000000000000000c");
    let large = Body::Remote(RemoteBuffer { stag: Stag(10), offset: 11, len: 12 });
    let cases = [
        (Grant, 0, 0, ""),
        (Message(7, b"hi"), 1, 7, "6869"),
        (Ask(7), 2, 7, ""),
        (Taken(7, 1, 2), 3, 7, "0000000000000001 0000000000000002"),
        (Call(7, 9, small), 4, 7, "00000009 6869"),
        (Call(7, 9, large), 5, 7, &format!("00000009 {remote}")),
        (Response(7, small), 6, 7, "6869"),
        (Response(7, large), 7, 7, remote),
        (Frame::Failure(7, Failure::Unanswered), 8, 7, ""),
        (Frame::Failure(7, Failure::TooLong(9)), 8, 7, "0000000000000009"),
        (Forget(7), 9, 7, ""),
        (Close, 10, 0, ""),
    ];
    for (frame, kind, id, payload) in cases {
        let len = bytes(payload).len();
        let expected = bytes(&format!("{kind:02x} 00 0102 {id:08x} {len:08x} {payload}"));
        let mut emitted = Vec::new();
        frame.emit(0x102, &mut emitted);
        assert_eq!(emitted, expected, "{frame:?}");
        assert_eq!(Frame::parse(&mut &expected[..]), Ok((frame, 0x102)));
        for len in 0..expected.len() {
            assert_eq!(Frame::parse(&mut &expected[..len]), Err(Violation::Truncated));
        }
    }
}

#[test]
fn malformed_frames_are_refused() {
    let empty_body = format!("07 00 0000 00000000 00000014 {}", "00".repeat(20));
    for (frame, expected) in [
        ("0b 00 0000 00000000 00000000", Violation::Malformed(11)),
        ("00 00 0000 00000000 00000001 00", Violation::Malformed(0)),
        ("04 00 0000 00000000 00000001 00", Violation::Malformed(4)),
        ("01 00 0000 00010000 00000000", Violation::Stream(65536)),
        (&empty_body, Violation::Malformed(7)),
    ] {
        assert_eq!(Frame::parse(&mut &bytes(frame)[..]), Err(expected));
    }
}

#[test]
fn hellos_match_their_bytes() {
    let plain = crate::net::hello(LIMITS);
    let calling = Hello { early: true, first_call: Some((9, b"hi")), ..plain };
    let call = HELLO.replace("1c 0001", "1c 0007") + "04 00 0000 00000000 00000006 00000009 6869";
    for (hello, text) in [(plain, HELLO), (calling, &call)] {
        assert_eq!(hello.emit(), bytes(text));
        assert_eq!(Hello::parse(&bytes(text)), Ok(hello));
        assert_eq!(Hello::parse(&bytes(&format!("{text} 0000"))), Ok(hello));
    }
}

#[test]
fn a_newer_hello_is_understood() {
    let newer = HELLO.replace("01 1c 0001", "09 20 8005") + "deadbeef";
    let newer = bytes(&(newer + "04 00 0000 00000000 00000004 00000009"));
    let hello = Hello::parse(&newer).unwrap();
    assert_eq!((hello.version, hello.limits), (9, LIMITS));
    assert_eq!(hello.first_call, Some((9, &b""[..])));
}

#[test]
fn bad_hellos_are_refused() {
    for (from, to, expected) in [
        ("69576368", "00000000", HelloError::Foreign),
        ("01 1c", "00 1c", HelloError::Version(0)),
        ("01 1c", "01 1b", HelloError::Malformed),
        ("01 1c", "01 1d", HelloError::Malformed),
        ("1c 0001", "1c 0005", HelloError::Malformed),
        ("00000300", "", HelloError::Malformed),
        ("0003 0004", "0002 0004", HelloError::Limits),
    ] {
        assert_eq!(Hello::parse(&bytes(&HELLO.replace(from, to))), Err(expected));
    }
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text.replace(' ', "")).unwrap()
}
