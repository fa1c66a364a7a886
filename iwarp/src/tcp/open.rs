//! Making a link from an address or a stream.

use std::{io, net::SocketAddr};

use iwarp_rdmap as rdmap;
use socket2::SockRef;

use super::{Greeted, Stream, dial::Dial, link::TcpLink, stream::retune, transfer::Readiness};
use crate::{
    Access, CompletionQueue, Config, Connection, Error, RemoteBuffer, Result,
    link::{Context, Link},
    memory::Region,
};

/// Where a connection's stream comes from.
pub(crate) enum Origin {
    /// From connecting to the first of these that answers. Never empty.
    Dial(Vec<SocketAddr>),
    /// From the application, with what it has read too far.
    Initiate(Stream, Vec<u8>),
    Respond(Box<Greeted>),
}

/// Makes an idle connection on `queue`.
pub(crate) fn open(origin: Origin, queue: &CompletionQueue, config: &Config) -> Result<Connection> {
    let shared = config.receive_queue.as_ref().map(|shared| shared.source(queue)).transpose()?;
    Connection::new(queue, |cx| {
        let mut link = new_link(origin, config, cx)?;
        if let Some(shared) = shared {
            link.core.set_receive_source(Box::new(shared));
            link.receive_depth = 0;
        }
        Ok(Box::new(link))
    })
}

/// Makes an idle initiator in place of one of another back end, with the regions of that one.
pub(crate) fn take_over(
    origin: Origin,
    config: &Config,
    cx: &mut Context<'_>,
    regions: impl FnOnce() -> Vec<(RemoteBuffer, Region, Access)>,
) -> Result<Box<dyn Link>> {
    let mut link = new_link(origin, config, cx)?;
    for (remote, region, access) in regions() {
        let exposed = link.core.expose_as(remote.stag, region, remote.offset, access);
        exposed.expect("one connection's regions have distinct STags");
    }
    Ok(Box::new(link))
}

fn new_link(origin: Origin, config: &Config, cx: &mut Context<'_>) -> Result<TcpLink> {
    TcpLink::new(origin, config, cx).map_err(|cause| Error::io("setting up a connection", cause))
}

impl TcpLink {
    fn new(origin: Origin, config: &Config, cx: &mut Context<'_>) -> io::Result<Self> {
        let mut key = [0; 16];
        match cx.io.clock() {
            Some(clock) => key = clock.key(),
            None => {
                getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?
            }
        }
        let protocol = config.protocol.clone();
        let mut dial = None;
        let (peer, stream, request, unread) = match origin {
            Origin::Dial(mut addresses) => {
                let peer = addresses.remove(0);
                dial = Some(Box::new(Dial::new(addresses, config)));
                (peer, None, None, Vec::new())
            }
            #[cfg_attr(not(feature = "pcap"), expect(unused_mut))]
            Origin::Initiate(mut stream, unread) => {
                #[cfg(feature = "pcap")]
                stream.tap(config.tap.as_ref(), true, &unread);
                (stream.peer, Some(stream), None, unread)
            }
            Origin::Respond(greeted) => {
                let (stream, request, unread) = greeted.into_parts(config);
                if let Some(socket) = stream.socket() {
                    // The listener passed on its own, which this connection may have changed.
                    retune(SockRef::from(socket), config.peer_timeout)?;
                }
                (stream.peer, Some(stream), Some(request), unread)
            }
        };
        stream.as_ref().map(|stream| stream.register(cx.io, cx.token)).transpose()?;
        let mut core = match request {
            Some(request) => rdmap::Connection::responder(protocol, peer, key, request),
            None => rdmap::Connection::initiator(protocol, peer, key),
        };
        if stream.as_ref().is_none_or(|stream| stream.socket().is_some()) {
            core.watch_delivery(config.peer_timeout);
        }
        Ok(Self {
            core,
            local: stream.as_ref().and_then(Stream::local_addr),
            stream,
            ready: Readiness::default(),
            dial,
            unread,
            peer,
            error: None,
            send_depth: config.send_depth,
            receive_depth: config.receive_depth,
        })
    }
}
