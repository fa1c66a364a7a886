//! The shapes in which memory goes into a post and comes out of a completion.

use std::{fmt, io, ops::Deref};

use bytes::{Bytes, BytesMut};

use super::{
    buffer::{Buffer, SharedBuffer},
    region::{SharedRegion, Staged},
    view::Span,
};
use crate::error::Error;

/// The memory of one operation, in the shape it was posted in.
#[derive(Debug, Default)]
#[non_exhaustive]
// A tag of a whole word is the quickest to match on and to move.
#[repr(u64)]
pub enum Memory {
    /// The operation had none, or its payload was copied.
    #[default]
    None,
    /// One buffer.
    Buffer(Buffer),
    /// One shared buffer.
    Shared(SharedBuffer),
    /// A gather or scatter list.
    List(Vec<Buffer>),
    /// A gather list of shared buffers.
    SharedList(Vec<SharedBuffer>),
    /// A [`SharedRegion`] as a sink. Its completion has [`None`](Self::None).
    #[doc(hidden)]
    Staged(Box<Staged>),
}

/// What a Send or Write carries.
///
/// It converts from a [`Buffer`], a [`SharedBuffer`], a vector of either, a `Vec<u8>`, `Bytes` or
/// `BytesMut`, all without a copy; and from a byte slice of up to [`MAX_COPIED`](Self::MAX_COPIED)
/// bytes, which is copied as it is posted.
#[derive(Debug)]
pub struct Payload<'a> {
    pub(crate) memory: Memory,
    pub(crate) copied: &'a [u8],
}

/// Where a receive or Read puts its bytes.
///
/// It converts from a [`Buffer`], a vector of them, a `Vec<u8>` or a `BytesMut`. For each of them,
/// a receive uses the capacity and a Read the length.
#[derive(Debug)]
pub struct Sink(pub(crate) Memory);

/// A refused post, for which nothing was queued, or the failure of a [future](crate::Operation). The memory
/// comes back.
#[derive(Debug)]
pub struct PostError<M = Memory> {
    /// Why.
    pub error: Error,
    /// What was passed in.
    pub memory: M,
}

impl Memory {
    /// The most buffers in a list.
    pub const MAX_LIST: usize = 64;

    /// The total length.
    #[inline(always)]
    pub fn len(&self) -> usize {
        // Few arms make a comparison, which is quicker here than a jump table.
        match self {
            Self::Buffer(buffer) => buffer.len(),
            Self::Shared(buffer) => buffer.len(),
            _ => self.list_len(),
        }
    }

    /// Whether the total length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, unless they are in a list.
    #[inline(always)]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::None => Some(&[]),
            Self::Buffer(buffer) => Some(buffer),
            Self::Shared(buffer) => Some(buffer),
            Self::List(_) | Self::SharedList(_) | Self::Staged(_) => None,
        }
    }

    /// The buffer, if this is one [`Buffer`].
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn flaw(&self) -> Option<&'static str> {
        let count = match self {
            Self::List(list) => list.len(),
            Self::SharedList(list) => list.len(),
            _ => 0,
        };
        (count > Self::MAX_LIST).then_some("a list is limited to 64 buffers")
    }

    /// Gives the buffers, in order, the lengths of a message of `len` bytes.
    #[inline]
    pub(crate) fn set_len(&mut self, mut len: usize) {
        let mut fill = |buffer: &mut Buffer| {
            buffer.set_len(len.min(buffer.capacity()));
            len -= buffer.len();
        };
        match self {
            Self::Buffer(buffer) => fill(buffer),
            Self::List(list) => list.iter_mut().for_each(fill),
            Self::Staged(staged) => fill(&mut staged.buffer),
            _ => {}
        }
    }

    /// The buffers that are not empty.
    #[inline]
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        let (owned, shared): (&[Buffer], &[SharedBuffer]) = match self {
            Self::None => (&[], &[]),
            Self::Buffer(buffer) => (std::slice::from_ref(buffer), &[]),
            Self::Shared(buffer) => (&[], std::slice::from_ref(buffer)),
            Self::List(list) => (list, &[]),
            Self::SharedList(list) => (&[], list),
            Self::Staged(staged) => (std::slice::from_ref(&staged.buffer), &[]),
        };
        let spans = (owned.iter().map(Buffer::span)).chain(shared.iter().map(SharedBuffer::span));
        spans.filter(|span| !span.bytes().is_empty())
    }

    /// Whether dropping it only gives buffers back to pools and arenas, and so runs no code of the application's.
    #[inline]
    pub(crate) fn is_pooled(&self) -> bool {
        match self {
            Self::None => true,
            Self::Buffer(buffer) => buffer.is_pooled(),
            Self::Shared(buffer) => buffer.is_pooled(),
            Self::List(list) => list.iter().all(|buffer| buffer.is_pooled()),
            Self::SharedList(list) => list.iter().all(|buffer| buffer.is_pooled()),
            Self::Staged(_) => false,
        }
    }

    #[inline(never)]
    fn list_len(&self) -> usize {
        self.spans().map(|span| span.bytes().len()).sum()
    }
}

