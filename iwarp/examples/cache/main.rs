//! A cache service on tokio: values of any size in arenas, many tasks on a connection, timeouts,
//! reconnection and a graceful stop. No value is copied.

mod client;
mod server;
#[cfg(test)]
mod tests;
mod wire;

use std::{io, time::Duration};

use futures::future::try_join_all;
use iwarp::{Arena, CompletionQueue, Config, Listener};
use tokio::sync::watch;

#[tokio::main]
async fn main() -> io::Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let (address, (running, stop)) = (listener.local_addr(), watch::channel(()));
    let server = tokio::spawn(server::serve(listener, Arena::new(1 << 30), stop));

    let arena = Arena::new(1 << 30);
    let client =
        client::Client::new(address, &CompletionQueue::new()?, &arena, Duration::from_secs(100));
    let exchange = async |len: usize| {
        let mut value = arena.take(len).ok_or(io::ErrorKind::OutOfMemory)?;
        value.fill(len as u8);
        let value = value.freeze();
        client.put(len as u64, value.clone()).await?;
        assert!(client.get(len as u64, len).await?.is_some_and(|got| got[..] == value[..]));
        println!("{len} bytes went there and back");
        io::Result::Ok(())
    };
    try_join_all([100, 70_001, (64 << 20) - 1].map(exchange)).await?;
    drop(running);
    server.await?
}
