//! A protection domain, and how posted memory comes to be known to it.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc};

use arrayvec::ArrayVec;
use iwarp_engine::{Queue, rdmap::ddp::Fill};

use crate::{
    bounce::{Bounce, BouncePool},
    device::{MAX_SGES, Rnic},
    driver::Driver,
    error::{Error, Result},
    ffi::*,
    memory::{Memory, Span},
    registrations::{LocalKey, Registrations},
    verbs::{Mr, Pd},
};

/// Each connection has a domain of its own, so that its STags mean nothing on any other.
pub(crate) struct Domain {
    pub(crate) pd: Arc<Pd>,
    registrations: Arc<Registrations>,
    bounces: BouncePool,
}

/// Where the device finds the bytes of one operation. It is too large to move cheaply, so calls fill
/// in an empty one.
#[derive(Default)]
pub(crate) struct SgList {
    list: ArrayVec<ibv_sge, MAX_SGES>,
    /// The post copies the bytes.
    pub(crate) inline: bool,
    /// The registration of a Read's sink. It goes before `bounce`, which it may cover.
    sink: Option<Mr>,
    pub(crate) bounce: Option<Bounce>,
}

/// Where an operation's bytes are.
enum Placement {
    InPlace,
    /// The device cannot take a long list, nor write memory that it may only read.
    NeedsBounce,
}

impl Domain {
    pub(crate) fn new(device: &Arc<Rnic>) -> Result<Self> {
        let failed = |cause| Error::pinning("allocating a protection domain", cause);
        Ok(Self {
            pd: Pd::new(device).map_err(failed)?,
            registrations: Arc::new(Registrations::new()),
            bounces: BouncePool::default(),
        })
    }

    /// The payload of a Send or Write that is not inline.
    #[inline]
    pub(crate) fn source(&mut self, memory: &impl Memory, out: &mut SgList) -> Result<()> {
        if let Placement::NeedsBounce = self.list(memory, Queue::Send, out)? {
            let (bounce, mut fill) = (self.room(memory.size(), out)?, Fill::default());
            memory.pieces(0..memory.size()).fold(0, |offset, piece| {
                fill.place(&mut bounce[..], offset, piece);
                offset + piece.len()
            });
        }
        Ok(())
    }

    /// The room of a receive.
    #[inline]
    pub(crate) fn receive(&mut self, memory: &impl Memory, out: &mut SgList) -> Result<()> {
        if let Placement::NeedsBounce = self.list(memory, Queue::Receive, out)? {
            self.room(memory.size(), out)?;
        }
        out.fit_receive(self.pd.device.driver);
        Ok(())
    }

