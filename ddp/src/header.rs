//! The two DDP headers (RFC 5041 section 4).

use std::{fmt, ops::Deref};

use crate::Error;

/// A steering tag: the name of a tagged buffer.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Stag(pub u32);

/// The header of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// L: this segment ends its message.
    pub last: bool,
    /// The first byte of RsvdULP.
    pub ulp_control: u8,
    /// Where the payload goes.
    pub target: Target,
}

/// The buffer that a segment aims at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// An advertised buffer.
    Tagged {
        /// Its name.
        stag: Stag,
        /// TO: where the payload starts.
        offset: u64,
    },
    /// The next buffer of a queue.
    Untagged {
        /// The other four bytes of RsvdULP.
        ulp_data: u32,
        /// QN.
        queue: u32,
        /// The message's number on that queue.
        msn: u32,
        /// MO: where the payload starts within the message.
        offset: u32,
    },
}

/// A header as it stands on the wire, valid or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderBytes([u8; Header::UNTAGGED_LEN]);

impl Header {
    /// The length of a tagged header.
    pub const TAGGED_LEN: usize = 14;
    /// The length of an untagged header.
    pub const UNTAGGED_LEN: usize = 18;

    /// Splits a segment into header and payload.
    #[inline(always)]
    pub fn parse(segment: &[u8]) -> Result<(Self, &[u8]), Error> {
        let control = *segment.first().ok_or(Error::Truncated)?;
        // With `ok_or`, the slices take a slow detour through memory.
        let Some((bytes, payload)) = segment.split_at_checked(len_of(control)) else {
            return Err(Error::Truncated);
        };
        let (tagged, version) = (control & TAGGED != 0, control & 3);
        if version != VERSION {
            return Err(Error::Version { version, tagged });
        }
        let word = |at: usize| {
            u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
        };
        let target = match tagged {
            true => Target::Tagged {
                stag: Stag(word(2)),
                offset: u64::from(word(6)) << 32 | u64::from(word(10)),
            },
            false => Target::Untagged {
                ulp_data: word(2),
                queue: word(6),
                msn: word(10),
                offset: word(14),
            },
        };
        Ok((Self { last: control & LAST != 0, ulp_control: bytes[1], target }, payload))
    }

    /// The header's bytes.
    #[inline(always)]
    pub fn emit(&self) -> HeaderBytes {
        let mut bytes = [0; Self::UNTAGGED_LEN];
        bytes[0] = VERSION | if self.last { LAST } else { 0 };
        bytes[1] = self.ulp_control;
        match self.target {
            Target::Tagged { stag, offset } => {
                bytes[0] |= TAGGED;
                bytes[2..6].copy_from_slice(&stag.0.to_be_bytes());
                bytes[6..14].copy_from_slice(&offset.to_be_bytes());
            }
            Target::Untagged { ulp_data, queue, msn, offset } => {
                bytes[2..6].copy_from_slice(&ulp_data.to_be_bytes());
                bytes[6..10].copy_from_slice(&queue.to_be_bytes());
                bytes[10..14].copy_from_slice(&msn.to_be_bytes());
                bytes[14..].copy_from_slice(&offset.to_be_bytes());
            }
        }
        HeaderBytes(bytes)
    }
}

impl HeaderBytes {
    /// The header that `segment` starts with, if all of it is there.
    pub fn of(segment: &[u8]) -> Option<Self> {
        let header = segment.get(..len_of(*segment.first()?))?;
        let mut bytes = [0; Header::UNTAGGED_LEN];
        bytes[..header.len()].copy_from_slice(header);
        Some(Self(bytes))
    }
}

impl Deref for HeaderBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0[..len_of(self.0[0])]
    }
}

impl fmt::Display for Stag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

impl fmt::Debug for Stag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stag({self})")
    }
}

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION: u8 = 1;

#[inline]
fn len_of(control: u8) -> usize {
    if control & TAGGED != 0 { Header::TAGGED_LEN } else { Header::UNTAGGED_LEN }
}
