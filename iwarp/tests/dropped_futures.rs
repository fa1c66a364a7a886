//! Futures and ranges are dropped at random points, on a simulated network. No buffer may be lost, no byte
//! may land late, and no connection may die.

use std::{future::poll_fn, task::Poll, time::Duration};

use futures::{
    FutureExt,
    future::{LocalBoxFuture, join},
};
use iwarp::{
    Access, Arena, AsyncConnection, Buffer, CompletionQueue, Config, Connection, Listener,
    RemoteBuffer, Work,
};
use iwarp_harness::Network;
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use tokio::time::sleep;

/// What the peer's region holds, and what it writes in answer to a call.
const THEIRS: u8 = 0xee;
const MAX_LEN: usize = 3000;

#[derive(Clone, Debug)]
enum Step {
    Start(Kind, usize),
    Poll(Index),
    Await(Index),
    Drop(Index),
    Take(usize),
    Free(Index),
    Sleep(u64),
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Read,
    ReadInto,
    Write,
    List,
    Call,
    Receive,
}

/// One end of a connection for calls, Reads and Writes, and of one for messages.
struct Client {
    connection: AsyncConnection,
    inbox: AsyncConnection,
    sender: AsyncConnection,
    readable: RemoteBuffer,
    writable: RemoteBuffer,
    arena: Arena,
    /// Each checks its own result. That of a receive gives its message.
    futures: Vec<LocalBoxFuture<'static, Option<u8>>>,
    /// Zeroed ranges that nothing was posted with.
    bystanders: Vec<Buffer>,
    sent: u8,
    received: Vec<u8>,
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn dropping_harms_nothing(seed: u64, depth in 1..6_usize, steps in prop::collection::vec(step(), 0..80)) {
        Network::new(seed).delay(Duration::from_millis(3)).window(4000).block_on(run(depth, steps));
    }
}

fn step() -> impl Strategy<Value = Step> {
    use Kind::*;
    let kind = prop::sample::select(&[Read, ReadInto, Write, List, Call, Call, Receive][..]);
    prop_oneof![
        6 => (kind, 1..MAX_LEN).prop_map(|(kind, len)| Step::Start(kind, len)),
        2 => any::<Index>().prop_map(Step::Poll),
        1 => any::<Index>().prop_map(Step::Await),
        4 => any::<Index>().prop_map(Step::Drop),
        3 => (1..MAX_LEN).prop_map(Step::Take),
        1 => any::<Index>().prop_map(Step::Free),
        2 => (0..6_u64).prop_map(Step::Sleep),
    ]
}

async fn run(depth: usize, steps: Vec<Step>) {
    let ((connection, peer), (inbox, sender)) = (pair(depth).await, pair(depth).await);
    let readable = peer.expose(Buffer::from(vec![THEIRS; MAX_LEN]), Access::READ).unwrap();
    let writable = peer.expose(Buffer::zeroed(MAX_LEN), Access::WRITE).unwrap();
    let (arena, server) = (Arena::new(1 << 20), tokio::spawn(serve(peer, depth)));
    let mut client = Client {
        connection,
        inbox,
        sender,
        readable: readable.remote(),
        writable: writable.remote(),
        arena: arena.clone(),
        futures: Vec::new(),
        bystanders: Vec::new(),
        sent: 0,
        received: Vec::new(),
    };
    for step in steps {
        client.take_step(step).await;
    }
    client.futures.clear();
    while client.received.len() < client.sent.into() {
        client.received.push(client.inbox.receive(Buffer::zeroed(1)).await.unwrap().1[0]);
    }
    client.received.sort();
    assert!(client.received.iter().copied().eq(0..client.sent));

    // These two end behind all that was dropped.
    client.start(Kind::Call, 1).await;
    client.start(Kind::Read, 1).await;
    client.bystanders.drain(..).for_each(assert_untouched);
    let Client { connection, inbox, sender, .. } = client;
    let (closed, also_closed) = join(inbox.close_async(), sender.close_async()).await;
    closed.and(also_closed).unwrap();
    drop(inbox);
    assert_eq!(arena.available(), arena.capacity());
    connection.close_async().await.unwrap();
    server.await.unwrap();
}

