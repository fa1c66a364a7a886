//! The engine's own API over loopback, as a verbs front uses it.
#![allow(unsafe_code)]

use std::{
    ptr::NonNull,
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use iwarp_engine::{
    rdmap::{
        AfterReply, Kind, Operation, Outcome, State, Work,
        ddp::{Access, AccessError, Grant, Stag, TaggedBuffers},
        mpa::policy::FirstSend,
        wire::Address,
    },
    *,
};

#[test]
fn sends_and_receives_complete_on_their_own_queues() {
    let [client, server] = connected(&domain());
    server.receive(1);
    client.receive(2);
    client.post(3, Operation::SEND, b"ping");
    server.post(4, Operation::SEND, b"pong");
    let queues = [&server.receives, &client.receives, &client.sends, &server.sends];
    let done = queues.map(|queue| client.next(queue));
    assert_eq!(done.each_ref().map(|it| it.id), [1, 2, 3, 4]);
    assert_eq!([&done[0].buffer, &done[1].buffer], [b"ping", b"pong"]);
    assert!(queues.iter().all(|queue| queue.pop().is_none()));
}

#[test]
fn work_posted_before_there_is_a_peer_waits_for_one() {
    let [first, second] = [(); 2].map(|()| End::new(&domain()));
    first.receive(1);
    second.post(2, Operation::SEND, b"soon");
    assert!(second.sends.pop().is_none() && second.state() == State::Idle);
    // Neither had a role until now.
    second.connect_to(&first);
    assert_eq!(first.next(&first.receives).buffer, b"soon");
    assert_eq!(second.next(&second.sends).outcome, Outcome::Done);
}

#[test]
fn a_queue_pair_that_never_had_a_peer_flushes_its_work_and_is_freed() {
    let domain = domain();
    let end = End::new(&domain);
    end.receive(1);
    end.post(2, Operation::SEND, b"");
    end.pair.lock().unwrap().change(|link, _| link.0.stream_mut().abort());
    let done = [&end.receives, &end.sends].map(|queue| end.next(queue));
    assert_eq!(done.map(|it| (it.id, it.outcome)), [(1, Outcome::Flushed), (2, Outcome::Flushed)]);
    drop(end);
    // The worker may be in the middle of a run.
    let start = Instant::now();
    while Arc::strong_count(&domain) > 1 {
        assert!(start.elapsed() < PATIENCE, "the shard has kept the queue pair");
        std::thread::yield_now();
    }
}

#[test]
fn a_domains_key_serves_all_its_queue_pairs_and_no_peer_can_invalidate_it() {
    let shared = domain();
    let (memory, stag) = register(&shared, Access::all(), Sharing::Domain);
    let [first, second] = [(); 2].map(|()| connected(&shared));
    assert!(write(&first, stag, 0, b"ab") && write(&second, stag, 2, b"cd"));
    assert!(!write(&connected(&domain()), stag, 4, b"ef"), "through another domain");
    assert!(!invalidate(&first, stag) && write(&second, stag, 6, b"gh"));
    shared.revoke(stag).unwrap();
    assert!(!write(&second, stag, 0, b"ij"));
    assert_eq!(&bytes(memory), b"abcd\0\0gh");
}

#[test]
fn a_streams_key_serves_no_other() {
    let shared = domain();
    let [own, other] = [(); 2].map(|()| connected(&shared));
    let (memory, stag) = register(&shared, Access::WRITE, Sharing::Stream(own[1].id()));
    assert!(!write(&other, stag, 0, b"no") && write(&own, stag, 2, b"ok"));
    let denial = other[1].pair.lock().unwrap().0.denial().unwrap();
    assert_eq!((denial.stag, denial.error), (stag, AccessError::InvalidStag));
    assert!(invalidate(&own, stag) && !write(&own, stag, 4, b"no"));
    assert_eq!(&bytes(memory), b"\0\0ok\0\0\0\0");
}

#[test]
fn a_window_opens_a_part_of_a_region_with_rights_and_offsets_of_its_own() {
    let shared = domain();
    let (memory, region) = register(&shared, Access::empty(), Sharing::Domain);
    let window = shared.allocate_window().unwrap();
    let writes = |stag, offset, bytes| write(&connected(&shared), stag, offset, bytes);
    assert!(!writes(window, 100, b"no"), "before it is bound");
    assert_eq!(bind(&shared, window, (region, 5), None), Err(KeyError::Range(AccessError::Bounds)));
    bind(&shared, window, (region, 2), None).unwrap();
    assert!(writes(window, 102, b"ok") && !writes(window, 103, b"no") && !writes(region, 0, b"no"));
    assert_eq!(bind(&shared, window, (region, 0), None), Err(KeyError::Bound));
    assert_eq!(shared.revoke(region), Err(KeyError::Bound));
    shared.unbind(window).unwrap();
    assert!(!writes(window, 100, b"no"));
    shared.revoke(region).unwrap();
    assert_eq!(&bytes(memory), b"\0\0\0\0ok\0\0");
}

#[test]
fn a_window_that_its_peer_invalidates_can_be_bound_again_under_a_new_key() {
    let shared = domain();
    let (memory, region) = register(&shared, Access::empty(), Sharing::Domain);
    let (ends, old) = (connected(&shared), shared.allocate_window().unwrap());
    let (new, stream) = (Stag(old.0 ^ 1), Some(ends[1].id()));
    bind(&shared, old, (region, 0), stream).unwrap();
    assert!(write(&ends, old, 100, b"ab") && invalidate(&ends, old));
    bind(&shared, new, (region, 4), stream).unwrap();
    assert!(write(&ends, new, 100, b"cd") && !write(&ends, old, 102, b"no"));
    shared.revoke(new).unwrap();
    shared.revoke(region).unwrap();
    assert_eq!(&bytes(memory), b"ab\0\0cd\0\0");
}

#[test]
fn an_atomic_that_another_stream_overtakes_loses_nothing() {
    let shared = domain();
    let (memory, stag) = register(&shared, Access::ATOMIC, Sharing::Domain);
    // SAFETY: each has a stream of its own.
    let accessor = || unsafe { Accessor::new(&shared, StreamId::unique()) };
    let overtaking = Once::new();
    let before = accessor().update(stag, 0, |word| {
        overtaking.call_once(|| assert_eq!(accessor().update(stag, 0, |word| word + 10), Ok(0)));
        word + 1
    });
    assert_eq!((before, u64::from_ne_bytes(bytes(memory))), (Ok(10), 11));
}

/// Longer than anything takes on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// A queue pair with two completion queues.
struct End {
    pair: QueuePair<Front>,
    sends: Arc<CompletionQueue<Done>>,
    receives: Arc<CompletionQueue<Done>>,
}

struct Front(TcpLink<Vec<u8>>);

type Cx<'a> = Context<'a, Done, Vec<u8>>;

struct Done {
    id: u64,
    outcome: Outcome,
    buffer: Vec<u8>,
}

fn domain() -> Arc<Domain> {
    Arc::new(Domain::new().unwrap())
}

/// A client with a domain of its own, and its server in `served`.
fn connected(served: &Arc<Domain>) -> [End; 2] {
    let [client, server] = [&domain(), served].map(End::new);
    client.connect_to(&server);
    [client, server]
}

/// Eight bytes from tagged offset 0.
fn register(domain: &Domain, access: Access, sharing: Sharing) -> (&'static AtomicU64, Stag) {
    let memory: &AtomicU64 = Box::leak(Box::default());
    let (start, grant) = (NonNull::from(memory).cast(), Grant { base: 0, len: 8, access });
    // SAFETY: the word is atomic, and is never freed.
    (memory, unsafe { domain.register(Region { start, grant, sharing }, None) }.unwrap())
}

fn bytes(memory: &AtomicU64) -> [u8; 8] {
    memory.load(Ordering::Relaxed).to_ne_bytes()
}

/// Opens four bytes to Writes, from tagged offset 100.
fn bind(
    domain: &Domain,
    window: Stag,
    at: (Stag, u64),
    stream: Option<StreamId>,
) -> Result<(), KeyError> {
    // SAFETY: every region here is writable.
    unsafe { domain.bind(window, at, Grant { base: 100, len: 4, access: Access::WRITE }, stream) }
}

/// Whether the server takes a Write.
fn write(ends: &[End; 2], stag: Stag, offset: u64, bytes: &[u8]) -> bool {
    survives(ends, &[(Operation::Write(Address { stag, offset }), bytes), (Operation::SEND, b"")])
}

/// Whether the server takes a Send with Invalidate.
fn invalidate(ends: &[End; 2], stag: Stag) -> bool {
    survives(ends, &[(Operation::Send { solicited: false, invalidate: Some(stag) }, b"")])
}

/// Whether the server gets as far as the Send that ends `list`.
fn survives([client, server]: &[End; 2], list: &[(Operation, &[u8])]) -> bool {
    server.receive(0);
    let mut locked = client.pair.lock().unwrap();
    for &(operation, bytes) in list {
        locked.0.post(Work::new(0, operation, bytes.to_vec())).unwrap();
    }
    locked.flush();
    drop(locked);
    server.next(&server.receives).outcome != Outcome::Flushed
}

impl End {
    fn new(domain: &Arc<Domain>) -> Self {
        let [sends, receives] = [(); 2].map(|()| Arc::new(CompletionQueue::new()));
        let queues = Queues { send: sends.clone(), receive: receives.clone() };
        let front = Front(TcpLink::new(&config(), domain.clone()));
        Self { pair: QueuePair::new(&Shard::shared().unwrap(), queues, front), sends, receives }
    }

    fn connect_to(&self, server: &Self) {
        let (shard, on_request) = (server.pair.shard(), Arc::new(Signal::default()));
        let any_port = "127.0.0.1:0".parse().unwrap();
        let listener = Listener::bind(shard, any_port, &config(), on_request.clone()).unwrap();
        self.start(
            Origin::Dial(vec![listener.local_addr()]),
            Step::Connect(b"", AfterReply::Proceed),
        );
        let request = shard.wait(&on_request, Some(PATIENCE), || listener.pop()).unwrap();
        server.start(Origin::Respond(request), Step::Accept(b"", FirstSend::Hold));
    }

    fn start(&self, origin: Origin, step: Step<'_>) {
        self.pair.lock().unwrap().change(|link, cx| {
            link.0.attach(origin, &mut cx.io).unwrap();
            link.0.start(step, &mut cx.io).unwrap();
        });
    }

    fn post(&self, id: u64, operation: Operation, bytes: &[u8]) {
        let mut locked = self.pair.lock().unwrap();
        locked.0.post(Work::new(id, operation, bytes.to_vec())).unwrap();
        locked.posted(Post::Signalled);
    }

    /// Posts a receive of four bytes, for which no message is waiting.
    fn receive(&self, id: u64) {
        let posted = self.pair.lock().unwrap().0.post_receive(id, vec![0; 4]);
        assert_eq!(posted.unwrap(), Receive::Waiting);
    }

    fn next(&self, queue: &CompletionQueue<Done>) -> Done {
        self.pair.shard().wait(queue.on_completion(), Some(PATIENCE), || queue.pop()).unwrap()
    }

    fn state(&self) -> State {
        self.pair.lock().unwrap().status().state
    }

    fn id(&self) -> StreamId {
        self.pair.lock().unwrap().0.id()
    }
}

fn config() -> Config {
    let mut config = Config::default();
    config.protocol.startup_timeout = PATIENCE;
    config
}

impl Entry for Done {
    fn is_solicited(&self) -> bool {
        false
    }
}

impl Link for Front {
    type Buffer = Vec<u8>;
    type Completion = Done;

    fn receive(&mut self, events: &Events, cx: &mut Cx<'_>) {
        self.0.receive(events, &mut cx.io);
    }

    fn transmit(&mut self, transmit: Transmit, cx: &mut Cx<'_>) {
        self.0.transmit(transmit, &mut cx.io);
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Cx<'_>) {
        self.0.handle_timeout(now, &mut cx.io);
    }

    fn settle(&mut self, cx: &mut Cx<'_>) -> Status {
        let status = self.0.settle(&mut cx.io);
        cx.complete(|out| {
            self.0.poll_completions(|done| {
                let queue = if done.kind == Kind::Receive { Queue::Receive } else { Queue::Send };
                let buffer = std::mem::take(done.buffer);
                out.push(queue, Done { id: done.id, outcome: done.outcome, buffer });
            })
        });
        status
    }

    fn trim(&mut self) {
        self.0.trim();
    }
}
