//! The arithmetic of FPDU layout (RFC 5044 section 4).

/// The largest ULPDU that may be sent (RFC 5044 section 3).
pub const MAX_ULPDU: usize = 64768;

/// The distance between markers in the stream (RFC 5044 section 4.3).
pub const MARKER_INTERVAL: usize = 512;

/// How one direction of a connection is framed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Framing {
    /// Whether the stream carries markers.
    pub markers: bool,
    /// Whether the CRC field holds a CRC.
    pub crc: bool,
}

impl Framing {
    /// The largest ULPDU whose FPDU fits a TCP segment of `emss` bytes (RFC 5044 section 4.5).
    #[inline]
    pub fn mulpdu(self, emss: usize) -> usize {
        let markers = match self.markers {
            true => MARKER_LEN * emss.div_ceil(MARKER_INTERVAL),
            false => 0,
        };
        emss.saturating_sub(LENGTH_LEN + CRC_LEN + markers + emss % 4).clamp(MIN_MULPDU, MAX_ULPDU)
    }
}

pub(crate) const LENGTH_LEN: usize = 2;
pub(crate) const CRC_LEN: usize = 4;
pub(crate) const MARKER_LEN: usize = 4;
const MIN_MULPDU: usize = 128;

/// The pad that follows a ULPDU.
#[inline]
pub(crate) fn pad_len(ulpdu_len: usize) -> usize {
    (LENGTH_LEN + ulpdu_len).wrapping_neg() % 4
}

/// The bytes from stream offset `position` to the next marker: zero if one is due there.
#[inline]
pub(crate) fn until_marker(position: usize) -> usize {
    position.wrapping_neg() % MARKER_INTERVAL
}
