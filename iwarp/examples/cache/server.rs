//! The values, in one arena, and a task for each connection.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, ErrorKind},
    pin::pin,
    sync::Arc,
};

use futures::{FutureExt, future::BoxFuture};
use iwarp::{
    Arena, AsyncConnection, Buffer, CompletionQueue, Incoming, Listener, Operation, Pool,
    PostError, SharedBuffer, Work,
};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};

use super::wire::{ANSWER_LEN, DEPTH, MAX_INLINE, MISSING, NO_ROOM, Request};

struct Store {
    arena: Arena,
    values: Mutex<HashMap<u64, SharedBuffer>>,
}

/// Serves until the sender of `stop` is dropped. Then it answers the requests in hand, and closes.
pub(crate) async fn serve(
    listener: Listener,
    arena: Arena,
    mut stop: watch::Receiver<()>,
) -> io::Result<()> {
    let (queue, mut sessions) = (CompletionQueue::new()?, JoinSet::<io::Result<()>>::new());
    let store = Arc::new(Store { arena, values: Mutex::default() });
    loop {
        tokio::select! {
            biased;
            _ = stop.changed() => break,
            Some(ended) = sessions.join_next() => ended?.unwrap_or_else(|error| eprintln!("a client: {error}")),
            incoming = listener.accept_async() => {
                sessions.spawn(session(incoming?, queue.clone(), store.clone(), stop.clone()));
            }
        }
    }
    drop(listener);
    sessions.join_all().await;
    Ok(())
}

async fn session(
    incoming: Incoming,
    queue: CompletionQueue,
    store: Arc<Store>,
    mut stop: watch::Receiver<()>,
) -> io::Result<()> {
    let accepting = incoming.prepare(&queue)?;
    let (connection, store, headers) =
        (&accepting.to_async(), &*store, &Pool::new(DEPTH, ANSWER_LEN));
    let receives = (0..DEPTH).map(|_| Some(connection.receive(store.request_buffer()?)));
    let mut receives = receives.collect::<Option<VecDeque<_>>>().ok_or(ErrorKind::OutOfMemory)?;
    accepting.accept(&[])?;
    // Many values may be on their way at once, but requests take effect, and are answered, in order.
    let (mut jobs, mut answers) = (VecDeque::<Posted<Job>>::new(), VecDeque::<Posted<()>>::new());
    let (mut stopped, mut open) = (pin!(stop.changed()), true);
    loop {
        tokio::select! {
            biased;
            Some(job) = oldest(&mut jobs), if answers.len() < DEPTH => {
                answers.push_back(store.answer(connection, headers, job?));
            }
            Some(received) = oldest(&mut receives), if open && jobs.len() < DEPTH => match received? {
                (None, _) => open = false,
                (Some(_), message) => {
                    let (job, next) = store.open(message)?;
                    receives.push_back(connection.receive(next));
                    jobs.push_back(store.fetch(connection, job));
                }
            },
            Some(sent) = oldest(&mut answers) => sent?,
            _ = &mut stopped, if open => open = false,
            else => return Ok(connection.close_async().await?),
        }
    }
}

/// Operations end in the order of their posts, so only the oldest need be waited for.
async fn oldest<F: Future + Unpin>(queue: &mut VecDeque<F>) -> Option<F::Output> {
    let output = queue.front_mut()?.await;
    queue.pop_front().map(|_| output)
}

/// A request, and the value of a put for which there was room.
type Job = (Request, Option<Buffer>);
type Posted<T> = BoxFuture<'static, io::Result<T>>;

impl Store {
    fn request_buffer(&self) -> Option<Buffer> {
        self.arena.take_dirty(Request::LEN + MAX_INLINE)
    }

    /// Also gives a buffer for another request. An inline value stays where it has landed.
    fn open(&self, mut message: Buffer) -> io::Result<(Job, Buffer)> {
        let request = Request::parse(&message)?;
        Ok(match (request.is_put && request.is_inline()).then(|| self.request_buffer()).flatten() {
            Some(next) => ((request, Some(message.split_off(Request::LEN))), next),
            None => ((request, None), message),
        })
    }

    /// Like `answer`, this is not `async`: it acts and posts as it is called.
    fn fetch(&self, connection: &AsyncConnection, (request, inline): Job) -> Posted<Job> {
        let len = usize::try_from(request.memory.len)
            .ok()
            .filter(|_| request.is_put && !request.is_inline());
        let read =
            len.and_then(|len| Some(connection.read(self.arena.take_dirty(len)?, request.memory)));
        Box::pin(async move {
            Ok((request, if let Some(read) = read { Some(read.await?) } else { inline }))
        })
    }

    fn answer(
        &self,
        connection: &AsyncConnection,
        headers: &Pool,
        (request, value): Job,
    ) -> Posted<()> {
        let (status, found) = match (request.is_put, value) {
            (true, None) => (NO_ROOM, None),
            (true, Some(value)) => {
                (0, self.values.lock().insert(request.key, value.freeze()).and(None))
            }
            (false, _) => self
                .values
                .lock()
                .get(&request.key)
                .map_or((MISSING, None), |it| (it.len() as u64, Some(it.clone()))),
        };
        let header = status.to_be_bytes();
        match found.filter(|_| status <= request.memory.len) {
            None => done(connection.send(&header)),
            Some(value) if request.is_inline() => {
                let mut first =
                    headers.take_dirty().expect("there is one for each answer in flight");
                first.assign(&header);
                done(connection.send(vec![first.freeze(), value]))
            }
            Some(value) => done(
                connection
                    .post_all([Work::write(0, value, request.memory), Work::send(0, &header)]),
            ),
        }
    }
}

fn done<M: 'static>(operation: Operation<Result<M, PostError<M>>>) -> Posted<()> {
    Box::pin(operation.map(|result| Ok(result.map(drop)?)))
}
