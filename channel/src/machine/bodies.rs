//! Memory for the requests and responses that come in.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use iwarp::Buffer;
use parking_lot::Mutex;

/// Where a request or response came to lie.
#[derive(Debug)]
pub enum Landed {
    /// In the channel's own memory.
    Own(Bytes),
    /// In the sink that the application gave, whose length is now that of the body.
    Sink(Buffer),
}

/// Reuses the memory of bodies that the application has dropped: faulting in fresh pages costs more
/// than the transfer. Memory never passes from one channel to another.
#[derive(Default)]
pub(super) struct Bodies {
    small: BytesMut,
    /// Absent while the channel is idle, so that what is dropped then is freed.
    reuse: Option<Reuse>,
}

struct Reuse {
    spares: Arc<Mutex<Spares>>,
    /// When the spares are freed, unless a large body has come since that was planned.
    until: Instant,
    active: bool,
}

struct Spares {
    /// Oldest first.
    buffers: Vec<Buffer>,
    max_bytes: u64,
}

struct Lent {
    buffer: Option<Buffer>,
    home: Weak<Mutex<Spares>>,
}

const MAX_SPARES: usize = 64;
const IDLE: Duration = Duration::from_millis(500);

impl Bodies {
    pub(super) fn copy(&mut self, bytes: &[u8]) -> Bytes {
        copy(&mut self.small, bytes)
    }

    /// A header and a small body, in one allocation.
    pub(super) fn copy_both(&mut self, header: &[u8], body: &[u8]) -> (Bytes, Bytes) {
        self.small.reserve(header.len() + body.len());
        (self.copy(header), self.copy(body))
    }

    /// Notes that a large body is coming. Gives when to [`trim`](Self::trim).
    pub(super) fn keep_spares(&mut self, max_bytes: u64, now: impl Fn() -> Instant) -> Instant {
        let reuse = self.reuse.get_or_insert_with(|| Reuse {
            spares: Arc::new(Mutex::new(Spares { buffers: Vec::new(), max_bytes })),
            until: now() + IDLE,
            active: false,
        });
        reuse.active = true;
        reuse.until
    }

    /// Frees the spares of an idle channel. Otherwise gives when to look again.
    pub(super) fn trim(&mut self, now: Instant) -> Option<Instant> {
        self.reuse.take_if(|reuse| reuse.until <= now && !reuse.active);
        let reuse = self.reuse.as_mut()?;
        if reuse.until <= now {
            (reuse.until, reuse.active) = (now + IDLE, false);
        }
        Some(reuse.until)
    }

    /// A buffer to read `len` bytes into.
    pub(super) fn sink(&self, len: usize) -> Buffer {
        let fits = |spare: &Buffer| (spare.capacity() / 2..=spare.capacity()).contains(&len);
        let spare = self.reuse.as_ref().and_then(|reuse| {
            let spares = &mut reuse.spares.lock().buffers;
            spares.iter().rposition(fits).map(|index| spares.remove(index))
        });
        let mut sink = spare.unwrap_or_else(|| Buffer::zeroed(len));
        sink.set_len(len);
        sink
    }

    pub(super) fn wrap(&self, sink: Buffer) -> Bytes {
        let home = self.reuse.as_ref().map(|reuse| Arc::downgrade(&reuse.spares));
        Bytes::from_owner(Lent { buffer: Some(sink), home: home.unwrap_or_default() })
    }
}

/// With no copy.
impl From<Landed> for Bytes {
    fn from(landed: Landed) -> Self {
        match landed {
            Landed::Own(bytes) => bytes,
            Landed::Sink(buffer) => buffer.into(),
        }
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else {
            return;
        };
        let Spares { buffers, max_bytes } = &mut *home.lock();
        buffers.extend(self.buffer.take());
        while buffers.len() > MAX_SPARES
            || buffers.iter().map(|it| it.capacity() as u64).sum::<u64>() > *max_bytes
        {
            buffers.remove(0);
        }
    }
}

/// Allocates nothing if the last copy made in `room` has been dropped.
pub(super) fn copy(room: &mut BytesMut, bytes: &[u8]) -> Bytes {
    if bytes.is_empty() {
        return Bytes::new();
    }
    room.extend_from_slice(bytes);
    room.split().freeze()
}
