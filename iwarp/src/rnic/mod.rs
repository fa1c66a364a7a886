//! The offload back end: an iWARP device, through librdmacm and libibverbs.
//!
//! `ffi` declares the C interface, and `cm` and `verbs` own its objects. The rest is built on those.

mod acceptor;
mod choice;
mod cm;
mod context;
mod device;
mod domain;
mod driver;
mod ending;
mod events;
mod failure;
mod ffi;
mod inventory;
mod linger;
mod link;
mod polling;
mod receives;
mod regions;
mod sends;
mod startup;
mod tag;
mod verbs;

pub(crate) use acceptor::{Acceptor, Request};
pub(crate) use choice::{dial, listen};
pub(crate) use context::Context;
pub use inventory::{Device, DeviceKind, Limits, devices};
pub(crate) use link::RnicLink;
pub(crate) use receives::SharedReceives;
pub(crate) use startup::check_step;
