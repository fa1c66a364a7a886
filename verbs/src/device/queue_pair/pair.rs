//! A queue pair's life: its creation, its changes of state, its connection and its end.

use std::{
    ffi::c_uint,
    sync::{Arc, Weak},
};

use iwarp_engine::{self as engine, Locked, Origin, Queues, Shard, Step, Transmit};
use iwarp_rdmap::{self as rdmap, AfterReply, mpa::policy::Peer};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    link::{Cx, Link, Observer, Setup},
    numbers::Block,
    post::Poster,
    state::{PATH, State, record},
};
use crate::{
    device::{
        async_events::AsyncEvents,
        attributes::{MAX_INLINE, MAX_SGE, MAX_WR, PORT, ensure},
        buffer::RegionId,
        completion_queue::{Completion, CompletionQueue},
        domain::{Domain, Holder},
        receive_queue::SharedReceiveQueue,
    },
    infiniband::{waiting::Endpoint, wire::Hello},
    settings::{DeviceType, Settings},
};

pub(crate) struct QueuePair {
    pub(crate) setup: Arc<Setup>,
    pub(super) pair: engine::QueuePair<Link>,
    /// The listener that its number leads to.
    _block: Option<Arc<Block>>,
}

/// What the program makes a queue pair from.
pub(crate) struct Resources {
    pub(crate) domain: Arc<Domain>,
    pub(crate) send_cq: Arc<CompletionQueue>,
    pub(crate) receive_cq: Arc<CompletionQueue>,
    pub(crate) shared: Option<Arc<SharedReceiveQueue>>,
    pub(crate) async_events: AsyncEvents,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
}

/// This end's part in MPA startup.
pub(crate) struct Opening<'a> {
    pub(crate) private_data: &'a [u8],
    pub(crate) ird: u8,
    pub(crate) ord: u8,
    /// Only for `ibv_query_qp` to give back, since TCP has its own timers.
    pub(crate) ack_timeout: u8,
    /// How often the peer's Sends are retried, where InfiniBand's promises are kept.
    pub(crate) rnr_retry: u8,
    pub(crate) observer: Arc<dyn Observer>,
}

impl QueuePair {
    pub(super) fn new(
        number: u32,
        block: Option<Arc<Block>>,
        resources: Resources,
    ) -> Result<Arc<Self>> {
        let (setup, shard, queues) = resources.into_setup(number)?;
        let mut link = Link::new(setup.clone(), Settings::get()?);
        // An RNIC's queue pair starts idle, which Linux calls INIT. Its program may still move it there.
        if Settings::get()?.device_type == DeviceType::Iwarp {
            link.state = State::Init;
        }
        let this = Arc::new(Self {
            setup,
            _block: block,
            pair: engine::QueuePair::new(&shard, queues, link),
        });
        this.setup.hold_regions(Arc::downgrade(&this) as _);
        this.lock()?.change(attach_shared_queue);
        Ok(this)
    }

