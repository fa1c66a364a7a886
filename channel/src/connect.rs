//! The initiator's side of startup.

use std::{
    net::ToSocketAddrs,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::{Backend, CompletionQueue, Connection, Outgoing, Pool, policy::Tolerant};

use crate::{
    Call, Channel, Config, HelloError, Result,
    channel::from_now,
    driver::{Driver, Machine},
    error::io_error,
    wire::{Hello, Limits},
};

impl Channel {
    /// Connects to a [`Listener`](crate::Listener).
    pub fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Ok(Self::dial(address, config, None)?.0)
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
        let first = FirstCall::new(request.into(), deadline.into());
        first.start(Self::dial(address, config, Some(&first))?)
    }

    /// Like [`connect_and_call`](Self::connect_and_call), for a short request that does no harm if
    /// it is sent twice. It rides in the MPA Request on either back end.
    pub(crate) fn connect_and_introduce(
        address: impl ToSocketAddrs,
        config: &Config,
        request: impl Into<Bytes>,
        deadline: Duration,
    ) -> Result<(Self, Call)> {
        let first =
            FirstCall { repeatable: true, ..FirstCall::new(request.into(), Some(deadline)) };
        first.start(Self::dial(address, config, Some(&first))?)
    }

    fn dial(
        address: impl ToSocketAddrs,
        config: &Config,
        first: Option<&FirstCall>,
    ) -> Result<(Self, Option<Call>)> {
        let (dial, outgoing) = Dial::new(address, config, first)?;
        let connection = outgoing.connect(&dial.hello.emit())?;
        let (channel, call) = dial.finish(connection)?;
        channel.driver().spawn_thread()?;
        Ok((channel, call))
    }
}

/// A task of the current runtime drives these channels. The runtime needs I/O and time enabled.
/// Resolving a host name blocks.
#[cfg(feature = "tokio")]
impl Channel {
    /// [`connect`](Self::connect) on tokio.
    pub async fn connect_async(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Ok(Self::dial_async(address, config, None).await?.0)
    }

    /// [`connect_and_call`](Self::connect_and_call) on tokio.
    pub async fn connect_and_call_async(
        address: impl ToSocketAddrs,
        config: &Config,
        request: impl Into<Bytes>,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<(Self, Call)> {
        let first = FirstCall::new(request.into(), deadline.into());
        first.start(Self::dial_async(address, config, Some(&first)).await?)
    }

    async fn dial_async(
        address: impl ToSocketAddrs,
        config: &Config,
        first: Option<&FirstCall>,
    ) -> Result<(Self, Option<Call>)> {
        let (dial, outgoing) = Dial::new(address, config, first)?;
        let connection = outgoing.connect_async(&dial.hello.emit()).await?;
        let (channel, call) = dial.finish(connection)?;
        channel.driver().spawn_task();
        Ok((channel, call))
    }
}

struct FirstCall {
    request: Bytes,
    deadline: Option<Instant>,
    repeatable: bool,
}

/// What is needed once the Reply is in.
struct Dial<'a> {
    queue: CompletionQueue,
    hello: Hello<'a>,
    deadline: Option<Instant>,
    close_timeout: Duration,
}

impl FirstCall {
    fn new(request: Bytes, deadline: Option<Duration>) -> Self {
        let deadline = from_now(deadline);
        Self { request, deadline, repeatable: false }
    }

    /// Makes the call in the ordinary way, if it was not in the hello.
    fn start(&self, (channel, call): (Channel, Option<Call>)) -> Result<(Channel, Call)> {
        let call = match call {
            Some(call) => call,
            None => channel.call_until(self.request.clone(), u32::MAX, self.deadline)?,
        };
        Ok((channel, call))
    }
}

impl<'a> Dial<'a> {
    fn new(
        address: impl ToSocketAddrs,
        config: &Config,
        first: Option<&'a FirstCall>,
    ) -> Result<(Self, Outgoing)> {
        let mut first = first.filter(|it| it.request.len() <= Hello::MAX_FIRST_CALL);
        let (limits, early) = (config.limits(), first.is_some() && config.early);
        let mut settings = config.connection();
        if early {
            settings = settings.policy(Tolerant);
        }
        let addresses = address.to_socket_addrs();
        let addresses = addresses.map_err(|cause| io_error("resolving the address", cause))?;
        let addresses: Vec<_> = addresses.collect();
        let queue = CompletionQueue::without_helper()?;
        let mut outgoing = Outgoing::new(&addresses[..], &queue, &settings)?;
        if first.is_some_and(|it| !it.repeatable) {
            // A card's driver may send the Request twice, and cannot be told not to.
            match outgoing.backend() {
                Backend::Rnic => first = None,
                _ => outgoing = Outgoing::new(&addresses[..], &queue, &settings.reconnect(false))?,
            }
        }
        post_receives(&outgoing, &limits)?;
        let hello = Hello {
            version: Hello::VERSION,
            early: early && outgoing.capabilities().early_fpdus,
            limits,
            first_call: first.map(|it| (limits.max_body, &it.request[..])),
        };
        let dial = Self {
            queue,
            hello,
            deadline: first.and_then(|it| it.deadline),
            close_timeout: config.close_timeout,
        };
        Ok((dial, outgoing))
    }

    fn finish(self, connection: Connection) -> Result<(Channel, Option<Call>)> {
        let reply = connection.peer_private_data();
        let reply = Hello::parse(&reply)?;
        if reply.version > self.hello.version {
            return Err(HelloError::Version(reply.version).into());
        }
        let (machine, first) =
            Machine::initiator(&self.hello, &reply, self.deadline, self.close_timeout);
        let channel = Channel::new(Driver::new(connection, self.queue, machine));
        let call = first.map(|id| Call::new(channel.clone(), id));
        Ok((channel, call))
    }
}

/// Posts the receives that the hello is about to promise.
pub(crate) fn post_receives(connection: &Connection, limits: &Limits) -> iwarp::Result<()> {
    let pool = Pool::new(limits.receives.into(), limits.receive_size as usize);
    std::iter::from_fn(|| pool.take_dirty()).try_for_each(|it| Ok(connection.receive(0, it)?))
}
