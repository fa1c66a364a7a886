//! The revocation protocol under the model checker.
//!
//! A cell of the checker's stands for the bytes. An access reads it, and an owner that has revoked the key
//! writes it. The checker reports any pair of the two that nothing orders.
#![allow(unsafe_code)]

use std::{
    ptr::NonNull,
    sync::{Arc, atomic::AtomicU64},
};

use iwarp_rdmap::ddp::{Access, Grant, ReadSource, Stag, TaggedBuffers};
use loom::{cell::UnsafeCell, model};

use super::{Accessor, Domain, KeyError, Region, Sharing, StreamId};
use crate::sync::thread::{self, JoinHandle};

#[test]
fn revoking_waits_out_the_accesses_of_every_stream() {
    model(|| {
        let memory = Memory::new();
        let region = memory.register();
        let streams = [(); 2].map(|()| memory.spawn(move |it| it.add(region, StreamId::unique())));
        memory.domain.revoke(region).unwrap();
        memory.reuse();
        join(streams);
    });
}

#[test]
fn a_read_keeps_its_source_while_the_stream_goes_on_to_another_key() {
    model(|| {
        let memory = Memory::new();
        let [first, second] = [(); 2].map(|()| memory.register());
        let stream = memory.spawn(move |it| {
            let accessor = it.accessor(StreamId::unique());
            let source = accessor.read(first, 0, 8);
            accessor.read(second, 0, 8).unwrap();
            if let Ok(source) = source {
                it.touch();
                source.copy(0..8, &mut Vec::new());
            }
        });
        memory.domain.revoke(first).unwrap();
        memory.reuse();
        join([stream]);
    });
}

#[test]
fn a_key_that_takes_a_spare_pin_is_waited_for_too() {
    model(|| {
        let memory = Memory::new();
        let first = memory.register();
        let stream = memory.spawn(move |it| (0..2).for_each(|_| it.add(first, StreamId::unique())));
        memory.domain.revoke(first).unwrap();
        // SAFETY: as for the first.
        unsafe { memory.domain.register(memory.region(), Some(first)) }.unwrap();
        memory.domain.revoke(first).unwrap();
        memory.reuse();
        join([stream]);
    });
}

#[test]
fn a_window_holds_its_region_until_its_accesses_are_over() {
    model(|| {
        let memory = Memory::new();
        let (region, window) = memory.window(None);
        let stream = memory.spawn(move |it| it.add(window, StreamId::unique()));
        let unbinder = memory.spawn(move |it| it.domain.unbind(window).unwrap());
        memory.reuse_unless_bound(region);
        join([stream, unbinder]);
    });
}

#[test]
fn two_who_end_one_window_both_wait() {
    model(|| {
        let memory = Memory::new();
        let (_, window) = memory.window(None);
        let stream = memory.spawn(move |it| it.add(window, StreamId::unique()));
        // The other may have taken the window out.
        let unbinder = memory.spawn(move |it| _ = it.domain.unbind(window));
        memory.domain.revoke(window).unwrap();
        memory.reuse();
        join([stream, unbinder]);
    });
}

#[test]
fn a_peer_and_the_owner_may_end_a_window_at_once() {
    model(|| {
        let (memory, id) = (Memory::new(), StreamId::unique());
        let (region, window) = memory.window(Some(id));
        let stream = memory.spawn(move |it| {
            it.add(window, id);
            _ = it.accessor(id).invalidate(window);
        });
        let unbinder = memory.spawn(move |it| it.domain.unbind(window).unwrap());
        let revoked = memory.reuse_unless_bound(region);
        join([stream, unbinder]);
        assert_eq!(memory.domain.revoke(region).is_ok(), !revoked, "the window counted once");
    });
}

struct Memory {
    domain: Domain,
    word: AtomicU64,
    witness: UnsafeCell<()>,
}

// SAFETY: the cell holds nothing, and is there for the checker to find races on.
unsafe impl Sync for Memory {}

const GRANT: Grant = Grant { base: 0, len: 8, access: Access::all() };

fn join<const N: usize>(threads: [JoinHandle<()>; N]) {
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

impl Memory {
    fn new() -> Arc<Self> {
        let domain = Domain::with_secret([0; 16]);
        Arc::new(Self { domain, word: 0.into(), witness: UnsafeCell::new(()) })
    }

    fn spawn(self: &Arc<Self>, part: impl FnOnce(&Self) + 'static) -> JoinHandle<()> {
        let memory = self.clone();
        thread::spawn(move || part(&memory))
    }

    fn region(&self) -> Region {
        Region { start: NonNull::from(&self.word).cast(), grant: GRANT, sharing: Sharing::Domain }
    }

    fn register(&self) -> Stag {
        // SAFETY: the word is atomic, and lives as long as the domain.
        unsafe { self.domain.register(self.region(), None) }.unwrap()
    }

    /// A region, and a window on all of it.
    fn window(&self, stream: Option<StreamId>) -> (Stag, Stag) {
        let (region, window) = (self.register(), self.domain.allocate_window().unwrap());
        // SAFETY: the region allows as much.
        unsafe { self.domain.bind(window, (region, 0), GRANT, stream) }.unwrap();
        (region, window)
    }

    fn accessor(&self, stream: StreamId) -> Accessor<'_> {
        // SAFETY: each stream has one thread, which makes one at a time.
        unsafe { Accessor::new(&self.domain, stream) }
    }

    /// An atomic of the peer's, which may come too late.
    fn add(&self, stag: Stag, stream: StreamId) {
        _ = self.accessor(stream).update(stag, 0, |word| {
            self.touch();
            word + 1
        });
    }

    fn touch(&self) {
        self.witness.with(|_| {});
    }

    fn reuse(&self) {
        self.witness.with_mut(|_| {});
    }

    /// Gives whether `region` could be revoked.
    fn reuse_unless_bound(&self, region: Stag) -> bool {
        let revoked = self.domain.revoke(region).inspect(|()| self.reuse());
        revoked.inspect_err(|&error| assert_eq!(error, KeyError::Bound)).is_ok()
    }
}
