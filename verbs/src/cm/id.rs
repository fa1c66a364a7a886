//! An id, and the stages that it goes through.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use iwarp_engine::{Origin, Request};
use iwarp_rdmap::AfterReply;
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};
use socket2::Socket;

use super::{
    address::{self, Options, errno},
    event::{Channel, Event, Mailbox, Parameters},
    listening::Listening,
};
use crate::{
    device::{
        attributes::{MAX_READS, ensure},
        queue_pair::{Opening, QueuePair},
    },
    events::{Subject, lock},
    settings::Settings,
};

pub(crate) struct Id {
    mailbox: Arc<Mailbox>,
    stage: Mutex<Stage>,
    options: Mutex<Options>,
}

/// Who moves a queue pair through its states.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ownership {
    /// It was made by `rdma_create_qp`.
    Id,
    /// As an initiator it waits, after the Reply, for `rdma_establish`.
    Program,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// With the address as the program knows it, which may be a wildcard.
    Bound(Vec<Socket>, SocketAddr),
    Listening(Listening),
    /// With the peer's address.
    AddressResolved(Socket, SocketAddr),
    RouteResolved(Socket, SocketAddr),
    Requested(Request),
    Connected(Weak<QueuePair>),
    Disconnected,
    Rejected,
}

/// Several programs tell the client to connect just before the server listens, and count on
/// resolution taking longer than ours does.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);

impl Id {
    pub(crate) fn new(channel: Arc<Channel>) -> Self {
        Self {
            mailbox: Arc::new(Mailbox::new(channel)),
            stage: Mutex::default(),
            options: Mutex::default(),
        }
    }

    /// The id of a `request` that the program has taken from a listener.
    pub(crate) fn requested(request: Request, channel: Arc<Channel>) -> Self {
        Self { stage: Mutex::new(Stage::Requested(request)), ..Self::new(channel) }
    }

    /// Called when the program has taken a connection request.
    pub(crate) fn offer_next(&self) {
        if let Stage::Listening(listening) = &*lock(&self.stage) {
            listening.offer_next();
        }
    }

    pub(crate) fn subject(&self) -> &Arc<Subject> {
        &self.mailbox.subject
    }

    pub(crate) fn channel(&self) -> Arc<Channel> {
        self.mailbox.channel()
    }

    pub(crate) fn migrate(&self, channel: Arc<Channel>) {
        self.mailbox.migrate(channel);
    }