impl Payload<'_> {
    /// The longest slice that is copied as it is posted.
    pub const MAX_COPIED: usize = 512;

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.memory.len() + self.copied.len()
    }
}

impl Sink {
    /// The memory, with each buffer as long as its capacity.
    #[inline]
    pub(crate) fn into_receive(mut self) -> Result<Memory, PostError> {
        self.0.set_len(usize::MAX);
        match self.0.flaw() {
            None => Ok(self.0),
            Some(flaw) => Err(PostError { error: Error::Invalid(flaw), memory: self.0 }),
        }
    }
}

impl<M> PostError<M> {
    pub(crate) fn map<N>(self, f: impl FnOnce(M) -> N) -> PostError<N> {
        PostError { error: self.error, memory: f(self.memory) }
    }
}

impl<M> fmt::Display for PostError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M: fmt::Debug> std::error::Error for PostError<M> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<M> From<PostError<M>> for io::Error {
    fn from(refused: PostError<M>) -> Self {
        refused.error.into()
    }
}

impl<M> From<PostError<M>> for Error {
    fn from(refused: PostError<M>) -> Self {
        refused.error
    }
}

impl Memory {
    #[inline(always)]
    pub(super) fn piece(&self, offset: usize) -> &[u8] {
        match self {
            Self::Buffer(buffer) => &buffer[offset..],
            Self::Shared(buffer) => &buffer[offset..],
            _ => self.list_piece(offset),
        }
    }

    #[inline(never)]
    fn list_piece(&self, offset: usize) -> &[u8] {
        match self {
            Self::List(list) => locate(list, offset).map_or(&[], |(i, at)| &list[i][at..]),
            Self::SharedList(list) => locate(list, offset).map_or(&[], |(i, at)| &list[i][at..]),
            _ => &[],
        }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        match self {
            Self::Buffer(_) | Self::List(_) | Self::Staged(_) => self.len(),
            _ => 0,
        }
    }

    #[inline(always)]
    pub(super) fn piece_mut(&mut self, offset: usize) -> &mut [u8] {
        match self {
            Self::Buffer(buffer) => &mut buffer[offset..],
            Self::List(list) => locate(list, offset).map_or(&mut [], |(i, at)| &mut list[i][at..]),
            Self::Staged(staged) => &mut staged.buffer[offset..],
            _ => &mut [],
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $variant:ident $(, $sink:ident)?;)*) => {$(
        impl From<$from> for Payload<'_> {
            #[inline]
            fn from(value: $from) -> Self {
                Memory::$variant(value.into()).into()
            }
        }
        $(impl From<$from> for $sink {
            #[inline]
            fn from(value: $from) -> Self {
                Self(Memory::$variant(value.into()))
            }
        })?
    )*};
}

conversions! {
    Buffer => Buffer, Sink;
    Vec<u8> => Buffer;
    BytesMut => Buffer;
    Vec<Buffer> => List, Sink;
    SharedBuffer => Shared;
    Bytes => Shared;
    Vec<SharedBuffer> => SharedList;
}

macro_rules! growable_sinks {
    ($($from:ty),*) => {$(
        impl From<$from> for Sink {
            #[inline]
            fn from(mut bytes: $from) -> Self {
                let len = bytes.len();
                bytes.resize(bytes.capacity(), 0);
                let mut buffer = Buffer::from(bytes);
                buffer.set_len(len);
                buffer.into()
            }
        }
    )*};
}

growable_sinks!(Vec<u8>, BytesMut);

/// A copy of the bytes as they are now, since they may change under the CRC.
impl From<&SharedRegion> for Payload<'_> {
    fn from(region: &SharedRegion) -> Self {
        region.snapshot().into()
    }
}

/// The bytes are copied to the region just before the completion, if the operation succeeds.
/// [`Work::read_into`](crate::Work::read_into) needs no copy.
impl From<&SharedRegion> for Sink {
    fn from(region: &SharedRegion) -> Self {
        Self(Memory::Staged(Box::new(Staged::new(region.clone()))))
    }
}

impl From<Memory> for Payload<'_> {
    #[inline]
    fn from(memory: Memory) -> Self {
        Self { memory, copied: &[] }
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(copied: &'a [u8]) -> Self {
        Self { memory: Memory::None, copied }
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes[..].into()
    }
}

/// The buffer that holds byte `offset` of a list, and the offset within it.
#[inline(never)]
fn locate(list: &[impl Deref<Target = [u8]>], mut offset: usize) -> Option<(usize, usize)> {
    for (index, buffer) in list.iter().enumerate() {
        match offset.checked_sub(buffer.len()) {
            Some(rest) => offset = rest,
            None => return Some((index, offset)),
        }
    }
    None
}
