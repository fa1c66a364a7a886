//! One connection for any number of tasks, made again whenever it ends.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

use iwarp::{
    Access, Arena, AsyncConnection, Buffer, CompletionQueue, Config, Connection, RemoteBuffer,
    SharedBuffer,
};
use tokio::{sync::watch, time};

use super::wire::{ANSWER_LEN, DEPTH, MAX_INLINE, MISSING, NO_ROOM, Request, number};

#[derive(Clone)]
pub(crate) struct Client {
    connection: watch::Receiver<Option<AsyncConnection>>,
    arena: Arena,
    timeout: Duration,
}

impl Client {
    pub(crate) fn new(
        server: SocketAddr,
        queue: &CompletionQueue,
        arena: &Arena,
        timeout: Duration,
    ) -> Self {
        let ((current, connection), queue) = (watch::channel(None), queue.clone());
        tokio::spawn(async move {
            tokio::select! { biased; () = current.closed() => {}, () = stay_connected(server, &queue, &current) => {} }
        });
        Self { connection, arena: arena.clone(), timeout }
    }

    /// One that times out may still take effect, but before any that is made after it on that connection.
    pub(crate) async fn put(&self, key: u64, value: SharedBuffer) -> io::Result<()> {
        let put = async {
            let (connection, mut answer) =
                (self.connection().await?, self.take(ANSWER_LEN + Request::LEN)?);
            let request = Request { is_put: true, key, memory: inline(value.len()) };
            let answer = if request.is_inline() {
                let mut header = answer.split_off(ANSWER_LEN);
                header.assign(&request.emit());
                connection.call(vec![header.freeze(), value], answer).await?
            } else {
                let value = connection.expose(value, Access::READ)?;
                let request = Request { memory: value.remote(), ..request };
                connection.call(&request.emit(), answer).holding(value).await.0?
            };
            if number(&answer)? == NO_ROOM { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
        };
        time::timeout(self.timeout, put).await?
    }

    /// The value, if it is no longer than `limit`, in a range of the arena.
    pub(crate) async fn get(&self, key: u64, limit: usize) -> io::Result<Option<Buffer>> {
        let get = async {
            let (connection, mut answer) =
                (self.connection().await?, self.take(ANSWER_LEN + limit)?);
            let request = Request { is_put: false, key, memory: inline(limit) };
            let mut value;
            if limit <= MAX_INLINE {
                answer = connection.call(&request.emit(), answer).await?;
                value = answer.split_off(ANSWER_LEN);
            } else {
                let room = connection.expose(answer.split_off(ANSWER_LEN), Access::WRITE)?;
                let request = Request { memory: room.remote(), ..request };
                // After a timeout, the range stays out of the arena until the server has answered.
                let (result, room) = connection.call(&request.emit(), answer).holding(room).await;
                (answer, value) = (result?, room.revoke());
            }
            match number(&answer)? {
                MISSING => return Ok(None),
                len if len <= value.len() as u64 => value.set_len(len as usize),
                _ => return Err(ErrorKind::FileTooLarge.into()),
            }
            Ok(Some(value))
        };
        time::timeout(self.timeout, get).await?
    }

    async fn connection(&self) -> io::Result<AsyncConnection> {
        let mut current = self.connection.clone();
        let connection = current.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        Ok(connection.ok_or(ErrorKind::NotConnected)?)
    }

    fn take(&self, len: usize) -> io::Result<Buffer> {
        Ok(self.arena.take_dirty(len).ok_or(ErrorKind::OutOfMemory)?)
    }
}

async fn stay_connected(
    server: SocketAddr,
    queue: &CompletionQueue,
    current: &watch::Sender<Option<AsyncConnection>>,
) {
    // The depth of the receive queue is the flow control: further calls wait.
    let config = Config::default().queue_depths(DEPTH, DEPTH);
    loop {
        if let Ok(connection) = Connection::connect_async(server, queue, &config).await {
            current.send_replace(Some(connection.to_async()));
            _ = connection.closed_async().await;
            current.send_replace(None);
            connection.shutdown();
        }
        time::sleep(Duration::from_millis(100)).await;
    }
}

fn inline(len: usize) -> RemoteBuffer {
    RemoteBuffer { len: len as u64, ..RemoteBuffer::EMPTY }
}
