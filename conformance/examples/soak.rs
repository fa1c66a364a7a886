//! The two ends of `conformance/soak`.
//!
//! Each client thread keeps a model of the server's region, and checks all that comes back against
//! it. After each epoch, with no connection left, both processes count what they hold.

use std::{
    alloc::System,
    collections::{HashMap, VecDeque},
    env, fs,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use bytes::Buf;
use fastrand::Rng;
use iwarp::{
    Access, Atomic, Blame, Buffer, CompletionQueue, Config, Connection, Error, Kind, Listener,
    Outcome, Outgoing, RemoteBuffer, Revision, RtrSet, Work,
};

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, 256 << 20);

const REGION: usize = 256 << 10;
const LONGEST_SEND: usize = 64 << 10;
const BATCH: usize = 8;
const CLIENTS: usize = 8;
const EPOCH: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(120);
const CENSUS: &[u8] = b"census";

/// The pools of spare buffers grow in steps, up to their bound, as rare bursts call for it.
const HEAP_SLACK: u64 = 512 << 10;
const RESIDENT_SLACK: u64 = 4 << 20;

fn main() -> iwarp::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let usage = "usage: soak server ADDRESS:PORT | soak client ADDRESS:PORT SECONDS";
    match &arguments[..] {
        [role, address] if role == "server" => server(address.parse().expect(usage)),
        [role, address, seconds] if role == "client" => client(
            address.parse().expect(usage),
            Duration::from_secs(seconds.parse().expect(usage)),
        ),
        _ => Err(Error::Invalid(usage)),
    }
}

/// Gives each client a region, and echoes its Sends.
fn server(address: SocketAddr) -> iwarp::Result<()> {
    let listener = Listener::bind(address, &config())?;
    let queue = CompletionQueue::new()?;
    let sessions = Arc::new(Mutex::new(HashMap::<_, (Connection, _)>::new()));
    println!("listening");
    let (echoing, completions) = (sessions.clone(), queue.clone());
    thread::spawn(move || {
        while let Ok(done) = completions.wait(None) {
            let mut sessions = echoing.lock().unwrap();
            let Some((connection, _)) = sessions.get(&done.connection) else {
                continue;
            };
            let result = match (done.kind, done.result, done.memory.into_buffer()) {
                (_, Err(error), _) => Err(error),
                (_, Ok(Outcome::Closed), _) | (.., None) => Err(Error::Aborted),
                (Kind::Receive, _, Some(it)) => connection.send(0, it).map_err(Error::from),
                (.., Some(it)) => connection.receive(0, it).map_err(Error::from),
            };
            if let Err(error) = result {
                if error.terminate_code().is_some() && error.blame() != Blame::Peer
                    || matches!(error, Error::Protocol(_))
                {
                    eprintln!("server: {error}");
                    std::process::exit(1);
                }
                sessions.remove(&done.connection);
            }
        }
    });
    loop {
        let incoming = listener.accept()?;
        if incoming.private_data() == CENSUS {
            incoming.reject(&census().map(u64::to_be_bytes).concat())?;
            continue;
        }
        let markers = incoming.request().markers;
        let accepting = incoming.configure(|config| config.markers(markers)).prepare(&queue)?;
        let region = accepting.expose(Buffer::zeroed(REGION), Access::all())?;
        for _ in 0..BATCH {
            accepting.receive(0, Buffer::zeroed(LONGEST_SEND))?;
        }
        let mut sessions = sessions.lock().unwrap();
        let connection = accepting.accept(&region.remote().to_bytes())?;
        sessions.insert(connection.id(), (connection, region));
    }
}

