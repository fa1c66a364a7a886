//! Connecting to the queue pair that `ibv_modify_qp` names.

use std::{
    ffi::c_uint,
    io::{self, Read},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use iwarp_engine::{ByteStream, Greeting, Origin, Request, Step};
use iwarp_rdmap::{
    self as rdmap, AfterReply,
    mpa::{self, RtrSet, policy::FirstSend},
};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};
use socket2::{Domain, Socket, Type};

use super::{
    link::{Cx, Link},
    promises::Promises,
};
use crate::{
    device::domain::remote_rights,
    infiniband::{receiver::FOR_EVER, waiting::Endpoint, wire::Hello},
    settings::{DeviceType, Settings},
};

impl Link {
    /// Starts to connect, and never waits for the peer. A failure shows in the work that needs it.
    pub(super) fn follow_path(&mut self, cx: &mut Cx<'_>) -> Result<()> {
        let path = self.attributes;
        let settings = Settings::get()?;
        let this = Endpoint { address: settings.own_address(), number: self.setup.number };
        // Programs for InfiniBand send a LID and no GID, which works within one host.
        let gid = Ipv6Addr::from(path.ah_attr.grh.dgid.octets()).to_canonical();
        let is_named = path.ah_attr.is_global != 0 && !gid.is_unspecified();
        let address = if is_named { gid } else { this.address };
        let peer = Endpoint { address, number: path.dest_qp_num & 0xff_ffff };

        let mut promises = Promises::new(&mut self.tcp).ok_or(Errno::EINVAL)?;
        promises.peer = Some(peer);
        self.promises = Some(promises);
        self.apply_attributes(0);
        if settings.device_type == DeviceType::Iwarp {
            self.setup.domain.count_path();
        }
        // The Reply comes when the peer's program is ready. Only work has a deadline.
        self.tcp
            .stream_mut()
            .config_mut()
            .into_iter()
            .for_each(|it| it.startup_timeout = Duration::MAX);
        let started = match this.dials(peer) {
            true => self.dial(this, peer, cx),
            false if this == peer => self.connect_to_itself(settings, cx),
            false => {
                self.answer_waiting(cx);
                Ok(())
            }
        };
        started.unwrap_or_else(|why| self.give_up(format!("connecting to {peer}: {why}")));
        Ok(())
    }

    /// Acts on the attributes that count where there is a path. Those in `mask` have just been set.
    pub(super) fn apply_attributes(&mut self, mask: c_uint) {
        let ibv_qp_attr { qp_access_flags, min_rnr_timer, rnr_retry, .. } = self.attributes;
        if let Some(promises) = self.promises.as_mut().filter(|it| it.peer.is_some()) {
            self.tcp.set_rights(remote_rights(qp_access_flags));
            promises.receiver.set_rnr_timer(min_rnr_timer);
            if mask & IBV_QP_RNR_RETRY != 0 && rnr_retry < FOR_EVER {
                promises.sender.rnr_retry = Some(rnr_retry);
            }
        }
    }

    /// Takes a connection that the queue pair `from` has made to this one, now or when the program names
    /// it. Gives the one that will not be taken.
    pub(super) fn offer(
        &mut self,
        from: Endpoint,
        request: Request,
        cx: &mut Cx<'_>,
    ) -> Option<Request> {
        let displaced = self.waiting.push(from, request);
        self.answer_waiting(cx);
        displaced
    }

    /// Gives up on a peer that has not come in time.
    pub(super) fn give_up_waiting(&mut self) {
        let Some(peer) = self.promises.as_ref().and_then(|it| it.peer) else { return };
        let hint = match peer.address.is_loopback() {
            true => " (for a peer on another host, give both ends --address)",
            false => "",
        };
        self.give_up(format!("{peer} has not connected to this one with ibv_modify_qp{hint}"));
    }

    fn dial(&mut self, this: Endpoint, peer: Endpoint, cx: &mut Cx<'_>) -> io::Result<()> {
        // The peer knows this end by the address that it comes from.
        let (socket, hello) = (bind(this.address)?, self.hello(peer.number));
        socket.set_nonblocking(true)?;
        let origin = Origin::DialFrom { socket, peer: peer.listener(), patience: Duration::ZERO };
        self.begin(origin, Step::Connect(&hello, AfterReply::Proceed), cx)
    }

    fn answer_waiting(&mut self, cx: &mut Cx<'_>) {
        let is_idle = self.tcp.stream().state() == rdmap::State::Idle;
        let Some(peer) = self.promises.as_ref().and_then(|it| it.peer).filter(|_| is_idle) else {
            return;
        };
        // The peer may have been reset since, and then it dials again.
        if let Some(request) = self.waiting.take(peer).filter(|it| !it.is_abandoned()) {
            let hello = self.hello(peer.number);
            self.begin(Origin::Respond(request), Step::Accept(&hello, FirstSend::Hold), cx)
                .unwrap_or_else(|why| self.give_up(format!("answering {peer}: {why}")));
        }
    }

    /// A TCP socket that is connected to its own address reads what it writes. So a stream that has
    /// answered a Request on one is its own peer, once its Reply is out of the way.
    fn connect_to_itself(&mut self, settings: &Settings, cx: &mut Cx<'_>) -> io::Result<()> {
        let (socket, config) = (bind(settings.own_address())?, settings.config());
        socket.connect(&socket.local_addr()?)?;
        let (mut socket, hello) = (TcpStream::from(socket), self.hello(self.setup.number));
        let asked = mpa::Settings { rtr: RtrSet::empty(), ..self.tcp.stream().config().mpa };
        let mut frame = Vec::new();
        asked.request(&hello).map_err(io::Error::other)?.emit(&mut frame);
        let stream = ByteStream::adopt(socket.try_clone()?, config.peer_timeout)?;
        let request = Greeting::new(stream, &frame, Arc::new(listening(config))).wait();
        let origin = Origin::Respond(request.map_err(io::Error::other)?);
        self.begin(origin, Step::Accept(&hello, FirstSend::Early), cx)?;
        socket.set_nonblocking(false)?;
        socket.read_exact(&mut frame)?;
        socket.set_nonblocking(true)
    }

    fn begin(&mut self, origin: Origin, step: Step<'_>, cx: &mut Cx<'_>) -> io::Result<()> {
        let attached = self.tcp.attach(origin, &mut cx.io);
        attached.and_then(|()| self.tcp.start(step, &mut cx.io)).map_err(io::Error::other)
    }

    fn hello(&self, destination: u32) -> Vec<u8> {
        Hello::Path { source: self.setup.number, destination }.emit(&[])
    }
}

/// `config`, for taking the Requests of queue pairs that keep InfiniBand's promises.
pub(crate) fn listening(mut config: iwarp_engine::Config) -> iwarp_engine::Config {
    config.protocol.mpa.revision = mpa::Revision::Two;
    config
}

fn bind(address: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(address, 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&address.into()).map(|()| socket)
}
