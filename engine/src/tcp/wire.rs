//! Moving bytes between a byte stream and the state machine.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use iwarp_rdmap::{
    Scratch, Stream, Taken,
    ddp::{Access, Sink, Source},
};

use crate::{
    gathering::Batching,
    memory::{Accessor, Denial, Domain, StreamId},
    progress::{BYTES_PER_RUN, CALLS_PER_RUN, POLLS_IN_EPOLL},
    queue_pair::{Io, Transmit},
    shard::{Next, Readiness, Turn},
    transport::{ByteStream, Input},
    tuning::Optimisation,
    workspace::{Workspace, with_workspace},
};

/// A state machine, and the memory that its peer may name.
pub(super) struct Protocol<B> {
    pub(super) stream: Stream<B>,
    pub(super) domain: Arc<Domain>,
    pub(super) id: StreamId,
    pub(super) rights: Access,
    pub(super) denial: Option<Box<Denial>>,
}

/// A byte stream, and what is known of its edges.
#[derive(Debug)]
pub(super) struct Wire {
    pub(super) stream: ByteStream,
    readiness: Readiness,
    /// TCP has taken a byte, which it does once it is connected.
    pub(super) connected: bool,
    /// How many turns in a row a spinning application has read it unprompted. At [`POLLS_IN_EPOLL`] it
    /// leaves epoll.
    polls: u8,
    batching: Batching,
}

/// How a stream's input ended: with a FIN, or for this cause.
pub(super) type End = Option<io::Error>;

const STAGING: usize = 256 * 1024;

impl<B: Source + Sink + Default> Protocol<B> {
    /// Lends `f` what a call into the state machine needs. Revocations wait until it returns.
    #[inline(always)]
    pub(super) fn call<T>(
        &mut self,
        io: &mut Io<'_>,
        f: impl FnOnce(&mut Stream<B>, &mut Scratch, &mut Accessor<'_>) -> T,
    ) -> T {
        with_workspace(|workspace| {
            self.access(io, |stream, memory| f(stream, &mut workspace.scratch, memory))
        })
    }

    #[inline(always)]
    pub(super) fn accessor(domain: &Domain, id: StreamId) -> Accessor<'_> {
        // SAFETY: one link has this id, and makes one accessor at a time, under its queue pair's lock.
        unsafe { Accessor::new(domain, id) }
    }

    #[inline(always)]
    fn access<T>(
        &mut self,
        io: &mut Io<'_>,
        f: impl FnOnce(&mut Stream<B>, &mut Accessor<'_>) -> T,
    ) -> T {
        let mut memory = Self::accessor(&self.domain, self.id).within(self.rights);
        let value = f(&mut self.stream, &mut memory);
        io.found_work |= memory.has_served();
        if let Some(denial) = memory.denial() {
            self.denial.get_or_insert_with(|| Box::new(denial));
        }
        value
    }
}

impl Wire {
    pub(super) fn new(stream: ByteStream, io: &Io<'_>) -> io::Result<Self> {
        stream.watch(io.registration, 0)?;
        let (readiness, batching) = (Readiness::WRITABLE, Batching::default());
        Ok(Self { stream, readiness, connected: false, polls: 0, batching })
    }

    /// Notes a run's events, and whether the stream is polled in it.
    #[inline]
    pub(super) fn begin(&mut self, readiness: Readiness, io: &Io<'_>) -> io::Result<()> {
        self.readiness |= readiness;
        let polls = match io.turn {
            Turn::Call => return Ok(()),
            Turn::Spinning(1) if self.may_poll() && Optimisation::DirectRead.is_on() => {
                if Optimisation::LeavingEpoll.is_on() {
                    POLLS_IN_EPOLL.min(self.polls + 1)
                } else {
                    1
                }
            }
            _ => 0,
        };
        if polls > 0 || readiness.contains(Readiness::DEADLINE) {
            self.readiness |= Readiness::READABLE;
        }
        match (std::mem::replace(&mut self.polls, polls) == POLLS_IN_EPOLL, polls == POLLS_IN_EPOLL)
        {
            (false, true) => self.stream.unwatch(io.registration),
            // Epoll reports whatever is ready as it is added.
            (true, false) => self.stream.watch(io.registration, 0)?,
            _ => {}
        }
        Ok(())
    }

