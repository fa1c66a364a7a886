//! Applications that are busy elsewhere: a card serves their peers all the same.

use std::{
    hint::{black_box, spin_loop},
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU8, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use iwarp::{
    Access, Buffer, Completion, CompletionQueue, Config, Connection, Exposed, Kind, Listener,
    Outgoing, RemoteBuffer, SharedRegion, State, Work,
};

use crate::{
    bare::MIB,
    congestion::{connect, listen},
    ends::LOOPBACK,
    measure::{Bench, Goal, Unit, median, time},
};

pub(crate) const PLACING: &str = "TCP with a placing thread";
const BURST: usize = 32;

/// Long enough to look like an application that only polls.
const POLLING: Duration = Duration::from_micros(200);
const COMPUTING: Duration = Duration::from_millis(1);

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    let kind = (Unit::Seconds, Goal::AtMost(1.3));
    let name = "A Write to an application that has polled, and spins on memory";
    bench.compare((name, PLACING), kind, write_to_spinner, bare_write_to_spinner)?;
    let name = "A Read of an application that has polled, and computes";
    bench.compare((name, PLACING), kind, read_of_computer, bare_read_of_computer)?;
    let name = "The end of a burst, after its application has gone to sleep";
    bench.measure(name, (Unit::Seconds, Goal::AtMost(100e-6)), abandoned_burst)?;
    bench.compare(
        ("64 B Reads of a `SharedRegion`, beside 64 MiB copies in it", "the copies elsewhere"),
        (Unit::PerSecond, Goal::AtLeast(0.9)),
        |time| reads_beside_copies(true, time),
        |time| reads_beside_copies(false, time),
    )
}

/// One end of a connection, with a region of its own and the other's.
struct End {
    queue: CompletionQueue,
    connection: Connection,
    region: Exposed<SharedRegion>,
    remote: RemoteBuffer,
}

/// Runs a server and a client, each with a region of `len` bytes, and gives the client's result.
fn ends(
    len: usize,
    server: impl FnOnce(&End) -> Result<()> + Send,
    client: impl FnOnce(&End) -> Result<f64> + Send,
) -> Result<f64> {
    let config = Config::default();
    let expose = |connection: &Connection| {
        connection.expose(SharedRegion::new(vec![0; len].into()), Access::READ | Access::WRITE)
    };
    let finish = |queue, connection: Connection, region| {
        let remote = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
        connection.established(None)?;
        anyhow::Ok(End { queue, connection, region, remote })
    };
    LOOPBACK.run_iwarp(
        &config,
        |listener: Listener| {
            let queue = CompletionQueue::new()?;
            let accepting = listener.accept()?.prepare(&queue)?;
            let region = expose(&accepting)?;
            let end = finish(queue, accepting.accept(&region.remote().to_bytes())?, region)?;
            server(&end)?;
            Ok(end.connection.close()?)
        },
        |address| {
            let queue = CompletionQueue::new()?;
            let outgoing = Outgoing::new(address, &queue, &config)?;
            let region = expose(&outgoing)?;
            let end = finish(queue, outgoing.connect(&region.remote().to_bytes())?, region)?;
            let value = client(&end);
            end.connection.close()?;
            value
        },
    )
}

impl End {
    fn spin(&self) -> Completion {
        loop {
            if let Some(completion) = self.queue.poll() {
                return completion;
            }
        }
    }

    /// Reads a second, one at a time.
    fn read_rate(&self, duration: Duration) -> Result<f64> {
        let mut sink = Some(Buffer::zeroed(64));
        let each = time(duration, || {
            self.connection.read(0, sink.take().context("the sink")?, self.remote)?;
            let done = self.spin();
            anyhow::ensure!(done.kind == Kind::Read, "a stray completion");
            sink = Some(done.into_buffer()?);
            Ok(())
        });
        Ok(each?.recip())
    }

