use iwarp_rdmap::ddp::{Region, Sink, Source};

/// What a buffer holds before anything is placed in it.
pub const STALE: u8 = 0xee;

/// Memory to post or expose, whole or as if scattered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// The contents.
    pub bytes: Vec<u8>,
    /// The length of each piece, or zero for one piece. A region in pieces is not stable.
    pub piece: usize,
}

impl Buffer {
    /// Room for `len` bytes.
    pub fn stale(len: usize) -> Self {
        vec![STALE; len].into()
    }

    fn piece_end(&self, offset: usize) -> usize {
        let end = (offset + 1).checked_next_multiple_of(self.piece);
        end.unwrap_or(usize::MAX).min(self.bytes.len())
    }
}

/// `len` bytes that differ with `seed`, and from themselves when shifted.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 8);
    for index in 0..len.div_ceil(8) as u64 {
        let word = (seed << 32 | (index + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bytes.extend_from_slice(&(word ^ word >> 32).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

impl<T: Into<Vec<u8>>> From<T> for Buffer {
    fn from(bytes: T) -> Self {
        Self { bytes: bytes.into(), piece: 0 }
    }
}

impl Source for Buffer {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn piece(&self, offset: usize) -> &[u8] {
        &self.bytes[offset..self.piece_end(offset)]
    }
}

impl Sink for Buffer {
    fn room(&self) -> usize {
        self.bytes.len()
    }

    fn piece_mut(&mut self, offset: usize) -> &mut [u8] {
        let end = self.piece_end(offset);
        &mut self.bytes[offset..end]
    }
}

impl Region for Buffer {
    fn stable(&self) -> Option<&[u8]> {
        (self.piece == 0).then_some(&self.bytes)
    }

    fn view<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        f(&self.bytes)
    }

    fn edit<T>(&mut self, f: impl FnOnce(&mut [u8]) -> T) -> T {
        f(&mut self.bytes)
    }
}
