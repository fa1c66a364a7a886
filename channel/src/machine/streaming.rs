//! Sending and receiving on streams.

use bytes::{Buf, BufMut, Bytes};

use super::{
    Machine, Stop, Topic,
    state::Phase,
    streams::{Count, Ticket},
};
use crate::{Entry, Error, Ledger, Violation, wire::Frame};

impl<E> Machine<E> {
    /// The longest message that can be sent. It is the same at both ends.
    #[inline]
    pub fn max_message(&self) -> usize {
        // The peer reports when half the window is taken, so a blocked sender will hear.
        let window = self.local.stream_window.min(self.peer.stream_window);
        self.link.size().min(window as usize / 2) - Frame::HEADER
    }

    /// Sends `message`, if its stream and the connection both have credit.
    #[inline]
    pub fn send(&mut self, stream: u16, message: &[u8]) -> Result<Ticket, Stop> {
        self.check_open()?;
        self.check_stream(stream)?;
        Error::check_len(message.len(), self.max_message())?;
        let state = self.streams.entry(stream);
        let sent = state.sent.plus(message.len());
        let window = self.peer.stream_window.into();
        if self.link.uses_credits() && sent.bytes - state.confirmed.bytes > window {
            return Err(Stop::Wait(Topic::Taken(stream)));
        }
        if !self.link.write(Frame::Message(stream, message)) {
            return Err(Stop::Wait(Topic::Room));
        }
        let number = std::mem::replace(&mut state.sent, sent).messages;
        Ok(Ticket { stream, number })
    }

    /// Succeeds once the peer's application has taken the message, and asks the peer if need be.
    pub fn confirm(&mut self, Ticket { stream, number }: Ticket) -> Result<(), Stop> {
        self.check_stream(stream)?;
        let open = self.check_open();
        let state = self.streams.entry(stream);
        if number < state.confirmed.messages {
            return Ok(());
        }
        if self.peer_closed {
            open?;
        } else if open.is_ok() && number >= state.asked && state.asked < state.sent.messages {
            if !self.link.write(Frame::Ask(stream)) {
                return Err(Stop::Wait(Topic::Room));
            }
            state.asked = state.sent.messages;
        }
        Err(self.lost_or_wait(Topic::Taken(stream)))
    }

    /// Takes the next message of `stream`. There is none once the peer has closed.
    #[inline]
    pub fn receive(&mut self, stream: u16) -> Result<Option<Bytes>, Stop> {
        self.check_stream(stream)?;
        match self.take(stream) {
            None if !self.peer_closed => Err(self.lost_or_wait(Topic::Message(stream))),
            message => Ok(message),
        }
    }

    /// Takes the next message of any stream. The streams take turns.
    #[inline]
    pub fn receive_any(&mut self) -> Result<Option<(u16, Bytes)>, Stop> {
        while let Some(stream) = self.streams.readable.pop_front() {
            let message = self.take(stream);
            let state = self.streams.entry(stream);
            state.in_readable = !state.inbox.is_empty();
            if state.in_readable {
                self.streams.readable.push_back(stream);
            }
            if let Some(message) = message {
                return Ok(Some((stream, message)));
            }
        }
        match self.peer_closed {
            true => Ok(None),
            false => Err(self.lost_or_wait(Topic::AnyMessage)),
        }
    }

    /// Whether any message waits to be taken.
    pub fn has_messages(&self) -> bool {
        self.streams.iter().any(|(_, it)| !it.inbox.is_empty())
    }

    /// What is known so far of the messages that were sent.
    pub fn ledger(&self) -> Ledger {
        let entries = self.streams.iter().map(|(stream, state)| Entry {
            stream,
            confirmed: state.confirmed.messages,
            sent: state.sent.messages,
        });
        Ledger(entries.filter(|entry| entry.sent > 0).collect())
    }

    #[inline]
    pub(super) fn handle_message(&mut self, stream: u16, message: &[u8]) -> Result<(), Violation> {
        self.check_peer_stream(stream)?;
        let state = self.streams.entry(stream);
        let received = state.received.plus(message.len());
        let freed = match self.link.uses_credits() {
            true => state.reported,
            false => state.taken,
        };
        if received.bytes - freed.bytes > self.local.stream_window.into() {
            return Err(Violation::Window(stream));
        }
        if state.inbox.is_empty() {
            self.topics.extend([Topic::Message(stream), Topic::AnyMessage]);
        }
        state.received = received;
        state.inbox.put_u32(message.len() as u32);
        state.inbox.extend_from_slice(message);
        if !std::mem::replace(&mut state.in_readable, true) {
            self.streams.readable.push_back(stream);
        }
        Ok(())
    }

    pub(super) fn handle_ask(&mut self, stream: u16) -> Result<(), Violation> {
        self.check_peer_stream(stream)?;
        let state = self.streams.entry(stream);
        state.wanted = state.received.messages;
        self.streams.report(stream);
        Ok(())
    }

    pub(super) fn handle_taken(
        &mut self,
        stream: u16,
        messages: u64,
        bytes: u64,
    ) -> Result<(), Violation> {
        self.check_peer_stream(stream)?;
        let state = self.streams.entry(stream);
        if !(state.confirmed.messages..=state.sent.messages).contains(&messages)
            || !(state.confirmed.bytes..=state.sent.bytes).contains(&bytes)
        {
            return Err(Violation::Taken(stream));
        }
        state.confirmed = Count { messages, bytes };
        self.topics.push(Topic::Taken(stream));
        Ok(())
    }

    #[inline]
    pub(super) fn write_stream_reports(&mut self) {
        while let Some(&stream) = self.streams.reports.front() {
            let state = self.streams.entry(stream);
            let Count { messages, bytes } = state.taken;
            if !self.link.write(Frame::Taken(stream, messages, bytes)) {
                return;
            }
            (state.reported, state.in_reports) = (state.taken, false);
            self.streams.reports.pop_front();
        }
    }

    pub(super) fn report_all_streams(&mut self) {
        let used: Vec<u16> = self.streams.iter().map(|(stream, _)| stream).collect();
        used.into_iter().for_each(|it| self.streams.report(it));
    }

    #[inline]
    fn take(&mut self, stream: u16) -> Option<Bytes> {
        let closing = !matches!(self.phase, Phase::Open);
        let state = self.streams.entry(stream);
        let len = state.inbox.try_get_u32().ok()? as usize;
        let message = state.inbox.split_to(len).freeze();
        state.taken = state.taken.plus(len);
        let half = u64::from(self.local.stream_window / 2);
        if state.taken.messages <= state.wanted
            || self.link.uses_credits() && state.taken.bytes - state.reported.bytes >= half
            || closing
        {
            self.streams.report(stream);
        }
        Some(message)
    }

    #[inline]
    fn check_stream(&self, stream: u16) -> Result<(), Error> {
        Error::check_stream(stream, self.local.streams.min(self.peer.streams))
    }

    #[inline]
    fn check_peer_stream(&self, stream: u16) -> Result<(), Violation> {
        self.check_stream(stream).map_err(|_| Violation::Stream(stream.into()))
    }
}
