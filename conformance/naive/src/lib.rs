#![doc = include_str!("../README.md")]

mod segment;
mod stream;

pub use segment::{Segment, number, op};
pub use stream::{Flaws, Fpdu, Marker, Stream, seal};

/// The key of a Request.
pub const REQUEST: &[u8] = b"MPA ID Req Frame";
/// The key of a Reply.
pub const REPLY: &[u8] = b"MPA ID Rep Frame";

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
