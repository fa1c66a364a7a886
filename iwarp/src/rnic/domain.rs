//! A protection domain, and how posted memory comes to be known to it.
#![allow(unsafe_code)]

use std::{ffi::c_uint, io, ptr::NonNull, sync::Arc};

use arrayvec::ArrayVec;
use iwarp_engine::rdmap::ddp::{Fill, Source};
use nix::{
    libc::EFAULT,
    sys::resource::{RLIM_INFINITY, Resource, getrlimit},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{
    device::Rnic,
    driver::Driver,
    ffi::*,
    sends::flag,
    verbs::{Mr, Pd},
};
use crate::{
    Buffer, Error, Memory, Payload, Pool, Result,
    memory::{Posted, Registry, Span},
};

/// The longest list that goes to a device as it is. Longer ones make irdma's queue entries grow.
pub(super) const MAX_PIECES: usize = 4;

/// Each connection has a domain of its own, so that its STags mean nothing on any other.
pub(super) struct Domain {
    pub(super) pd: Arc<Pd>,
    registrations: Arc<Registrations>,
    /// Buffers for short copies.
    pools: Vec<Pool>,
}

/// Where the device finds the bytes of one operation. It is too large to move cheaply, so calls fill
/// in an empty one.
#[derive(Default)]
pub(super) struct Pieces {
    list: ArrayVec<ibv_sge, MAX_PIECES>,
    /// The post copies the bytes.
    pub(super) inline: bool,
    /// The registration of a Read's sink. It goes before `stand_in`, which it may cover.
    sink: Option<Mr>,
    /// What the device uses in place of memory that it cannot take as it is.
    pub(super) stand_in: Option<Buffer>,
}

/// Whole allocations, with local rights only, from their first post until they are freed.
#[derive(Default)]
struct Registrations(Mutex<FxHashMap<usize, (Mr, LocalKey)>>);

#[derive(Clone, Copy)]
struct LocalKey {
    lkey: u32,
    /// The device may write the allocation, as well as read it.
    writable: bool,
}

const POOL_BUFFERS: usize = 32;

impl Domain {
    pub(super) fn new(device: &Arc<Rnic>) -> Result<Self> {
        Ok(Self {
            pd: Pd::new(device)
                .map_err(|cause| short_of_locked_memory("allocating a protection domain", cause))?,
            registrations: Arc::default(),
            pools: Vec::new(),
        })
    }

    /// The payload of a Send or Write that is not inline.
    #[inline]
    pub(super) fn source(&mut self, posted: &Posted, out: &mut Pieces) -> Result<()> {
        match posted {
            Posted::Owned(memory) if self.in_place(memory, false, out)? => Ok(()),
            _ => self.copy(posted, out),
        }
    }

    /// The room of a receive.
    #[inline]
    pub(super) fn receive(&mut self, memory: &Memory, out: &mut Pieces) -> Result<()> {
        if !self.in_place(memory, true, out)? {
            self.room(memory.len(), out)?;
        }
        out.fit_receive(self.pd.device.driver);
        Ok(())
    }

    /// Room of the library's own.
    pub(super) fn room(&mut self, len: usize, out: &mut Pieces) -> Result<()> {
        let room = self.stand_in(len);
        self.through(room, out)
    }

    /// The sink of a Read, which is one range. A card places the response as it would a Write, so
    /// the range is open to the peer, but only while `out` lives.
    ///
    /// # Safety
    ///
    /// `out` must be finished or dropped before `memory` is used or dropped.
    pub(super) unsafe fn read_sink(&mut self, posted: &Posted, out: &mut Pieces) -> Result<()> {
        let Posted::Owned(memory) = posted else { unreachable!("only payloads are copied") };
        let mut spans = memory.spans();
        let Some(first) = spans.next() else {
            self.nothing(out);
            return Ok(());
        };
        let access = match self.pd.device.driver {
            Driver::Siw => IBV_ACCESS_LOCAL_WRITE,
            _ => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        };
        let mut open = |span: Span<'_>| {
            // SAFETY: the caller's promise, or the order of the fields for a stand-in.
            let sink = unsafe { self.register(span.bytes(), access) }?;
            out.push(piece(span.bytes(), sink.lkey));
            out.sink = Some(sink);
            Ok(())
        };
        if spans.next().is_none() {
            match open(first) {
                Err(error) if is_unpinnable(&error) => {}
                result => return result,
            }
        }
        let stand_in = Buffer::zeroed(memory.len());
        open(stand_in.span())?;
        out.stand_in = Some(stand_in);
        Ok(())
    }

    /// No bytes.
    pub(super) fn nothing(&self, out: &mut Pieces) {
        out.list.extend(self.pd.device.driver.empty_piece(false));
    }

    /// # Safety
    ///
    /// As for [`Pd::register`].
    pub(super) unsafe fn register(&self, bytes: NonNull<[u8]>, access: c_uint) -> Result<Mr> {
        // SAFETY: the caller's promise.
        let registered = unsafe { self.pd.register(bytes, access) };
        registered.map_err(|cause| {
            let hint = match cause.raw_os_error() {
                Some(EFAULT) => " (Linux lets no device write to a shared mapping of a file)",
                _ => "",
            };
            short_of_locked_memory(&format!("registering {} bytes{hint}", bytes.len()), cause)
        })
    }

    /// Lists `memory` itself, and gives whether the device can take it so. It cannot take a long list,
    /// nor `write` memory that it may only read.
    #[inline]
    fn in_place(&self, memory: &Memory, write: bool, out: &mut Pieces) -> Result<bool> {
        match memory {
            Memory::Buffer(buffer) if !buffer.is_empty() => self.add(buffer.span(), write, out),
            Memory::Shared(buffer) if !buffer.is_empty() => self.add(buffer.span(), write, out),
            _ => self.add_all(memory, write, out),
        }
    }

    fn add_all(&self, memory: &Memory, write: bool, out: &mut Pieces) -> Result<bool> {
        match memory.spans().count() {
            0 => self.nothing(out),
            count if count > self.pd.device.capabilities.max_list => return Ok(false),
            _ => {}
        }
        for span in memory.spans() {
            if !self.add(span, write, out)? {
                out.list.clear();
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    fn add(&self, span: Span<'_>, write: bool, out: &mut Pieces) -> Result<bool> {
        let key = self.key(span)?;
        let usable = key.writable || !write;
        if usable {
            out.push(piece(span.bytes(), key.lkey));
        }
        Ok(usable)
    }

    fn copy(&mut self, memory: &Posted, out: &mut Pieces) -> Result<()> {
        let mut copy = self.stand_in(memory.size());
        let mut fill = Fill::default();
        memory.pieces(0..memory.size()).fold(0, |offset, piece| {
            fill.place(&mut copy[..], offset, piece);
            offset + piece.len()
        });
        self.through(copy, out)
    }

    fn through(&self, stand_in: Buffer, out: &mut Pieces) -> Result<()> {
        self.add(stand_in.span(), false, out)?;
        out.stand_in = Some(stand_in);
        Ok(())
    }

    #[inline]
    fn key(&self, span: Span<'_>) -> Result<LocalKey> {
        let known = self.registrations.0.lock().get(&span.key()).map(|it| it.1);
        known.map_or_else(|| self.learn(span), Ok)
    }

    #[cold]
    fn learn(&self, span: Span<'_>) -> Result<LocalKey> {
        let (bytes, writable) = span.allocation();
        let register = |writable| {
            // SAFETY: it has no remote rights.
            let registration =
                unsafe { self.register(bytes, flag(writable, IBV_ACCESS_LOCAL_WRITE)) }?;
            let lkey = registration.lkey;
            Ok((registration, LocalKey { lkey, writable }))
        };
        let (registration, key) = match register(writable) {
            Err(error) if writable && is_unpinnable(&error) => register(false),
            result => result,
        }?;
        self.registrations.0.lock().insert(span.key(), (registration, key));
        span.tell_when_freed(Arc::<Registrations>::downgrade(&self.registrations));
        Ok(key)
    }

    /// A buffer of `len` bytes. Short ones are reused, and so registered once.
    fn stand_in(&mut self, len: usize) -> Buffer {
        if len > Payload::MAX_COPIED {
            return Buffer::zeroed(len);
        }
        let mut buffer = self.pools.iter().find_map(Pool::take_dirty).unwrap_or_else(|| {
            let pool = Pool::new(POOL_BUFFERS << self.pools.len(), Payload::MAX_COPIED);
            let buffer = pool.take_dirty().expect("a new pool is full");
            self.pools.push(pool);
            buffer
        });
        buffer.set_len(len);
        buffer
    }
}

impl Pieces {
    #[inline]
    pub(super) fn push(&mut self, piece: ibv_sge) {
        self.list.push(piece);
    }

    /// Makes the list safe for `driver` to receive into. It may have more room than any message needs.
    #[inline]
    fn fit_receive(&mut self, driver: Driver) {
        let mut left = driver.max_len();
        let mut count = 0;
        for piece in &mut self.list {
            piece.length = piece.length.min(left);
            left -= piece.length;
            count += usize::from(piece.length > 0);
        }
        self.list.truncate(count);
        if count == 0 {
            self.list.extend(driver.empty_piece(true));
        }
    }

    /// The list as a work request has it. cxgb4 reads the first piece even of an empty one.
    #[inline]
    pub(super) fn as_raw(&self) -> (*const ibv_sge, i32) {
        static NONE: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };
        match self.list.len() {
            0 => (&raw const NONE, 0),
            len => (self.list.as_ptr(), len as i32),
        }
    }

    /// Ends the device's access, and moves the first `len` bytes to `memory` if they went elsewhere.
    pub(super) fn finish(mut self, memory: &mut Posted, len: usize) {
        self.sink = None;
        copy_back(self.stand_in.as_ref(), memory, len);
    }

    /// What an atomic fetched into [`Domain::room`].
    pub(super) fn fetched(&self) -> u64 {
        let bytes = self.stand_in.as_ref().and_then(|it| it.first_chunk());
        u64::from_ne_bytes(*bytes.expect("an atomic has its room"))
    }
}

impl Registry for Registrations {
    fn forget(&self, key: usize) {
        let registration = self.0.lock().remove(&key);
        drop(registration);
    }
}

/// Moves the first `len` bytes to `memory`, if the device put them in a `stand_in`.
#[inline]
pub(super) fn copy_back(stand_in: Option<&Buffer>, memory: &mut Posted, len: usize) {
    if let Some(stand_in) = stand_in {
        Fill::default().place(memory, 0, &stand_in[..len]);
    }
}

#[inline]
pub(super) fn piece(bytes: NonNull<[u8]>, lkey: u32) -> ibv_sge {
    ibv_sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        // A receive may have more room than any message needs.
        length: bytes.len().try_into().unwrap_or(u32::MAX),
        lkey,
    }
}

/// Whether the kernel refused to pin memory for writing, as it does where a file system must learn
/// of each write.
fn is_unpinnable(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.raw_os_error() == Some(EFAULT))
}

