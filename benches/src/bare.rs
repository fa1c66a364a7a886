//! The baselines on bare TCP, with the socket options of our own connections.

use std::{
    hint::black_box,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    time::{Duration, Instant},
};

use anyhow::Result;
use mio::{Events, Interest, Poll, Token};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    congestion::{connect, listen},
    ends::{LOOPBACK, Network},
    measure::time,
    ours::{Style, runtime},
};

pub(crate) const MIB: usize = 1 << 20;

/// Bytes a second, in writes of `size`, up to the moment that the server has read them all.
pub(crate) fn stream(
    network: &Network,
    style: Style,
    size: usize,
    duration: Duration,
) -> Result<f64> {
    stream_with(network, style, size, duration, (|_| {}, |_| {}))
}

/// Bulk [`stream`] on loopback with the least that MPA and DDP add to it: a CRC at each end, and a
/// copy into place after the check.
pub(crate) fn checked_stream(duration: Duration) -> Result<f64> {
    stream_with(&LOOPBACK, Style::Polling, MIB, duration, (check, placer()))
}

fn check(bytes: &[u8]) {
    black_box(crc_fast::crc32_iscsi(bytes));
}

fn placer() -> impl FnMut(&[u8]) + Send {
    let mut placed = vec![1; MIB];
    move |bytes| {
        check(bytes);
        black_box(&mut placed)[..bytes.len()].copy_from_slice(bytes);
    }
}

fn stream_with(
    network: &Network,
    style: Style,
    size: usize,
    duration: Duration,
    (before_write, mut after_read): (impl Fn(&[u8]) + Sync, impl FnMut(&[u8]) + Send),
) -> Result<f64> {
    network.run(
        listen,
        |listener| {
            let (mut socket, mut buffer) =
                (Socket::new(listener.accept()?.0, style)?, vec![1; MIB]);
            while let len @ 1.. = socket.read(&mut buffer)? {
                after_read(&buffer[..len]);
            }
            Ok(())
        },
        |address| {
            let (mut socket, data) = (Socket::new(connect(address)?, style)?, vec![1; size]);
            let (start, mut sent) = (Instant::now(), 0);
            while start.elapsed() < duration {
                before_write(&data);
                socket.write_all(&data)?;
                sent += size;
            }
            socket.finish()?;
            Ok(sent as f64 / start.elapsed().as_secs_f64())
        },
    )
}

/// The seconds for a round trip of `size` bytes.
pub(crate) fn round_trip(style: Style, size: usize, duration: Duration) -> Result<f64> {
    LOOPBACK.run(
        listen,
        |listener| {
            let (mut socket, mut buffer) =
                (Socket::new(listener.accept()?.0, style)?, vec![1; size]);
            while socket.read_exact(&mut buffer).is_ok() {
                socket.write_all(&buffer)?;
            }
            Ok(())
        },
        |address| {
            let (mut socket, mut buffer) = (Socket::new(connect(address)?, style)?, vec![1; size]);
            time(duration, || {
                socket.write_all(&buffer)?;
                Ok(socket.read_exact(&mut buffer)?)
            })
        },
    )
}

/// Bytes a second over `count` connections, one thread at each end, in writes of `size`.
pub(crate) fn many(count: usize, size: usize, both_ways: bool, duration: Duration) -> Result<f64> {
    many_with(count, size, both_ways, duration, false)
}

/// Like [`checked_stream`], both ways at once.
pub(crate) fn checked_both_ways(duration: Duration) -> Result<f64> {
    many_with(1, MIB, true, duration, true)
}

