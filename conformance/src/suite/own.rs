//! Our own stack as the target, through the library's public API. Its ULP is a copy of stock
//! rping's habits, or the case itself.

use std::{
    fmt::Display,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::Duration,
};

use iwarp::{
    Access, Buffer, Completion, CompletionQueue, Config, Connection, Exposed, Frame, Incoming,
    Kind, Listener, Outcome, Outgoing, Received, RemoteBuffer, Terminate, Work,
};

use super::{
    Options, Role,
    check::{Check, Stop, fail},
    exchange::SIZE,
    target::{self, TICK},
};
use crate::{
    peer::Address,
    rping::{self, MESSAGE_LEN},
};

/// What the stack's ULP does at startup.
#[derive(Clone)]
pub(super) struct Ulp {
    pub(super) config: Config,
    pub(super) private_data: &'static [u8],
    pub(super) rejects: bool,
    timeout: Duration,
    /// Where the connection goes, if the case is to be the ULP.
    case: Option<Sender<End>>,
}

/// The stack, for the length of one case.
pub(super) struct Stack {
    ulp: Ulp,
    /// The listener's thread ends when this is dropped.
    listener: Option<Arc<SocketAddr>>,
}

/// The stack's end of a connection, for a case to drive.
pub(super) struct App {
    arrival: Receiver<End>,
    end: Option<End>,
    exposed: Vec<Exposed>,
    timeout: Duration,
}

struct End {
    connection: Connection,
    queue: CompletionQueue,
}

impl Ulp {
    pub(super) fn new(options: &Options) -> Self {
        // Longer than any wait of the suite's, so that they pass only where a case shortens them.
        let long = 4 * (options.timeout + options.quiet);
        let config =
            Config::default().reconnect(false).max_private_data(usize::MAX).startup_timeout(long);
        Self {
            config: config.receive_timeout(long).close_timeout(long),
            private_data: &[],
            rejects: false,
            timeout: options.timeout,
            case: None,
        }
    }

    /// Makes the caller the ULP of the connection to come.
    pub(super) fn hand_over(&mut self) -> App {
        let (sender, arrival) = mpsc::channel();
        self.case = Some(sender);
        App { arrival, end: None, exposed: Vec::new(), timeout: self.timeout }
    }

    fn respond(&self, incoming: Incoming) -> iwarp::Result<()> {
        if self.rejects {
            return incoming.reject(self.private_data).map(drop);
        }
        let queue = CompletionQueue::new()?;
        let connection = incoming.accept(&queue, self.private_data)?;
        self.adopt(End { connection, queue }, End::serve);
        Ok(())
    }

    fn initiate(&self, address: SocketAddr) -> iwarp::Result<()> {
        let queue = CompletionQueue::new()?;
        let connection = Outgoing::new(address, &queue, &self.config)?.start(self.private_data)?;
        self.adopt(End { connection, queue }, End::ping);
        Ok(())
    }

    fn adopt(&self, end: End, rping: fn(&End) -> Option<()>) {
        match &self.case {
            Some(case) => drop(case.send(end)),
            None => drop(thread::spawn(move || rping(&end))),
        }
    }
}

impl Stack {
    pub(super) fn new(ulp: &Ulp) -> Self {
        Self { ulp: ulp.clone(), listener: None }
    }

    /// A new TCP connection to the stack, which plays `role` on it.
    pub(super) fn connect(&mut self, role: Role) -> Check<TcpStream> {
        const LOOPBACK: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
        let ulp = self.ulp.clone();
        if role == Role::Initiator {
            let listener = local(TcpListener::bind(LOOPBACK))?;
            local(ulp.initiate(local(listener.local_addr())?))?;
            return local(target::accept(&listener, ulp.timeout, || false, || false));
        }
        if let Some(address) = &self.listener {
            return local(TcpStream::connect(**address));
        }
        let listener = local(Listener::bind(LOOPBACK, &ulp.config))?;
        let wanted = Arc::downgrade(self.listener.insert(Arc::new(listener.local_addr())));
        thread::spawn(move || {
            while wanted.strong_count() > 0 {
                // The case sees a failure here as a Reply that does not come.
                let _ = listener.accept_timeout(TICK).and_then(|it| ulp.respond(it));
            }
        });
        self.connect(role)
    }
}

impl App {
    /// Opens a copy of `bytes` to the suite.
    pub(super) fn expose(&mut self, bytes: &[u8], access: Access) -> Check<Address> {
        let buffer = Buffer::from(bytes.to_vec());
        let exposed = local(self.connection()?.expose(buffer, access))?;
        let RemoteBuffer { stag, offset, .. } = exposed.remote();
        self.exposed.push(exposed);
        Ok(Address { stag, offset })
    }

