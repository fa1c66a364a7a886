//! What the engine asks of a back end, for each connection.

use std::{net::SocketAddr, time::Instant};

use iwarp_rdmap as rdmap;
use mio::Token;

use crate::{
    Access, Capabilities, ConnectionId, Counters, Error, Frame, Kind, Memory, Negotiated, Outcome,
    PostError, RemoteBuffer, Result, Stag, State, completion::Completions, memory::Region,
    reactor::Io, tcp,
};

/// One connection of one back end. No method blocks.
pub(crate) trait Link: Send {
    /// Takes the next step of startup.
    fn start(&mut self, step: Step<'_>, cx: &mut Context<'_>) -> Result<()>;

    /// Queues `work`. It need not leave before [`flush`](Self::flush).
    fn post(&mut self, work: rdmap::Work<Memory>) -> Result<(), PostError>;

    /// Posts `work` and flushes. Gives whether that may have changed the status or completed anything.
    fn post_now(
        &mut self,
        work: rdmap::Work<Memory>,
        cx: &mut Context<'_>,
    ) -> Result<bool, PostError> {
        self.post(work)?;
        self.flush(cx);
        Ok(true)
    }

    /// Whether [`post`](Self::post) has no room, and a flush might make some.
    fn is_full(&self) -> bool {
        false
    }

    /// Queues a receive. Gives whether input was waiting for it.
    fn post_receive(&mut self, id: u64, memory: Memory) -> Result<bool, PostError>;

    fn expose(
        &mut self,
        region: Region,
        access: Access,
        base: Option<u64>,
    ) -> Result<RemoteBuffer, PostError<Region>>;

    fn revoke(&mut self, stag: Stag) -> Option<Region>;

    fn read_at(&mut self, stag: Stag, offset: usize, out: &mut [u8]) -> Result<()>;

    fn write_at(&mut self, stag: Stag, offset: usize, bytes: &[u8]) -> Result<()>;

    fn watch(&mut self, stag: Stag, id: u64) -> Result<()>;

    fn set_read_limits(&mut self, ird: u16, ord: u16) -> Result<()>;

    /// Begins a graceful close.
    fn close(&mut self);

    fn abort(&mut self);

    /// Notes an event for this link's token.
    fn handle_event(&mut self, event: &mio::event::Event);

    /// Prepares to look for input without having been told of any. Gives whether that alone can
    /// find all there is to do.
    fn probe(&mut self) -> bool;

    /// Takes a device's completions for an application that is spinning. Gives whether that was all
    /// that a turn would have done, and the status stands.
    fn skim(&mut self, _: &mut Context<'_>) -> bool {
        false
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Context<'_>);

    /// Takes a bounded amount of input.
    fn receive(&mut self, cx: &mut Context<'_>);

    /// Sends a bounded amount.
    fn flush(&mut self, cx: &mut Context<'_>);

    /// Like [`flush`](Self::flush), for posts that were gathered. More are likely to follow at once,
    /// so the link may hold the end back for them, if it says that it is busy.
    fn flush_gathered(&mut self, cx: &mut Context<'_>) {
        self.flush(cx);
    }

    /// Hands over what has completed, and says where things stand. Called after every change.
    fn settle(&mut self, cx: &mut Context<'_>) -> Status;

    /// Why the connection failed, once `settle` has said that it did.
    fn error(&self) -> Option<Error>;

    fn details(&self) -> Details<'_>;

    /// Whether TCP is known to hold bytes that the peer has not acknowledged.
    fn is_delivering(&self) -> bool {
        false
    }

    /// Frees the room in queues that nothing is using.
    fn trim(&mut self) {}

    /// Whether a device does the work, so that looking for completions takes no system call.
    fn is_offloaded(&self) -> bool {
        false
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::TCP
    }

    /// Empties an idle, offloaded link that a TCP one is about to replace.
    fn surrender(&mut self) -> Belongings {
        Belongings::default()
    }
}

/// What the application has given a link.
#[derive(Default)]
pub(crate) struct Belongings {
    pub(crate) work: Vec<rdmap::Work<Memory>>,
    pub(crate) receives: Vec<(u64, Memory)>,
    pub(crate) regions: Vec<(RemoteBuffer, Region, Access)>,
}

/// A step of startup that the application takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step<'a> {
    Connect { private_data: &'a [u8], pause: bool },
    Confirm,
    Accept { private_data: &'a [u8] },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub(crate) state: State,
    /// There is more to do without any event.
    pub(crate) busy: bool,
    /// Input waits for a receive.
    pub(crate) starved: bool,
    /// The link holds no socket or device resource that needs driving.
    pub(crate) finished: bool,
    pub(crate) deadline: Option<Instant>,
}

pub(crate) struct Details<'a> {
    pub(crate) local: Option<SocketAddr>,
    pub(crate) peer: SocketAddr,
    pub(crate) peer_frame: Option<&'a Frame>,
    pub(crate) negotiated: Option<Negotiated>,
    pub(crate) counters: Counters,
}

/// What the engine lends to the link that it is driving.
pub(crate) struct Context<'a> {
    pub(crate) io: &'a mut Io,
    pub(crate) token: Token,
    pub(crate) id: ConnectionId,
    pub(crate) completions: &'a mut Completions,
    pub(crate) tcp: &'a mut tcp::Workspace,
}

impl Context<'_> {
    /// Ends an operation of this link's, and takes its `memory` if it is to be `reported`. All are
    /// but the successes of unsignalled work.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        (id, kind, reported): (u64, Kind, bool),
        memory: &mut Memory,
        result: impl FnOnce() -> Result<Outcome>,
    ) {
        match reported {
            true => self.completions.push((id, self.id, kind), memory, result),
            false => self.completions.reclaim(memory),
        }
    }

    /// Hands back an operation of this link's that did not run.
    #[cold]
    pub(crate) fn give_back(
        &mut self,
        id: u64,
        kind: Kind,
        mut memory: Memory,
        result: Result<Outcome>,
    ) {
        self.complete((id, kind, true), &mut memory, || result);
    }
}

/// The bits of a token that are its link's key. A link with several descriptors tells them apart by
/// the others.
pub(crate) const KEY_BITS: usize = usize::MAX >> 4;

/// The key of the tokens that belong to a device, and to no one link.
pub(crate) const DEVICE_KEY: usize = KEY_BITS - 2;

/// Checks that a connection with `posted` receives may post one more. Its `depth` is zero if it
/// draws on a shared queue.
#[inline]
pub(crate) fn check_receives(posted: usize, depth: usize) -> Result<()> {
    match depth {
        _ if posted < depth => Ok(()),
        0 => Err(Error::Invalid("this connection has no receive queue of its own")),
        _ => Err(Error::QueueFull),
    }
}
