//! The UDP datagram that carries one message of a UD queue pair. `docs/run-datagrams.md` has the layout.

use std::fmt;

/// What comes before the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Whether the sender asked for a solicited event.
    pub solicited: bool,
    /// What the sender's address handle says of the packet.
    pub class: Class,
    /// The Q_Key that the receiver must have.
    pub qkey: u32,
    /// The immediate data, in host order.
    pub immediate: Option<u32>,
}

/// The fields of a global route header other than its addresses and its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Class {
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label, which has 20 bits.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
}

/// Why a datagram is not a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// It is some other protocol's.
    Foreign,
    /// It is of this other version.
    Version(u8),
    /// Its header is cut short, or has a reserved bit set.
    Malformed,
    /// Its payload is longer than [`MAX_PAYLOAD`].
    TooLong,
}

/// The version of the format.
pub const VERSION: u8 = 1;
/// The port's MTU.
pub const MAX_PAYLOAD: usize = 4096;

const MAGIC: [u8; 4] = *b"iWUD";
const IMMEDIATE: u8 = 1;
const SOLICITED: u8 = 2;

impl Header {
    /// Its length on the wire.
    pub const LEN: usize = 20;

    /// Splits a datagram into its header and its payload.
    pub fn parse(datagram: &[u8]) -> Result<(Self, &[u8]), Error> {
        match datagram.strip_prefix(&MAGIC) {
            Some([VERSION, ..]) => {}
            Some([other, ..]) => return Err(Error::Version(*other)),
            _ => return Err(Error::Foreign),
        }
        let (header, payload) = datagram.split_at_checked(Self::LEN).ok_or(Error::Malformed)?;
        let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|index| header[at + index]));
        let (flags, traffic_class, hop_limit) = (header[5], header[6], header[7]);
        let parsed = Self {
            solicited: flags & SOLICITED != 0,
            class: Class { traffic_class, flow_label: word(8), hop_limit },
            qkey: word(12),
            immediate: (flags & IMMEDIATE != 0).then(|| word(16)),
        };
        if parsed.emit() != header {
            return Err(Error::Malformed);
        }
        if payload.len() > MAX_PAYLOAD { Err(Error::TooLong) } else { Ok((parsed, payload)) }
    }

    /// Its bytes.
    pub fn emit(&self) -> [u8; Self::LEN] {
        let Self { solicited, class, qkey, immediate } = *self;
        let flags = immediate.map_or(0, |_| IMMEDIATE) | if solicited { SOLICITED } else { 0 };
        let words = [
            MAGIC,
            [VERSION, flags, class.traffic_class, class.hop_limit],
            (class.flow_label & Class::FLOW_LABEL_MASK).to_be_bytes(),
            qkey.to_be_bytes(),
            immediate.unwrap_or(0).to_be_bytes(),
        ];
        std::array::from_fn(|at| words[at / 4][at % 4])
    }
}

impl Class {
    pub(crate) const FLOW_LABEL_MASK: u32 = 0xf_ffff;
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("it is not from `iwarp run`"),
            Self::Version(other) => {
                write!(f, "its format is version {other}, and this `iwarp run` has {VERSION}")
            }
            Self::Malformed => f.write_str("its header is malformed"),
            Self::TooLong => write!(f, "it is longer than the MTU of {MAX_PAYLOAD} bytes"),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: &[u8] = b"iWUD\x01\x03\x60\x40\x00\x0a\xbc\xde\x11\x22\x33\x44\xca\xfe\xf0\x0dhi";

    #[test]
    fn the_documented_layout() {
        let class = Class { traffic_class: 0x60, flow_label: 0xabcde, hop_limit: 64 };
        let header =
            Header { solicited: true, class, qkey: 0x1122_3344, immediate: Some(0xcafe_f00d) };
        assert_eq!(Header::parse(BYTES), Ok((header, &b"hi"[..])));
        assert_eq!(header.emit(), BYTES[..Header::LEN]);
    }

    #[test]
    fn each_fault_is_named() {
        let with = |at: usize, byte| {
            let mut bytes = BYTES.to_vec();
            bytes[at] = byte;
            Header::parse(&bytes).err()
        };
        assert_eq!(with(0, b'x'), Some(Error::Foreign));
        assert_eq!(with(4, 2), Some(Error::Version(2)));
        for (at, byte) in [(5, 7), (5, SOLICITED), (9, 0x1a)] {
            assert_eq!(with(at, byte), Some(Error::Malformed));
        }
        assert_eq!(Header::parse(&BYTES[..Header::LEN - 1]), Err(Error::Malformed));
        assert_eq!(Header::parse(&[BYTES, &[0; MAX_PAYLOAD - 1]].concat()), Err(Error::TooLong));
    }
}
