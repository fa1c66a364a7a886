//! What one peer must not be able to do to memory or to other streams (RFC 5042, RFC 5040
//! section 8.1.1).

use super::prelude::*;
use crate::peer::TerminateCode;

pub(super) fn cases() -> Vec<Spec> {
    vec![
        must(5042, "6.1.1", "security/write-from-other-stream")
            .rule("An STag that was issued on one connection cannot be written from another.")
            .only(Responder)
            .after("write/placed")
            .check(from_other_stream(BAD_SINK, |_, at| Segment::write(at, DATA))),
        must(5042, "6.1.1", "security/read-from-other-stream")
            .rule("An STag that was issued on one connection cannot be read from another.")
            .only(Responder)
            .after("read/answered")
            .check(from_other_stream(BAD_SOURCE, |_, at| read(at, 20))),
        must(5042, "6.4.5", "security/invalidate-from-other-stream")
            .rule("An STag that was issued on one connection cannot be invalidated from another.")
            .only(Responder)
            .after("read/answered")
            .check(from_other_stream(ANY, |s, at| {
                Segment::send_invalidate(at.stag, s.due().payload)
            })),
        must(5042, "6.2.1", "security/overrun-changes-nothing")
            .rule("A Write that would overrun its buffer is refused before any byte is placed.")
            .check(|t| untouched(t, Access::WRITE, &[SINK_BOUNDS], 1)),
        must(5040, "8.1.1", "security/write-needs-right")
            .rule("A buffer that is open only to Reads cannot be written.")
            .check(|t| untouched(t, Access::READ, CLOSED_SINK, 0)),
        must(5042, "6.3.5", "security/read-needs-right")
            .rule("A buffer that is open only to Writes cannot be read.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                s.refused(read(app.expose(DATA, Access::WRITE)?, 20), CLOSED_SOURCE)
            }),
        must(5042, "6.3.5", "security/empty-read-needs-no-right")
            .rule("An empty Read is allowed even on a buffer that is open only to Writes.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                s.read(app.expose(DATA, Access::WRITE)?, 0).map(drop)
            }),
        must(5042, "6.2.2", "security/write-after-revocation")
            .rule("Once an STag is revoked, even the rest of a Write that has begun is refused.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let at = app.expose(&[0; 20], Access::READ | Access::WRITE)?;
                let mut halves = Segment::write(at, DATA).split(10);
                s.send(halves.remove(0));
                setup(s.read(at, 1))?;
                app.revoke()?;
                s.refused(halves.remove(0), CLOSED_SINK)
            }),
        must(5042, "6.3.3", "security/read-after-revocation")
            .rule("Once an STag is revoked, its buffer cannot be read.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let at = app.expose(DATA, Access::READ)?;
                setup(s.read(at, 20))?;
                app.revoke()?;
                s.refused(read(at, 20), CLOSED_SOURCE)
            }),
        should(5040, "8.1.1", "security/stags-unpredictable")
            .rule("STags are spread over their whole range, which makes them hard to predict.")
            .check(|t| {
                let mut stags = [0; 5];
                for stag in &mut stags {
                    *stag = t.open()?.region().stag.0;
                }
                // Random STags lie this close three times in four about once in 10^10 runs.
                let near = stags.windows(2).filter(|it| it[0].abs_diff(it[1]) < 1 << 19);
                let got = format!("{stags:08x?} on five connections in a row");
                ensure(near.count() < 3, "STags spread over their range", got)
            }),
        must(5041, "6.2", "security/error-stays-on-its-stream")
            .rule("An error on one connection leaves the others alone.")
            .only(Responder)
            .check(|t| {
                let (mut bystander, mut s) = (t.open()?, t.open()?);
                s.send(Segment::write(NOWHERE, DATA));
                let _ = s.reaction();
                bystander.ping()
            }),
        should(5042, "6.4.2", "security/stalled-startup-blocks-nobody")
            .rule("A peer that stops inside its Request does not keep others from connecting.")
            .only(Responder)
            .check(|t| {
                let mut stalled = t.dial()?;
                let frame = stalled.frame();
                stalled.write(&frame[..10]);
                stalled.turn = None;
                t.carries_on(|_| Ok(()))
            }),
    ]
}

/// A segment that names another connection's buffer must be refused, and that buffer stay usable.
fn from_other_stream(
    codes: &'static [TerminateCode],
    segment: fn(&Session<'_>, Address) -> Segment,
) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let (mut owner, mut s) = (t.open()?, t.open()?);
        let at = owner.region();
        require(at.stag != s.region().stag, "each connection has STags of its own")?;
        let before = setup(owner.read(at, 20))?;
        s.refused(segment(&s, at), codes)?;
        same("the buffer to hold", owner.read(at, 20)?, before)
    }
}

/// A Write of as many bytes as a buffer has, `shift` bytes into it, must be refused and not placed.
fn untouched(t: &mut Trial<'_>, access: Access, codes: &[TerminateCode], shift: i64) -> Check {
    let (mut s, mut app) = t.app()?;
    let at = app.expose(&[0; 20], access)?;
    s.refused(Segment::write(moved(at, shift), DATA), codes)?;
    same("memory to hold", app.revoke()?, vec![0; 20])
}
