//! DDP headers, segmentation and the checks before placement (RFC 5041).

use std::time::Duration;

use super::prelude::*;

pub(super) fn untagged() -> Vec<Spec> {
    vec![
        must(5041, "4.1", "ddp/version-one")
            .rule("Every segment carries DDP version 1.")
            .check(always(|_, it| same("DV", it.ddp_version, 1))),
        must(5041, "4.1", "ddp/reserved-zero")
            .rule("The reserved bits of the DDP control field are sent as zero.")
            .check(always(|_, it| same("reserved bits", it.ddp_reserved, 0))),
        must(5041, "4.1", "untagged/reserved-ignored")
            .rule("The reserved bits of an untagged segment are not checked.")
            .check(delivered(with_reserved_bits)),
        must(5041, "4.3", "untagged/msn-starts-at-one")
            .rule("The first message of each queue has MSN 1.")
            .check(|t| {
                let s = t.open()?;
                (0..2).try_for_each(|queue| match msns(&s, queue).first() {
                    Some(&first) => same("first MSN", first, 1),
                    None => Ok(()),
                })
            }),
        must(5041, "4.3", "untagged/msn-counts-up")
            .rule("Each queue numbers its own messages, one by one.")
            .check(|t| {
                let mut s = t.open()?;
                setup((0..4).try_for_each(|_| s.ping()))?;
                (0..2).try_for_each(|queue| {
                    let msns = msns(&s, queue);
                    let mut pairs = msns.windows(2);
                    pairs.try_for_each(|it| same("next MSN", it[1], it[0].wrapping_add(1)))
                })
            }),
        must(5041, "4.3", "untagged/offset-starts-at-zero")
            .rule("The segment with the first byte of an untagged message has MO 0.")
            .check(|t| {
                let s = t.open()?;
                let sends =
                    s.seen.iter().filter(|(_, it)| it.is(Opcode::Send) && !it.payload.is_empty());
                same("lowest MO", sends.map(|(_, it)| it.offset).min(), Some(0))
            }),
        must(5041, "5.2", "untagged/segmented-by-sender")
            .rule("Each segment of a long Send has the same MSN, and the MO of its first byte.")
            .check(|t| segmented(t, |data| Work::send(data), Opcode::Send, 0)),
        must(5041, "5.2", "untagged/empty-is-one-segment")
            .rule("An empty message is exactly one segment.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::send(&[]))?;
                let send = s.segment(Opcode::Send)?;
                ensure(send.last && send.payload.is_empty(), "an empty last segment", send)
            }),
        must(5041, "5.2", "untagged/reassembled")
            .rule("A Send in several segments is delivered as one message.")
            .check(delivered(|send| send.split(5))),
        must(5041, "5.4", "untagged/delivered-after-last")
            .rule("A message is not delivered before its last segment has come.")
            .after("untagged/reassembled")
            .check(|t| {
                let mut s = t.open()?;
                let [body, end] = with_empty_end(s.due());
                s.send(body);
                s.quiet("the last segment")?;
                s.send(end);
                s.answered()
            }),
        must(5041, "5.2", "untagged/empty-first-segment")
            .rule("A segment that is not the last may carry no payload.")
            .after("untagged/reassembled")
            .check(delivered(|send| {
                let (last, payload) = (false, Vec::new());
                vec![Segment { last, payload, ..send.clone() }, send]
            })),
        should(5041, "5.3", "untagged/any-order")
            .rule("Rising MOs are only recommended to the sender, so any order is placed.")
            .after("untagged/reassembled")
            .check(delivered(|send| swap_first_two(send.split(6)))),
        must(5041, "7.1", "untagged/bad-version")
            .rule("An untagged segment of another DDP version draws a Terminate.")
            .check(refused(&[UNTAGGED_VERSION], |s| Segment { ddp_version: 2, ..s.due() })),
        must(5041, "7.1", "untagged/bad-queue")
            .rule("A segment for a queue that does not exist draws a Terminate.")
            .check(refused(&[QUEUE], |s| Segment { queue: 9, ..s.due() })),
        must(5041, "7.1", "untagged/msn-repeated")
            .rule("A message with an MSN that has been delivered draws a Terminate.")
            .check(|t| {
                let mut s = t.open()?;
                let send = s.peer.number(s.due());
                s.send(send.clone());
                setup(s.answered())?;
                s.refused(send, BAD_MSN)
            }),
        must(5041, "7.1", "untagged/msn-far-ahead")
            .rule("A message with an MSN beyond all posted buffers draws a Terminate.")
            .check(refused(BAD_MSN, |s| Segment { msn: Some(0x10_0000), ..s.due() })),
        must(5041, "7.1", "untagged/read-msn-far-ahead")
            .rule("The MSNs of the Read Request queue are checked too.")
            .check(refused(BAD_MSN, |_| Segment { msn: Some(0x10_0000), ..read(NOWHERE, 0) })),
        must(5041, "7.1", "untagged/no-buffer")
            .rule("A Send for which no receive is posted draws a Terminate, or waits for one.")
            .check(|t| {
                t.ulp.receive_timeout = Some(Duration::from_millis(50));
                let (mut s, mut app) = t.app()?;
                s.send(Segment::send(DATA));
                match s.next() {
                    Err(Error::TimedOut(_)) => {
                        app.post_receive(DATA.len())?;
                        s.sync()?;
                        same("a message", &app.received()?[..], DATA)
                    }
                    reaction => s.is_terminate(reaction, BAD_MSN).map(drop),
                }
            }),
        must(5041, "7.1", "untagged/offset-beyond-buffer")
            .rule("A segment whose MO lies beyond the receive buffer draws a Terminate.")
            .check(refused(&[OFFSET, TOO_LONG], |s| Segment { offset: 1 << 20, ..s.due() })),
        must(5041, "7.1", "untagged/offset-wraps")
            .rule("An MO and a length whose sum wraps 32 bits do not pass for a small sum.")
            .after("untagged/offset-beyond-buffer")
            .disruptive()
            .check(refused(&[OFFSET, TOO_LONG], |s| Segment { offset: 0xffff_fff8, ..s.due() })),
        must(5041, "7.1", "untagged/too-long")
            .rule("A Send that is longer than the receive buffer draws a Terminate.")
            .check(refused(&[TOO_LONG], |_| Segment::send([1; 17]))),
        must(5041, "7.1", "untagged/too-long-in-later-segment")
            .rule("Every segment is checked against the buffer, not only the first.")
            .check(|t| {
                // A wrong code is left to the case on the first segment.
                let codes = t.needs("untagged/too-long").map_or(ANY, |()| &[TOO_LONG]);
                let mut s = t.open()?;
                s.send_all(Segment::send([1; 24]).split(12));
                s.terminated(codes).map(drop)
            }),
        must(5041, "4.4", "untagged/header-cut-short")
            .rule("A ULPDU that ends inside its DDP header draws a Terminate.")
            .disruptive()
            .check(|t| ulpdu_refused(t, &Segment::send([]).emit()[..14])),
        must(5041, "4.4", "ddp/empty-ulpdu")
            .rule("An FPDU that carries no DDP header at all draws a Terminate.")
            .disruptive()
            .check(|t| ulpdu_refused(t, &[])),
    ]
}

