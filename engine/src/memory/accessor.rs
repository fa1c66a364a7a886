//! One stream's accesses to a domain, for the length of one call into its state machine.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    marker::PhantomData,
    ops::Range,
    ptr::NonNull,
    sync::atomic::Ordering,
};

use iwarp_rdmap::ddp::{Access, AccessError, ReadSource, Stag, TaggedBuffers};

use super::{
    domain::{Domain, Pinned, Sharing, StreamId},
    racy::{read_racy, update_racy, write_racy},
};

/// A domain as one stream sees it. Whoever revokes a key that it has used waits until it is dropped.
#[derive(Debug)]
pub struct Accessor<'a> {
    domain: &'a Domain,
    stream: StreamId,
    rights: Access,
    /// The key that was used last. A run of small operations looks it up once.
    last: RefCell<Option<Pinned>>,
    /// Earlier ones, whose bytes are still lent.
    lent: RefCell<Vec<Pinned>>,
    served: bool,
    denial: Cell<Option<Denial>>,
}

/// An access of the peer's that a domain refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denial {
    /// The key that it named.
    pub stag: Stag,
    /// The tagged offset of the segment, or of what was left of the Read.
    pub offset: u64,
    /// The length of that.
    pub len: usize,
    /// The right that it needed.
    pub needs: Access,
    /// What was wrong.
    pub error: AccessError,
}

/// A checked range of pinned memory.
#[derive(Debug)]
pub struct Source<'a> {
    start: NonNull<u8>,
    len: usize,
    stable: bool,
    pinned: PhantomData<&'a Pinned>,
}

impl<'a> Accessor<'a> {
    /// # Safety
    ///
    /// There may be only one at a time for `stream`, and its queue pair counts as locked meanwhile: see
    /// [`Sharing::Exclusive`].
    #[inline]
    pub unsafe fn new(domain: &'a Domain, stream: StreamId) -> Self {
        let (last, lent, denial) = Default::default();
        Self { domain, stream, rights: Access::all(), last, lent, served: false, denial }
    }

    /// Refuses whatever needs more than `rights`, even if its key allows it.
    #[inline]
    pub fn within(self, rights: Access) -> Self {
        Self { rights, ..self }
    }

    /// The last access that was refused.
    #[inline]
    pub fn denial(&self) -> Option<Denial> {
        self.denial.get()
    }

    /// Whether the peer has used any memory.
    #[inline]
    pub(crate) fn has_served(&self) -> bool {
        self.served
    }

    /// Checks an access and pins its memory. `unpin` gets the key that was pinned before.
    #[inline(always)]
    fn reach(
        &self,
        (stag, offset, len, needs): (Stag, u64, usize, Access),
        unpin: impl FnOnce(Pinned),
    ) -> Result<Source<'_>, AccessError> {
        let mut last = self.last.borrow_mut();
        let region = match &*last {
            _ if !self.rights.contains(needs) => Err(AccessError::Rights),
            Some(pinned) if pinned.stag == stag => Ok(pinned.region),
            _ => self.domain.pin(stag, self.stream).map(|pinned| {
                let region = pinned.region;
                last.replace(pinned).map(unpin);
                region
            }),
        };
        let source = region.and_then(|region| {
            let range = region.grant.check(offset, len, needs)?;
            // SAFETY: the range lies within the region.
            let start = unsafe { region.start.add(range.start) };
            let stable = matches!(region.sharing, Sharing::Exclusive(_));
            Ok(Source { start, len, stable, pinned: PhantomData })
        });
        source
            .inspect_err(|&error| self.denial.set(Some(Denial { stag, offset, len, needs, error })))
    }

    /// Like [`reach`](Self::reach), when nothing is lent.
    #[inline(always)]
    fn reach_mut(
        &mut self,
        access: (Stag, u64, usize, Access),
    ) -> Result<NonNull<u8>, AccessError> {
        self.served = true;
        Ok(self.reach(access, drop)?.start)
    }
}

impl TaggedBuffers for Accessor<'_> {
    type Source<'s>
        = Source<'s>
    where
        Self: 's;

    #[inline]
    fn check(
        &mut self,
        stag: Stag,
        offset: u64,
        len: usize,
        needs: Access,
    ) -> Result<(), AccessError> {
        self.reach_mut((stag, offset, len, needs)).map(drop)
    }

    #[inline]
    fn place(&mut self, stag: Stag, offset: u64, payload: &[u8]) -> Result<(), AccessError> {
        let to = self.reach_mut((stag, offset, payload.len(), Access::WRITE))?;
        // SAFETY: the range is pinned and was registered as writable, and nothing is lent.
        unsafe { write_racy(to, payload) };
        Ok(())
    }

    #[inline]
    fn read(&self, stag: Stag, offset: u64, len: usize) -> Result<Source<'_>, AccessError> {
        self.reach((stag, offset, len, Access::READ), |former| self.lent.borrow_mut().push(former))
    }

    fn update(
        &mut self,
        stag: Stag,
        offset: u64,
        update: impl Fn(u64) -> u64,
    ) -> Result<u64, AccessError> {
        let word = self.reach_mut((stag, offset, size_of::<u64>(), Access::ATOMIC))?;
        // SAFETY: as for placing.
        Ok(unsafe { update_racy(word, update) })
    }

    fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        *self.last.get_mut() = None;
        self.domain.invalidate(stag, self.stream)
    }

    #[inline]
    fn note_change(&mut self, stag: Stag) {
        let last = self.last.get_mut();
        if last.as_ref().is_none_or(|pinned| pinned.stag != stag) {
            *last = self.domain.pin(stag, self.stream).ok();
        }
        // Looking first leaves the cache line shared among the streams that write one region.
        if let Some(pinned) =
            last.as_ref().filter(|pinned| !pinned.pin.changed.load(Ordering::Relaxed))
        {
            pinned.pin.changed.store(true, Ordering::Relaxed);
        }
    }
}

impl<'a> ReadSource<'a> for Source<'a> {
    #[inline]
    fn stable(&self) -> Option<&'a [u8]> {
        // SAFETY: the accessor keeps it pinned while it is borrowed, and only the accessor could write it.
        self.stable.then(|| unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) })
    }

    #[inline]
    fn copy(&self, range: Range<usize>, out: &mut Vec<u8>) {
        assert!(range.start <= range.end && range.end <= self.len, "a copy beyond its source");
        out.reserve(range.len());
        // SAFETY: the range is pinned, and the copy initialises the room that was just reserved.
        unsafe {
            read_racy(self.start.add(range.start), out.as_mut_ptr().add(out.len()), range.len());
            out.set_len(out.len() + range.len());
        }
    }
}
