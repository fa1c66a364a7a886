//! The Request, the Reply, and who may send first (RFC 5044 section 7.1).

use std::time::Duration;

use super::prelude::*;
use crate::peer::FrameKind;

pub(super) fn frames() -> Vec<Spec> {
    vec![
        must(5044, "7.1.2", "startup/completes")
            .rule("A lawful exchange of Request and Reply leads to full operation.")
            .check(|t| t.carries_on(|_| Ok(()))),
        must(5044, "7.1.1", "startup/revision-known")
            .rule("A startup frame carries revision 1, or 2 where RFC 6581 is spoken.")
            .check(|t| {
                let revision = t.started(|_| Ok(()))?.theirs.revision;
                ensure(matches!(revision, 1 | 2), "revision 1 or 2", revision)
            }),
        must(5044, "7.1.1", "startup/reserved-bits-zero")
            .rule("The reserved flag bits are sent as zero, whatever the peer sent in them.")
            .check(|t| {
                let s = t.started(set_reserved_bits)?;
                same("reserved bits", s.theirs.reserved, 0)
            }),
        must(5044, "7.1.1", "startup/reserved-bits-ignored")
            .rule("The reserved flag bits of the peer's frame are not checked.")
            .check(|t| t.carries_on(set_reserved_bits)),
        must(5044, "7.1.1", "startup/request-reject-bit-zero")
            .rule("The R bit of a Request is zero.")
            .only(Initiator)
            .check(|t| same("R bit", t.started(|_| Ok(()))?.theirs.reject, false)),
        must(5044, "7.1.1", "startup/request-reject-bit-ignored")
            .rule("The R bit of a Request is not checked.")
            .only(Responder)
            .check(|t| {
                let echoes = t.needs("startup/reserved-bits-zero").is_err();
                let mut s = t.dial()?;
                s.ours.reject = true;
                let started = s.start();
                // Where flags are echoed, only what follows shows whether the Reply rejects.
                if !(echoes && s.is_rejected()) {
                    started?;
                }
                s.theirs.reject = false;
                s.begin().and_then(|()| s.ping())
            }),
        must(5044, "7.1.1", "startup/wrong-key")
            .rule("A frame that opens with anything but the key closes the connection.")
            .check(garbled(|frame| {
                frame[..16].copy_from_slice(b"GET / HTTP/1.1\r\n");
            })),
        must(5044, "7.1.1", "startup/wrong-key-last-byte")
            .rule("All 16 bytes of the key are checked.")
            .check(garbled(|frame| frame[15] ^= 0x20)),
        must(5044, "7.1.2", "startup/same-role")
            .rule("A Request where a Reply is due, or the reverse, closes the connection.")
            .check(garbled(|frame| {
                let other = match frame.starts_with(FrameKind::Request.key()) {
                    true => FrameKind::Reply,
                    false => FrameKind::Request,
                };
                frame[..16].copy_from_slice(other.key());
            })),
must(5044, "7.1.1", "startup/unknown-revision")
    .rule("A receiver closes on a higher revision, or else works with it in one that it knows.")
    .check(|t| {
        let mut s = t.dial()?;
        s.ours.revision = 0x77;
        let worked = s.start().and_then(|()| s.begin()).and_then(|()| s.ping());
        if !s.went_on() {
            return s.closed(s.options.timeout);
        }
        let revision = s.theirs.revision;
        ensure(matches!(revision, 1 | 2), "a TCP close, or revision 1 or 2", revision)?;
        worked
    }),
must(5044, "7.1.1", "startup/private-data-skipped")
    .rule("The first FPDU is looked for where PD_Length says that the frame ends.")
    .check(|t| {
        let mut s = t.dial()?;
        s.ours.private_data = pattern(101).into();
        let started = s.start();
        require(!s.is_rejected(), "the target's ULP rejects this private data")?;
        started.and_then(|()| s.begin()).and_then(|()| s.ping())
    }),
        should(5044, "7.1.2", "startup/private-data-512")
            .rule("A frame with the full 512 bytes of private data is well formed.")
            .disruptive()
            .check(|t| {
                let mut s = t.dial()?;
                s.ours.private_data = pattern(private_room(&s)).into();
                let worked = s.start().and_then(|()| s.begin()).and_then(|()| s.ping());
    // Rule 9 has a frame refused if the ULP's buffer is too small for it.
    let refused = !s.went_on() && (s.is_rejected() || s.closed(s.options.quiet).is_ok());
    require(!refused, "the target's ULP does not take that much")?;
    worked
            }),
        must(5044, "7.1.1", "startup/private-data-513")
            .rule("A PD_Length above 512 closes the connection.")
            .disruptive()
            .check(|t| {
                let mut s = t.dial()?;
                s.ours.private_data = pattern(private_room(&s) + 1).into();
                let frame = s.frame();
                s.write(&frame);
                s.abandoned()
            }),
        must(5044, "7.1.1", "startup/private-data-cut-short")
            .rule("Private data that ends before PD_Length closes the connection.")
            .disruptive()
            .check(|t| {
                let mut s = t.dial()?;
                s.ours.private_data = pattern(100).into();
                let frame = s.frame();
                s.write(&frame[..frame.len() - 1]);
                let _ = s.peer.shutdown();
                s.abandoned()
            }),
        must(5044, "7.1.1", "startup/private-data-reaches-ulp")
            .rule("The peer's private data is handed to the ULP as it came.")
            .check(|t| {
                let (_s, mut app) = t.app_with(|s| set(&mut s.ours.private_data, DATA.into()))?;
                same("private data", &app.peer_frame()?.private_data[..], DATA)
            }),
        must(5044, "7.1.1", "startup/private-data-sent")
            .rule("The ULP's private data follows the header, and PD_Length covers it.")
            .check(|t| {
                t.ulp.private_data = DATA;
                let (s, _app) = t.app()?;
                same("private data", &s.theirs.private_data[..], DATA)
            }),
        should(5044, "7.1.2", "startup/reject-sent")
            .rule("A ULP's refusal goes out as a Reply with the R bit and its private data.")
            .only(Responder)
            .check(|t| {
                (t.ulp.rejects, t.ulp.private_data) = (true, DATA);
                let (mut s, _app) = t.dial_app()?;
                let frame = s.frame();
                s.write(&frame);
                s.reply().or_else(|error| fail("a Reply", error))?;
                same("R bit", s.theirs.reject, true)?;
                same("private data", &s.theirs.private_data[..], DATA)
            }),
        must(5044, "7.1.2", "startup/reject-obeyed")
            .rule("After a Reply with the R bit, the initiator leaves MPA and sends no FPDU.")
            .only(Initiator)
            .check(|t| {
                let mut s = t.started(|s| set(&mut s.ours.reject, true))?;
                // TCP may stay open for the ULP.
                match s.any() {
                    Ok(segment) => fail("no FPDU", segment),
                    Err(_) => Ok(()),
                }
            }),
        must(5044, "7.1.2", "startup/waits-for-frame")
            .rule("Neither end goes on before the other's startup frame has come.")
            .check(|t| in_two_pieces(t, 0)),
        must(5044, "7.1.2", "startup/frame-split-in-key")
            .rule("TCP may cut a startup frame anywhere, even inside its key.")
            .check(|t| in_two_pieces(t, 7)),
        must(5044, "7.1.2", "startup/frame-split-in-private-data")
            .rule("A startup frame is not acted on until all its private data has come.")
            .after("startup/frame-split-in-key")
            .check(|t| in_two_pieces(t, 30)),
        should(5044, "7.1.2", "startup/silence-timed-out")
            .rule("A peer that never sends its startup frame is given up on.")
            .check(|t| timed_out(t, 0)),
        should(5044, "7.1.2", "startup/half-frame-timed-out")
            .rule("A peer that stops inside its startup frame is given up on.")
            .check(|t| timed_out(t, 10)),
    ]
}

