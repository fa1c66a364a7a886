//! The table of cases, a file for each group, and the few shapes that most of them have.

mod ddp;
mod enhanced;
mod extensions;
mod framing;
mod rdmap;
mod security;
mod startup;
mod terminate;

use iwarp::RemoteBuffer;

use super::{
    case::Spec,
    check::{Check, same, setup},
    exchange::remote,
    session::{SINK, Session},
    trial::Trial,
};
use crate::peer::{Fpdu, Segment, TerminateCode};

pub(super) fn all() -> Vec<Spec> {
    let groups = [
        startup::frames(),
        startup::early(),
        framing::fpdus(),
        framing::markers(),
        enhanced::depths(),
        enhanced::rtr(),
        rdmap::operations(),
        ddp::untagged(),
        ddp::tagged(),
        rdmap::errors(),
        terminate::terminates(),
        terminate::closes(),
        extensions::atomics(),
        extensions::immediates(),
        security::cases(),
    ];
    groups.into_iter().flatten().collect()
}

/// The target must answer the segment with a Terminate that has one of `codes`.
fn refused(
    codes: &'static [TerminateCode],
    segment: fn(&Session<'_>) -> Segment,
) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let mut s = t.open()?;
        s.refused(segment(&s), codes)
    }
}

/// The target must take these segments as the Send that it waits for.
fn delivered(segments: fn(Segment) -> Vec<Segment>) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| {
        let mut s = t.open()?;
        s.send_all(segments(s.due()));
        s.answered()
    }
}

/// The target must take these segments as the Write that they are made from.
fn placed(segments: fn(Segment) -> Vec<Segment>) -> impl Fn(&mut Trial<'_>) -> Check {
    move |t| write_and_read(&mut t.open()?, segments)
}

fn write_and_read(s: &mut Session<'_>, segments: fn(Segment) -> Vec<Segment>) -> Check {
    s.send_all(segments(Segment::write(s.region(), DATA)));
    let found = s.read(s.region(), DATA.len() as u32)?;
    same("the buffer to hold", &found[..], DATA)
}

/// Everything that the target sends in two rounds of rping and a Read must pass `check`.
fn always(check: fn(&Fpdu, &Segment) -> Check) -> impl Fn(&mut Trial<'_>) -> Check {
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
fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

/// What our own stack is told to aim at.
const REMOTE: RemoteBuffer = remote(SINK, u32::MAX);

/// Fits the smallest buffer of rping's.
const DATA: &[u8] = b"twenty bytes of data";

/// The Terminate codes of RFC 5040 section 4.8, RFC 5041 section 7.2, RFC 5044 section 8 and
/// RFC 6581 section 8.
mod code {
    use crate::peer::TerminateCode as Code;

    pub(super) const SOURCE_STAG: Code = Code::new(0, 1, 0);
    pub(super) const SOURCE_BOUNDS: Code = Code::new(0, 1, 1);
    pub(super) const RIGHTS: Code = Code::new(0, 1, 2);
    pub(super) const SOURCE_STREAM: Code = Code::new(0, 1, 3);
    pub(super) const SOURCE_WRAP: Code = Code::new(0, 1, 4);
    /// Figure 9 lists it under two types.
    pub(super) const INVALIDATE: &[Code] = &[Code::new(0, 1, 9), Code::new(0, 2, 9)];
    pub(super) const RDMAP_VERSION: Code = Code::new(0, 2, 5);
    pub(super) const OPCODE: Code = Code::new(0, 2, 6);
    pub(super) const STREAM_BROKEN: Code = Code::new(0, 2, 7);
    pub(super) const SINK_STAG: Code = Code::new(1, 1, 0);
    pub(super) const SINK_BOUNDS: Code = Code::new(1, 1, 1);
    pub(super) const SINK_STREAM: Code = Code::new(1, 1, 2);
    pub(super) const SINK_WRAP: Code = Code::new(1, 1, 3);
    pub(super) const TAGGED_VERSION: Code = Code::new(1, 1, 4);
    pub(super) const QUEUE: Code = Code::new(1, 2, 1);
    pub(super) const NO_BUFFER: Code = Code::new(1, 2, 2);
    pub(super) const MSN: Code = Code::new(1, 2, 3);
    pub(super) const OFFSET: Code = Code::new(1, 2, 4);
    pub(super) const TOO_LONG: Code = Code::new(1, 2, 5);
    pub(super) const UNTAGGED_VERSION: Code = Code::new(1, 2, 6);
    pub(super) const CRC: Code = Code::new(2, 0, 2);
    pub(super) const MARKER: Code = Code::new(2, 0, 3);
    pub(super) const IRD: Code = Code::new(2, 0, 6);
    pub(super) const RTR: Code = Code::new(2, 0, 7);

    /// An STag that was never issued here may belong to another stream.
    pub(super) const BAD_SINK: &[Code] = &[SINK_STAG, SINK_STREAM];
    pub(super) const BAD_SOURCE: &[Code] = &[SOURCE_STAG, SOURCE_STREAM];
    /// For a fault to which the RFCs give no code.
    pub(super) const ANY: &[Code] = &[];
}

/// What each file of cases uses.
mod prelude {
    pub(super) use iwarp::{Access, Work};

    pub(super) use super::{DATA, REMOTE, always, code::*, delivered, pattern, placed, refused};
    pub(super) use crate::{
        peer::{Address, Error, Flaws, Opcode, RtrSet, Segment, Stag},
        suite::{
            Role::{Initiator, Responder},
            case::{Spec, must, should},
            check::{Check, Stop, ensure, fail, require, same, setup},
            session::{NOWHERE, SINK, Session, came, moved, read},
            trial::Trial,
        },
    };
}
