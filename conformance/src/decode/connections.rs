//! The TCP connections of a capture, within a fixed amount of memory.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::event::{Flow, Gap, Kind, Stamp};
use super::output::Output;
use super::packet::Packet;
use super::session::{Report, Session};
use super::summary::Reason;
use super::tcp::{Piece, Stream};

/// Every TCP connection, since MPA can begin at any point of one.
///
/// Closed connections stay until room is needed, so that a late retransmission is known as one.
#[derive(Default)]
pub(super) struct Connections {
    table: HashMap<Ends, Box<Connection>>,
    memory: usize,
}

/// The lower address first. A side is an index into this.
type Ends = [SocketAddr; 2];

struct Connection {
    streams: [Stream; 2],
    upper: Upper,
    reset: bool,
    last: Stamp,
    packets: u64,
    /// The packets that brought nothing new.
    repeats: u64,
}

/// What lies above TCP.
struct Upper {
    ends: Ends,
    /// Given when the first sign of iWARP is reported.
    number: Option<u64>,
    session: Session,
}

const MAX_MEMORY: usize = 64 << 20;

impl Connections {
    pub(super) fn handle(&mut self, packet: &Packet<'_>, output: &mut Output<'_>) {
        let side = usize::from(packet.source > packet.destination);
        let mut ends = [packet.source, packet.destination];
        ends.swap(0, side);

        let connection = self.table.entry(ends).or_insert_with(|| {
            let connection = Connection::new(ends);
            self.memory += connection.memory();
            Box::new(connection)
        });
        self.memory -= connection.memory();
        let is_reused = packet.syn && packet.ack.is_none() && connection.is_closing();
        if is_reused || connection.streams[side].is_reopened_by(packet) {
            connection.finish(output);
            **connection = Connection::new(ends);
        }
        connection.handle(side, packet, output);
        self.memory += connection.memory();

        if self.memory > MAX_MEMORY {
            self.make_room(output);
        }
    }

    pub(super) fn finish(self, output: &mut Output<'_>) {
        let mut connections = Vec::from_iter(self.table.into_values());
        connections.sort_unstable_by_key(|connection| connection.last);
        for mut connection in connections {
            connection.finish(output);
        }
    }

    /// Forgets half of what is held: closed and foreign connections first, then the idlest.
    fn make_room(&mut self, output: &mut Output<'_>) {
        let rank = |it: &Connection| (it.is_live_iwarp(), it.last, it.upper.ends);
        let mut victims = Vec::from_iter(self.table.values().map(|it| rank(it)));
        victims.sort_unstable();
        for (live, last, ends) in victims {
            if self.memory <= MAX_MEMORY / 2 {
                break;
            }
            if let Some(mut connection) = self.table.remove(&ends) {
                self.memory -= connection.memory();
                connection.finish(output);
                if let Some(number) = connection.upper.number.filter(|_| live) {
                    output.report(last, Some(flow(number, ends, 0)), Kind::Gap(Gap::Forgotten));
                }
            }
        }
    }
}

impl Connection {
    fn new(ends: Ends) -> Self {
        Self {
            streams: Default::default(),
            upper: Upper { ends, number: None, session: Session::default() },
            reset: false,
            last: Stamp::default(),
            packets: 0,
            repeats: 0,
        }
    }

    fn handle(&mut self, side: usize, packet: &Packet<'_>, output: &mut Output<'_>) {
        let Self { streams, upper, .. } = self;
        self.last = packet.stamp;
        self.reset |= packet.rst;
        self.packets += 1;
        self.repeats += u64::from(streams[side].is_past(packet));
        let peer = &mut streams[1 - side];
        let acked = packet.ack.and_then(|it| peer.acknowledge(it, packet.stamp));
        if packet.syn {
            upper.session.opened(side);
        }
        if !packet.rst {
            if !packet.payload.is_empty() && (peer.is_new() || peer.is_behind()) {
                upper.session.out_of_step();
            }
            streams[side].handle(packet, acked, &mut upper.sink(side, output));
        }
        let closing = self.is_closing();
        for (side, stream) in self.streams.iter_mut().enumerate() {
            stream.tick(closing, &mut self.upper.sink(side, output));
        }
    }

    fn finish(&mut self, output: &mut Output<'_>) {
        for (side, stream) in self.streams.iter_mut().enumerate() {
            stream.finish(&mut self.upper.sink(side, output));
        }
        match self.upper.number {
            Some(_) => output.count_undecoded(Reason::Repeated, self.repeats),
            None => output.count_undecoded(Reason::NotIwarp, self.packets),
        }
    }

    fn is_closing(&self) -> bool {
        self.reset || self.streams.iter().all(Stream::has_fin)
    }

    fn is_live_iwarp(&self) -> bool {
        self.upper.number.is_some() && !self.is_closing()
    }

    fn memory(&self) -> usize {
        let streams = self.streams.iter().map(Stream::memory).sum::<usize>();
        size_of::<Self>() + 2 * size_of::<Ends>() + streams + self.upper.session.memory()
    }
}

impl Upper {
    /// Where the stream of `side` goes.
    fn sink(&mut self, side: usize, output: &mut Output<'_>) -> impl FnMut(Stamp, Piece<'_>) {
        move |stamp, piece| {
            let sink = &mut |side, stamp, kind| {
                let number = *self.number.get_or_insert_with(|| output.count_connection());
                output.report(stamp, Some(flow(number, self.ends, side)), kind);
            };
            self.session.handle(side, piece, &mut Report { stamp, sink });
        }
    }
}

fn flow(connection: u64, ends: Ends, side: usize) -> Flow {
    Flow { connection, source: ends[side], destination: ends[1 - side] }
}