pub(super) fn early() -> Vec<Spec> {
    vec![
        must(5044, "7.1.2", "early/silent-after-reply")
            .rule("A responder sends nothing behind its Reply until an FPDU has come.")
            .only(Responder)
            .check(|t| t.started(|_| Ok(()))?.quiet(FIRST_FPDU)),
        must(5044, "7.1.2", "early/no-marker")
            .rule("Nor does it send the first marker ahead of its first FPDU.")
            .only(Responder)
            .after("markers/generated")
            .check(|t| {
                let mut s = t.started(|s| set(&mut s.ours.markers, true))?;
                s.quiet(FIRST_FPDU)
            }),
        must(5044, "7.1.2", "early/work-held")
            .rule("What a responder's ULP posts first is held until an FPDU has come.")
            .only(Responder)
            .check(|t| held(t, client_server, 0)),
        must(5044, "7.1.2", "early/work-held-in-revision-1")
            .rule("The rule binds a revision 1 connection too, which has no RTR.")
            .only(Responder)
            .check(|t| held(t, revision_1, 0)),
        must(5044, "7.1.2", "early/work-held-until-rtr")
            .rule("In the peer-to-peer model it is the RTR that releases the responder.")
            .only(Responder)
            .check(|t| held(t, |s| s.offer(RtrSet::READ), 0)),
        must(5044, "7.1.2", "early/work-held-through-half-fpdu")
            .rule("Part of an FPDU does not release a responder: it must be validated first.")
            .only(Responder)
            .after("early/work-held")
            .check(|t| held(t, client_server, 10)),
        must(5044, "7.1.2", "early/work-held-after-bad-crc")
            .rule("An FPDU that fails its CRC does not release a responder.")
            .only(Responder)
            .after("early/work-held")
            .check(|t| {
                let (mut s, mut app) = t.dial_app()?;
                setup(client_server(&mut s).and_then(|()| s.start()))?;
                app.post(Work::send(DATA))?;
                s.send_flawed(Segment::write(NOWHERE, []), BAD_CRC);
                s.halted()
            }),
        should(5044, "7.1.2", "early/first-fpdu-at-once")
            .rule("A responder is ready for FPDUs by the time that its Reply arrives.")
            .only(Responder)
            .check(|t| {
                // A race needs several tries to show.
                (0..8).try_for_each(|_| {
                    let mut s = t.started(|_| Ok(()))?;
                    s.nudge = false;
                    s.begin()
                })
            }),
        should(5044, "7.1.2", "early/fpdu-with-reply-accepted")
            .rule("An initiator takes all that follows the Reply as FPDUs, however soon it comes.")
            .only(Initiator)
            .check(|t| {
                let mut s = t.dial()?;
                let mut bytes = s.frame();
                bytes.extend(s.peer.encode(Segment::write(NOWHERE, []), Flaws::default()));
                s.write(&bytes);
                s.begin().and_then(|()| s.ping())
            }),
        should(5044, "7.1.2", "early/send-delivered")
            .rule("A Send that comes before the initiator has sent anything reaches its ULP.")
            .only(Initiator)
            .check(|t| {
                t.ulp.rtr = Some(RtrSet::empty());
                let (mut s, mut app) = t.dial_app()?;
                setup(s.start())?;
                require(s.rtr().is_none(), "the target opens with an RTR")?;
                setup(app.established())?;
                app.post_receive(DATA.len())?;
                s.send(Segment::send(DATA));
                same("a message", &app.received()?[..], DATA)
            }),
    ]
}

