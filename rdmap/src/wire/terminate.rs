//! The Terminate header (RFC 5040 section 4.8).

use std::fmt;

use bytes::BufMut;
use iwarp_ddp::HeaderBytes;

use super::{Opcode, ReadRequest};
use crate::Fault;

/// The whole payload of a Terminate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate {
    /// What went wrong.
    pub code: TerminateCode,
    /// The length of the offending segment, if the M bit vouches for it.
    pub segment_len: Option<u16>,
    /// Its DDP header.
    pub ddp_header: Option<HeaderBytes>,
    /// The offending Read Request.
    pub read_request: Option<ReadRequest>,
    /// The control word had its bit fields in reverse order, as Linux siw sends it from a
    /// little-endian host. The other fields hold what the sender meant. Never sent.
    pub mirrored: bool,
}

/// The layer, error type and error code of a Terminate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TerminateCode {
    /// 0 for RDMAP, 1 for DDP, 2 for MPA.
    pub layer: u8,
    /// The error type within that layer.
    pub error_type: u8,
    /// The error code within that type.
    pub code: u8,
}

impl Terminate {
    /// A Terminate that quotes nothing.
    pub fn new(code: TerminateCode) -> Self {
        Self { code, segment_len: None, ddp_header: None, read_request: None, mirrored: false }
    }

    /// Reads the payload of a Terminate. A quote that is cut short is left out.
    ///
    /// `opening` says that it is an initiator's first FPDU. That settles the two codes that are
    /// valid both straight and mirrored in favour of a failed negotiation.
    pub fn parse(payload: &[u8], opening: bool) -> Result<Self, Fault> {
        let Some((&[first, code, flags, _], quotes)) = payload.split_first_chunk() else {
            return Err(Fault::Length(Opcode::Terminate));
        };
        let straight = TerminateCode::new(first >> 4, first & 0xf, code);
        let swapped = TerminateCode::new(first & 0xf, first >> 4, code);
        let mirrored = flags & (M | D | R) == 0
            && if flags.reverse_bits() & (M | D | R) != 0 && !quotes.is_empty() {
                true
            } else {
                // Only an initiator's first FPDU can report a failed negotiation.
                let misplaced = match opening {
                    true => swapped.layer == 2,
                    false => {
                        straight == TerminateCode::new(2, 0, 6)
                            || straight == TerminateCode::new(2, 0, 7)
                    }
                };
                let unlikely = straight.meaning().is_none() || misplaced;
                unlikely && swapped.meaning().is_some()
            };
        let (code, flags) =
            if mirrored { (swapped, flags.reverse_bits()) } else { (straight, flags) };
        let mut terminate = Self { mirrored, ..Self::new(code) };
        let Some((len, mut quotes)) = quotes.split_first_chunk() else {
            return Ok(terminate);
        };
        terminate.segment_len = (flags & M != 0).then(|| u16::from_be_bytes(*len));
        if flags & D != 0 {
            terminate.ddp_header = HeaderBytes::of(quotes);
            quotes = terminate.ddp_header.map_or(&[], |header| &quotes[header.len()..]);
        }
        if flags & R != 0 {
            let quote = quotes.get(..ReadRequest::LEN);
            terminate.read_request = quote.and_then(|quote| ReadRequest::parse(quote).ok());
        }
        Ok(terminate)
    }

    /// Appends the payload to `out`. Headers that are not quoted are absent, not zeroed.
    pub fn emit(&self, out: &mut impl BufMut) {
        let TerminateCode { layer, error_type, code } = self.code;
        let flags = self.segment_len.map_or(0, |_| M)
            | self.ddp_header.map_or(0, |_| D)
            | self.read_request.map_or(0, |_| R);
        out.put_slice(&[layer << 4 | error_type, code, flags, 0]);
        if flags != 0 {
            out.put_u16(self.segment_len.unwrap_or(0));
        }
        if let Some(header) = self.ddp_header {
            out.put_slice(&header);
        }
        if let Some(request) = self.read_request {
            out.put_slice(&request.emit());
        }
    }
}

impl TerminateCode {
    /// The code written `layer/error_type/code`.
    pub const fn new(layer: u8, error_type: u8, code: u8) -> Self {
        Self { layer, error_type, code }
    }

    /// What the code stands for, if an RFC assigns it.
    pub fn meaning(self) -> Option<&'static str> {
        Some(match (self.layer, self.error_type, self.code) {
            (0, 0, _) | (1, 0, 0) | (2, 0, 5) => "local catastrophic error",
            (0 | 1, 1, 0) => "invalid STag",
            (0 | 1, 1, 1) => "base or bounds violation",
            (0, 1, 2) => "access rights violation",
            (0, 1, 3) | (1, 1, 2) => "STag not associated with the stream",
            (0, 1, 4) | (1, 1, 3) => "tagged offset wraps",
            (0, 1 | 2, 9) => "STag cannot be invalidated",
            (0, 1, 0xff) => "unspecified protection error",
            (0, 2, 5) => "invalid RDMAP version",
            (0, 2, 6) => "unexpected opcode",
            (0, 2, 7) => "catastrophic error on this stream",
            (0, 2, 8) => "global catastrophic error",
            (0, 2, 0xff) => "unspecified operation error",
            (1, 1, 4) | (1, 2, 6) => "invalid DDP version",
            (1, 2, 1) => "invalid queue number",
            (1, 2, 2) => "no buffer available",
            (1, 2, 3) => "MSN out of range",
            (1, 2, 4) => "invalid message offset",
            (1, 2, 5) => "message too long for the buffer",
            (2, 0, 1) => "TCP connection lost",
            (2, 0, 2) => "bad CRC",
            (2, 0, 3) => "marker and length disagree",
            (2, 0, 4) => "invalid Request or Reply",
            (2, 0, 6) => "insufficient IRD resources",
            (2, 0, 7) => "no matching RTR option",
            _ => return None,
        })
    }

    /// Where the codes of this layer are defined.
    pub fn section(self) -> &'static str {
        match (self.layer, self.code) {
            (1, _) => "RFC 5041 section 7.2",
            (2, ..5) => "RFC 5044 section 8",
            (2, _) => "RFC 6581 section 8",
            _ => "RFC 5040 section 4.8",
        }
    }
}

impl fmt::Display for TerminateCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{:02x}", self.layer, self.error_type, self.code)
    }
}

impl fmt::Display for Terminate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = self.code.meaning().unwrap_or("unassigned code");
        let layout = if self.mirrored { " in siw's mirrored layout" } else { "" };
        write!(f, "{meaning} (Terminate {}{layout}, {})", self.code, self.code.section())
    }
}

const M: u8 = 0x80;
const D: u8 = 0x40;
const R: u8 = 0x20;