    pub(crate) fn options(&self) -> MutexGuard<'_, Options> {
        lock(&self.options)
    }

    /// Gives `address` with its port.
    pub(crate) fn bind(&self, address: SocketAddr) -> Result<SocketAddr> {
        let mut stage = lock(&self.stage);
        ensure(matches!(*stage, Stage::Idle))?;
        let (sockets, address) = self.bind_sockets(address)?;
        *stage = Stage::Bound(sockets, address);
        Ok(address)
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(*lock(&self.stage), Stage::Idle)
    }

    pub(crate) fn is_listening(&self) -> bool {
        matches!(*lock(&self.stage), Stage::Listening(_))
    }

    pub(crate) fn listen(&self) -> Result<()> {
        self.advance(|stage| match stage {
            Stage::Bound(sockets, _) => {
                sockets.iter().for_each(|socket| self.apply_options(socket));
                match Listening::start(sockets, self.mailbox.clone()) {
                    Ok(listening) => (Stage::Listening(listening), Ok(())),
                    Err(errno) => (Stage::Idle, Err(errno)),
                }
            }
            Stage::Listening(_) => (stage, Ok(())),
            _ => (stage, Err(Errno::EINVAL)),
        })
    }

    /// Finds the local address, and tells `publish` of it and of the peer's before the event goes out.
    pub(crate) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        publish: impl FnOnce(SocketAddr, SocketAddr) -> Result<()>,
    ) -> Result<()> {
        let device = Settings::get()?.address;
        let peer = address::destination(peer, device);
        let mut stage = lock(&self.stage);
        let named = match &*stage {
            Stage::Idle => source,
            Stage::Bound(_, address) => Some(*address),
            _ => return Err(Errno::EINVAL),
        };
        ensure(named.is_none_or(|it| it.is_ipv4() == peer.is_ipv4()))?;
        let local = match named.filter(|it| !it.ip().is_unspecified()) {
            Some(named) => named,
            None => match address::source_for(peer) {
                Ok(mut local) => {
                    local.set_port(named.map_or(0, |it| it.port()));
                    // A wildcard has held the port so far.
                    *stage = Stage::Idle;
                    local
                }
                Err(error) => {
                    let event = Event::new(RDMA_CM_EVENT_ADDR_ERROR);
                    self.mailbox.post(Event { error: Some(errno(&error)), ..event });
                    return Ok(());
                }
            },
        };
        let (mut sockets, local) = match mem::take(&mut *stage) {
            Stage::Bound(sockets, local) => (sockets, local),
            _ => self.bind_sockets(local)?,
        };
        publish(local, peer)?;
        *stage = Stage::AddressResolved(sockets.swap_remove(0), peer);
        self.mailbox.post(Event::new(RDMA_CM_EVENT_ADDR_RESOLVED));
        Ok(())
    }

    pub(crate) fn resolve_route(&self) -> Result<()> {
        self.advance(|stage| match stage {
            Stage::AddressResolved(socket, peer) => {
                self.mailbox.post(Event::new(RDMA_CM_EVENT_ROUTE_RESOLVED));
                (Stage::RouteResolved(socket, peer), Ok(()))
            }
            _ => (stage, Err(Errno::EINVAL)),
        })
    }

    pub(crate) fn connect(
        &self,
        pair: &Arc<QueuePair>,
        ownership: Ownership,
        parameters: Option<Parameters>,
    ) -> Result<()> {
        let parameters = parameters.unwrap_or(Parameters::GENEROUS);
        let opening = self.opening(pair, &parameters, &Parameters::GENEROUS)?;
        let (event, after) = match ownership {
            Ownership::Id => (RDMA_CM_EVENT_ESTABLISHED, AfterReply::Proceed),
            Ownership::Program => (RDMA_CM_EVENT_CONNECT_RESPONSE, AfterReply::Pause),
        };
        self.advance(|stage| match stage {
            Stage::RouteResolved(socket, peer) => {
                self.apply_options(&socket);
                self.mailbox.on_reply.store(event, Relaxed);
                let origin = Origin::DialFrom { socket, peer, patience: REFUSAL_PATIENCE };
                connected(pair, pair.connect(origin, opening, after))
            }
            _ => (stage, Err(Errno::EINVAL)),
        })
    }

    pub(crate) fn accept(
        &self,
        pair: &Arc<QueuePair>,
        parameters: Option<Parameters>,
    ) -> Result<()> {
        self.advance(|stage| match stage {
            Stage::Requested(request) => {
                let asked = Parameters {
                    private_data: Vec::new(),
                    ..Parameters::answering(request.frame())
                };
                match self.opening(pair, parameters.as_ref().unwrap_or(&asked), &asked) {
                    Ok(opening) => connected(pair, pair.accept(request, opening)),
                    Err(errno) => (Stage::Requested(request), Err(errno)),
                }
            }
            _ => (stage, Err(Errno::EINVAL)),
        })
    }

    pub(crate) fn reject(&self, private_data: &[u8]) -> Result<()> {
        let config = Settings::get()?.config();
        self.advance(|stage| match stage {
            Stage::Requested(request) => {
                // A client that has gone needs no answer.
                _ = request.reject(&config, private_data);
                (Stage::Rejected, Ok(()))
            }
            _ => (stage, Err(Errno::EINVAL)),
        })
    }

    pub(crate) fn establish(&self) -> Result<()> {
        match &*lock(&self.stage) {
            Stage::Connected(pair) => pair.upgrade().ok_or(Errno::EINVAL)?.confirm(),
            _ => Err(Errno::EINVAL),
        }
    }

    /// Gives whether this was the first call, which an event follows or has preceded.
    pub(crate) fn disconnect(&self) -> Result<bool> {
        self.advance(|stage| match stage {
            Stage::Connected(pair) => {
                pair.upgrade().inspect(|pair| _ = pair.disconnect());
                (Stage::Disconnected, Ok(true))
            }
            Stage::Disconnected => (stage, Ok(false)),
            _ => (stage, Err(Errno::EINVAL)),
        })
    }

    /// Ends whatever it was doing, once the program has acknowledged its events.
    pub(crate) fn destroy(&self) {
        self.channel().retire(&self.mailbox.subject, "rdma_ack_cm_event");
        let stage = mem::take(&mut *lock(&self.stage));
        if let Stage::Connected(pair) = stage {
            pair.upgrade().inspect(|pair| pair.abandon());
        }
    }

    /// Moves to the stage that `step` gives, which it does on failure too.
    fn advance<T>(&self, step: impl FnOnce(Stage) -> (Stage, Result<T>)) -> Result<T> {
        let mut stage = lock(&self.stage);
        let result;
        (*stage, result) = step(mem::take(&mut *stage));
        result
    }

    /// `most` stands in for a limit of `RDMA_MAX_RESP_RES` or `RDMA_MAX_INIT_DEPTH`.
    fn opening<'a>(
        &self,
        pair: &QueuePair,
        wanted: &'a Parameters,
        most: &Parameters,
    ) -> Result<Opening<'a>> {
        ensure(pair.is_unconnected())?;
        let limit = |wanted: u8, most| match wanted {
            u8::MAX => Ok(most),
            _ => ensure(wanted <= MAX_READS).map(|()| wanted),
        };
        Ok(Opening {
            private_data: &wanted.private_data,
            ird: limit(wanted.responder_resources, most.responder_resources)?,
            ord: limit(wanted.initiator_depth, most.initiator_depth)?,
            ack_timeout: lock(&self.options).ack_timeout,
            rnr_retry: wanted.rnr_retry_count,
            observer: self.mailbox.clone(),
        })
    }

    fn bind_sockets(&self, mut address: SocketAddr) -> Result<(Vec<Socket>, SocketAddr)> {
        let bound = address::bind(address, Settings::get()?.address, *lock(&self.options));
        let (sockets, port) = bound.map_err(|error| errno(&error))?;
        address.set_port(port);
        Ok((sockets, address))
    }

    fn apply_options(&self, socket: &Socket) {
        if let tos @ 1.. = lock(&self.options).type_of_service {
            _ = address::set_type_of_service(socket, tos);
        }
    }
}

fn connected(pair: &Arc<QueuePair>, started: Result<()>) -> (Stage, Result<()>) {
    match started {
        Ok(()) => (Stage::Connected(Arc::downgrade(pair)), Ok(())),
        Err(errno) => (Stage::Rejected, Err(errno)),
    }
}
