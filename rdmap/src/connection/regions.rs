//! Exposed memory, and watches on it.

use std::collections::VecDeque;

use iwarp_ddp::{Access, AccessError, Region, Sink, Source, Stag, Table};

use super::Connection;
use crate::{Outcome, Refusal, Refused};

pub(super) struct Regions<R> {
    pub(super) table: Table<Watched<R>>,
    pub(super) watches: Watches,
}

#[derive(Default)]
pub(super) struct Watches {
    /// How many regions have a watch.
    waiting: usize,
    ended: VecDeque<(u64, Outcome)>,
}

pub(super) struct Watched<R> {
    region: R,
    watch: Watch,
}

#[derive(Clone, Copy)]
enum Watch {
    Unchanged,
    /// Written since the last watch completed.
    Changed,
    Waiting(u64),
}

impl<B: Source + Sink + Default, R: Region> Connection<B, R> {
    /// Opens `region` to the peer, with its first byte at tagged offset `base`.
    pub fn expose(&mut self, region: R, base: u64, access: Access) -> Result<Stag, Refused<R>> {
        let inserted = self.regions.table.insert(Watched::new(region), base, access);
        inserted.map_err(|watched| Refused { reason: Refusal::Wrap, buffer: watched.region })
    }

    /// Like [`expose`](Self::expose), under an STag that was issued elsewhere. Hands the region back
    /// if that is in use, or its end would wrap.
    pub fn expose_as(&mut self, stag: Stag, region: R, base: u64, access: Access) -> Result<(), R> {
        let inserted = self.regions.table.insert_as(stag, Watched::new(region), base, access);
        inserted.map(drop).map_err(|watched| watched.region)
    }

    /// Takes a region back. No more is placed in it or read from it: a message that still needs
    /// it fails the connection.
    pub fn revoke(&mut self, stag: Stag) -> Option<R> {
        let mut watched = self.regions.table.remove(stag)?;
        self.regions.watches.end(&mut watched, Outcome::Closed);
        Some(watched.region)
    }

    /// An exposed region, for its owner.
    pub fn region_mut(&mut self, stag: Stag) -> Option<&mut R> {
        Some(&mut self.regions.table.region_mut(stag)?.region)
    }

    /// Asks for a completion when a Write or an atomic has changed the region: at once if one has
    /// since the last such completion. Revocation, a newer watch and a clean close end it as
    /// [`Outcome::Closed`].
    pub fn watch(&mut self, stag: Stag, id: u64) -> Result<(), Refusal> {
        let Regions { table, watches } = &mut self.regions;
        let watched = table.region_mut(stag).ok_or(Refusal::Sink(AccessError::InvalidStag))?;
        watches.end(watched, Outcome::Closed);
        watches.waiting += 1;
        if let Watch::Changed = std::mem::replace(&mut watched.watch, Watch::Waiting(id)) {
            watches.end(watched, Outcome::Done);
        }
        Ok(())
    }
}

impl<R: Region> Regions<R> {
    pub(super) fn new(key: [u8; 16]) -> Self {
        Self { table: Table::new(key), watches: Watches::default() }
    }

    #[inline]
    pub(super) fn has_ended_watches(&self) -> bool {
        !self.watches.ended.is_empty()
    }

    /// The next watch that has ended. If there is an `end`, all have.
    pub(super) fn pop(&mut self, end: Option<Outcome>) -> Option<(u64, Outcome)> {
        if let (Some(end), 1..) = (end, self.watches.waiting) {
            self.table.regions_mut().for_each(|watched| _ = self.watches.end(watched, end));
        }
        self.watches.ended.pop_front()
    }
}

impl Watches {
    /// Notes that a whole message has changed the region.
    #[inline]
    pub(super) fn changed<R>(&mut self, watched: &mut Watched<R>) {
        if !self.end(watched, Outcome::Done) {
            watched.watch = Watch::Changed;
        }
    }

    #[inline]
    fn end<R>(&mut self, watched: &mut Watched<R>, outcome: Outcome) -> bool {
        let Watch::Waiting(id) = watched.watch else {
            return false;
        };
        watched.watch = Watch::Unchanged;
        self.waiting -= 1;
        self.ended.push_back((id, outcome));
        true
    }
}

impl<R> Watched<R> {
    fn new(region: R) -> Self {
        Self { region, watch: Watch::Unchanged }
    }
}

impl<R: Region> Region for Watched<R> {
    #[inline]
    fn stable(&self) -> Option<&[u8]> {
        self.region.stable()
    }

    #[inline]
    fn view<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        self.region.view(f)
    }

    #[inline]
    fn edit<T>(&mut self, f: impl FnOnce(&mut [u8]) -> T) -> T {
        self.region.edit(f)
    }
}
