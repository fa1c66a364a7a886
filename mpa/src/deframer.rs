use crate::{
    Error, Framing, MARKER_INTERVAL, crc,
    framing::{CRC_LEN, LENGTH_LEN, MARKER_LEN, pad_len, until_marker},
};

/// Finds and checks the FPDUs of one direction (RFC 5044 section 6).
///
/// It keeps no bytes: the caller presents the stream from the start of the next FPDU.
#[derive(Clone, Debug)]
pub struct Deframer {
    framing: Framing,
    /// The stream offset of the next FPDU, modulo the marker interval.
    position: usize,
}

/// A whole FPDU that passed its checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fpdu<'a> {
    /// What it carries, without markers.
    pub ulpdu: &'a [u8],
    /// The pad, which a receiver must not check.
    pub pad: &'a [u8],
    /// Its length in the stream.
    pub wire_len: usize,
}

impl Deframer {
    /// A deframer at the first byte after the startup frame.
    pub fn new(framing: Framing) -> Self {
        Self { framing, position: 0 }
    }

    /// The length of the FPDU that `input` starts with or, if `input` is too short to tell, the
    /// length that would tell.
    #[inline]
    pub fn needed(&self, input: &[u8]) -> usize {
        let origin = self.origin();
        let Some(len) = length_at(input, origin) else {
            return origin + LENGTH_LEN;
        };
        let bare = LENGTH_LEN + len + pad_len(len) + CRC_LEN;
        if !self.framing.markers {
            return bare;
        }
        let marked = bare.saturating_sub(until_marker(self.position));
        bare + MARKER_LEN * marked.div_ceil(MARKER_INTERVAL - MARKER_LEN)
    }

    /// Checks the FPDU that `input` starts with, or gives `None` until all of it is there.
    ///
    /// With markers on, the ULPDU is put together in `scratch`.
    #[inline]
    pub fn peek<'a>(
        &self,
        input: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> Result<Option<Fpdu<'a>>, Error> {
        let wire_len = self.needed(input);
        let Some((covered, crc)) = input.get(..wire_len).and_then(<[u8]>::split_last_chunk) else {
            return Ok(None);
        };
        if self.framing.crc && crc::checksum(covered) != u32::from_le_bytes(*crc) {
            return Err(Error::Crc);
        }
        let bare = match self.framing.markers {
            true => self.strip(covered, scratch)?,
            false => covered,
        };
        let len = u16::from_be_bytes([bare[0], bare[1]]);
        let (ulpdu, pad) = bare[LENGTH_LEN..].split_at(len.into());
        Ok(Some(Fpdu { ulpdu, pad, wire_len }))
    }

    /// Moves on by `len` bytes of the stream: past an FPDU, or across a gap in a capture.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.position = (self.position + len % MARKER_INTERVAL) % MARKER_INTERVAL;
    }

    /// Where the length field lies within the next FPDU.
    #[inline]
    fn origin(&self) -> usize {
        if self.framing.markers && self.position == 0 { MARKER_LEN } else { 0 }
    }

    fn strip<'a>(&self, covered: &'a [u8], out: &'a mut Vec<u8>) -> Result<&'a [u8], Error> {
        let mut at = until_marker(self.position);
        if at >= covered.len() {
            return Ok(covered);
        }
        out.clear();
        out.extend_from_slice(&covered[..at]);
        for block in covered[at..].chunks(MARKER_INTERVAL) {
            let Some(([_, _, high, low], run)) = block.split_first_chunk() else {
                return Err(Error::Marker);
            };
            // Section 4.2: the reserved half and the pointer's two low bits are ignored.
            if u16::from_be_bytes([*high, *low]) & !3 != at.saturating_sub(self.origin()) as u16 {
                return Err(Error::Marker);
            }
            out.extend_from_slice(run);
            at += MARKER_INTERVAL;
        }
        Ok(out)
    }
}

#[inline]
fn length_at(input: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*input.get(offset..)?.first_chunk()?).into())
}
