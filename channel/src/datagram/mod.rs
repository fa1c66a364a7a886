//! Reliable datagrams to any host and port, over one channel for each pair of hosts.
//!
//! A host is an [`Endpoint`], known by the address that it listens on. A port is a stream of the
//! channel, so it needs no binding, and one that is not read holds up no other.
//!
//! ```
//! use iwarp_channel::{Config, datagram::{Address, Endpoint}};
//!
//! let near = Endpoint::bind("127.0.0.1:0", &Config::default())?;
//! let far = Endpoint::bind("127.0.0.1:0", &Config::default())?;
//! let receipt = near.send(1, Address { host: far.local_addr(), port: 7 }, b"hello", None)?;
//! let (from, datagram) = far.receive(7, None)?;
//! assert_eq!((from.host, from.port, &datagram[..]), (near.local_addr(), 1, &b"hello"[..]));
//! receipt.confirm(None)?;
//! # Ok::<(), iwarp_channel::Error>(())
//! ```

mod address;
mod hosts;
mod introduction;
mod service;
mod sources;
#[cfg(test)]
mod tests;

use std::{
    net::{SocketAddr, ToSocketAddrs},
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use bytes::Bytes;

pub use self::address::Address;
use self::{hosts::Hosts, service::Service};
use crate::{Channel, Config, Error, Ledger, Listener, Result, Ticket, error::io_error};

/// One host's end of all its datagram traffic. Dropping it ends its thread and its dials, and
/// closes its channels in the background.
///
/// Other hosts know it by its TCP port and the IP address that its connections come from, so it
/// must listen on that address or on the wildcard, and no NAT may lie between.
#[derive(Debug)]
pub struct Endpoint {
    hosts: Arc<Hosts>,
    service: Service,
}

/// Names a datagram that was sent.
#[derive(Clone, Debug)]
pub struct Receipt {
    channel: Channel,
    /// Its place in the [`Ledger`] of the channel that it went by.
    pub ticket: Ticket,
}

impl Endpoint {
    /// Listens for other hosts.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Self::with_capacity(address, config, CAPACITY)
    }

    fn with_capacity(
        address: impl ToSocketAddrs,
        config: &Config,
        capacity: usize,
    ) -> Result<Self> {
        let started = Service::start(Listener::bind(address, config)?, config, capacity);
        let (service, hosts) = started.map_err(|cause| io_error("starting an endpoint", cause))?;
        Ok(Self { hosts, service })
    }

    /// The address, with the port that the system chose if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.hosts.address
    }

    /// Sends from `port`, once the receiver has room. Connects to its host if need be.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`], once, if the last channel to that host ended with datagrams in doubt. They
    /// are never sent again, and this one was not sent. The next send connects anew. Only the
    /// latest 1,024 such losses are remembered; a [`Receipt`] always tells.
    pub fn send(
        &self,
        port: u16,
        to: Address,
        datagram: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Receipt> {
        block_on(self.send_async(port, to, datagram), timeout.into())
    }

    /// Takes the next datagram for `port`. Hosts take turns, and those of one host keep their order.
    ///
    /// Datagrams outlast their channel, unless over 1,024 ended channels hold some: then those of
    /// the oldest are dropped, unconfirmed.
    pub fn receive(
        &self,
        port: u16,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<(Address, Bytes)> {
        block_on(self.receive_async(port), timeout.into())
    }

    /// [`send`](Self::send) as a future, for any executor.
    pub async fn send_async(&self, port: u16, to: Address, datagram: &[u8]) -> Result<Receipt> {
        let message = [&port.to_be_bytes(), datagram].concat();
        let mut retried = false;
        loop {
            let channel = self.hosts.route(to.host).await?;
            match channel.send_async(to.port, &message).await {
                Ok(ticket) => return Ok(Receipt { channel, ticket }),
                // Nothing was sent, and the route tells of any loss.
                Err(Error::Lost { .. } | Error::Closed) if !retried => retried = true,
                Err(error) => return Err(error),
            }
        }
    }

    /// [`receive`](Self::receive) as a future, for any executor.
    pub async fn receive_async(&self, port: u16) -> Result<(Address, Bytes)> {
        let streams = self.hosts.config.limits().streams;
        Error::check_stream(port, streams)?;
        Ok(self.hosts.receive(port).await)
    }

    /// Closes every channel, and gives for each host what became of the datagrams sent to it.
    pub fn close(self) -> Vec<(SocketAddr, Result<Ledger>)> {
        drop(self.service);
        self.hosts.close()
    }
}

impl Receipt {
    /// Waits until the receiving application has taken the datagram.
    pub fn confirm(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        block_on(self.confirm_async(), timeout.into())
    }

    /// [`confirm`](Self::confirm) as a future, for any executor.
    pub async fn confirm_async(&self) -> Result<()> {
        self.channel.confirm_async(self.ticket).await
    }
}

const CAPACITY: usize = 1024;

fn block_on<T>(future: impl Future<Output = Result<T>>, timeout: Option<Duration>) -> Result<T> {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());
    let (mut future, began) = (pin!(future), Instant::now());
    loop {
        let poll = |waker: &Waker| future.as_mut().poll(&mut Context::from_waker(waker));
        if let Poll::Ready(result) = WAKER.with(poll) {
            return result;
        }
        match timeout.map(|timeout| timeout.saturating_sub(began.elapsed())) {
            Some(Duration::ZERO) => return Err(Error::Elapsed),
            Some(left) => thread::park_timeout(left),
            None => thread::park(),
        }
    }
}
