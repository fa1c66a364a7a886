//! FPDUs, CRCs and markers (RFC 5044 sections 3 to 6 and 8).

use iwarp_rdmap::mpa::{MARKER_INTERVAL, MAX_ULPDU};

use super::{
    prelude::*,
    startup::{BAD_CRC, client_server, set},
};
use crate::peer::{Fpdu, Marker, TerminateCode};

pub(super) fn fpdus() -> Vec<Spec> {
    vec![
        must(5044, "4.4", "crc/on-by-default")
            .rule("An end asks for CRCs, unless its administrator has told it not to.")
            .check(|t| {
                let s = t.started(|s| set(&mut s.ours.crc, false))?;
                same("C bit", s.theirs.crc, true)
            }),
        must(5044, "4.4", "crc/generated")
            .rule("When the peer asks for CRCs, every FPDU carries the CRC32C of its bytes.")
            .check(|t| {
                t.ulp.crc = Some(false);
                always(has_crc)(t)
            }),
        must(5044, "7.1.1", "crc/generated-when-own-wish")
            .rule("CRCs are on in both directions even if only the target asked for them.")
            .after("crc/on-by-default")
            .check(|t| t.open_with(|s| set(&mut s.ours.crc, false))?.each(has_crc)),
        must(5044, "6", "crc/checked").rule("An FPDU whose CRC is wrong is not delivered.").check(
            |t| {
                let mut s = t.open()?;
                s.send_flawed(s.due(), BAD_CRC);
                s.halted()
            },
        ),
        must(5044, "4.4", "crc/covers-payload")
            .rule("A flipped bit in the payload fails the CRC.")
            .after("crc/checked")
            .check(|t| corrupted(t, |s| s.due(), 13)),
        must(5044, "4.4", "crc/covers-pad")
            .rule("A flipped bit in the pad fails the CRC.")
            .after("write/placed")
            .check(|t| corrupted(t, |s| Segment::write(s.region(), b"x"), 5)),
        must(5044, "8", "crc/error-ends-delivery")
            .rule("After a CRC error no later FPDU is delivered, however sound.")
            .after("crc/checked")
            .check(|t| {
                let mut s = t.open()?;
                let mut bytes = s.peer.encode(Segment::write(NOWHERE, []), BAD_CRC);
                bytes.extend(s.peer.encode(s.due(), Flaws::default()));
                s.write(&bytes);
                s.halted()
            }),
        should(5040, "6.2.1", "crc/error-terminates")
            .rule("A CRC error is reported to the peer in a Terminate.")
            .after("crc/checked")
            .check(|t| {
                let mut s = t.open()?;
                s.send_flawed(s.due(), BAD_CRC);
                let reaction = s.reaction();
                reported(&s, reaction, CRC)
            }),
        must(5044, "6", "crc/checked-before-placement")
            .rule("No byte of an FPDU reaches the ULP's memory before its CRC has passed.")
            .check(|t| {
                let (mut s, mut app) = t.app()?;
                let at = app.expose(&[0; 20], Access::WRITE)?;
                s.send_flawed(Segment::write(at, DATA), BAD_CRC);
                let _ = s.reaction();
                same("memory to hold", app.revoke()?, vec![0; 20])
            }),
        must(5044, "4.4", "crc/off-not-checked")
            .rule("When neither end asks for CRCs, the CRC field may hold anything.")
            .check(|t| {
                t.ulp.crc = Some(false);
                let mut s = t.open_with(|s| set(&mut s.ours.crc, false))?;
                require(!s.theirs.crc, "the target insists on CRCs")?;
                let crc = 0xdead_beef;
                s.send_flawed(s.due(), Flaws { crc, ..BAD_CRC });
                s.answered()
            }),
        must(5044, "4.1", "fpdu/pad-zero")
            .rule("Pad bytes are sent as zero.")
            .after("write/placed")
            .check(|t| {
                let mut s = t.open()?;
                // Long before short, so that a sender that reuses a buffer shows what it held.
                s.send(Segment::write(s.region(), [0xff; 20]));
                for len in (1..=20).rev() {
                    setup(s.read(s.region(), len))?;
                }
                s.each(|fpdu, _| same("pad", &fpdu.pad[..], &[0; 3][..fpdu.pad.len()]))
            }),
        must(5044, "4.1", "fpdu/pad-ignored")
            .rule("The value of the pad is not checked.")
            .after("write/placed")
            .check(|t| padded(t, 0xa5)),
        must(5044, "4.1", "fpdu/pad-lengths")
            .rule("A pad of 0 to 3 bytes rounds each FPDU up to a multiple of four.")
            .after("write/placed")
            .check(|t| padded(t, 0)),
        must(5044, "5.1", "fpdu/split-in-length")
            .rule("TCP may cut an FPDU inside its length field.")
            .check(|t| split(t, 1)),
        must(5044, "5.1", "fpdu/split-in-header")
            .rule("TCP may cut an FPDU inside its DDP header.")
            .check(|t| split(t, 9)),
        must(5044, "6", "fpdu/split-in-crc")
            .rule("An FPDU is not passed on until the last byte of its CRC has come.")
            .check(|t| split(t, 39)),
        must(5044, "5.1", "fpdu/packed").rule("One TCP segment may hold many FPDUs.").check(
            delivered(|send| {
                let mut segments = vec![Segment::write(NOWHERE, []); 30];
                segments.push(send);
                segments
            }),
        ),
        must(5044, "3", "fpdu/length-limit").rule("No ULPDU is longer than 64,768 bytes.").check(
            |t| {
                let (mut s, mut app) = t.app()?;
                app.post(Work::Write(&pattern(200_000), SINK))?;
                setup(s.message(Opcode::Write))?;
                s.each(|Fpdu { ulpdu, .. }, _| {
                    ensure(ulpdu.len() <= MAX_ULPDU, "at most 64768 bytes", ulpdu.len())
                })
            },
        ),
        must(5044, "6", "fpdu/cut-off")
            .rule("An FPDU that the peer's FIN cuts short is not delivered.")
            .disruptive()
            .check(|t| {
                let mut s = t.open()?;
                let fpdu = s.peer.encode(s.due(), Flaws::default());
                s.write(&fpdu[..fpdu.len() - 2]);
                let _ = s.peer.shutdown();
                s.halted()
            }),
    ]
}

