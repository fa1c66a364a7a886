//! The `infiniband` target.

#![cfg_attr(fuzzing, no_main)]

iwarp_fuzz::main!(infiniband);
