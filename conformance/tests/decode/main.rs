//! The capture decoder, on captures that are made here.

mod capture;
mod files;
mod formats;
mod gaps;
mod joining;
mod lawful;
mod reassembly;
mod tunnels;
mod violations;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(5044), failure_persistence: None, ..Config::default() }
}