    #[inline(always)]
    pub(crate) fn poster(&self) -> Result<Poster<'_>> {
        self.lock().map(Poster::new)
    }

    pub(crate) fn query(&self) -> Result<ibv_qp_attr> {
        let link = self.lock()?;
        let (state, cap) = (link.state as c_uint, self.setup.cap);
        let mut found =
            ibv_qp_attr { qp_state: state, cur_qp_state: state, cap, ..link.attributes };
        found.port_num = PORT;
        if let (Some(agreed), None) = (link.tcp.stream().negotiated(), &link.promises) {
            let narrow = |limit: u16| limit.try_into().unwrap_or(u8::MAX);
            (found.max_dest_rd_atomic, found.max_rd_atomic) =
                (narrow(agreed.ird), narrow(agreed.ord));
        }
        Ok(found)
    }

    /// Gives the new state.
    pub(crate) fn modify(&self, wanted: &ibv_qp_attr, mask: c_uint) -> Result<State> {
        let mut link = self.lock()?;
        let next = link.state.transition(wanted, mask)?;
        ensure(mask & PATH == 0 || link.tcp.peer_addr().is_none())?;
        record(&mut link.attributes, wanted, mask);
        link.apply_attributes(mask);
        match next {
            State::Reset => self.reset(&mut link)?,
            State::Error if link.state == State::Error || link.promises.is_some() => {
                link.change(Link::abandon);
            }
            // On iWARP this is the abortive close, of which the peer is told.
            State::Error => link.change(|link, cx| {
                link.state = State::Error;
                link.tcp.stream_mut().abort();
                link.tcp.transmit(Transmit::Everything, &mut cx.io);
            }),
            _ => link.state = next,
        }
        if mask & PATH != 0 {
            link.change(Link::follow_path)?;
        }
        Ok(next)
    }

    /// Takes a connection that the queue pair `from` has made to this one. Gives one that is refused.
    pub(super) fn offer(
        &self,
        from: Endpoint,
        request: engine::Request,
    ) -> Option<engine::Request> {
        match self.lock() {
            Ok(mut link) if !link.discarded => {
                link.change(|link, cx| link.offer(from, request, cx))
            }
            _ => Some(request),
        }
    }

    /// Starts as the initiator. A failure from here on goes to the observer.
    pub(crate) fn connect(
        &self,
        origin: Origin,
        opening: Opening<'_>,
        after: AfterReply,
    ) -> Result<()> {
        self.start(origin, opening, |data| Step::Connect(data, after))
    }

    /// Starts as the responder.
    pub(crate) fn accept(&self, request: engine::Request, opening: Opening<'_>) -> Result<()> {
        let initiator = Peer { address: request.peer_addr(), frame: request.frame() };
        let first = Settings::get()?.config().protocol.policy.responder(initiator);
        self.start(Origin::Respond(request), opening, |data| Step::Accept(data, first))
    }

    /// Whether it can be given a connection.
    pub(crate) fn is_unconnected(&self) -> bool {
        self.lock().is_ok_and(|link| {
            let has_path = link.promises.as_ref().is_some_and(|it| it.peer.is_some());
            link.state != State::Error && link.tcp.peer_addr().is_none() && !has_path
        })
    }

    /// Lets an initiator that paused after the Reply go on.
    pub(crate) fn confirm(&self) -> Result<()> {
        let confirmed = self.lock()?.change(|link, cx| link.tcp.start(Step::Confirm, &mut cx.io));
        confirmed.map_err(|_| Errno::EINVAL)
    }

    /// Closes the connection, behind the work that is posted.
    pub(crate) fn disconnect(&self) -> Result<()> {
        let mut link = self.lock()?;
        link.disconnect();
        link.flush();
        Ok(())
    }

    /// Closes the connection now, and flushes the work.
    pub(crate) fn abandon(&self) {
        _ = self.lock().map(|mut link| link.change(Link::abandon));
    }

    /// Abandons it, and has the program hear no more of its work.
    pub(super) fn discard(&self) {
        _ = self.lock().map(|mut link| self.discard_locked(&mut link));
    }

    fn discard_locked(&self, link: &mut Locked<'_, Link>) {
        (link.discarded, link.waiting) = (true, Default::default());
        link.change(Link::abandon);
        self.setup.send_cq.purge(self.setup.number);
        self.setup.receive_cq.purge(self.setup.number);
    }

    fn reset(&self, link: &mut Locked<'_, Link>) -> Result<()> {
        let mut fresh = Link::new(self.setup.clone(), Settings::get()?);
        // The next peer may have been quicker.
        fresh.waiting = std::mem::take(&mut link.waiting);
        self.discard_locked(link);
        // The new link takes the old one's place in the shard, so that cannot wait for the peer's FIN.
        link.change(|link, _| link.tcp.stream_mut().handle_transport_error());
        link.change(|link, cx| {
            *link = fresh;
            attach_shared_queue(link, cx);
        });
        Ok(())
    }

    fn start(
        &self,
        origin: Origin,
        opening: Opening<'_>,
        step: impl FnOnce(&[u8]) -> Step<'_>,
    ) -> Result<()> {
        self.lock()?.change(|link, cx| {
            link.tcp.attach(origin, &mut cx.io).map_err(|_| Errno::EINVAL)?;
            (link.observer, link.attributes.timeout) =
                (Some(opening.observer), opening.ack_timeout);
            let Opening { ird, ord, private_data, .. } = opening;
            let private_data = match &link.promises {
                Some(promises) => {
                    promises.receiver.set_rnr_retry(opening.rnr_retry.into());
                    (link.attributes.max_dest_rd_atomic, link.attributes.max_rd_atomic) =
                        (ird, ord);
                    Hello::Cm { responder_resources: ird, initiator_depth: ord }.emit(private_data)
                }
                None => {
                    link.tcp.stream_mut().set_read_limits(ird.into(), ord.into());
                    private_data.to_vec()
                }
            };
            let started = link.tcp.start(step(&private_data), &mut cx.io);
            if started.is_err() && link.tcp.stream().state() == rdmap::State::Idle {
                link.observer = None;
                return Err(Errno::EINVAL);
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn lock(&self) -> Result<Locked<'_, Link>> {
        self.pair.lock().ok_or(Errno::EBADF)
    }
}

impl Resources {
    /// What the queue pair `number` is made with, its shard, and where its work completes.
    pub(super) fn into_setup(self, number: u32) -> Result<(Arc<Setup>, Shard, Queues<Completion>)> {
        let Resources { domain, send_cq, receive_cq, shared, async_events, cap, signal_all } = self;
        let cap = grant_capacities(cap, shared.is_some())?;
        // Queue pairs that complete to one queue share a shard, so that one poll drives them all.
        let shard = match receive_cq.shard().or(send_cq.shard()) {
            Some(shard) => shard.clone(),
            None => {
                Shard::shared().map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))?
            }
        };
        send_cq.add_shard(&shard);
        receive_cq.add_shard(&shard);
        let queues = Queues { send: send_cq.entries.clone(), receive: receive_cq.entries.clone() };
        let setup =
            Setup { number, cap, signal_all, async_events, domain, send_cq, receive_cq, shared };
        Ok((Arc::new(setup), shard, queues))
    }
}

