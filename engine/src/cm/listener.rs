//! A listening socket as a task of a shard.

use std::{fmt, net::SocketAddr, sync::Arc};

use super::{acceptor::Acceptor, request::Request};
use crate::{
    config::Config,
    error::{Error, Result},
    shard::{Events, Next, Ran, Registration, Shard, Task, Turn},
    signal::Signal,
    sync::Mutex,
    transport::open,
};

/// Accepts TCP clients, and reads the Request of each.
///
/// A client that is slow, silent or not an iWARP peer holds up no other and is never seen here. While
/// some Requests wait to be [taken](Self::pop), further clients wait in the kernel.
pub struct Listener {
    task: Arc<Listening>,
    address: SocketAddr,
}

struct Listening {
    acceptor: Mutex<Acceptor>,
    registration: Registration,
    on_request: Arc<Signal>,
}

impl Listener {
    /// Listens on `address`, and notifies `on_request` whenever a Request is in.
    pub fn bind(
        shard: &Shard,
        address: SocketAddr,
        config: &Config,
        on_request: Arc<Signal>,
    ) -> Result<Self> {
        let failed = |cause| Error::io(format_args!("listening on {address}"), cause);
        let socket = open(address, config.peer_timeout).map_err(failed)?;
        socket
            .set_reuse_address(true)
            .and_then(|()| socket.bind(&address.into()))
            .map_err(failed)?;
        Self::adopt(shard, socket, config, on_request)
    }

    /// Like [`bind`](Self::bind), for a non-blocking TCP socket that is bound already.
    pub fn adopt(
        shard: &Shard,
        socket: socket2::Socket,
        config: &Config,
        on_request: Arc<Signal>,
    ) -> Result<Self> {
        let failed = |cause| Error::io("listening", cause);
        let (acceptor, address) = Acceptor::new(socket, config).map_err(failed)?;
        let (acceptor, registration) = (Mutex::new(acceptor), shard.register());
        let task = Arc::new(Listening { acceptor, registration, on_request });
        task.registration.start(task.clone());
        let listener = Self { task, address };
        listener.task.acceptor.lock().watch(&listener.task.registration).map_err(failed)?;
        Ok(listener)
    }

    /// The address, with the port that the system chose if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The oldest Request that is in. The shard must not be [inherited](Shard::is_inherited).
    pub fn pop(&self) -> Option<Request> {
        let mut acceptor = self.task.acceptor.lock();
        let was_busy = acceptor.is_busy();
        let request = acceptor.pop();
        let resumes = acceptor.is_busy() && !was_busy;
        drop(acceptor);
        if resumes {
            self.task.registration.wake();
        }
        request
    }
}

impl Task for Listening {
    fn run(&self, events: Events, _: Turn) -> Ran {
        let mut acceptor = self.acceptor.lock();
        acceptor.run(&events, &self.registration);
        let (busy, requested) = (acceptor.is_busy(), acceptor.has_request());
        drop(acceptor);
        if requested {
            self.on_request.notify();
        }
        Ran { next: if busy { Next::Turn } else { Next::Event }, found_work: false }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Listening { acceptor, registration, .. } = &*self.task;
        if !registration.shard().is_inherited() {
            // The port is free when this returns, even if a worker is in the middle of a run.
            let requests = acceptor.lock().close(registration);
            drop(requests);
        } else if acceptor.try_lock().is_none() {
            return std::mem::forget(self.task.clone());
        }
        registration.stop();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
