//! Waiting for an operation's result: on a thread, which drives meanwhile, or on any executor.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{Driver, Machine};
use crate::{
    Result,
    machine::{Stop, Topic},
    wakers::Place,
};

/// One future's place among those that wait. Dropping it gives the place up.
pub(crate) struct Waiter {
    driver: Arc<Driver>,
    place: Option<Place<Topic>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Front {
    Thread,
    Task,
}

impl Driver {
    /// Runs an operation until it has a result, and drives the connection meanwhile.
    #[inline]
    pub(crate) fn wait<T>(
        self: &Arc<Self>,
        timeout: Option<Duration>,
        mut operation: impl FnMut(&mut Machine) -> Result<T, Stop>,
    ) -> Result<T> {
        match self.with(&mut operation) {
            Ok(value) => Ok(value),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Wait(_)) => self.block(timeout, operation),
        }
    }

    /// Runs an operation until it has a result. Dropping the future loses nothing.
    pub(crate) async fn wait_async<T>(
        self: &Arc<Self>,
        mut operation: impl FnMut(&mut Machine) -> Result<T, Stop>,
    ) -> Result<T> {
        let mut waiter = Waiter::new(self);
        poll_fn(|cx| cooperate(cx, |cx| waiter.poll(cx, &mut operation))).await
    }

    #[inline(never)]
    fn block<T>(
        self: &Arc<Self>,
        timeout: Option<Duration>,
        mut operation: impl FnMut(&mut Machine) -> Result<T, Stop>,
    ) -> Result<T> {
        let mut waiter = Waiter::new(self);
        let future = poll_fn(|cx| waiter.poll_on(Front::Thread, cx, &mut operation));
        self.hook.queue().block_on(pin!(future), timeout)?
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
        let poll = self.poll_on(Front::Task, cx, operation);
        if poll.is_pending() {
            self.driver.hook.drive_for_task()?;
        }
        poll
    }

    fn poll_on<T>(
        &mut self,
        front: Front,
        cx: &Context<'_>,
        operation: impl FnOnce(&mut Machine) -> Result<T, Stop>,
    ) -> Poll<Result<T>> {
        // Both wakers outlive the lock.
        let (waker, driver) = (cx.waker().clone(), &*self.driver);
        let mut state = driver.state.lock();
        let _former = self.place.take().and_then(|place| state.wakers.remove(place));
        let poll = match operation(&mut state.machine) {
            Ok(value) => Poll::Ready(Ok(value)),
            Err(Stop::Failed(error)) => Poll::Ready(Err(error)),
            Err(Stop::Wait(topic)) => {
                self.place = Some(state.wakers.insert(topic, waker));
                Poll::Pending
            }
        };
        // Behind a task, others may have more to send.
        match poll.is_pending() && front == Front::Thread {
            true => driver.flush(&mut state),
            false => driver.transmit_or_gather(&mut state),
        }
        driver.unlock(state);
        poll
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        // The waker is dropped behind the lock.
        _ = self.place.and_then(|place| self.driver.state.lock().wakers.remove(place));
    }
}

/// Calls `poll`, unless the task has had so many results in a row that its neighbours should run.
pub(crate) fn cooperate<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    // Only tokio keeps a budget for each task. For other executors, each thread keeps one.
    const RESULTS: u16 = 256;
    thread_local!(static LEFT: Cell<u16> = const { Cell::new(RESULTS) });

    #[cfg(feature = "tokio")]
    let budget = std::task::ready!(tokio::task::coop::poll_proceed(cx));
    if LEFT.get() == 0 {
        LEFT.set(RESULTS);
        cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    poll(cx).map(|value| {
        LEFT.set(LEFT.get().saturating_sub(1));
        #[cfg(feature = "tokio")]
        budget.made_progress();
        value
    })
}
