//! FPDUs, a word at a time. The stack's own framer cannot break a rule, and its deframer hides what
//! a receiver must ignore, so neither will do for a peer that tests them.

use iwarp_rdmap::mpa::{Framing, MARKER_INTERVAL};

/// Frames and deframes one direction of a stream (RFC 5044 section 4).
#[derive(Clone, Copy, Debug, Default)]
pub struct Codec {
    framing: Framing,
    /// The stream offset of the next FPDU.
    position: usize,
}

/// Departures from the FPDU format. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flaws {
    /// The value of each pad byte.
    pub pad: u8,
    /// Bits to flip in each marker, before the CRC is taken.
    pub marker: u32,
    /// Bits to flip in the CRC field.
    pub crc: u32,
}

/// An FPDU as it came, with nothing checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fpdu {
    /// Its bytes in the stream.
    pub wire: Vec<u8>,
    /// What it carries.
    pub ulpdu: Vec<u8>,
    /// The pad.
    pub pad: Vec<u8>,
    /// The markers in it, a leading one included.
    pub markers: Vec<Marker>,
    /// Whether the CRC field holds the CRC32C of the rest, be CRCs on or off.
    pub crc_matches: bool,
}

/// A marker as it came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    /// Where it lies in [`Fpdu::wire`].
    pub at: usize,
    /// The reserved half and FPDUPTR.
    pub value: u32,
    /// The value that it ought to have.
    pub due: u32,
}

impl Codec {
    /// A codec at the first byte after the startup frame.
    pub fn new(framing: Framing) -> Self {
        Self { framing, position: 0 }
    }

    /// How this direction is framed.
    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// The bytes of all FPDUs so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The next FPDU of the stream. With CRCs off, its CRC field is zero.
    ///
    /// # Panics
    ///
    /// If `ulpdu` is longer than 65,535 bytes.
    pub fn frame(&mut self, ulpdu: &[u8], flaws: Flaws) -> Vec<u8> {
        let len = u16::try_from(ulpdu.len()).expect("a ULPDU of at most 65,535 bytes");
        let mut bare = [&len.to_be_bytes(), ulpdu].concat();
        bare.resize(bare.len().next_multiple_of(4), flaws.pad);
        let mut wire = Vec::with_capacity(bare.len() + 4);
        // The empty word stands for the CRC, which a marker may precede too.
        for word in bare.chunks(4).chain([&[][..]]) {
            if let Some(due) = self.marker_at(wire.len()) {
                wire.extend((due ^ flaws.marker).to_be_bytes());
            }
            wire.extend_from_slice(word);
        }
        let crc = if self.framing.crc { crc32c::crc32c(&wire) } else { 0 };
        wire.extend((crc ^ flaws.crc).to_le_bytes());
        self.position += wire.len();
        wire
    }

    /// Takes the FPDU that `input` starts with, or gives `None` until all of it is there.
    pub fn deframe(&mut self, input: &[u8]) -> Option<Fpdu> {
        let (mut bare, mut markers, mut at) = (Vec::new(), Vec::new(), 0);
        let (end, crc) = loop {
            let word = *input.get(at..)?.first_chunk::<4>()?;
            let end = bare.first_chunk().map(|len| u16::from_be_bytes(*len));
            match (self.marker_at(at), end.map(|len| 2 + usize::from(len))) {
                (Some(due), _) => {
                    let value = u32::from_be_bytes(word);
                    markers.push(Marker { at, value, due });
                }
                (None, Some(end)) if bare.len() >= end => break (end, u32::from_le_bytes(word)),
                (None, Some(end)) if input.len() < end => return None,
                (None, _) => bare.extend_from_slice(&word),
            }
            at += 4;
        };
        self.position += at + 4;
        Some(Fpdu {
            wire: input[..at + 4].to_vec(),
            ulpdu: bare[2..end].to_vec(),
            pad: bare[end..].to_vec(),
            markers,
            crc_matches: crc32c::crc32c(&input[..at]) == crc,
        })
    }

    /// The marker that is due `at` bytes into the next FPDU, if one is.
    fn marker_at(&self, at: usize) -> Option<u32> {
        let due = |at: usize| {
            self.framing.markers && (self.position + at).is_multiple_of(MARKER_INTERVAL)
        };
        let length_field = if due(0) { 4 } else { 0 };
        due(at).then(|| at.saturating_sub(length_field) as u32 & 0xffff)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Segment, *};

    const MARKED: Framing = Framing { markers: true, crc: true };

    #[test]
    fn figures_5_and_6_of_rfc_5044() {
        let send = |msn| Segment { msn: Some(msn), ..Segment::send([0; 24]) };
        let zeros = "00".repeat(24);
        let first = format!("00000000002a414300000000000000000000000100000000{zeros}52239983");
        let second = format!("002a41430000000000000000000000020000000000000014{zeros}84925898");
        for (position, segment, expected) in [(0, send(1), first), (0x1ec, send(2), second)] {
            let codec = Codec { framing: MARKED, position };
            let wire = { codec }.frame(&segment.emit(), Flaws::default());
            assert_eq!(hex::encode(&wire), expected);
            assert_eq!({ codec }.deframe(&wire[..wire.len() - 1]), None);
            let fpdu = { codec }.deframe(&wire).unwrap();
            assert!(fpdu.crc_matches);
            assert_eq!(fpdu.markers[0].value, fpdu.markers[0].due);
            assert_eq!(Segment::parse(&fpdu.ulpdu), Some(segment));
        }
    }

    #[test]
    fn flaws_are_seen_as_sent() {
        let flaws = Flaws { pad: 7, marker: 3, crc: 1 };
        let wire = Codec::new(MARKED).frame(&[1; 601], flaws);
        let fpdu = Codec::new(MARKED).deframe(&wire).unwrap();
        let markers: Vec<_> = fpdu.markers.iter().map(|it| (it.at, it.value)).collect();
        assert_eq!(markers, [(0, 3), (512, 508 ^ 3)]);
        assert_eq!((fpdu.pad, fpdu.crc_matches), (vec![7], false));
        assert_eq!(fpdu.ulpdu, [1; 601]);
    }
}