fn client(address: SocketAddr, length: Duration) -> iwarp::Result<()> {
    let queues = (0..CLIENTS).map(|_| CompletionQueue::new());
    let queues = queues.collect::<Result<Vec<_>, _>>()?;
    let both = || Ok::<_, Error>([census(), server_census(address, &queues[0])?]);
    let descriptors = both()?.map(|[descriptors, ..]| descriptors);
    let (start, mut seeds) = (Instant::now(), Rng::with_seed(1));
    let mut total = Tally::default();
    let mut history = Vec::with_capacity(length.div_duration_f64(EPOCH) as usize + 2);
    println!("seconds, connections, operations, MiB checked; descriptors, heap KiB, resident KiB");
    while start.elapsed() < length || history.len() < 2 {
        let end = Instant::now() + EPOCH;
        thread::scope(|scope| {
            let spawn = |queue| {
                let rng = seeds.fork();
                scope.spawn(move || churn(address, queue, rng, end))
            };
            for thread in queues.iter().map(spawn).collect::<Vec<_>>() {
                let tally = thread.join().expect("a client failed")?;
                total.connections += tally.connections;
                total.operations += tally.operations;
                total.checked += tally.checked;
            }
            Ok::<_, Error>(())
        })?;
        // The last connections are still closing.
        let counts = loop {
            thread::sleep(10 * PAUSE);
            let counts = both()?;
            if counts.map(|[descriptors, ..]| descriptors) == descriptors {
                break counts;
            }
            assert!(end.elapsed() < PATIENCE, "descriptors leak: {counts:?}");
        };
        let [ours, theirs] = counts.map(|[fds, heap, resident]| (fds, heap >> 10, resident >> 10));
        println!(
            "{:4} {:6} {:8} {:6}; client {ours:?}, server {theirs:?}",
            start.elapsed().as_secs(),
            total.connections,
            total.operations,
            total.checked >> 20,
        );
        history.push(counts);
    }
    let (first_half, last) = (&history[..history.len() / 2], history[history.len() - 1]);
    for (end, name) in ["client", "server"].into_iter().enumerate() {
        for (index, what, slack) in [(1, "heap", HEAP_SLACK), (2, "memory", RESIDENT_SLACK)] {
            let before = first_half.iter().map(|counts| counts[end][index]).max();
            let bound = before.unwrap_or(0) + slack;
            assert!(last[end][index] <= bound, "the {name}'s {what} grows");
        }
    }
    Ok(())
}

#[derive(Default)]
struct Tally {
    connections: u64,
    operations: u64,
    checked: usize,
}

/// One connection after another until `end`, each with its own settings, length and way to end.
fn churn(
    address: SocketAddr,
    queue: &CompletionQueue,
    mut rng: Rng,
    end: Instant,
) -> iwarp::Result<Tally> {
    let mut tally = Tally::default();
    while Instant::now() < end {
        let rtrs = [RtrSet::empty(), RtrSet::SEND, RtrSet::WRITE, RtrSet::READ];
        let config = config()
            .markers(rng.bool())
            .crc(rng.bool())
            .revision([Revision::One, Revision::Two][rng.usize(..2)])
            .rtr(rtrs[rng.usize(..rtrs.len())]);
        let connection = Connection::connect(address, queue, &config)?;
        let mut session = Session {
            remote: RemoteBuffer::from_bytes(&connection.peer_private_data())?,
            connection,
            model: vec![0; REGION],
            answers: VecDeque::new(),
            echoes: VecDeque::new(),
            due: 0,
        };
        for _ in 0..rng.usize(..40) {
            (0..rng.usize(1..=BATCH)).try_for_each(|_| session.post_any(&mut rng))?;
            session.check(queue, &mut tally)?;
            thread::sleep(PAUSE);
        }
        session.read(0, REGION)?;
        session.check(queue, &mut tally)?;

        (0..rng.usize(..BATCH)).try_for_each(|_| session.post_any(&mut rng))?;
        match rng.u8(..3) {
            0 => session.connection.abort(),
            1 => {}
            _ => {
                session.check(queue, &mut tally)?;
                session.connection.close()?;
            }
        }
        drop(session.connection);
        for _ in 0..session.due {
            queue.wait(PATIENCE)?;
        }
        assert!(queue.poll().is_none(), "a completion that nothing asked for");
        tally.connections += 1;
    }
    Ok(tally)
}

