//! A UD queue pair's life, and the posting of its work.

use std::{
    ffi::c_uint,
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use iwarp_engine::{self as engine, Events, Interest, Link as _, Locked, PerProcess};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};
use rustc_hash::FxHashMap;

use super::{
    link::{Destination, Link, Outgoing},
    socket::Socket,
};
use crate::{
    datagram::Header,
    device::{
        async_events::AsyncQueue,
        attributes::{PORT, ensure, support},
        buffer::{Buffer, RegionId},
        domain::Holder,
        queue_pair::{
            link::Setup,
            pair::Resources,
            request::{Action, Payload, Request},
            state::{State, record},
        },
    },
    events::lock,
    settings::{DeviceType, Settings},
};

pub(crate) struct DatagramPair {
    pub(crate) setup: Arc<Setup>,
    pair: engine::QueuePair<Link>,
}

/// The lock on a UD queue pair, for one list of work requests. They are sent as it is dropped.
pub(crate) struct DatagramPoster<'a>(Locked<'a, Link>);

/// A work request whose Q_Key has this bit is sent with its queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

impl DatagramPair {
    pub(crate) fn create(resources: Resources) -> Result<Arc<Self>> {
        let errno = |error: io::Error| Errno::try_from(error).unwrap_or(Errno::EIO);
        let settings = Settings::get()?;
        support(settings.device_type == DeviceType::Roce)?;
        let socket = Socket::bind(settings.address).map_err(errno)?;
        let (setup, shard, queues) = resources.into_setup(socket.number())?;
        let pair = engine::QueuePair::new(&shard, queues, Link::new(setup.clone(), None));
        let this = Arc::new(Self { setup, pair });
        this.setup.hold_regions(Arc::downgrade(&this) as _);
        let watched = this.lock()?.change(|link, cx| {
            cx.io.registration.watch(&socket, 0, Interest::Read)?;
            link.socket = Some(socket);
            link.shared = link.setup.shared.as_ref().map(|it| it.source(cx.io.queue_pair()));
            Ok(())
        });
        watched.map_err(errno)?;
        live().insert(this.setup.number, this.clone());
        Ok(this)
    }

    pub(crate) fn poster(&self) -> Result<DatagramPoster<'_>> {
        self.lock().map(DatagramPoster)
    }

    pub(crate) fn query(&self) -> Result<ibv_qp_attr> {
        let link = self.lock()?;
        let (qp_state, cap) = (link.state as c_uint, self.setup.cap);
        Ok(ibv_qp_attr { qp_state, cur_qp_state: qp_state, cap, port_num: PORT, ..link.attributes })
    }

    /// Gives the new state.
    pub(crate) fn modify(&self, wanted: &ibv_qp_attr, mask: c_uint) -> Result<State> {
        self.lock()?.change(|link, cx| {
            let next = transition(link.state, wanted, mask)?;
            match next {
                State::Reset => link.reset(),
                State::Error => link.enter_error(cx),
                _ => link.state = next,
            }
            record(&mut link.attributes, wanted, mask);
            Ok(next)
        })
    }

    pub(crate) fn destroy(&self) {
        let Ok(mut link) = self.lock() else { return };
        link.change(|link, cx| {
            let Some(socket) = link.socket.take() else { return };
            link.reset();
            cx.io.registration.unwatch(&socket);
            // While the socket is open, no other queue pair can have the number.
            live().remove(&link.setup.number);
        });
    }

    fn lock(&self) -> Result<Locked<'_, Link>> {
        self.pair.lock().ok_or(Errno::EBADF)
    }
}

impl Holder for DatagramPair {
    fn forget(&self, region: RegionId) {
        _ = self.lock().map(|mut link| link.forget(region));
    }
}

impl DatagramPoster<'_> {
    /// Makes the checks that a card's library makes at once, for one of `count` requests.
    pub(crate) fn check(&self, action: &Action, elements: usize, count: usize) -> Result<()> {
        ensure(matches!(self.0.state, State::ReadyToSend | State::Error))?;
        ensure(matches!(action, Action::Send | Action::SendWithImmediate(_)))?;
        ensure(elements <= self.0.setup.cap.max_send_sge as usize)?;
        self.0.sends.check_room(count)
    }

    /// Posts a request that has passed the check.
    pub(crate) fn send(
        &mut self,
        Request { id, flags, action, payload }: Request<'_>,
        to: Destination,
    ) {
        let link = &mut *self.0;
        let header = Header {
            solicited: flags & IBV_SEND_SOLICITED != 0,
            class: to.route.class,
            qkey: if to.qkey & OWN_QKEY != 0 { link.attributes.qkey } else { to.qkey },
            immediate: match action {
                Action::SendWithImmediate(value) => Some(u32::from_be(value)),
                _ => None,
            },
        };
        let buffer = match payload {
            Payload::List(list) => link.setup.domain.resolve(list, 0, &mut link.keys),
            Payload::Inline(bytes) => Buffer::inline(bytes),
        };
        let signalled = link.setup.signal_all || flags & IBV_SEND_SIGNALED != 0;
        link.sends.take_slot();
        link.unsent.push_back(Outgoing { id, signalled, to, header, buffer });
    }

    pub(crate) fn receive(&mut self, id: u64, list: &[ibv_sge]) -> Result<()> {
        let link = &mut *self.0;
        ensure(link.state != State::Reset && link.setup.shared.is_none())?;
        ensure(list.len() <= link.setup.cap.max_recv_sge as usize)?;
        link.receives.check_room(1)?;
        link.receives.take_slot();
        let buffer = link.setup.domain.resolve(list, IBV_ACCESS_LOCAL_WRITE, &mut link.keys);
        link.unfilled.push_back((id, buffer));
        Ok(())
    }
}

impl Drop for DatagramPoster<'_> {
    fn drop(&mut self) {
        if !self.0.unsent.is_empty() {
            self.0.flush();
        } else if self.0.wants_receive() {
            self.0.change(|link, cx| link.receive(&Events::default(), cx));
        }
    }
}

/// Destroys those of the context that has this queue of events.
pub(crate) fn destroy_all_in(context: &Arc<AsyncQueue>) {
    let all: Vec<_> = live().values().cloned().collect();
    all.iter().filter(|it| it.setup.async_events.go_to(context)).for_each(|it| it.destroy());
}

fn transition(state: State, wanted: &ibv_qp_attr, mask: c_uint) -> Result<State> {
    use State::*;
    const LOCAL: c_uint = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    let next = state.target(wanted, mask)?;
    let (required, optional) = match (state, next) {
        (_, Reset | Error) => (0, 0),
        (Reset, Init) => (LOCAL, 0),
        (Init, Init) => (0, LOCAL),
        (Init, ReadyToReceive) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (ReadyToReceive, ReadyToSend) => (IBV_QP_SQ_PSN, IBV_QP_QKEY),
        (ReadyToSend, ReadyToSend) => (0, IBV_QP_QKEY),
        _ => return Err(Errno::EINVAL),
    };
    state.check_attributes(wanted, mask, required, optional).map(|()| next)
}

fn live() -> MutexGuard<'static, FxHashMap<u32, Arc<DatagramPair>>> {
    static LIVE: PerProcess<Mutex<FxHashMap<u32, Arc<DatagramPair>>>> = PerProcess::new();
    lock(LIVE.get())
}
