//! The protocol, with no socket, clock or thread.
//!
//! Feed a [`Machine`] with `handle_*`, and act for the application with the other methods. After
//! either, call [`transmit`](Machine::transmit) and drain [`poll_topic`](Machine::poll_topic).
//!
//! Frames are written only into a Send that already has its credit. What is owed to the peer waits
//! as a mark on its stream or call, so a peer that withholds credits makes no queue grow.

mod bodies;
mod calling;
mod client;
mod lifetime;
mod link;
mod reader;
mod server;
mod serving;
mod state;
mod streaming;
mod streams;
mod terms;

pub use self::{
    bodies::Landed,
    client::{CallId, Window},
    server::RequestId,
    state::Machine,
    streams::Ticket,
    terms::{Stop, Topic, Transport},
};
