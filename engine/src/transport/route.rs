use std::{
    io,
    net::{SocketAddr, UdpSocket},
};

use socket2::{Domain, Socket, Type};

/// The local address of the route to `peer`, with port 0. Connecting a datagram socket sends nothing.
pub fn route_source(peer: SocketAddr) -> io::Result<SocketAddr> {
    let socket = UdpSocket::from(Socket::new(Domain::for_address(peer), Type::DGRAM, None)?);
    socket.connect(peer)?;
    let mut source = socket.local_addr()?;
    source.set_port(0);
    Ok(source)
}
