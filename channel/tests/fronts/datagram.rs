use std::{fs, net::SocketAddr, sync::Barrier, thread, time::Duration};

use iwarp_channel::{
    Error,
    datagram::{Address, Endpoint},
};

use crate::{common::PATIENCE, usual};

#[test]
fn hosts_that_start_together_end_up_with_one_connection_for_each_pair() {
    for _ in 0..5 {
        let endpoints = [(); 3].map(|()| bind("127.0.0.1:0"));
        let (hosts, start) = (endpoints.each_ref().map(Endpoint::local_addr), Barrier::new(3));
        thread::scope(|scope| {
            for endpoint in &endpoints {
                scope.spawn(|| {
                    start.wait();
                    for (number, host) in (0..20).flat_map(|it| hosts.map(|host| (it, host))) {
                        let to = Address { host, port: 2 };
                        endpoint.send(1, to, &[number], PATIENCE).unwrap();
                    }
                    let mut counts = [0; 3];
                    for _ in 0..60 {
                        let (from, datagram) = endpoint.receive(2, PATIENCE).unwrap();
                        let index = hosts.iter().position(|&it| it == from.host).unwrap();
                        assert_eq!((from.port, &datagram[..]), (1, &[counts[index]][..]));
                        counts[index] += 1;
                    }
                });
            }
        });
        // A connection that lost may still be closing.
        let began = std::time::Instant::now();
        while connections_to(&hosts) != 3 + 3 {
            assert!(began.elapsed() < PATIENCE, "{}", connections_to(&hosts));
            thread::sleep(Duration::from_millis(5));
        }
    }
}

#[test]
fn a_port_that_is_not_read_holds_up_no_other() {
    let (near, far) = (bind("127.0.0.1:0"), bind("127.0.0.1:0"));
    let host = far.local_addr();
    let send = |port, timeout| near.send(0, Address { host, port }, &[0; 8178], timeout);
    for _ in 0..32 {
        send(1, PATIENCE).unwrap();
    }
    let full = send(1, Duration::from_millis(20));
    assert!(matches!(full, Err(Error::Elapsed)), "{full:?}");
    let receipt = send(2, PATIENCE).unwrap();
    far.receive(2, PATIENCE).unwrap();
    receipt.confirm(PATIENCE).unwrap();
    let [(closed, ledger)] = near.close().try_into().unwrap();
    assert_eq!((closed, ledger.unwrap().in_doubt()), (host, 32));
    for _ in 0..32 {
        far.receive(1, PATIENCE).unwrap();
    }
}

#[test]
fn a_loss_is_told_once_and_nothing_is_sent_again() {
    // On an address of its own, so that no other test takes the port while it is free.
    let (near, far) = (bind("127.0.0.1:0"), bind("127.0.9.1:0"));
    let host = far.local_addr();
    let send = |datagram: &[u8]| near.send(0, Address { host, port: 1 }, datagram, PATIENCE);
    let unread = send(b"unread").unwrap();
    far.close();
    assert!(matches!(unread.confirm(PATIENCE), Err(Error::Closed)));
    let Err(Error::Lost { ledger, .. }) = send(b"refused") else {
        panic!("no loss");
    };
    assert_eq!((ledger.0[0].stream, ledger.0[0].in_doubt()), (1, 0..1));
    assert!(matches!(send(b"unreachable"), Err(Error::Setup(_))));
    let far = bind(host);
    send(b"fresh").unwrap();
    assert_eq!(far.receive(1, PATIENCE).unwrap().1, "fresh");
}

fn bind(address: impl std::net::ToSocketAddrs) -> Endpoint {
    Endpoint::bind(address, &usual()).unwrap()
}

/// The kernel's count of established connections to these listeners.
fn connections_to(hosts: &[SocketAddr]) -> usize {
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let count = |host: &SocketAddr| table.matches(&format!(":{:04X} 01 ", host.port())).count();
    hosts.iter().map(count).sum()
}
