use iwarp_naive::{Flaws, Fpdu, Stream};
use iwarp_rdmap::mpa::Framing;

/// Frames and deframes one direction of a stream (RFC 5044 section 4).
#[derive(Clone, Copy, Debug, Default)]
pub struct Codec(Stream);

impl Codec {
    /// A codec at the first byte after the startup frame.
    pub fn new(framing: Framing) -> Self {
        Self(Stream::new(framing))
    }

    /// How this direction is framed.
    pub fn framing(&self) -> Framing {
        self.0.framing
    }

    /// The bytes of all FPDUs so far.
    pub fn position(&self) -> usize {
        self.0.offset
    }

    /// The next FPDU of the stream. With CRCs off, its CRC field is zero.
    ///
    /// # Panics
    ///
    /// If `ulpdu` is longer than 65,535 bytes.
    pub fn frame(&mut self, ulpdu: &[u8], flaws: Flaws) -> Vec<u8> {
        self.0.frame_flawed(ulpdu, flaws)
    }

    /// Takes the FPDU that `input` starts with, or gives `None` until all of it is there.
    pub fn deframe(&mut self, input: &[u8]) -> Option<Fpdu> {
        self.0.deframe(input)
    }
}
