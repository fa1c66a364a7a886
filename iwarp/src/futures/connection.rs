use std::{ops::Deref, sync::Arc};

use iwarp_engine::{
    Locked, Post,
    rdmap::{self, Received, Refusal, Wait, wire::Atomic},
};

use super::operation::{Holding, Operation};
use crate::{
    awaited::{Ended, Key, List, Route},
    backlog::{self, Submitted, WaitingReceive, WorkQueues},
    completion::Outcome,
    connection::Connection,
    error::{Error, Result},
    exposed::Exposed,
    link::Link,
    memory::{Buffer, Exposable, Memory, Payload, PostError, Posted, RemoteBuffer, Sink},
    work::Work,
};

/// A connection on which each operation is a future of its own result and memory. Clones are handles to
/// the same one, for any tasks on any executor.
///
/// **The call posts the operation**, not the first poll, so operations run in the order of the calls. One
/// that finds its queue full waits for room. Those of tasks that were woken together share a system call.
/// Nothing reaches the [`CompletionQueue`](crate::CompletionQueue), and nobody need wait there.
///
/// Any future may be dropped, by a timeout for instance. That never harms the connection, and an operation
/// that runs on keeps its memory until it ends.
///
/// ```
/// use iwarp::{AsyncConnection, Buffer, RemoteBuffer, Result};
///
/// async fn copy(connection: AsyncConnection, from: RemoteBuffer, to: RemoteBuffer) -> Result<()> {
///     let block = connection.read(Buffer::zeroed(4096), from).await?;
///     connection.write_confirmed(block, to).await?;
///     Ok(())
/// }
/// ```
///
/// It derefs to the [`Connection`], for all but posting. Work that is posted there still completes on the
/// queue, but must not have an id whose top 16 bits are `0xfffe`: futures use those.
#[derive(Clone, Debug)]
pub struct AsyncConnection(Arc<Connection>);

impl Connection {
    /// A handle on which each operation is a future. The connection stays open until this, every such
    /// handle and all their futures are dropped.
    ///
    /// A responder calls it on its [`Accepting`](crate::Accepting), to post receives before the Reply.
    pub fn to_async(&self) -> AsyncConnection {
        _ = self.handle().lock().map(|mut link| _ = link.awaited());
        AsyncConnection(Arc::new(self.share()))
    }
}

impl AsyncConnection {
    /// Posts a receive. Gives the message, or `None` and an empty buffer once the peer has closed cleanly.
    ///
    /// Dropping the future loses no message, which goes to the next future of a receive. That one then gets
    /// the buffer which the message is in, and its own is used later or dropped.
    pub fn receive(&self, sink: Buffer) -> Operation<Result<Message, PostError<Buffer>>> {
        let posted = self.submit(
            room(sink),
            |sink| sink,
            |link, sink| {
                let (key, posts) = link.awaited().add_receiver();
                if !posts {
                    link.awaited().discard(sink);
                    return (key, Submitted::Unsettled, None);
                }
                (
                    key,
                    backlog::submit_receive(link, key, WaitingReceive { sink, request: None }),
                    None,
                )
            },
        );
        Operation::new(&self.0, posted, |ended| {
            let (outcome, buffer) = with_buffer(ended)?;
            Ok((if let Outcome::Received(it) = outcome { Some(it) } else { None }, buffer))
        })
    }