    /// Takes back what [`expose`](Self::expose) opened last, and gives its bytes.
    pub(super) fn revoke(&mut self) -> Vec<u8> {
        let exposed = self.exposed.pop().expect("something is exposed");
        exposed.revoke().into_vec()
    }

    pub(super) fn post(&mut self, work: Work<'_>) -> Check {
        let posted = self.connection()?.post_all([work]);
        posted.or_else(|error| fail("the stack to take a post", error))
    }

    pub(super) fn post_receive(&mut self, len: usize) -> Check {
        local(self.connection()?.receive(0, Buffer::zeroed(len)))
    }

    /// The next completion, which must be a success.
    pub(super) fn completion(&mut self) -> Check<(Kind, Outcome, Vec<u8>)> {
        let Completion { kind, result, memory, .. } = self.any_completion()?;
        let outcome = result.or_else(|error| fail("a completion without error", error))?;
        Ok((kind, outcome, memory.as_slice().unwrap_or_default().to_vec()))
    }

    /// The next completion, which must be a receive that took a message.
    pub(super) fn received(&mut self) -> Check<(Received, Vec<u8>)> {
        match self.completion()? {
            (_, Outcome::Received(received), bytes) => Ok((received, bytes)),
            (_, other, _) => fail("the ULP to get a message", format!("{other:?}")),
        }
    }

    /// The Terminate that the next completion must have failed with.
    pub(super) fn terminated(&mut self) -> Check<Terminate> {
        match self.any_completion()?.result {
            Err(iwarp::Error::Terminated(terminate)) => Ok(*terminate),
            other => fail("the ULP to be told of a Terminate", format!("{other:?}")),
        }
    }

    /// The suite's startup frame, as the ULP is shown it.
    pub(super) fn peer_frame(&mut self) -> Check<Frame> {
        let frame = self.connection()?.peer_frame();
        frame.map_or_else(|| fail("the ULP to be shown the frame", "none"), Ok)
    }

    pub(super) fn connection(&mut self) -> Check<&Connection> {
        Ok(&self.end()?.connection)
    }

    fn any_completion(&mut self) -> Check<Completion> {
        let timeout = self.timeout;
        let completion = self.end()?.queue.wait(timeout);
        completion.or_else(|error| fail("the ULP to get a completion", error))
    }

    fn end(&mut self) -> Check<&End> {
        let end = self.end.take();
        let end = end.map_or_else(|| self.arrival.recv_timeout(self.timeout), Ok);
        Ok(self.end.insert(local(end)?))
    }
}

/// The two ends of rping. Unlike those of [`rping`], and like rdma-core's, they open each buffer to
/// both Reads and Writes, which is what most cases work on. They stop at the first thing amiss.
impl End {
    fn serve(&self) -> Option<()> {
        let (sink, connection) = (self.buffer()?, &self.connection);
        let mut text = vec![0; SIZE as usize];
        loop {
            let source = self.message()?;
            connection.post(Work::read_into(0, &sink, 0, source)).ok()?;
            self.completed(Kind::Read)?;
            connection.send(0, &[0; MESSAGE_LEN]).ok()?;
            let to = self.message()?;
            sink.read_at(0, &mut text).ok()?;
            connection.write(0, text.clone(), to).ok()?;
            connection.send(0, &[0; MESSAGE_LEN]).ok()?;
        }
    }

    fn ping(&self) -> Option<()> {
        let buffer = self.buffer()?;
        loop {
            let advertisement = rping::advertise(buffer.remote());
            self.connection.send(0, &advertisement).ok()?;
            self.message()?;
        }
    }

    fn buffer(&self) -> Option<Exposed> {
        let buffer = Buffer::from(rping::text(0, SIZE as usize));
        let access = Access::READ | Access::WRITE;
        // Like a virtual address, so that there are offsets below it.
        let base = 0x7f00_0000_1000;
        self.connection.expose_at(buffer, access, base).ok()
    }

    fn message(&self) -> Option<RemoteBuffer> {
        let buffer = Buffer::zeroed(MESSAGE_LEN);
        self.connection.receive(0, buffer).ok()?;
        let message = self.completed(Kind::Receive)?.message()?.try_into();
        message.ok().map(rping::advertised)
    }

    fn completed(&self, kind: Kind) -> Option<Completion> {
        let mut completions = std::iter::from_fn(|| self.queue.wait(None).ok());
        let found = completions.find(|it| it.kind == kind || it.result.is_err());
        found.filter(|it| it.result.is_ok())
    }
}

/// A failure of this host's, which says nothing of the rule.
fn local<T>(result: Result<T, impl Display>) -> Check<T> {
    result.map_err(|error| Stop::Inconclusive(format!("setting up our own stack: {error}")))
}
