//! Tools that examine iWARP implementations on the wire.

pub mod lab;
pub mod peer;
pub mod rping;
