//! What stands in for TCP.

use std::{
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::SocketAddr,
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use iwarp::{Direction, sim::Transport};

use crate::{
    link::{Link, Pipe},
    world::{State, World},
};

/// One host's end of a [`Link`].
pub(crate) struct Socket {
    world: Arc<World>,
    link: usize,
    side: usize,
}

/// How long TCP bears silence: the default of `Config::peer_timeout`.
const PATIENCE: Duration = Duration::from_secs(30);
const DIRECTIONS: [Direction; 2] = [Direction::Sent, Direction::Received];

impl Socket {
    pub(crate) fn new(world: &Arc<World>, link: usize, side: usize) -> Self {
        Self { world: world.clone(), link, side }
    }

    /// Connects one of two hosts to the other.
    pub(crate) fn connect(world: &Arc<World>, side: usize) -> Self {
        let state = &mut *world.lock();
        let link = state.open(side, [0, 1].map(|side| address(state.links.len(), side)));
        state.sides[1 - side].backlog.push_back(link);
        Self::new(world, link, side)
    }

    pub(crate) fn accept(world: &Arc<World>, side: usize) -> Option<Self> {
        let link = world.lock().sides[side].backlog.pop_front()?;
        Some(Self::new(world, link, side))
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let State { links, rng, now, sides, .. } = &mut *self.world.lock();
        let pipe = &mut links[self.link].pipes[1 - self.side];
        let arrived = pipe.flights.iter().take_while(|it| it.0 <= *now);
        let len = arrived.map(|it| it.1.len()).sum::<usize>().min(buffer.len());
        if len == 0 {
            return match pipe.end.filter(|it| it.0 <= *now) {
                Some((_, None)) => Ok(0),
                Some((_, Some(error))) => Err(error.into()),
                None => Err(ErrorKind::WouldBlock.into()),
            };
        }
        let (len, mut done) = (portion(rng, len), 0);
        while done < len {
            done += pipe.flights[0].1.read(&mut buffer[done..len])?;
            pipe.flights.pop_front_if(|it| it.1.is_empty());
        }
        pipe.unread -= len;
        // The writer may have been waiting for the room.
        sides[1 - self.side].alarms.insert(*now);
        Ok(len)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let state = &mut *self.world.lock();
        let arrival = state.arrival(self.link, self.side);
        let State { links, rng, now, sides, network, .. } = state;
        let Link { pipes, flow, .. } = &mut links[self.link];
        let pipe = &mut pipes[self.side];
        if pipe.dead {
            let (time, error) = *pipe.refused.get_or_insert((arrival, ErrorKind::BrokenPipe));
            if time <= *now {
                return Err(error.into());
            }
            sides[self.side].alarms.insert(time);
        }
        let offered = slices.iter().map(|it| it.len()).sum::<usize>();
        let len = match offered.min(network.window - pipe.unread) {
            0 => return Err(ErrorKind::WouldBlock.into()),
            room => portion(rng, room),
        };
        pipe.unread += len;
        if len < offered {
            sides[self.side].alarms.insert(*now);
        }
        if pipe.dead {
            return Ok(len);
        }
        let passing = len.min(pipe.until_cut);
        let mut bytes: Vec<_> =
            slices.iter().flat_map(|it| it.iter().copied()).take(passing).collect();
        while let Some(byte) = bytes.get_mut(pipe.until_flip) {
            *byte ^= 1 << rng.u8(..8);
            pipe.until_flip = pipe.until_flip.saturating_add(1 + gap(rng, network.corrupt_every));
        }
        pipe.until_flip -= passing;
        pipe.until_cut -= passing;
        if let Some(flow) = flow {
            flow.record(DIRECTIONS[self.side], &bytes);
        }
        pipe.flights.extend((passing > 0).then(|| (arrival, bytes.into())));
        sides[1 - self.side].alarms.insert(arrival);
        if passing < len {
            state.cut(self.link);
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Transport for Socket {
    fn shutdown(&mut self) {
        self.world.lock().end(self.link, self.side, Duration::ZERO, None);
    }

    fn mss(&self) -> usize {
        self.world.lock().network.mss
    }

    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        let addresses = self.world.lock().links[self.link].addresses;
        (addresses[self.side], addresses[1 - self.side])
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let state = &mut *self.world.lock();
        let inbound = &mut state.links[self.link].pipes[1 - self.side];
        inbound.dead = true;
        state.sides[1 - self.side].alarms.insert(state.now);
        // As in TCP, closing with input unread is a reset.
        let reset = std::mem::take(&mut inbound.flights).iter().any(|it| it.0 <= state.now);
        state.end(
            self.link,
            self.side,
            Duration::ZERO,
            reset.then_some(ErrorKind::ConnectionReset),
        );
    }
}

impl State {
    /// Makes a link that `side` has asked for, between the `addresses` of the two sides.
    pub(crate) fn open(&mut self, side: usize, addresses: [SocketAddr; 2]) -> usize {
        let Self { network, rng, .. } = self;
        let pipes = [(); 2].map(|()| Pipe {
            until_flip: gap(rng, network.corrupt_every),
            until_cut: gap(rng, network.cut_every),
            ..Pipe::default()
        });
        let flow = network.tap.as_ref().map(|tap| tap.flow(addresses[0], addresses[1], side == 0));
        self.links.push(Link { pipes, addresses, flow });
        self.sides[1 - side].alarms.insert(self.now);
        self.links.len() - 1
    }

    /// Tells side 0 that nothing listens for its link.
    pub(crate) fn refuse(&mut self, link: usize) {
        self.end(link, 1, Duration::ZERO, Some(ErrorKind::ConnectionRefused));
    }

    /// When what `side` writes now arrives: never before what it wrote earlier.
    fn arrival(&mut self, link: usize, side: usize) -> Duration {
        let delay = Duration::from_nanos(self.rng.u64(..=self.network.delay.as_nanos() as u64));
        let last = self.links[link].pipes[side].flights.back();
        last.map_or(self.now, |it| it.0).max(self.now + delay)
    }

    /// Ends the direction that `side` writes, unless it has ended.
    fn end(&mut self, link: usize, side: usize, after: Duration, error: Option<ErrorKind>) {
        let time = self.arrival(link, side) + after;
        let Link { pipes, flow, .. } = &mut self.links[link];
        if pipes[side].end.is_none() {
            pipes[side].end = Some((time, error));
            self.sides[1 - side].alarms.insert(time);
            if let (Some(flow), None) = (flow, error) {
                flow.finish(DIRECTIONS[side]);
            }
        }
    }

    fn cut(&mut self, link: usize) {
        let (after, error) = match self.rng.u8(..3) {
            0 => (Duration::ZERO, None),
            1 => (Duration::ZERO, Some(ErrorKind::ConnectionReset)),
            _ => (PATIENCE, Some(ErrorKind::TimedOut)),
        };
        for side in 0..2 {
            self.end(link, side, after, error);
            let time = self.arrival(link, 1 - side) + after;
            let pipe = &mut self.links[link].pipes[side];
            pipe.dead = true;
            pipe.refused = Some((time, error.unwrap_or(ErrorKind::BrokenPipe)));
        }
    }
}

/// An address of the range kept for documentation. No packet is ever sent to it.
fn address(link: usize, side: usize) -> SocketAddr {
    let port = 32768 + 2 * (link % 16384) + side;
    ([192, 0, 2, 1 + side as u8], port as u16).into()
}

/// The bytes before a fault that comes once in `mean`.
fn gap(rng: &mut Rng, mean: Option<NonZeroUsize>) -> usize {
    mean.map_or(usize::MAX, |mean| rng.usize(..mean.get().saturating_mul(2)))
}

/// How much of `len` one call moves: all, some, or a few bytes.
fn portion(rng: &mut Rng, len: usize) -> usize {
    match rng.u8(..4) {
        0 => rng.usize(1..=len.min(8)),
        1 => rng.usize(1..=len),
        _ => len,
    }
}
