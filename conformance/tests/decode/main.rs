//! The capture decoder, on captures that are made here.

mod capture;
mod files;
mod gaps;
mod reassembly;
mod violations;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(5044), failure_persistence: None, ..Config::default() }
}