pub(super) fn tagged() -> Vec<Spec> {
    vec![
        must(5041, "4.1", "tagged/reserved-ignored")
            .rule("The reserved bits of a tagged segment are not checked.")
            .after(PLACED)
            .check(placed(with_reserved_bits)),
        must(5041, "5.2", "tagged/segmented-by-sender")
            .rule("Each segment of a long Write has the same STag, and the TO of its first byte.")
            .check(|t| segmented(t, |data| Work::Write(data, SINK), Opcode::Write, SINK.offset)),
        must(5041, "5.2", "tagged/reassembled")
            .rule("Each segment of a Write is placed at its own TO.")
            .after(PLACED)
            .check(placed(|write| write.split(7))),
        must(5041, "5.2", "tagged/empty-last-segment")
            .rule("The last segment of a Write may carry no payload.")
            .after("tagged/reassembled")
            .check(placed(|write| with_empty_end(write).into())),
        should(5041, "5.3", "tagged/any-order")
            .rule("Rising TOs are only recommended to the sender, so any order is placed.")
            .after("tagged/reassembled")
            .check(placed(|write| swap_first_two(write.split(7)))),
        must(5041, "5.1.1", "tagged/placed-at-offset")
            .rule("A Write changes the bytes at its TO, and no others.")
            .after(PLACED)
            .check(|t| {
                let mut s = t.open()?;
                s.send(Segment::write(s.region(), b"------------"));
                s.send(Segment::write(moved(s.region(), 5), b"abcd"));
                same("the buffer to hold", &s.read(s.region(), 12)?[..], b"-----abcd---")
            }),
        must(5041, "7.1", "tagged/last-byte")
            .rule("The last byte of a buffer is within its bounds.")
            .after(PLACED)
            .check(|t| {
                let mut s = t.open()?;
                let at = moved(s.region(), i64::from(s.region_len()) - 4);
                s.send(Segment::write(at, b"end\0"));
                same("the buffer to end with", &s.read(at, 4)?[..], b"end\0")
            }),
        must(5041, "5.2", "tagged/empty-stag-unchecked")
            .rule("The STag of an empty tagged message is not checked.")
            .check(delivered(|send| vec![Segment::write(NOWHERE, []), send])),
        must(5041, "5.2", "tagged/empty-stag-zero")
            .rule("Even STag 0 is not checked in an empty tagged message.")
            .after("tagged/empty-stag-unchecked")
            .check(delivered(|send| vec![Segment::new(Opcode::Write, []), send])),
        must(5041, "5.2", "tagged/empty-offset-unchecked")
            .rule("The TO of an empty tagged message is not checked.")
            .check(|t| {
                let mut s = t.open()?;
                s.send(Segment::write(Address { offset: !0, ..s.region() }, []));
                s.ping()
            }),
        must(5041, "7.1", "tagged/bad-version")
            .rule("A tagged segment of another DDP version draws a Terminate.")
            .check(refused(&[TAGGED_VERSION], |s| Segment {
                ddp_version: 2,
                ..Segment::write(s.region(), DATA)
            })),
        must(5041, "7.1", "tagged/unknown-stag")
            .rule("A Write to an STag that was never issued draws a Terminate.")
            .check(refused(BAD_SINK, |_| Segment::write(NOWHERE, DATA))),
        must(5041, "7.1", "tagged/stag-one-bit-off")
            .rule("All 32 bits of an STag are checked, the low byte among them.")
            .after(PLACED)
            // It may be the STag of another buffer, where the TO is out of bounds.
            .check(refused(&[SINK_STAG, SINK_STREAM, SINK_BOUNDS], |s| Segment {
                stag: Stag(s.region().stag.0 ^ 0x80),
                ..Segment::write(s.region(), DATA)
            })),
        must(5041, "7.1", "tagged/before-start")
            .rule("A Write that starts one byte before its buffer draws a Terminate.")
            .after(PLACED)
            .check(refused(&[SINK_BOUNDS, SINK_WRAP], |s| {
                Segment::write(moved(s.region(), -1), DATA)
            })),
        must(5041, "7.1", "tagged/across-end")
            .rule("A Write that ends one byte beyond its buffer draws a Terminate.")
            .after(PLACED)
            .check(|t| {
                if t.application() == Application::Rping && t.role == Responder {
                    let why = "an rping server does not tell the size of its buffer";
                    return skip(SkipReason::Application, why);
                }
                let mut s = t.open()?;
                let at = moved(s.region(), i64::from(s.region_len()) - 19);
                s.refused(Segment::write(at, DATA), &[SINK_BOUNDS])
            }),
        must(5041, "7.1", "tagged/offset-high-bits")
            .rule("All 64 bits of a TO are checked against the bounds.")
            .after(PLACED)
            .check(refused(&[SINK_BOUNDS], |s| Segment::write(moved(s.region(), 1 << 32), DATA))),
        must(5041, "7.1", "tagged/offset-wraps")
            .rule("A Write whose TO and length wrap 64 bits draws a Terminate.")
            .after(PLACED)
            .disruptive()
            .check(refused(&[SINK_WRAP, SINK_BOUNDS], |s| {
                Segment::write(Address { offset: !7, ..s.region() }, DATA)
            })),
        must(5041, "7.1", "tagged/later-segment-checked")
            .rule("Every segment of a Write is checked, not only the first.")
            .after(PLACED)
            .check(|t| {
                let mut s = t.open()?;
                let mut segments = Segment::write(s.region(), DATA).split(10);
                segments[1].offset = moved(s.region(), 1 << 20).offset;
                s.send_all(segments);
                s.terminated(&[SINK_BOUNDS]).map(drop)
            }),
        must(5041, "7.1", "tagged/nothing-placed-after-error")
            .rule("After an error, every later segment is dropped.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let at = app.expose(&[0; 20], Access::WRITE)?;
                s.send_all([Segment::write(NOWHERE, DATA), Segment::write(at, DATA)]);
                let _ = s.reaction();
                same("memory to hold", app.revoke()?, vec![0; 20])
            }),
    ]
}

