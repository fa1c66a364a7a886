//! The `cache` example, as it is.

#[path = "../../../iwarp/examples/cache/client.rs"]
mod client;
#[path = "../../../iwarp/examples/cache/server.rs"]
mod server;
#[path = "../../../iwarp/examples/cache/wire.rs"]
pub(super) mod wire;

use std::net::SocketAddr;

use anyhow::Result;
use iwarp::{Arena, Buffer, CompletionQueue, Config, Listener, SharedBuffer};
use tokio::sync::watch;

use super::{Client, Service, TIMEOUT};

pub(super) struct Cache;

impl Service for Cache {
    type Listener = Listener;
    type Client = client::Client;

    fn listen(address: SocketAddr) -> Result<(Listener, SocketAddr)> {
        let listener = Listener::bind(address, &Config::default())?;
        let address = listener.local_addr();
        Ok((listener, address))
    }

    async fn serve(listener: Listener, arena: Arena, stop: watch::Receiver<()>) -> Result<()> {
        Ok(server::serve(listener, arena, stop).await?)
    }

    async fn connect(server: SocketAddr, count: usize, arena: &Arena) -> Result<Vec<Self::Client>> {
        let queue = CompletionQueue::new()?;
        Ok((0..count).map(|_| client::Client::new(server, &queue, arena, TIMEOUT)).collect())
    }
}

impl Client for client::Client {
    async fn put(&self, key: u64, value: SharedBuffer) -> Result<()> {
        Ok(self.put(key, value).await?)
    }

    async fn get(&self, key: u64, limit: usize) -> Result<Option<Buffer>> {
        Ok(self.get(key, limit).await?)
    }
}
