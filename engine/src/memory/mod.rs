//! Registered memory: keys over raw ranges, and copies that may race with a peer.

mod accessor;
mod domain;
#[cfg(all(test, loom))]
mod model;
mod pin;
mod racy;

pub use self::{
    accessor::{Accessor, Denial},
    domain::{Domain, KeyError, Region, Sharing, StreamId},
    racy::{read_racy, write_racy},
};
