//! What two ends of ours add to iWARP to keep InfiniBand's promises. It touches no socket, and is public for fuzzing.
//!
//! `docs/run-wire.md` has the format.

pub mod receiver;
pub mod waiting;
pub mod wire;

pub(crate) mod ledger;
pub(crate) mod sender;