    /// Posts a receive into `answer` and then a Send of `request`, with no other task's in between. Gives
    /// the message that fills `answer`.
    ///
    /// If the peer answers each request with one Send, **in the order of the requests**, any number of tasks
    /// can call at once. No more calls are outstanding than the receive queue
    /// [is deep](crate::Config::queue_depths), so make that the number of receives which the peer keeps posted.
    /// A further call waits, and later work that needs no receive may overtake it.
    ///
    /// A call whose future is dropped still takes its own answer, and discards it. See
    /// [`holding`](Operation::holding) for memory that the request names.
    pub fn call<'a>(
        &self,
        request: impl Into<Payload<'a>>,
        answer: Buffer,
    ) -> Operation<Result<Buffer, PostError<Buffer>>> {
        let request = request.into();
        let flaw = (request.len() > u32::MAX as usize).then_some(Refusal::TooLong.into());
        let posted = match (flaw, Work::send(Route::NOWHERE, request).check()) {
            (Some(error), _) | (_, Err(PostError { error, .. })) => {
                Err(refused(PostError { error, memory: Memory::Buffer(answer) }))
            }
            (None, Ok(request)) => self.submit(
                (room(answer), request),
                |(sink, _)| sink,
                |link, (sink, request)| {
                    let key = link.awaited().add(1, false);
                    let request = Some(own(link, request, Route::NOWHERE));
                    let submitted =
                        backlog::submit_receive(link, key, WaitingReceive { sink, request });
                    (key, submitted, Some(Post::Awaited))
                },
            ),
        };
        Operation::new(&self.0, posted, |ended| match with_buffer(ended)? {
            (Outcome::Closed, memory) => {
                Err(PostError { error: Error::Cut(Wait::Message), memory })
            }
            (_, answer) => Ok(answer),
        })
    }

    /// Posts a [Send](Work::send). Its end frees the memory, and does not prove delivery.
    pub fn send<'a>(
        &self,
        payload: impl Into<Payload<'a>>,
    ) -> Operation<Result<Memory, PostError>> {
        self.one(Work::send(0, payload), |ended| Ok(with_memory(ended)?.1))
    }

    /// Posts a [Write](Work::write). Its end frees the memory, and does not prove delivery.
    pub fn write<'a>(
        &self,
        payload: impl Into<Payload<'a>>,
        to: RemoteBuffer,
    ) -> Operation<Result<Memory, PostError>> {
        self.one(Work::write(0, payload, to), |ended| Ok(with_memory(ended)?.1))
    }

    /// Posts a Write, and ends when the peer's stack has placed it.
    ///
    /// It is followed by a [`Work::confirm`], which siw mishandles while it is sending. Where the peer may be
    /// siw, [post](Self::post_all) the Write with a Read of one byte instead.
    pub fn write_confirmed<'a>(
        &self,
        payload: impl Into<Payload<'a>>,
        to: RemoteBuffer,
    ) -> Operation<Result<Memory, PostError>> {
        self.list([Work::write(0, payload, to), Work::confirm(0)], |ended| {
            let first = |list: Vec<_>| list.into_iter().next().unwrap_or_default();
            with_list(ended).map(first).map_err(|failed| failed.map(first))
        })
    }

    /// Posts a [Read](Work::read) of as many bytes as `sink` is long.
    pub fn read(
        &self,
        sink: Buffer,
        from: RemoteBuffer,
    ) -> Operation<Result<Buffer, PostError<Buffer>>> {
        self.one(Work::read(0, sink, from), |ended| Ok(with_buffer(ended)?.1))
    }

    /// Posts a [Read into exposed memory](Work::read_into), which it holds until the Read has ended.
    pub fn read_into<M: Exposable + Send + 'static>(
        &self,
        sink: Exposed<M>,
        offset: u64,
        from: RemoteBuffer,
    ) -> Holding<Result<()>, Exposed<M>> {
        let posted = self.submit_one(Work::read_into(0, &sink, offset, from).check());
        Operation::new(&self.0, posted, |ended| ended.result.map(drop)).holding(sink)
    }

    /// Posts an [atomic](Work::atomic), and gives the value before it.
    pub fn atomic(&self, target: RemoteBuffer, atomic: Atomic) -> Operation<Result<u64>> {
        self.one(Work::atomic(0, target, atomic), |ended| match ended.result? {
            Outcome::Fetched(value) => Ok(value),
            _ => Err(Error::Invalid("other work was posted with an id that futures use")),
        })
    }

    /// Posts any operation of the send queue, but a [Read into exposed memory](Self::read_into). Its id is
    /// ignored, and it is always signalled.
    pub fn post(&self, work: Work<'_>) -> Operation<Result<(Outcome, Memory), PostError>> {
        self.one(work, with_memory)
    }

    /// Posts a list as [`post`](Self::post) would, with no other task's work in between, and gives the memory
    /// of each. Dropping the future cancels all of it or none.
    ///
    /// # Errors
    ///
    /// The first failure. Nothing is posted behind work that is refused.
    pub fn post_all<'a>(
        &self,
        list: impl IntoIterator<Item = Work<'a>>,
    ) -> Operation<Result<Vec<Memory>, PostError<Vec<Memory>>>> {
        self.list(list, with_list)
    }

    #[inline]
    fn one<T>(&self, work: Work<'_>, finish: fn(Ended) -> T) -> Operation<T> {
        Operation::new(&self.0, self.submit_one(check(work)), finish)
    }

    #[inline]
    fn submit_one(&self, work: Result<Checked<'_>, PostError>) -> Result<Key, Box<Ended>> {
        self.submit(work.map_err(refused)?, into_memory, |link, work| {
            let key = link.awaited().add(1, false);
            let work = own(link, work, key.id());
            (key, backlog::submit(link, key, work), Some(Post::Awaited))
        })
    }

    fn list<'a, T>(
        &self,
        list: impl IntoIterator<Item = Work<'a>>,
        finish: fn(Ended) -> T,
    ) -> Operation<T> {
        // Before the lock, since the iterator is the application's code.
        let list: Vec<_> = list.into_iter().map(check).collect();
        let flaw = list.iter().find_map(|work| Some(work.as_ref().err()?.error.clone()));
        let posted = match flaw.map_or_else(|| self.0.handle().lock(), Err) {
            Ok(mut link) => {
                let key = link.awaited().add(list.len(), true);
                let list = list.into_iter().flatten().map(|work| own(&mut link, work, key.id()));
                let list = list.collect();
                let submitted = backlog::submit_list(&mut *link, key, list);
                follow_up(link, submitted, Some(Post::Awaited));
                Ok(key)
            }
            Err(error) => {
                let refused =
                    list.into_iter().map(|it| it.map_or_else(|it| it.memory, into_memory));
                let list = List { posted: Vec::new(), refused: refused.collect() };
                Err(Box::new(Ended { list: Some(Box::new(list)), ..Ended::of(Err(error)) }))
            }
        };
        Operation::new(&self.0, posted, finish)
    }

    /// Has `post` add a future under the lock. In a forked child, gives the `memory` of `what` back.
    #[inline(always)]
    fn submit<W>(
        &self,
        what: W,
        memory: impl FnOnce(W) -> Memory,
        post: impl FnOnce(&mut Link, W) -> (Key, Submitted, Option<Post>),
    ) -> Result<Key, Box<Ended>> {
        let mut link = match self.0.handle().lock() {
            Ok(link) => link,
            Err(error) => return Err(refused(PostError { error, memory: memory(what) })),
        };
        let (key, submitted, post) = post(&mut link, what);
        follow_up(link, submitted, post);
        Ok(key)
    }
}

