#![doc = include_str!("../README.md")]

mod address;
mod backend;
mod completion;
mod config;
mod connection;
mod engine;
mod error;
mod incoming;
mod link;
mod listener;
mod memory;
mod outgoing;
mod queue;
mod reactor;
mod receive_queue;
mod rnic;
pub mod sim;
#[cfg(feature = "pcap")]
mod tap;
mod tcp;
mod work;

pub use backend::{Backend, Capabilities, Reason};
pub use completion::{Completion, ConnectionId, Outcome};
pub use config::Config;
pub use connection::{Connection, Event};
pub use error::{Blame, Error, PostError, Rejection, Result};
pub use incoming::{Accepting, Incoming};
pub use iwarp_rdmap::{
    Counters, Fault, Kind, Nudge, Received, Refusal, State, Wait,
    ddp::{Access, Stag},
    mpa::{Enhanced, Frame, Framing, NO_NEGOTIATION, Negotiated, Revision, Rtr, RtrSet, policy},
    wire::{Atomic, Terminate, TerminateCode},
};
pub use listener::Listener;
pub use memory::{
    Buffer, Exposable, Exposed, Memory, Payload, Pool, RemoteBuffer, SharedBuffer, SharedRegion,
    Sink,
};
pub use outgoing::{Outgoing, Replied};
pub use queue::CompletionQueue;
pub use receive_queue::ReceiveQueue;
pub use rnic::{Device, DeviceKind, Limits, devices};
#[cfg(feature = "pcap")]
pub use tap::{Direction, Flow, Tap};
pub use tcp::Reclaimed;
pub use work::Work;

/// Compiles the code of the guide. The file is a link, so that it goes into the package.
#[cfg(all(doctest, feature = "pcap", feature = "tokio"))]
#[doc = include_str!("guide.md")]
mod guide {}

/// Compiles the code of the repository's README, which is linked in the same way.
#[cfg(doctest)]
#[doc = include_str!("overview.md")]
mod overview {}
