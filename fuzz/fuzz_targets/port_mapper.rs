//! The `port_mapper` target.

#![cfg_attr(fuzzing, no_main)]

iwarp_fuzz::main!(port_mapper);
