//! What lies under a queue pair's lock: its work queues around the engine's connection.

use std::{
    collections::VecDeque,
    ffi::c_uint,
    fmt::Display,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use iwarp_engine::{self as engine, Error, Events, Queue, Request, Status, TcpLink, Transmit};
use iwarp_rdmap::{
    self as rdmap, Kind, Refusal, Work,
    mpa::Frame,
    wire::{Terminate, TerminateCode},
};
use iwarp_verbs_sys::*;

use super::{
    failure::{Failure, refusal},
    promises::{Promises, Stage},
    state::State,
    work_queue::WorkQueue,
};
use crate::{
    device::{
        async_events::AsyncEvents,
        buffer::{Buffer, RegionId},
        completion_queue::{Completion, CompletionQueue},
        domain::{Bind, Domain, KeyCache},
        receive_queue::SharedReceiveQueue,
    },
    infiniband::{sender::Sender, waiting::Waiting},
    report::say,
    settings::{DeviceType, Settings},
    stats::{Stats, Tally},
};

pub(super) struct Link {
    pub(super) tcp: TcpLink<Buffer>,
    pub(super) setup: Arc<Setup>,
    pub(super) state: State,
    pub(super) sends: WorkQueue,
    pub(super) receives: WorkQueue,
    pub(super) keys: KeyCache,
    /// Entries of the send queue from the first one that must wait for all before it to finish.
    pub(super) held: VecDeque<Held>,
    /// As the program set them.
    pub(super) attributes: ibv_qp_attr,
    pub(super) observer: Option<Arc<dyn Observer>>,
    /// The program has destroyed or reset the queue pair, and hears no more of it.
    pub(super) discarded: bool,
    pub(super) promises: Option<Box<Promises>>,
    /// Connections from queue pairs that the program has not named.
    pub(super) waiting: Waiting<Request>,
    /// The state of the connection as it was last acted on, and whether it was ever up.
    seen: rdmap::State,
    pub(super) connected: bool,
    tally: Tally,
}

/// What a queue pair is made with.
pub(crate) struct Setup {
    pub(crate) number: u32,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
    pub(crate) async_events: AsyncEvents,
    pub(super) domain: Arc<Domain>,
    pub(super) send_cq: Arc<CompletionQueue>,
    pub(super) receive_cq: Arc<CompletionQueue>,
    pub(super) shared: Option<Arc<SharedReceiveQueue>>,
}

/// Whoever connects a queue pair. It is called under the queue pair's lock.
pub(crate) trait Observer: Send + Sync {
    fn notify(&self, milestone: Milestone<'_>);
}

/// A connection gives `Failed`, or else `Connected` and in the end `Disconnected`.
pub(crate) enum Milestone<'a> {
    /// The Reply has been sent or received. This is the peer's frame.
    Connected(&'a Frame),
    Failed(&'a Error),
    Disconnected,
}

pub(super) enum Held {
    Wire(Work<Buffer>),
    Local {
        id: u64,
        signalled: bool,
        step: Local,
    },
    /// It was posted after the end.
    Flush(u64),
    Disconnect,
}

/// Work that puts nothing on the wire.
pub(super) enum Local {
    Bind(Bind),
    Invalidate(u32),
    /// It was found wrong as it was posted, and fails with this status when its turn comes.
    Fail(c_uint, String),
}

pub(super) type Cx<'a> = engine::Context<'a, Completion, Buffer>;

impl Link {
    pub(super) fn new(setup: Arc<Setup>, settings: &Settings) -> Self {
        let Setup { number, cap, domain, .. } = &*setup;
        let mut tcp = TcpLink::new(&settings.config(), domain.keys.clone());
        Self {
            promises: (settings.device_type == DeviceType::Roce)
                .then(|| Promises::new(&mut tcp))
                .flatten(),
            waiting: Waiting::default(),
            tcp,
            state: State::Reset,
            sends: WorkQueue::new(Queue::Send, *number, cap.max_send_wr),
            receives: WorkQueue::new(Queue::Receive, *number, cap.max_recv_wr),
            keys: KeyCache::default(),
            held: VecDeque::new(),
            attributes: ibv_qp_attr { path_mtu: IBV_MTU_4096, ..Default::default() },
            observer: None,
            discarded: false,
            seen: rdmap::State::Idle,
            connected: false,
            tally: Tally::default(),
            setup,
        }
    }

    /// Adds `work` to the send queue, behind anything that is held.
    #[inline(always)]
    pub(super) fn push(&mut self, work: Work<Buffer>) {
        if !self.held.is_empty() {
            return self.held.push_back(Held::Wire(work));
        }
        self.push_to_stream(work);
    }

    /// Closes the connection once the work that is posted is done. Later work is flushed.
    pub(super) fn disconnect(&mut self) {
        self.state = State::Error;
        self.ask(Sender::confirm_all);
        self.held.push_back(Held::Disconnect);
    }

    /// Sends what can leave at once, and flushes the rest. The peer sees an ordinary close.
    pub(super) fn abandon(&mut self, cx: &mut Cx<'_>) {
        self.say_goodbye();
        self.tcp.transmit(Transmit::Everything, &mut cx.io);
        engine::Link::settle(self, cx);
        self.state = State::Error;
        self.tcp.stream_mut().abandon();
    }

    /// Has no posted work touch `region` again. A receive fails only if a message comes for it.
    pub(super) fn forget(&mut self, region: RegionId) {
        self.keys = KeyCache::default();
        let stream = self.tcp.stream_mut();
        stream.unfilled_receives().for_each(|buffer| buffer.forget(region));
        let held = self.held.iter_mut().filter_map(|held| match held {
            Held::Wire(work) => Some(work),
            _ => None,
        });
        let mut cause = None;
        for work in stream.unfinished_sends().chain(held) {
            work.buffer.forget(region);
            cause = cause.or_else(|| Some(format!("work on {}", work.buffer.fault()?)));
        }
        if let Some(cause) = cause {
            self.fail(&cause);
        }
    }

    #[inline(always)]
    pub(super) fn push_to_stream(&mut self, work: Work<Buffer>) {
        let id = work.id;
        if let Some(promises) = &mut self.promises {
            promises.ledger.push(&work, work.buffer.opcode);
        }
        if let Err(refused) = self.tcp.post(work) {
            self.hold_refused(id, refused);
        }
    }

    #[cold]
    fn hold_refused(
        &mut self,
        id: u64,
        engine::Refused { error, buffer }: engine::Refused<Buffer>,
    ) {
        self.promises.iter_mut().for_each(|it| it.ledger.retract());
        let reason = match (self.tcp.stream().error(), error) {
            (None, Error::Stream(error)) => match *error {
                rdmap::Error::Refused(reason) if reason != Refusal::Closed => Some(reason),
                _ => None,
            },
            _ => None,
        };
        // The Write of a Write with Immediate is refused only when the connection is closed, and then
        // its second half reports for both.
        if buffer.opcode.is_some() {
            self.held.push_front(reason.map_or(Held::Flush(id), |reason| {
                let step = Local::Fail(IBV_WC_LOC_QP_OP_ERR, refusal(reason));
                Held::Local { id, signalled: true, step }
            }));
        }
    }

    /// Goes on with what is held, as far as order allows. Gives whether anything moved.
    #[cold]
    pub(super) fn release_held(&mut self, cx: &mut Cx<'_>) -> bool {
        let drained = self.tcp.stream().queued().0 == 0;
        let may_go = |held: &mut Held| drained || matches!(held, Held::Disconnect);
        match self.held.pop_front_if(may_go) {
            None => return false,
            Some(Held::Disconnect) => {
                self.say_goodbye();
                self.tcp.stream_mut().close();
            }
            Some(Held::Flush(id)) => self.flush_send(id, cx),
            Some(Held::Local { id, .. }) if self.tcp.stream().error().is_some() => {
                self.flush_send(id, cx)
            }
            Some(Held::Local { id, signalled, step }) => self.run(id, signalled, step, cx),
            Some(Held::Wire(work)) => {
                self.push_to_stream(work);
                while let Some(Held::Wire(work)) =
                    self.held.pop_front_if(|it| matches!(it, Held::Wire(_)))
                {
                    self.push_to_stream(work);
                }
            }
        }
        self.tcp.transmit(Transmit::Everything, &mut cx.io);
        true
    }

    fn run(&mut self, id: u64, signalled: bool, step: Local, cx: &mut Cx<'_>) {
        let (domain, unbound) = (&self.setup.domain, |cause| (IBV_WC_MW_BIND_ERR, cause));
        let result = match step {
            Local::Bind(bind) => {
                domain.bind(bind, self.tcp.id()).map(|()| IBV_WC_BIND_MW).map_err(unbound)
            }
            Local::Invalidate(rkey) => {
                domain.invalidate(rkey).map(|()| IBV_WC_LOCAL_INV).map_err(unbound)
            }
            Local::Fail(status, cause) => Err((status, cause)),
        };
        match result {
            Ok(opcode) => cx.complete(|out| self.sends.succeed(id, (opcode, 0), signalled, out)),
            Err((status, cause)) => {
                self.fail(&cause);
                self.sends.blame = Some(status);
                self.flush_send(id, cx);
            }
        }
    }

    pub(super) fn flush_send(&mut self, id: u64, cx: &mut Cx<'_>) {
        if !self.discarded {
            cx.complete(|out| self.sends.flush(id, out));
        }
    }

    /// Ends the connection for a fault of this end's program.
    fn fail(&mut self, cause: &str) {
        if self.tcp.stream().error().is_none() {
            self.explain(cause);
            self.tcp.stream_mut().abort();
        }
    }

    fn explain(&self, cause: impl Display) {
        Stats::get().errors.fetch_add(1, Relaxed);
        let peer = self.tcp.peer_addr().map(|peer| format!(" to {peer}")).unwrap_or_default();
        say(format_args!("QP {:#08x}{peer}: {cause}", self.setup.number));
    }

    /// Acts on the connection's new state, before its work is reported. Gives whether it has just ended.
    #[cold]
    fn follow(&mut self, now: rdmap::State) -> bool {
        use rdmap::State::*;
        let has_ended = |state| matches!(state, PeerClosed | Closed | Failed);
        let before = mem::replace(&mut self.seen, now);
        let stream = self.tcp.stream();
        // One read may bring the Reply, data and a failure.
        let is_up = stream.negotiated().is_some() && now != AwaitingReply;
        let is_up = is_up && (now != Failed || stream.has_received_fpdu());
        if is_up
            && !self.connected
            && self.check_hello()
            && let Some(frame) = self.tcp.stream().peer_frame()
        {
            self.connected = true;
            Stats::get().connections.fetch_add(1, Relaxed);
            self.observer.as_ref().inspect(|it| it.notify(Milestone::Connected(frame)));
        }
        let ends = has_ended(now) && !has_ended(before);
        if let Some(promises) = &self.promises
            && (promises.peer.is_some() || has_ended(now))
        {
            // Such a queue pair changes its state only when the program is told.
            ends.then(|| self.note_end());
            return ends;
        }
        match now {
            AwaitingFirstFpdu | Established if self.state != State::Error => {
                self.state = State::ReadyToSend;
            }
            // Verbs have no half-closed connection.
            PeerClosed => self.tcp.stream_mut().close(),
            Failed => self.report_failure(),
            _ => {}
        }
        if has_ended(now) {
            self.state = State::Error;
        }
        ends
    }

    fn report_failure(&mut self) {
        let stream = self.tcp.stream_mut();
        let terminated = matches!(stream.error(), Some(rdmap::Error::Terminated(_)));
        let oldest = stream.unfinished_sends().next().map(|it| it.operation.kind());
        // Some programs end by moving their queue pair to the error state, which finds no fault here.
        let unprovoked = Terminate::new(TerminateCode::new(0, 0, 0));
        if oldest.is_none() && stream.error() == Some(&rdmap::Error::Terminated(unprovoked)) {
            return self.setup.async_events.raise(IBV_EVENT_QP_FATAL);
        }
        // How a close ends is no news unless work is lost.
        if (self.state != State::Error || terminated || oldest.is_some())
            && let Some(failure) = Failure::of(&mut self.tcp, &self.setup.domain, oldest)
        {
            self.tell(failure);
        }
    }

    /// Explains `failure`, raises its event, and has the work that is flushed next take the blame.
    pub(super) fn tell(&mut self, failure: Failure) {
        self.explain(&failure.cause);
        (self.sends.blame, self.receives.blame) = (failure.send, failure.receive);
        if let Some(event) = failure.event.filter(|_| self.connected) {
            self.setup.async_events.raise(event);
        }
    }

    /// Tells of the end, once the work has been flushed.
    #[cold]
    pub(super) fn announce_end(&mut self) {
        if self.setup.shared.is_some() && !self.discarded {
            self.setup.async_events.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        match (self.observer.take(), self.tcp.error()) {
            (Some(observer), Some(error)) if !self.connected => {
                observer.notify(Milestone::Failed(error))
            }
            (Some(observer), _) => observer.notify(Milestone::Disconnected),
            (None, _) => {}
        }
    }

    #[inline(always)]
    fn complete(&mut self, cx: &mut Cx<'_>) {
        let Self { tcp, sends, receives, discarded, .. } = self;
        cx.complete(|out| {
            tcp.poll_completions(
                #[inline(always)]
                |done| match done.kind {
                    _ if *discarded => {}
                    Kind::Receive => receives.finish_receive(done.id, done.outcome, out),
                    _ => sends.finish_send(done, out),
                },
            );
        });
    }

    #[inline(always)]
    pub(super) fn announce_completions(&mut self) {
        self.setup.send_cq.announce(mem::take(&mut self.sends.added));
        self.setup.receive_cq.announce(mem::take(&mut self.receives.added));
    }
}

impl engine::Link for Link {
    type Buffer = Buffer;
    type Completion = Completion;

    #[inline]
    fn receive(&mut self, events: &Events, cx: &mut Cx<'_>) {
        self.tcp.receive(events, &mut cx.io);
    }

    #[inline]
    fn transmit(&mut self, transmit: Transmit, cx: &mut Cx<'_>) {
        // As late as can be, so that one confirmation serves all that leaves together.
        self.ask(Sender::confirm_signalled);
        self.tcp.transmit(transmit, &mut cx.io);
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Cx<'_>) {
        if self.connection_deadline(|| now).is_some_and(|deadline| deadline <= now) {
            self.give_up_waiting();
        }
        self.tcp.handle_timeout(now, &mut cx.io);
    }

    #[inline]
    fn settle(&mut self, cx: &mut Cx<'_>) -> Status {
        loop {
            let status = self.tcp.settle(&mut cx.io);
            let changed = status.state != self.seen;
            let ended = changed && self.follow(status.state);
            match self.promises.as_ref().map(|it| it.stage) {
                None => self.complete(cx),
                Some(stage) => {
                    self.complete_confirmed(cx);
                    if ended || stage != Stage::Working {
                        self.conclude(cx);
                    }
                }
            }
            self.announce_completions();
            if ended && self.promises.is_none() {
                (self.sends.blame, self.receives.blame) = (None, None);
                self.announce_end();
            }
            if !changed && (self.held.is_empty() || !self.release_held(cx)) {
                self.tally.update(self.tcp.stream().counters());
                return match self.connection_deadline(|| cx.io.now()) {
                    None => status,
                    Some(due) => Status {
                        deadline: Some(status.deadline.map_or(due, |it| it.min(due))),
                        ..status
                    },
                };
            }
        }
    }

    fn trim(&mut self) {
        self.tcp.trim();
        self.held.shrink_to_fit();
        self.promises.iter_mut().for_each(|it| it.ledger.trim());
    }
}