    fn poll_for(&self, time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            self.queue.poll();
        }
    }

    /// Spins on the first byte of the region until it is not `old`.
    fn await_change(&self, old: u8) -> Result<u8> {
        let mut byte = [old];
        while byte == [old] {
            self.region.read_at(0, &mut byte)?;
        }
        Ok(byte[0])
    }

    /// Writes `ball`, and polls until the queue has been empty a few times.
    fn hit(&self, ball: u8) -> Result<()> {
        self.connection.write(0, &[ball], self.remote)?;
        self.spin().result?;
        (0..8).for_each(|_| _ = self.queue.poll());
        Ok(())
    }
}

/// Ends a rally.
const LAST: u8 = u8::MAX;

/// The median of what `round` gives, over `duration`.
fn median_of_rounds(
    duration: Duration,
    mut round: impl FnMut() -> Result<Duration>,
) -> Result<f64> {
    let mut times = Vec::new();
    time(duration, || round().map(|time| times.push(time.as_secs_f64())))?;
    Ok(median(times))
}

/// The time of one leg, where `hit` sends a ball and `await_change` spins on the other end's.
fn rally(
    duration: Duration,
    mut hit: impl FnMut(u8) -> Result<()>,
    await_change: impl Fn(u8) -> Result<u8>,
) -> Result<f64> {
    let mut ball = 0;
    let leg = median_of_rounds(duration, || {
        let start = Instant::now();
        hit(ball % 2 + 1)?;
        ball = await_change(ball)?;
        Ok(start.elapsed() / 2)
    });
    hit(LAST)?;
    leg
}

fn return_balls(
    mut hit: impl FnMut(u8) -> Result<()>,
    await_change: impl Fn(u8) -> Result<u8>,
) -> Result<()> {
    let mut ball = await_change(0)?;
    while ball != LAST {
        hit(ball)?;
        ball = await_change(ball)?;
    }
    Ok(())
}

fn write_to_spinner(duration: Duration) -> Result<f64> {
    ends(
        1,
        |end| return_balls(|ball| end.hit(ball), |old| end.await_change(old)),
        |end| rally(duration, |ball| end.hit(ball), |old| end.await_change(old)),
    )
}

/// Runs `main` while a second thread, on the same core, sleeps in `recv` and gives `place` each byte.
fn with_placing_thread<T>(
    socket: &TcpStream,
    place: impl Fn(u8) -> Result<()> + Send,
    main: impl FnOnce() -> Result<T>,
) -> Result<T> {
    socket.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut byte = [0];
            while (&mut &*socket).read_exact(&mut byte).is_ok() && place(byte[0]).is_ok() {}
        });
        let value = main();
        socket.shutdown(Shutdown::Write)?;
        value
    })
}

