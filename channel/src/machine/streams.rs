//! Ordered messages, with a window for each stream.
//!
//! A message is copied out of its receive as it arrives, so an unread stream holds none.

use std::collections::VecDeque;

use bytes::BytesMut;

use crate::wire::Frame;

/// Names a message that was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// Its stream.
    pub stream: u16,
    /// How many messages this end had sent on that stream before it.
    pub number: u64,
}

#[derive(Default)]
pub(super) struct Streams {
    /// By number. A stream comes to be when it is first used.
    pub(super) all: Vec<Option<Box<Stream>>>,
    /// Every stream that has a message, and some that no longer do, each once.
    pub(super) readable: VecDeque<u16>,
    /// The streams that owe the peer a Taken, each once.
    pub(super) reports: VecDeque<u16>,
}

#[derive(Default)]
pub(super) struct Stream {
    pub(super) sent: Count,
    pub(super) confirmed: Count,
    /// The messages sent when this end last asked.
    pub(super) asked: u64,
    /// Each message, behind its length.
    pub(super) inbox: BytesMut,
    pub(super) received: Count,
    pub(super) taken: Count,
    pub(super) reported: Count,
    /// The messages received when the peer last asked.
    pub(super) wanted: u64,
    pub(super) in_readable: bool,
    pub(super) in_reports: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub(super) messages: u64,
    /// With their headers, so that empty messages too use up the window.
    pub(super) bytes: u64,
}

impl Streams {
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.reports.is_empty()
    }

    #[inline]
    pub(super) fn entry(&mut self, stream: u16) -> &mut Stream {
        let index = usize::from(stream);
        if index >= self.all.len() {
            self.all.resize_with(index + 1, || None);
        }
        self.all[index].get_or_insert_default()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u16, &Stream)> {
        let numbered = (0..=u16::MAX).zip(&self.all);
        numbered.filter_map(|(stream, state)| Some((stream, state.as_deref()?)))
    }

    /// Notes that a Taken is owed, if it would say anything new.
    pub(super) fn report(&mut self, stream: u16) {
        let state = self.entry(stream);
        if state.taken.messages > state.reported.messages
            && !std::mem::replace(&mut state.in_reports, true)
        {
            self.reports.push_back(stream);
        }
    }
}

impl Count {
    #[inline]
    pub(super) fn plus(self, len: usize) -> Self {
        Self { messages: self.messages + 1, bytes: self.bytes + (Frame::HEADER + len) as u64 }
    }
}
