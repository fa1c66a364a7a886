//! Sends, Writes and Reads, their order, and the checks on them (RFC 5040).

use super::{enhanced::depths_of, prelude::*};
use crate::{
    peer::ReadRequest,
    suite::{session::exchange::text, ulp::App},
};

const ANSWERED: &str = "read/answered";

pub(super) fn operations() -> Vec<Spec> {
    vec![
        must(5040, "4.1", "rdmap/version-one")
            .rule("Every message carries RDMAP version 1.")
            .check(always(|_, it| same("RV", it.rdmap_version, 1))),
        must(5040, "4.1", "rdmap/reserved-zero")
            .rule("The reserved bits of the RDMAP control field are sent as zero.")
            .check(always(|_, it| same("reserved bits", it.rdmap_reserved, 0))),
        must(5040, "4.1", "rdmap/reserved-ignored")
            .rule("The reserved bits of the RDMAP control field are not checked.")
            .check(delivered(|send| vec![Segment { rdmap_reserved: 3, ..send }])),
        must(5040, "4.1", "rdmap/buffer-models")
            .rule("Sends use queue 0, Read Requests queue 1, and the rest is tagged.")
            .check(always(|_, it| {
                let queue = match it.opcode {
                    0 | 2 => None,
                    1 => Some(1),
                    _ => Some(0),
                };
                same("queue", (!it.tagged).then_some(it.queue), queue)
            })),
        must(5040, "4.1", "rdmap/invalidate-field-zero")
            .rule("The Invalidate STag field of a Send or a Read Request is sent as zero.")
            .check(always(|_, it| {
                same("Invalidate STag", if it.tagged { 0 } else { it.stag.0 }, 0)
            })),
        must(5040, "4.1", "send/invalidate-field-ignored")
            .rule("The Invalidate STag field of a plain Send is not checked.")
            .check(delivered(|send| vec![Segment { stag: NOWHERE.stag, ..send }])),
        must(5040, "5.3", "send/solicited-delivered")
            .rule("A Send with Solicited Event is delivered like any Send.")
            .check(delivered(|send| vec![Segment::new(Opcode::SendSolicited, send.payload)])),
        must(5040, "5.3", "send/empty-takes-buffer")
            .rule("An empty Send uses up a receive.")
            .check(|t| in_order(t, &[b"", DATA])),
        must(5040, "5.3", "send/delivered-in-order")
            .rule("Sends are delivered in the order in which they were sent, each with its length.")
            .check(|t| in_order(t, &[b"one", b"two", b"three"])),
        must(5040, "4.1", "send/opcodes")
            .rule("Each of the four Sends has its opcode, and two carry the STag to invalidate.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let stag = Some(SINK.stag);
                let sends = [(3, false, None), (4, false, stag), (5, true, None), (6, true, stag)];
                sends.into_iter().try_for_each(|(opcode, solicited, invalidate)| {
                    app.post(Work::Send { data: DATA, solicited, invalidate })?;
                    let send = s.next().or_else(|error| fail("a Send", error))?;
                    let send = s.message_from(send)?;
                    same("opcode", send.opcode, opcode)?;
                    same("Invalidate STag", send.stag, invalidate.unwrap_or(Stag(0)))
                })
            }),
        must(5040, "5.3", "send/invalidate")
            .rule("A Send with Invalidate is delivered, and its STag is then of no more use.")
            .check(|t| invalidated(t, Opcode::SendInvalidate)),
        must(5040, "5.3", "send/solicited-invalidate")
            .rule("So is a Send with Solicited Event and Invalidate.")
            .check(|t| invalidated(t, Opcode::SendSolicitedInvalidate)),
        must(5040, "5.2.1", ANSWERED)
            .rule("A valid Read Request is answered with as many bytes as it asks for.")
            .check(|t| if_open(t, |s| s.read(s.region(), 20).map(drop))),
        must(5040, "5.1", "write/placed")
            .rule("A Write is placed in its buffer, where a later Read finds it.")
            .after(ANSWERED)
            .check(|t| if_open(t, |s| write_and_read(s, |write| vec![write]))),
        must(5040, "5.5", "write/placed-before-send")
            .rule("When a Send is delivered, the Writes before it are in memory.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let at = app.expose(&[0; 20], Access::WRITE)?;
                app.post_receive(0)?;
                s.send_all([Segment::write(at, DATA), Segment::send([])]);
                setup(app.received())?;
                same("memory to hold", &app.revoke()?[..], DATA)
            }),
        must(5040, "4.4", "read/sink-echoed")
            .rule("A Read Response goes to the sink STag and TO of its request, uninterpreted.")
            .after(ANSWERED)
            .check(|t| {
                let mut s = t.open()?;
                s.send(read(s.region(), 20));
                same("a response to", s.message(Opcode::ReadResponse)?.address(), SINK)
            }),
        must(5040, "5.2.1", "read/part-of-buffer")
            .rule("A Read may take any part of a buffer.")
            .after(ANSWERED)
            .check(|t| {
                let mut s = t.open()?;
                let whole = setup(s.read(s.region(), 20))?;
                same("the bytes", &s.read(moved(s.region(), 13), 7)?[..], &whole[13..])
            }),
        must(5040, "5.2.1", "read/empty-unchecked")
            .rule("An empty Read is answered without a look at its source STag and TO.")
            .check(|t| t.open()?.read(Address { offset: !0, ..NOWHERE }, 0).map(drop)),
        must(5041, "5.2", "read/request-reassembled")
            .rule("A Read Request is a DDP message like any other, and may come in segments.")
            .disruptive()
            .check(|t| {
                let mut s = t.open()?;
                s.send_all(read(NOWHERE, 0).split(16));
                s.response(0).map(drop)
            }),
        must(5040, "5.5", "read/answered-in-order")
            .rule("Read Responses come in the order of their requests.")
            .after(ANSWERED)
            .check(|t| {
                let mut s = t.open()?;
                s.require_ird(2)?;
                s.send_all([read(s.region(), 20), read(s.region(), 4)]);
                s.response(20).and_then(|_| s.response(4)).map(drop)
            }),
        must(5040, "5.2.1", "read/empty-behind-another")
            .rule("An empty Read is not checked either when it has had to wait its turn.")
            .after("read/answered-in-order")
            .check(|t| {
                let mut s = t.open()?;
                s.send_all([read(s.region(), 20), read(NOWHERE, 0)]);
                s.response(20).and_then(|_| s.response(0)).map(drop)
            }),
        must(5040, "5.2.2", "read/response-reassembled")
            .rule("A Read Response in several segments is placed whole, and ends the Read once.")
            .only(Responder)
            .check(|t| {
                let (mut s, sink) = reading(t)?;
                s.send_all(Segment::read_response(sink, text()).split(25));
                s.step_ended().and_then(|()| s.ping())
            }),
        must(5040, "5.5", "read/completes-after-response")
            .rule("A Read does not complete before the last segment of its response has come.")
            .only(Responder)
            .after("read/response-reassembled")
            .check(|t| {
                let (mut s, sink) = reading(t)?;
                let mut segments = Segment::read_response(sink, text()).split(32);
                s.send(segments.remove(0));
                s.quiet("the Read Response is whole")?;
                s.send_all(segments);
                s.step_ended()
            }),
        must(5040, "5.5", "rdmap/sent-in-order")
            .rule("Operations go out in the order in which they were posted.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::Write(DATA, SINK))?;
                app.post(Work::Read(1, SINK))?;
                app.post(Work::send(DATA))?;
                let order = [Opcode::Write, Opcode::ReadRequest, Opcode::Send];
                order.into_iter().try_for_each(|it| s.message(it).map(drop))
            }),
        must(5040, "5.5", "rdmap/completed-in-order")
            .rule("A Send that follows a Read completes after it, however late the response.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::Read(20, SINK))?;
                app.post(Work::send(b"later"))?;
                let request = setup(s.read_request())?;
                setup(s.message(Opcode::Send))?;
                s.send(Segment::read_response(request.sink, DATA));
                same("first to complete", app.completion()?, Completion::Read(DATA.into()))?;
                same("next to complete", app.completion()?, Completion::Sent)
            }),
    ]
}

