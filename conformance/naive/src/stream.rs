//! FPDUs, a word at a time (RFC 5044 section 4).

use iwarp_rdmap::mpa::Framing;

/// One direction of an FPDU stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stream {
    /// Markers and CRC.
    pub framing: Framing,
    /// The bytes since the startup frame.
    pub offset: usize,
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

impl Stream {
    /// A stream at its first byte.
    pub fn new(framing: Framing) -> Self {
        Self { framing, offset: 0 }
    }

    /// The next FPDU, with no flaw.
    pub fn frame(&mut self, ulpdu: &[u8]) -> Vec<u8> {
        self.frame_flawed(ulpdu, Flaws::default())
    }

    /// The next FPDU. With CRCs off, its CRC field is zero.
    ///
    /// # Panics
    ///
    /// If `ulpdu` is longer than 65,535 bytes.
    pub fn frame_flawed(&mut self, ulpdu: &[u8], flaws: Flaws) -> Vec<u8> {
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
        self.offset += wire.len();
        wire
    }

    /// The ULPDU that `input` starts with and the length of its FPDU, or else the error code of
    /// section 8. `None` until the FPDU is whole.
    pub fn parse(&mut self, input: &[u8]) -> Option<Result<(Vec<u8>, usize), u8>> {
        let mut after = *self;
        let fpdu = after.deframe(input)?;
        if self.framing.crc && !fpdu.crc_matches {
            return Some(Err(2));
        }
        if fpdu.markers.iter().any(|it| it.value & 0xfffc != it.due) {
            return Some(Err(3));
        }
        *self = after;
        Some(Ok((fpdu.ulpdu, fpdu.wire.len())))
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
        self.offset += at + 4;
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
        let due = |at: usize| self.framing.markers && (self.offset + at).is_multiple_of(512);
        let length_field = if due(0) { 4 } else { 0 };
        due(at).then(|| at.saturating_sub(length_field) as u32 & 0xffff)
    }
}

/// Makes the last four bytes of `fpdu` the CRC of the others.
pub fn seal(fpdu: &mut [u8]) {
    let (covered, crc) = fpdu.split_last_chunk_mut().expect("a CRC field");
    *crc = crc32c::crc32c(covered).to_le_bytes();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Segment, op};

    const MARKED: Framing = Framing { markers: true, crc: true };

    #[test]
    fn figures_5_and_6_of_rfc_5044() {
        let send = |msn| Segment::untagged(op::SEND, msn, &[0; 24]);
        let zeros = "00".repeat(24);
        let first = format!("00000000002a414300000000000000000000000100000000{zeros}52239983");
        let second = format!("002a41430000000000000000000000020000000000000014{zeros}84925898");
        for (offset, segment, expected) in [(0, send(1), first), (0x1ec, send(2), second)] {
            let stream = Stream { framing: MARKED, offset };
            let wire = { stream }.frame(&segment.emit());
            assert_eq!(hex::encode(&wire), expected);
            assert_eq!({ stream }.deframe(&wire[..wire.len() - 1]), None);
            let fpdu = { stream }.deframe(&wire).unwrap();
            assert!(fpdu.crc_matches);
            assert_eq!(fpdu.markers[0].value, fpdu.markers[0].due);
            assert_eq!(Segment::parse(&fpdu.ulpdu), Some(segment));
        }
    }

    #[test]
    fn flaws_are_seen_as_sent() {
        let flaws = Flaws { pad: 7, marker: 3, crc: 1 };
        let wire = Stream::new(MARKED).frame_flawed(&[1; 601], flaws);
        let fpdu = Stream::new(MARKED).deframe(&wire).unwrap();
        let markers: Vec<_> = fpdu.markers.iter().map(|it| (it.at, it.value)).collect();
        assert_eq!(markers, [(0, 3), (512, 508 ^ 3)]);
        assert_eq!((fpdu.pad, fpdu.crc_matches), (vec![7], false));
        assert_eq!(fpdu.ulpdu, [1; 601]);
    }
}
