//! Atomics and Immediate Data (RFC 7306).

use super::{enhanced::depths_of, prelude::*};
use crate::peer::{Atomic, AtomicRequest, AtomicResponse, TerminateCode};

/// Nothing negotiates RFC 7306, so these two find out whether the target has it.
const SUPPORTED: &str = "atomic/unknown-stag";
const DELIVERED: &str = "immediate/delivered";

const NO_IMMEDIATE: &str = "the target has no Immediate Data";

pub(super) fn atomics() -> Vec<Spec> {
    vec![
        must(7306, "5.1.1", "atomic/fetch-add")
            .rule("FetchAdd adds in the target's byte order, and returns the old value.")
            .after(SUPPORTED)
            .check(computes(0x01ff, Atomic::fetch_add(1), 0x0200)),
        must(7306, "5.1.1", "atomic/fetch-add-wraps")
            .rule("A carry out of the top bit is lost.")
            .after(SUPPORTED)
            .check(computes(!0, Atomic::fetch_add(3), 2)),
        must(7306, "5.1.1", "atomic/fetch-add-masked")
            .rule("A bit of the Add Mask ends a field, and the carry out of it is lost.")
            .after(SUPPORTED)
            .check(computes(0x01ff, Atomic::FetchAdd { add: 0x0102, mask: 0x80 }, 0x0201)),
        must(7306, "5.1.2", "atomic/swap-on-match")
            .rule("CmpSwap stores the swap data if the compare data matches.")
            .after(SUPPORTED)
            .check(computes(5, Atomic::compare_swap(5, 9), 9)),
        must(7306, "5.1.2", "atomic/no-swap-on-mismatch")
            .rule("CmpSwap leaves memory alone if the compare data differs.")
            .after(SUPPORTED)
            .check(computes(5, Atomic::compare_swap(5 | 1 << 63, 9), 5)),
        must(7306, "5.1.2", "atomic/compare-masked")
            .rule("Only the bits of the Compare Mask are compared.")
            .after(SUPPORTED)
            .check(computes(0xab, masked_swap(0x0f, !0), 0xcd)),
        must(7306, "5.1.2", "atomic/swap-masked")
            .rule("Only the bits of the Swap Mask are replaced.")
            .after(SUPPORTED)
            .check(computes(0x1b, masked_swap(!0, 0xf0), 0xcb)),
        must(7306, "5.2.2", "atomic/response-format")
            .rule(
                "A response is on queue 3, with that queue's own MSN and the request's identifier.",
            )
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                s.send(add(app.expose(&[0; 8], Access::ATOMIC)?));
                let it = s.message(Opcode::AtomicResponse)?;
                same("queue and MSN", (it.queue, it.msn), (3, Some(1)))?;
                same("a response", &it.payload[..], &[0xfe, 0xed, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])
            }),
        must(7306, "5.2.1", "atomic/unused-fields-ignored")
            .rule(
                "The reserved bits of a request, and a FetchAdd's compare fields, are not checked.",
            )
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let mut request = add(app.expose(&[0; 8], Access::ATOMIC)?);
                request.payload[..4].copy_from_slice(&[0xff, 0xff, 0xff, 0xf0]);
                request.payload[36..].fill(0x55);
                s.send(request);
                original(&mut s).map(drop)
            }),
        must(7306, "5.4", "atomic/run-in-order")
            .rule("Atomics are run and answered in the order of their requests.")
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                s.require_ird(3)?;
                s.send_all(vec![add(app.expose(&[0; 8], Access::ATOMIC)?); 3]);
                (0..3).try_for_each(|count| same("the old value", original(&mut s)?, count))
            }),
        must(7306, "7", "atomic/after-earlier-read")
            .rule("An atomic is answered after the Reads that came before it.")
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                s.require_ird(2)?;
                let at = app.expose(&[0; 8], Access::ATOMIC | Access::READ)?;
                s.send_all([read(at, 8), add(at)]);
                s.response(8).and_then(|_| original(&mut s)).map(drop)
            }),
        must(7306, "8.2", "atomic/misaligned")
            .rule("An atomic on a misaligned address draws a Terminate and changes nothing.")
            .after(SUPPORTED)
            .check(denied(Access::ATOMIC, &[STREAM_BROKEN], |at| add(moved(at, 4)))),
        must(7306, "5.2.1", "atomic/unknown-operation")
            .rule("An atomic with an unassigned operation code is an error.")
            .after(SUPPORTED)
            .check(denied(Access::ATOMIC, ANY, |at| {
                let mut request = add(at);
                request.payload[3] = 7;
                request
            })),
        must(7306, "8", "atomic/out-of-bounds")
            .rule("An atomic beyond the end of its buffer draws a Terminate.")
            .after(SUPPORTED)
            .check(denied(Access::ATOMIC, ANY, |at| add(moved(at, 16)))),
        must(7306, "8", "atomic/no-right")
            .rule("An atomic on a buffer that is open only to Reads draws a Terminate.")
            .after(SUPPORTED)
            .check(denied(Access::READ, ANY, add)),
        must(7306, "8", SUPPORTED)
            .rule("An atomic on an STag that was never issued draws a Terminate.")
            .check(|t| {
                let mut s = t.open()?;
                s.send(add(NOWHERE));
                s.terminated(ANY)?;
                // The buffers of queue 1 need hold no more than a Read Request.
                require(!s.ended_with(&[OPCODE, TOO_LONG]), "the target has no atomics")
            }),
        must(7306, "5.2.1", "atomic/request-too-short")
            .rule("An Atomic Request with less than its 52-byte header draws a Terminate.")
            .after(SUPPORTED)
            .disruptive()
            .check(refused(ANY, |_| Segment::new(Opcode::AtomicRequest, [0; 36]))),
        must(7306, "5.2.1", "atomic/request-format")
            .rule("A FetchAdd is sent on queue 1, with compare data 0 and a compare mask of ones.")
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::Atomic(Atomic::fetch_add(0x0102), SINK))?;
                let it = s.message(Opcode::AtomicRequest)?;
                same("queue and length", (it.queue, it.payload.len()), (1, 52))?;
                same("operation code", &it.payload[..4], &[0; 4])?;
                let fields = [SINK.offset, 0x0102, 0, 0, !0].map(u64::to_be_bytes);
                same("TO and operands", &it.payload[12..], fields.as_flattened())
            }),
        must(7306, "5.2.2", "atomic/response-delivered")
            .rule("The old value in an Atomic Response reaches the ULP.")
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::Atomic(Atomic::fetch_add(1), SINK))?;
                let request = setup(s.message(Opcode::AtomicRequest))?;
                let id = AtomicRequest::parse(&request.payload).map_or(0, |it| it.id);
                s.send(Segment::atomic_response(AtomicResponse { id, original: 0x0102 }));
                same("a completion", app.completion()?, Completion::Fetched(0x0102))
            }),
        must(7306, "5.2", "atomic/counts-against-ord")
            .rule("Atomics share the limit on outstanding requests with Reads.")
            .after(SUPPORTED)
            .check(|t| {
                let (mut s, mut app) = t.app_with(|s| depths_of(s, 1, 1))?;
                app.post(Work::Read(1, SINK))?;
                app.post(Work::Atomic(Atomic::fetch_add(1), SINK))?;
                let request = setup(s.read_request())?;
                s.holds_back()?;
                s.send(Segment::read_response(request.sink, [7]));
                s.message(Opcode::AtomicRequest).map(drop)
            }),
        must(7306, "5.2.2", "atomic/response-unasked")
            .rule("An Atomic Response that nothing asked for draws a Terminate.")
            .after(SUPPORTED)
            .check(refused(ANY, |_| Segment::new(Opcode::AtomicResponse, [0; 12]))),
    ]
}