const PLACED: &str = "write/placed";

fn with_reserved_bits(segment: Segment) -> Vec<Segment> {
    vec![Segment { ddp_reserved: 0xf, ..segment }]
}

fn with_empty_end(segment: Segment) -> [Segment; 2] {
    let end = Segment {
        offset: segment.offset.wrapping_add(segment.payload.len() as u64),
        payload: Vec::new(),
        ..segment.clone()
    };
    [Segment { last: false, ..segment }, end]
}

fn swap_first_two(mut segments: Vec<Segment>) -> Vec<Segment> {
    segments.swap(0, 1);
    segments
}

/// The MSNs of the messages that the target has sent on `queue`.
fn msns(s: &Session<'_>, queue: u32) -> Vec<u32> {
    let ends = s.seen.iter().filter(|(_, it)| it.last && it.queue == queue);
    ends.filter_map(|(_, it)| it.msn).collect()
}

/// Has the target send a message too long for one FPDU, whose first byte goes to `base`.
fn segmented(t: &mut Trial<'_>, work: fn(&[u8]) -> Work<'_>, opcode: Opcode, base: u64) -> Check {
    let (mut s, mut app) = t.app()?;
    let data = pattern(150_000);
    app.post(work(&data))?;
    let first = s.segment(opcode)?;
    let (name, mut whole) = ((first.stag, first.msn), Vec::new());
    for segment in s.segments_from(first)? {
        same("STag and MSN", (segment.stag, segment.msn), name)?;
        same("offset", segment.offset, base + whole.len() as u64)?;
        whole.extend(segment.payload);
    }
    same("a message of", whole, data)
}

fn ulpdu_refused(t: &mut Trial<'_>, ulpdu: &[u8]) -> Check {
    let mut s = t.open()?;
    let fpdu = s.peer.encode_ulpdu(ulpdu, Flaws::default());
    s.write(&fpdu);
    s.terminated(ANY).map(drop)
}
