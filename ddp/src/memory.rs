//! What DDP needs to know of the ULP's memory.

use std::ops::Range;

/// The bytes of an outgoing message, in one piece or several.
pub trait Source {
    /// The length of the message.
    fn size(&self) -> usize;

    /// The contiguous bytes from `offset` on: at least one, for any offset below the size.
    fn piece(&self, offset: usize) -> &[u8];

    /// Whether the bytes hold still while they are posted. If not, they are copied before their CRC is
    /// taken.
    #[inline]
    fn is_stable(&self) -> bool {
        true
    }

    /// The bytes of `range`, if there are some and one piece holds them all.
    #[inline(always)]
    fn contiguous(&self, range: Range<usize>) -> Option<&[u8]> {
        if range.is_empty() { None } else { self.piece(range.start).get(..range.len()) }
    }

    /// The pieces that make up `range`.
    #[inline]
    fn pieces(&self, mut range: Range<usize>) -> impl Iterator<Item = &[u8]> + Clone {
        std::iter::from_fn(move || {
            let piece = (!range.is_empty()).then(|| self.piece(range.start))?;
            let piece = &piece[..piece.len().min(range.len())];
            range.start += piece.len();
            Some(piece)
        })
    }
}

/// Room for one incoming message, in one piece or several.
pub trait Sink {
    /// The longest message that fits.
    fn room(&self) -> usize;

    /// The contiguous room from `offset` on: at least a byte, for any offset below the total.
    fn piece_mut(&mut self, offset: usize) -> &mut [u8];
}

/// A tagged buffer in a [`Table`](crate::Table). Its length must not change while it has an STag.
pub trait Region {
    /// The bytes, if nothing else can change them while `self` is borrowed. Only such a region is
    /// sent from without a copy.
    fn stable(&self) -> Option<&[u8]>;

    /// Calls `f` with the bytes, which hold still meanwhile.
    fn view<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T;

    /// Calls `f` with sole use of the bytes. Never called on a region that has read access only.
    fn edit<T>(&mut self, f: impl FnOnce(&mut [u8]) -> T) -> T;
}

/// How far one message has filled its [`Sink`].
///
/// Segments may come in any order (RFC 5041 section 5.3). What they skip is zeroed, so that a
/// message with holes never shows what the buffer held before.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fill {
    end: usize,
}

impl Fill {
    /// Places `payload` at `offset`.
    ///
    /// # Panics
    ///
    /// If it does not fit: the caller checks first.
    #[inline(always)]
    pub fn place(&mut self, sink: &mut (impl Sink + ?Sized), offset: usize, payload: &[u8]) {
        let end = offset + payload.len();
        assert!(end <= sink.room(), "placement beyond the sink");
        let in_order = offset <= self.end && !payload.is_empty();
        match in_order.then(|| sink.piece_mut(offset).get_mut(..payload.len())).flatten() {
            Some(piece) => piece.copy_from_slice(payload),
            None => self.scatter(sink, offset, payload),
        }
        self.end = self.end.max(end);
    }

    #[inline(never)]
    fn scatter(self, sink: &mut (impl Sink + ?Sized), offset: usize, payload: &[u8]) {
        each_piece(sink, self.end..offset, |piece, _| piece.fill(0));
        each_piece(sink, offset..offset + payload.len(), |piece, at| {
            piece.copy_from_slice(&payload[at - offset..][..piece.len()]);
        });
    }
}

impl Source for [u8] {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn piece(&self, offset: usize) -> &[u8] {
        &self[offset..]
    }
}

impl Sink for [u8] {
    #[inline]
    fn room(&self) -> usize {
        self.len()
    }

    #[inline]
    fn piece_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self[offset..]
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }

    fn piece(&self, offset: usize) -> &[u8] {
        &self[offset..]
    }
}

impl Sink for Vec<u8> {
    fn room(&self) -> usize {
        self.len()
    }

    fn piece_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self[offset..]
    }
}

impl Region for Vec<u8> {
    fn stable(&self) -> Option<&[u8]> {
        Some(self)
    }

    fn view<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        f(self)
    }

    fn edit<T>(&mut self, f: impl FnOnce(&mut [u8]) -> T) -> T {
        f(self)
    }
}

#[inline]
fn each_piece(
    sink: &mut (impl Sink + ?Sized),
    mut range: Range<usize>,
    mut f: impl FnMut(&mut [u8], usize),
) {
    while !range.is_empty() {
        let piece = sink.piece_mut(range.start);
        let len = piece.len().min(range.len());
        f(&mut piece[..len], range.start);
        range.start += len;
    }
}
