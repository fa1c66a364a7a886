//! CRC32C, from whichever library is compiled in.

pub(crate) use backend::{Digest, checksum};

#[cfg(feature = "crc-fast")]
mod backend {
    #[inline]
    pub(crate) fn checksum(bytes: &[u8]) -> u32 {
        crc_fast::crc32_iscsi(bytes)
    }

    pub(crate) struct Digest(crc_fast::Digest);

    impl Digest {
        pub(crate) fn new() -> Self {
            Self(crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi))
        }

        pub(crate) fn update(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        pub(crate) fn finish(&self) -> u32 {
            self.0.finalize() as u32
        }
    }
}

#[cfg(not(feature = "crc-fast"))]
mod backend {
    pub(crate) use crc32c::crc32c as checksum;

    pub(crate) struct Digest(u32);

    impl Digest {
        pub(crate) fn new() -> Self {
            Self(0)
        }

        pub(crate) fn update(&mut self, bytes: &[u8]) {
            self.0 = crc32c::crc32c_append(self.0, bytes);
        }

        pub(crate) fn finish(&self) -> u32 {
            self.0
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn standard_check_value() {
        assert_eq!(checksum(b"123456789"), 0xe306_9283);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5044), ..Default::default() })]

        #[test]
        fn libraries_agree(head in vec(any::<u8>(), 0..300), tail in vec(any::<u8>(), 0..5000)) {
            let whole = [&head[..], &tail].concat();
            let mut digest = Digest::new();
            digest.update(&head);
            digest.update(&tail);
            prop_assert_eq!(digest.finish(), crc32c::crc32c(&whole));
            prop_assert_eq!(checksum(&whole), crc32c::crc32c(&whole));
        }
    }
}
