//! A domain of the engine's beside a model of it. Each call goes to both, and they must agree.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, Ref, RefCell},
    ops::Range,
    ptr::NonNull,
};

use iwarp_engine::{Accessor, Domain, Region, Sharing, StreamId};
use iwarp_rdmap::{
    ddp::{Access, AccessError, Grant, Stag, TaggedBuffers},
    wire::Address,
};

use crate::grants::{self, Grants, start_within, wraps};

/// Regions and windows over one block of memory, where they may overlap.
pub(crate) struct SharedKeys {
    /// Dropped before its memory.
    domain: Domain,
    memory: Box<[Cell<u8>]>,
    /// What that must hold.
    expected: RefCell<Vec<u8>>,
    keys: RefCell<Vec<Key>>,
    /// All that was ever granted.
    history: Vec<(Stag, Grant)>,
}

/// The keys as one stream sees them.
pub(crate) struct Shadowed<'a> {
    keys: &'a SharedKeys,
    stream: StreamId,
    accessor: Accessor<'a>,
}

#[derive(Clone, Copy)]
struct Key {
    stag: Stag,
    is_window: bool,
    /// `None` while it is invalid.
    live: Option<Live>,
}

#[derive(Clone, Copy)]
struct Live {
    /// Within the block.
    start: usize,
    grant: Grant,
    stream: Option<StreamId>,
    region: Option<Stag>,
}

impl SharedKeys {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        Self {
            domain: Domain::with_secret([4; 16]),
            memory: bytes.iter().copied().map(Cell::new).collect(),
            expected: bytes.into(),
            keys: RefCell::default(),
            history: Vec::new(),
        }
    }

    pub(crate) fn register(
        &mut self,
        at: usize,
        grant: Grant,
        sharing: Sharing,
        stag: Option<Stag>,
    ) {
        let start = NonNull::from(&self.memory[at..][..grant.len]).cast();
        // SAFETY: the cells outlive the domain, and one thread makes one call at a time.
        let found = unsafe { self.domain.register(Region { start, grant, sharing }, stag) };
        let taken = stag.is_some_and(|stag| self.by_index(stag).is_some());
        assert_eq!(found.is_ok(), !taken && !wraps(grant.base, grant.len), "{found:?}");
        if let Ok(issued) = found {
            assert!(stag.is_none_or(|stag| stag == issued));
            let stream = match sharing {
                Sharing::Domain => None,
                Sharing::Stream(stream) | Sharing::Exclusive(stream) => Some(stream),
            };
            self.add(issued, false, Some(Live { start: at, grant, stream, region: None }));
        }
    }

    pub(crate) fn allocate_window(&mut self) {
        self.add(self.domain.allocate_window().expect("there is room"), true, None);
    }

    pub(crate) fn bind(
        &mut self,
        window: Stag,
        at: Address,
        grant: Grant,
        stream: Option<StreamId>,
    ) {
        // SAFETY: all of the block is writable.
        let found = unsafe { self.domain.bind(window, (at.stag, at.offset), grant, stream) };
        let region = self.exactly(at.stag).filter(|key| !key.is_window).and_then(|key| key.live);
        let start = region.filter(|region| region.stream.is_none()).and_then(|region| {
            let start = start_within(region.grant.base, region.grant.len, at.offset, grant.len);
            Some(region.start + start.ok()?)
        });
        let free = self.by_index(window).is_some_and(|key| key.is_window && key.live.is_none());
        let start = start.filter(|_| free && !wraps(grant.base, grant.len));
        assert_eq!(found.is_ok(), start.is_some(), "{found:?}");
        if let Some(start) = start {
            self.remove(window);
            self.add(window, true, Some(Live { start, grant, stream, region: Some(at.stag) }));
        }
    }

    pub(crate) fn unbind(&mut self, window: Stag) {
        let known = self.exactly(window).is_some_and(|key| key.is_window);
        assert_eq!(self.domain.unbind(window).is_ok(), known);
        if known {
            self.invalidate(window);
        }
    }

    pub(crate) fn revoke(&mut self, stag: Stag) {
        let is_bound = |key: &Key| key.live.is_some_and(|live| live.region == Some(stag));
        let held = self.keys.borrow().iter().any(is_bound);
        let goes =
            self.by_index(stag).is_some_and(|key| key.is_window || key.stag == stag && !held);
        assert_eq!(self.domain.revoke(stag).is_ok(), goes);
        if goes {
            self.remove(stag);
        }
    }

    /// The STags that exist, of windows or else of regions.
    pub(crate) fn stags(&self, windows: bool) -> Vec<Stag> {
        self.keys
            .borrow()
            .iter()
            .filter(|key| key.is_window == windows)
            .map(|key| key.stag)
            .collect()
    }

    /// All that was ever granted, with its rights if it is open to `stream` now, or to all.
    pub(crate) fn grants(&self, stream: Option<StreamId>) -> Grants {
        let grant = |&(stag, grant): &(Stag, Grant)| grants::Grant {
            stag,
            base: grant.base,
            size: grant.len,
            access: self.open_to(stream, stag).filter(|it| it.grant == grant).map(|_| grant.access),
            bytes: None,
        };
        Grants { all: self.history.iter().map(grant).collect() }
    }

    pub(crate) fn seen_by(&self, stream: StreamId) -> Shadowed<'_> {
        // SAFETY: each stream makes one call at a time.
        Shadowed { keys: self, stream, accessor: unsafe { Accessor::new(&self.domain, stream) } }
    }

    /// The bytes that a live grant opens to `stream`.
    pub(crate) fn granted(
        &self,
        stream: StreamId,
        at: Address,
        len: usize,
        right: Access,
    ) -> Result<Ref<'_, [u8]>, AccessError> {
        let range = self.reach(stream, at, len, right)?;
        Ok(Ref::map(self.expected.borrow(), |bytes| &bytes[range]))
    }

    /// No byte has changed but through a live grant, and each key opens what it should.
    pub(crate) fn check(&self) {
        assert!(self.memory.iter().map(Cell::get).eq(self.expected.borrow().iter().copied()));
        for &(stag, _) in &self.history {
            let found = self.domain.describe(stag).map(|it| (it.start.addr().get(), it.grant));
            let live = self.exactly(stag).and_then(|key| key.live);
            assert_eq!(found, live.map(|it| (self.memory.as_ptr().addr() + it.start, it.grant)));
        }
    }

    fn reach(
        &self,
        stream: StreamId,
        at: Address,
        len: usize,
        right: Access,
    ) -> Result<Range<usize>, AccessError> {
        let Live { start, grant, .. } =
            self.open_to(Some(stream), at.stag).ok_or(AccessError::InvalidStag)?;
        if !grant.access.contains(right) {
            return Err(AccessError::Rights);
        }
        let start = start + start_within(grant.base, grant.len, at.offset, len)?;
        Ok(start..start + len)
    }

    fn open_to(&self, stream: Option<StreamId>, stag: Stag) -> Option<Live> {
        self.exactly(stag)?.live.filter(|live| live.stream.is_none() || live.stream == stream)
    }

    fn add(&mut self, stag: Stag, is_window: bool, live: Option<Live>) {
        assert!(self.by_index(stag).is_none(), "{stag} shares its index");
        self.keys.get_mut().push(Key { stag, is_window, live });
        self.history.extend(live.map(|live| (stag, live.grant)));
    }

    fn remove(&mut self, stag: Stag) {
        self.keys.get_mut().retain(|key| key.stag.0 >> 8 != stag.0 >> 8);
    }

    fn invalidate(&self, stag: Stag) {
        let mut keys = self.keys.borrow_mut();
        keys.iter_mut().filter(|key| key.stag == stag).for_each(|key| key.live = None);
    }

    fn by_index(&self, stag: Stag) -> Option<Key> {
        self.keys.borrow().iter().find(|key| key.stag.0 >> 8 == stag.0 >> 8).copied()
    }

    fn exactly(&self, stag: Stag) -> Option<Key> {
        self.by_index(stag).filter(|key| key.stag == stag)
    }
}

