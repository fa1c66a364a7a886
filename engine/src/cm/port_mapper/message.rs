//! The port mapper's one datagram.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | The version in two bits, the kind in two, and the IP version in four |
//! | 1 | A lifetime, which nobody uses |
//! | 2 | In a request, the port that the initiator will really connect from |
//! | 4, 6 | The accepting port, and the connecting one |
//! | 8 | A handle, which the answer repeats |
//! | 16, 32 | The connecting address, and the accepting one |
//! | 48 | In a request, optionally, the address that the initiator will really connect from |

use std::net::{IpAddr, SocketAddr};

/// The UDP port of a port mapper.
pub const PORT: u16 = 3935;

/// A datagram of the port mapper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// What it says.
    pub kind: Kind,
    /// Chosen by the initiator.
    pub handle: u64,
    /// The initiator's address.
    pub connecting: SocketAddr,
    /// The listener's, in the same family: as the application knows it in a request, and as it really
    /// is in an acceptance.
    pub accepting: SocketAddr,
}

/// What a [`Message`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Where does this listener really listen?
    Request = 0,
    /// Here.
    Accept = 1,
    /// The acceptance has arrived, and need not be repeated.
    Ack = 2,
    /// No such listener is known. The initiator then uses the port that it asked about.
    Reject = 3,
}

const SHORT: usize = 48;
const LONG: usize = 64;

/// Room in which a datagram that is too long shows as such.
pub(super) type Datagram = [u8; LONG + 1];

impl Message {
    /// Reads a datagram, unless it is malformed or of an unknown version.
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let bytes: &[u8; SHORT] =
            datagram.first_chunk().filter(|_| matches!(datagram.len(), SHORT | LONG))?;
        let kind = *[Kind::Request, Kind::Accept, Kind::Ack, Kind::Reject]
            .get(usize::from(bytes[0] >> 4))?;
        let address = |ip: usize, port: usize| {
            let ip = match bytes[0] & 0xf {
                4 => IpAddr::from(*bytes[ip..].first_chunk::<4>()?),
                6 => IpAddr::from(*bytes[ip..].first_chunk::<16>()?),
                _ => return None,
            };
            Some(SocketAddr::new(ip, u16::from_be_bytes(*bytes[port..].first_chunk()?)))
        };
        let handle = u64::from_be_bytes(*bytes[8..].first_chunk()?);
        Some(Self { kind, handle, connecting: address(16, 6)?, accepting: address(32, 4)? })
    }

    /// The datagram. A request says that the initiator is not itself mapped.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { kind, handle, connecting, accepting } = *self;
        let (request, version) = (kind == Kind::Request, if accepting.is_ipv4() { 4 } else { 6 });
        let mut bytes = vec![(kind as u8) << 4 | version, 0];
        for port in
            [if request { connecting.port() } else { 0 }, accepting.port(), connecting.port()]
        {
            bytes.extend(port.to_be_bytes());
        }
        bytes.extend(handle.to_be_bytes());
        for address in [connecting, accepting].into_iter().chain(request.then_some(connecting)) {
            let end = bytes.len() + 16;
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend(ip.octets()),
                IpAddr::V6(ip) => bytes.extend(ip.octets()),
            }
            bytes.resize(end, 0);
        }
        bytes
    }

    /// What a host whose only listener is on `port`, unmapped, says to this. Only a request gets an
    /// answer, so that two hosts cannot be set answering each other.
    pub fn answer(&self, port: u16) -> Option<Self> {
        let kind = if self.accepting.port() == port { Kind::Accept } else { Kind::Reject };
        (self.kind == Kind::Request).then_some(Self { kind, ..*self })
    }
}
