//! Two machines, with applications that retry an operation only when its topic is announced.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::Buffer;
use iwarp_channel::{
    Error, Ledger,
    machine::{CallId, Landed, RequestId, Stop, Ticket, Topic, Window},
    wire::{Hello, Limits},
};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::net::{self, End, Port, Wire};

const STREAMS: u16 = 3;

/// Nobody reads this stream until everything else is done.
const STALLED: u16 = 0;

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn everything_arrives_once_and_in_order(limits in [limits(), limits()], steps in steps()) {
        let mut world = World::after(limits, &steps);
        world.finish();
        for host in &world.hosts {
            for task in &host.tasks {
                let excused = match task.job {
                    Job::Send(stream) | Job::Confirm(Ticket { stream, .. }) => stream == STALLED,
                    Job::Take(_) | Job::Serve => true,
                    _ => false,
                };
                prop_assert!(excused, "{task:?} is stuck");
            }
            prop_assert!(host.port.exposed.iter().all(|it| it.strong_count() == 0));
        }
        world.unstall();
        for (near, far) in [(0, 1), (1, 0)] {
            prop_assert!(world.hosts[near].unsent.iter().all(VecDeque::is_empty));
            prop_assert_eq!(world.hosts[near].sent, world.hosts[far].taken);
        }
        world.step(0, &Step::Close);
        world.settle();
        for host in &world.hosts {
            prop_assert!(host.tasks.is_empty(), "{:?}", host.tasks);
            prop_assert_eq!(host.end.closed().unwrap().in_doubt(), 0);
        }
    }

    #[test]
    fn a_close_at_any_time_is_clean(
        limits in [limits(), limits()],
        before in steps(),
        closers in prop::sample::subsequence(vec![0, 1], 1..=2),
        after in steps(),
    ) {
        let mut world = World::after(limits, &before);
        closers.iter().for_each(|&side| world.step(side, &Step::Close));
        after.iter().for_each(|(side, step)| world.step(*side, step));
        world.finish();
        world.unstall();
        for (near, far) in [(0, 1), (1, 0)] {
            world.check_ledger(near, &world.hosts[near].end.closed().unwrap());
            prop_assert!(world.hosts[near].tasks.is_empty());
            prop_assert_eq!(world.hosts[near].sent, world.hosts[far].taken);
        }
    }

    #[test]
    fn a_graceful_close_loses_no_request_that_was_seen(
        limits in [limits(), limits()],
        before in steps(),
        after in steps(),
    ) {
        let mut world = World::after(limits, &before);
        world.step(0, &Step::CloseGracefully);
        after.iter().for_each(|(side, step)| world.step(*side, step));
        world.finish();
        world.unstall();
        for host in &world.hosts {
            prop_assert!(host.end.closed().is_ok() && host.tasks.is_empty(), "{:?}", host.tasks);
        }
    }

    #[test]
    fn a_cut_ends_every_wait_with_a_true_ledger(limits in [limits(), limits()], steps in steps()) {
        let mut world = World::after(limits, &steps);
        world.cut();
        world.finish();
        world.unstall();
        for side in 0..2 {
            let host = &world.hosts[side];
            let Err(Error::Lost { ledger, .. }) = host.end.check_open() else {
                panic!("the channel outlived its connection");
            };
            world.check_ledger(side, &ledger);
            prop_assert!(host.tasks.is_empty(), "{:?}", host.tasks);
            prop_assert!(host.port.exposed.iter().all(|it| it.strong_count() == 0));
            prop_assert!(!host.end.has_messages());
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// A message that is this many 255ths of the longest.
    Send(u16, u8),
    /// Both ends send on every stream, and nothing is delivered meanwhile.
    Storm,
    Take(u16),
    TakeAny,
    Confirm(u16),
    Call(Plan),
    Cancel(usize),
    Request,
    /// Takes a request before its body, and reads that into a sink.
    Unread,
    Respond(usize),
    Run,
    Flush,
    Deliver,
    Complete,
    Tick,
    Close,
    CloseGracefully,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    request: usize,
    response: Option<usize>,
    window: u32,
    hurried: bool,
    header: usize,
    sink: bool,
}

fn limits() -> impl Strategy<Value = Limits> {
    let least = Limits::MINIMUM;
    let random = (3..9u16, 64..200u32, 1..4u16, 64..400u32, 256..600u32);
    let random = random.prop_map(move |it| Limits {
        receives: it.0,
        receive_size: it.1,
        calls: it.2,
        stream_window: it.3,
        max_body: it.4,
        ..least
    });
    prop_oneof![Just(least), random].prop_map(|limits| Limits { streams: STREAMS.into(), ..limits })
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let response = prop::option::weighted(0.9, 0..=256usize);
    let window = prop_oneof![3 => Just(256u32), 1 => 0..256u32];
    let plan =
        (4..=256usize, response, window, prop::bool::weighted(0.3), 0..=16usize, any::<bool>());
    let step = prop_oneof![
        6 => (0..STREAMS, any::<u8>()).prop_map(|(stream, len)| Step::Send(stream, len)),
        3 => (1..STREAMS).prop_map(Step::Take),
        1 => Just(Step::Storm),
        1 => Just(Step::TakeAny),
        1 => (0..STREAMS).prop_map(Step::Confirm),
        3 => plan.prop_map(|(request, response, window, hurried, header, sink)| {
            Step::Call(Plan { request, response, window, hurried, header, sink })
        }),
        1 => (0..4usize).prop_map(Step::Cancel),
        2 => Just(Step::Request),
        2 => Just(Step::Unread),
        3 => (0..4usize).prop_map(Step::Respond),
        6 => Just(Step::Run),
        8 => Just(Step::Flush),
        14 => Just(Step::Deliver),
        8 => Just(Step::Complete),
        1 => Just(Step::Tick),
    ];
    prop::collection::vec((0..2usize, step), 0..250)
}

struct World {
    hosts: [Host; 2],
    now: Instant,
    /// Every call made, by the number that its request starts with.
    plans: Vec<Plan>,
    /// Those that were handed to a server.
    served: BTreeSet<usize>,
    /// The calls whose response was accepted for sending.
    answered: BTreeSet<usize>,
    cut: bool,
    graceful: bool,
}

struct Host {
    end: End,
    port: Port,
    limits: Limits,
    tasks: Vec<Task>,
    unsent: [VecDeque<usize>; STREAMS as usize],
    /// The length of each message sent.
    lengths: [Vec<usize>; STREAMS as usize],
    sent: [u64; STREAMS as usize],
    taken: [u64; STREAMS as usize],
    /// What `confirm` has vouched for.
    confirmed: [u64; STREAMS as usize],
    held: Vec<(RequestId, usize)>,
    closed_first: bool,
}

#[derive(Debug)]
struct Task {
    job: Job,
    waiting: Option<Topic>,
}

/// The length of a header, whose bytes all have that value.
type Header = usize;

#[derive(Clone, Copy, Debug)]
enum Job {
    Send(u16),
    Take(u16),
    Confirm(Ticket),
    Await(CallId, usize),
    Serve,
    Read(RequestId, Header),
    Closed,
}

impl World {
    fn after(limits: [Limits; 2], steps: &[(usize, Step)]) -> Self {
        let mut each = limits.into_iter();
        let hosts = net::pair(Hello::VERSION, limits).map(|mut end| Host {
            end: {
                end.set_budget(300);
                end
            },
            port: Port::default(),
            limits: each.next().unwrap(),
            tasks: Vec::new(),
            unsent: Default::default(),
            lengths: Default::default(),
            sent: Default::default(),
            taken: Default::default(),
            confirmed: Default::default(),
            held: Vec::new(),
            closed_first: false,
        });
        let mut world = Self {
            hosts,
            now: Instant::now(),
            plans: Vec::new(),
            served: BTreeSet::new(),
            answered: BTreeSet::new(),
            cut: false,
            graceful: false,
        };
        for (side, step) in steps {
            world.step(*side, step);
        }
        world
    }

    fn step(&mut self, side: usize, step: &Step) {
        let host = &mut self.hosts[side];
        match *step {
            Step::Send(stream, share) => {
                let unsent = &mut host.unsent[usize::from(stream)];
                unsent.push_back(host.end.max_message() * usize::from(share) / 255);
                if unsent.len() == 1 {
                    host.spawn(Job::Send(stream));
                }
            }
            Step::Storm => {
                for (side, stream) in (0..2).flat_map(|side| (0..STREAMS).map(move |it| (side, it)))
                {
                    for step in [Step::Send(stream, 0), Step::Run, Step::Flush, Step::Complete] {
                        self.step(side, &step);
                    }
                }
            }
            Step::Take(stream) => {
                if let Ok(Some(message)) = host.end.receive(stream) {
                    self.check_message(side, stream, &message);
                }
            }
            Step::TakeAny => {
                if let Ok(Some((stream, message))) = host.end.receive_any() {
                    self.check_message(side, stream, &message);
                }
            }
            Step::Confirm(stream) => {
                if let Some(number) = host.sent[usize::from(stream)].checked_sub(1) {
                    host.spawn(Job::Confirm(Ticket { stream, number }));
                }
            }
            Step::Call(plan) => {
                let number = self.plans.len();
                self.plans.push(plan);
                let deadline = plan.hurried.then_some(self.now + Duration::from_secs(1));
                let request = pattern(number, plan.request);
                let window = match plan.sink {
                    true => Window::Sink(Buffer::zeroed(plan.window as usize)),
                    false => Window::Limit(plan.window),
                };
                let header = header(plan.header);
                if let Ok(id) = host.end.call_with_header(&header, request, window, deadline) {
                    host.spawn(Job::Await(id, number));
                }
            }
            Step::Cancel(index) => {
                if let Some(Job::Await(id, _)) = host.tasks.get(index).map(|task| task.job) {
                    host.tasks.remove(index);
                    host.end.cancel(id);
                }
            }
            Step::Request => _ = self.take_request(side),
            Step::Unread => {
                if let Ok(Some((request, header, len))) = host.end.unread_request() {
                    assert_eq!(header, self::header(header.len()));
                    host.end.read_request(request, Buffer::zeroed(len + 1)).unwrap();
                    host.spawn(Job::Read(request, header.len()));
                }
            }
            Step::Respond(index) if index < host.held.len() => {
                let (request, number) = host.held.remove(index);
                let response = self.plans[number].response;
                let response = response.map(|len| pattern(!number, len));
                let result = match response {
                    Some(body) => host.end.respond_with_header(request, &header(number % 17), body),
                    None => host.end.respond(request, None),
                };
                if result.is_ok() {
                    self.answered.insert(number);
                }
                assert!(!self.graceful || !matches!(result, Err(Error::Closed)) || side == 1);
            }
            Step::Respond(_) => {}
            Step::Run => self.run_tasks(side),
            Step::Flush => host.end.flush(),
            Step::Deliver => self.deliver(side),
            Step::Complete => {
                if let Some(packet) = host.port.unfinished.pop_front() {
                    host.end.handle_sent(packet);
                }
            }
            Step::Tick => {
                self.now += Duration::from_millis(400);
                host.end.handle_timeout(self.now);
            }
            Step::Close => {
                host.closed_first |= host.end.check_open().is_ok();
                host.end.close(self.now);
                host.spawn(Job::Closed);
            }
            Step::CloseGracefully => {
                self.graceful = true;
                host.end.close_gracefully(self.now);
                host.spawn(Job::Closed);
            }
        }
        self.transmit(side);
    }

    fn transmit(&mut self, side: usize) {
        let receives = self.hosts[1 - side].limits.receives.into();
        let host = &mut self.hosts[side];
        host.end.transmit(&mut host.port);
        if self.graceful {
            host.end.handle_timeout(self.now);
            host.end.transmit(&mut host.port);
        }
        assert!(self.cut || !host.port.aborted, "{:?}", host.end.closed());
        // A receive is posted again only when the peer has handled its Send.
        let is_send = |it: &&Wire| matches!(it, Wire::Send(_));
        let sends = host.port.wire.iter().filter(is_send).count();
        assert!(sends <= receives, "a Send has no receive");
        while let Some(topic) = host.end.poll_topic() {
            for task in &mut host.tasks {
                task.waiting.take_if(|it| *it == topic || topic == Topic::All);
            }
        }
    }

    /// Gives `side` the next thing that its peer sent.
    fn deliver(&mut self, side: usize) {
        let Some(item) = self.hosts[1 - side].port.wire.pop_front() else {
            return;
        };
        let host = &mut self.hosts[side];
        match item {
            Wire::Send(packet) => {
                assert!(packet.len() <= host.limits.receive_size as usize);
                host.end.handle_packet(&packet, || self.now);
            }
            Wire::Read(id, mut sink, from) => {
                let body = host.port.exposed[from.stag.0 as usize].upgrade();
                sink.copy_from_slice(&body.expect("a Read of revoked memory"));
                assert!(!host.port.shut, "a Read that cannot be answered");
                host.port.wire.push_back(Wire::Data(id, sink));
            }
            Wire::Data(id, sink) => host.end.handle_read(id, sink),
            Wire::Fin => host.end.handle_end(None),
        }
    }

    fn cut(&mut self) {
        self.cut = true;
        for side in 0..2 {
            self.hosts[side].port.wire.clear();
            self.hosts[side].end.handle_end(Some(iwarp::Error::Aborted));
            self.transmit(side);
        }
    }

    fn run_tasks(&mut self, side: usize) {
        for mut task in std::mem::take(&mut self.hosts[side].tasks) {
            if task.waiting.is_none() {
                match self.run(side, task.job) {
                    Err(Stop::Wait(topic)) => task.waiting = Some(topic),
                    Err(Stop::Failed(Error::Lost { .. })) if self.cut => continue,
                    Err(Stop::Failed(Error::Closed)) | Ok(()) => continue,
                    Err(Stop::Failed(error)) => panic!("{task:?}: {error}"),
                }
            }
            self.hosts[side].tasks.push(task);
        }
    }

    fn run(&mut self, side: usize, job: Job) -> Result<(), Stop> {
        let host = &mut self.hosts[side];
        match job {
            Job::Send(stream) => {
                let at = usize::from(stream);
                while let Some(&len) = host.unsent[at].front() {
                    let number = host.sent[at];
                    let message = pattern(number as usize * 4 + at, len);
                    assert_eq!(host.end.send(stream, &message)?, Ticket { stream, number });
                    host.unsent[at].pop_front();
                    host.lengths[at].push(len);
                    host.sent[at] += 1;
                }
            }
            Job::Take(stream) => {
                while let Some(message) = self.hosts[side].end.receive(stream)? {
                    self.check_message(side, stream, &message);
                }
            }
            Job::Confirm(ticket) => {
                let at = usize::from(ticket.stream);
                host.end.confirm(ticket)?;
                host.confirmed[at] = host.confirmed[at].max(ticket.number + 1);
                assert!(ticket.number < self.hosts[1 - side].taken[at]);
            }
            Job::Await(id, number) => {
                let plan = self.plans[number];
                let fits = plan.response.filter(|&len| len <= plan.window as usize);
                match host.end.response_with_header(id) {
                    Ok((head, body)) => {
                        assert_eq!(matches!(body, Landed::Sink(_)), plan.sink);
                        assert_eq!(Bytes::from(body), pattern(!number, fits.unwrap()));
                        assert_eq!(head, header(number % 17));
                    }
                    Err(Stop::Failed(Error::Refused)) => {
                        assert!(self.graceful && !self.served.contains(&number));
                    }
                    Err(Stop::Failed(Error::Deadline)) => assert!(plan.hurried),
                    Err(Stop::Failed(Error::Unanswered)) => assert_eq!(plan.response, None),
                    Err(Stop::Failed(Error::TooLong { len, .. })) => {
                        assert_eq!((Some(len as usize), None), (plan.response, fits));
                    }
                    Err(Stop::Failed(Error::Closed)) => {
                        assert!(!self.graceful || side == 1 && !self.served.contains(&number));
                        assert!(host.closed_first || !self.answered.contains(&number));
                    }
                    Err(stop) => return Err(stop),
                }
            }
            Job::Serve => while self.take_request(side)? {},
            Job::Read(request, header) => match host.end.request_body(request) {
                Ok(body) => self.hold(side, request, header, &body),
                Err(Stop::Failed(Error::Cancelled)) => host.end.respond(request, None)?,
                Err(stop) => return Err(stop),
            },
            Job::Closed => drop(host.end.closed()?),
        }
        Ok(())
    }

    fn take_request(&mut self, side: usize) -> Result<bool, Stop> {
        let Some((request, head, body)) = self.hosts[side].end.request_with_header()? else {
            return Ok(false);
        };
        assert_eq!(head, header(head.len()));
        self.hold(side, request, head.len(), &body);
        Ok(true)
    }

    fn hold(&mut self, side: usize, request: RequestId, header: Header, body: &[u8]) {
        let host = &mut self.hosts[side];
        let number = u32::from_be_bytes(body[..4].try_into().unwrap()) as usize;
        assert_eq!(body, pattern(number, self.plans[number].request));
        assert_eq!(header, self.plans[number].header);
        assert_eq!(request.window(), self.plans[number].window as usize);
        assert!(self.served.insert(number), "call {number} was repeated");
        host.held.push((request, number));
        assert!(host.held.len() <= host.limits.calls.into());
    }

    fn check_message(&mut self, side: usize, stream: u16, message: &[u8]) {
        let at = usize::from(stream);
        let number = self.hosts[side].taken[at] as usize;
        let len = self.hosts[1 - side].lengths[at][number];
        assert_eq!(message, pattern(number * 4 + at, len));
        self.hosts[side].taken[at] += 1;
    }

    fn check_ledger(&self, side: usize, ledger: &Ledger) {
        let (host, peer) = (&self.hosts[side], &self.hosts[1 - side]);
        for at in 0..usize::from(STREAMS) {
            let entry = ledger.0.iter().find(|it| usize::from(it.stream) == at);
            let (confirmed, sent) = entry.map_or((0, 0), |it| (it.confirmed, it.sent));
            assert_eq!(sent, host.sent[at]);
            assert!((host.confirmed[at]..=peer.taken[at]).contains(&confirmed));
        }
    }

    /// Serves every call, and reads every stream but one.
    fn finish(&mut self) {
        for host in &mut self.hosts {
            host.spawn(Job::Serve);
            (1..STREAMS).for_each(|stream| host.spawn(Job::Take(stream)));
        }
        self.settle();
    }

    fn unstall(&mut self) {
        for host in &mut self.hosts {
            host.spawn(Job::Take(STALLED));
        }
        self.settle();
    }

    /// Runs until nothing moves.
    fn settle(&mut self) {
        use Step::*;
        for _ in 0..10_000 {
            for side in 0..2 {
                for step in [Deliver, Complete, Run, Respond(0), Flush] {
                    self.step(side, &step);
                }
            }
            if self.hosts.iter().all(Host::is_idle) {
                return;
            }
        }
        panic!("the ends never fall silent");
    }
}

impl Host {
    fn spawn(&mut self, job: Job) {
        self.tasks.push(Task { job, waiting: None });
    }

    fn is_idle(&self) -> bool {
        self.port.wire.is_empty()
            && self.port.unfinished.is_empty()
            && self.held.is_empty()
            && self.tasks.iter().all(|task| task.waiting.is_some())
    }
}

/// `len` bytes that start with `number`.
fn pattern(number: usize, len: usize) -> Bytes {
    let tail = (0..).map(|at: usize| at.wrapping_mul(7).wrapping_add(number) as u8);
    let head = (number as u32).to_be_bytes();
    head.into_iter().chain(tail).take(len).collect()
}

fn header(len: Header) -> Vec<u8> {
    vec![len as u8; len]
}
