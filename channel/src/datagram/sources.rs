//! The channels that an endpoint receives from.

use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};

use super::Address;
use crate::{Channel, driver::Waiter};

/// The channels that are live or hold datagrams. A clone is cheap, and is polled with no lock held.
#[derive(Clone, Debug, Default)]
pub(super) struct Sources {
    /// Each host has its channels oldest first.
    hosts: Arc<Vec<(SocketAddr, Vec<Source>)>>,
    added: u64,
}

#[derive(Clone, Debug)]
struct Source {
    channel: Channel,
    serial: u64,
}

impl Sources {
    pub(super) fn add(&mut self, host: SocketAddr, channel: Channel) {
        self.added += 1;
        let (hosts, source) =
            (Arc::make_mut(&mut self.hosts), Source { channel, serial: self.added });
        match hosts.iter_mut().find(|it| it.0 == host) {
            Some((_, sources)) => sources.push(source),
            None => hosts.push((host, vec![source])),
        }
    }

    /// Takes a datagram from the first host that has one, counting from `turn`, and moves that on.
    /// Otherwise leaves a waiter for each channel.
    pub(super) fn poll(
        &self,
        cx: &Context<'_>,
        port: u16,
        turn: &mut usize,
        waiters: &mut Vec<Waiter>,
    ) -> Poll<(Address, Bytes)> {
        waiters.clear();
        for _ in 0..self.hosts.len() {
            *turn = (*turn + 1) % self.hosts.len();
            let (host, ref sources) = self.hosts[*turn];
            for Source { channel, .. } in sources {
                let mut waiter = Waiter::new(channel.driver());
                while let Poll::Ready(Ok(Some(mut it))) = waiter.poll(cx, |it| it.receive(port)) {
                    match it.try_get_u16() {
                        Ok(port) => return Poll::Ready((Address { host, port }, it)),
                        Err(_) => channel.abort(),
                    }
                }
                waiters.push(waiter);
            }
        }
        Poll::Pending
    }

    /// Drops the channels that have ended, but for the newest `keep` that hold datagrams. Gives
    /// how many are live.
    pub(super) fn sweep(&mut self, keep: usize) -> usize {
        let (mut live, mut ended) = (0, Vec::new());
        self.retain(|host, Source { channel, serial }| {
            let (over, unread) = channel.driver().inspect(|it| (it.is_over(), it.has_messages()));
            match (over, unread) {
                (false, _) => live += 1,
                (true, true) => ended.push((*serial, host)),
                (true, false) => return false,
            }
            true
        });
        ended.sort_unstable();
        for &(serial, host) in &ended[..ended.len().saturating_sub(keep)] {
            tracing::warn!(%host, "dropping unread datagrams: too many ended channels hold some");
            self.retain(|_, it| it.serial != serial);
        }
        live
    }

    pub(super) fn shutdown(&self) {
        let sources = self.hosts.iter().flat_map(|(_, sources)| sources);
        sources.for_each(|it| it.channel.shutdown());
    }

    fn retain(&mut self, mut keep: impl FnMut(SocketAddr, &Source) -> bool) {
        Arc::make_mut(&mut self.hosts).retain_mut(|(host, sources)| {
            sources.retain(|it| keep(*host, it));
            !sources.is_empty()
        });
    }
}
