#![doc = include_str!("../README.md")]

mod bounce;
mod cm;
mod daemon;
mod device;
mod domain;
mod driver;
mod endpoint;
mod error;
mod events;
mod failure;
mod ffi;
mod inventory;
mod link;
mod listener;
mod memory;
mod receives;
mod regions;
mod registrations;
mod sends;
mod tag;
mod terms;
mod verbs;
mod wire;

pub use device::{Features, Limits, Rnic};
pub use driver::Driver;
pub use endpoint::Endpoint;
pub use error::{Error, Refused, Result, Unavailable};
pub use ffi::load_libraries;
pub use inventory::{DeviceKind, known_devices, local_addresses, refresh_devices};
pub use link::{Fallback, RnicLink, Settings, Unsent};
pub use listener::{Listener, Request};
pub use memory::{Memory, Span};
pub use receives::SharedReceives;
pub use registrations::Registrations;
pub use terms::MAX_PRIVATE_DATA;
