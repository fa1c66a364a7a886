//! The Terminate codes of RFC 5040 section 4.8, RFC 5041 section 7.2, RFC 5044 section 8 and
//! RFC 6581 section 8.

use crate::peer::TerminateCode as Code;

pub(super) const SOURCE_STAG: Code = Code::new(0, 1, 0);
pub(super) const SOURCE_BOUNDS: Code = Code::new(0, 1, 1);
pub(super) const RIGHTS: Code = Code::new(0, 1, 2);
pub(super) const SOURCE_STREAM: Code = Code::new(0, 1, 3);
pub(super) const SOURCE_WRAP: Code = Code::new(0, 1, 4);
/// Section 5.3 asks for code 09, which Figure 9 lists under two types. Section 7.2 has the STag
/// checked like a source.
pub(super) const INVALIDATE: &[Code] =
    &[Code::new(0, 1, 9), Code::new(0, 2, 9), SOURCE_STAG, SOURCE_STREAM];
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
/// An MSN outside the range of the posted buffers has no buffer either, so two checks fail.
pub(super) const BAD_MSN: &[Code] = &[MSN, NO_BUFFER];
/// A source that lacks the right may as well be called invalid.
pub(super) const CLOSED_SOURCE: &[Code] = &[RIGHTS, SOURCE_STAG, SOURCE_STREAM];
/// DDP has no code for a missing right, and RDMAP's is meant for sources.
pub(super) const CLOSED_SINK: &[Code] = &[SINK_STAG, SINK_STREAM, RIGHTS];
/// For a fault to which the RFCs give no code.
pub(super) const ANY: &[Code] = &[];
