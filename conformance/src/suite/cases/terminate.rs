//! The Terminate message, and the ways in which a stream ends (RFC 5040 sections 4.8, 5.4 and 6.2,
//! RFC 5041 section 6.2).

use super::{prelude::*, startup::BAD_CRC};
use crate::peer::Terminate;

const SENT: &str = "terminate/sent";
const HALF_CLOSE: &str = "use a stream that is half closed";

pub(super) fn terminates() -> Vec<Spec> {
    vec![
        must(5040, "5.4", SENT)
            .rule("A Terminate is one untagged message: the first of queue 2.")
            .check(|t| {
                let mut s = t.open()?;
                s.refused(bad_write(&s), ANY)?;
                let it = last(&s);
                same("queue and MSN", (it.queue, it.msn), (2, Some(1)))?;
                same("MO and L", (it.offset, it.last), (0, true))
            }),
        must(5040, "4.8", "terminate/layout")
            .rule("The layer is the first four bits of a Terminate, and M, D, R are bits 16 to 18.")
            .after(SENT)
            .check(|t| {
                let (s, terminate, _) = provoked(t, |_| Segment::send([1; 17]))?;
                let got = format!("{}: mirrored", hex::encode(&last(&s).payload[..4]));
                ensure(!terminate.mirrored, "bit fields in network order", got)
            }),
        must(5040, "4.8", "terminate/reserved-zero")
            .rule("The 13 reserved bits of a Terminate are sent as zero.")
            .after(SENT)
            .check(|t| {
                let (s, terminate, _) = provoked(t, bad_write)?;
                let payload = &last(&s).payload;
                let flags = if terminate.mirrored { payload[2].reverse_bits() } else { payload[2] };
                same("reserved bits", [flags & 0x1f, payload[3]], [0, 0])
            }),
        should(5040, "4.8", "terminate/quotes-tagged-header")
            .rule("A Terminate for a tagged segment quotes its DDP header.")
            .after(SENT)
            .check(|t| quotes_header(t, bad_write)),
        should(5040, "4.8", "terminate/quotes-untagged-header")
            .rule("A Terminate for an untagged segment quotes its DDP header.")
            .after(SENT)
            .check(|t| quotes_header(t, |_| Segment::send([1; 17]))),
        must(5040, "4.8", "terminate/segment-length")
            .rule("If the M bit is set, the length is that of the whole offending DDP segment.")
            .after(SENT)
            .check(|t| {
                let (_, terminate, sent) = provoked(t, bad_write)?;
                let Some(len) = terminate.segment_len else {
                    return require(false, "the target leaves the M bit clear");
                };
                same("length", len.into(), sent.emit().len())
            }),
        should(5040, "4.8", "terminate/quotes-read-request")
            .rule("A Terminate for a Read from a bad source quotes the Read Request header.")
            .after(SENT)
            .check(|t| {
                let (_, terminate, sent) = provoked(t, |_| read(NOWHERE, 20))?;
                same("the quote", terminate.read_request, sent.as_read_request())
            }),
        should(5040, "4.8", "terminate/quotes-nothing-unverified")
            .rule("A Terminate for an MPA error quotes no header.")
            .after("crc/error-terminates")
            .check(|t| {
                let mut s = t.open()?;
                s.send_flawed(s.due(), BAD_CRC);
                let it = setup(s.terminated(ANY))?;
                let bits = [it.ddp_header.is_some(), it.read_request.is_some()];
                same("D and R", bits, [false; 2])
            }),
        must(5040, "7.1", "terminate/first-error-only")
            .rule("Of two errors, the Terminate reports the first.")
            .after("tagged/unknown-stag")
            .check(|t| {
                let mut s = t.open()?;
                s.send_all([bad_write(&s), Segment { rdmap_version: 2, ..s.due() }]);
                s.terminated(BAD_SINK).map(drop)
            }),
        must(5040, "5.4", "terminate/is-last")
            .rule("Nothing is sent after a Terminate.")
            .after(SENT)
            .check(|t| {
                let (mut s, ..) = provoked(t, bad_write)?;
                s.send(read(NOWHERE, 0));
                let _ = s.peer.shutdown();
                s.any().map_or(Ok(()), |segment| fail("nothing more", segment))
            }),
        should(5040, "6.2.1", "terminate/then-fin")
            .rule("After a Terminate, TCP is closed gracefully, so that the Terminate arrives.")
            .after(SENT)
            .check(|t| {
                let mut s = t.open()?;
                s.send(bad_write(&s));
                // Not `terminated`, whose probe could lie unread and so cause a reset.
                setup(s.segment(Opcode::Terminate))?;
                match s.next() {
                    Err(Error::Closed) => Ok(()),
                    other => fail("a FIN", came(other)),
                }
            }),
        must(5040, "5.4", "terminate/reaches-ulp")
            .rule("A Terminate from the peer is handed to the ULP, and pending work fails.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post_receive(1)?;
                s.send(Segment::terminate(Terminate::new(TOO_LONG)));
                app.terminated()?.map_or(Ok(()), |it| same("the ULP to be told of", it, TOO_LONG))
            }),
        must(5040, "7", "terminate/ends-stream")
            .rule("An end that receives a Terminate tears the connection down.")
            .check(|t| {
                let mut s = t.open()?;
                s.send(Segment::terminate(Terminate::new(STREAM_BROKEN)));
                let _ = s.peer.shutdown();
                // It may go on sending until then.
                loop {
                    match s.next() {
                        Ok(_) => {}
                        Err(Error::Closed | Error::Reset) => return Ok(()),
                        Err(error) => return fail("a TCP close", error),
                    }
                }
            }),
        must(5040, "7.1", "terminate/on-local-error")
            .rule("An error of the target's own draws a Terminate whose quotes are absent or zero.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.abort()?;
                s.terminated(ANY)?;
                let quotes = last(&s).payload.get(6..).unwrap_or_default();
                ensure(quotes.iter().all(|&it| it == 0), "no quoted header", hex::encode(quotes))
            }),
    ]
}