impl Client {
    async fn take_step(&mut self, step: Step) {
        match step {
            Step::Start(kind, len) => {
                let future = self.start(kind, len);
                self.futures.push(future);
            }
            Step::Poll(_) | Step::Await(_) | Step::Drop(_) if self.futures.is_empty() => {}
            Step::Poll(which) => {
                let mut future = pick(&mut self.futures, which);
                match poll_fn(|cx| Poll::Ready(future.poll_unpin(cx))).await {
                    Poll::Ready(message) => self.received.extend(message),
                    Poll::Pending => self.futures.push(future),
                }
            }
            Step::Await(which) => self.received.extend(pick(&mut self.futures, which).await),
            Step::Drop(which) => drop(pick(&mut self.futures, which)),
            Step::Take(len) => self.bystanders.push(self.arena.take(len).unwrap()),
            Step::Free(_) if self.bystanders.is_empty() => {}
            Step::Free(which) => assert_untouched(pick(&mut self.bystanders, which)),
            Step::Sleep(millis) => sleep(Duration::from_millis(millis)).await,
        }
    }

    fn start(&mut self, kind: Kind, len: usize) -> LocalBoxFuture<'static, Option<u8>> {
        let (connection, mut range) = (&self.connection, self.arena.take(len).unwrap());
        let (place, mark) = (range.as_ptr(), (len % 200 + 1) as u8);
        range.fill(mark);
        let check = move |range: Buffer, byte| {
            assert_eq!((range.as_ptr(), &range[..]), (place, &vec![byte; len][..]));
            None
        };
        let (from, to) = (self.readable.slice(0, len as u64).unwrap(), self.writable);
        match kind {
            Kind::Read => {
                connection.read(range, from).map(move |it| check(it.unwrap(), THEIRS)).boxed_local()
            }
            Kind::ReadInto => {
                let read =
                    connection.read_into(connection.expose(range, Access::WRITE).unwrap(), 0, from);
                read.map(move |(result, sink)| {
                    check(result.map(|()| sink.revoke()).unwrap(), THEIRS)
                })
                .boxed_local()
            }
            Kind::Write => {
                let write = connection.write_confirmed(range, to);
                write.map(move |it| check(it.unwrap().into_buffer().unwrap(), mark)).boxed_local()
            }
            Kind::List => {
                let list = connection.post_all([
                    Work::write(0, &[mark], to),
                    Work::confirm(0),
                    Work::read(0, range, from),
                ]);
                list.map(move |it| check(it.unwrap().remove(2).into_buffer().unwrap(), THEIRS))
                    .boxed_local()
            }
            Kind::Call => {
                let exposed = connection.expose(range, Access::READ | Access::WRITE).unwrap();
                let request = exposed.remote().to_bytes();
                let call = connection
                    .call(&request, self.arena.take(request.len()).unwrap())
                    .holding(exposed);
                call.map(move |(answer, exposed)| {
                    assert_eq!(answer.unwrap()[..], request);
                    check(exposed.revoke(), THEIRS)
                })
                .boxed_local()
            }
            Kind::Receive => {
                tokio::spawn(self.sender.send(&[self.sent]));
                self.sent += 1;
                self.inbox.receive(range).map(|it| Some(it.unwrap().1[0])).boxed_local()
            }
        }
    }
}

/// Takes its time over each request, checks the memory that it names, overwrites that, and echoes the request.
async fn serve(connection: AsyncConnection, depth: usize) {
    let receive = || connection.receive(Buffer::zeroed(RemoteBuffer::LEN));
    let mut receives: Vec<_> = (0..depth).map(|_| receive()).collect();
    while let (Some(_), request) = receives.remove(0).await.unwrap() {
        receives.push(receive());
        let remote = RemoteBuffer::from_bytes(&request).unwrap();
        sleep(Duration::from_millis(remote.len % 4)).await;
        let mut value = connection.read(Buffer::zeroed(remote.len as usize), remote).await.unwrap();
        assert!(value.iter().all(|&byte| u64::from(byte) == remote.len % 200 + 1));
        value.fill(THEIRS);
        connection.post_all([Work::write(0, value, remote), Work::send(0, request)]).await.unwrap();
    }
    connection.close_async().await.unwrap();
}

async fn pair(depth: usize) -> (AsyncConnection, AsyncConnection) {
    let config = Config::default().queue_depths(depth, depth).receive_timeout(Duration::MAX);
    let (queue, listener) =
        (CompletionQueue::new().unwrap(), Listener::bind("127.0.0.1:0", &config).unwrap());
    let accept = async { listener.accept_async().await?.accept(&queue, &[]) };
    let (a, b) =
        join(Connection::connect_async(listener.local_addr(), &queue, &config), accept).await;
    (a.unwrap().into(), b.unwrap().into())
}

fn pick<T>(list: &mut Vec<T>, which: Index) -> T {
    list.remove(which.index(list.len()))
}

fn assert_untouched(range: Buffer) {
    assert!(range.iter().all(|&byte| byte == 0), "a late write");
}
