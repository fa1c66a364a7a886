//! How work completes and fails on a queue pair that keeps InfiniBand's promises.

use std::{
    mem,
    time::{Duration, Instant},
};

use iwarp_engine::Error;
use iwarp_rdmap::{self as rdmap, Kind, Outcome, Work, mpa::Frame, wire::Terminate};
use iwarp_verbs_sys::*;

use super::{
    failure::Failure,
    link::{Cx, Link},
    promises::{Promises, Stage},
    state::State,
    work_queue::{Out, WorkQueue},
};
use crate::{
    device::buffer::Buffer,
    infiniband::{
        ledger::Entry,
        sender::{self, Sender},
        wire::{Control, Hello, HelloError},
    },
};

impl Link {
    /// Adds the program's `work` to the send queue. `value` makes a Send one with Immediate.
    #[inline(always)]
    pub(super) fn submit(&mut self, work: Work<Buffer>, value: Option<u32>) {
        match self.promises.as_ref().map(|it| it.sender) {
            None => self.push(work),
            Some(mut sender) => {
                sender.post(work, value, |work| self.push(work));
                self.promises.iter_mut().for_each(|it| it.sender = sender);
            }
        }
    }

    /// Asks the peer for the confirmation that `wanted` gives, if any.
    #[inline]
    pub(super) fn ask(&mut self, wanted: impl FnOnce(&mut Sender) -> Option<Work<Buffer>>) {
        if let Some(work) = self.promises.as_mut().and_then(|it| wanted(&mut it.sender)) {
            self.push(work);
        }
    }

    /// Tells the peer that this end leaves on purpose. That confirms the messages that it has taken,
    /// for which the peer's own request may come too late.
    pub(super) fn say_goodbye(&mut self) {
        if self.promises.is_some() && self.connected {
            let messages = self.tcp.stream().counters().messages_received as u32;
            self.push_to_stream(sender::control(Control::Goodbye(messages)));
        }
    }

    /// Reports what the stream has finished with and the peer has confirmed.
    #[inline(always)]
    pub(super) fn complete_confirmed(&mut self, cx: &mut Cx<'_>) {
        let Self { tcp, sends, receives, discarded, promises: Some(promises), .. } = self else {
            return;
        };
        let Promises { sender, ledger, stranded, .. } = &mut **promises;
        cx.complete(|out| {
            tcp.poll_completions(|done| match (done.kind, done.outcome) {
                _ if *discarded => {}
                (Kind::Receive, Outcome::Received(received)) => {
                    receives.finish_with_prefix(done.id, received, out);
                }
                (Kind::Receive, _) => stranded.push(done.id),
                (_, Outcome::Flushed) if done.buffer.fault().is_some() => {
                    sends.blame = Some(IBV_WC_LOC_PROT_ERR);
                }
                (_, Outcome::Flushed) => {}
                (Kind::Read | Kind::Atomic, _) => {
                    ledger.note_answered().for_each(|entry| succeed(sends, entry, out));
                    match done.buffer.opcode {
                        Some(_) => sends.finish_send(done, out),
                        None => sender.confirmed(done.id),
                    }
                }
                _ => ledger.note_sent(),
            });
        });
    }

    /// Whether the peer's startup `frame` is one of this end's kind. If not, the connection fails.
    pub(super) fn check_hello(&mut self) -> bool {
        let (Some(promises), Some(frame)) = (&self.promises, self.tcp.stream().peer_frame()) else {
            return true;
        };
        let found =
            Hello::parse(&frame.private_data).and_then(|hello| match (hello.0, promises.peer) {
                (Hello::Path { source, .. }, Some(peer)) if source == peer.number => Ok(()),
                (Hello::Cm { .. }, None) => Ok(()),
                _ => Err(HelloError::Foreign),
            });
        found.inspect_err(|why| self.give_up(why.to_string())).is_ok()
    }

    /// Ends the connection, as one whose peer is out of reach.
    pub(super) fn give_up(&mut self, cause: String) {
        self.promises.iter_mut().for_each(|it| it.failure = Some(Failure::lost(cause.clone())));
        self.tcp.stream_mut().abandon();
    }

    /// Notes why the connection has ended, while the stream still holds the work.
    #[cold]
    pub(super) fn note_end(&mut self) {
        let terminate = self.terminate();
        let Some(promises) = &mut self.promises else { return };
        let culprit = terminate.and_then(|it| promises.ledger.find(&it)).map(|(_, kind)| kind);
        let mut failure = match (promises.receiver.goodbye(), self.tcp.error(), promises.peer) {
            _ if promises.failure.is_some() => promises.failure.take(),
            _ if self.state == State::Error && terminate.is_none() => None,
            (Some(_), _, None) if terminate.is_none() => None,
            (Some(_), _, Some(_)) if terminate.is_none() => Some(Failure::lost(
                "the peer's queue pair was destroyed, reset or put in the error state".into(),
            )),
            (_, Some(Error::Rejected(rejection)), peer) => {
                explain_rejection(&rejection.reply, peer.is_some()).map(Failure::lost)
            }
            _ if matches!(self.tcp.stream().error(), None | Some(rdmap::Error::Cut(_))) => {
                Some(Failure::lost("the peer's process has gone".into()))
            }
            _ => Failure::of(&mut self.tcp, &self.setup.domain, culprit),
        };
        if let Some(failure) = &mut failure {
            // A queue pair that is its own peer does not get to read its Terminate.
            let own =
                terminate.map(|it| Failure::of_terminate(&it, culprit)).and_then(|it| it.send);
            failure.send = failure.send.or(own);
        }
        promises.failure = failure;
        self.tcp.stream_mut().abandon();
    }