struct Session {
    connection: Connection,
    remote: RemoteBuffer,
    /// The server's region, as it will be once all that is posted has run.
    model: Vec<u8>,
    /// What the Reads and atomics in flight must give.
    answers: VecDeque<Vec<u8>>,
    echoes: VecDeque<Vec<u8>>,
    /// Completions still to come.
    due: usize,
}

impl Session {
    fn post_any(&mut self, rng: &mut Rng) -> iwarp::Result<()> {
        let magnitude = rng.u32(..=REGION.ilog2());
        let len = rng.usize(..=1 << magnitude);
        let at = rng.usize(..=REGION - len);
        let mut data = vec![0; len];
        rng.fill(&mut data);
        let work = match rng.u8(..7) {
            0 | 1 => return self.read(at, len),
            2 | 3 => {
                self.model[at..at + len].copy_from_slice(&data);
                // Unfenced, it could show in an earlier Read.
                Work::write(0, data, self.remote.slice(at as u64, len as u64)?).fence()
            }
            4 | 5 => {
                data.truncate(LONGEST_SEND);
                self.connection.receive(0, Buffer::zeroed(LONGEST_SEND))?;
                self.due += 1;
                self.echoes.push_back(data.clone());
                Work::send(0, data)
            }
            _ => {
                let (at, add) = (8 * rng.usize(..REGION / 8), rng.u64(..));
                let word = &mut self.model[at..at + 8];
                self.answers.push_back(word.to_vec());
                let sum = (&word[..]).get_u64_ne().wrapping_add(add);
                word.copy_from_slice(&sum.to_ne_bytes());
                Work::atomic(0, self.remote.slice(at as u64, 8)?, Atomic::fetch_add(add))
            }
        };
        self.due += 1;
        Ok(self.connection.post(work)?)
    }

    fn read(&mut self, at: usize, len: usize) -> iwarp::Result<()> {
        self.answers.push_back(self.model[at..at + len].to_vec());
        self.due += 1;
        let from = self.remote.slice(at as u64, len as u64)?;
        Ok(self.connection.read(0, Buffer::zeroed(len), from)?)
    }

    fn check(&mut self, queue: &CompletionQueue, tally: &mut Tally) -> iwarp::Result<()> {
        for _ in 0..std::mem::take(&mut self.due) {
            let done = queue.wait(PATIENCE)?;
            tally.operations += 1;
            let got = match done.result? {
                Outcome::Fetched(value) => value.to_ne_bytes().to_vec(),
                _ => done.memory.as_slice().unwrap_or_default().to_vec(),
            };
            let expected = match done.kind {
                Kind::Read | Kind::Atomic => self.answers.pop_front(),
                Kind::Receive => self.echoes.pop_front(),
                _ => continue,
            };
            tally.checked += got.len();
            assert!(expected == Some(got), "wrong data in a {:?}", done.kind);
        }
        Ok(())
    }
}

/// With deadlines that a run of lost packets does not reach, and CRCs left to the client.
fn config() -> Config {
    Config::default()
        .crc(false)
        .startup_timeout(PATIENCE)
        .receive_timeout(PATIENCE / 4)
        .close_timeout(PATIENCE / 4)
}

/// This process's descriptors, heap bytes and resident bytes.
fn census() -> [u64; 3] {
    let heap = HEAP.allocated() as u64;
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.split("VmRSS:").nth(1).unwrap().split_whitespace();
    let kibibytes: u64 = { resident }.next().unwrap().parse().unwrap();
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
    [descriptors as u64, heap, kibibytes << 10]
}

fn server_census(address: SocketAddr, queue: &CompletionQueue) -> iwarp::Result<[u64; 3]> {
    match Outgoing::new(address, queue, &config())?.connect(CENSUS) {
        Err(Error::Rejected(rejection)) => {
            let mut counts = &rejection.reply.private_data[..];
            Ok([(); 3].map(|()| counts.get_u64()))
        }
        Err(error) => Err(error),
        Ok(_) => Err(Error::Invalid("not a soak server")),
    }
}