fn many_with(
    count: usize,
    size: usize,
    both_ways: bool,
    duration: Duration,
    checked: bool,
) -> Result<f64> {
    let pump = |sockets: Vec<TcpStream>, sends: bool| -> Result<f64> {
        let mut place = checked.then(placer);
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
        // Each with whether it may be readable, and writable.
        let mut ends = Vec::new();
        for (index, socket) in sockets.into_iter().enumerate() {
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
            let mut socket = mio::net::TcpStream::from_std(socket);
            poll.registry().register(
                &mut socket,
                Token(index),
                Interest::READABLE | Interest::WRITABLE,
            )?;
            ends.push((socket, false, false));
        }
        let (data, mut buffer) = (vec![1; size], vec![1; MIB]);
        let (start, mut moved, mut open, mut shut) = (Instant::now(), 0, count, false);
        while open > 0 || !shut {
            poll.poll(&mut events, Some(Duration::ZERO))?;
            for event in &events {
                let end = &mut ends[event.token().0];
                (end.1, end.2) = (end.1 || event.is_readable(), end.2 || event.is_writable());
            }
            let over = if sends { start.elapsed() >= duration } else { open == 0 };
            if over && !std::mem::replace(&mut shut, true) {
                ends.iter().try_for_each(|end| end.0.shutdown(Shutdown::Write))?;
            }
            for (socket, readable, writable) in &mut ends {
                if *readable {
                    match ready(socket.read(&mut buffer))? {
                        Some(0) => {
                            poll.registry().deregister(socket)?;
                            (*readable, open) = (false, open - 1);
                        }
                        Some(len) => {
                            if let Some(place) = &mut place {
                                place(&buffer[..len]);
                            }
                            moved += len;
                        }
                        None => *readable = false,
                    }
                }
                if *writable && sends && !shut {
                    let written = ready(socket.write(&data))?;
                    if checked {
                        check(&data[..written.unwrap_or(0)]);
                    }
                    (*writable, moved) = (written.is_some(), moved + written.unwrap_or(0));
                }
            }
        }
        Ok(moved as f64 / start.elapsed().as_secs_f64())
    };
    // The client waits for each to be accepted, so the backlog never overflows.
    LOOPBACK.run(
        listen,
        |listener| {
            let sockets = listener
                .incoming()
                .take(count)
                .map(|it| it.and_then(|mut it| it.write_all(&[0]).map(|()| it)));
            pump(sockets.collect::<io::Result<_>>()?, both_ways).map(drop)
        },
        |address| {
            let connect_one =
                |_| connect(address).and_then(|mut it| it.read_exact(&mut [0]).map(|()| it));
            pump((0..count).map(connect_one).collect::<io::Result<_>>()?, true)
        },
    )
}

/// The seconds to connect, make the two round trips of MPA's startup with an RTR, and close.
pub(crate) fn setup(duration: Duration) -> Result<f64> {
    LOOPBACK.run(
        listen,
        |listener| loop {
            let mut socket = Socket::new(listener.accept()?.0, Style::Blocking)?;
            let (mut message, mut trips) = ([0; 24], 0);
            while socket.read_exact(&mut message).is_ok() {
                socket.write_all(&message)?;
                trips += 1;
            }
            if trips == 0 {
                return Ok(());
            }
        },
        |address| {
            let each = time(duration, || {
                let mut socket = Socket::new(connect(address)?, Style::Blocking)?;
                for _ in 0..2 {
                    socket.write_all(&[0; 24])?;
                    socket.read_exact(&mut [0; 24])?;
                }
                Ok(socket.finish()?)
            });
            connect(address)?;
            each
        },
    )
}

/// A stream that waits in one of the styles.
enum Socket {
    /// Blocking, or not and then spun on.
    Std(TcpStream),
    Mio(mio::net::TcpStream, Poll, Events),
    Tokio(tokio::net::TcpStream, tokio::runtime::Runtime),
}

impl Socket {
    fn new(socket: TcpStream, style: Style) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(style != Style::Blocking)?;
        Ok(match style {
            Style::Polling | Style::Blocking => Self::Std(socket),
            Style::Mio => {
                let (mut socket, poll) = (mio::net::TcpStream::from_std(socket), Poll::new()?);
                poll.registry().register(
                    &mut socket,
                    Token(0),
                    Interest::READABLE | Interest::WRITABLE,
                )?;
                Self::Mio(socket, poll, Events::with_capacity(1))
            }
            Style::Tokio => {
                let runtime = runtime()?;
                Self::Tokio(
                    runtime.block_on(async { tokio::net::TcpStream::from_std(socket) })?,
                    runtime,
                )
            }
        })
    }

    /// Closes this half, and waits for the other end to close too.
    fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Std(socket) => socket.shutdown(Shutdown::Write),
            Self::Mio(socket, ..) => socket.shutdown(Shutdown::Write),
            Self::Tokio(socket, runtime) => runtime.block_on(socket.shutdown()),
        }?;
        self.read(&mut [0]).map(drop)
    }

    fn retry(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            if let Some(len) = ready(attempt(self))? {
                return Ok(len);
            }
            if let Self::Mio(_, poll, events) = self {
                poll.poll(events, None)?;
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|this| match this {
            Self::Std(socket) => socket.read(buffer),
            Self::Mio(socket, ..) => socket.read(buffer),
            Self::Tokio(socket, runtime) => runtime.block_on(socket.read(buffer)),
        })
    }
}

impl Write for Socket {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.retry(|this| match this {
            Self::Std(socket) => socket.write(data),
            Self::Mio(socket, ..) => socket.write(data),
            Self::Tokio(socket, runtime) => runtime.block_on(socket.write(data)),
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn ready(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
