//! The device's objects. They know nothing of how C holds them.

pub(crate) mod async_events;
pub(crate) mod attributes;
pub(crate) mod buffer;
pub(crate) mod completion_queue;
pub(crate) mod domain;
pub(crate) mod queue_pair;
pub(crate) mod receive_queue;
pub(crate) mod route;
mod spinning;