impl From<Connection> for AsyncConnection {
    fn from(connection: Connection) -> Self {
        connection.to_async()
    }
}

impl Deref for AsyncConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

type Message = (Option<Received>, Buffer);

/// Work that has no flaw, and the borrowed payload that must yet be copied into it.
type Checked<'a> = (rdmap::Work<Posted>, &'a [u8]);

#[inline]
fn check(work: Work<'_>) -> Result<Checked<'_>, PostError> {
    let checked = work.check()?;
    match checked.0.operation {
        rdmap::Operation::ReadInto { .. } => Err(PostError {
            error: Error::Invalid("use `read_into`, which holds the sink until the Read has ended"),
            memory: Memory::None,
        }),
        _ => Ok(checked),
    }
}

#[inline(always)]
fn own(link: &mut Link, (mut work, borrowed): Checked<'_>, id: u64) -> rdmap::Work<Posted> {
    if !borrowed.is_empty() {
        work.buffer = link.reporter.copy(borrowed);
    }
    (work.id, work.signalled) = (id, true);
    work
}

#[inline(always)]
fn follow_up(mut link: Locked<'_, Link>, submitted: Submitted, post: Option<Post>) {
    if submitted == Submitted::Unsettled {
        link.change(|_, _| {});
    }
    if let Some(post) = post {
        link.posted(post);
    }
}

#[inline]
fn room(sink: Buffer) -> Memory {
    Sink::from(sink).into_receive().unwrap_or_else(|flawless| flawless.memory)
}

fn into_memory((work, _): Checked<'_>) -> Memory {
    work.buffer.into_memory()
}

#[cold]
fn refused(PostError { error, memory }: PostError) -> Box<Ended> {
    Box::new(Ended { memory, ..Ended::of(Err(error)) })
}

#[inline]
fn with_memory(Ended { result, memory, .. }: Ended) -> Result<(Outcome, Memory), PostError> {
    match result {
        Ok(outcome) => Ok((outcome, memory)),
        Err(error) => Err(PostError { error, memory }),
    }
}

/// A forked child gets an empty buffer for one that is its parent's.
#[inline]
fn with_buffer(ended: Ended) -> Result<(Outcome, Buffer), PostError<Buffer>> {
    let buffer = |memory: Memory| memory.into_buffer().unwrap_or_else(|| Buffer::zeroed(0));
    with_memory(ended).map(|(outcome, it)| (outcome, buffer(it))).map_err(|it| it.map(buffer))
}

fn with_list(Ended { result, list, .. }: Ended) -> Result<Vec<Memory>, PostError<Vec<Memory>>> {
    let List { posted: mut memory, refused } = *list.unwrap_or_default();
    memory.extend(refused);
    match result {
        Ok(_) => Ok(memory),
        Err(error) => Err(PostError { error, memory }),
    }
}
