//! Enhanced startup: IRD, ORD and the RTR (RFC 6581).

use iwarp_rdmap::mpa::{NO_NEGOTIATION, Rtr};

use super::{
    prelude::*,
    startup::{client_server, garbled, revision_1, set},
};
use crate::{peer::Enhanced, suite::session::UNENHANCED};

const SPOKEN: &str = "enhanced/spoken";

pub(super) fn depths() -> Vec<Spec> {
    vec![
        must(6581, "10", SPOKEN)
            .rule("An enhanced frame has revision 2 and the S bit, and is answered in kind.")
            .check(|t| {
                let mut s = t.dial()?;
let started = s.our_word().map(drop).and_then(|()| s.start());
let stray = s.theirs.reserved & 0x10 != 0;
ensure(!stray, "revision 2 with the S bit", "revision 1")?;
started?;
// RFC 5044 alone lets a responder answer in its own revision.
require(s.theirs.revision != 1, UNENHANCED)?;
                s.their_word().map(drop)
            }),
        must(6581, "6", "enhanced/revision-1-accepted")
            .rule("A responder goes on accepting revision 1, and answers in it.")
            .only(Responder)
            .check(|t| {
                let mut s = t.dial()?;
                revision_1(&mut s).and_then(|()| s.start())?;
                same("revision", s.theirs.revision, 1)
            }),
        must(6581, "10", "enhanced/plain-answered-plain")
            .rule("A revision 2 Request without the S bit gets a Reply without it.")
            .only(Responder)
            .after(SPOKEN)
            .check(|t| {
                let mut s = t.dial()?;
                s.ours.enhanced = None;
                s.start()?;
                same("S bit", s.theirs.enhanced.is_some(), false)
            }),
        must(6581, "6", "enhanced/word-missing")
            .rule("A frame with the S bit and under 4 bytes of private data is malformed.")
            .after(SPOKEN)
            .disruptive()
            .check(garbled(|frame| {
                frame.truncate(22);
                frame[19] = 2;
            })),
        must(6581, "9.1", "enhanced/ord-within-ird")
            .rule("A responder's ORD is at most the initiator's IRD.")
            .only(Responder)
            .after(SPOKEN)
            .check(|t| {
                let ord = answer(t, 2, 8)?.ord;
                ensure(ord <= 2, "an ORD of at most 2", ord)
            }),
        must(6581, "9.1", "enhanced/ord-zero")
            .rule("An IRD of 0 is a real limit, and is answered with an ORD of 0.")
            .only(Responder)
            .after("enhanced/ord-within-ird")
            .check(|t| same("ORD", answer(t, 0, 8)?.ord, 0)),
        must(6581, "9.1", "enhanced/no-negotiation")
            .rule("An IRD and ORD of 0x3FFF leave both to the ULP, and are answered with 0x3FFF.")
            .only(Responder)
            .after(SPOKEN)
            .check(|t| {
                let Enhanced { ird, ord, .. } = answer(t, NO_NEGOTIATION, NO_NEGOTIATION)?;
                same("IRD and ORD", [ird, ord], [NO_NEGOTIATION; 2])
            }),
        must(6581, "9.1", "enhanced/no-negotiation-of-ird")
            .rule("An IRD of 0x3FFF alone is answered with an ORD of 0x3FFF.")
            .only(Responder)
            .after("enhanced/no-negotiation")
            .check(|t| same("ORD", answer(t, NO_NEGOTIATION, 8)?.ord, NO_NEGOTIATION)),
        must(6581, "9.1", "enhanced/no-negotiation-of-ord")
            .rule("An ORD of 0x3FFF alone is answered with an IRD of 0x3FFF.")
            .only(Responder)
            .after("enhanced/no-negotiation")
            .check(|t| same("IRD", answer(t, 8, NO_NEGOTIATION)?.ird, NO_NEGOTIATION)),
        must(6581, "9.1", "enhanced/no-negotiation-accepted")
            .rule("An initiator leaves its IRD and ORD alone when the Reply says 0x3FFF.")
            .only(Initiator)
            .after(SPOKEN)
            .check(|t| t.carries_on(|s| depths_of(s, NO_NEGOTIATION, NO_NEGOTIATION))),
        must(6581, "9.1", "enhanced/insufficient-ird")
            .rule("An initiator carries on after the highest ORD, or says in a Terminate that it cannot.")
            .only(Initiator)
            .after(SPOKEN)
            .check(|t| {
                let mut s = t.started(|s| depths_of(s, 1, NO_NEGOTIATION - 1))?;
                let carried_on = s.begin().and_then(|()| s.ping());
match s.last_terminate() {
    Some(it) => ensure(it.code == IRD, format!("full operation, or Terminate {IRD}"), it),
    None => carried_on,
}
            }),
        must(6581, "9.1", "enhanced/ird-raised")
            .rule("An initiator raises its IRD to the Reply's ORD, if it can.")
            .only(Initiator)
            .check(|t| {
                t.ulp.ird = Some(1);
                let (mut s, mut app) = t.dial_app()?;
                setup(depths_of(&mut s, 1, 4).and_then(|()| s.start()))?;
                let served = setup(t.first_fpdu(&mut s, &mut *app)).and_then(|()| {
                    s.send_all(vec![read(app.expose(DATA, Access::READ)?, 1); 4]);
                    (0..4).try_for_each(|_| s.response(1).map(drop))
                });
                if served.is_err() && s.seen.is_empty() {
                    // The ULP heard of the failure before the suite had read the Terminate.
                    let _ = s.any();
                }
                require(!s.ended_with(&[IRD]), "the target cannot raise its IRD")?;
                served
            }),
        must(6581, "9.1", "enhanced/ord-obeyed")
            .rule("No more Reads are outstanding than the peer's IRD. The rest wait their turn.")
            .check(|t| {
                // A target may keep its ORD below any higher IRD.
                let (mut s, mut app) = t.app_with(|s| depths_of(s, 1, 1))?;
                (0..2).try_for_each(|_| app.post(Work::Read(1, SINK)))?;
                let first = setup(s.read_request())?;
                s.holds_back()?;
 s.send(Segment::read_response(first.sink, [7]));
                s.read_request().map(drop)
            }),
        must(6581, "9.1", "enhanced/depths-reach-ulp")
            .rule("The ULP is told the IRD and ORD that the peer sent.")
            .check(|t| {
                let (_s, mut app) = t.app_with(|s| depths_of(s, 5, 3))?;
                let word = app.peer_frame()?.enhanced;
                let depths = word.map(|it| [it.ird, it.ord]);
                // Drivers differ on which member of an event holds which, and no RFC says.
                if t.application() == Application::Agent && depths == Some([3, 5]) {
                    return Ok(());
                }
                same("IRD and ORD", depths, Some([5, 3]))
            }),
    ]
}