pub(crate) fn bare_write_to_spinner(duration: Duration) -> Result<f64> {
    type Hit<'a> = &'a mut dyn FnMut(u8) -> Result<()>;
    fn play<T>(
        socket: TcpStream,
        game: impl FnOnce(Hit<'_>, &dyn Fn(u8) -> Result<u8>) -> Result<T>,
    ) -> Result<T> {
        let memory = AtomicU8::new(0);
        let place = |byte| {
            memory.store(byte, Ordering::Release);
            Ok(())
        };
        let await_change = |old| loop {
            match memory.load(Ordering::Acquire) {
                byte if byte == old => spin_loop(),
                byte => return Ok(byte),
            }
        };
        with_placing_thread(&socket, place, || {
            game(&mut |ball| Ok((&socket).write_all(&[ball])?), &await_change)
        })
    }
    LOOPBACK.run(
        listen,
        |listener| play(listener.accept()?.0, |hit, await_change| return_balls(hit, await_change)),
        |address| play(connect(address)?, |hit, await_change| rally(duration, hit, await_change)),
    )
}

fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// The server polls, says that it has, and computes. The client then times a Read.
fn read_of_computer(duration: Duration) -> Result<f64> {
    let (computing, over) = (AtomicBool::new(false), AtomicBool::new(false));
    ends(
        64,
        |end| {
            while !over.load(Ordering::Relaxed) {
                end.poll_for(POLLING);
                computing.store(true, Ordering::Relaxed);
                compute(COMPUTING);
                computing.store(false, Ordering::Relaxed);
            }
            Ok(())
        },
        |end| {
            let mut sink = Some(Buffer::zeroed(64));
            let time = median_of_rounds(duration, || {
                for awaited in [false, true] {
                    while computing.load(Ordering::Relaxed) != awaited {
                        end.queue.poll();
                    }
                }
                let start = Instant::now();
                end.connection.read(0, sink.take().context("the sink")?, end.remote)?;
                sink = Some(end.spin().into_buffer()?);
                Ok(start.elapsed())
            });
            over.store(true, Ordering::Relaxed);
            time
        },
    )
}

fn bare_read_of_computer(duration: Duration) -> Result<f64> {
    let over = AtomicBool::new(false);
    LOOPBACK.run(
        listen,
        |listener| {
            let socket = listener.accept()?.0;
            with_placing_thread(
                &socket,
                |_| Ok((&socket).write_all(&[0; 64])?),
                || {
                    while !over.load(Ordering::Relaxed) {
                        spin_loop();
                    }
                    Ok(())
                },
            )
        },
        |address| {
            let mut socket = connect(address)?;
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
            let time = median_of_rounds(duration, || {
                compute(POLLING + COMPUTING);
                let start = Instant::now();
                socket.write_all(&[0])?;
                while socket.read(&mut [0; 64]).is_err() {}
                Ok(start.elapsed())
            });
            over.store(true, Ordering::Relaxed);
            time
        },
    )
}

/// From the last post of a burst to its arrival, at a peer that polls.
fn abandoned_burst(duration: Duration) -> Result<f64> {
    let arrival = Mutex::new(Instant::now());
    let arrived = || arrival.lock().unwrap_or_else(|poison| poison.into_inner());
    ends(
        1,
        |end| {
            (0..BURST).try_for_each(|_| end.connection.receive(0, Buffer::zeroed(64)))?;
            while let message = end.spin()
                && !message.is_closed()
            {
                *arrived() = Instant::now();
                end.connection.receive(0, message.into_buffer()?)?;
            }
            Ok(())
        },
        |end| {
            median_of_rounds(duration, || {
                end.poll_for(POLLING);
                (0..BURST)
                    .try_for_each(|_| end.connection.post(Work::send(0, &[1; 64]).unsignalled()))?;
                let posted = Instant::now();
                thread::sleep(6 * COMPUTING);
                Ok(arrived().saturating_duration_since(posted))
            })
        },
    )
}

/// Reads a second, while the server copies 64 MiB at a time: `within` the region, or into another.
fn reads_beside_copies(within: bool, duration: Duration) -> Result<f64> {
    const COPY: usize = 64 * MIB;
    let copying = AtomicBool::new(false);
    ends(
        64 + COPY,
        |end| {
            let (bytes, other) = (vec![1; COPY], SharedRegion::new(vec![0; 64 + COPY].into()));
            while end.connection.state() == State::Established {
                if within {
                    end.region.write_at(64, &bytes)?
                } else {
                    black_box(&other).write_at(64, &bytes)?
                }
                copying.store(true, Ordering::Relaxed);
            }
            Ok(())
        },
        |end| {
            while !copying.load(Ordering::Relaxed) {
                spin_loop();
            }
            end.read_rate(duration)
        },
    )
}

pub(crate) fn reads_of_sleeper(duration: Duration) -> Result<f64> {
    let (done, awaited) = mpsc::channel::<()>();
    ends(
        64,
        move |_| Ok(awaited.recv()?),
        move |end| end.read_rate(duration).inspect(|_| _ = done.send(())),
    )
}