impl Setup {
    /// Has `holder` told of each deregistration in the domains that its buffers come from.
    pub(super) fn hold_regions(&self, holder: Weak<dyn Holder>) {
        let Self { domain, shared, .. } = self;
        let other = shared.as_ref().map(|it| &it.domain).filter(|it| !Arc::ptr_eq(it, domain));
        other.into_iter().chain([domain]).for_each(|it| it.add_holder(holder.clone()));
    }
}

impl Holder for QueuePair {
    fn forget(&self, region: RegionId) {
        _ = self.lock().map(|mut link| link.change(|link, _| link.forget(region)));
    }
}

fn attach_shared_queue(link: &mut Link, cx: &mut Cx<'_>) {
    if let Some(shared) = &link.setup.shared {
        link.tcp.set_receive_source(shared.source(cx.io.queue_pair()));
    }
}

/// What a queue pair gets for `wanted`. Depths are rounded up, as cards round theirs.
fn grant_capacities(mut wanted: ibv_qp_cap, shared: bool) -> Result<ibv_qp_cap> {
    if shared {
        (wanted.max_recv_wr, wanted.max_recv_sge) = (0, 0);
    }
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
        wanted;
    ensure(max_send_wr.max(max_recv_wr) <= MAX_WR && max_send_sge.max(max_recv_sge) <= MAX_SGE)?;
    ensure(max_inline_data <= MAX_INLINE)?;
    Ok(ibv_qp_cap {
        max_send_wr: max_send_wr.next_power_of_two(),
        max_recv_wr: if shared { 0 } else { max_recv_wr.next_power_of_two() },
        max_send_sge: max_send_sge.max(1),
        max_recv_sge: if shared { 0 } else { max_recv_sge.max(1) },
        max_inline_data: MAX_INLINE,
    })
}
