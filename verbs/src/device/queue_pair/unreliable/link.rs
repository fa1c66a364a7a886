//! What lies under a UD queue pair's lock: its work queues around its socket.

use std::{
    collections::VecDeque,
    fmt::Display,
    io, mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use iwarp_engine::{self as engine, Events, Next, Queue, Status, Transmit};
use iwarp_rdmap::{
    self as rdmap, ReceiveSource,
    ddp::{Fill, Sink, Source},
};
use iwarp_verbs_sys::*;

use super::socket::{Socket, number_of};
use crate::{
    datagram::{Header, MAX_PAYLOAD},
    device::{
        buffer::{Buffer, RegionId},
        completion_queue::Completion,
        domain::KeyCache,
        queue_pair::{
            link::{Cx, Setup},
            state::State,
            work_queue::WorkQueue,
        },
        route::{GRH_LEN, Route, grh},
    },
    report::say,
    stats::Stats,
};

pub(super) struct Link {
    pub(super) setup: Arc<Setup>,
    /// Absent once the queue pair is destroyed.
    pub(super) socket: Option<Socket>,
    pub(super) shared: Option<Box<dyn ReceiveSource<Buffer>>>,
    pub(super) state: State,
    /// As the program set them.
    pub(super) attributes: ibv_qp_attr,
    pub(super) keys: KeyCache,
    pub(super) sends: WorkQueue,
    pub(super) receives: WorkQueue,
    pub(super) unsent: VecDeque<Outgoing>,
    pub(super) unfilled: VecDeque<(u64, Buffer)>,
    /// The last datagram to come, with a byte more than fits the MTU, and the last to go.
    input: Box<[u8]>,
    output: Vec<u8>,
    shortage: Shortage,
    /// When to try again a socket that had no room.
    retry: Option<Instant>,
    /// A sender must not be able to fill standard error.
    losses_explained: u8,
}

/// Whom a Send is for.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub(crate) route: Route,
    pub(crate) number: u32,
    pub(crate) qkey: u32,
}

pub(super) struct Outgoing {
    pub(super) id: u64,
    pub(super) signalled: bool,
    pub(super) to: Destination,
    pub(super) header: Header,
    pub(super) buffer: Buffer,
}

/// What becomes of messages while no receive is posted.
#[derive(Clone, Copy)]
enum Shortage {
    None,
    /// The one in `input` waits until then, and others wait behind it in the socket.
    Waiting(Arrival, Instant),
    Dropping,
}

#[derive(Clone, Copy)]
struct Arrival {
    len: usize,
    from: SocketAddr,
}

/// A card drops a message at once if it finds no receive. But it does not deliver in bursts, as a
/// process does that has waited for a processor.
const RECEIVE_WAIT: Duration = Duration::from_millis(50);
const SEND_RETRY: Duration = Duration::from_millis(1);
const DATAGRAMS_PER_TURN: usize = 16;
const MAX_LOSSES_EXPLAINED: u8 = 4;

impl Link {
    pub(super) fn new(setup: Arc<Setup>, socket: Option<Socket>) -> Self {
        let Setup { number, cap, .. } = *setup;
        Self {
            setup,
            socket,
            shared: None,
            state: State::Reset,
            attributes: ibv_qp_attr { path_mtu: IBV_MTU_4096, ..Default::default() },
            keys: KeyCache::default(),
            sends: WorkQueue::new(Queue::Send, number, cap.max_send_wr),
            receives: WorkQueue::new(Queue::Receive, number, cap.max_recv_wr),
            unsent: VecDeque::new(),
            unfilled: VecDeque::new(),
            input: vec![0; Header::LEN + MAX_PAYLOAD + 1].into(),
            output: Vec::new(),
            shortage: Shortage::None,
            retry: None,
            losses_explained: 0,
        }
    }

