#![doc = include_str!("../README.md")]

mod activity;
mod clock;
mod cm;
mod completion_queue;
mod config;
mod error;
mod fork;
mod gathering;
mod lingering;
mod memory;
mod preemption;
mod progress;
mod queue_pair;
mod receive_queue;
mod shard;
mod signal;
mod sync;
#[cfg(feature = "pcap")]
mod tap;
mod tcp;
mod transport;
mod tuning;
mod workspace;

pub use clock::Clock;
pub use cm::{Greeting, Listener, Request, port_mapper};
pub use completion_queue::{CompletionQueue, Entry};
pub use config::Config;
pub use error::{Error, Refused, Rejection, Result};
pub use fork::{PerProcess, Process};
pub use gathering::Post;
pub use iwarp_rdmap as rdmap;
pub use memory::{
    Accessor, Denial, Domain, KeyError, Region, Sharing, StreamId, read_racy, write_racy,
};
pub use queue_pair::{
    Completions, Context, Io, Link, Locked, Queue, QueuePair, Queues, Resume, Status, Transmit,
};
pub use receive_queue::SharedReceiveQueue;
pub use shard::{
    Caller, EventLoop, Events, Interest, Next, Ran, Readiness, Registration, Shard, Task, Turn,
};
pub use signal::{Signal, WaiterId};
pub use sync::contain;
#[cfg(feature = "pcap")]
pub use tap::{Direction, Flow, Tap};
pub use tcp::{Origin, Receive, Step, TcpLink};
pub use transport::{ByteStream, Reclaimed, Transport, route_source};
#[cfg(feature = "bench-tuning")]
pub use tuning::Optimisation;
