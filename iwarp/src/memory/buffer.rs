#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
};

use bytes::{Bytes, BytesMut};

use super::view::{Span, View};

/// Bytes that only their holder can touch.
///
/// A buffer has a fixed capacity and a length. It derefs to its first `len` bytes, and those are
/// what a Send or Write carries, a Read fills and [`expose`](crate::Connection::expose) opens. A
/// receive uses the whole capacity, and sets the length to that of the message.
///
/// Posting moves the buffer, so it cannot be used in flight:
///
/// ```compile_fail,E0382
/// fn misuse(connection: &iwarp::Connection, mut buffer: iwarp::Buffer) {
///     connection.send(1, buffer).unwrap();
///     buffer[0] = 1;
/// }
/// ```
pub struct Buffer {
    /// Writable, and overlapped by no other view.
    view: View,
    len: usize,
}

/// Bytes that nobody can change, so that any number of operations can send them at once.
///
/// Nothing can be received into one:
///
/// ```compile_fail,E0277
/// fn misuse(connection: &iwarp::Connection, shared: iwarp::SharedBuffer) {
///     connection.receive(1, shared).unwrap();
/// }
/// ```
#[derive(Clone)]
pub struct SharedBuffer(View);

impl Buffer {
    /// A buffer of `len` zero bytes.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    /// Takes over foreign memory, such as a mapped file. `owner` is dropped, on any thread, once no
    /// part of the buffer is in use. Its destructor may post and poll, but must not wait.
    ///
    /// # Safety
    ///
    /// Until then, `bytes` must be initialised, readable and writable, must stay in place wherever
    /// `owner` moves, and must not be used in any other way.
    pub unsafe fn from_foreign(bytes: NonNull<[u8]>, owner: impl Send + 'static) -> Self {
        // SAFETY: the caller's promise covers the view's.
        Self::whole(unsafe { View::new(bytes, Box::new(owner), true) })
    }

    /// The most that the length can be.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.view.len()
    }

    /// Sets the length. Bytes that come into view hold what they held before.
    ///
    /// # Panics
    ///
    /// If `len` exceeds the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "length {len} exceeds the capacity of {}", self.capacity());
        self.len = len;
    }

    /// Makes `bytes` the contents.
    ///
    /// # Panics
    ///
    /// If they exceed the capacity.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) {
        self.set_len(bytes.len());
        self.copy_from_slice(bytes);
    }

    /// Keeps the first `at` bytes of the capacity, and returns the rest, with no copy.
    ///
    /// # Panics
    ///
    /// If `at` exceeds the capacity.
    #[must_use = "use `set_len` to shorten a buffer"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let rest = Self { view: self.view.split_off(at), len: self.len.saturating_sub(at) };
        self.len = self.len.min(at);
        rest
    }

    /// Undoes [`split_off`](Self::split_off), with no copy. The contents then end where those of `rest`
    /// do, if it has any.
    ///
    /// # Errors
    ///
    /// Gives `rest` back, unless the two were split from one buffer and it starts where this capacity ends.
    pub fn try_unsplit(&mut self, rest: Self) -> Result<(), Self> {
        let at = self.capacity();
        if !self.view.join(&rest.view) {
            return Err(rest);
        }
        if !rest.is_empty() {
            self.len = at + rest.len;
        }
        Ok(())
    }

    /// Gives up the right to change the bytes, with no copy.
    pub fn freeze(mut self) -> SharedBuffer {
        drop(self.view.split_off(self.len));
        SharedBuffer(self.view)
    }

    /// The bytes as a vector: with no copy, if the buffer was made from one and not split.
    pub fn into_vec(mut self) -> Vec<u8> {
        let mut vec = self.view.take_vec().unwrap_or_else(|| self.to_vec());
        vec.truncate(self.len);
        vec
    }

    /// `view` must be writable, and overlapped by no other.
    pub(super) fn whole(view: View) -> Self {
        Self { len: view.len(), view }
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        self.view.span(self.len)
    }

    /// The view of the contents.
    pub(super) fn into_view(self) -> View {
        self.freeze().0
    }

    #[inline]
    pub(super) fn is_pooled(&self) -> bool {
        self.view.is_pooled()
    }

    /// The whole capacity.
    #[inline]
    pub(crate) fn room_mut(&mut self) -> &mut [u8] {
        // SAFETY: that is the invariant of `view`.
        unsafe { self.view.as_mut_slice() }
    }
}

impl SharedBuffer {
    /// A part of the bytes, with no copy.
    ///
    /// # Panics
    ///
    /// If `range` reaches beyond them.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let mut view = self.0.clone();
        drop(view.split_off(range.end));
        Self(view.split_off(range.start))
    }

    /// Undoes [`Buffer::freeze`], with no copy.
    ///
    /// # Errors
    ///
    /// Gives `self` back while any other part of the original buffer exists, and if it came from `Bytes`.
    pub fn try_into_buffer(self) -> Result<Buffer, Self> {
        if self.0.is_sole_writer() { Ok(Buffer::whole(self.0)) } else { Err(self) }
    }

    #[inline]
    pub(super) fn is_pooled(&self) -> bool {
        self.0.is_pooled()
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        self.0.span(usize::MAX)
    }
}

/// Takes over the vector's length, with no copy.
impl From<Vec<u8>> for Buffer {
    fn from(mut vec: Vec<u8>) -> Self {
        let bytes = std::ptr::slice_from_raw_parts_mut(vec.as_mut_ptr(), vec.len());
        // SAFETY: a vector's bytes stay in place when it moves, and it is not touched again.
        unsafe { Self::from_foreign(NonNull::new_unchecked(bytes), vec) }
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

impl From<BytesMut> for Buffer {
    fn from(mut bytes: BytesMut) -> Self {
        // SAFETY: as for a vector. A `BytesMut` shares its range with no other.
        unsafe { Self::from_foreign(NonNull::from(&mut bytes[..]), bytes) }
    }
}

impl From<Bytes> for SharedBuffer {
    fn from(bytes: Bytes) -> Self {
        // SAFETY: the bytes of a `Bytes` stay in place, and a `SharedBuffer` never writes.
        Self(unsafe { View::new(NonNull::from(&bytes[..]), Box::new(bytes), false) })
    }
}

impl From<Vec<u8>> for SharedBuffer {
    fn from(vec: Vec<u8>) -> Self {
        Buffer::from(vec).freeze()
    }
}

/// With no copy.
impl From<SharedBuffer> for Bytes {
    fn from(buffer: SharedBuffer) -> Self {
        Self::from_owner(buffer)
    }
}

/// With no copy.
impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.view.as_slice()[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.room_mut()[..len]
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_slice()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity())
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuffer({} bytes)", self.len())
    }
}
