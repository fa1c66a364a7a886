//! The Request and Reply frames (RFC 5044 section 7.1.1, RFC 6581 sections 6 and 9).

use std::fmt;

use bytes::{BufMut, Bytes};

use crate::Error;

/// The most private data in a frame. Enhanced startup takes four of these bytes.
pub const MAX_PRIVATE_DATA: usize = 512;

/// The most private data that every known peer takes. Linux keeps the length in 8 bits, and counts
/// the enhanced word in it.
pub const PORTABLE_PRIVATE_DATA: usize = 251;

/// The IRD or ORD that leaves the value to the ULP (RFC 6581 section 9.1).
pub const NO_NEGOTIATION: u16 = 0x3fff;

/// An MPA Request or Reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Request or Reply.
    pub kind: FrameKind,
    /// M: the sender wants markers in what it receives.
    pub markers: bool,
    /// C: the sender wants CRCs.
    pub crc: bool,
    /// R: the responder refuses the connection. Meaningless in a Request.
    pub reject: bool,
    /// The reserved flag bits, in place. They are sent as zero and never acted on.
    pub reserved: u8,
    /// The revision, known or not.
    pub revision: u8,
    /// The word that the S bit announces.
    pub enhanced: Option<Enhanced>,
    /// The ULP's private data, without that word.
    pub private_data: Bytes,
}

/// Which of the two startup frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// Sent by the initiator.
    Request,
    /// Sent by the responder.
    Reply,
}

/// The enhanced startup word, as the sender of the frame sees things (RFC 6581 section 9).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    /// A: the peer-to-peer model, in which the initiator opens with an RTR.
    pub peer_to_peer: bool,
    /// B, C and D. Meaningless without A.
    pub rtr: RtrSet,
    /// The Reads that the sender can serve at once, or [`NO_NEGOTIATION`].
    pub ird: u16,
    /// The Reads that the sender wants to have outstanding, or [`NO_NEGOTIATION`].
    pub ord: u16,
}

/// A ready-to-receive indication: the empty message with which an initiator releases the responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rtr {
    /// A zero-length Send.
    Send,
    /// A zero-length RDMA Write.
    Write,
    /// A zero-length RDMA Read.
    Read,
}

bitflags::bitflags! {
    /// A set of [`Rtr`] types. The bits are those of the enhanced word.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RtrSet: u32 {
        /// Flag B.
        const SEND = 0x4000_0000;
        /// Flag C.
        const WRITE = 0x8000;
        /// Flag D.
        const READ = 0x4000;
    }
}

impl Frame {
    /// The length of a frame without private data.
    pub const HEADER_LEN: usize = 20;

    /// Reads the frame that `input` starts with, and gives its length; `None` until it is whole.
    ///
    /// A wrong key is an error from its first wrong byte, so a foreign protocol is not waited for.
    pub fn parse(kind: FrameKind, input: &[u8]) -> Result<Option<(Self, usize)>, Error> {
        let opens_as = |kind: FrameKind| kind.key().iter().zip(input).all(|(a, b)| a == b);
        if !opens_as(kind) {
            let other = opens_as(FrameKind::Request) || opens_as(FrameKind::Reply);
            return Err(if other { Error::SameRole } else { Error::Key });
        }
        let Some((&[.., flags, revision, high, low], rest)) =
            input.split_first_chunk::<{ Self::HEADER_LEN }>()
        else {
            return Ok(None);
        };
        let len = usize::from(u16::from_be_bytes([high, low]));
        if len > MAX_PRIVATE_DATA {
            return Err(Error::PrivateDataTooLong { len, max: MAX_PRIVATE_DATA });
        }
        let Some(mut private_data) = rest.get(..len) else {
            return Ok(None);
        };
        // Before revision 2, S is one more reserved bit.
        let known = M | C | R | if revision >= 2 { S } else { 0 };
        let mut enhanced = None;
        if flags & known & S != 0 {
            let (word, rest) =
                private_data.split_first_chunk().ok_or(Error::MissingEnhancedData)?;
            enhanced = Some(Enhanced::from_word(u32::from_be_bytes(*word)));
            private_data = rest;
        }
        let frame = Self {
            kind,
            markers: flags & M != 0,
            crc: flags & C != 0,
            reject: flags & R != 0,
            reserved: flags & !known,
            revision,
            enhanced,
            private_data: Bytes::copy_from_slice(private_data),
        };
        Ok(Some((frame, Self::HEADER_LEN + len)))
    }

    /// Appends the frame to `out`, as it is.
    pub fn emit(&self, out: &mut impl BufMut) {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let word = self.enhanced.map(|enhanced| enhanced.to_word().to_be_bytes());
        let word = word.as_ref().map_or(&[][..], |word| word);
        out.put_slice(self.kind.key());
        out.put_u8(
            flag(self.markers, M)
                | flag(self.crc, C)
                | flag(self.reject, R)
                | flag(!word.is_empty(), S)
                | self.reserved,
        );
        out.put_u8(self.revision);
        out.put_u16((word.len() + self.private_data.len()) as u16);
        out.put_slice(word);
        out.put_slice(&self.private_data);
    }
}

impl FrameKind {
    /// The 16 bytes that open such a frame.
    pub fn key(self) -> &'static [u8; 16] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

impl Enhanced {
    fn from_word(word: u32) -> Self {
        Self {
            peer_to_peer: word & A != 0,
            rtr: RtrSet::from_bits_truncate(word),
            ird: (word >> 16) as u16 & NO_NEGOTIATION,
            ord: word as u16 & NO_NEGOTIATION,
        }
    }

    fn to_word(self) -> u32 {
        let depths =
            u32::from(self.ird & NO_NEGOTIATION) << 16 | u32::from(self.ord & NO_NEGOTIATION);
        depths | self.rtr.bits() | if self.peer_to_peer { A } else { 0 }
    }
}

impl RtrSet {
    /// The member that most peers handle best: Read, then Write, then Send.
    pub fn preferred(self) -> Option<Rtr> {
        [Rtr::Read, Rtr::Write, Rtr::Send].into_iter().find(|&rtr| self.contains(rtr.into()))
    }
}

impl From<Rtr> for RtrSet {
    fn from(rtr: Rtr) -> Self {
        match rtr {
            Rtr::Send => Self::SEND,
            Rtr::Write => Self::WRITE,
            Rtr::Read => Self::READ,
        }
    }
}

impl fmt::Display for Rtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

const M: u8 = 0x80;
const C: u8 = 0x40;
const R: u8 = 0x20;
const S: u8 = 0x10;
const A: u32 = 0x8000_0000;
