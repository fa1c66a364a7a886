#![doc = include_str!("../README.md")]

mod address;
mod awaited;
mod backend;
mod backlog;
mod choice;
mod completion;
mod config;
mod connection;
mod device;
mod error;
mod exposed;
mod futures;
mod greeter;
mod handle;
mod hook;
mod incoming;
mod keys;
mod link;
mod listener;
#[cfg_attr(
    not(feature = "rnic"),
    expect(dead_code, unused_imports, reason = "only a device registers memory")
)]
mod memory;
mod needs;
mod offload;
mod outgoing;
mod proxy;
mod queue;
mod receive_queue;
mod report;
pub mod sim;
mod simulation;
#[cfg(feature = "pcap")]
mod tap;
mod waiting;
mod work;

pub use backend::{Backend, Capabilities};
pub use choice::devices;
pub use completion::{Completion, ConnectionId, Event, Outcome};
pub use config::Config;
pub use connection::Connection;
pub use device::{Device, DeviceKind, Limits};
pub use error::{Blame, Error, Reason, Result};
pub use exposed::Exposed;
pub use futures::{AsyncConnection, Holding, Operation};
pub use hook::{Handled, Handler, Hook};
pub use incoming::{Accepting, Incoming};
pub use iwarp_engine::rdmap::{
    Counters, Fault, Kind, Nudge, Received, Refusal, State, Wait,
    ddp::{Access, Stag},
    mpa::{Enhanced, Frame, Framing, NO_NEGOTIATION, Negotiated, Revision, Rtr, RtrSet, policy},
    wire::{Atomic, Terminate, TerminateCode},
};
#[cfg(feature = "pcap")]
pub use iwarp_engine::{Direction, Flow};
pub use iwarp_engine::{Reclaimed, Rejection};
pub use listener::Listener;
pub use memory::{
    Arena, Buffer, Exposable, Memory, Payload, Pool, PostError, RemoteBuffer, SharedBuffer,
    SharedRegion, Sink,
};
pub use needs::Needs;
pub use outgoing::{Outgoing, Replied};
pub use queue::CompletionQueue;
pub use receive_queue::ReceiveQueue;
#[cfg(feature = "pcap")]
pub use tap::Tap;
pub use work::Work;

/// Compiles the code of the guide. The file is a link, so that it goes into the package.
#[cfg(all(doctest, feature = "pcap", feature = "tokio"))]
#[doc = include_str!("guide.md")]
mod guide {}

/// Compiles the code of the repository's README, which is linked in the same way.
#[cfg(doctest)]
#[doc = include_str!("overview.md")]
mod overview {}