/// The failure of a call that pins memory, with its usual cure.
#[cold]
pub(super) fn short_of_locked_memory(action: &str, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    match (cause.kind(), getrlimit(Resource::RLIMIT_MEMLOCK)) {
        (OutOfMemory | PermissionDenied | WouldBlock, Ok((limit, _))) if limit != RLIM_INFINITY => {
            let cure = "raise it with `ulimit -l` or systemd's LimitMEMLOCK";
            let limit = limit / 1024;
            Error::io(
                format_args!("{action}, under a locked-memory limit of {limit} KiB ({cure})"),
                cause,
            )
        }
        _ => Error::io(action, cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_fits_its_driver() {
        const GIB: u32 = 1 << 30;
        for (driver, given, fitted) in [
            (Driver::Irdma, &[][..], &[0][..]),
            (Driver::Siw, &[0], &[0]),
            (Driver::Cxgb4, &[], &[]),
            (Driver::Irdma, &[5, 7], &[5, 7]),
            (Driver::Irdma, &[2 * GIB], &[2 * GIB - 1]),
            (Driver::Irdma, &[GIB, GIB, GIB], &[GIB, GIB - 1]),
            (Driver::Cxgb4, &[3 * GIB, 2 * GIB], &[3 * GIB, GIB - 1]),
        ] {
            let mut pieces = Pieces::default();
            given.iter().for_each(|&length| pieces.push(ibv_sge { addr: 8, length, lkey: 9 }));
            pieces.fit_receive(driver);
            assert!(pieces.list.iter().map(|it| &it.length).eq(fitted), "{driver:?} {given:?}");
        }
    }
}
