//! The responder's steps through startup.

use std::{
    net::{SocketAddr, TcpStream},
    ops::Deref,
    sync::Arc,
};

use iwarp_engine::{
    self as engine, ByteStream, Greeting, Origin, Reclaimed, Step,
    rdmap::{
        Refusal,
        mpa::{Frame, StartupPolicy, policy::Peer},
    },
};

use crate::{
    address::not_adopted,
    backend::{Backend, Capabilities},
    choice,
    config::Config,
    connection::Connection,
    error::{Error, Reason, Result},
    greeter::Greeter,
    queue::CompletionQueue,
};

/// A Request that awaits the application's answer. Dropping it rejects it.
#[derive(Debug)]
#[must_use = "the initiator waits for an answer"]
pub struct Incoming {
    request: Request,
    config: Config,
    reason: Reason,
}

#[derive(Debug)]
enum Request {
    Tcp(engine::Request),
    Rnic(choice::Request),
}

/// A connection whose Reply has not been sent.
///
/// It derefs to the [`Connection`]. Receives posted now are in place before the initiator may send,
/// and memory exposed now can be advertised in the Reply. Other work waits for the first FPDU or,
/// under the [`Early`](crate::policy::Early) policy, leaves in the same write as the Reply.
/// Dropping it rejects the Request.
#[derive(Debug)]
#[must_use = "the initiator waits for an answer"]
pub struct Accepting {
    connection: Connection,
    policy: Arc<dyn StartupPolicy>,
}

impl Incoming {
    /// Begins MPA on a TCP stream that is already in use (RFC 5044 section 7.1.3), and blocks until
    /// the Request is in. `unread` is what the application has read beyond its own protocol.
    pub fn from_stream(stream: TcpStream, unread: &[u8], config: &Config) -> Result<Self> {
        Ok(Self::new(greeting(stream, unread, config)?.wait()?, config))
    }

    /// [`from_stream`](Self::from_stream) in a task. A stream of tokio's converts with `into_std`. Dropping the
    /// future closes the stream.
    pub async fn from_stream_async(
        stream: TcpStream,
        unread: &[u8],
        config: &Config,
    ) -> Result<Self> {
        let copy = stream.try_clone().map_err(not_adopted)?.into();
        let greeter = Greeter::start(copy, greeting(stream, unread, config)?, config);
        Ok(Self::new(greeter.map_err(not_adopted)?.request().await?, config))
    }

    /// The initiator's address.
    pub fn peer_addr(&self) -> SocketAddr {
        match &self.request {
            Request::Tcp(request) => request.peer_addr(),
            Request::Rnic(request) => request.peer_addr(),
        }
    }

    /// The Request as it came, with the initiator's IRD and ORD.
    pub fn request(&self) -> &Frame {
        match &self.request {
            Request::Tcp(request) => request.frame(),
            Request::Rnic(request) => request.frame(),
        }
    }

    /// The Request's private data.
    pub fn private_data(&self) -> &[u8] {
        &self.request().private_data
    }

    /// The back end that the Request came to, and that the connection will have.
    pub fn backend(&self) -> Backend {
        match &self.request {
            Request::Tcp(_) => Backend::Tcp,
            Request::Rnic(_) => Backend::Rnic,
        }
    }

    /// Why it is that one.
    pub fn backend_reason(&self) -> &Reason {
        &self.reason
    }

    /// What that back end can do.
    pub fn capabilities(&self) -> Capabilities {
        match &self.request {
            Request::Tcp(_) => Capabilities::TCP,
            Request::Rnic(request) => request.capabilities(),
        }
    }

    /// Changes the listener's settings for this connection alone.
    ///
    /// The [back end](Self::backend) is settled by now. A setting that it cannot honour fails
    /// [`prepare`](Self::prepare).
    pub fn configure(mut self, change: impl FnOnce(Config) -> Config) -> Self {
        self.config = change(self.config);
        self
    }

    /// Changes the listener's startup policy for this connection alone.
    pub fn policy(self, policy: impl StartupPolicy) -> Self {
        self.configure(|config| config.policy(policy))
    }

    /// Makes the connection, on `queue`, without answering yet.
    pub fn prepare(self, queue: &CompletionQueue) -> Result<Accepting> {
        queue.0.waiting.check()?;
        let connection = match self.request {
            Request::Tcp(request) if request.is_inherited() => return Err(Error::Forked),
            Request::Tcp(request) => {
                self.config.backend.fall_back(Reason::STREAM_IN_USE)?;
                Connection::over_tcp(Origin::Respond(request), queue, &self.config)?
            }
            Request::Rnic(request) => {
                Connection::offloaded(request.open(queue, &self.config)?, queue, &self.config)?
            }
        };
        Ok(Accepting {
            connection: connection.because(self.reason),
            policy: self.config.engine.protocol.policy,
        })
    }

    /// Accepts with nothing posted. A ULP whose initiator sends first should
    /// [`prepare`](Self::prepare), so that its receives are there in time.
    pub fn accept(self, queue: &CompletionQueue, private_data: &[u8]) -> Result<Connection> {
        self.prepare(queue)?.accept(private_data)
    }

    /// Refuses the connection. Gives back the TCP stream, if there is one to give; dropping that
    /// closes it.
    pub fn reject(self, private_data: &[u8]) -> Result<Option<Reclaimed>> {
        // If the private data is refused, the drop rejects without it.
        self.config
            .engine
            .protocol
            .mpa
            .reject(self.request(), private_data)
            .map_err(Refusal::from)?;
        match self.request {
            Request::Tcp(request) if request.is_inherited() => Err(Error::Forked),
            Request::Tcp(request) => Ok(request.reject(&self.config.engine, private_data)?),
            Request::Rnic(request) => request.reject(private_data).map(|()| None),
        }
    }

    pub(crate) fn new(request: engine::Request, config: &Config) -> Self {
        Self {
            request: Request::Tcp(request),
            config: config.clone(),
            reason: match config.backend {
                Backend::Tcp => Reason::Configured,
                _ => Reason::STREAM_IN_USE,
            },
        }
    }

    pub(crate) fn offloaded(request: choice::Request, config: &Config, reason: Reason) -> Self {
        Self { request: Request::Rnic(request), config: config.clone(), reason }
    }

    pub(crate) fn because(mut self, reason: Reason) -> Self {
        self.reason = reason;
        self
    }
}

impl Accepting {
    /// Sends the Reply. Never blocks.
    ///
    /// Private data is limited by [`Config::max_private_data`], and on a device to 251 bytes.
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        let Self { connection, policy } = self;
        let frame = connection.peer_frame().ok_or(Error::Forked)?;
        let first = policy.responder(Peer { address: connection.peer_addr(), frame: &frame });
        connection.start(Step::Accept(private_data, first))?;
        Ok(connection)
    }
}

impl Deref for Accepting {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

fn greeting(stream: TcpStream, unread: &[u8], config: &Config) -> Result<Greeting> {
    config.backend.fall_back(Reason::STREAM_IN_USE)?;
    let stream = ByteStream::adopt(stream, config.engine.peer_timeout).map_err(not_adopted)?;
    Ok(Greeting::new(stream, unread, Arc::new(config.engine.clone())))
}
