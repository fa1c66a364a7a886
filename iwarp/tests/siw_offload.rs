//! What only the offload back end does, on siw: the choice, the device's resources and its end.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
    net::Ipv4Addr,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use iwarp::{
    Access, Backend, Blame, Buffer, CompletionQueue, Config, Connection, Error, Listener, Outgoing,
    Pool, Reason, ReceiveQueue, RemoteBuffer, Work, policy,
};
use iwarp_conformance::lab::{DEADLINE, GUEST, in_guest};

#[test]
#[ignore = "needs the siw lab"]
fn auto_chooses_each_way() {
    in_guest(|| {
        let queue = CompletionQueue::new().unwrap();
        let choice = |address: Ipv4Addr, config: &Config| {
            let (a, b) = connect(
                &Listener::bind((address, 0), config).unwrap(),
                &queue,
                config,
            );
            assert_eq!(a.backend(), b.backend());
            assert_eq!(
                a.backend_reason().to_string(),
                b.backend_reason().to_string()
            );
            (a.backend(), a.backend_reason().clone())
        };
        assert!(matches!(
            choice(GUEST, &patient()),
            (Backend::Tcp, Reason::Software(_))
        ));
        assert!(
            !fs::read_to_string("/proc/self/maps")
                .unwrap()
                .contains("libibverbs")
        );

        let allowed = || patient().software_devices(true);
        assert!(
            matches!(choice(GUEST, &allowed()), (Backend::Rnic, Reason::Route(name)) if &*name == "siw0")
        );
        assert!(matches!(
            choice(Ipv4Addr::LOCALHOST, &allowed()),
            (Backend::Tcp, Reason::NotOnDevice(_))
        ));
        assert!(matches!(
            choice(GUEST, &allowed().backend(Backend::Tcp)),
            (Backend::Tcp, Reason::Configured)
        ));
        for config in [
            allowed().markers(true),
            allowed().crc(false),
            allowed().policy(policy::Strict),
            allowed().queue_depths(1, 1 << 20),
        ] {
            assert!(matches!(
                choice(GUEST, &config),
                (Backend::Tcp, Reason::Setting(_))
            ));
        }

        // A listener on the device has all its connections there. An initiator cannot know that.
        let shared = allowed().receive_queue(&ReceiveQueue::new(&queue, 4));
        let (a, b) = connect(
            &Listener::bind((GUEST, 0), &shared).unwrap(),
            &queue,
            &allowed(),
        );
        assert_eq!((a.backend(), b.backend()), (Backend::Rnic, Backend::Rnic));
        assert!(matches!(
            Outgoing::new((GUEST, 1), &queue, &shared),
            Err(Error::Invalid(_))
        ));
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn auto_moves_to_tcp_for_long_private_data() {
    in_guest(|| {
        let (near, far) = (
            CompletionQueue::new().unwrap(),
            CompletionQueue::new().unwrap(),
        );
        let listener = Listener::bind((GUEST, 0), &patient()).unwrap();
        let outgoing = Outgoing::new(
            listener.local_addr(),
            &near,
            &patient().software_devices(true),
        )
        .unwrap();
        assert_eq!(outgoing.backend(), Backend::Rnic);
        let region = outgoing
            .expose(Buffer::from(b"exposed".to_vec()), Access::READ)
            .unwrap();
        outgoing.receive(1, Buffer::zeroed(1000)).unwrap();
        outgoing.send(2, &[2; 300]).unwrap();
        let mut private_data = region.remote().to_bytes().to_vec();
        private_data.resize(252, 0);
        let a = outgoing.start(&private_data).unwrap();
        assert_eq!(a.backend(), Backend::Tcp);
        assert!(a.backend_reason().to_string().contains("251"));
        assert!(resources().contains("pd 0 cq 0 qp 0 cm_id 0 mr 0"));

        let incoming = listener.accept_timeout(DEADLINE).unwrap();
        assert_eq!(incoming.private_data(), private_data);
        let b = incoming.prepare(&far).unwrap();
        b.receive(3, Buffer::zeroed(1000)).unwrap();
        let b = b.accept(&[]).unwrap();
        assert_eq!(far.wait(DEADLINE).unwrap().message().unwrap(), [2; 300]);
        let remote = RemoteBuffer::from_bytes(&private_data[..RemoteBuffer::LEN]).unwrap();
        b.read(4, Buffer::zeroed(7), remote).unwrap();
        b.send(5, far.wait(DEADLINE).unwrap().into_buffer().unwrap())
            .unwrap();
        assert_eq!(near.wait(DEADLINE).unwrap().id, 2);
        assert_eq!(near.wait(DEADLINE).unwrap().message().unwrap(), b"exposed");
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_wildcard_listener_accepts_on_every_interface() {
    in_guest(|| {
        let (queue, config) = (
            CompletionQueue::new().unwrap(),
            patient().software_devices(true),
        );
        let accepted = |listener: &Listener, address: Ipv4Addr| {
            let outgoing = Outgoing::new((address, listener.local_addr().port()), &queue, &config);
            let a = outgoing.unwrap().start(&[]).unwrap();
            let b = listener
                .accept_timeout(DEADLINE)
                .unwrap()
                .accept(&queue, &[])
                .unwrap();
            a.established(DEADLINE).unwrap();
            b.backend()
        };
        // Unlike a card, siw listens with a socket, which cannot share the port with ours.
        let listener = Listener::bind((Ipv4Addr::UNSPECIFIED, 0), &config).unwrap();
        assert_eq!(
            [Ipv4Addr::LOCALHOST, GUEST].map(|it| accepted(&listener, it)),
            [Backend::Tcp; 2]
        );
        let listener = Listener::bind((Ipv4Addr::UNSPECIFIED, 0), &rnic()).unwrap();
        assert_eq!(accepted(&listener, GUEST), Backend::Rnic);
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_silent_responder_times_out_and_returns_the_memory() {
    in_guest(|| {
        let silent = std::net::TcpListener::bind((GUEST, 0)).unwrap();
        let (queue, config) = (
            CompletionQueue::new().unwrap(),
            rnic().startup_timeout(Duration::from_secs(1)),
        );
        let outgoing = Outgoing::new(silent.local_addr().unwrap(), &queue, &config).unwrap();
        outgoing.receive(1, Buffer::zeroed(8)).unwrap();
        let error = outgoing.connect(&[]).unwrap_err();
        assert!(error.to_string().contains("timed out"), "{error}");
        drop(silent);
        let flushed = queue.wait(DEADLINE).unwrap();
        assert_eq!(flushed.result.unwrap_err().to_string(), error.to_string());
        assert!(resources().contains("pd 0 cq 0 qp 0 cm_id 0 mr 0"));
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_thousand_connections_leave_nothing_behind() {
    in_guest(|| {
        let (queue, config) = (
            CompletionQueue::without_helper().unwrap(),
            rnic().queue_depths(16, 16),
        );
        let (listener, pool) = (
            Listener::bind((GUEST, 0), &config).unwrap(),
            Pool::new(8, 8192),
        );
        let run =
            |cycles| (0..cycles).for_each(|index| cycle(index, &listener, &queue, &config, &pool));
        run(20);
        let (before, heap_before) = (footprint(), heap());
        assert!(
            before.0.contains("cq 0 qp 0") && before.0.contains("mr 0"),
            "{before:?}"
        );
        run(1000);
        assert_eq!(footprint(), before);
        // The smallest block that malloc hands out, once in each cycle, would be twice this.
        assert!(
            heap() < heap_before + 16_000,
            "from {heap_before} to {}",
            heap()
        );
        assert_eq!(pool.available(), 8);
        drop(listener);
        assert!(resources().contains("pd 0 cq 0 qp 0 cm_id 0 mr 0"));
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn posting_and_polling_allocate_and_register_nothing() {
    in_guest(|| {
        let (queue, pool) = (CompletionQueue::new().unwrap(), Pool::new(8, 1000));
        let (a, b) = connect(
            &Listener::bind((GUEST, 0), &rnic()).unwrap(),
            &queue,
            &rnic(),
        );
        let exposed = |end: &Connection| {
            end.expose(Buffer::zeroed(1000), Access::READ | Access::WRITE)
                .unwrap()
        };
        let (sink, region, take) = (exposed(&a), exposed(&b), || pool.take_dirty().unwrap());
        let round = |_| {
            (0..3).for_each(|id| b.receive(id, take()).unwrap());
            let list = [
                Work::send(0, take()),
                Work::send(1, b"inline"),
                Work::send(2, &[0; 500]),
                Work::write(3, take(), region.remote()),
                Work::read_into(4, &sink, 0, region.remote()),
            ];
            a.post_all(list).unwrap();
            (0..8).for_each(|_| _ = queue.wait(DEADLINE).unwrap().result.unwrap());
        };
        (0..10).for_each(round);
        // Each registration has a number of its own.
        let (registered, allocations) = (shell("rdma resource show mr"), ALLOCATIONS.get());
        (0..100).for_each(round);
        // The queue of completions may yet have to grow to hold all eight.
        assert!(ALLOCATIONS.get() - allocations <= 1);
        assert_eq!(shell("rdma resource show mr"), registered);
    });
}

/// Connects, moves data every way, and ends in one of four ways: three of them in mid-transfer.
fn cycle(index: usize, listener: &Listener, queue: &CompletionQueue, config: &Config, pool: &Pool) {
    let a = Outgoing::new(listener.local_addr(), queue, config)
        .unwrap()
        .start(&[])
        .unwrap();
    let incoming = std::iter::repeat_with(|| {
        assert!(
            queue.poll().is_none() && a.error().is_none(),
            "{:?}",
            a.error()
        );
        listener.accept_timeout(Duration::from_millis(1))
    });
    let b = incoming.flatten().next().unwrap().prepare(queue).unwrap();
    let region = b
        .expose(pool.take_dirty().unwrap(), Access::READ | Access::WRITE)
        .unwrap();
    let (remote, take) = (region.remote(), || pool.take_dirty().unwrap());
    b.receive(0, take()).unwrap();
    let b = b.accept(&[]).unwrap();
    a.send(0, &[7; 200]).unwrap();
    (0..2).for_each(|_| _ = queue.wait(DEADLINE).unwrap().result.unwrap());

    b.receive(1, take()).unwrap();
    a.post_all([
        Work::write(1, take(), remote),
        Work::read(1, take(), remote),
        Work::send(1, take()).fence(),
    ])
    .unwrap();
    let mut left = 4;
    match index % 4 {
        0 => (0..std::mem::take(&mut left))
            .for_each(|_| _ = queue.wait(DEADLINE).unwrap().result.unwrap()),
        1 => a.abort(),
        2 => b.abort(),
        _ => b.shutdown(),
    }
    a.shutdown();
    (0..left).for_each(|_| _ = queue.wait(DEADLINE).unwrap());
    for end in [a, b] {
        assert!(!end.closed(DEADLINE).is_err_and(|error| error.is_elapsed()));
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn dropping_everything_in_mid_transfer_leaves_nothing_behind() {
    in_guest(|| {
        for helper in [true, false] {
            let listener = Listener::bind((GUEST, 0), &rnic()).unwrap();
            let far = CompletionQueue::new().unwrap();
            let near = if helper {
                CompletionQueue::new()
            } else {
                CompletionQueue::without_helper()
            }
            .unwrap();
            let address = listener.local_addr();
            let responder =
                thread::spawn(move || listener.accept_timeout(DEADLINE)?.accept(&far, &[]));
            let a = Connection::connect(address, &near, &rnic()).unwrap();
            let b = responder.join().unwrap().unwrap();
            let region = b.expose(Buffer::zeroed(1 << 20), Access::READ).unwrap();
            a.post_all((0..8).map(|id| Work::read(id, Buffer::zeroed(1 << 20), region.remote())))
                .unwrap();
            near.wait(DEADLINE).unwrap().result.unwrap();
        }
        // The helpers finish in their own time.
        let deadline = Instant::now() + DEADLINE / 2;
        while !resources().contains("pd 0 cq 0 qp 0 cm_id 0 mr 0") {
            assert!(Instant::now() < deadline, "{}", resources());
        }
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn the_removal_of_a_device_fails_its_connections() {
    in_guest(|| {
        let address = Ipv4Addr::new(198, 51, 100, 1);
        shell(&format!(
            "modprobe dummy numdummies=0 && ip link add spare type dummy && ip address add {address}/32 dev spare \
             && ip link set spare up && rdma link add siw1 type siw netdev spare"
        ));
        let (queue, listener) = (
            CompletionQueue::new().unwrap(),
            Listener::bind((address, 0), &rnic()).unwrap(),
        );
        let (a, b) = connect(&listener, &queue, &rnic());
        let region = b
            .expose(Buffer::from(b"mine".to_vec()), Access::WRITE)
            .unwrap();
        a.receive(1, Buffer::zeroed(8)).unwrap();
        // siw cannot finish until this process has closed the device, so nothing waits for it.
        shell("setsid sh -c 'rdma link delete siw1; ip link delete spare' >/dev/null 2>&1 &");
        let flushed = queue.wait(DEADLINE).unwrap();
        assert_eq!(flushed.memory.into_buffer().unwrap().capacity(), 8);
        // The end that hears of it second may have seen the other close by then.
        let errors: Vec<_> = [&a, &b]
            .into_iter()
            .filter_map(|end| end.closed(DEADLINE).err())
            .collect();
        assert!(
            errors
                .iter()
                .any(|it| it.blame() == Blame::Device && it.to_string() == "siw1 was removed"),
            "{errors:?}"
        );
        assert_eq!(&region.revoke()[..], b"mine");
    });
}

fn patient() -> Config {
    Config::default()
        .startup_timeout(DEADLINE)
        .close_timeout(DEADLINE)
}

fn rnic() -> Config {
    patient().backend(Backend::Rnic)
}

fn connect(
    listener: &Listener,
    queue: &CompletionQueue,
    config: &Config,
) -> (Connection, Connection) {
    let a = Outgoing::new(listener.local_addr(), queue, config)
        .unwrap()
        .start(&[])
        .unwrap();
    let b = listener
        .accept_timeout(DEADLINE)
        .unwrap()
        .accept(queue, &[])
        .unwrap();
    a.established(DEADLINE).unwrap();
    (a, b)
}

fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn resources() -> String {
    shell("rdma resource show siw0")
}

/// The device's objects, and this process's descriptors, mapped queues and pinned memory.
fn footprint() -> (String, usize, usize, String) {
    let lines = |file, text| {
        fs::read_to_string(file)
            .unwrap()
            .lines()
            .filter(|it| it.contains(text))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
    (
        resources(),
        descriptors,
        lines("/proc/self/maps", "uverbs").len(),
        lines("/proc/self/status", "VmPin").concat(),
    )
}

/// The bytes that Rust and the C libraries have from malloc.
#[allow(unsafe_code)]
fn heap() -> usize {
    // SAFETY: it takes no arguments.
    let info = unsafe { nix::libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

#[allow(unsafe_code)]
// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}
