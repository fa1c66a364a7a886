//! Shards: what turns events, deadlines and posts into runs of a task, and on which thread.

mod driver;
mod handle;
#[cfg(all(test, loom))]
mod model;
#[cfg_attr(all(test, loom), path = "model/poller.rs")]
mod poller;
mod pool;
mod runtime;
mod schedule;
mod shared;
mod sleeper;
mod task;
#[cfg(feature = "tokio")]
mod tokio;
mod worker;

pub(crate) use self::driver::Urgency;
pub use self::{
    driver::Caller,
    handle::{EventLoop, Registration, Shard},
    poller::Interest,
    task::{Events, Next, Ran, Readiness, Task, Turn},
};