impl Shadowed<'_> {
    /// Compares what the domain `found` of an access with the model, and gives the place in the block.
    fn judge<T>(
        &self,
        (stag, offset, len, right): (Stag, u64, usize, Access),
        found: &Result<T, AccessError>,
    ) -> Result<Range<usize>, AccessError> {
        let expected = self.keys.reach(self.stream, Address { stag, offset }, len, right);
        assert_eq!(found.as_ref().err(), expected.as_ref().err(), "{right:?} through {stag}");
        expected
    }
}

impl<'k> TaggedBuffers for Shadowed<'k> {
    type Source<'a>
        = <Accessor<'k> as TaggedBuffers>::Source<'a>
    where
        Self: 'a;

    fn check(&mut self, stag: Stag, at: u64, len: usize, needs: Access) -> Result<(), AccessError> {
        let found = self.accessor.check(stag, at, len, needs);
        self.judge((stag, at, len, needs), &found).map(drop)
    }

    fn place(&mut self, stag: Stag, offset: u64, payload: &[u8]) -> Result<(), AccessError> {
        let found = self.accessor.place(stag, offset, payload);
        let range = self.judge((stag, offset, payload.len(), Access::WRITE), &found)?;
        self.keys.expected.borrow_mut()[range].copy_from_slice(payload);
        Ok(())
    }

    fn read(&self, stag: Stag, offset: u64, len: usize) -> Result<Self::Source<'_>, AccessError> {
        let found = self.accessor.read(stag, offset, len);
        self.judge((stag, offset, len, Access::READ), &found).and(found)
    }

    fn update(
        &mut self,
        stag: Stag,
        offset: u64,
        update: impl Fn(u64) -> u64,
    ) -> Result<u64, AccessError> {
        let found = self.accessor.update(stag, offset, &update);
        let range = self.judge((stag, offset, 8, Access::ATOMIC), &found)?;
        let word = &mut self.keys.expected.borrow_mut()[range];
        let original = u64::from_ne_bytes(word.try_into().expect("8 bytes"));
        word.copy_from_slice(&update(original).to_ne_bytes());
        assert_eq!(found, Ok(original));
        found
    }

    fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        let found = self.accessor.invalidate(stag);
        // RFC 5040 section 8.1.1: only what no other stream can be using.
        let own = self.keys.open_to(Some(self.stream), stag).is_some_and(|it| it.stream.is_some());
        assert_eq!(found.is_ok(), own, "invalidating {stag}");
        found.inspect(|()| self.keys.invalidate(stag))
    }

    fn note_change(&mut self, stag: Stag) {
        self.accessor.note_change(stag);
    }
}
