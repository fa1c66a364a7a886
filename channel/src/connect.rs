//! The initiator's side of startup.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::{Backend, CompletionQueue, Connection, Outgoing, Pool, policy::Tolerant};

use crate::{
    Call, Channel, Config, HelloError, Result,
    driver::{Driver, Machine},
    error::io_error,
    wire::{Hello, Limits},
};

impl Channel {
    /// Connects to a [`Listener`](crate::Listener).
    pub fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Ok(Dial::new(config, None)?.connect(address)?.0)
    }

    /// Connects, and starts a [call](Self::call) whose `deadline` counts from now.
    ///
    /// On the TCP back end, a request of up to [`Hello::MAX_FIRST_CALL`] bytes rides in the MPA
    /// Request, and no second connection is tried. That saves a round trip if the peer is on the TCP
    /// back end too. Either way the request is sent once.
    pub fn connect_and_call(
        address: impl ToSocketAddrs,
        config: &Config,
        request: impl Into<Bytes>,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<(Self, Call)> {
        let first = FirstCall { request: request.into(), repeatable: false };
        let dial = Dial::new(config, Some(&first))?.within(deadline.into());
        dial.call(&first, dial.connect(address)?)
    }

    /// [`connect`](Self::connect) on tokio, which a host name does not block.
    #[cfg(feature = "tokio")]
    pub async fn connect_async(
        address: impl tokio::net::ToSocketAddrs,
        config: &Config,
    ) -> Result<Self> {
        let addresses = resolved(tokio::net::lookup_host(address).await)?;
        Ok(Dial::new(config, None)?.connect_async(&addresses).await?.0)
    }

    /// [`connect_and_call`](Self::connect_and_call) on tokio, which a host name does not block.
    #[cfg(feature = "tokio")]
    pub async fn connect_and_call_async(
        address: impl tokio::net::ToSocketAddrs,
        config: &Config,
        request: impl Into<Bytes>,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<(Self, Call)> {
        let first = FirstCall { request: request.into(), repeatable: false };
        let dial = Dial::new(config, Some(&first))?.within(deadline.into());
        let addresses = resolved(tokio::net::lookup_host(address).await)?;
        dial.call(&first, dial.connect_async(&addresses).await?)
    }

    /// Like [`connect_and_call`](Self::connect_and_call), for a short request that does no
    /// harm if it is sent twice. It rides in the MPA Request on either back end.
    pub(crate) async fn connect_and_introduce(
        address: SocketAddr,
        config: &Config,
        request: impl Into<Bytes>,
        deadline: Duration,
    ) -> Result<(Self, Call)> {
        let first = FirstCall { request: request.into(), repeatable: true };
        let dial = Dial::new(config, Some(&first))?.within(Some(deadline));
        dial.call(&first, dial.connect_async(&[address]).await?)
    }
}

struct FirstCall {
    request: Bytes,
    repeatable: bool,
}

struct Dial<'a> {
    config: &'a Config,
    queue: CompletionQueue,
    /// Absent if it cannot ride in a hello.
    first: Option<&'a FirstCall>,
    deadline: Option<Instant>,
}

/// With the first call, if that was in the hello.
type Connected = (Channel, Option<Call>);

impl<'a> Dial<'a> {
    fn new(config: &'a Config, first: Option<&'a FirstCall>) -> Result<Self> {
        let first = first.filter(|it| it.request.len() <= Hello::MAX_FIRST_CALL);
        Ok(Self { config, queue: CompletionQueue::new()?, first, deadline: None })
    }

    fn within(self, timeout: Option<Duration>) -> Self {
        Self { deadline: timeout.and_then(|it| self.queue.now().checked_add(it)), ..self }
    }

    fn connect(&self, address: impl ToSocketAddrs) -> Result<Connected> {
        let (outgoing, hello) = self.prepare(&resolved(address.to_socket_addrs())?)?;
        self.finish(outgoing.connect(&hello.emit())?, &hello)
    }

    async fn connect_async(&self, addresses: &[SocketAddr]) -> Result<Connected> {
        let (outgoing, hello) = self.prepare(addresses)?;
        self.finish(outgoing.connect_async(&hello.emit()).await?, &hello)
    }

    /// Makes the first call in the ordinary way, if it was not in the hello.
    fn call(&self, first: &FirstCall, (channel, call): Connected) -> Result<(Channel, Call)> {
        let call = match call {
            Some(call) => call,
            None => channel.call_until(first.request.clone(), u32::MAX, self.deadline)?,
        };
        Ok((channel, call))
    }

    fn prepare(&self, addresses: &[SocketAddr]) -> Result<(Outgoing, Hello<'a>)> {
        let Self { config, ref queue, mut first, .. } = *self;
        let (limits, early) = (config.limits(), first.is_some() && config.early);
        let mut settings = config.connection();
        if early {
            settings = settings.policy(Tolerant);
        }
        let mut outgoing = Outgoing::new(addresses, queue, &settings)?;
        if first.is_some_and(|it| !it.repeatable) {
            // A card's driver may send the Request twice, and cannot be told not to.
            match outgoing.backend() {
                Backend::Rnic => first = None,
                _ => outgoing = Outgoing::new(addresses, queue, &settings.reconnect(false))?,
            }
        }
        post_receives(&outgoing, &limits)?;
        let hello = Hello {
            version: Hello::VERSION,
            early: early && outgoing.capabilities().early_fpdus,
            limits,
            first_call: first.map(|it| (limits.max_body, &it.request[..])),
        };
        Ok((outgoing, hello))
    }

    fn finish(&self, connection: Connection, hello: &Hello<'_>) -> Result<Connected> {
        let reply = connection.peer_private_data();
        let reply = Hello::parse(&reply)?;
        if reply.version > hello.version {
            return Err(HelloError::Version(reply.version).into());
        }
        let (machine, first) =
            Machine::initiator(hello, &reply, self.deadline, self.config.close_timeout);
        let channel =
            Channel::new(Driver::start(connection, &self.queue, self.config.tune(machine)));
        let call = first.map(|id| Call::plain(&channel.0, id));
        Ok((channel, call))
    }
}

fn resolved(addresses: io::Result<impl Iterator<Item = SocketAddr>>) -> Result<Vec<SocketAddr>> {
    Ok(addresses.map_err(|cause| io_error("resolving the address", cause))?.collect())
}

/// Posts the receives that the hello is about to promise.
pub(crate) fn post_receives(connection: &Connection, limits: &Limits) -> iwarp::Result<()> {
    let pool = Pool::new(limits.receives.into(), limits.receive_size as usize);
    std::iter::from_fn(|| pool.take_dirty()).try_for_each(|it| Ok(connection.receive(0, it)?))
}