pub(super) fn errors() -> Vec<Spec> {
    vec![
        must(5040, "7.2", "rdmap/bad-version")
            .rule("A message of an unknown RDMAP version draws a Terminate.")
            .check(refused(&[RDMAP_VERSION], |s| Segment { rdmap_version: 2, ..s.due() })),
        must(5040, "7.2", "rdmap/reserved-opcode")
            .rule("A message with an unassigned opcode draws a Terminate.")
            .check(refused(&[OPCODE], |s| Segment { opcode: 0xf, ..s.due() })),
        must(5040, "5.3", "send/tagged")
            .rule("A Send in a tagged segment draws a Terminate.")
            .disruptive()
            .check(refused(ANY, |s| Segment {
                opcode: Opcode::Send as u8,
                ..Segment::write(s.region(), DATA)
            })),
        must(5040, "5.1", "write/untagged")
            .rule("A Write in an untagged segment draws a Terminate.")
            .disruptive()
            .check(refused(ANY, |s| Segment { opcode: Opcode::Write as u8, ..s.due() })),
        // On that queue it is an invalid Terminate, which RFC 5040 section 7.1 need not answer.
        must(5040, "5.3", "send/wrong-queue")
            .rule("A Send on the Terminate queue is not delivered.")
            .check(ignored(|s| Segment { queue: 2, ..s.due() })),
        must(5040, "5.2.1", "read/wrong-queue")
            .rule("A Read Request on the Terminate queue is not served.")
            .check(ignored(|_| Segment { queue: 2, ..read(NOWHERE, 0) })),
        must(5040, "5.3", "send/invalidate-unknown-stag")
            .rule("A Send with Invalidate for an STag that was never issued draws a Terminate.")
            .check(refused(INVALIDATE, |s| {
                Segment::send_invalidate(NOWHERE.stag, s.due().payload)
            })),
        must(5040, "7.2", "send/invalidate-twice")
            .rule("An STag that has been invalidated cannot be invalidated again.")
            .after("send/invalidate")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let send = Segment::send_invalidate(for_invalidation(&mut *app)?.0.stag, []);
                app.post_receive(0).and_then(|()| app.post_receive(0))?;
                s.send(send.clone());
                s.refused(send, INVALIDATE)
            }),
        must(5040, "7.2", "read/unknown-stag")
            .rule("A Read from an STag that was never issued draws a Terminate.")
            .check(refused(BAD_SOURCE, |_| read(NOWHERE, 20))),
        must(5040, "7.2", "read/before-start")
            .rule("A Read that starts one byte before its buffer draws a Terminate.")
            .after(ANSWERED)
            .check(refused(&[SOURCE_BOUNDS, SOURCE_WRAP], |s| read(moved(s.region(), -1), 20))),
        must(5040, "7.2", "read/across-end")
            .rule("A Read that starts inside its buffer and ends beyond it draws a Terminate.")
            .after(ANSWERED)
            .check(refused(&[SOURCE_BOUNDS], |s| read(s.region(), 1 << 16))),
        must(5040, "7.2", "read/largest-size")
            .rule("A size of 2^32-1 is checked like any other.")
            .after("read/across-end")
            .disruptive()
            .check(refused(&[SOURCE_BOUNDS], |s| read(moved(s.region(), 1), !0))),
        must(5040, "7.2", "read/offset-wraps")
            .rule("A Read whose TO and size wrap 64 bits draws a Terminate.")
            .after(ANSWERED)
            .disruptive()
            .check(refused(&[SOURCE_WRAP, SOURCE_BOUNDS], |s| {
                read(Address { offset: !7, ..s.region() }, 20)
            })),
        must(5040, "4.4", "read/request-too-short")
            .rule("A Read Request with less than its 28-byte header draws a Terminate.")
            .disruptive()
            .check(refused(ANY, |_| Segment::new(Opcode::ReadRequest, [0; ReadRequest::LEN - 4]))),
        must(5040, "4.2", "read/request-too-long")
            .rule("A Read Request that carries a payload draws a Terminate.")
            .disruptive()
            .check(refused(ANY, |_| Segment::new(Opcode::ReadRequest, [0; ReadRequest::LEN + 4]))),
        must(5040, "6.1", "read/ird-enforced")
            .rule("More Read Requests at once than the IRD draw a Terminate, or wait their turn.")
            .check(|t| {
                t.ulp.ird = Some(2);
                let (mut s, mut app) = t.app_with(|s| depths_of(s, 2, 2))?;
                let at = app.expose(&pattern(1 << 16), Access::READ)?;
                s.send_all(vec![read(at, 1 << 16); 8]);
                // Responses that were under way may come first.
                let mut answered = 0;
                while answered < 8 {
                    match s.next() {
                        Ok(it) if it.is(Opcode::ReadResponse) => answered += u32::from(it.last),
                        Ok(it) if it.is(Opcode::Terminate) => return Ok(()),
                        other => return fail("a Read Response or a Terminate", came(other)),
                    }
                }
                Ok(())
            }),
        must(5040, "5.2.2", "read/response-unknown-stag")
            .rule("A Read Response to an STag that was never issued draws a Terminate.")
            .only(Responder)
            .check(|t| {
                let (mut s, sink) = reading(t)?;
                let at = Address { stag: NOWHERE.stag, ..sink };
                s.refused(Segment::read_response(at, text()), BAD_SINK)
            }),
        must(5040, "5.2.2", "read/response-out-of-bounds")
            .rule("A Read Response aimed outside its sink draws a Terminate.")
            .only(Responder)
            .check(|t| {
                let (mut s, sink) = reading(t)?;
                s.refused(Segment::read_response(moved(sink, 1 << 20), text()), &[SINK_BOUNDS])
            }),
        must(5040, "5.2.2", "read/response-unasked")
            .rule("A Read Response that nothing asked for, to no valid STag, draws a Terminate.")
            .check(refused(ANY, |_| Segment::read_response(NOWHERE, DATA))),
    ]
}

