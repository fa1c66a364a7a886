use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use crate::{
    awaited::{Ended, Held, Key},
    backlog::{self, WorkQueues},
    connection::Connection,
    error::Result,
    waiting::Driver,
};

/// The future of an operation of an [`AsyncConnection`](crate::AsyncConnection).
///
/// The operation was posted by the call that made this, or waits its turn in a full queue. Dropping the
/// future cancels one that still waits. Any other runs on, and keeps its memory until it ends.
#[must_use = "dropping it discards the result, and may cancel the operation"]
pub struct Operation<T> {
    connection: Arc<Connection>,
    stage: Stage,
    finish: fn(Ended) -> T,
}

/// The future of an operation, and something that must last as long as that does: see
/// [`Operation::holding`].
#[must_use = "dropping it discards the result, and may cancel the operation"]
pub struct Holding<T, H: Send + 'static> {
    operation: Operation<T>,
    /// Absent once it is given back.
    held: Option<H>,
}

enum Stage {
    Unpolled(Key),
    Waiting(Key),
    Refused(Box<Ended>),
    Over,
}

impl<T> Operation<T> {
    /// Keeps `value` until the operation has ended, and gives it back with the result. If the future is
    /// dropped, `value` is dropped only when the operation ends, or the connection's last handle goes.
    ///
    /// Give a [call](crate::AsyncConnection::call) the [`Exposed`](crate::Exposed) that its request names.
    /// A timeout then takes nothing from under the peer, and the memory cannot be reused while the peer
    /// may still touch it.
    pub fn holding<H: Send + 'static>(self, value: H) -> Holding<T, H> {
        Holding { operation: self, held: Some(value) }
    }

    #[inline]
    pub(super) fn new(
        connection: &Arc<Connection>,
        posted: Result<Key, Box<Ended>>,
        finish: fn(Ended) -> T,
    ) -> Self {
        let stage = posted.map_or_else(Stage::Refused, Stage::Unpolled);
        Self { connection: connection.clone(), stage, finish }
    }

    #[inline]
    fn poll_ended(&mut self, waker: &Waker) -> Poll<Ended> {
        // A waker is cloned outside the lock, and only if it is likely to be needed.
        let (key, clone) = match mem::replace(&mut self.stage, Stage::Over) {
            Stage::Unpolled(key) => (key, Some(waker.clone())),
            Stage::Waiting(key) => (key, None),
            Stage::Refused(ended) => return Poll::Ready(*ended),
            Stage::Over => panic!("an operation was polled after its end"),
        };
        self.stage = Stage::Waiting(key);
        let ended = ready!(self.wait(key, waker, clone));
        self.stage = Stage::Over;
        Poll::Ready(ended)
    }

    #[inline]
    fn wait(&self, key: Key, waker: &Waker, clone: Option<Waker>) -> Poll<Ended> {
        let handle = self.connection.handle();
        let mut locked = match handle.lock() {
            Ok(locked) => locked,
            Err(error) => return Poll::Ready(Ended::of(Err(error))),
        };
        let awaited = locked.awaited();
        if let Some(ended) = awaited.take(key) {
            drop(locked);
            return Poll::Ready(ended);
        }
        let replaced = match clone {
            Some(clone) => awaited.register(key, clone),
            None if awaited.will_wake(key, waker) => None,
            None => {
                drop(locked);
                return self.wait(key, waker, Some(waker.clone()));
            }
        };
        let ends_burst = !awaited.expects_tasks() && locked.is_gathering();
        drop(locked);
        drop(replaced);
        // With no task to drive the shard, the last of those that were woken together sends for them all.
        match handle.queue().0.waiting.driver() {
            Ok(Driver::Worker) if ends_burst => self.connection.flush(),
            Ok(_) => {}
            // Nothing else would ever end the operation.
            Err(error) => {
                tracing::error!(%error, "nothing can drive the connection");
                self.connection.abort();
            }
        }
        Poll::Pending
    }

    #[cold]
    fn abandon(&mut self, mut held: Option<Held>) {
        if let Stage::Unpolled(key) | Stage::Waiting(key) =
            mem::replace(&mut self.stage, Stage::Over)
        {
            _ = self.connection.handle().change(|link, _| {
                let cancelled = !link.awaited().has_ended(key) && backlog::cancel(link, key);
                link.awaited().abandon(key, cancelled, held.take());
            });
        }
    }
}

impl<T> Future for Operation<T> {
    type Output = T;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // A task whose operations all end at once must still let its neighbours run.
        #[cfg(feature = "tokio")]
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let ended = ready!(self.poll_ended(cx.waker()));
        #[cfg(feature = "tokio")]
        budget.made_progress();
        Poll::Ready((self.finish)(ended))
    }
}

impl<T, H: Send + 'static> Future for Holding<T, H> {
    type Output = (T, H);

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<(T, H)> {
        let result = ready!(Pin::new(&mut self.operation).poll(cx));
        Poll::Ready((result, self.held.take().expect("an operation ends once")))
    }
}

/// What it holds is never pinned.
impl<T, H: Send + 'static> Unpin for Holding<T, H> {}

impl<T> Drop for Operation<T> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Over) {
            self.abandon(None);
        }
    }
}

impl<T, H: Send + 'static> Drop for Holding<T, H> {
    #[inline]
    fn drop(&mut self) {
        if let Some(held) = self.held.take() {
            self.operation.abandon(Some(Box::new(held)));
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.connection.id()).finish()
    }
}

impl<T, H: Send + 'static> fmt::Debug for Holding<T, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Holding").field(&self.operation).finish()
    }
}
