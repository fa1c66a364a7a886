//! A stream together with its own tagged buffers.

use std::{
    fmt,
    io::IoSlice,
    net::SocketAddr,
    ops::{Deref, DerefMut},
    time::Instant,
};

use iwarp_ddp::{Access, AccessError, Region, Sink, Source, Stag, Table, TaggedBuffers};
use iwarp_mpa::{Frame, policy::Peer};

use crate::{
    AfterReply, BatchLimits, Config, Refusal, Refused, Rest, Scratch, Stream, Taken, Work,
};

/// A [`Stream`] that owns the regions which it exposes, and asks its startup policy itself. That is all
/// that a driver on one thread needs. It derefs to the stream.
///
/// `B` is the ULP's type for posted buffers, and `R` its type for exposed regions.
pub struct Connection<B, R> {
    stream: Stream<B>,
    table: Table<R>,
    peer: SocketAddr,
}

impl<B: Source + Sink + Default, R: Region> Connection<B, R> {
    /// An initiator that has sent nothing. `key` must be random: it makes STags unguessable.
    pub fn initiator(config: Config, peer: SocketAddr, key: [u8; 16]) -> Self {
        let mut table = Table::new(key);
        Self { stream: Stream::new(config, table.unused_stag()), table, peer }
    }

    /// A responder that has read `request`. `key` must be random: it makes STags unguessable.
    pub fn responder(config: Config, peer: SocketAddr, key: [u8; 16], request: Frame) -> Self {
        let mut connection = Self::initiator(config, peer, key);
        connection.stream.handle_request(request).expect("a new stream has no role");
        connection
    }

    /// [`Stream::connect`], stopping after the Reply if `pause`.
    pub fn connect(&mut self, private_data: &[u8], pause: bool) -> Result<(), Refusal> {
        self.stream
            .connect(private_data, if pause { AfterReply::Pause } else { AfterReply::Proceed })
    }

    /// [`Stream::accept`], as the policy says.
    pub fn accept(&mut self, private_data: &[u8]) -> Result<(), Refusal> {
        let first = self.stream.config().policy.responder(self.peer().ok_or(Refusal::Stage)?);
        self.stream.accept(private_data, first)
    }

    /// [`Stream::post`].
    pub fn post(&mut self, work: Work<B>) -> Result<(), Refused<B>> {
        self.stream
            .post(work, |sink, len| self.table.check(sink.stag, sink.offset, len, Access::WRITE))
    }

    /// [`Stream::handle_input`].
    pub fn handle_input(&mut self, input: &[u8], scratch: &mut Scratch) {
        self.stream.handle_input(input, scratch, &mut self.table);
        if let Some(peer) = self.peer().filter(|_| self.stream.awaits_verdict()) {
            let verdict = self.stream.config().policy.early_fpdu(peer);
            self.stream.handle_verdict(verdict);
            self.stream.handle_input(&[], scratch, &mut self.table);
        }
    }

    /// [`Stream::poll_transmit`], with the default limits.
    pub fn poll_transmit(
        &mut self,
        scratch: &mut Scratch,
        write: impl FnOnce(&[IoSlice<'_>], Rest) -> usize,
    ) -> Taken {
        self.stream.poll_transmit(BatchLimits::default(), scratch, &mut self.table, write)
    }

    /// [`Stream::handle_timeout`].
    pub fn handle_timeout(&mut self, now: Instant, scratch: &mut Scratch) {
        self.stream.handle_timeout(now, scratch, &mut self.table);
    }

    /// Opens `region` to the peer, with its first byte at tagged offset `base`.
    pub fn expose(&mut self, region: R, base: u64, access: Access) -> Result<Stag, Refused<R>> {
        self.table
            .insert(region, base, access)
            .map_err(|buffer| Refused { reason: Refusal::Wrap, buffer })
    }

    /// Takes a region back. No more is placed in it or read from it: a message that still needs
    /// it fails the connection.
    pub fn revoke(&mut self, stag: Stag) -> Option<R> {
        self.stream.unwatch(stag);
        self.table.remove(stag)
    }

    /// An exposed region, for its owner.
    pub fn region_mut(&mut self, stag: Stag) -> Option<&mut R> {
        self.table.region_mut(stag)
    }

    /// [`Stream::watch`]. Revocation ends the watch too.
    pub fn watch(&mut self, stag: Stag, id: u64) -> Result<(), Refusal> {
        let changed =
            self.table.take_change(stag).ok_or(Refusal::Sink(AccessError::InvalidStag))?;
        self.stream.watch(stag, id, changed);
        Ok(())
    }

    fn peer(&self) -> Option<Peer<'_>> {
        Some(Peer { address: self.peer, frame: self.stream.peer_frame()? })
    }
}

impl<B, R> Deref for Connection<B, R> {
    type Target = Stream<B>;

    fn deref(&self) -> &Stream<B> {
        &self.stream
    }
}

impl<B, R> DerefMut for Connection<B, R> {
    fn deref_mut(&mut self) -> &mut Stream<B> {
        &mut self.stream
    }
}

impl<B: Source + Sink + Default, R> fmt::Debug for Connection<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer)
            .field("stream", &self.stream)
            .finish()
    }
}