/// rdma-core's rping opens its buffers to both Reads and Writes, but another need not.
fn if_open(t: &mut Trial<'_>, access: fn(&mut Session<'_>) -> Check) -> Check {
    let mut s = t.open()?;
    let outcome = access(&mut s);
    if s.ended_with(&[SOURCE_STAG, RIGHTS, SINK_STAG]) && t.application() == Application::Rping {
        return skip(
            SkipReason::ClosedBuffer,
            "the target's rping does not open its buffer that far",
        );
    }
    outcome
}

/// An rping server that waits for the response to its Read, and the sink of that Read.
fn reading<'a>(t: &mut Trial<'a>) -> Check<(Session<'a>, Address)> {
    let mut s = t.started(|_| Ok(()))?;
    setup(s.send_rtr())?;
    s.send(s.due());
    let sink = setup(s.asked_to_read())?;
    Ok((s, sink))
}

fn in_order(t: &mut Trial<'_>, messages: &[&[u8]]) -> Check {
    let (mut s, mut app) = t.app()?;
    messages.iter().try_for_each(|_| app.post_receive(32))?;
    s.send_all(messages.iter().map(Segment::send));
    let mut messages = messages.iter();
    messages.try_for_each(|&message| same("a message", &app.received()?[..], message))
}

fn invalidated(t: &mut Trial<'_>, opcode: Opcode) -> Check {
    let (mut s, mut app) = t.app()?;
    let (at, is_window) = for_invalidation(&mut *app)?;
    app.post_receive(DATA.len())?;
    s.send(Segment { stag: at.stag, ..Segment::new(opcode, DATA) });
    let received = app.received();
    if received.is_err() && !is_window && s.terminated(INVALIDATE).is_ok() {
        return skip(
            SkipReason::Verbs,
            "the device has no windows, and lets no region be invalidated",
        );
    }
    same("a message", &received?[..], DATA)?;
    s.refused(Segment::write(at, DATA), BAD_SINK)
}

/// Memory that is open to Writes, and whether it is a window. The verbs do not say that a peer can
/// invalidate anything else.
fn for_invalidation(app: &mut dyn App) -> Check<(Address, bool)> {
    Ok(match app.expose_window(DATA, Access::WRITE)? {
        Some(at) => (at, true),
        None => (app.expose(DATA, Access::WRITE)?, false),
    })
}
