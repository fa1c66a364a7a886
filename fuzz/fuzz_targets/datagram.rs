//! The `datagram` target.

#![cfg_attr(fuzzing, no_main)]

iwarp_fuzz::main!(datagram);
