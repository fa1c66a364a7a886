//! Listening on devices, which read each Request themselves.

use std::{fmt, net::SocketAddr, sync::Arc};

use iwarp_engine::{
    Events, Interest, Next, Ran, Registration, Shard, Signal, Task, Turn,
    rdmap::mpa::{Frame, FrameKind},
};
use parking_lot::Mutex;

use crate::{
    device::Rnic,
    endpoint::Endpoint,
    error::{Error, Result},
    ffi::RDMA_CM_EVENT_DEVICE_REMOVAL,
    link::{RnicLink, Role, Settings, admits},
    memory::Memory,
    terms::check_private_data,
};

/// Takes the Requests of some listening endpoints.
///
/// They stay in the kernel, whose backlog bounds them, until the application wants one.
pub struct Listener(Arc<Listening>);

/// A Request that came to a device. Dropping it rejects it.
#[derive(Debug)]
pub struct Request {
    peer: SocketAddr,
    frame: Frame,
    endpoint: Endpoint,
}

struct Listening {
    ports: Mutex<Ports>,
    registration: Registration,
    on_request: Arc<Signal>,
}

struct Ports {
    endpoints: Vec<Endpoint>,
    /// Some endpoint may have an event.
    readable: bool,
}

impl Listener {
    /// Notifies `on_request` whenever one of `endpoints`, which [listen](Endpoint::listen), may have
    /// a Request.
    pub fn new(shard: &Shard, endpoints: Vec<Endpoint>, on_request: Arc<Signal>) -> Result<Self> {
        let ports = Mutex::new(Ports { endpoints, readable: false });
        let listener =
            Self(Arc::new(Listening { ports, registration: shard.register(), on_request }));
        let Listening { ports, registration, .. } = &*listener.0;
        registration.start(listener.0.clone());
        let watched = ports
            .lock()
            .endpoints
            .iter()
            .try_for_each(|it| registration.watch(&it.id, 0, Interest::Read));
        watched.map_err(|cause| Error::io("creating a listener", cause))?;
        Ok(listener)
    }

    /// The next Request, if one is in.
    pub fn pop(&self) -> Option<Request> {
        self.0.ports.lock().pop()
    }
}

impl Request {
    /// The initiator's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// As much of the Request as the device tells.
    pub fn frame(&self) -> &Frame {
        &self.frame
    }

    /// The device that it came to.
    pub fn device(&self) -> &Arc<Rnic> {
        &self.endpoint.device
    }

    /// Whether a parent process took it. Then it can only be dropped.
    pub fn is_inherited(&self) -> bool {
        self.device().library.is_inherited()
    }

    /// An idle link that will answer it.
    pub fn into_link<B: Memory>(self, settings: Settings<B>) -> Result<RnicLink<B>> {
        RnicLink::new(self.endpoint, Role::Responder(self.peer, self.frame), settings)
    }

    /// Refuses the connection.
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data)?;
        let rejected = self.endpoint.id.reject(private_data);
        rejected.map_err(|cause| Error::io("sending the rejection", cause))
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
    fn pop(&mut self) -> Option<Request> {
        for _ in 0..if self.readable { self.endpoints.len() } else { 0 } {
            // Taking turns, so that no address starves another.
            self.endpoints.rotate_left(1);
            if let Some(request) = self.next_request() {
                return Some(request);
            }
        }
        self.readable = false;
        None
    }

    /// The next Request of the last endpoint.
    fn next_request(&mut self) -> Option<Request> {
        loop {
            let Endpoint { id, device } = self.endpoints.last_mut()?;
            let event = id.next_event().inspect_err(
                |error| tracing::warn!(target: "iwarp", %error, "cannot accept for now"),
            );
            let event = event.ok()??;
            match event.child {
                Some(Ok(id)) => {
                    let Some(peer) = id.peer_addr() else { continue };
                    if !admits(peer.ip()) {
                        tracing::warn!(target: "iwarp", %peer, "rejected a client: too many connections never sent their RTR");
                        continue;
                    }
                    let frame = event.terms.into_frame(device.driver, FrameKind::Request);
                    return Some(Request {
                        peer,
                        frame,
                        endpoint: Endpoint { id, device: device.clone() },
                    });
                }
                Some(Err(error)) => tracing::warn!(target: "iwarp", "dropped a client: {error}"),
                None if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    tracing::error!(target: "iwarp", "{} was removed, and is no longer listened on", device.name);
                    self.endpoints.pop();
                    return None;
                }
                None => {}
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Listening { ports, registration, .. } = &*self.0;
        // What was in mid-change at a fork must not even be dropped.
        if registration.shard().is_inherited() && ports.is_locked() {
            return std::mem::forget(self.0.clone());
        }
        registration.stop();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}
