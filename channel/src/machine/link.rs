//! Credits for the peer's receives, and the packing of frames into Sends.
//!
//! The last credit is kept for a Send that only grants, and such a Send grants at least two. So an
//! end that has no credit has just given the other some, and grants for grants die out.

use std::collections::VecDeque;

use bytes::Bytes;
use iwarp::{Buffer, Pool, RemoteBuffer};

use super::Transport;
use crate::{
    Violation,
    wire::{Body, Frame, Limits},
};

pub(super) const MAX_SENDS: usize = 32;

pub(super) struct Link {
    /// Absent if neither end wants credits.
    credits: Option<Credits>,
    /// The longest Send.
    size: usize,
    buffers: Pool,
    /// The Send in which frames gather. Its credit is spent.
    open: Option<Buffer>,
    sealed: VecDeque<Buffer>,
    /// A frame has found no room, and room has not been announced since.
    refused: bool,
}

struct Credits {
    /// The Sends that this end may start.
    held: u16,
    peer_receives: u16,
    /// The receives that have been used and not granted again.
    owed: u16,
    receives: u16,
}

impl Link {
    pub(super) fn new(local: &Limits, peer: &Limits) -> Self {
        let size = local.receive_size.min(peer.receive_size) as usize;
        Self {
            credits: (local.credits || peer.credits).then_some(Credits {
                held: peer.receives,
                peer_receives: peer.receives,
                owed: 0,
                receives: local.receives,
            }),
            size,
            buffers: Pool::new(MAX_SENDS.min(peer.receives.into()), size),
            open: None,
            sealed: VecDeque::new(),
            refused: false,
        }
    }

    #[inline]
    pub(super) fn uses_credits(&self) -> bool {
        self.credits.is_some()
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Whether there is nothing to post.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.sealed.is_empty() && !self.credits.as_ref().is_some_and(Credits::is_due)
    }

    /// Writes `frame`, if there is room. It must fit in an empty Send.
    #[inline]
    pub(super) fn write(&mut self, frame: Frame<'_>) -> bool {
        let room = self.room(frame.size());
        room.map(|packet| append(packet, frame)).is_some()
    }

    /// Whether one Send holds `frame` behind `header`.
    pub(super) fn fits(&self, header: &[u8], frame: Frame<'_>) -> bool {
        header_size(header) + frame.size() <= self.size
    }

    /// Writes the header of call `id`, and the frame that `frame` makes of `body`, if there is room. A
    /// body that is too long for a Send is exposed, and the exposure given.
    pub(super) fn write_body<T: Transport>(
        &mut self,
        id: u32,
        header: &[u8],
        body: &Bytes,
        transport: &mut T,
        frame: impl Fn(Body<'_>) -> Frame<'_>,
    ) -> Option<Option<T::Exposure>> {
        let inline = self.fits(header, frame(Body::Inline(body)));
        let mut place = if inline { Body::Inline(body) } else { Body::Remote(RemoteBuffer::EMPTY) };
        let packet = self.room(header_size(header) + frame(place).size())?;
        let mut exposure = None;
        if !inline {
            let (exposed, remote) = transport.expose(body.clone())?;
            (exposure, place) = (Some(exposed), Body::Remote(remote));
        }
        if !header.is_empty() {
            append(packet, Frame::Header(id, header));
        }
        append(packet, frame(place));
        Some(exposure)
    }

    #[inline]
    pub(super) fn seal(&mut self) {
        // It is empty only if an exposure failed, and the connection with it.
        if let Some(packet) = self.open.take().filter(|packet| !packet.is_empty()) {
            self.sealed.push_back(packet);
        }
    }

    /// The next Send to post, which grants all that is owed. With `may_grant`, it may be one that
    /// was made only for that.
    #[inline]
    pub(super) fn poll_packet(&mut self, may_grant: bool) -> Option<Buffer> {
        if self.credits.as_ref().is_some_and(Credits::is_due) && may_grant {
            self.seal();
            if self.sealed.is_empty() {
                append(self.start(0)?, Frame::Grant);
                self.seal();
            }
        }
        let mut packet = self.sealed.pop_front()?;
        if let Some(credits) = &mut self.credits {
            Frame::set_credits(&mut packet, std::mem::take(&mut credits.owed));
        }
        Some(packet)
    }

    pub(super) fn handle_packet(&mut self) -> Result<(), Violation> {
        match &mut self.credits {
            Some(credits) if credits.owed == credits.receives => return Err(Violation::NoCredit),
            Some(credits) => credits.owed += 1,
            None => {}
        }
        Ok(())
    }

    pub(super) fn handle_grant(&mut self, granted: u16) -> Result<(), Violation> {
        match &mut self.credits {
            Some(it) if granted <= it.peer_receives - it.held => it.held += granted,
            _ => return Err(Violation::ExcessCredit),
        }
        Ok(())
    }

    pub(super) fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.refused)
    }

    /// A Send that can take `len` more bytes.
    #[inline]
    fn room(&mut self, len: usize) -> Option<&mut Buffer> {
        let fits = |packet: &Buffer| packet.len() + len <= self.size;
        if !self.open.as_ref().is_some_and(fits) {
            self.seal();
            self.refused |= self.start(1).is_none();
        }
        self.open.as_mut()
    }

    /// Opens a Send, if that leaves `reserve` credits.
    fn start(&mut self, reserve: u16) -> Option<&mut Buffer> {
        if self.credits.as_ref().is_some_and(|it| it.held <= reserve) {
            return None;
        }
        let packet = self.open.insert(self.buffers.take_dirty()?);
        packet.set_len(0);
        if let Some(credits) = &mut self.credits {
            credits.held -= 1;
        }
        Some(packet)
    }
}

impl Credits {
    #[inline]
    fn is_due(&self) -> bool {
        self.owed >= (self.receives / 2).max(2)
    }
}

#[inline]
fn append(packet: &mut Buffer, frame: Frame<'_>) {
    let start = packet.len();
    packet.set_len(start + frame.size());
    frame.emit(0, &mut &mut packet[start..]);
}

fn header_size(header: &[u8]) -> usize {
    if header.is_empty() { 0 } else { Frame::Header(0, header).size() }
}
