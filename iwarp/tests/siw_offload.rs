//! What only the offload back end does, on siw: the choice, the device's resources and its end.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    os::fd::AsRawFd,
    panic,
    process::Command,
    ptr::{self, NonNull},
    thread,
    time::{Duration, Instant},
};

use iwarp::{
    Access, Backend, Blame, Buffer, CompletionQueue, Config, Connection, Error, Listener, Needs,
    Outgoing, Pool, Reason, ReceiveQueue, RemoteBuffer, Work, policy,
};
use iwarp_conformance::lab::{DEADLINE, GUEST, in_guest};
use nix::libc;

#[test]
#[ignore = "needs the siw lab"]
fn auto_chooses_each_way() {
    in_guest(|| {
        let queue = CompletionQueue::new().unwrap();
        let choice = |address: Ipv4Addr, config: &Config| {
            let (a, b) = connect(&Listener::bind((address, 0), config).unwrap(), &queue, config);
            assert_eq!(a.backend(), b.backend());
            assert_eq!(a.backend_reason().to_string(), b.backend_reason().to_string());
            (a.backend(), a.backend_reason().clone())
        };
        assert!(matches!(choice(GUEST, &patient()), (Backend::Tcp, Reason::Software(_))));
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs"));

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
            assert!(matches!(choice(GUEST, &config), (Backend::Tcp, Reason::Setting(_))));
        }

        for needs in [Needs::ATOMICS, Needs::HALF_CLOSE] {
            let chosen = choice(GUEST, &allowed().needs(needs));
            assert!(matches!(chosen, (Backend::Tcp, Reason::Lacks(lacking)) if lacking == needs));
        }

        // A listener on siw has all its connections there. An initiator cannot know that.
        let shared = allowed().receive_queue(&ReceiveQueue::new(&queue, 4));
        let (a, b) = connect(&Listener::bind((GUEST, 0), &shared).unwrap(), &queue, &allowed());
        assert_eq!((a.backend(), b.backend()), (Backend::Rnic, Backend::Rnic));
        assert!(matches!(Outgoing::new((GUEST, 1), &queue, &shared), Err(Error::Invalid(_))));
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn auto_moves_to_tcp_for_long_private_data() {
    in_guest(|| {
        let (near, far) = (CompletionQueue::new().unwrap(), CompletionQueue::new().unwrap());
        let listener = Listener::bind((GUEST, 0), &patient()).unwrap();
        let config = patient().software_devices(true).max_private_data(252);
        let outgoing = Outgoing::new(listener.local_addr(), &near, &config).unwrap();
        assert_eq!(outgoing.backend(), Backend::Rnic);
        let region = outgoing.expose(Buffer::from(b"exposed".to_vec()), Access::READ).unwrap();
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
        b.send(5, far.wait(DEADLINE).unwrap().into_buffer().unwrap()).unwrap();
        assert_eq!(near.wait(DEADLINE).unwrap().id, 2);
        assert_eq!(near.wait(DEADLINE).unwrap().message().unwrap(), b"exposed");
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn auto_goes_on_over_tcp_when_the_dial_fails() {
    in_guest(|| {
        let (near, far) = (CompletionQueue::new().unwrap(), CompletionQueue::new().unwrap());
        let listener = Listener::bind((GUEST, 0), &patient()).unwrap();
        // The device dials only the first, which refuses.
        let addresses = [SocketAddr::from((GUEST, 1)), listener.local_addr()];
        let a = Outgoing::new(&addresses[..], &near, &patient().software_devices(true)).unwrap();
        assert_eq!(a.backend(), Backend::Rnic);
        let region = a.expose(Buffer::from(b"exposed".to_vec()), Access::READ).unwrap();
        a.receive(1, Buffer::zeroed(8)).unwrap();
        let a = a.start(&region.remote().to_bytes()).unwrap();
        a.send(2, &[2; 300]).unwrap();

        let b = listener.accept_timeout(DEADLINE).unwrap().prepare(&far).unwrap();
        assert_eq!(a.backend(), Backend::Tcp);
        assert!(a.backend_reason().to_string().contains("refused"), "{}", a.backend_reason());
        b.receive(3, Buffer::zeroed(300)).unwrap();
        let b = b.accept(&[]).unwrap();
        assert_eq!(far.wait(DEADLINE).unwrap().message().unwrap(), [2; 300]);
        let remote = RemoteBuffer::from_bytes(&b.peer_private_data()).unwrap();
        b.read(4, Buffer::zeroed(7), remote).unwrap();
        b.send(5, far.wait(DEADLINE).unwrap().into_buffer().unwrap()).unwrap();
        assert_eq!(near.wait(DEADLINE).unwrap().id, 2);
        assert_eq!(near.wait(DEADLINE).unwrap().message().unwrap(), b"exposed");
        await_no_resources();
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_dial_that_blocks_in_the_kernel_stalls_no_other_connection() {
    in_guest(|| {
        // With its backlog full, it ignores further SYNs.
        let full = std::net::TcpListener::bind((GUEST, 0)).unwrap();
        set_backlog(&full, 0);
        let _first = TcpStream::connect(full.local_addr().unwrap()).unwrap();

        let queue = CompletionQueue::new().unwrap();
        let (a, b) = connect(&Listener::bind((GUEST, 0), &rnic()).unwrap(), &queue, &rnic());
        let blocked = Outgoing::new(full.local_addr().unwrap(), &queue, &rnic()).unwrap();
        let blocked = blocked.start(&[]).unwrap();
        let is_blocked = || !shell("ss -Htn state syn-sent").is_empty();
        while !is_blocked() {
            assert!(blocked.error().is_none());
        }
        exchange(&a, &b, &queue, &Pool::new(2, 1000));
        assert!(is_blocked() && blocked.error().is_none());

        drop(full);
        let error = blocked.established(DEADLINE).unwrap_err().to_string();
        assert!(error.contains("refused"), "{error}");
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_forked_child_leaves_the_parent_alone_and_makes_its_own() {
    in_guest(|| {
        let (queue, pool) = (CompletionQueue::new().unwrap(), Pool::new(4, 1000));
        let shared = ReceiveQueue::new(&queue, 4);
        let listener = Listener::bind((GUEST, 0), &rnic()).unwrap();
        let sharing = Listener::bind((GUEST, 0), &rnic().receive_queue(&shared)).unwrap();
        let ((a, b), (c, d)) =
            (connect(&listener, &queue, &rnic()), connect(&sharing, &queue, &rnic()));
        exchange(&a, &b, &queue, &pool);
        // This pool and this buffer are registered, and only the application holds them.
        let idle = Pool::new(2, 1000);
        exchange(&a, &b, &queue, &idle);
        let region = b.expose(Buffer::zeroed(1000), Access::WRITE).unwrap();
        a.write(0, Buffer::zeroed(1000), region.remote()).unwrap();
        let buffer = queue.wait(DEADLINE).unwrap().into_buffer().unwrap();
        shared.receive(1, Buffer::zeroed(8)).unwrap();
        let start =
            || Outgoing::new(listener.local_addr(), &queue, &rnic()).unwrap().start(&[]).unwrap();
        let dialling = [start(), start()];
        let incoming = [(); 2].map(|()| listener.accept_timeout(DEADLINE).unwrap());
        let before = resources();

        let Some(child) = fork() else {
            let own = panic::AssertUnwindSafe(|| {
                let ([dropped, refused], own) = (incoming, CompletionQueue::new().unwrap());
                assert!(matches!(refused.accept(&own, &[]), Err(Error::Forked)));
                assert!(matches!(a.send(0, b"").unwrap_err().error, Error::Forked));
                drop((
                    dropped, dialling, region, buffer, idle, a, b, c, d, sharing, listener, shared,
                    queue,
                ));
                assert_eq!(resources(), before);

                let (a, b) = connect(&Listener::bind((GUEST, 0), &rnic()).unwrap(), &own, &rnic());
                exchange(&a, &b, &own, &pool);
                // On the parent's context, it would take the parent's events.
                assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:librdmacm"));
                a.close().unwrap();
            });
            std::process::exit(panic::catch_unwind(own).is_err().into());
        };
        assert_eq!(exit_status(child), 0);

        exchange(&a, &b, &queue, &idle);
        a.write(0, buffer, region.remote()).unwrap();
        queue.wait(DEADLINE).unwrap().result.unwrap();
        c.post(Work::send(0, b"shared").unsignalled()).unwrap();
        assert_eq!(queue.wait(DEADLINE).unwrap().message().unwrap(), b"shared");
        let _accepted = incoming.map(|it| it.accept(&queue, &[]).unwrap());
        dialling.iter().for_each(|it| it.established(DEADLINE).unwrap());
        connect(&listener, &queue, &rnic());
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_wildcard_listener_accepts_on_every_interface() {
    in_guest(|| {
        let (queue, config) = (CompletionQueue::new().unwrap(), patient().software_devices(true));
        let accepted = |listener: &Listener, address: Ipv4Addr| {
            let outgoing = Outgoing::new((address, listener.local_addr().port()), &queue, &config);
            let a = outgoing.unwrap().start(&[]).unwrap();
            let b = listener.accept_timeout(DEADLINE).unwrap().accept(&queue, &[]).unwrap();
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
        let (queue, config) =
            (CompletionQueue::new().unwrap(), rnic().startup_timeout(Duration::from_secs(1)));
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
        let (queue, config) =
            (CompletionQueue::without_helper().unwrap(), rnic().queue_depths(16, 16));
        let (listener, pool) = (Listener::bind((GUEST, 0), &config).unwrap(), Pool::new(8, 8192));
        let run =
            |cycles| (0..cycles).for_each(|index| cycle(index, &listener, &queue, &config, &pool));
        run(20);
        let (before, heap_before) = (footprint(), heap());
        assert!(before.0.contains("cq 0 qp 0") && before.0.contains("mr 0"), "{before:?}");
        run(1000);
        assert_eq!(footprint(), before);
        // The smallest block that malloc hands out, once in each cycle, would be twice this.
        assert!(heap() < heap_before + 16_000, "from {heap_before} to {}", heap());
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
        let (a, b) = connect(&Listener::bind((GUEST, 0), &rnic()).unwrap(), &queue, &rnic());
        let exposed = |end: &Connection| {
            end.expose(Buffer::zeroed(1000), Access::READ | Access::WRITE).unwrap()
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
    let a = Outgoing::new(listener.local_addr(), queue, config).unwrap().start(&[]).unwrap();
    let incoming = std::iter::repeat_with(|| {
        assert!(queue.poll().is_none() && a.error().is_none(), "{:?}", a.error());
        listener.accept_timeout(Duration::from_millis(1))
    });
    let b = incoming.flatten().next().unwrap().prepare(queue).unwrap();
    let region = b.expose(pool.take_dirty().unwrap(), Access::READ | Access::WRITE).unwrap();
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
            let near =
                if helper { CompletionQueue::new() } else { CompletionQueue::without_helper() }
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
        // The workers finish in their own time.
        await_no_resources();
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
        let (queue, listener) =
            (CompletionQueue::new().unwrap(), Listener::bind((address, 0), &rnic()).unwrap());
        let (a, b) = connect(&listener, &queue, &rnic());
        let region = b.expose(Buffer::from(b"mine".to_vec()), Access::WRITE).unwrap();
        a.receive(1, Buffer::zeroed(8)).unwrap();
        // siw cannot finish until this process has closed the device, so nothing waits for it.
        shell("setsid sh -c 'rdma link delete siw1; ip link delete spare' >/dev/null 2>&1 &");
        let flushed = queue.wait(DEADLINE).unwrap();
        assert_eq!(flushed.memory.into_buffer().unwrap().capacity(), 8);
        // The end that hears of it second may have seen the other close by then.
        let errors: Vec<_> =
            [&a, &b].into_iter().filter_map(|end| end.closed(DEADLINE).err()).collect();
        assert!(
            errors
                .iter()
                .any(|it| it.blame() == Blame::Device && it.to_string() == "siw1 was removed"),
            "{errors:?}"
        );
        assert_eq!(&region.revoke()[..], b"mine");
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn peers_that_withhold_the_rtr_block_no_thread_and_are_bounded() {
    // RFC 6581 section 9: the peer-to-peer model with the Write RTR, and an IRD and ORD of 1.
    const REQUEST: &[u8] = b"MPA ID Req Frame\x10\x02\x00\x04\x80\x01\x80\x01";
    // An empty Write, with no CRC.
    const RTR: &[u8] = b"\x00\x0e\xc1\x40\0\0\0\x01\0\0\0\0\0\0\0\0\0\0\0\0";

    /// Sends the RTR even if the test fails: a close in its place crashes the kernel.
    struct Peer(TcpStream);

    impl Drop for Peer {
        fn drop(&mut self) {
            _ = self.0.write_all(RTR);
            _ = self.0.read_to_end(&mut Vec::new());
        }
    }

    in_guest(|| {
        let (listener, pool) = (Listener::bind((GUEST, 0), &rnic()).unwrap(), Pool::new(16, 64));
        let request = || {
            let mut stream = TcpStream::connect(listener.local_addr()).unwrap();
            stream.set_read_timeout(Some(DEADLINE)).unwrap();
            stream.write_all(REQUEST).unwrap();
            stream
        };
        let withhold = |_| {
            let (mut peer, queue) = (Peer(request()), CompletionQueue::without_helper().unwrap());
            let b = listener.accept_timeout(DEADLINE).unwrap().prepare(&queue).unwrap();
            b.receive(1, pool.take_dirty().unwrap()).unwrap();
            let b = b.accept(&[]).unwrap();
            peer.0.read_exact(&mut [0; REQUEST.len()]).unwrap();
            drop((b, queue));
            peer
        };
        let peers: Vec<_> = (0..16).map(withhold).collect();
        assert_eq!(pool.available(), 0, "the device still has the receives");

        let mut refused = request();
        let refusal = thread::spawn(move || refused.read_to_end(&mut Vec::new()));
        while !refusal.is_finished() {
            assert!(listener.accept_timeout(Duration::from_millis(10)).is_err());
        }
        refusal.join().unwrap().unwrap();

        drop(peers);
        let deadline = Instant::now() + DEADLINE;
        while pool.available() < 16 {
            assert!(Instant::now() < deadline, "{}", resources());
            thread::yield_now();
        }
        drop(withhold(0));
        drop(listener);
        await_no_resources();
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn without_membarrier_siw_exposes_nothing_writable() {
    in_guest(|| {
        let queue = CompletionQueue::new().unwrap();
        let a = Outgoing::new((GUEST, 1), &queue, &rnic()).unwrap();
        let expose = |access| a.expose(Buffer::zeroed(8), access).map(drop);
        expose(Access::WRITE).unwrap();
        forbid_membarrier();
        expose(Access::READ).unwrap();
        let error = expose(Access::WRITE).unwrap_err().error.to_string();
        assert!(error.contains("needs membarrier"), "{error}");
    });
}

#[test]
#[ignore = "needs the siw lab"]
fn a_mapped_file_can_be_sent_and_filled() {
    in_guest(|| {
        // tmpfs would not do, since it need not learn of writes.
        shell(
            "modprobe -a crc32c_generic ext4 && cd /run && truncate -s 2M mapped.img && mkdir mapped \
             && /sbin/mkfs.ext4 -q mapped.img && mount -o loop mapped.img mapped",
        );
        let path = "/run/mapped/file";
        fs::write(path, [1; 4096]).unwrap();
        let queue = CompletionQueue::new().unwrap();
        let (a, b) = connect(&Listener::bind((GUEST, 0), &rnic()).unwrap(), &queue, &rnic());
        let both = || {
            let mut done = [(); 2].map(|()| queue.wait(DEADLINE).unwrap());
            done.sort_by_key(|it| it.id);
            done.map(|it| it.into_buffer().unwrap())
        };
        b.receive(2, Buffer::zeroed(4096)).unwrap();
        a.send(1, map(path)).unwrap();
        let [mapped, mut plain] = both();
        assert_eq!(plain[..], [1; 4096]);

        plain.fill(2);
        a.receive(1, mapped).unwrap();
        b.send(2, plain).unwrap();
        let [mapped, mut plain] = both();
        assert_eq!(fs::read(path).unwrap(), [2; 4096]);

        plain.fill(3);
        let region = b.expose(plain, Access::READ).unwrap();
        a.read(1, mapped, region.remote()).unwrap();
        let mapped = queue.wait(DEADLINE).unwrap().into_buffer().unwrap();
        assert_eq!(fs::read(path).unwrap(), [3; 4096]);

        let error = a.expose(mapped, Access::WRITE).unwrap_err().error.to_string();
        assert!(error.contains("shared mapping of a file"), "{error}");
        shell("umount -l /run/mapped && rmdir /run/mapped && rm /run/mapped.img");
    });
}

/// A shared mapping of the first page of a file, which lasts as long as the process.
#[allow(unsafe_code)]
fn map(path: &str) -> Buffer {
    let file = fs::File::options().read(true).write(true).open(path).unwrap();
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mapping is new, is never unmapped, and nothing else writes the file.
    unsafe {
        let start =
            libc::mmap(ptr::null_mut(), 4096, rights, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_ne!(start, libc::MAP_FAILED);
        Buffer::from_foreign(
            NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), 4096),
            (),
        )
    }
}

/// Has membarrier fail on this thread, as a sandbox might.
#[allow(unsafe_code)]
fn forbid_membarrier() {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_membarrier as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program lasts for the call.
    let result =
        unsafe { prctl(PR_SET_SECCOMP, c_ulong::from(SECCOMP_MODE_FILTER), &raw const program) };
    assert_eq!(result, 0);
}

/// Sends one of the pool's buffers from `a` into another on `b`.
fn exchange(a: &Connection, b: &Connection, queue: &CompletionQueue, pool: &Pool) {
    let mut message = pool.take().unwrap();
    message.fill(7);
    b.receive(1, pool.take().unwrap()).unwrap();
    a.send(2, message).unwrap();
    for _ in 0..2 {
        assert_eq!(queue.wait(DEADLINE).unwrap().into_buffer().unwrap()[..], [7; 1000]);
    }
}

#[allow(unsafe_code)]
fn set_backlog(listener: &std::net::TcpListener, backlog: i32) {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::listen(listener.as_raw_fd(), backlog) }, 0);
}

/// The child, or `None` in it.
#[allow(unsafe_code)]
fn fork() -> Option<libc::pid_t> {
    // SAFETY: glibc keeps malloc and the loader usable in the child.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    (child > 0).then_some(child)
}

#[allow(unsafe_code)]
fn exit_status(child: libc::pid_t) -> i32 {
    let mut status = 0;
    // SAFETY: `status` is a place for the result.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

fn await_no_resources() {
    let deadline = Instant::now() + DEADLINE / 2;
    while !resources().contains("pd 0 cq 0 qp 0 cm_id 0 mr 0") {
        assert!(Instant::now() < deadline, "{}", resources());
    }
}

fn patient() -> Config {
    Config::default().startup_timeout(DEADLINE).close_timeout(DEADLINE)
}

fn rnic() -> Config {
    patient().backend(Backend::Rnic)
}

fn connect(
    listener: &Listener,
    queue: &CompletionQueue,
    config: &Config,
) -> (Connection, Connection) {
    let a = Outgoing::new(listener.local_addr(), queue, config).unwrap().start(&[]).unwrap();
    let b = listener.accept_timeout(DEADLINE).unwrap().accept(queue, &[]).unwrap();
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
    let info = unsafe { libc::mallinfo2() };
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