pub(super) fn rtr() -> Vec<Spec> {
    vec![
        must(6581, "9.2", "rtr/peer-to-peer-echoed")
            .rule("A Request with flag A gets a Reply with flag A.")
            .only(Responder)
            .after(SPOKEN)
            .check(|t| same("flag A", offer(t, RtrSet::READ)?.their_word()?.peer_to_peer, true)),
        must(6581, "9.2", "rtr/client-server-echoed")
            .rule("A Request without flag A is accepted by a Reply without it.")
            .only(Responder)
            .after(SPOKEN)
            .check(|t| {
                let mut s = t.dial()?;
                client_server(&mut s).and_then(|()| s.start())?;
                same("flag A", s.their_word()?.peer_to_peer, false)?;
                s.begin()
            }),
        must(6581, "9.2", "rtr/flags-zero-without-a")
            .rule("Without flag A, flags B, C and D are sent as zero.")
            .after(SPOKEN)
            .check(|t| {
                t.ulp.rtr = Some(RtrSet::empty());
                let word = setup(t.started(stray_flags)?.their_word())?;
                require(!word.peer_to_peer, "the target sets flag A")?;
                same("flags B, C and D", word.rtr.bits(), 0)
            }),
        must(6581, "9.2", "rtr/flags-ignored-without-a")
            .rule("Without flag A, the peer's flags B, C and D mean nothing.")
            .after(SPOKEN)
            .check(|t| {
                t.ulp.rtr = Some(RtrSet::empty());
                t.carries_on(stray_flags)
            }),
        must(6581, "9.2", "rtr/one-of-many-chosen")
            .rule("A responder that is offered every RTR type names at least one.")
            .only(Responder)
            .after("rtr/peer-to-peer-echoed")
            .check(|t| names_a_type(&offer(t, RtrSet::all())?)),
        must(6581, "9.2", "rtr/counter-offer")
            .rule("A responder that is offered no type it supports names one that it does.")
            .only(Responder)
            .after("rtr/peer-to-peer-echoed")
            .check(|t| names_a_type(&offer(t, RtrSet::empty())?)),
        must(6581, "9.2", "rtr/send-taken")
            .rule("A Send RTR uses up MSN 1, and the ULP never sees it.")
            .only(Responder)
            .after("rtr/peer-to-peer-echoed")
            .check(|t| taken(t, Rtr::Send)),
        must(6581, "9.2", "rtr/write-taken")
            .rule("A Write RTR opens the connection, and the ULP never sees it.")
            .only(Responder)
            .after("rtr/peer-to-peer-echoed")
            .check(|t| taken(t, Rtr::Write)),
        must(6581, "9.2", "rtr/read-taken")
            .rule("A Read RTR is answered, and the ULP never sees it.")
            .only(Responder)
            .after("rtr/peer-to-peer-echoed")
            .check(|t| taken(t, Rtr::Read)),
        must(6581, "9.1", "rtr/read-with-ord-zero")
            .rule("A responder that raises its IRD for the Read RTR answers it, though ORD 0 was asked.")
            .only(Responder)
            .after("rtr/read-taken")
            .disruptive()
            .check(|t| {
                let mut s =
                    t.started(|s| s.offer(RtrSet::READ).and_then(|()| depths_of(s, 8, 0)))?;
                require(s.rtr().is_some(), "the target picks another type")?;
                s.require_ird(1)?;
s.send_rtr()
            }),
        must(6581, "9.2", "rtr/types-offered")
            .rule("An initiator that sets flag A offers at least one RTR type.")
            .only(Initiator)
            .after(SPOKEN)
            .check(|t| {
                let s = t.started(|_| Ok(()))?;
                require(s.their_word()?.peer_to_peer, "the target does not set flag A")?;
                names_a_type(&s)
            }),
        must(6581, "5", "rtr/send-comes-first")
            .rule("If the Reply names the Send RTR, the first FPDU is an empty Send.")
            .only(Initiator)
            .after("rtr/types-offered")
            .check(|t| comes_first(t, Rtr::Send, Opcode::Send)),
        must(6581, "5", "rtr/write-comes-first")
            .rule("If the Reply names the Write RTR, the first FPDU is an empty Write.")
            .only(Initiator)
            .after("rtr/types-offered")
            .check(|t| comes_first(t, Rtr::Write, Opcode::Write)),
        must(6581, "5", "rtr/read-comes-first")
            .rule("If the Reply names the Read RTR, the first FPDU asks for an empty Read.")
            .only(Initiator)
            .after("rtr/types-offered")
            .check(|t| comes_first(t, Rtr::Read, Opcode::ReadRequest)),
        must(6581, "9.2", "rtr/several-in-reply")
            .rule("A Reply may name more types than were offered, and the initiator picks one.")
            .only(Initiator)
            .after("rtr/types-offered")
            .check(|t| {
t.ulp.rtr = Some(RtrSet::SEND | RtrSet::READ);
t.carries_on(|s| set(&mut s.our_word()?.rtr, RtrSet::all()))
}),
        must(6581, "9.2", "rtr/no-match-terminates")
            .rule("An initiator that can send none of the Reply's types sends a Terminate.")
            .only(Initiator)
            .after("rtr/types-offered")
            .check(|t| {
                let mut s = t.started(|s| {
                    let others = s.their_word()?.rtr.complement();
                    require(!others.is_empty(), "the target offers every type")?;
                    set(&mut s.our_word()?.rtr, others)
                })?;
                s.terminated(&[RTR]).map(drop)
            }),
    ]
}

