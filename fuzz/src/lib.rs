//! The bodies of the fuzz targets. Each takes any bytes, and panics if an invariant breaks.
//!
//! `cargo test` runs each on its corpus and on seeded random input. See `docs/fuzzing.md`.

mod dice;
mod grants;
mod oracle;
mod shared_keys;
mod solo;
mod targets;
#[cfg(test)]
mod tests;

pub use targets::*;

/// Makes a binary of a target: libFuzzer's under `cargo fuzz`, and otherwise one that replays the
/// files that it is given.
#[macro_export]
macro_rules! main {
    ($target:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$target(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut paths = std::env::args_os().skip(1);
            paths.try_for_each(|path| std::fs::read(path).map(|input| $crate::$target(&input)))
        }
    };
}
