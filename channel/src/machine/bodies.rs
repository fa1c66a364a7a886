//! Memory for the requests and responses that come in.

use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use iwarp::Buffer;
use parking_lot::Mutex;

/// Reuses the memory of bodies that the application has dropped: faulting in fresh pages costs more
/// than the transfer. Memory never passes from one channel to another.
pub(super) struct Bodies {
    small: BytesMut,
    spares: Arc<Mutex<Spares>>,
}

/// The Reads under way for one kind of body. A few fill the connection, and more would only spread
/// the data over more memory than the cache holds.
#[derive(Default)]
pub(super) struct ReadAhead {
    count: usize,
    bytes: u64,
}

struct Spares {
    /// Oldest first.
    buffers: Vec<Buffer>,
    max_bytes: usize,
}

struct Lent {
    buffer: Option<Buffer>,
    home: Weak<Mutex<Spares>>,
}

const MAX_SPARES: usize = 64;
const READ_AHEAD: u64 = 4 << 20;

impl Bodies {
    pub(super) fn new(max_bytes: usize) -> Self {
        let buffers = Vec::new();
        Self { small: BytesMut::new(), spares: Arc::new(Mutex::new(Spares { buffers, max_bytes })) }
    }

    pub(super) fn copy(&mut self, body: &[u8]) -> Bytes {
        self.small.extend_from_slice(body);
        self.small.split().freeze()
    }

    /// A buffer to read `len` bytes into.
    pub(super) fn sink(&self, len: usize) -> Buffer {
        let fits = |spare: &Buffer| (spare.capacity() / 2..=spare.capacity()).contains(&len);
        let spares = &mut self.spares.lock().buffers;
        let mut sink = match spares.iter().rposition(fits) {
            Some(index) => spares.remove(index),
            None => Buffer::zeroed(len),
        };
        sink.set_len(len);
        sink
    }

    pub(super) fn wrap(&self, sink: Buffer) -> Bytes {
        Bytes::from_owner(Lent { buffer: Some(sink), home: Arc::downgrade(&self.spares) })
    }
}

impl ReadAhead {
    /// Gives whether a Read of `len` bytes may start, and counts it if so.
    pub(super) fn start(&mut self, len: u64) -> bool {
        let allowed = self.count < 2 || self.bytes + len <= READ_AHEAD;
        if allowed {
            self.count += 1;
            self.bytes += len;
        }
        allowed
    }

    pub(super) fn finish(&mut self, body: &[u8]) {
        self.count -= 1;
        self.bytes -= body.len() as u64;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.count == 0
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
            || buffers.iter().map(Buffer::capacity).sum::<usize>() > *max_bytes
        {
            buffers.remove(0);
        }
    }
}
