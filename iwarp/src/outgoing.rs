//! The initiator's steps through startup.

use std::{
    net::{TcpStream, ToSocketAddrs},
    ops::Deref,
};

use iwarp_engine::{ByteStream, Origin, Step, rdmap::AfterReply};

use crate::{
    address::{not_adopted, reachable, resolve},
    choice,
    config::Config,
    connection::Connection,
    error::{Error, Reason, Result},
    link::Milestone,
    queue::CompletionQueue,
    simulation,
};

/// A connection whose Request has not been sent.
///
/// It derefs to the [`Connection`], so receives and other work can be posted, and memory exposed
/// for the private data, before the peer knows of it. If startup fails, they complete with its
/// error.
///
/// ```no_run
/// use iwarp::{Buffer, CompletionQueue, Config, Outgoing};
///
/// let queue = CompletionQueue::new()?;
/// let outgoing = Outgoing::new("localhost:7174", &queue, &Config::default())?;
/// outgoing.receive(1, Buffer::zeroed(4096))?;
/// let connection = outgoing.connect(b"private data")?;
/// # Ok::<(), iwarp::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is sent until it is told to connect"]
pub struct Outgoing {
    connection: Connection,
}

/// A connection that has the Reply, and holds whatever came behind it.
///
/// It derefs to the [`Connection`]: read the private data, post receives and set Read limits. Then
/// [`confirm`](Self::confirm), or drop it to walk away: the responder then gets any RTR that it was
/// promised, and a Terminate.
#[derive(Debug)]
#[must_use = "dropping it aborts the connection"]
pub struct Replied(Connection);

impl Connection {
    /// Connects with no private data, and waits for the Reply. [`Outgoing`] has the other ways.
    pub fn connect(
        address: impl ToSocketAddrs,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        Outgoing::new(address, queue, config)?.connect(&[])
    }

    /// [`connect`](Self::connect) on tokio, which a host name does not block. Dropping the future closes the
    /// connection.
    #[cfg(feature = "tokio")]
    pub async fn connect_async(
        address: impl tokio::net::ToSocketAddrs,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        Outgoing::new_async(address, queue, config).await?.connect_async(&[]).await
    }
}

impl Outgoing {
    /// Prepares a connection. A host name is resolved here, which blocks; its addresses are later
    /// tried in order, each for its share of the [startup timeout](Config::startup_timeout) or for a
    /// second if that is longer. A device tries only one.
    pub fn new(
        address: impl ToSocketAddrs,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        queue.0.waiting.check()?;
        let addresses = reachable(resolve(address)?, config.engine.source)?;
        if let Some(simulation) = simulation::current() {
            if !simulation.shard.is(&queue.0.waiting.shard) {
                return Err(Error::Invalid("the queue was made outside this thread's simulation"));
            }
            let stream = simulation.network.connect(config.engine.source, &addresses);
            return Self::over(
                Origin::Initiate(ByteStream::simulated(stream), Vec::new()),
                queue,
                config,
            );
        }
        match choice::dial(&addresses, queue, config) {
            Ok((link, reason)) => {
                Ok(Self { connection: Connection::offloaded(link, queue, config)?.because(reason) })
            }
            Err(reason) => Self::over_tcp(Origin::Dial(addresses), reason, queue, config),
        }
    }

    /// [`new`](Self::new) on tokio, which a host name does not block.
    #[cfg(feature = "tokio")]
    pub async fn new_async(
        address: impl tokio::net::ToSocketAddrs,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        Self::new(&crate::address::resolve_async(address).await?[..], queue, config)
    }

    /// Prepares to begin MPA on a TCP stream that is already in use (RFC 5044 section 7.1.3).
    /// `unread` is what the application has read from it beyond its own protocol. Never blocks.
    pub fn from_stream(
        stream: TcpStream,
        unread: &[u8],
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        let stream = ByteStream::adopt(stream, config.engine.peer_timeout).map_err(not_adopted)?;
        Self::over(Origin::Initiate(stream, unread.to_vec()), queue, config)
    }

    /// Sends the Request, and waits for the Reply.
    ///
    /// Private data is limited by [`Config::max_private_data`]. A device sends at most 251 bytes, and
    /// a card none without [`Config::reconnect`]: [`Auto`](crate::Backend::Auto) then moves the connection to TCP.
    pub fn connect(self, private_data: &[u8]) -> Result<Connection> {
        let connection = self.start(private_data)?;
        replied(connection.wait_for(Milestone::Replied, None), &connection)?;
        Ok(connection)
    }

    /// Sends the Request, and returns at once. Posted work leaves when the Reply is in, and
    /// [`Connection::watch`] reports how startup ends.
    pub fn start(self, private_data: &[u8]) -> Result<Connection> {
        self.begin(private_data, AfterReply::Proceed)
    }

    /// Like [`connect`](Self::connect), but stops after the Reply, for a ULP whose receives or Read
    /// limits depend on the private data in it. No device can, so [`Auto`](crate::Backend::Auto) uses TCP.
    pub fn request(self, private_data: &[u8]) -> Result<Replied> {
        let connection = self.begin(private_data, AfterReply::Pause)?;
        connection.wait_for(Milestone::Replied, None)?;
        Ok(Replied(connection))
    }

    /// [`connect`](Self::connect) in a task. Dropping the future aborts the connection.
    pub async fn connect_async(self, private_data: &[u8]) -> Result<Connection> {
        let connection = self.start(private_data)?;
        replied(await_reply(&connection).await, &connection)?;
        Ok(connection)
    }

    /// [`request`](Self::request) in a task. Dropping the future aborts the connection.
    pub async fn request_async(self, private_data: &[u8]) -> Result<Replied> {
        let connection = self.begin(private_data, AfterReply::Pause)?;
        await_reply(&connection).await?;
        Ok(Replied(connection))
    }

    pub(crate) fn over(origin: Origin, queue: &CompletionQueue, config: &Config) -> Result<Self> {
        Self::over_tcp(origin, Reason::STREAM_IN_USE, queue, config)
    }

    fn over_tcp(
        origin: Origin,
        reason: Reason,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        let reason = config.backend.fall_back(reason)?;
        let connection = Connection::over_tcp(origin, queue, config)?.because(reason);
        Ok(Self { connection })
    }

    fn begin(self, private_data: &[u8], after: AfterReply) -> Result<Connection> {
        self.connection.start(Step::Connect(private_data, after))?;
        Ok(self.connection)
    }
}

impl Replied {
    /// Sends the RTR and any posted work, and delivers what was held.
    pub fn confirm(self) -> Result<Connection> {
        self.0.start(Step::Confirm)?;
        Ok(self.0)
    }
}

impl Deref for Outgoing {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Deref for Replied {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

/// Dropping the future aborts the connection, which a mere close would leave waiting for the Reply.
async fn await_reply(connection: &Connection) -> Result<()> {
    struct Abort<'a>(&'a Connection);

    impl Drop for Abort<'_> {
        fn drop(&mut self) {
            self.0.abort();
        }
    }

    let abort = Abort(connection);
    let result = connection.wait_for_async(Milestone::Replied).await;
    std::mem::forget(abort);
    result
}

/// A connection that failed only after it had carried traffic did connect, however late the caller
/// woke: the completions tell the rest.
fn replied(result: Result<()>, connection: &Connection) -> Result<()> {
    result.or_else(|error| if connection.has_delivered() { Ok(()) } else { Err(error) })
}
