use bytes::{Buf, BufMut};
use iwarp::RemoteBuffer;

use crate::Violation;

/// A header and its payload. A Send holds one or more, end to end.
///
/// The first field of a variant is the number of the stream or call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Nothing but the credits in the header.
    Grant,
    /// A message.
    Message(u16, &'a [u8]),
    /// Asks to hear as the messages so far are taken.
    Ask(u16),
    /// How many messages the application has taken in all, and how many bytes of window they used.
    Taken(u16, u64, u64),
    /// A call, with the longest response that the client takes, and the request.
    Call(u32, u32, Body<'a>),
    /// The response to a call.
    Response(u32, Body<'a>),
    /// The end of a call that has no response.
    Failure(u32, Failure),
    /// The client has no more use for a call: it has cancelled it, or has read the response.
    Forget(u32),
    /// Nothing but grants will follow.
    Close,
    /// The header of the Call or Response that comes next in the Send. It is not empty. Since version 2.
    Header(u32, &'a [u8]),
    /// The server reads no more of a large request. Since version 2.
    Release(u32),
}

/// A request or a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// It is in the frame.
    Inline(&'a [u8]),
    /// It is exposed for an RDMA Read.
    Remote(RemoteBuffer),
}

/// Why a call has no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The call was cancelled, or the server dropped the request.
    Unanswered,
    /// The response, of this length, exceeds the client's window.
    TooLong(u64),
    /// The server is closing, and its application never saw the request. Since version 2.
    Refused,
}

impl<'a> Frame<'a> {
    /// The length of the header.
    pub const HEADER: usize = 12;

    pub(crate) const CALL_OVERHEAD: usize = Self::HEADER + 4;

    /// Takes a frame, and the credits in its header, from the front of `input`.
    #[inline]
    pub fn parse(input: &mut &'a [u8]) -> Result<(Self, u16), Violation> {
        Self::parse_in(u8::MAX, input)
    }

    /// The same, for the kinds that `version` has.
    #[inline]
    pub(crate) fn parse_in(version: u8, input: &mut &'a [u8]) -> Result<(Self, u16), Violation> {
        let header = input.split_off(..Self::HEADER);
        let mut header = header.ok_or(Violation::Truncated)?;
        let (kind, _reserved, credits) = (header.get_u8(), header.get_u8(), header.get_u16());
        let (id, len) = (header.get_u32(), header.get_u32() as usize);
        let mut payload = input.split_off(..len).ok_or(Violation::Truncated)?;
        let malformed = Violation::Malformed(kind);
        let stream = || u16::try_from(id).map_err(|_| Violation::Stream(id));
        let remote = |bytes| match RemoteBuffer::from_bytes(bytes) {
            Ok(remote) if remote.len > 0 => Ok(Body::Remote(remote)),
            _ => Err(malformed),
        };
        let frame = match (kind, len) {
            (GRANT, 0) => Self::Grant,
            (MESSAGE, _) => Self::Message(stream()?, payload),
            (ASK, 0) => Self::Ask(stream()?),
            (TAKEN, 16) => Self::Taken(stream()?, payload.get_u64(), payload.get_u64()),
            (CALL, 4..) => Self::Call(id, payload.get_u32(), Body::Inline(payload)),
            (LARGE_CALL, 4..) => Self::Call(id, payload.get_u32(), remote(payload)?),
            (RESPONSE, _) => Self::Response(id, Body::Inline(payload)),
            (LARGE_RESPONSE, _) => Self::Response(id, remote(payload)?),
            (FAILURE, 0) => Self::Failure(id, Failure::Unanswered),
            (FAILURE, 8) => Self::Failure(id, Failure::TooLong(payload.get_u64())),
            (FORGET, 0) => Self::Forget(id),
            (CLOSE, 0) => Self::Close,
            _ if version < 2 => return Err(malformed),
            (HEADER, 1..) => Self::Header(id, payload),
            (RELEASE, 0) => Self::Release(id),
            (REFUSED, 0) => Self::Failure(id, Failure::Refused),
            _ => return Err(malformed),
        };
        Ok((frame, credits))
    }

    /// Appends the frame to `out`, with `credits` in its header.
    #[inline]
    pub fn emit(&self, credits: u16, out: &mut impl BufMut) {
        let (kind, id, len) = self.header();
        out.put_slice(&[kind, 0]);
        out.put_u16(credits);
        out.put_u32(id);
        out.put_u32(len as u32);
        match *self {
            Self::Message(_, bytes) | Self::Header(_, bytes) => out.put_slice(bytes),
            Self::Taken(_, messages, bytes) => {
                out.put_u64(messages);
                out.put_u64(bytes);
            }
            Self::Call(_, window, body) => {
                out.put_u32(window);
                body.emit(out);
            }
            Self::Response(_, body) => body.emit(out),
            Self::Failure(_, Failure::TooLong(len)) => out.put_u64(len),
            _ => {}
        }
    }

    /// Its length, with the header.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        Self::HEADER + self.header().2
    }

    /// Sets the credits of the frame that `packet` starts with.
    pub(crate) fn set_credits(packet: &mut [u8], credits: u16) {
        packet[2..4].copy_from_slice(&credits.to_be_bytes());
    }

    /// The kind, the id and the length of the payload.
    #[inline]
    fn header(&self) -> (u8, u32, usize) {
        match *self {
            Self::Grant => (GRANT, 0, 0),
            Self::Message(stream, message) => (MESSAGE, stream.into(), message.len()),
            Self::Ask(stream) => (ASK, stream.into(), 0),
            Self::Taken(stream, ..) => (TAKEN, stream.into(), 16),
            Self::Call(id, _, Body::Inline(body)) => (CALL, id, 4 + body.len()),
            Self::Call(id, _, Body::Remote(_)) => (LARGE_CALL, id, 4 + RemoteBuffer::LEN),
            Self::Response(id, Body::Inline(body)) => (RESPONSE, id, body.len()),
            Self::Response(id, Body::Remote(_)) => (LARGE_RESPONSE, id, RemoteBuffer::LEN),
            Self::Failure(id, Failure::Unanswered) => (FAILURE, id, 0),
            Self::Failure(id, Failure::TooLong(_)) => (FAILURE, id, 8),
            Self::Forget(id) => (FORGET, id, 0),
            Self::Close => (CLOSE, 0, 0),
            Self::Header(id, header) => (HEADER, id, header.len()),
            Self::Release(id) => (RELEASE, id, 0),
            Self::Failure(id, Failure::Refused) => (REFUSED, id, 0),
        }
    }
}

impl Body<'_> {
    /// The length of the request or response itself.
    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Remote(remote) => remote.len,
        }
    }

    fn emit(&self, out: &mut impl BufMut) {
        match self {
            Self::Inline(bytes) => out.put_slice(bytes),
            Self::Remote(remote) => out.put_slice(&remote.to_bytes()),
        }
    }
}

const GRANT: u8 = 0;
const MESSAGE: u8 = 1;
const ASK: u8 = 2;
const TAKEN: u8 = 3;
const CALL: u8 = 4;
const LARGE_CALL: u8 = 5;
const RESPONSE: u8 = 6;
const LARGE_RESPONSE: u8 = 7;
const FAILURE: u8 = 8;
const FORGET: u8 = 9;
const CLOSE: u8 = 10;
const HEADER: u8 = 11;
const RELEASE: u8 = 12;
const REFUSED: u8 = 13;
