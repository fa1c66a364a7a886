//! The error codes of a Terminate (RFC 5040 section 4.8).

use std::fmt;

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
