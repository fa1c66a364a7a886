//! An endpoint's one thread, which accepts hosts and runs its dials.

use std::{
    io,
    sync::Arc,
    task::{Context, Wake, Waker},
    thread::{self, JoinHandle},
    time::Duration,
};

use super::hosts::{Hosts, REDIAL};
use crate::{Config, Listener};

/// Dropping it ends the thread, and with that every dial.
#[derive(Debug)]
pub(super) struct Service {
    hosts: Arc<Hosts>,
    thread: Option<JoinHandle<()>>,
}

struct Bell(mio::Waker);

impl Service {
    pub(super) fn start(
        mut listener: Listener,
        config: &Config,
        capacity: usize,
    ) -> io::Result<(Self, Arc<Hosts>)> {
        let poll = mio::Poll::new()?;
        poll.registry().register(&mut listener.inner, mio::Token(0), mio::Interest::READABLE)?;
        let bell = Waker::from(Arc::new(Bell(mio::Waker::new(poll.registry(), mio::Token(1))?)));
        let hosts =
            Arc::new(Hosts::new(listener.local_addr(), config.clone(), capacity, bell.clone()));
        let (thread, serving) =
            (thread::Builder::new().name("iwarp-endpoint".into()), hosts.clone());
        let thread = Some(thread.spawn(move || serve(&listener, poll, &bell, &serving))?);
        Ok((Self { hosts: hosts.clone(), thread }, hosts))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.hosts.shutdown();
        // A waker that the thread runs may be what drops the endpoint.
        let thread = self.thread.take().filter(|it| it.thread().id() != thread::current().id());
        _ = thread.map(JoinHandle::join);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // Writing to an eventfd does not fail.
        _ = self.0.wake();
    }
}

fn serve(listener: &Listener, mut poll: mio::Poll, bell: &Waker, hosts: &Hosts) {
    let (mut events, mut dials) = (mio::Events::with_capacity(4), Vec::new());
    while let Some(wanted) = hosts.take_wanted() {
        dials.extend(wanted.into_iter().map(|host| Box::pin(hosts.dial(host))));
        dials.retain_mut(|dial| dial.as_mut().poll(&mut Context::from_waker(bell)).is_pending());
        let mut timeout = (!dials.is_empty()).then_some(REDIAL);
        if let Some(incoming) = listener.inner.try_accept() {
            timeout = Some(Duration::ZERO);
            if let Err(error) = hosts.accept(listener, incoming) {
                tracing::warn!("an endpoint could not accept a host: {error}");
            }
        }
        // Only a signal makes this fail.
        _ = poll.poll(&mut events, timeout);
    }
}
