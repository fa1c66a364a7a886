//! MPA and the atomics, done the slow and obvious way.

use iwarp_rdmap::mpa::Framing;

/// The key of a Request.
pub const REQUEST: &[u8] = b"MPA ID Req Frame";
/// The key of a Reply.
pub const REPLY: &[u8] = b"MPA ID Rep Frame";

/// One direction of an FPDU stream, walked a word at a time (RFC 5044 section 4).
#[derive(Clone, Debug, Default)]
pub struct Stream {
    /// Markers and CRC.
    pub framing: Framing,
    /// The bytes since the startup frame.
    pub offset: usize,
}

impl Stream {
    /// A stream at its first byte.
    pub fn new(framing: Framing) -> Self {
        Self { framing, offset: 0 }
    }

    /// The next FPDU.
    pub fn frame(&mut self, ulpdu: &[u8]) -> Vec<u8> {
        let mut bare = [&(ulpdu.len() as u16).to_be_bytes(), ulpdu].concat();
        bare.resize(bare.len().next_multiple_of(4) + 4, 0);
        let (mut fpdu, mut length_at) = (Vec::new(), None);
        for word in bare.chunks(4) {
            if self.has_marker_at(fpdu.len()) {
                let pointer = length_at.map_or(0, |at| fpdu.len() - at) as u16;
                fpdu.extend_from_slice(&u32::from(pointer).to_be_bytes());
            }
            length_at.get_or_insert(fpdu.len());
            fpdu.extend_from_slice(word);
        }
        if self.framing.crc {
            seal(&mut fpdu);
        }
        self.offset += fpdu.len();
        fpdu
    }

    /// The ULPDU that `input` starts with and the length of its FPDU, or else the error code of
    /// section 8. `None` until the FPDU is whole.
    pub fn parse(&mut self, input: &[u8]) -> Option<Result<(Vec<u8>, usize), u8>> {
        let length_at = if self.has_marker_at(0) { 4 } else { 0 };
        let len = number(input.get(length_at..length_at + 2)?) as usize;
        input.get(len)?;
        let (mut bare, mut at, mut misplaced) = (Vec::new(), 0, false);
        while bare.len() < 2 + len + 4 {
            let word = input.get(at..at + 4)?;
            if self.has_marker_at(at) {
                misplaced |= number(&word[2..]) & !3 != at.saturating_sub(length_at) as u64 % 65536;
            } else {
                bare.extend_from_slice(word);
            }
            at += 4;
        }
        if self.framing.crc && crc32c::crc32c(&input[..at - 4]).to_le_bytes() != input[at - 4..at] {
            return Some(Err(2));
        }
        if misplaced {
            return Some(Err(3));
        }
        self.offset += at;
        Some(Ok((bare[2..2 + len].to_vec(), at)))
    }

    fn has_marker_at(&self, at: usize) -> bool {
        self.framing.markers && (self.offset + at).is_multiple_of(512)
    }
}

/// Makes the last four bytes of `fpdu` the CRC of the others.
pub fn seal(fpdu: &mut [u8]) {
    let (covered, crc) = fpdu.split_last_chunk_mut().expect("a CRC field");
    *crc = crc32c::crc32c(covered).to_le_bytes();
}

/// A Request or Reply. `private_data` includes any enhanced word.
pub fn startup(key: &[u8], flags: u8, revision: u8, private_data: &[u8]) -> Vec<u8> {
    let len = (private_data.len() as u16).to_be_bytes();
    [key, &[flags, revision], &len, private_data].concat()
}

/// The value that the 52 bytes of an Atomic Request make of `original`, a bit at a time (RFC 7306
/// section 5.1).
pub fn atomic(request: &[u8], original: u64) -> u64 {
    let [data, mask, compare, compare_mask] =
        [20, 28, 36, 44].map(|at| number(&request[at..][..8]));
    let bit = |word: u64, index: u32| word >> index & 1;
    let matches = (0..64).all(|i| bit(compare_mask, i) == 0 || bit(compare, i) == bit(original, i));
    let (mut new, mut carry) = (0, 0);
    for i in 0..64 {
        let sum = bit(original, i) + bit(data, i) + carry;
        carry = if bit(mask, i) == 1 { 0 } else { sum / 2 };
        new |= match request[3] & 0xf {
            0 => sum % 2,
            _ if matches && bit(mask, i) == 1 => bit(data, i),
            _ => bit(original, i),
        } << i;
    }
    new
}

/// A big-endian field of up to eight bytes.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
