//! Connecting and accepting, with bounded waits.

use std::{
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use iwarp_engine::port_mapper;

use super::driver::Patience;

/// Connects, and keeps trying for `patience`: a server may be starting again.
pub(super) fn connect(addresses: &[SocketAddr], patience: Duration) -> Result<TcpStream, String> {
    let start = Instant::now();
    loop {
        let mut failure = "it has no address".to_owned();
        for address in addresses {
            match port_mapper::connect(*address, patience) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = format!("connecting to {address}: {error}"),
            }
        }
        if start.elapsed() >= patience {
            return Err(failure);
        }
        thread::sleep(TICK);
    }
}

pub(super) fn accept(
    listener: &TcpListener,
    &Patience { limit, busy, interrupted }: &Patience<'_>,
) -> Result<TcpStream, String> {
    let failed = |error: io::Error| format!("accepting a connection: {error}");
    // On Linux the read timeout bounds `accept` too.
    let socket = socket2::SockRef::from(listener);
    socket.set_read_timeout(Some(TICK)).map_err(failed)?;
    let mut start = Instant::now();
    loop {
        match listener.accept() {
            Ok((stream, _)) => return Ok(stream),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(failed(error)),
        }
        if interrupted() {
            return Err(failed(ErrorKind::Interrupted.into()));
        } else if busy() {
            start = Instant::now();
        } else if start.elapsed() >= limit {
            return Err(format!("no initiator connected for {limit:.0?}"));
        }
    }
}

pub(super) const TICK: Duration = Duration::from_millis(100);
