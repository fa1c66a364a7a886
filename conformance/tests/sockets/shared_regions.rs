//! One region under several connections and threads at once.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use iwarp::{
    Access, Atomic, Buffer, CompletionQueue, Connection, Exposed, Outcome, RemoteBuffer,
    SharedRegion, Work,
};

use crate::support::*;

#[test]
fn atomics_are_atomic_across_connections() {
    isolate!();
    const EACH: u64 = 2000;
    // The second word has an aligned tagged offset, and an address that is not.
    for base in [0, 5] {
        let region = SharedRegion::new(Buffer::zeroed(24));
        let clients = [(); 4].map(|()| Client::new(&region, base));
        let mut fetched = thread::scope(|scope| {
            let threads = clients.each_ref().map(|client| scope.spawn(|| client.count(EACH)));
            threads.map(|thread| thread.join().unwrap()).concat()
        });
        fetched.sort();
        assert!(fetched.into_iter().eq(0..4 * EACH));
    }
}

#[test]
fn a_race_tears_no_aligned_word_and_fails_no_crc() {
    isolate!();
    const LEN: usize = 1 << 16;
    let (region, done) = (SharedRegion::new(Buffer::zeroed(LEN)), AtomicBool::new(false));
    let [writer, reader] = [(); 2].map(|()| Client::new(&region, 0));
    let whole = |word: &[u8]| assert!(word.iter().all(|&byte| byte == word[0]), "{word:?}");
    let values = || (0..=255u8).cycle().take_while(|_| !done.load(Ordering::Relaxed));
    thread::scope(|scope| {
        scope.spawn(|| {
            for value in values() {
                let mut word = [value; 8];
                region.write_at(8, &[value; LEN - 8]).unwrap();
                region.write_at(0, &word).unwrap();
                region.read_at(0, &mut word).unwrap();
                whole(&word);
            }
        });
        scope.spawn(|| {
            for value in values() {
                writer.run(Work::write(0, &[value; 8], writer.part(0, 8)));
                writer.run(Work::confirm(0));
            }
        });
        for _ in 0..100 {
            reader.run(Work::read(0, Buffer::zeroed(LEN), reader.part(0, LEN)));
            let word = reader.run(Work::read(0, Buffer::zeroed(8), reader.part(0, 8)));
            whole(&word.into_buffer().unwrap());
        }
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn whoever_sees_the_last_byte_of_a_write_has_the_rest() {
    isolate!();
    const LEN: usize = 100_001;
    let region = SharedRegion::new(Buffer::zeroed(LEN));
    let (client, mut seen) = (Client::new(&region, 0), vec![0; LEN]);
    for value in 1..=20 {
        let write = Work::write(0, vec![value; LEN], client.part(0, LEN));
        client.connection.post(write.unsignalled()).unwrap();
        while seen[LEN - 1] != value {
            region.read_at(LEN - 1, &mut seen[LEN - 1..]).unwrap();
        }
        region.read_at(0, &mut seen).unwrap();
        assert!(seen == [value; LEN]);
    }
}

/// A connection to the region. Each of its two ends has a queue of its own.
struct Client {
    queue: CompletionQueue,
    connection: Connection,
    exposed: Exposed<SharedRegion>,
    _server: Connection,
}

impl Client {
    fn new(region: &SharedRegion, base: u64) -> Self {
        let [queue, far] = [(); 2].map(|()| CompletionQueue::new().unwrap());
        let (connection, server) = pair(&listener(), [&queue, &far]);
        let exposed = server.expose_at(region.clone(), Access::all(), base).unwrap();
        Self { queue, connection, exposed, _server: server }
    }

    fn part(&self, offset: u64, len: usize) -> RemoteBuffer {
        RemoteBuffer { offset, len: len as u64, ..self.exposed.remote() }
    }

    fn run(&self, work: Work<'_>) -> iwarp::Completion {
        self.connection.post(work).unwrap();
        let done = next(&self.queue);
        assert_matches!(done.result, Ok(_));
        done
    }

    /// Adds one to the word at tagged offset 8 so many times, and gives what it held before each.
    fn count(&self, times: u64) -> Vec<u64> {
        const BURST: u64 = 100;
        let add = |_| Work::atomic(0, self.part(8, 8), Atomic::FetchAdd { add: 1, mask: 0 });
        let fetched = |_| match next(&self.queue).result {
            Ok(Outcome::Fetched(value)) => value,
            other => panic!("{other:?}"),
        };
        let burst = |_| {
            self.connection.post_all((0..BURST).map(add)).unwrap();
            (0..BURST).map(fetched)
        };
        (0..times / BURST).flat_map(burst).collect()
    }
}
