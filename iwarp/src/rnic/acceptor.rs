//! Listening on devices, which read each Request themselves.

use std::{fmt, io, net::SocketAddr, sync::Arc};

use iwarp_engine::{
    Events, Interest, Next, Ran, Registration, Shard, Signal, Task, Turn, rdmap::mpa::FrameKind,
};
use parking_lot::Mutex;

use super::{
    choice::{check, reason_for},
    cm::Id,
    device::Rnic,
    ffi::RDMA_CM_EVENT_DEVICE_REMOVAL,
    linger,
    link::{Role, open},
    startup::{check_private_data, frame},
};
use crate::{Capabilities, CompletionQueue, Config, Connection, Error, Frame, Incoming, Result};

/// One listening identifier for each address.
///
/// Requests stay in the kernel, whose backlog bounds them, until the application wants one.
pub(crate) struct Acceptor(Arc<Listening>);

struct Listening {
    ports: Mutex<Ports>,
    registration: Registration,
    on_request: Arc<Signal>,
}

struct Ports {
    ports: Vec<(Id, Arc<Rnic>)>,
    config: Config,
    /// Some port may have an event.
    readable: bool,
}

/// A Request that came to a device. Dropping it rejects it.
pub(crate) struct Request {
    pub(crate) peer: SocketAddr,
    pub(crate) frame: Frame,
    id: Id,
    device: Arc<Rnic>,
}

impl Acceptor {
    pub(super) fn new(
        ports: Vec<(Id, Arc<Rnic>)>,
        config: &Config,
        shard: &Shard,
        on_request: &Arc<Signal>,
    ) -> io::Result<Self> {
        let ports = Mutex::new(Ports { ports, config: config.clone(), readable: false });
        let acceptor = Self(Arc::new(Listening {
            ports,
            registration: shard.register(),
            on_request: on_request.clone(),
        }));
        let Listening { ports, registration, .. } = &*acceptor.0;
        registration.start(acceptor.0.clone());
        ports
            .lock()
            .ports
            .iter()
            .try_for_each(|(id, _)| registration.watch(id, 0, Interest::Read))?;
        Ok(acceptor)
    }

    pub(crate) fn pop(&self) -> Option<Incoming> {
        self.0.ports.lock().pop()
    }
}

impl Task for Listening {
    fn run(&self, _: Events, _: Turn) -> Ran {
        self.ports.lock().readable = true;
        self.on_request.notify();
        Ran { next: Next::Event, found_work: false }
    }
}

impl Ports {
    fn pop(&mut self) -> Option<Incoming> {
        for _ in 0..if self.readable { self.ports.len() } else { 0 } {
            // Taking turns, so that no address starves another.
            self.ports.rotate_left(1);
            if let Some(request) = self.next_request() {
                let reason = reason_for(&request.device, &self.config);
                return Some(Incoming::offloaded(request, &self.config, reason));
            }
        }
        self.readable = false;
        None
    }

    /// The next Request of the last port.
    fn next_request(&mut self) -> Option<Request> {
        loop {
            let (id, device) = self.ports.last_mut()?;
            let event = id
                .next_event()
                .inspect_err(|error| tracing::warn!(%error, "cannot accept for now"));
            let event = event.ok()??;
            match event.child {
                Some(Ok(id)) => {
                    let Some(peer) = id.peer_addr() else { continue };
                    if !linger::admits(peer.ip()) {
                        tracing::warn!(%peer, "rejected a client: too many connections never sent their RTR");
                        continue;
                    }
                    let frame = frame(device, FrameKind::Request, event.terms);
                    return Some(Request { peer, frame, id, device: device.clone() });
                }
                Some(Err(error)) => tracing::warn!("dropped a client: {error}"),
                None if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    tracing::error!("{} was removed, and is no longer listened on", device.name);
                    self.ports.pop();
                    return None;
                }
                None => {}
            }
        }
    }
}

impl Request {
    pub(crate) fn capabilities(&self) -> Capabilities {
        self.device.capabilities
    }

    /// Makes an idle connection on `queue`.
    pub(crate) fn open(self, queue: &CompletionQueue, config: &Config) -> Result<Connection> {
        check(&self.device, config).map_err(Error::NoOffload)?;
        open(self.id, &self.device, Role::Responder(self.peer, self.frame), queue, config)
    }

    pub(crate) fn reject(mut self, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data).map_err(Error::NoOffload)?;
        self.id.reject(private_data).map_err(|cause| Error::io("sending the rejection", cause))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("peer", &self.peer)
            .field("device", &self.device.name)
            .finish_non_exhaustive()
    }
}
