use std::{
    net::{SocketAddr, ToSocketAddrs},
    time::{Duration, Instant},
};

use iwarp::{
    Blame, CompletionQueue, Incoming,
    policy::{Early, Tolerant},
};

use crate::{
    Channel, Config, Result,
    connect::post_receives,
    driver::{Driver, Machine},
    wire::Hello,
};

/// Accepts channels. An initiator that speaks another protocol is never seen here: it gets a
/// reject whose private data says why, in English.
///
/// A first call that came with the connection is the channel's first [request](Channel::request).
#[derive(Debug)]
pub struct Listener {
    pub(crate) inner: iwarp::Listener,
    config: Config,
}

impl Listener {
    /// Listens on the first of the addresses that works.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Ok(Self {
            inner: iwarp::Listener::bind(address, &config.connection())?,
            config: config.clone(),
        })
    }

    /// The address, with the port that the system chose if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.inner.local_addr()
    }

    /// Waits for the next channel: without limit if `timeout` is `None`.
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Channel> {
        let (timeout, began) = (timeout.into(), Instant::now());
        loop {
            let incoming = match timeout.map(|it| it.saturating_sub(began.elapsed())) {
                Some(left) => self.inner.accept_timeout(left)?,
                None => self.inner.accept()?,
            };
            if let Some(channel) = self.answer(incoming)? {
                return Ok(channel);
            }
        }
    }

    /// Waits for the next channel in a task. Dropping the future loses nothing.
    pub async fn accept_async(&self) -> Result<Channel> {
        loop {
            if let Some(channel) = self.answer(self.inner.accept_async().await?)? {
                return Ok(channel);
            }
        }
    }

    /// Gives nothing if the initiator is at fault, which is no concern of the application's.
    pub(crate) fn answer(&self, incoming: Incoming) -> Result<Option<Channel>> {
        let (peer, request) = (incoming.peer_addr(), incoming.request().clone());
        let fault = match Hello::parse(&request.private_data) {
            Ok(hello) => match self.admit(incoming, &hello) {
                Ok(channel) => return Ok(Some(channel)),
                Err(error) if matches!(error.blame(), Blame::Local | Blame::Device) => {
                    return Err(error.into());
                }
                Err(error) => error.to_string(),
            },
            Err(error) => {
                let text = error.to_string();
                _ = incoming.reject(text.as_bytes());
                text
            }
        };
        tracing::debug!(%peer, "no channel: {fault}");
        Ok(None)
    }

    fn admit(&self, incoming: Incoming, request: &Hello<'_>) -> iwarp::Result<Channel> {
        let early = request.early && self.config.early && incoming.capabilities().early_fpdus;
        let incoming = match early {
            true => incoming.policy(Early),
            false => incoming.policy(Tolerant),
        };
        let limits = self.config.limits();
        let queue = CompletionQueue::new()?;
        let accepting = incoming.prepare(&queue)?;
        post_receives(&accepting, &limits)?;
        let reply = Hello {
            version: request.version.min(Hello::VERSION),
            early: false,
            limits,
            first_call: None,
        };
        let connection = accepting.accept(&reply.emit())?;
        let machine = Machine::responder(limits, request, self.config.close_timeout);
        Ok(Channel::new(Driver::start(connection, &queue, self.config.tune(machine))))
    }
}