pub(super) const BAD_CRC: Flaws = Flaws { pad: 0, marker: 0, crc: 1 };

const HELD: &str = "the Send that was held";
const FIRST_FPDU: &str = "the initiator's first FPDU";

/// An assignment, as a step of a case.
pub(super) fn set<T>(field: &mut T, value: T) -> Check {
    *field = value;
    Ok(())
}

pub(super) fn client_server(s: &mut Session<'_>) -> Check {
    let word = s.our_word()?;
    (word.peer_to_peer, word.rtr) = (false, RtrSet::empty());
    Ok(())
}

pub(super) fn revision_1(s: &mut Session<'_>) -> Check {
    (s.ours.revision, s.ours.enhanced) = (1, None);
    Ok(())
}

fn set_reserved_bits(s: &mut Session<'_>) -> Check {
    // Linux siw gives 0x08 a private meaning.
    set(&mut s.ours.reserved, 0x07)
}

fn private_room(s: &Session<'_>) -> usize {
    512 - s.ours.enhanced.map_or(0, |_| 4)
}

/// The target must give up on a frame that has been through `garble`.
pub(super) fn garbled(garble: fn(&mut Vec<u8>)) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let mut s = t.dial()?;
        let mut frame = s.frame();
        garble(&mut frame);
        s.write(&frame);
        s.abandoned()
    }
}

fn in_two_pieces(t: &mut Trial<'_>, cut: usize) -> Check {
    let mut s = t.dial()?;
    s.ours.private_data = DATA.into();
    let frame = s.frame();
    s.write(&frame[..cut]);
    s.quiet("the startup frame is whole")?;
    s.write(&frame[cut..]);
    s.accepted().and_then(|()| s.begin())
}

fn timed_out(t: &mut Trial<'_>, cut: usize) -> Check {
    t.ulp.startup_timeout = Some(Duration::from_secs(1));
    let mut s = t.dial()?;
    let frame = s.frame();
    s.write(&frame[..cut]);
    s.turn = None;
    s.closed(s.options.startup_limit)
}

/// The responder's ULP speaks first. Its Send must wait for the first FPDU, of which `head` bytes
/// are sent ahead.
fn held(t: &mut Trial<'_>, model: fn(&mut Session<'_>) -> Check, head: usize) -> Check {
    let (mut s, mut app) = t.dial_app()?;
    setup(model(&mut s).and_then(|()| s.start()))?;
    app.post(Work::send(DATA))?;
    let first = match s.rtr() {
        Some(_) => read(NOWHERE, 0),
        None => Segment::write(NOWHERE, []),
    };
    let first = s.peer.encode(first, Flaws::default());
    s.write(&first[..head]);
    s.quiet(FIRST_FPDU)?;
    s.write(&first[head..]);
    // The response to an RTR may come before the Send or after it.
    let next = match s.next() {
        Ok(response) if response.is(Opcode::ReadResponse) => s.next(),
        other => other,
    };
    let first = next.or_else(|error| fail(HELD, error))?;
    let send = s.message_from(first)?;
    ensure(send.payload == DATA, HELD, send)
}
