//! Turning what a back end has finished into completions.

use std::mem;

use iwarp_engine::{
    self as engine, Queue,
    rdmap::{self, Kind},
};

use crate::{
    awaited::{Awaited, Route},
    completion::{Completion, ConnectionId, Outcome},
    error::{Error, Result},
    memory::{Memory, Posted},
};

pub(crate) type Context<'a> = engine::Context<'a, Completion, Memory>;
pub(crate) type Completions<'a> = engine::Completions<'a, Completion, Memory>;

/// Makes one connection's completions, and keeps its copies of borrowed payloads for reuse.
pub(crate) struct Reporter {
    pub(crate) id: ConnectionId,
    /// A receive has taken a message.
    pub(crate) has_delivered: bool,
    /// Present once the connection has futures, whose results go there instead.
    pub(crate) awaited: Option<Box<Awaited>>,
    spares: Vec<Vec<u8>>,
}

impl Reporter {
    pub(crate) fn new(id: ConnectionId) -> Self {
        Self { id, has_delivered: false, awaited: None, spares: Vec::new() }
    }

    #[inline]
    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Posted {
        let mut copy = self.spares.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(bytes);
        Posted::Copied(copy)
    }

    /// Ends an operation that a back end has finished. Flushed work carries `error`.
    #[inline(always)]
    pub(crate) fn report(
        &mut self,
        out: &mut Completions<'_>,
        done: rdmap::Completion<&mut Posted>,
        error: Option<&Error>,
    ) {
        let reported = done.signalled || done.outcome == rdmap::Outcome::Flushed;
        self.complete(
            out,
            (done.id, done.kind, reported),
            done.buffer,
            #[inline(always)]
            || match done.outcome {
                rdmap::Outcome::Done => Ok(Outcome::Done),
                rdmap::Outcome::Fetched(value) => Ok(Outcome::Fetched(value)),
                rdmap::Outcome::Received(received) => Ok(Outcome::Received(received)),
                rdmap::Outcome::Closed => Ok(Outcome::Closed),
                rdmap::Outcome::Flushed => Err(error.cloned().unwrap_or(Error::Aborted)),
            },
        );
    }

    /// Ends an operation, and takes its memory. All are `reported` but the successes of unsignalled work.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        out: &mut Completions<'_>,
        (id, kind, reported): (u64, Kind, bool),
        posted: &mut Posted,
        result: impl FnOnce() -> Result<Outcome>,
    ) {
        if let Posted::Copied(copy) = posted {
            self.spares.push(mem::take(copy));
            *posted = Posted::default();
        }
        let Posted::Owned(memory) = posted else { return };
        if let Memory::Staged(_) = memory {
            return self.complete_staged(out, (id, kind, reported), mem::take(memory), result());
        }
        self.deliver(out, (id, kind, reported), memory, result);
    }

    /// A region gets its bytes, unless the operation failed or its future was dropped.
    #[cold]
    fn complete_staged(
        &mut self,
        out: &mut Completions<'_>,
        operation @ (id, ..): (u64, Kind, bool),
        memory: Memory,
        result: Result<Outcome>,
    ) {
        let dropped = self
            .awaited
            .as_ref()
            .zip(Route::of(id))
            .is_some_and(|(it, route)| it.is_dropped(route));
        match (&memory, &result) {
            (Memory::Staged(staged), Ok(Outcome::Done)) if !dropped => staged.deliver(usize::MAX),
            (Memory::Staged(staged), Ok(Outcome::Received(it))) => staged.deliver(it.len as usize),
            _ => {}
        }
        out.release(memory);
        self.deliver(out, operation, &mut Memory::None, || result);
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        out: &mut Completions<'_>,
        (id, kind, reported): (u64, Kind, bool),
        memory: &mut Memory,
        result: impl FnOnce() -> Result<Outcome>,
    ) {
        let route = self.awaited.as_ref().and_then(|_| Route::of(id));
        if !reported || route == Some(Route::Nowhere) {
            // A pool's buffer must be back before any later completion can be seen.
            return if !memory.is_pooled() {
                out.release(mem::take(memory))
            } else {
                *memory = Memory::None
            };
        }
        if let Some(route) = route {
            return self.complete_future(route, kind, mem::take(memory), result());
        }
        out.push_with(
            Queue::Send,
            Completion::BLANK,
            #[inline(always)]
            |slot| {
                (slot.id, slot.connection, slot.kind) = (id, self.id, kind);
                // What is replaced owns nothing, which the compiler cannot always see.
                mem::forget(mem::replace(&mut slot.result, result()));
                mem::forget(mem::replace(&mut slot.memory, mem::take(memory)));
                if kind == Kind::Receive {
                    let received = slot.received();
                    self.has_delivered |= received.is_some();
                    slot.memory.set_len(received.map_or(0, |it| it.len as usize));
                }
            },
        );
    }

    /// Completes an operation that did not run, or a watch.
    #[cold]
    pub(crate) fn give_back(
        &mut self,
        cx: &mut Context<'_>,
        (id, kind): (u64, Kind),
        mut posted: Posted,
        result: Result<Outcome>,
    ) {
        cx.complete(|out| self.complete(out, (id, kind, true), &mut posted, || result));
    }

    /// Leaves the wakers and destructors of futures for when the lock is released.
    #[inline]
    pub(crate) fn hand_over(&mut self, cx: &mut Context<'_>) {
        let Some(awaited) = &mut self.awaited else { return };
        if !awaited.garbage.is_empty() {
            let garbage = mem::take(&mut awaited.garbage);
            cx.io.defer(move || drop(garbage));
        }
        cx.complete(|out| awaited.wakers.drain(..).for_each(|waker| out.wake(waker)));
    }

    pub(crate) fn trim(&mut self) {
        self.spares = Vec::new();
        self.awaited.as_deref_mut().map(Awaited::trim);
    }

    #[inline(never)]
    fn complete_future(
        &mut self,
        route: Route,
        kind: Kind,
        mut memory: Memory,
        result: Result<Outcome>,
    ) {
        if kind == Kind::Receive {
            let len = if let Ok(Outcome::Received(it)) = result { Some(it.len) } else { None };
            self.has_delivered |= len.is_some();
            memory.set_len(len.unwrap_or(0) as usize);
        }
        self.awaited.get_or_insert_default().complete(route, result, memory);
    }
}
