//! Tools that examine iWARP implementations on the wire.

pub mod decode;
pub mod lab;
pub mod peer;
pub mod rping;
pub mod suite;