pub(super) fn immediates() -> Vec<Spec> {
    vec![
        must(7306, "6.3", DELIVERED)
            .rule("Immediate Data uses up a receive, and its 8 bytes reach the ULP.")
            .check(|t| immediate_delivered(t, Opcode::Immediate)),
        must(7306, "6.3", "immediate/solicited-delivered")
            .rule("Immediate Data with Solicited Event is delivered like any other.")
            .check(|t| immediate_delivered(t, Opcode::ImmediateSolicited)),
        must(7306, "6.3", "immediate/format")
            .rule("Immediate Data is sent as 8 bytes on queue 0, numbered with the Sends.")
            .after(DELIVERED)
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::send(DATA))?;
                app.post(Work::Immediate(u64::from_be_bytes(*VALUE)))?;
                setup(s.message(Opcode::Send))?;
                let it = s.message(Opcode::Immediate)?;
                same("queue and MSN", (it.queue, it.msn), (0, Some(2)))?;
                match t.application() {
                    Application::Agent if it.payload.len() == 8 => holds(&it.payload, &VALUE[4..]),
                    _ => same("the data", &it.payload[..], VALUE),
                }
            }),
        must(7306, "6.3", "immediate/too-short")
            .rule("Immediate Data of fewer than 8 bytes draws a Terminate.")
            .disruptive()
            .check(|t| immediate_refused(t, 4)),
        must(7306, "6.3", "immediate/too-long")
            .rule("Immediate Data of more than 8 bytes draws a Terminate.")
            .disruptive()
            .check(|t| immediate_refused(t, 16)),
    ]
}

