//! The datagrams of `iwarp run`'s UD queue pairs.

use iwarp_verbs::datagram::{Error, Header};

/// The parser takes exactly the datagrams that the documented layout allows, and reads each field from
/// its place.
pub fn datagram(input: &[u8]) {
    check(input);
    check(&[b"iWUD\x01", input].concat());
    // A header that is right but for what `input` does to it, and a payload of about the MTU.
    if let Some((&[at, bits, len], rest)) = input.split_first_chunk() {
        let mut bytes = [b"iWUD\x01\x01\0\0\0\0\0\0", rest].concat();
        bytes.resize(20 + 4096 - 128 + usize::from(len), 0);
        bytes[usize::from(at % 32)] ^= bits;
        check(&bytes);
    }
}

fn check(bytes: &[u8]) {
    let word = |at: usize| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap());
    let valid = (20..=20 + 4096).contains(&bytes.len())
        && bytes.starts_with(b"iWUD\x01")
        && bytes[5] < 4
        && word(8) < 1 << 20
        && (bytes[5] & 1 == 1 || word(16) == 0);
    match Header::parse(bytes) {
        Ok((Header { solicited, class, qkey, immediate }, payload)) => {
            assert!(valid);
            assert_eq!((class.traffic_class, class.hop_limit), (bytes[6], bytes[7]));
            assert_eq!((class.flow_label, qkey, payload), (word(8), word(12), &bytes[20..]));
            assert_eq!(immediate, (bytes[5] & 1 == 1).then(|| word(16)));
            assert_eq!(solicited, bytes[5] & 2 == 2);
        }
        Err(Error::Version(version)) => assert!(version != 1 && version == bytes[4]),
        Err(_) => assert!(!valid),
    }
}
