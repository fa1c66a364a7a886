//! Drives a channel while the application does not: a thread, or a tokio task.
//!
//! It stands in for the helper of the completion queue, which could move bytes but not grant
//! credits, read bodies or keep deadlines.

use std::{sync::Arc, thread, time::Duration};

use super::{Driver, State};
use crate::{Result, error::io_error};

/// The thread takes over once the blocking front has been unused for this long.
const TICK: Duration = Duration::from_millis(1);

impl Driver {
    pub(crate) fn spawn_thread(self: &Arc<Self>) -> Result<()> {
        let driver = self.clone();
        let thread = thread::Builder::new().name("iwarp-channel".into());
        match thread.spawn(move || driver.help()) {
            Ok(_) => Ok(()),
            Err(cause) => Err(io_error("starting a channel's thread", cause)),
        }
    }

    /// Makes sure that frames which gather now are flushed soon.
    pub(super) fn rouse_helper(&self, state: &mut State) {
        match &mut state.leader {
            Some(leader) if leader.is_helper => self.wake(leader),
            _ => self.unpark_helper(state),
        }
    }

    pub(super) fn unpark_helper(&self, state: &mut State) {
        if std::mem::take(&mut state.helper_parked) {
            self.bell.notify_one();
        }
    }

    fn help(&self) {
        let mut state = self.state.lock();
        while !state.machine.is_over() {
            let visits = state.visits;
            self.bell.wait_for(&mut state, TICK);
            if state.leader.is_some() {
                self.flush(&mut state);
                state.helper_parked = state.visits == visits;
                self.bell.wait_while(&mut state, |it| it.helper_parked);
                continue;
            }
            // An application that is busy may never wait, and so never take in what has come.
            self.lead(&mut state, true, Some(Duration::ZERO));
            while state.visits == visits && !state.machine.is_over() {
                self.lead(&mut state, true, None);
            }
        }
        drop(state);
        _ = self.connection.close();
    }
}

#[cfg(feature = "tokio")]
impl Driver {
    /// The task leads from now on.
    pub(crate) fn spawn_task(self: &Arc<Self>) {
        /// A runtime that shuts down must not leave the channel's users waiting.
        struct Guard(Arc<Driver>);

        impl Drop for Guard {
            fn drop(&mut self) {
                self.0.with(super::Machine::abort);
            }
        }

        let guard = Guard(self.clone());
        let alarm = self.take_lead(&mut self.state.lock(), true);
        tokio::spawn(async move { guard.0.help_async(alarm).await });
    }

    async fn help_async(&self, mut alarm: Option<std::time::Instant>) -> iwarp::Result<()> {
        loop {
            let next = self.queue.wait_async();
            let completion = match alarm {
                Some(alarm) => tokio::time::timeout_at(alarm.into(), next).await.ok(),
                None => Some(next.await),
            };
            let state = &mut *self.state.lock();
            self.handle(state, completion.transpose()?);
            if state.machine.is_over() {
                break;
            }
            alarm = self.take_lead(state, true);
        }
        self.connection.close_async().await
    }
}
