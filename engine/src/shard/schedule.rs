//! A shard's tasks: which are ready, and which have deadlines.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use slab::Slab;

use super::task::{Events, Next, Readiness, Task};

#[derive(Default)]
pub(super) struct Schedule {
    slots: Slab<Slot>,
    ready: VecDeque<usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// How many slots hold a task that is not auxiliary, and how many of those asked to be polled.
    live: usize,
    polled: usize,
}

#[derive(Default)]
struct Slot {
    /// Absent while it has nothing to be driven for.
    task: Option<Arc<dyn Task>>,
    events: Events,
    stage: Stage,
    polled: bool,
    deadline: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    Ready,
    Running,
    /// It became ready while it ran.
    RunningAndReady,
}

impl Schedule {
    pub(super) fn reserve(&mut self) -> usize {
        self.slots.insert(Slot::default())
    }

    /// Frees a slot that holds no task.
    pub(super) fn free(&mut self, key: usize) {
        self.set_deadline(key, None);
        if self.slots.remove(key).stage == Stage::Ready {
            self.ready.retain(|&ready| ready != key);
        }
    }

    /// Gives back the slot's former task, which must not be dropped under the shard's lock.
    #[must_use]
    pub(super) fn replace(
        &mut self,
        key: usize,
        task: Option<Arc<dyn Task>>,
    ) -> Option<Arc<dyn Task>> {
        self.set_polled(key, false);
        let counts =
            |task: &Option<Arc<dyn Task>>| task.as_ref().is_some_and(|it| !it.is_auxiliary());
        self.live += usize::from(counts(&task));
        let former = std::mem::replace(&mut self.slots[key].task, task);
        self.live -= usize::from(counts(&former));
        former
    }

    pub(super) fn keys(&self) -> Vec<usize> {
        self.slots.iter().map(|(key, _)| key).collect()
    }

    #[inline]
    pub(super) fn live(&self) -> usize {
        self.live
    }

    #[inline]
    pub(super) fn ready(&self) -> usize {
        self.ready.len()
    }

    /// Whether there are tasks, and none needs an event.
    #[inline]
    pub(super) fn all_are_polled(&self) -> bool {
        self.polled == self.live && self.live > 0
    }

    /// Makes a task ready. An event may outlive its task, and then at worst prompts the slot's next.
    #[inline]
    pub(super) fn wake(&mut self, key: usize, source: u32, readiness: Readiness) {
        let Some(slot) = self.slots.get_mut(key).filter(|slot| slot.task.is_some()) else {
            return;
        };
        match source {
            0 => slot.events.readiness |= readiness,
            other => slot.events.others.push(other),
        }
        match slot.stage {
            Stage::Idle => {
                slot.stage = Stage::Ready;
                self.ready.push_back(key);
            }
            Stage::Running => slot.stage = Stage::RunningAndReady,
            Stage::Ready | Stage::RunningAndReady => {}
        }
    }

    /// Makes a task ready, ahead of the others unless it was already.
    pub(super) fn wake_first(&mut self, key: usize) {
        let before = self.ready.len();
        self.wake(key, 0, Readiness::empty());
        self.ready.rotate_right(self.ready.len() - before);
    }

    /// The task that has been ready longest. The caller must [`finish`](Self::finish) it.
    #[inline]
    pub(super) fn start(&mut self) -> Option<(usize, Arc<dyn Task>, Events)> {
        loop {
            let key = self.ready.pop_front()?;
            let slot = &mut self.slots[key];
            slot.stage = Stage::Idle;
            if let Some(task) = slot.task.clone() {
                slot.stage = Stage::Running;
                return Some((key, task, std::mem::take(&mut slot.events)));
            }
        }
    }

    /// Ends a run. Gives whether the slot still holds its task.
    #[inline]
    pub(super) fn finish(&mut self, key: usize, next: Next) -> bool {
        let slot = &mut self.slots[key];
        let (stage, held) = (std::mem::take(&mut slot.stage), slot.task.is_some());
        self.set_polled(key, held && next == Next::Poll);
        if next != Next::Event || stage == Stage::RunningAndReady {
            self.wake(key, 0, Readiness::empty());
        }
        held
    }

    pub(super) fn set_deadline(&mut self, key: usize, deadline: Option<Instant>) {
        if let Some(former) = std::mem::replace(&mut self.slots[key].deadline, deadline) {
            self.deadlines.remove(&(former, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Makes ready the tasks whose deadlines have passed.
    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|first| first.0 <= now) {
            self.set_deadline(key, None);
            self.wake(key, 0, Readiness::DEADLINE);
        }
    }

    #[inline]
    fn set_polled(&mut self, key: usize, polled: bool) {
        self.polled += usize::from(polled);
        self.polled -= usize::from(std::mem::replace(&mut self.slots[key].polled, polled));
    }
}
