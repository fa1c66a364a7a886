//! The responder's steps through startup.

use std::{
    net::{SocketAddr, TcpStream},
    ops::Deref,
    time::Duration,
};

use crate::{
    Backend, Capabilities, CompletionQueue, Config, Connection, Frame, Reason, Reclaimed, Refusal,
    Result,
    link::Step,
    policy::StartupPolicy,
    rnic,
    tcp::{self, Greeted, Greeting, Stream},
};

/// A Request that awaits the application's answer. Dropping it rejects it.
#[derive(Debug)]
#[must_use = "the initiator waits for an answer"]
pub struct Incoming {
    /// Absent once it is answered.
    request: Option<Request>,
    config: Config,
    reason: Reason,
}

#[derive(Debug)]
enum Request {
    Tcp(Box<Greeted>),
    Rnic(Box<rnic::Request>),
}

/// A connection whose Reply has not been sent.
///
/// It derefs to the [`Connection`]. Receives posted now are in place before the initiator may send,
/// and memory exposed now can be advertised in the Reply. Other work waits for the first FPDU or,
/// under the [`Early`](crate::policy::Early) policy, leaves in the same write as the Reply.
/// Dropping it rejects the Request.
#[derive(Debug)]
#[must_use = "the initiator waits for an answer"]
pub struct Accepting(Connection);

impl Incoming {
    /// Begins MPA on a TCP stream that is already in use (RFC 5044 section 7.1.3), and blocks until
    /// the Request is in. `unread` is what the application has read beyond its own protocol.
    pub fn from_stream(stream: TcpStream, unread: &[u8], config: &Config) -> Result<Self> {
        config.backend.fall_back(Reason::STREAM_IN_USE)?;
        let greeting = Greeting::new(Stream::adopt(stream, config)?, unread);
        Ok(Self::new(greeting.wait(config)?, config))
    }

    /// The initiator's address.
    pub fn peer_addr(&self) -> SocketAddr {
        match self.unanswered() {
            Request::Tcp(greeted) => greeted.stream.peer,
            Request::Rnic(request) => request.peer,
        }
    }

    /// The Request as it came, with the initiator's IRD and ORD.
    pub fn request(&self) -> &Frame {
        match self.unanswered() {
            Request::Tcp(greeted) => &greeted.request,
            Request::Rnic(request) => &request.frame,
        }
    }

    /// The Request's private data.
    pub fn private_data(&self) -> &[u8] {
        &self.request().private_data
    }

    /// The back end that the Request came to, and that the connection will have.
    pub fn backend(&self) -> Backend {
        match self.unanswered() {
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
        match self.unanswered() {
            Request::Tcp(_) => Capabilities::TCP,
            Request::Rnic(request) => request.capabilities(),
        }
    }

    /// Changes the listener's settings for this connection alone.
    ///
    /// The [back end](Self::backend) is settled by now. A setting that it cannot honour fails
    /// [`prepare`](Self::prepare).
    pub fn configure(mut self, change: impl FnOnce(Config) -> Config) -> Self {
        self.config = change(self.config.clone());
        self
    }

    /// Changes the listener's startup policy for this connection alone.
    pub fn policy(self, policy: impl StartupPolicy) -> Self {
        self.configure(|config| config.policy(policy))
    }

    /// Makes the connection, on `queue`, without answering yet.
    pub fn prepare(mut self, queue: &CompletionQueue) -> Result<Accepting> {
        if self.backend() == Backend::Tcp {
            self.config.backend.fall_back(Reason::STREAM_IN_USE)?;
        }
        let connection = match self.request.take().expect(UNANSWERED) {
            Request::Tcp(greeted) => tcp::open(tcp::Origin::Respond(greeted), queue, &self.config)?,
            Request::Rnic(request) => request.open(queue, &self.config)?,
        };
        Ok(Accepting(connection.because(self.reason.clone())))
    }

    /// Accepts with nothing posted. A ULP whose initiator sends first should
    /// [`prepare`](Self::prepare), so that its receives are there in time.
    pub fn accept(self, queue: &CompletionQueue, private_data: &[u8]) -> Result<Connection> {
        self.prepare(queue)?.accept(private_data)
    }

    /// Refuses the connection. Gives back the TCP stream, if there is one to give; dropping that
    /// closes it.
    pub fn reject(mut self, private_data: &[u8]) -> Result<Option<Reclaimed>> {
        // If the private data is refused, the drop rejects without it.
        self.config.protocol.mpa.reject(self.request(), private_data).map_err(Refusal::from)?;
        match self.request.take().expect(UNANSWERED) {
            Request::Tcp(greeted) => greeted.reject(&self.config, private_data),
            Request::Rnic(request) => request.reject(private_data).map(|()| None),
        }
    }

    pub(crate) fn new(greeted: Greeted, config: &Config) -> Self {
        Self {
            request: Some(Request::Tcp(Box::new(greeted))),
            config: config.clone(),
            reason: match config.backend {
                Backend::Tcp => Reason::Configured,
                _ => Reason::STREAM_IN_USE,
            },
        }
    }

    pub(crate) fn offloaded(request: rnic::Request, config: &Config, reason: Reason) -> Self {
        Self { request: Some(Request::Rnic(Box::new(request))), config: config.clone(), reason }
    }

    pub(crate) fn because(mut self, reason: Reason) -> Self {
        self.reason = reason;
        self
    }

    fn unanswered(&self) -> &Request {
        self.request.as_ref().expect(UNANSWERED)
    }
}

const UNANSWERED: &str = "an answer consumes the `Incoming`";

impl Drop for Incoming {
    fn drop(&mut self) {
        // A device rejects by itself. With no time allowed, this never blocks.
        if let Some(Request::Tcp(greeted)) = self.request.take() {
            _ = greeted.reject(&self.config.clone().startup_timeout(Duration::ZERO), &[]);
        }
    }
}

impl Accepting {
    /// Sends the Reply. Never blocks.
    ///
    /// Private data is limited by [`Config::max_private_data`], and on a device to 251 bytes.
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        self.0.start(Step::Accept { private_data })?;
        Ok(self.0)
    }
}

impl Deref for Accepting {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}
