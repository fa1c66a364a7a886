use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

macro_rules! suites {
    ($($target:ident: $cases:literal of $len:literal bytes,)*) => {$(
        mod $target {
            use super::*;

            #[test]
            fn corpus() {
                replay(include_str!(concat!("../seeds/", stringify!($target), ".hex")), crate::$target);
            }

            proptest! {
                #![proptest_config(config($cases))]

                #[test]
                fn random(input in vec(any::<u8>(), 0..$len)) {
                    crate::$target(&input);
                }
            }
        }
    )*};
}

suites! {
    startup: 1000 of 60 bytes,
    datagram: 1000 of 40 bytes,
    fpdu: 100 of 80 bytes,
    placement: 200 of 600 bytes,
    hostile: 200 of 400 bytes,
    sequence: 300 of 600 bytes,
    pair: 300 of 1000 bytes,
    domain: 300 of 1000 bytes,
    capture: 300 of 300 bytes,
    port_mapper: 2000 of 80 bytes,
    infiniband: 1500 of 200 bytes,
    channel: 500 of 600 bytes,
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(5040),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn replay(seeds: &str, target: fn(&[u8])) {
    assert!(!seeds.is_empty());
    for line in seeds.lines() {
        println!("{line}");
        target(&iwarp_testkit::hex(line));
    }
}