    /// Drops all work and its completions, and goes back to the state that it was made in.
    pub(super) fn reset(&mut self) {
        let fresh = Self::new(self.setup.clone(), self.socket.take());
        *self = Self { shared: self.shared.take(), ..fresh };
        self.setup.send_cq.purge(self.setup.number);
        self.setup.receive_cq.purge(self.setup.number);
    }

    /// Moves to the error state, where all work is flushed.
    pub(super) fn enter_error(&mut self, cx: &mut Cx<'_>) {
        let before = mem::replace(&mut self.state, State::Error);
        self.shortage = Shortage::None;
        self.flush(cx);
        if before != State::Error && self.shared.is_some() {
            self.setup.async_events.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    /// Has no posted work touch `region` again. Each request fails when its turn comes.
    pub(super) fn forget(&mut self, region: RegionId) {
        self.keys = KeyCache::default();
        self.unsent.iter_mut().for_each(|it| it.buffer.forget(region));
        self.unfilled.iter_mut().for_each(|it| it.1.forget(region));
    }

    /// Whether a receive would be acted on at once.
    pub(super) fn wants_receive(&self) -> bool {
        self.state == State::Error || matches!(self.shortage, Shortage::Waiting(..))
    }

    /// Places the datagram in `input`, or drops it, or leaves it to wait for a receive.
    fn deliver(&mut self, arrival: Arrival, cx: &mut Cx<'_>) {
        let Arrival { len, from } = arrival;
        let shortage = mem::replace(&mut self.shortage, Shortage::None);
        let (State::ReadyToReceive | State::ReadyToSend, Some(socket)) = (self.state, &self.socket)
        else {
            return;
        };
        let lost = format_args!("dropped a message from {from}");
        let (header, payload) = match Header::parse(&self.input[..len]) {
            Ok(parts) => parts,
            Err(why) => return self.explain_loss(lost, why),
        };
        if header.qkey != self.attributes.qkey {
            let (theirs, ours) = (header.qkey, self.attributes.qkey);
            return self.explain_loss(lost, format!("its Q_Key is {theirs:#x}, not {ours:#x}"));
        }
        let receive = self.unfilled.pop_front().or_else(|| self.shared.as_mut()?.take());
        let Some((wr_id, mut buffer)) = receive else {
            self.shortage = match shortage {
                Shortage::None => Shortage::Waiting(arrival, cx.io.now() + RECEIVE_WAIT),
                _ => shortage,
            };
            return;
        };
        let (byte_len, room) = (GRH_LEN + payload.len(), buffer.room());
        if let Some(why) = buffer.fault() {
            self.explain(format_args!("receive of {why}"));
            self.receives.blame = Some(IBV_WC_LOC_PROT_ERR);
            self.unfilled.push_front((wr_id, buffer));
            return self.enter_error(cx);
        }
        if byte_len > room {
            self.unfilled.push_front((wr_id, buffer));
            let why = format!("with its {GRH_LEN}-byte header it has {byte_len} bytes");
            return self.explain_loss(lost, format!("{why}, and the receive has {room}"));
        }
        let mut fill = Fill::default();
        fill.place(&mut buffer, 0, &grh(from.ip(), socket.address(), &header, payload.len()));
        fill.place(&mut buffer, GRH_LEN, payload);
        let wc = ibv_wc {
            wr_id,
            opcode: IBV_WC_RECV,
            byte_len: byte_len as u32,
            imm_data: header.immediate.unwrap_or(0).to_be(),
            src_qp: number_of(from),
            wc_flags: IBV_WC_GRH | header.immediate.map_or(0, |_| IBV_WC_WITH_IMM),
            ..Default::default()
        };
        cx.complete(|out| self.receives.report(wc, header.solicited, out));
        cx.io.found_work = true;
    }

    fn send(&mut self, Outgoing { to, header, buffer, .. }: &Outgoing) -> io::Result<()> {
        if buffer.size() > MAX_PAYLOAD {
            return Err(io::Error::other(crate::datagram::Error::TooLong));
        }
        self.output.clear();
        self.output.extend(header.emit());
        buffer.pieces(0..buffer.size()).for_each(|piece| self.output.extend_from_slice(piece));
        let socket = self.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        socket.send(&self.output, to.route.address, to.number)
    }

    fn flush(&mut self, cx: &mut Cx<'_>) {
        cx.complete(|out| {
            self.unsent.drain(..).for_each(|it| self.sends.flush(it.id, out));
            self.unfilled.drain(..).for_each(|it| self.receives.flush(it.0, out));
        });
    }

    #[cold]
    fn explain_loss(&mut self, what: impl Display, why: impl Display) {
        if self.losses_explained < MAX_LOSSES_EXPLAINED {
            self.losses_explained += 1;
            self.explain(format_args!("{what}: {why}"));
        }
    }

    fn explain(&self, cause: impl Display) {
        Stats::get().errors.fetch_add(1, Relaxed);
        say(format_args!("QP {:#08x}: {cause}", self.setup.number));
    }

    fn waiting(&self) -> Option<(Arrival, Instant)> {
        match self.shortage {
            Shortage::Waiting(arrival, until) => Some((arrival, until)),
            Shortage::None | Shortage::Dropping => None,
        }
    }
}

impl engine::Link for Link {
    type Buffer = Buffer;
    type Completion = Completion;

    fn receive(&mut self, events: &Events, cx: &mut Cx<'_>) {
        if let Some(socket) = &mut self.socket {
            socket.begin(events.readiness, cx.io.turn);
        }
        for _ in 0..DATAGRAMS_PER_TURN {
            let arrival = self.waiting().map(|it| it.0).or_else(|| {
                let (len, from) = self.socket.as_mut()?.receive(&mut self.input)?;
                Some(Arrival { len, from })
            });
            let Some(arrival) = arrival else { return self.shortage = Shortage::None };
            self.deliver(arrival, cx);
            if self.waiting().is_some() {
                return;
            }
        }
    }

    /// A Send succeeds whether or not its message arrives.
    fn transmit(&mut self, _: Transmit, cx: &mut Cx<'_>) {
        self.retry = None;
        while self.state == State::ReadyToSend
            && let Some(work) = self.unsent.pop_front()
        {
            if let Some(why) = work.buffer.fault() {
                self.explain(format_args!("Send of {why}"));
                self.sends.blame = Some(IBV_WC_LOC_PROT_ERR);
                self.unsent.push_front(work);
                return self.enter_error(cx);
            }
            match self.send(&work) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.retry = Some(cx.io.now() + SEND_RETRY);
                    return self.unsent.push_front(work);
                }
                Err(why) => {
                    let Destination { route: Route { address, .. }, number, .. } = work.to;
                    let lost = format_args!("dropped a Send to QP {number:#08x} at {address}");
                    self.explain_loss(lost, why);
                }
            }
            let done = (IBV_WC_SEND, work.buffer.size() as u32);
            cx.complete(|out| self.sends.succeed(work.id, done, work.signalled, out));
        }
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Cx<'_>) {
        if self.waiting().is_some_and(|(_, until)| until <= now) {
            self.shortage = Shortage::Dropping;
            self.receive(&Events::default(), cx);
        }
        self.transmit(Transmit::Everything, cx);
    }

    fn settle(&mut self, cx: &mut Cx<'_>) -> Status {
        if self.state == State::Error {
            self.retry = None;
            self.flush(cx);
        }
        self.setup.send_cq.announce(mem::take(&mut self.sends.added));
        self.setup.receive_cq.announce(mem::take(&mut self.receives.added));
        let waiting = self.waiting().map(|(_, until)| until);
        let reading = self.socket.as_ref().filter(|_| waiting.is_none());
        Status {
            state: rdmap::State::Idle,
            next: reading.map_or(Next::Event, Socket::next),
            finished: self.socket.is_none(),
            deadline: waiting.into_iter().chain(self.retry).min(),
        }
    }

    fn trim(&mut self) {
        self.unsent.shrink_to_fit();
    }
}
