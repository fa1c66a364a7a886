//! Scratch memory: the only memory that the agent ever registers.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use iwarp_verbs_sys::*;

use super::object::{Object, called};

/// Zeroed memory and its registration. The device may change it at any time, so it is never lent.
pub(super) struct Region {
    pub(super) window: Option<Object<ibv_mw>>,
    mr: Option<Object<ibv_mr>>,
    words: Box<[AtomicU64]>,
    len: usize,
}

/// What a region costs beyond its length. A device that overruns it a little hits only this.
pub(super) const MARGIN: usize = 4096;

impl Region {
    pub(super) fn new(
        library: &Functions,
        pd: &Object<ibv_pd>,
        len: usize,
        access: u32,
    ) -> io::Result<Self> {
        let words = Box::from_iter((0..(len + MARGIN).div_ceil(8)).map(|_| AtomicU64::new(0)));
        let mut region = Self { window: None, mr: None, words, len };
        // Not every device registers no bytes.
        let (start, len) = (region.body().as_ptr().cast_mut().cast(), len.max(1));
        // SAFETY: the range lies in the words, which outlast the registration.
        region.mr = Some(unsafe {
            let raw = (library.ibv_reg_mr)(pd.as_ptr(), start, len, access);
            Object::new("ibv_reg_mr", raw, library.ibv_dereg_mr)
        }?);
        Ok(region)
    }

    pub(super) fn mr(&self) -> io::Result<&Object<ibv_mr>> {
        self.mr.as_ref().ok_or_else(|| io::Error::other("the memory has been revoked"))
    }

    /// All of it, as a work request names it.
    pub(super) fn piece(&self) -> io::Result<ibv_sge> {
        let addr = self.body().as_ptr().expose_provenance() as u64;
        Ok(ibv_sge { addr, length: self.len as u32, lkey: self.mr()?.lkey })
    }

    pub(super) fn cost(&self) -> usize {
        self.len + MARGIN
    }

    pub(super) fn read(&self) -> Vec<u8> {
        let words = self.body().iter().take(self.len.div_ceil(8));
        let mut bytes =
            Vec::from_iter(words.map(|it| it.load(Relaxed).to_ne_bytes())).into_flattened();
        bytes.truncate(self.len);
        bytes
    }

    pub(super) fn write(&self, bytes: &[u8]) {
        for (word, chunk) in self.body().iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
    }

    /// The memory stays, so that what a faulty device writes afterwards harms nothing.
    pub(super) fn deregister(&mut self) -> io::Result<()> {
        let window = called("ibv_dealloc_mw", self.window.take().map_or(Ok(()), Object::destroy));
        let result = called("ibv_dereg_mr", self.mr.take().map_or(Ok(()), Object::destroy));
        if result.is_err() {
            // The device may go on using them.
            Box::leak(std::mem::take(&mut self.words));
        }
        window.and(result)
    }

    /// The words from its first byte on. Half of the margin lies before that.
    fn body(&self) -> &[AtomicU64] {
        self.words.get(MARGIN / 16..).unwrap_or_default()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        _ = self.deregister();
    }
}
