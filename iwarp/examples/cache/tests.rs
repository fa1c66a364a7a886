//! The service as it is, on a simulated network and under virtual time.

use std::{io::ErrorKind, net::SocketAddr};

use iwarp::SharedBuffer;
use iwarp_harness::{Network, explore};
use tokio::{
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep, timeout},
};

use super::{client::Client, *};

const SERVER: &str = "192.0.2.1:7174";
const SIZES: [usize; 6] = [0, 100, wire::MAX_INLINE, wire::MAX_INLINE + 1, 3000, 20_000];
const PATIENT: Duration = Duration::from_secs(300);

#[test]
fn runs_on_loopback() {
    main().unwrap();
}

#[test]
fn many_tasks_of_many_clients_get_what_they_put() {
    explore(0..3, |network| {
        network.block_on(async {
            let (server, arena, mut tasks) =
                (Server::start(8 << 20), Arena::new(8 << 20), JoinSet::new());
            for (host, count) in [(0, 3), (1, 3), (2, wire::DEPTH as u64 + 20)] {
                let client = connect(&arena, PATIENT);
                for key in (0..count).map(|task| host << 32 | task) {
                    let (client, len) = (client.clone(), SIZES[key as usize % SIZES.len()]);
                    tasks.spawn(async move {
                        assert!(client.get(key, len).await.unwrap().is_none());
                        client.put(key, value(key, len)).await.unwrap();
                        for limit in [len, len + 1000] {
                            let got = client.get(key, limit).await.unwrap().unwrap();
                            assert_eq!(got[..], value(key, len)[..]);
                        }
                    });
                }
            }
            tasks.join_all().await;
            server.stop().await;
            assert_eq!(arena.available(), arena.capacity());
        })
    });
}

#[test]
fn timeouts_leave_the_connection_alive_and_the_values_whole() {
    explore(0..8, |network| {
        let seed = network.seed();
        network.delay(Duration::from_millis(10)).window(4096).block_on(async {
            let (server, arena) = (Server::start(1 << 20), Arena::new(1 << 20));
            let client = connect(&arena, PATIENT);
            let (mut timeouts, mut bystanders) = (0, Vec::new());
            for round in 0..40 {
                let (len, patience) =
                    (SIZES[round % 6], Duration::from_millis((seed + round as u64 * 7) % 40));
                let (key, value) = (round as u64, value(round as u64, len));
                client.put(u64::MAX, value.clone()).await.unwrap();
                timeouts +=
                    usize::from(timeout(patience, client.put(key, value.clone())).await.is_err());
                timeouts +=
                    usize::from(timeout(patience, client.get(u64::MAX, len)).await.is_err());
                // If the range of that get were free, this would be it.
                bystanders.push(arena.take(len).unwrap());
                // Each of these would fail if the connection had.
                assert_eq!(client.get(key, len).await.unwrap().unwrap()[..], value[..]);
            }
            assert!(timeouts > 20, "{timeouts}");
            assert!(bystanders.drain(..).all(|range| range.iter().all(|&byte| byte == 0)));
            assert_eq!(arena.available(), arena.capacity());
            server.stop().await;
        })
    });
}

#[test]
fn a_client_outlives_cuts_and_never_gets_a_wrong_value() {
    let mut failures = 0;
    explore(0..6, |network| {
        network.cut_every(60_000).corrupt_every(200_000).block_on(async {
            let (_server, arena) = (Server::start(1 << 20), Arena::new(1 << 20));
            let client = connect(&arena, Duration::from_secs(1));
            for (key, len) in (0..).zip(SIZES.repeat(5)) {
                let exchange = async || {
                    client.put(key, value(key, len)).await?;
                    client.get(key, len).await
                };
                let got = loop {
                    match exchange().await {
                        Ok(got) => break got.unwrap(),
                        Err(_) => failures += 1,
                    }
                    sleep(Duration::from_millis(50)).await;
                };
                assert_eq!(got[..], value(key, len)[..]);
            }
        })
    });
    assert!(failures > 0);
}

#[test]
fn a_stop_answers_what_is_in_hand_and_the_client_finds_the_next_server() {
    Network::new(1).window(1000).block_on(async {
        let (server, arena) = (Server::start(1 << 20), Arena::new(1 << 20));
        let (client, _idle) = (connect(&arena, PATIENT), connect(&arena, PATIENT));
        client.put(0, value(0, 1)).await.unwrap();
        let start = Instant::now();
        let stop = async {
            sleep(Duration::from_millis(10)).await;
            server.stop().await;
        };
        let (put, ()) = tokio::join!(client.put(1, value(1, 100_000)), stop);
        put.unwrap();
        // The value was on its way for long after the stop, and no close had to time out.
        assert!((50..5000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());

        let (got, _server) = tokio::join!(client.get(0, 1), async {
            sleep(Duration::from_secs(5)).await;
            Server::start(1 << 20)
        });
        assert!(got.unwrap().is_none());
    });
}

#[test]
fn limits_fail_only_their_request() {
    Network::new(1).block_on(async {
        let (_server, arena) = (Server::start(50_000), Arena::new(10_000));
        let client = connect(&arena, PATIENT);
        assert_eq!(
            client.put(1, value(1, 20_000)).await.unwrap_err().kind(),
            ErrorKind::StorageFull
        );
        client.put(1, value(1, 1000)).await.unwrap();
        for (limit, kind) in [
            (10, ErrorKind::FileTooLarge),
            (999, ErrorKind::FileTooLarge),
            (20_000, ErrorKind::OutOfMemory),
        ] {
            assert_eq!(client.get(1, limit).await.unwrap_err().kind(), kind);
        }
        let mut key = 2;
        while client.put(key, value(key, 10)).await.is_ok() {
            key += 1;
        }
        assert_eq!(client.get(key - 1, 10).await.unwrap().unwrap()[..], value(key - 1, 10)[..]);
    });
}

struct Server(watch::Sender<()>, JoinHandle<io::Result<()>>);

impl Server {
    fn start(capacity: usize) -> Self {
        let (listener, (running, stop)) =
            (Listener::bind(SERVER, &Config::default()).unwrap(), watch::channel(()));
        Self(running, tokio::spawn(server::serve(listener, Arena::new(capacity), stop)))
    }

    async fn stop(self) {
        drop(self.0);
        self.1.await.unwrap().unwrap();
    }
}

fn connect(arena: &Arena, timeout: Duration) -> Client {
    Client::new(
        SERVER.parse::<SocketAddr>().unwrap(),
        &CompletionQueue::new().unwrap(),
        arena,
        timeout,
    )
}

/// No byte of it is zero.
fn value(key: u64, len: usize) -> SharedBuffer {
    (0..len).map(|at| ((key as usize + at) % 251 + 1) as u8).collect::<Vec<_>>().into()
}
