//! The `iwarp` command on loopback, as a user runs it.

mod agent;
mod failures;
mod interrupts;
mod perf;
mod ping;
mod running;
