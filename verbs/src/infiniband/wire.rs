//! The private data and the Immediate Data that such ends exchange.

/// The version of both formats.
pub const VERSION: u8 = 1;

/// The start of the private data, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hello {
    /// Between queue pairs that `ibv_modify_qp` gave each other's numbers.
    Path {
        /// The number of the sender's queue pair.
        source: u32,
        /// That of the one it is for.
        destination: u32,
    },
    /// Through rdma_cm, with these fields of the sender's `rdma_conn_param`.
    Cm {
        /// The Reads and atomics that the program says it serves at once.
        responder_resources: u8,
        /// Those that it says it issues at once.
        initiator_depth: u8,
    },
}

/// Why private data does not start with a [`Hello`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HelloError {
    /// It is some other program's.
    #[error("the peer speaks plain iWARP: both ends need `iwarp run`, with the same --device-type")]
    Foreign,
    /// It is of this other version.
    #[error("the peer's `iwarp run` speaks version {0} of its wire format, and this one {VERSION}")]
    Version(u8),
}

/// Immediate Data (RFC 7306 section 6) that is not that of a Write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// The value of the Send with Immediate that follows.
    Value(u32),
    /// Reserves a receive for the Send that follows.
    Claim,
    /// The sender's `rnr_retry`, where that is not for ever.
    RnrRetry(u32),
    /// The sender's queue pair is leaving by its program's wish, and has received so many messages.
    Goodbye(u32),
    /// Of a kind that this version does not have.
    Unknown,
}

const MAGIC: [u8; 4] = *b"iwRC";

/// No Write is as long as this, so the high half of its Immediate Data is always less.
const CONTROL: u32 = 0xffff_ff00;

impl Hello {
    /// Its length in bytes.
    pub const LEN: usize = 12;

    /// Gives the program's own private data too.
    pub fn parse(private_data: &[u8]) -> Result<(Self, &[u8]), HelloError> {
        let number = |a, b, c| u32::from_be_bytes([0, a, b, c]);
        match *private_data.strip_prefix(&MAGIC).ok_or(HelloError::Foreign)? {
            [VERSION, 0, a, b, c, d, e, f, ref rest @ ..] => {
                Ok((Self::Path { source: number(a, b, c), destination: number(d, e, f) }, rest))
            }
            [VERSION, 1, responder_resources, initiator_depth, _, _, _, _, ref rest @ ..] => {
                Ok((Self::Cm { responder_resources, initiator_depth }, rest))
            }
            [] | [VERSION, ..] => Err(HelloError::Foreign),
            [version, ..] => Err(HelloError::Version(version)),
        }
    }

    /// Itself, and then `private_data`.
    pub fn emit(self, private_data: &[u8]) -> Vec<u8> {
        let fields = match self {
            Self::Path { source, destination } => {
                let ([_, a, b, c], [_, d, e, f]) =
                    (source.to_be_bytes(), destination.to_be_bytes());
                [VERSION, 0, a, b, c, d, e, f]
            }
            Self::Cm { responder_resources, initiator_depth } => {
                [VERSION, 1, responder_resources, initiator_depth, 0, 0, 0, 0]
            }
        };
        [&MAGIC, &fields[..], private_data].concat()
    }
}

impl Control {
    /// `None` for the Immediate Data of a Write.
    #[inline]
    pub fn parse(data: u64) -> Option<Self> {
        Some(match (((data >> 32) as u32).checked_sub(CONTROL)?, data as u32) {
            (0, value) => Self::Value(value),
            (1, _) => Self::Claim,
            (2, count) => Self::RnrRetry(count),
            (3, count) => Self::Goodbye(count),
            _ => Self::Unknown,
        })
    }

    /// The 8 bytes, as a number.
    #[inline]
    pub fn emit(self) -> u64 {
        let (kind, low) = match self {
            Self::Value(value) => (0, value),
            Self::Claim => (1, 0),
            Self::RnrRetry(count) => (2, count),
            Self::Goodbye(count) => (3, count),
            Self::Unknown => (0xff, 0),
        };
        u64::from(CONTROL + kind) << 32 | u64::from(low)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The examples of `docs/run-wire.md`.
    #[test]
    fn version_1_keeps_its_bytes() {
        let path = Hello::Path { source: 0x9c_4001, destination: 0xa0_2802 };
        let cm = Hello::Cm { responder_resources: 4, initiator_depth: 16 };
        let path_bytes = b"iwRC\x01\x00\x9c\x40\x01\xa0\x28\x02";
        let cm_bytes = b"iwRC\x01\x01\x04\x10\0\0\0\0hi";
        assert_eq!((&*path.emit(b""), &*cm.emit(b"hi")), (&path_bytes[..], &cm_bytes[..]));
        assert_eq!(Hello::parse(path_bytes), Ok((path, &b""[..])));
        assert_eq!(Hello::parse(cm_bytes), Ok((cm, &b"hi"[..])));
        for (control, data) in [
            (Control::Value(0x0102_0304), 0xffff_ff00_0102_0304),
            (Control::Claim, 0xffff_ff01_0000_0000),
            (Control::RnrRetry(3), 0xffff_ff02_0000_0003),
            (Control::Goodbye(9), 0xffff_ff03_0000_0009),
        ] {
            assert_eq!((control.emit(), Control::parse(data)), (data, Some(control)));
        }
        assert_eq!(Control::parse(0x8000_0000_ffff_ffff), None);
    }

    #[test]
    fn another_version_is_told_from_another_program() {
        assert_eq!(Hello::parse(b"iwRC\x02"), Err(HelloError::Version(2)));
        for foreign in [&b""[..], b"iwRC", b"iwRC\x01\x00short", b"twelve bytes"] {
            assert_eq!(Hello::parse(foreign), Err(HelloError::Foreign));
        }
    }
}
