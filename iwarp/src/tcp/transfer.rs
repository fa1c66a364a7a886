//! Moving bytes between the socket and the state machine.

use std::io;

use iwarp_rdmap::Scratch;

use super::link::TcpLink;
use crate::link::Context;

/// The working memory of one engine, lent to the connection whose turn it is.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(super) scratch: Scratch,
    /// Input is verified here before any of it is placed.
    staging: Vec<u8>,
}

/// What is known of an edge-triggered socket.
pub(super) struct Readiness {
    readable: bool,
    writable: bool,
    /// A FIN or an error may lie behind the data, so a short read does not mean that all is read.
    may_end: bool,
    /// A receive has been posted for input that is held.
    pub(super) resumable: bool,
    /// This turn looks for input unprompted.
    probed: bool,
    /// How many turns in a row a spinning application has done so. At [`SPINS`] the socket leaves
    /// epoll, which would otherwise be told of every segment, for nobody.
    spins: u8,
    /// How many writes in a row have had the kernel keep their end back.
    corked: u8,
    /// Bytes to send before the segment size is looked up again.
    until_mss: usize,
    mss_interval: usize,
}

const STAGING: usize = 256 * 1024;

/// How much one connection may read, and write, before the others have their turn.
const CALLS_PER_TURN: usize = 4;
const BYTES_PER_TURN: u64 = 1 << 20;

/// A segment costs far more than a system call. So a stream of at least this many gathered posts
/// at a time shares segments, over at most [`MAX_CORKED`] writes.
const STREAM_POSTS: usize = 16;
const MAX_CORKED: u8 = 6;

const SPINS: u8 = 64;

/// The kernel raises the segment size as the peer's window opens, and lowers it with the path MTU.
/// So it is looked up often at first, and then at this interval.
const MSS_INTERVAL: usize = 4 << 20;

impl Default for Readiness {
    fn default() -> Self {
        Self {
            readable: false,
            writable: true,
            may_end: false,
            resumable: false,
            probed: false,
            spins: 0,
            corked: 0,
            until_mss: 0,
            mss_interval: 4096,
        }
    }
}

impl Readiness {
    pub(super) fn note(&mut self, event: &mio::event::Event) {
        self.may_end |= event.is_read_closed() || event.is_error();
        self.readable |= event.is_readable() || self.may_end;
        self.writable |= event.is_writable() || event.is_error();
    }

    /// Gives whether no event is needed besides.
    #[inline]
    pub(super) fn assume_input(&mut self, simulated: bool) -> bool {
        (self.readable, self.may_end, self.probed) = (true, true, true);
        self.writable |= simulated;
        self.writable
    }
}

impl TcpLink {
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.stream.is_some()
            && (self.ready.resumable
                || self.ready.corked > 0
                || self.ready.spins == SPINS
                || self.ready.readable && self.core.wants_input()
                || self.ready.writable && self.core.wants_transmit())
    }

    #[inline]
    pub(super) fn read(&mut self, cx: &mut Context<'_>) {
        self.ready.resumable = false;
        self.follow_spinning(cx);
        if self.core.is_starved() {
            self.core.handle_input(&[], &mut cx.tcp.scratch);
        }
        for _ in 0..CALLS_PER_TURN {
            if !self.ready.readable || !self.core.wants_input() {
                return;
            }
            match self.read_once(cx) {
                Ok(Some(0)) => return self.handle_end(None, cx),
                Ok(Some(STAGING)) => {}
                // The application hears of this before the next read, which would likely be empty.
                Ok(Some(_)) => return self.ready.readable = self.ready.may_end,
                Ok(None) => (self.ready.readable, self.ready.may_end) = (false, false),
                Err(cause) => return self.handle_end(Some(cause), cx),
            }
        }
    }

    #[inline]
    pub(super) fn write(&mut self, gathered: bool, cx: &mut Context<'_>) {
        let streaming =
            gathered && self.core.queued().0 >= STREAM_POSTS && self.ready.corked < MAX_CORKED;
        let before = self.core.counters().bytes_sent;
        self.write_batches(streaming, cx);
        // Only a completion is sure to bring the application back with more.
        let continues =
            streaming && self.core.counters().bytes_sent > before && !self.core.awaits_response();
        if self.ready.corked > 0 && !continues {
            self.ready.corked = 0;
            self.stream.as_ref().inspect(|stream| stream.push());
        }
    }

    #[inline]
    fn write_batches(&mut self, streaming: bool, cx: &mut Context<'_>) {
        let budget = self.core.counters().bytes_sent + BYTES_PER_TURN;
        for _ in 0..CALLS_PER_TURN {
            let Some(stream) = &mut self.stream else {
                return;
            };
            let spent = self.core.counters().bytes_sent >= budget;
            if spent || !self.ready.writable || !self.core.wants_transmit() {
                return;
            }
            if self.ready.until_mss == 0 && self.core.negotiated().is_some() {
                stream.mss().inspect(|&mss| self.core.set_emss(mss));
                self.ready.until_mss = self.ready.mss_interval;
                self.ready.mss_interval = (2 * self.ready.mss_interval).min(MSS_INTERVAL);
            }
            let mut written = Ok(0);
            self.ready.writable = self.core.poll_transmit(&mut cx.tcp.scratch, |slices, more| {
                self.ready.corked = match (more, streaming) {
                    (true, _) => 1,
                    (false, true) => self.ready.corked + 1,
                    (false, false) => 0,
                };
                written = stream.write(slices, self.ready.corked > 0);
                *written.as_ref().unwrap_or(&0)
            });
            match written {
                Ok(len) => self.ready.until_mss = self.ready.until_mss.saturating_sub(len),
                Err(cause) => self.handle_write_error(cause, cx),
            }
        }
    }

    /// Takes the socket out of epoll while the application spins on it, and puts it back for any
    /// other kind of turn. The link is busy meanwhile, so there is one before anybody sleeps.
    #[inline]
    fn follow_spinning(&mut self, cx: &mut Context<'_>) {
        let spinning =
            std::mem::take(&mut self.ready.probed) && cx.io.spinning && self.ready.writable;
        let spins =
            if spinning && self.dial.is_none() { SPINS.min(self.ready.spins + 1) } else { 0 };
        let was_out = std::mem::replace(&mut self.ready.spins, spins) == SPINS;
        match (&self.stream, was_out, spins == SPINS) {
            (Some(stream), false, true) => stream.deregister(cx.io),
            (Some(stream), true, false) => {
                // Epoll reports whatever is ready as it is added.
                if let Err(cause) = stream.register(cx.io, cx.token) {
                    self.handle_end(Some(cause), cx);
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn read_once(&mut self, cx: &mut Context<'_>) -> io::Result<Option<usize>> {
        let Workspace { scratch, staging } = cx.tcp;
        if staging.is_empty() {
            *staging = vec![0; STAGING];
        }
        let len = self.stream.as_mut().map_or(Ok(None), |stream| stream.read(staging))?;
        if let Some(len) = len {
            self.core.handle_input(&staging[..len], scratch);
        }
        Ok(len)
    }

    /// A peer that reset the connection may have said why first, so what it sent is read.
    #[cold]
    fn handle_write_error(&mut self, cause: io::Error, cx: &mut Context<'_>) {
        while self.core.wants_input() && matches!(self.read_once(cx), Ok(Some(1..))) {}
        self.handle_end(Some(cause), cx);
    }
}
