//! Owners for the objects of librdmacm and libibverbs. Each call is the library's, and no more.
#![allow(unsafe_code)]

mod cm;
mod memory;
mod object;
mod queue_pair;

pub(super) use self::{
    cm::{Channel, Event, Id},
    queue_pair::{Operation, QueuePair, Scratch},
};