pub(super) fn markers() -> Vec<Spec> {
    vec![
        must(5044, "7.1.1", "markers/none-unasked")
            .rule("A peer that did not ask for markers gets none.")
            .check(|t| {
                t.ulp.markers = Some(true);
                let mut s = t.started(|_| Ok(()))?;
                let first = first_word(&mut s)?;
                ensure(first != [0; 4], "the length of an FPDU", "a marker")
            }),
        must(5044, "4.3", "markers/generated")
            .rule("Every sender can generate markers, and opens with one when the peer asks.")
            .check(|t| {
                let mut s = t.dial()?;
                s.ours.markers = true;
                s.start()?;
                same("the stream to open with", first_word(&mut s)?, [0; 4])
            }),
        must(5044, "4.3", "markers/point-at-length")
            .rule("A marker comes every 512 bytes, and points back at its FPDU's length field.")
            .after("markers/generated")
            .check(marked(-12, |_, it| same("FPDUPTR", it.value & 0xffff, it.due))),
        must(5044, "4.2", "markers/reserved-zero")
            .rule("The first half of a marker is sent as zero.")
            .after("markers/point-at-length")
            .check(marked(-12, |_, it| same("reserved half", it.value >> 16, 0))),
        must(5044, "4.3", "markers/in-crc")
            .rule("The CRC of an FPDU covers the markers in it.")
            .after("markers/point-at-length")
            .check(marked(-12, |fpdu, _| {
                ensure(fpdu.crc_matches, "a CRC over the marker too", "another")
            })),
        must(5044, "4.3", "markers/between-fpdus")
            .rule("A marker between two FPDUs is zero, and counts in the CRC of the second.")
            .after("markers/in-crc")
            .check(marked(0, is_sound)),
        must(5044, "4.4", "markers/before-crc")
            .rule("A marker between the pad and the CRC belongs to that FPDU.")
            .after("markers/in-crc")
            .check(marked(4, is_sound)),
        must(5044, "4.3", "markers/many-in-one-fpdu")
            .rule("All markers of a long FPDU point at its length field, not at a leading marker.")
            .after("markers/generated")
            .check(|t| {
                t.ulp.rtr = Some(RtrSet::empty());
                let (mut s, mut app) = t.dial_app()?;
                s.ours.markers = true;
                // Without an RTR, the long FPDU is the target's first, and so has a leading marker.
                if s.role == Responder {
                    client_server(&mut s)?;
                }
                setup(s.start().and_then(|()| s.exchange_rtr()))?;
                if s.role == Responder {
                    s.send(Segment::write(NOWHERE, []));
                }
                app.post(Work::send(&pattern(3000)))?;
                let send = s.message(Opcode::Send)?;
                s.each(|fpdu, _| fpdu.markers.iter().try_for_each(|it| is_sound(fpdu, it)))?;
                same("a Send of", send.payload, pattern(3000))
            }),
        must(5044, "4.3", "markers/removed")
            .rule("An end that asked for markers takes them out, wherever in an FPDU they fall.")
            .after("write/placed")
            .check(|t| unmarked(t, 0)),
        must(5044, "4.2", "markers/reserved-ignored")
            .rule("The first half of a marker is not checked.")
            .after("markers/removed")
            .check(|t| unmarked(t, 0xffff_0000)),
        must(5044, "4.2", "markers/low-bits-ignored")
            .rule("The two low bits of a marker's pointer are read as zero.")
            .after("markers/removed")
            .check(|t| unmarked(t, 3)),
        should(5044, "8", "markers/mismatch-terminates")
            .rule("A marker that disagrees with the length fields is reported as such, or goes unchecked.")
            .after("markers/removed")
            .disruptive()
            .check(|t| {
                t.ulp.markers = Some(true);
                let mut s = t.open()?;
                let flaws = Flaws { marker: 8, ..Flaws::default() };
                for _ in 0..30 {
                    s.send_flawed(Segment::write(NOWHERE, []), flaws);
                }
                match s.reaction() {
    // The check is optional for segments that come in order.
    Ok(response) if response.is(Opcode::ReadResponse) => s.ping(),
    reaction => reported(&s, reaction, MARKER),
}
            }),
    ]
}