pub(super) fn closes() -> Vec<Spec> {
    vec![
        should(5041, "6.2.1", "close/fin-answered")
            .rule("A graceful close between messages is no error, and is answered with a FIN.")
            .check(|t| {
                let mut s = t.open()?;
                let _ = s.peer.shutdown();
                match s.next() {
                    Err(Error::Closed) => Ok(()),
                    other => fail("a FIN", came(other)),
                }
            }),
        should(5041, "6.2.1", "close/sends-what-was-posted")
            .rule("A graceful close first sends all that the ULP has posted.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::send(&pattern(300_000)))?;
                app.shutdown()?;
                same("a Send of", s.message(Opcode::Send)?.payload, pattern(300_000))?;
                s.closed(s.options.timeout)
            }),
        should(5041, "6.2.1", "close/sends-after-peer-fin")
            .rule("After the peer's FIN, the other half of the stream still carries messages.")
            .check(|t| {
                t.beyond_verbs(HALF_CLOSE)?;
                let (mut s, mut app) = t.app()?;
                app.post_receive(1)?;
                let _ = s.peer.shutdown();
                setup(app.completion())?;
                app.post(Work::send(DATA))?;
                s.message(Opcode::Send).map(drop)
            }),
        should(5041, "6.2.1", "close/receives-after-own-fin")
            .rule("After its own FIN, an end goes on receiving.")
            .check(|t| {
                t.beyond_verbs(HALF_CLOSE)?;
                let (mut s, mut app) = t.app()?;
                app.post_receive(DATA.len())?;
                app.shutdown()?;
                setup(s.closed(s.options.timeout))?;
                s.send(Segment::send(DATA));
                same("a message", &app.received()?[..], DATA)
            }),
    ]
}

fn bad_write(_: &Session<'_>) -> Segment {
    Segment::write(NOWHERE, DATA)
}

fn last<'a>(s: &'a Session<'_>) -> &'a Segment {
    &s.seen.last().expect("a Terminate has come").1
}

/// Provokes a Terminate with any code, and gives it with the segment that drew it.
fn provoked<'a>(
    t: &mut Trial<'a>,
    fault: fn(&Session<'_>) -> Segment,
) -> Check<(Session<'a>, Terminate, Segment)> {
    let mut s = t.open()?;
    let segment = s.peer.number(fault(&s));
    s.send(segment.clone());
    let terminate = setup(s.terminated(ANY))?;
    Ok((s, terminate, segment))
}

fn quotes_header(t: &mut Trial<'_>, fault: fn(&Session<'_>) -> Segment) -> Check {
    let (_, terminate, sent) = provoked(t, fault)?;
    let header = Segment { payload: Vec::new(), ..sent }.emit();
    let quote = terminate.ddp_header.map_or("none".into(), |it| hex::encode(&*it));
    let header = hex::encode(header);
    ensure(quote == header, format!("the quote {header}"), quote)
}