    #[inline]
    pub(super) fn next<B: Source + Sink + Default>(&self, stream: &Stream<B>) -> Next {
        let busy = self.batching.is_corked()
            || self.readiness.contains(Readiness::READABLE) && stream.wants_input()
            || self.readiness.contains(Readiness::WRITABLE) && stream.wants_transmit();
        match self.polls {
            0 if !busy => Next::Event,
            1.. if self.may_poll() => Next::Poll,
            _ => Next::Turn,
        }
    }

    #[inline]
    pub(super) fn read<B: Source + Sink + Default>(
        &mut self,
        protocol: &mut Protocol<B>,
        io: &mut Io<'_>,
    ) -> Result<(), End> {
        for _ in 0..CALLS_PER_RUN {
            if !self.readiness.contains(Readiness::READABLE) || !protocol.stream.wants_input() {
                break;
            }
            match self.read_once(protocol, io).map_err(Some)? {
                Input::End => return Err(None),
                Input::Part(_) => {}
                // A FIN gives no edge of its own if it came with the data.
                Input::All(_) if self.readiness.contains(Readiness::CLOSED) => break,
                Input::All(_) | Input::Empty => {
                    self.readiness -= Readiness::READABLE | Readiness::CLOSED
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn write<B: Source + Sink + Default>(
        &mut self,
        protocol: &mut Protocol<B>,
        transmit: Transmit,
        io: &mut Io<'_>,
    ) -> Result<(), End> {
        let streaming =
            transmit == Transmit::Streaming && self.batching.may_cork(protocol.stream.queued().0);
        let mut sent = 0;
        for _ in 0..CALLS_PER_RUN {
            let room = self.readiness.contains(Readiness::WRITABLE) && sent < BYTES_PER_RUN;
            if !room || !protocol.stream.wants_transmit() {
                break;
            }
            sent += self
                .write_once(protocol, streaming, io)
                .inspect_err(|_| self.salvage(protocol, io))?;
        }
        io.found_work |= sent > 0;
        self.connected |= sent > 0;
        // Only a completion is sure to bring the application back with more.
        let continues = streaming && sent > 0 && !protocol.stream.awaits_response();
        if !continues && self.batching.uncork() {
            self.stream.push();
        }
        Ok(())
    }

    #[inline]
    fn may_poll(&self) -> bool {
        self.connected && self.readiness.contains(Readiness::WRITABLE)
    }

    #[inline]
    fn read_once<B: Source + Sink + Default>(
        &mut self,
        protocol: &mut Protocol<B>,
        io: &mut Io<'_>,
    ) -> io::Result<Input> {
        with_workspace(|Workspace { scratch, staging }| {
            if staging.is_empty() {
                *staging = vec![0; STAGING];
            }
            let input = self.stream.read(staging)?;
            if let Input::All(len) | Input::Part(len) = input {
                protocol.access(io, |stream, memory| {
                    stream.handle_input(&staging[..len], scratch, memory)
                });
            }
            Ok(input)
        })
    }

    #[inline]
    fn write_once<B: Source + Sink + Default>(
        &mut self,
        protocol: &mut Protocol<B>,
        streaming: bool,
        io: &mut Io<'_>,
    ) -> Result<usize, End> {
        if let Some(mss) = protocol.stream.negotiated().and_then(|_| self.stream.refresh_mss()) {
            protocol.stream.set_emss(mss);
        }
        let (limits, mut written) = (self.batching.limits(), Ok(0));
        let taken = protocol.call(io, |stream, scratch, memory| {
            stream.poll_transmit(limits, scratch, memory, |slices, rest| {
                written = self.stream.write(slices, self.batching.corks(rest, streaming));
                *written.as_ref().unwrap_or(&0)
            })
        });
        self.readiness.set(Readiness::WRITABLE, taken == Taken::All);
        written.inspect(|&len| self.batching.note_write(len, taken)).map_err(Some)
    }

    /// A peer that reset the connection may have said why first, so what it sent is read.
    #[cold]
    fn salvage<B: Source + Sink + Default>(&mut self, protocol: &mut Protocol<B>, io: &mut Io<'_>) {
        while protocol.stream.wants_input()
            && matches!(self.read_once(protocol, io), Ok(Input::All(_) | Input::Part(_)))
        {}
    }
}
