//! The Terminate header (RFC 5040 section 4.8).

use std::fmt;

use bytes::BufMut;
use iwarp_ddp::HeaderBytes;

use super::{code::TerminateCode, fault::Fault, opcode::Opcode, read::ReadRequest};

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
