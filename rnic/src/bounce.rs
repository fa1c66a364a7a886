//! Registered buffers that stand in for memory which a device cannot take as it is.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    error::Result,
    ffi::IBV_ACCESS_LOCAL_WRITE,
    verbs::{Mr, Pd},
};

/// One slot of a block, which nothing else uses but the device that it is posted to.
pub(crate) struct Bounce {
    block: Arc<Block>,
    offset: usize,
    len: usize,
}

/// Short buffers, which are reused and so registered once.
#[derive(Default)]
pub(crate) struct BouncePool(Vec<Arc<Block>>);

struct Block {
    /// It comes first, so that it goes before the bytes.
    registration: Mr,
    start: NonNull<u8>,
    _bytes: Vec<u8>,
    /// The offsets of the slots that are not in use.
    free: Mutex<Vec<usize>>,
}

// SAFETY: the pointer is to plain bytes that the block owns.
unsafe impl Send for Block {}
// SAFETY: each slot is reached through one `Bounce` at a time.
unsafe impl Sync for Block {}

const SLOT_SIZE: usize = 512;
/// Each further block has twice the slots of the one before.
const FIRST_SLOTS: usize = 32;

impl Bounce {
    #[inline]
    pub(crate) fn lkey(&self) -> u32 {
        self.block.registration.lkey
    }

    #[inline]
    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: the slot lies within the block.
        NonNull::slice_from_raw_parts(unsafe { self.block.start.add(self.offset) }, self.len)
    }
}

impl BouncePool {
    /// A buffer of `len` bytes, with local rights.
    pub(crate) fn take(&mut self, pd: &Arc<Pd>, len: usize) -> Result<Bounce> {
        if len > SLOT_SIZE {
            return Ok(Block::new(pd, 1, len)?.take(len).expect("a new block is free"));
        }
        loop {
            if let Some(bounce) = self.0.iter().find_map(|block| block.take(len)) {
                return Ok(bounce);
            }
            let slots = FIRST_SLOTS << self.0.len();
            self.0.push(Block::new(pd, slots, SLOT_SIZE)?);
        }
    }
}

impl Block {
    fn new(pd: &Arc<Pd>, slots: usize, size: usize) -> Result<Arc<Self>> {
        let mut bytes = vec![0; slots * size];
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is not null");
        // SAFETY: it has no remote rights.
        let registration = unsafe {
            pd.register(NonNull::slice_from_raw_parts(start, bytes.len()), IBV_ACCESS_LOCAL_WRITE)
        }?;
        let free = Mutex::new((0..slots).map(|slot| slot * size).collect());
        Ok(Arc::new(Self { registration, start, _bytes: bytes, free }))
    }

    fn take(self: &Arc<Self>, len: usize) -> Option<Bounce> {
        let offset = self.free.lock().pop()?;
        Some(Bounce { block: self.clone(), offset, len })
    }
}

/// Only while it is not posted.
impl Deref for Bounce {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slot is this buffer's alone.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Bounce {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the slot is this buffer's alone.
        unsafe { self.bytes().as_mut() }
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        // Whoever holds the lock at a fork holds it for good.
        if !self.block.registration.is_inherited() {
            self.block.free.lock().push(self.offset);
        }
    }
}