pub(super) fn depths_of(s: &mut Session<'_>, ird: u16, ord: u16) -> Check {
    let word = s.our_word()?;
    (word.ird, word.ord) = (ird, ord);
    Ok(())
}

/// What a responder answers to this IRD and ORD.
fn answer(t: &mut Trial<'_>, ird: u16, ord: u16) -> Check<Enhanced> {
    let mut s = t.dial()?;
    depths_of(&mut s, ird, ord)?;
    let started = s.start();
    require(!s.is_rejected(), "the target rejects these depths")?;
    started.and_then(|()| s.their_word())
}

/// A responder that has been offered these RTR types.
fn offer<'a>(t: &mut Trial<'a>, types: RtrSet) -> Check<Session<'a>> {
    let mut s = t.dial()?;
    s.offer(types)?;
    s.start().map(|()| s)
}

fn stray_flags(s: &mut Session<'_>) -> Check {
    let asked = s.role == Initiator && s.their_word()?.peer_to_peer;
    require(!asked, "the target sets flag A")?;
    client_server(s)?;
    set(&mut s.our_word()?.rtr, RtrSet::all())
}

fn names_a_type(s: &Session<'_>) -> Check {
    ensure(!s.their_word()?.rtr.is_empty(), "flag B, C or D", "none")
}

fn taken(t: &mut Trial<'_>, rtr: Rtr) -> Check {
    let mut s = setup(offer(t, rtr.into()))?;
    require(s.rtr() == Some(rtr), "the target does not take this type")?;
    s.begin()
}

fn comes_first(t: &mut Trial<'_>, rtr: Rtr, opcode: Opcode) -> Check {
    t.ulp.rtr = Some(RtrSet::all());
    let mut s = t.started(|s| {
        let offered = s.their_word()?.rtr.contains(rtr.into());
        require(offered, "the target does not offer this type")?;
        set(&mut s.our_word()?.rtr, rtr.into())
    })?;
    let first = s.any();
    let is_rtr = |it: &Segment| {
        let len = it.as_read_request().map(|request| request.len as usize);
        it.is(opcode) && it.last && len.unwrap_or(it.payload.len()) == 0
    };
    ensure(first.as_ref().is_ok_and(is_rtr), format!("the {rtr} RTR"), came(first))
}
