//! A queue pair: one link under its own lock, driven by a shard and completing to its queues.

mod context;
mod link;
mod pair;

pub use self::{
    context::{Completions, Context, Io, Queue, Resume},
    link::{Link, Status, Transmit},
    pair::{Locked, QueuePair, Queues},
};