    /// Lists a bounce buffer of `len` bytes, in place of anything else.
    pub(crate) fn room<'a>(&mut self, len: usize, out: &'a mut SgList) -> Result<&'a mut Bounce> {
        let bounce = self.bounces.take(&self.pd, len)?;
        out.list.clear();
        out.push(sge(bounce.bytes(), bounce.lkey()));
        Ok(out.bounce.insert(bounce))
    }

    /// The sink of a Read, which is one range. A card places the response as it would a Write, so
    /// the range is open to the peer, but only while `out` lives.
    ///
    /// # Safety
    ///
    /// `out` must be finished or dropped before `memory` is used or dropped.
    pub(crate) unsafe fn read_sink(
        &mut self,
        memory: &impl Memory,
        out: &mut SgList,
    ) -> Result<()> {
        if memory.size() == 0 {
            self.nothing(out);
            return Ok(());
        }
        let remote = flag(self.pd.device.driver != Driver::Siw, IBV_ACCESS_REMOTE_WRITE);
        let open = |pd: &Arc<Pd>, bytes, out: &mut SgList| {
            // SAFETY: the caller's promise, or the order of the fields for a bounce buffer.
            let sink = unsafe { pd.register(bytes, IBV_ACCESS_LOCAL_WRITE | remote) }?;
            out.list.clear();
            out.push(sge(bytes, sink.lkey));
            out.sink = Some(sink);
            Ok::<_, Error>(())
        };
        let first = memory.spans().and_then(|mut spans| spans.next()).map(|span| span.bytes());
        if let Some(whole) = first.filter(|first| first.len() == memory.room()) {
            match open(&self.pd, whole, out) {
                Err(error) if error.is_unpinnable() => {}
                result => return result,
            }
        }
        let bounce = self.room(memory.size(), out)?;
        // A peer that answers with less must not leave another operation's bytes in the sink.
        bounce.fill(0);
        open(&self.pd, bounce.bytes(), out)
    }

    /// No bytes.
    pub(crate) fn nothing(&self, out: &mut SgList) {
        out.list.extend(self.pd.device.driver.empty_sge(Queue::Send));
    }

    /// Lists `memory` itself, for a post to `queue`, if the device can take it so.
    #[inline]
    fn list(&self, memory: &impl Memory, queue: Queue, out: &mut SgList) -> Result<Placement> {
        let most = self.pd.device.limits.sges;
        let is_long = || memory.spans().is_some_and(|mut spans| spans.nth(most).is_some());
        let Some(spans) = memory.spans() else { return Ok(Placement::NeedsBounce) };
        if spans.size_hint().1.is_none_or(|count| count > most) && is_long() {
            return Ok(Placement::NeedsBounce);
        }
        for span in spans {
            let key =
                self.registrations.get(span.key()).map_or_else(|| self.register(&span), Ok)?;
            if queue == Queue::Receive && !key.writable {
                return Ok(Placement::NeedsBounce);
            }
            out.push(sge(span.bytes(), key.lkey));
        }
        if out.list.is_empty() {
            self.nothing(out);
        }
        Ok(Placement::InPlace)
    }

    #[cold]
    fn register(&self, span: &impl Span) -> Result<LocalKey> {
        let register = |writable| {
            let access = flag(writable, IBV_ACCESS_LOCAL_WRITE);
            // SAFETY: it has no remote rights.
            let registration = unsafe { self.pd.register(span.allocation(), access) }?;
            Ok::<_, Error>((LocalKey { lkey: registration.lkey, writable }, registration))
        };
        let (key, registration) = match register(span.is_writable()) {
            Err(error) if span.is_writable() && error.is_unpinnable() => register(false),
            result => result,
        }?;
        self.registrations.insert(span.key(), registration, key);
        span.tell_when_freed(Arc::downgrade(&self.registrations));
        Ok(key)
    }
}

impl SgList {
    #[inline]
    pub(crate) fn push(&mut self, sge: ibv_sge) {
        self.list.push(sge);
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
            self.list.extend(driver.empty_sge(Queue::Receive));
        }
    }

    /// The list as a work request has it. cxgb4 reads the first piece even of an empty one.
    #[inline]
    pub(crate) fn as_raw(&self) -> (*mut ibv_sge, i32) {
        static NONE: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };
        match self.list.len() {
            0 => ((&raw const NONE).cast_mut(), 0),
            len => (self.list.as_ptr().cast_mut(), len as i32),
        }
    }

    /// Ends the device's access, and moves the first `len` bytes to `memory` if they went elsewhere.
    pub(crate) fn finish(mut self, memory: &mut impl Memory, len: usize) {
        self.sink = None;
        copy_back(self.bounce.as_ref(), memory, len);
    }

    /// What an atomic fetched into [`Domain::room`].
    pub(crate) fn fetched(&self) -> u64 {
        let bytes = self.bounce.as_ref().and_then(|it| it.first_chunk());
        u64::from_ne_bytes(*bytes.expect("an atomic has its room"))
    }
}

/// Moves the first `len` bytes to `memory`, if the device put them in a bounce buffer.
#[inline]
pub(crate) fn copy_back(bounce: Option<&Bounce>, memory: &mut impl Memory, len: usize) {
    if let Some(bounce) = bounce {
        Fill::default().place(memory, 0, &bounce[..len]);
    }
}

#[inline]
pub(crate) fn sge(bytes: NonNull<[u8]>, lkey: u32) -> ibv_sge {
    ibv_sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        // A receive may have more room than any message needs.
        length: bytes.len().try_into().unwrap_or(u32::MAX),
        lkey,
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
            let mut sges = SgList::default();
            given.iter().for_each(|&length| sges.push(ibv_sge { addr: 8, length, lkey: 9 }));
            sges.fit_receive(driver);
            assert!(sges.list.iter().map(|it| &it.length).eq(fitted), "{driver:?} {given:?}");
        }
    }
}
