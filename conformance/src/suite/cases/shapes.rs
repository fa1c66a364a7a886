//! The few shapes that most cases have.

use crate::{
    peer::{Fpdu, Segment, TerminateCode},
    suite::{
        check::{Check, same, setup},
        session::Session,
        trial::Trial,
    },
};

/// The target must answer the segment with a Terminate that has one of `codes`.
pub(super) fn refused(
    codes: &'static [TerminateCode],
    segment: fn(&Session<'_>) -> Segment,
) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let mut s = t.open()?;
        s.refused(segment(&s), codes)
    }
}

/// The target must not act on the segment. It may send a Terminate, or just close.
pub(super) fn ignored(segment: fn(&Session<'_>) -> Segment) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let mut s = t.open()?;
        s.send(segment(&s));
        s.halted()
    }
}

/// The target must take these segments as the Send that it waits for.
pub(super) fn delivered(segments: fn(Segment) -> Vec<Segment>) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let mut s = t.open()?;
        s.send_all(segments(s.due()));
        s.answered()
    }
}

/// The target must take these segments as the Write that they are made from.
pub(super) fn placed(segments: fn(Segment) -> Vec<Segment>) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| write_and_read(&mut t.open()?, segments)
}

pub(super) fn write_and_read(s: &mut Session<'_>, segments: fn(Segment) -> Vec<Segment>) -> Check {
    s.send_all(segments(Segment::write(s.region(), DATA)));
    let found = s.read(s.region(), DATA.len() as u32)?;
    same("the buffer to hold", &found[..], DATA)
}

/// Everything that the target sends in two rounds of rping and a Read must pass `check`.
pub(super) fn always(check: fn(&Fpdu, &Segment) -> Check) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let readable = t.needs("read/answered").is_ok();
        let mut s = t.open()?;
        setup((0..3).try_for_each(|_| s.ping()))?;
        if readable {
            setup(s.read(s.region(), 20))?;
        }
        s.each(check)
    }
}

/// Bytes in which a shift or a swap shows.
pub(super) fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

/// Fits the smallest buffer of rping's.
pub(super) const DATA: &[u8] = b"twenty bytes of data";
