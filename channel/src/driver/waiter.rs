//! Waiting as a future, on any executor. The helper does the driving.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use super::{Driver, Machine, State};
use crate::{
    Result,
    machine::{Stop, Topic},
};

/// One future's place among those that wait. Dropping it gives the place up.
pub(crate) struct Waiter {
    driver: Arc<Driver>,
    place: Option<(Topic, u64)>,
}

impl Driver {
    /// Runs an operation until it has a result. Dropping the future loses nothing.
    pub(crate) async fn wait_async<T>(
        self: &Arc<Self>,
        mut operation: impl FnMut(&mut Machine) -> Result<T, Stop>,
    ) -> Result<T> {
        let mut waiter = Waiter::new(self);
        poll_fn(|cx| waiter.poll(cx, &mut operation)).await
    }
}

impl Waiter {
    pub(crate) fn new(driver: &Arc<Driver>) -> Self {
        Self { driver: driver.clone(), place: None }
    }

    pub(crate) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        operation: impl FnOnce(&mut Machine) -> Result<T, Stop>,
    ) -> Poll<Result<T>> {
        let state = &mut *self.driver.state.lock();
        if let Some(place) = self.place.take() {
            state.wakers.remove(&place);
        }
        match self.driver.run(state, operation) {
            Ok(value) => Poll::Ready(Ok(value)),
            Err(Stop::Failed(error)) => Poll::Ready(Err(error)),
            Err(Stop::Wait(topic)) => {
                state.waker_count += 1;
                let place = *self.place.insert((topic, state.waker_count));
                state.wakers.insert(place, cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.driver.state.lock().wakers.remove(&place);
        }
    }
}

impl State {
    pub(super) fn wake_tasks(&mut self, topic: Topic) {
        if topic == Topic::All {
            let all = std::mem::take(&mut self.wakers);
            return all.into_values().for_each(|waker| waker.wake());
        }
        let places = (topic, 0)..=(topic, u64::MAX);
        let woken = self.wakers.extract_if(places, |_, _| true);
        woken.for_each(|(_, waker)| waker.wake());
    }
}
