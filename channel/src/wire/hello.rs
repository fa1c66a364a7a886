use bytes::{Buf, BufMut};

use super::{Body, Frame};
use crate::HelloError;

/// The private data of a Request, and of a Reply that accepts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello<'a> {
    /// In a Request, the newest version that the initiator speaks. In a Reply, the one in use.
    pub version: u8,
    /// The initiator can take an FPDU before it has sent one.
    pub early: bool,
    /// What its sender can take.
    pub limits: Limits,
    /// The window and the request of call 0.
    pub first_call: Option<(u32, &'a [u8])>,
}

/// What one end can take. [`Config`](crate::Config) describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// It wants credits used.
    pub credits: bool,
    /// The receives that it has posted.
    pub receives: u16,
    /// The size of each.
    pub receive_size: u32,
    /// The calls that it serves at once.
    pub calls: u16,
    /// The number of streams.
    pub streams: u32,
    /// The bytes that may wait on each.
    pub stream_window: u32,
    /// The longest request or response.
    pub max_body: u32,
}

impl<'a> Hello<'a> {
    /// The newest version that this crate speaks.
    pub const VERSION: u8 = 2;

    /// The longest request that fits, in the 251 bytes of private data that Linux peers take.
    pub const MAX_FIRST_CALL: usize = 251 - LEN - Frame::CALL_OVERHEAD;

    /// Reads a hello of any version. Fields and features that are newer than this crate are skipped.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, HelloError> {
        if !bytes.starts_with(MAGIC) {
            return Err(HelloError::Foreign);
        }
        let mut fields = bytes.get(MAGIC.len()..LEN).ok_or(HelloError::Malformed)?;
        let (version, len, features) = (fields.get_u8(), fields.get_u8(), fields.get_u16());
        let limits = Limits {
            credits: features & CREDITS != 0,
            receives: fields.get_u16(),
            calls: fields.get_u16(),
            receive_size: fields.get_u32(),
            streams: fields.get_u32(),
            stream_window: fields.get_u32(),
            max_body: fields.get_u32(),
        };
        if version == 0 {
            return Err(HelloError::Version(version));
        }
        if limits != limits.at_least_minimum() {
            return Err(HelloError::Limits);
        }
        let rest = bytes.get(len.into()..).filter(|_| usize::from(len) >= LEN);
        let mut rest = rest.ok_or(HelloError::Malformed)?;
        // A flag announces the call, because a device may pad private data.
        let first_call = match (features & FIRST_CALL != 0).then(|| Frame::parse(&mut rest)) {
            None => None,
            Some(Ok((Frame::Call(0, window, Body::Inline(request)), 0)))
                if request.len() <= Self::MAX_FIRST_CALL =>
            {
                Some((window, request))
            }
            Some(_) => return Err(HelloError::Malformed),
        };
        Ok(Self { version, early: features & EARLY != 0, limits, first_call })
    }

    /// The private data.
    pub fn emit(&self) -> Vec<u8> {
        let feature = |bit, on| if on { bit } else { 0 };
        let mut out = MAGIC.to_vec();
        out.put_u8(self.version);
        out.put_u8(LEN as u8);
        out.put_u16(
            feature(CREDITS, self.limits.credits)
                | feature(EARLY, self.early)
                | feature(FIRST_CALL, self.first_call.is_some()),
        );
        out.put_u16(self.limits.receives);
        out.put_u16(self.limits.calls);
        out.put_u32(self.limits.receive_size);
        out.put_u32(self.limits.streams);
        out.put_u32(self.limits.stream_window);
        out.put_u32(self.limits.max_body);
        if let Some((window, request)) = self.first_call {
            Frame::Call(0, window, Body::Inline(request)).emit(0, &mut out);
        }
        out
    }
}

impl Limits {
    /// The least that an end may offer.
    pub const MINIMUM: Self = Self {
        credits: true,
        receives: 3,
        receive_size: 64,
        calls: 1,
        streams: 0,
        stream_window: 64,
        max_body: 256,
    };

    pub(crate) fn at_least_minimum(self) -> Self {
        let least = Self::MINIMUM;
        Self {
            receives: self.receives.max(least.receives),
            receive_size: self.receive_size.max(least.receive_size),
            calls: self.calls.max(least.calls),
            stream_window: self.stream_window.max(least.stream_window),
            max_body: self.max_body.max(least.max_body),
            ..self
        }
    }
}

const MAGIC: &[u8] = b"iWch";
const LEN: usize = 28;

const CREDITS: u16 = 1;
const EARLY: u16 = 2;
const FIRST_CALL: u16 = 4;