const VALUE: &[u8; 8] = b"\x01\x02\x03\x04\x05\x06\x07\x08";

fn request(target: Address, atomic: Atomic) -> Segment {
    let id = 0xfeed_0000;
    Segment::atomic_request(AtomicRequest { id, target, atomic })
}

fn add(at: Address) -> Segment {
    request(at, Atomic::fetch_add(1))
}

fn masked_swap(compare_mask: u64, swap_mask: u64) -> Atomic {
    Atomic::CompareSwap { compare: 0x1b, compare_mask, swap: 0xcd, swap_mask }
}

/// The old value in the next Atomic Response.
fn original(s: &mut Session<'_>) -> Check<u64> {
    let message = s.message(Opcode::AtomicResponse)?;
    match AtomicResponse::parse(&message.payload) {
        Ok(response) => Ok(response.original),
        Err(_) => fail("an Atomic Response of 12 bytes", message),
    }
}

fn computes(before: u64, atomic: Atomic, after: u64) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let (mut s, mut app) = t.app()?;
        let at = app.expose(&before.to_ne_bytes(), Access::ATOMIC)?;
        s.send(request(at, atomic));
        same("the old value", original(&mut s)?, before)?;
        same("memory to hold", &app.revoke()?[..], &after.to_ne_bytes())
    }
}

/// The request, made for a buffer of 16 bytes, must draw a Terminate and leave the buffer alone.
fn denied(
    access: Access,
    codes: &'static [TerminateCode],
    request: fn(Address) -> Segment,
) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let (mut s, mut app) = t.app()?;
        let at = app.expose(&[0; 16], access)?;
        s.refused(request(at), codes)?;
        same("memory to hold", app.revoke()?, vec![0; 16])
    }
}

fn immediate_delivered(t: &mut Trial<'_>, opcode: Opcode) -> Check {
    let (mut s, mut app) = t.app()?;
    app.post_receive(8)?;
    s.send(Segment::new(opcode, VALUE));
    let _ = s.sync();
    require(!s.ended_with(&[OPCODE]), NO_IMMEDIATE)?;
    match app.completion()? {
        Completion::Immediate(half) if half.len() == 4 => holds(VALUE, &half),
        other => same("the data", other, Completion::Immediate(VALUE.into())),
    }
}

/// The verbs carry 4 bytes of immediate data, and nothing says which half of the 8 those are.
fn holds(whole: &[u8], half: &[u8]) -> Check {
    let got = format!("{} against {}", hex::encode(half), hex::encode(whole));
    ensure(whole.chunks(4).any(|it| it == half), "the data of the verbs in one half", got)
}

fn immediate_refused(t: &mut Trial<'_>, len: usize) -> Check {
    let mut s = t.open()?;
    s.refused(Segment::new(Opcode::Immediate, pattern(len)), ANY)?;
    require(!s.ended_with(&[OPCODE]), NO_IMMEDIATE)
}
