//! A TCP relay that makes loopback look like a longer path.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::congestion::{connect, listen};

/// Relays to `target` until the process ends, adding `round_trip` to all but TCP's own handshake.
/// Gives the address to connect to: `target` itself if there is nothing to add.
pub(crate) fn relay(target: SocketAddr, round_trip: Duration) -> Result<SocketAddr> {
    if round_trip.is_zero() {
        return Ok(target);
    }
    let (listener, address) = listen((target.ip(), 0).into())?;
    thread::spawn(move || {
        listener.incoming().try_for_each(|near| {
            let (near, far) = (near?, connect(target)?);
            carry(near.try_clone()?, far.try_clone()?, round_trip / 2)?;
            carry(far, near, round_trip / 2)
        })
    });
    Ok(address)
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (queue, queued) = mpsc::channel();
    thread::spawn(move || {
        let mut chunk = [0; 16384];
        while let Ok(len @ 1..) = from.read(&mut chunk) {
            _ = queue.send((Instant::now() + delay, chunk[..len].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in queued {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
