//! Posting for futures. What finds its queue full waits here, in order, for as long as its future does.

use std::collections::{BTreeMap, VecDeque};

use iwarp_engine::{
    Receive,
    rdmap::{Refusal, Work},
};

use crate::{
    awaited::{Awaited, Key, Route},
    error::Error,
    memory::{Memory, PostError, Posted},
};

/// The two queues wait apart, so that an answer is never held up by a receive.
#[derive(Default)]
pub(crate) struct Backlog {
    work: BTreeMap<Key, WaitingWork>,
    receives: BTreeMap<Key, WaitingReceive>,
}

struct WaitingWork {
    list: VecDeque<Work<Posted>>,
    /// Part of it is posted, so the rest must follow.
    begun: bool,
}

pub(crate) struct WaitingReceive {
    pub(crate) sink: Memory,
    /// The Send of a call, which is posted only behind the receive for its answer.
    pub(crate) request: Option<Work<Posted>>,
}

/// What posting needs of a connection.
pub(crate) trait WorkQueues {
    fn is_full(&self) -> bool;
    fn post(&mut self, work: Work<Posted>) -> Result<(), PostError<Posted>>;
    fn post_receive(&mut self, id: u64, sink: Memory) -> Result<Receive, PostError>;
    fn abort(&mut self);
    fn awaited(&mut self) -> &mut Awaited;
    fn backlog(&mut self) -> &mut Backlog;
}

/// Whether the caller must [change](iwarp_engine::Locked::change) the link, for what came of a post.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub(crate) enum Submitted {
    Quietly,
    Unsettled,
}

#[inline]
pub(crate) fn submit(link: &mut impl WorkQueues, key: Key, work: Work<Posted>) -> Submitted {
    if link.is_full() || !link.backlog().work.is_empty() {
        return submit_list(link, key, [work].into());
    }
    post(link, key, work).map_or(Submitted::Unsettled, |()| Submitted::Quietly)
}

/// Either none of `list` is posted, or all of it is as far as the connection takes it.
pub(crate) fn submit_list(
    link: &mut impl WorkQueues,
    key: Key,
    list: VecDeque<Work<Posted>>,
) -> Submitted {
    let waiting = WaitingWork { list, begun: false };
    if link.backlog().work.is_empty() {
        return post_list(link, key, waiting);
    }
    link.backlog().work.insert(key, waiting);
    Submitted::Quietly
}

#[inline]
pub(crate) fn submit_receive(
    link: &mut impl WorkQueues,
    key: Key,
    receive: WaitingReceive,
) -> Submitted {
    if link.backlog().receives.is_empty() {
        return post_receive(link, key, receive).unwrap_or(Submitted::Quietly);
    }
    link.backlog().receives.insert(key, receive);
    Submitted::Quietly
}

/// Posts what there is now room for, and gives whether that was anything.
#[cold]
pub(crate) fn resume(link: &mut impl WorkQueues) -> bool {
    let mut moved = false;
    while let Some((key, receive)) = link.backlog().receives.pop_first()
        && post_receive(link, key, receive).is_some()
    {
        moved = true;
    }
    while !link.is_full()
        && let Some((key, waiting)) = link.backlog().work.pop_first()
    {
        _ = post_list(link, key, waiting);
        moved = true;
    }
    moved
}

/// Takes out what `key` is waiting to post, and gives whether that was all of it.
pub(crate) fn cancel(link: &mut impl WorkQueues, key: Key) -> bool {
    let Backlog { work, receives } = link.backlog();
    let unbegun = work.get(&key).is_some_and(|waiting| !waiting.begun);
    match (unbegun.then(|| work.remove(&key)), receives.remove(&key)) {
        (None, None) => false,
        cancelled => {
            link.awaited().discard(cancelled);
            true
        }
    }
}

impl Backlog {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.work.is_empty() && self.receives.is_empty()
    }
}

#[inline]
fn post(link: &mut impl WorkQueues, key: Key, work: Work<Posted>) -> Result<(), Error> {
    let is_request = work.id == Route::NOWHERE;
    link.post(work).map_err(|PostError { error, memory }| {
        // Its receive would take the answer to the next call, if there could be one.
        if is_request && !matches!(error, Error::Refused(Refusal::Closed)) {
            tracing::warn!(%error, "the Send of a call was refused, which ends the connection");
            link.abort();
        }
        link.awaited().refuse(key, Err(error.clone()), memory.into_memory());
        error
    })
}

fn post_list(link: &mut impl WorkQueues, key: Key, mut waiting: WaitingWork) -> Submitted {
    while !link.is_full()
        && let Some(work) = waiting.list.pop_front()
    {
        waiting.begun = true;
        if let Err(error) = post(link, key, work) {
            for work in waiting.list {
                link.awaited().refuse(key, Err(error.clone()), work.buffer.into_memory());
            }
            return Submitted::Unsettled;
        }
    }
    if !waiting.list.is_empty() {
        link.backlog().work.insert(key, waiting);
    }
    Submitted::Quietly
}

/// Gives `None` if it has to wait.
#[inline]
fn post_receive(
    link: &mut impl WorkQueues,
    key: Key,
    WaitingReceive { sink, request }: WaitingReceive,
) -> Option<Submitted> {
    let received = match link.post_receive(key.id(), sink) {
        Ok(Receive::Waiting) => Submitted::Quietly,
        Ok(Receive::Due) => Submitted::Unsettled,
        Err(PostError { error: Error::QueueFull, memory: sink }) => {
            link.backlog().receives.insert(key, WaitingReceive { sink, request });
            return None;
        }
        Err(PostError { error, memory }) => {
            link.awaited().discard(request);
            link.awaited().refuse(key, Err(error), memory);
            return Some(Submitted::Unsettled);
        }
    };
    let Some(request) = request else { return Some(received) };
    // Under a key of its own, so that dropping the future can no longer cancel it.
    let key = link.awaited().unused_key();
    Some(submit(link, key, request).max(received))
}