    /// Acts on the end of the connection, once the stream has given up the work.
    #[cold]
    pub(super) fn conclude(&mut self, cx: &mut Cx<'_>) {
        let terminate = self.terminate();
        let Self { sends, promises: Some(promises), .. } = self else { return };
        let Promises { ledger, receiver, peer, stage, failure, .. } = &mut **promises;
        if *stage == Stage::Working {
            let culprit = terminate.and_then(|it| ledger.find(&it)).map(|(position, _)| position);
            let placed = culprit.or(receiver.goodbye().map(|count| ledger.covered_by(count)));
            if !self.discarded {
                let placed = ledger.take_placed(placed.unwrap_or(0));
                cx.complete(|out| placed.for_each(|entry| succeed(sends, entry, out)));
            }
            *stage = Stage::Stranded;
        }
        // A peer that was killed says no goodbye.
        let is_news = peer.is_none() || self.connected && receiver.goodbye().is_none();
        let is_noticed = ledger.is_awaited() || !self.held.is_empty() || self.state == State::Error;
        if *stage == Stage::Stranded && (is_news || is_noticed || failure.is_none()) {
            self.break_down(cx);
        } else if *stage == Stage::Broken {
            self.flush_stranded(cx);
        }
    }

    /// When work gives up waiting for its connection, if any is waiting.
    #[inline]
    pub(super) fn connection_deadline(&mut self, now: impl FnOnce() -> Instant) -> Option<Instant> {
        let promises = self.promises.as_mut().filter(|_| !self.connected)?;
        let waits = promises.peer.is_some() && promises.stage == Stage::Working;
        (waits && !promises.ledger.is_empty())
            .then(|| *promises.deadline.get_or_insert_with(|| now() + patience(&self.attributes)))
    }

    /// Goes to the error state, and flushes the work.
    fn break_down(&mut self, cx: &mut Cx<'_>) {
        let terminate = self.terminate();
        let Some(promises) = &mut self.promises else { return };
        promises.stage = Stage::Broken;
        let culprit = terminate.and_then(|it| promises.ledger.find(&it));
        let unconfirmed: Vec<_> = promises.ledger.take_all().collect();
        let was_wanted = mem::replace(&mut self.state, State::Error) == State::Error;
        let failure = promises.failure.take().filter(|_| !was_wanted || terminate.is_some());
        if let Some(mut failure) = failure {
            // With nothing to blame now, it is the next send that finds the peer gone.
            let refused = matches!(self.tcp.stream().error(), Some(rdmap::Error::Fault(_)));
            failure.send = failure.send.or((!refused).then_some(IBV_WC_RETRY_EXC_ERR));
            // A requester's error shows in its completion. An event is for one that has none.
            let is_reported =
                unconfirmed.iter().any(|it| it.opcode.is_some()) || !self.held.is_empty();
            failure.event = failure.event.filter(|_| refused || !is_reported);
            self.tell(failure);
        }
        let mut flush = |link: &mut Self, entries: &[Entry]| {
            let reported = entries.iter().filter(|entry| entry.opcode.is_some());
            reported.for_each(|entry| link.flush_send(entry.id, cx));
        };
        // Before the culprit there can only be a request whose response was lost, and what follows it.
        let (innocent, rest) = unconfirmed.split_at(culprit.map_or(0, |(position, _)| position));
        let blame = self.sends.blame.take();
        flush(self, innocent);
        self.sends.blame = blame;
        flush(self, rest);
        // A program looks for the cause in its first failure, so the receives come last.
        while self.release_held(cx) {}
        self.flush_stranded(cx);
        self.announce_completions();
        self.announce_end();
    }

    fn flush_stranded(&mut self, cx: &mut Cx<'_>) {
        let Self { receives, discarded, promises: Some(promises), .. } = self else { return };
        let stranded = mem::take(&mut promises.stranded).into_iter().filter(|_| !*discarded);
        cx.complete(|out| stranded.for_each(|id| receives.flush(id, out)));
        receives.blame = None;
    }

    /// The Terminate that quotes this end's work.
    fn terminate(&self) -> Option<Terminate> {
        let promises = self.promises.as_ref()?;
        match self.tcp.stream().error()? {
            rdmap::Error::Terminated(terminate) => Some(*terminate),
            _ if self.tcp.peer_addr() == self.tcp.local_addr() => promises.receiver.terminate(),
            _ => None,
        }
        .filter(|terminate| terminate.ddp_header.is_some())
    }
}

/// TCP takes longer to connect than a packet takes to arrive, most of all if a SYN is lost.
const LEAST_PATIENCE: Duration = Duration::from_secs(4);

/// How long InfiniBand would go on sending to a peer that does not answer.
fn patience(attributes: &ibv_qp_attr) -> Duration {
    let exponent = if attributes.timeout == 0 { 31 } else { attributes.timeout.min(31) };
    let once = Duration::from_nanos(4096 << exponent);
    (once * (u32::from(attributes.retry_cnt) + 1)).max(LEAST_PATIENCE)
}

#[inline(always)]
fn succeed(sends: &mut WorkQueue, entry: Entry, out: &mut Out<'_>) {
    if let Some(opcode) = entry.opcode {
        sends.succeed(entry.id, (opcode.into(), entry.len), entry.signalled, out);
    }
}

/// `None` if it was the peer's program that said no.
fn explain_rejection(reply: &Frame, by_number: bool) -> Option<String> {
    match Hello::parse(&reply.private_data) {
        Err(why @ HelloError::Version(_)) => Some(why.to_string()),
        _ if by_number => {
            Some("the peer has no such queue pair, or destroyed it unconnected".into())
        }
        _ => None,
    }
}
