//! One machine, whose peer a test plays frame by frame.

use std::time::Instant;

use iwarp::{RemoteBuffer, Stag};
use iwarp_channel::{
    Cause, Error, Violation,
    machine::Topic,
    wire::{Body, Frame, Hello, Limits},
};

use crate::net::{self, End, Port, Wire};

pub(crate) const LIMITS: Limits =
    Limits { receives: 4, receive_size: 256, calls: 2, streams: 2, ..Limits::MINIMUM };

pub(crate) const SMALL: Body<'_> = Body::Inline(b"small");

pub(crate) struct Victim {
    pub(crate) end: End,
    pub(crate) port: Port,
}

impl Victim {
    pub(crate) fn new(limits: Limits) -> Self {
        Self::of_version(Hello::VERSION, limits)
    }

    pub(crate) fn of_version(version: u8, limits: Limits) -> Self {
        let [_, end] = net::pair(version, [limits; 2]);
        let port = Port::default();
        Self { end, port }
    }

    /// One Send, whose every frame grants `credits`.
    pub(crate) fn feed(&mut self, frames: &[Frame<'_>], credits: u16) {
        let mut packet = Vec::new();
        frames.iter().for_each(|it| it.emit(credits, &mut packet));
        self.end.handle_packet(&packet, Instant::now);
        self.transmit();
    }

    pub(crate) fn transmit(&mut self) {
        self.end.transmit(&mut self.port);
        self.end.flush();
        self.end.transmit(&mut self.port);
        for packet in self.port.unfinished.drain(..) {
            self.end.handle_sent(packet);
        }
    }

    pub(crate) fn last_send(&mut self) -> Vec<u8> {
        match self.port.wire.pop_back() {
            Some(Wire::Send(packet)) => packet,
            other => panic!("{other:?} is no Send"),
        }
    }

    /// Takes the frames that have been sent, but for Grants.
    pub(crate) fn sent(&mut self) -> Vec<String> {
        let mut frames = Vec::new();
        self.port.wire.retain(|it| {
            let Wire::Send(packet) = it else { return true };
            let mut rest = &packet[..];
            let all = std::iter::from_fn(|| Frame::parse(&mut rest).ok()).map(|it| it.0);
            frames.extend(all.filter(|it| *it != Frame::Grant).map(|it| format!("{it:?}")));
            false
        });
        frames
    }

    /// Fills the oldest Read with the number of the mebibyte that it starts in, and gives its call.
    pub(crate) fn complete_read(&mut self) -> Option<u32> {
        let index = self.port.wire.iter().position(|it| matches!(it, Wire::Read(..)))?;
        let Some(Wire::Read(id, mut sink, from)) = self.port.wire.remove(index) else {
            return None;
        };
        sink.fill((from.offset >> 20) as u8);
        self.end.handle_read(id, sink);
        self.transmit();
        Some(id as u32)
    }

    pub(crate) fn topics(&mut self) -> Vec<Topic> {
        std::iter::from_fn(|| self.end.poll_topic()).collect()
    }

    pub(crate) fn reads(&self) -> usize {
        let wire = self.port.wire.iter();
        wire.filter(|it| matches!(it, Wire::Read(..))).count()
    }

    pub(crate) fn violation(&self) -> Option<Violation> {
        match self.end.check_open() {
            Err(Error::Lost { cause: Cause::Violation(violation), .. }) => Some(violation),
            _ => None,
        }
    }
}

pub(crate) fn large(len: u64) -> Body<'static> {
    Body::Remote(RemoteBuffer { stag: Stag(1), offset: 0, len })
}
