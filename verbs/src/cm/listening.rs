//! Turning clients into connection requests, one at a time.
//!
//! The next is offered when the program has taken the last. So the rest wait in the engine and in the
//! kernel, which bound them.

use std::{
    sync::{Arc, Mutex},
    task::{Wake, Waker},
};

use iwarp_engine::{Error, Listener, Request, Shard, Signal, WaiterId, port_mapper::Answerer};
use iwarp_verbs_sys::RDMA_CM_EVENT_CONNECT_REQUEST;
use nix::{Result, errno::Errno};
use socket2::Socket;

use super::{
    address::errno,
    event::{Event, Mailbox, Parameters},
};
use crate::{
    device::queue_pair::listening,
    events::lock,
    infiniband::wire::{Hello, HelloError},
    report::say,
    settings::{DeviceType, Settings},
};

/// Listens until it is dropped.
pub(super) struct Listening(
    Arc<Shared>,
    #[expect(dead_code, reason = "each works until it is dropped")] Vec<Answerer>,
);

struct Shared {
    state: Mutex<State>,
    mailbox: Arc<Mailbox>,
    on_request: Arc<Signal>,
    waiter: WaiterId,
}

struct State {
    listeners: Vec<Listener>,
    /// A request is in the channel.
    offered: bool,
}

impl Listening {
    pub(super) fn start(sockets: Vec<Socket>, mailbox: Arc<Mailbox>) -> Result<Self> {
        let (shard, settings) = (Shard::shared().map_err(|it| errno(&it))?, Settings::get()?);
        let config = match settings.device_type {
            DeviceType::Iwarp => settings.config(),
            DeviceType::Roce => listening(settings.config()),
        };
        let on_request = Arc::new(Signal::default());
        let listen = |socket| match Listener::adopt(&shard, socket, &config, on_request.clone()) {
            Ok(listener) => Ok(listener),
            Err(Error::Io { cause, .. }) => Err(errno(&cause)),
            Err(_) => Err(Errno::EIO),
        };
        let listeners: Vec<_> = sockets.into_iter().map(listen).collect::<Result<_>>()?;
        let port_mappers =
            listeners.iter().filter_map(|it| Answerer::beside(it.local_addr())).collect();
        let state = Mutex::new(State { listeners, offered: false });
        let shared = Arc::new(Shared { state, mailbox, on_request, waiter: WaiterId::unique() });
        shared.wake_by_ref();
        Ok(Self(shared, port_mappers))
    }

    /// Notes that the program has taken the request that was offered.
    pub(super) fn offer_next(&self) {
        lock(&self.0.state).offered = false;
        self.0.wake_by_ref();
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.state);
        if state.offered || state.listeners.is_empty() {
            return;
        }
        self.on_request.register(self.waiter, &Waker::from(self.clone()));
        // Each family has its turn.
        state.listeners.rotate_left(1);
        let mut requests = std::iter::from_fn(|| state.listeners.iter().find_map(Listener::pop));
        if let Some(request) = requests.find_map(screen) {
            state.offered = true;
            let (parameters, request) = (Parameters::answering(request.frame()), Some(request));
            self.mailbox.post(Event {
                parameters,
                request,
                ..Event::new(RDMA_CM_EVENT_CONNECT_REQUEST)
            });
        }
    }
}

/// Gives `request` back, unless this end keeps InfiniBand's promises and its sender would not.
fn screen(request: Request) -> Option<Request> {
    let settings = Settings::get().ok()?;
    let why = match Hello::parse(&request.frame().private_data) {
        _ if settings.device_type == DeviceType::Iwarp => return Some(request),
        Ok((Hello::Cm { .. }, _)) => return Some(request),
        Ok(_) => HelloError::Foreign,
        Err(why) => why,
    };
    say(format_args!("refused a connection from {}: {why}", request.peer_addr()));
    let hello = Hello::Cm { responder_resources: 0, initiator_depth: 0 }.emit(&[]);
    _ = request.reject(&listening(settings.config()), &hello);
    None
}

impl Drop for Listening {
    fn drop(&mut self) {
        let listeners = std::mem::take(&mut lock(&self.0.state).listeners);
        self.0.on_request.unregister(self.0.waiter);
        drop(listeners);
    }
}
