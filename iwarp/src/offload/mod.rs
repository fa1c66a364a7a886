//! The offload back end in this crate's types. Without the `rnic` feature, those have no values.

#[cfg(not(feature = "rnic"))]
mod absent;
#[cfg(feature = "rnic")]
mod convert;
#[cfg(feature = "rnic")]
mod link;
#[cfg(feature = "rnic")]
mod memory;

#[cfg(not(feature = "rnic"))]
pub(crate) use absent::{Offloaded, SharedReceives};
#[cfg(feature = "rnic")]
pub(crate) use {
    convert::capabilities,
    link::{Offloaded, Standby},
};

#[cfg(feature = "rnic")]
pub(crate) type SharedReceives = iwarp_rnic::SharedReceives<crate::memory::Posted>;