/// Checks the Terminate for an MPA error. RFC 5044 section 8 lets a receiver drop the TCP segment
/// instead, and then nothing more gets through.
fn reported(s: &Session<'_>, reaction: Result<Segment, Error>, code: TerminateCode) -> Check {
    let silent = matches!(reaction, Err(Error::TimedOut(_)));
    require(!silent, "the target drops a corrupt segment in silence")?;
    s.is_terminate(reaction, &[code]).map(drop)
}

fn has_crc(fpdu: &Fpdu, segment: &Segment) -> Check {
    ensure(fpdu.crc_matches, "a right CRC", format!("a wrong one on {segment}"))
}

fn is_sound(fpdu: &Fpdu, marker: &Marker) -> Check {
    same("marker", marker.value, marker.due)?;
    ensure(fpdu.crc_matches, "a CRC over the marker too", "another")
}

/// Sends a segment with a bit flipped, `back` bytes from the end of its FPDU.
fn corrupted(t: &mut Trial<'_>, segment: fn(&Session<'_>) -> Segment, back: usize) -> Check {
    let mut s = t.open()?;
    let mut fpdu = s.peer.encode(segment(&s), Flaws::default());
    let at = fpdu.len() - back;
    fpdu[at] ^= 0x60;
    s.write(&fpdu);
    s.halted()
}

/// Writes pieces of 1 to 4 bytes, padded with `pad`, and reads them back.
fn padded(t: &mut Trial<'_>, pad: u8) -> Check {
    let mut s = t.open()?;
    let flaws = Flaws { pad, ..Flaws::default() };
    for piece in [0..1, 1..3, 3..6, 6..10] {
        let at = moved(s.region(), piece.start as i64);
        s.send_flawed(Segment::write(at, &DATA[piece]), flaws);
    }
    same("the buffer to hold", &s.read(s.region(), 10)?[..], &DATA[..10])
}

fn split(t: &mut Trial<'_>, cut: usize) -> Check {
    let mut s = t.open()?;
    let fpdu = s.peer.encode(s.due(), Flaws::default());
    s.write(&fpdu[..cut]);
    s.quiet("the FPDU is whole")?;
    s.write(&fpdu[cut..]);
    s.answered()
}

/// The first four bytes that the target sends in full operation.
fn first_word(s: &mut Session<'_>) -> Check<[u8; 4]> {
    if s.role == Responder {
        match s.rtr() {
            Some(_) => s.send(read(NOWHERE, 0)),
            None => s.send(s.due()),
        }
    }
    match s
        .patiently(s.options.timeout, |peer| peer.peek().map(|bytes| bytes.first_chunk().copied()))
    {
        Ok(Some(word)) => Ok(word),
        Ok(None) => Err(Stop::Inconclusive("under four bytes came at first".into())),
        Err(error) => fail("full operation, with markers as asked for", error),
    }
}

/// Asks for markers, and reads from the target until a Read Response ends `beyond` bytes past the
/// place of a marker, and once more. Each marker must pass `check`.
fn marked(beyond: isize, check: fn(&Fpdu, &Marker) -> Check) -> impl Fn(&mut Trial<'_>) -> Check {
    /// The length field, the DDP header and the CRC of a Read Response.
    const OVERHEAD: usize = 20;
    move |t| {
        t.needs("read/answered")?;
        let mut s = t.open_with(|s| set(&mut s.ours.markers, true))?;
        let end = MARKER_INTERVAL.saturating_add_signed(beyond);
        while s.peer.received() <= MARKER_INTERVAL {
            let len = match end.saturating_sub(s.peer.received()) {
                gap @ 24..=44 => gap - OVERHEAD,
                ..72 => 4,
                _ => 24,
            };
            s.read(s.region(), len as u32)?;
        }
        s.each(|fpdu, _| fpdu.markers.iter().try_for_each(|it| check(fpdu, it)))
    }
}

/// Writes to a target that wants markers, with `marker` flipped in each, until one has fallen on
/// every word of an FPDU.
fn unmarked(t: &mut Trial<'_>, marker: u32) -> Check {
    t.ulp.markers = Some(true);
    let mut s = t.open()?;
    s.require_markers()?;
    let flaws = Flaws { marker, ..Flaws::default() };
    // Each FPDU is 10 words long, and there are 127 from one marker to the next.
    for _ in 0..128 {
        s.send_flawed(Segment::write(s.region(), DATA), flaws);
    }
    same("the buffer to hold", &s.read(s.region(), 20)?[..], DATA)
}
