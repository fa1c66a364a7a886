//! The service on `iwarp-channel`. A header holds the operation and the key, and a body the value.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use iwarp::{Arena, Buffer, SharedBuffer};
use iwarp_channel::{Bytes, Channel, Config, Listener, Request, Unread};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Client, Service, TIMEOUT};

pub(super) struct Channels;

#[derive(Clone)]
pub(super) struct Connection(Channel, Arena);

type Values = Arc<Mutex<HashMap<u64, Bytes>>>;

const GET: u8 = 0;
const PUT: u8 = 1;
const MISSING: &[u8] = b"missing";

/// A value up to this long has come with its request, and needs no task to wait for it.
const SHORT: usize = 8 << 10;

impl Service for Channels {
    type Listener = Listener;
    type Client = Connection;

    fn listen(address: SocketAddr) -> Result<(Listener, SocketAddr)> {
        let listener = Listener::bind(address, &config())?;
        let address = listener.local_addr();
        Ok((listener, address))
    }

    async fn serve(listener: Listener, arena: Arena, mut stop: watch::Receiver<()>) -> Result<()> {
        let values = Values::default();
        loop {
            let channel = tokio::select! {
                _ = stop.changed() => return Ok(()),
                accepted = listener.accept_async() => accepted?,
            };
            tokio::spawn(session(channel, arena.clone(), values.clone()));
        }
    }

    async fn connect(server: SocketAddr, count: usize, arena: &Arena) -> Result<Vec<Connection>> {
        let mut connections = Vec::new();
        for _ in 0..count {
            connections
                .push(Connection(Channel::connect_async(server, &config()).await?, arena.clone()));
        }
        Ok(connections)
    }
}

impl Client for Connection {
    async fn put(&self, key: u64, value: SharedBuffer) -> Result<()> {
        self.0.call_with_header(&header(PUT, key), value, TIMEOUT)?.await?;
        Ok(())
    }

    async fn get(&self, key: u64, limit: usize) -> Result<Option<Buffer>> {
        let sink = self.1.take_dirty(limit).context("the arena is full")?;
        let response = self.0.call_into(&header(GET, key), Bytes::new(), sink, TIMEOUT)?.await?;
        Ok((response.header != MISSING).then_some(response.body))
    }
}

async fn session(channel: Channel, arena: Arena, values: Values) -> Result<()> {
    while let Some(request) = channel.unread_request_async().await? {
        let (&op, key) = request.header().split_first().context("no header")?;
        let key = u64::from_be_bytes(key.try_into()?);
        if op == GET {
            let value = values.lock().get(&key).cloned();
            match value {
                Some(value) => request.respond(value)?,
                None => request.respond_with_header(MISSING, Bytes::new())?,
            }
            continue;
        }
        let range = arena.take_dirty(request.body_len()).context("the arena is full")?;
        match range.len() {
            ..=SHORT => store(request, key, range, values.clone()).await?,
            _ => drop(tokio::spawn(store(request, key, range, values.clone()))),
        }
    }
    Ok(())
}

async fn store(request: Request<Unread>, key: u64, range: Buffer, values: Values) -> Result<()> {
    let (request, value) = request.read_into_async(range).await?;
    values.lock().insert(key, value.into());
    Ok(request.respond(Bytes::new())?)
}

fn header(op: u8, key: u64) -> [u8; 9] {
    let mut header = [op; 9];
    header[1..].copy_from_slice(&key.to_be_bytes());
    header
}

fn config() -> Config {
    Config::default().max_body(64 << 20)
}
