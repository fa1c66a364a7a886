//! The baseline. It has the example's messages, arenas and timeouts. Requests of many tasks share one write,
//! as do their answers, and a long value goes between its range and the kernel with no copy and no checksum.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use iwarp::{Arena, Buffer, RemoteBuffer, SharedBuffer};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    Client, Service, TIMEOUT,
    cache::wire::{DEPTH, MISSING, Request},
};
use crate::congestion;

pub(super) struct Tcp;

#[derive(Clone)]
pub(super) struct Connection(mpsc::Sender<Call>);

struct Call {
    request: Request,
    value: Option<SharedBuffer>,
    answer: Answer,
}

type Answer = oneshot::Sender<Option<Buffer>>;
type Values = Arc<Mutex<HashMap<u64, SharedBuffer>>>;

/// Longer reads and writes bypass the buffers.
const BUFFER: usize = 32 << 10;

impl Service for Tcp {
    type Listener = std::net::TcpListener;
    type Client = Connection;

    fn listen(address: SocketAddr) -> Result<(Self::Listener, SocketAddr)> {
        congestion::listen(address)
    }

    async fn serve(
        listener: Self::Listener,
        arena: Arena,
        mut stop: watch::Receiver<()>,
    ) -> Result<()> {
        listener.set_nonblocking(true)?;
        let (listener, values) = (TcpListener::from_std(listener)?, Values::default());
        loop {
            tokio::select! {
                _ = stop.changed() => return Ok(()),
                accepted = listener.accept() => drop(tokio::spawn(session(accepted?.0, arena.clone(), values.clone()))),
            }
        }
    }

    async fn connect(server: SocketAddr, count: usize, arena: &Arena) -> Result<Vec<Connection>> {
        let connect = |_| {
            let stream = congestion::connect(server)?;
            stream.set_nonblocking(true)?;
            let (input, output) = halves(TcpStream::from_std(stream)?)?;
            let ((calls, queued), (sent, unanswered)) =
                (mpsc::channel(DEPTH), mpsc::unbounded_channel());
            tokio::spawn(write_requests(output, queued, sent));
            tokio::spawn(read_answers(input, unanswered, arena.clone()));
            Ok(Connection(calls))
        };
        (0..count).map(connect).collect()
    }
}

impl Client for Connection {
    async fn put(&self, key: u64, value: SharedBuffer) -> Result<()> {
        self.call(key, value.len(), Some(value)).await.map(drop)
    }

    async fn get(&self, key: u64, limit: usize) -> Result<Option<Buffer>> {
        self.call(key, limit, None).await
    }
}

impl Connection {
    async fn call(
        &self,
        key: u64,
        len: usize,
        value: Option<SharedBuffer>,
    ) -> Result<Option<Buffer>> {
        let memory = RemoteBuffer { len: len as u64, ..RemoteBuffer::EMPTY };
        let (request, (answer, answered)) =
            (Request { is_put: value.is_some(), key, memory }, oneshot::channel());
        let call = async {
            self.0
                .send(Call { request, value, answer })
                .await
                .ok()
                .context("the connection is over")?;
            Ok(answered.await?)
        };
        timeout(TIMEOUT, call).await?
    }
}

async fn write_requests(
    mut output: BufWriter<OwnedWriteHalf>,
    mut queued: mpsc::Receiver<Call>,
    sent: mpsc::UnboundedSender<(Request, Answer)>,
) -> Result<()> {
    let mut calls = Vec::new();
    while queued.recv_many(&mut calls, DEPTH).await > 0 {
        for Call { request, value, answer } in calls.drain(..) {
            sent.send((request, answer))?;
            output.write_all(&request.emit()).await?;
            output.write_all(value.as_deref().unwrap_or_default()).await?;
        }
        output.flush().await?;
    }
    Ok(())
}

async fn read_answers(
    mut input: BufReader<OwnedReadHalf>,
    mut unanswered: mpsc::UnboundedReceiver<(Request, Answer)>,
    arena: Arena,
) -> Result<()> {
    loop {
        let len = input.read_u64().await?;
        let (request, answer) = unanswered.try_recv()?;
        let mut value = None;
        if !request.is_put && len != MISSING {
            ensure!(len <= request.memory.len, "too long a value");
            value = Some(read_value(&mut input, &arena, len).await?);
        }
        _ = answer.send(value);
    }
}

async fn session(stream: TcpStream, arena: Arena, values: Values) -> Result<()> {
    let (mut input, mut output) = halves(stream)?;
    while !input.fill_buf().await?.is_empty() {
        let mut bytes = [0; Request::LEN];
        input.read_exact(&mut bytes).await?;
        let request = Request::parse(&bytes)?;
        if request.is_put {
            if request.memory.len > BUFFER as u64 {
                output.flush().await?;
            }
            let value = read_value(&mut input, &arena, request.memory.len).await?;
            values.lock().insert(request.key, value.freeze());
            output.write_u64(0).await?;
        } else {
            let value = values.lock().get(&request.key).cloned();
            output.write_u64(value.as_ref().map_or(MISSING, |it| it.len() as u64)).await?;
            output.write_all(value.as_deref().unwrap_or_default()).await?;
        }
        if input.buffer().is_empty() {
            output.flush().await?;
        }
    }
    Ok(())
}

async fn read_value(
    input: &mut BufReader<OwnedReadHalf>,
    arena: &Arena,
    len: u64,
) -> Result<Buffer> {
    let mut value = arena.take_dirty(len.try_into()?).context("the arena is full")?;
    input.read_exact(&mut value).await?;
    Ok(value)
}

fn halves(stream: TcpStream) -> Result<(BufReader<OwnedReadHalf>, BufWriter<OwnedWriteHalf>)> {
    stream.set_nodelay(true)?;
    let (input, output) = stream.into_split();
    Ok((BufReader::with_capacity(BUFFER, input), BufWriter::with_capacity(BUFFER, output)))
}
