//! Wakers that are kept under a lock, and never woken or dropped there.

use std::{collections::BTreeMap, task::Waker};

use smallvec::SmallVec;

/// By what they wait for.
#[derive(Debug)]
pub(crate) struct Wakers<T> {
    wakers: BTreeMap<Place<T>, Waker>,
    inserted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place<T>(T, u64);

/// Wakers on their way out of the lock.
#[derive(Default)]
#[must_use]
pub(crate) struct Woken(SmallVec<[Waker; 8]>);

impl<T: Copy + Ord> Wakers<T> {
    pub(crate) fn insert(&mut self, topic: T, waker: Waker) -> Place<T> {
        self.inserted += 1;
        let place = Place(topic, self.inserted);
        self.wakers.insert(place, waker);
        place
    }

    #[must_use]
    pub(crate) fn remove(&mut self, place: Place<T>) -> Option<Waker> {
        self.wakers.remove(&place)
    }

    pub(crate) fn take(&mut self, topic: T, woken: &mut Woken) {
        let places = Place(topic, 0)..=Place(topic, u64::MAX);
        woken.0.extend(self.wakers.extract_if(places, |_, _| true).map(|(_, waker)| waker));
    }

    pub(crate) fn take_all(&mut self, woken: &mut Woken) {
        woken.0.extend(std::mem::take(&mut self.wakers).into_values());
    }
}

impl<T> Default for Wakers<T> {
    fn default() -> Self {
        Self { wakers: BTreeMap::new(), inserted: 0 }
    }
}

impl Woken {
    pub(crate) fn wake(self) {
        self.0.into_iter().for_each(Waker::wake);
    }
}
