//! The shards that a process's queues share.

use std::io;

use super::{
    driver::{Core, Source},
    handle::Shard,
    pool::Pool,
    worker::{Assignment, processors},
};
use crate::fork::PerProcess;

/// Queues beyond this many, or beyond one for each processor, share their shards.
const MIN_SHARDS: usize = 8;

impl Shard {
    /// The least busy of the few shards that this process has worker threads for. A tokio runtime with one
    /// thread is given the same shard each time.
    pub fn shared() -> io::Result<Self> {
        static SHARDS: PerProcess<Pool<Core>> = PerProcess::new();
        let make = || {
            let source = Source::kernel()?;
            let worker = source.poller().map(Assignment::new).transpose()?;
            Ok(Core::new(source, worker))
        };
        let take = || SHARDS.get().take(processors().max(MIN_SHARDS), make).map(Self);
        #[cfg(feature = "tokio")]
        return super::tokio::own_shard_or(take);
        #[cfg(not(feature = "tokio"))]
        take()
    }
}
