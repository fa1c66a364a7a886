//! What the library takes from the heap.

use iwarp::{
    Access, Buffer, CompletionQueue, Connection, Exposed, Kind, Payload, RemoteBuffer, Work,
};

use crate::support::*;

#[test]
fn the_steady_state_allocates_nothing() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let ends = pair(&listener(), [&queue; 2]);
    for (len, depth) in [(64, 1), (64, 128), (4096, 16), (1 << 20, 2)] {
        let mut traffic = Traffic::new(len, depth);
        let region = traffic.expose(&ends.1);
        // Queues and spare buffers grow to fit the load first. How many rounds that takes depends
        // on how TCP happens to cut the stream, but one allocation in a round would never end.
        let rounds = (200 / depth).min((16 << 20) / (len * depth)).max(4);
        let steady = (0..20).any(|_| {
            let before = HEAP.total_allocated();
            (0..rounds).for_each(|_| traffic.round(&queue, &ends, region.remote()));
            HEAP.total_allocated() == before
        });
        assert!(steady, "{len} bytes at depth {depth}");
    }
}

#[test]
fn an_idle_connection_takes_under_8_kib() {
    isolate!();
    const PAIRS: usize = 50;
    let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
    for (len, depth) in [(64, 1), (200_000, 1), (64, 128)] {
        let mut traffic = Traffic::new(len, depth);
        let mut used_pair = || {
            let ends = pair(&listener, [&queue; 2]);
            let region = traffic.expose(&ends.1);
            traffic.round(&queue, &ends, region.remote());
            ends
        };
        let sockets = descriptors();
        // These pay for the working memory of the queue.
        (0..10).for_each(|_| drop(used_pair()));
        until("they are gone", || descriptors() == sockets);
        let before = HEAP.allocated();
        let idle = Vec::from_iter((0..PAIRS).map(|_| used_pair()));
        let each = || HEAP.allocated().saturating_sub(before) / (2 * PAIRS);
        until("they are small", || each() < 8 << 10);
        println!("{} bytes each, after {len} bytes at depth {depth}", each());
        drop(idle);
        until("they are gone", || descriptors() == sockets);
    }
}

/// Every kind of operation, on buffers that are used over and over.
struct Traffic {
    buffers: Vec<Buffer>,
    len: usize,
    depth: usize,
}

impl Traffic {
    fn new(len: usize, depth: usize) -> Self {
        Self { buffers: (0..2 * depth).map(|_| Buffer::zeroed(len)).collect(), len, depth }
    }

    fn expose(&self, connection: &Connection) -> Exposed {
        let region = connection.expose(Buffer::zeroed(self.len), Access::all());
        region.unwrap()
    }

    fn round(
        &mut self,
        queue: &CompletionQueue,
        (near, far): &(Connection, Connection),
        region: RemoteBuffer,
    ) {
        let copied = &[7; Payload::MAX_COPIED][..self.len.min(Payload::MAX_COPIED)];
        for (kind, copy) in
            [(Kind::Send, false), (Kind::Send, true), (Kind::Write, false), (Kind::Read, false)]
        {
            for _ in 0..self.depth {
                if kind == Kind::Send {
                    far.receive(0, self.take()).unwrap();
                }
                let work = match kind {
                    _ if copy => Work::send(0, copied),
                    Kind::Send => Work::send(0, self.take()),
                    Kind::Write => Work::write(0, self.take(), region),
                    _ => Work::read(0, self.take(), region),
                };
                near.post(work).unwrap();
            }
            for _ in 0..self.depth * if kind == Kind::Send { 2 } else { 1 } {
                let done = next(queue);
                done.result.unwrap();
                self.buffers.extend(done.memory.into_buffer());
            }
        }
        let exposed = far.expose(self.take(), Access::WRITE).unwrap();
        self.buffers.push(exposed.revoke());
    }

    fn take(&mut self) -> Buffer {
        let mut buffer = self.buffers.pop().unwrap();
        buffer.set_len(self.len);
        buffer
    }
}
