//! Async code on any number of hosts.

use std::{io::ErrorKind, net::IpAddr, time::Duration};

use iwarp::{
    AsyncConnection, Buffer, CompletionQueue, Config, Connection, Error, Listener, Result, Wait,
};
use iwarp_channel::Channel;
use iwarp_harness::{Network, explore};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

const SERVER: &str = "192.0.2.1:7174";

#[test]
fn many_hosts_talk_and_a_seed_replays() {
    let run = |network: Network| {
        network.delay(Duration::from_millis(20)).block_on(async {
            let (start, mut clients) = (Instant::now(), JoinSet::new());
            for host in 1..=3 {
                tokio::spawn(serve(bind(&format!("192.0.2.{host}:7174"))));
            }
            for host in 10..20 {
                let source = IpAddr::from([192, 0, 2, host]);
                clients.spawn(async move {
                    let server = format!("192.0.2.{}:7174", 1 + host % 3);
                    let config = Config::default().source_address(source);
                    let connection = connect(&server, &config).await.unwrap();
                    let answer = connection.call(b"", Buffer::zeroed(64)).await.unwrap();
                    assert_eq!(answer[..], *format!("{source} to {server}").as_bytes());
                    connection.close_async().await.unwrap();
                    (host, start.elapsed())
                });
            }
            clients.join_all().await
        })
    };
    explore(0..5, |network| assert_eq!(run(network.clone()), run(network)));
    assert_ne!(run(Network::new(1)), run(Network::new(2)));
}

#[test]
fn the_timers_of_tokio_and_of_the_library_share_one_clock() {
    Network::new(0).block_on(async {
        let (_silent, start) = (bind(SERVER), Instant::now());
        sleep(Duration::from_secs(3600)).await;
        let config = Config::default().startup_timeout(Duration::from_secs(100));
        timeout(Duration::from_millis(5), connect(SERVER, &config)).await.unwrap_err();
        let error = connect(SERVER, &config).await.unwrap_err();
        assert!(matches!(error, Error::TimedOut(Wait::Reply)), "{error}");
        assert_eq!(start.elapsed(), Duration::from_millis(3_700_005));
    });
}

#[test]
fn ports_are_taken_refused_and_freed() {
    let kind = |error: Error| std::io::Error::from(error).kind();
    Network::new(0).block_on(async {
        let (config, listener) = (Config::default(), bind("0.0.0.0:7174"));
        assert_eq!(kind(Listener::bind(SERVER, &config).unwrap_err()), ErrorKind::AddrInUse);
        assert_ne!(bind("192.0.2.1:0").local_addr().port(), 0);
        let server = tokio::spawn(serve(listener));
        connect(SERVER, &config).await.unwrap();
        server.abort();
        server.await.unwrap_err();
        assert_eq!(kind(connect(SERVER, &config).await.unwrap_err()), ErrorKind::ConnectionRefused);
        bind(SERVER);
    });
}

#[test]
fn tasks_that_wake_together_share_writes() {
    const TASKS: u64 = 64;
    let transmits = Network::new(0).delay(Duration::ZERO).block_on(async {
        tokio::spawn(serve(bind(SERVER)));
        let (connection, mut tasks) =
            (connect(SERVER, &Config::default()).await.unwrap(), JoinSet::new());
        for _ in 0..TASKS {
            let connection = connection.clone();
            tasks.spawn(async move {
                for _ in 0..10 {
                    connection.call(b"", Buffer::zeroed(64)).await.unwrap();
                }
            });
        }
        tasks.join_all().await;
        connection.counters().transmits
    });
    // The network takes half of all writes only in part.
    assert!(transmits < TASKS * 10 / 2, "{transmits}");
}

#[test]
fn channels_call_and_keep_their_deadlines_in_virtual_time() {
    explore(0..3, |network| {
        network.block_on(async {
            let config = iwarp_channel::Config::default();
            let listener = iwarp_channel::Listener::bind(SERVER, &config).unwrap();
            tokio::spawn(async move {
                while let Ok(channel) = listener.accept_async().await {
                    tokio::spawn(async move {
                        while let Ok(Some(request)) = channel.request_async().await {
                            if request.body().is_empty() {
                                request.cancelled_async().await;
                            }
                            let response = request.body().to_ascii_uppercase();
                            _ = request.respond(response);
                        }
                    });
                }
            });
            let mut clients = JoinSet::new();
            for len in [1, 1000, 100_000] {
                let config = config.clone();
                clients.spawn(async move {
                    let channel = Channel::connect_async(SERVER, &config).await.unwrap();
                    let (start, patience) = (Instant::now(), Duration::from_secs(600));
                    channel.call("", patience).unwrap().await.unwrap_err();
                    assert_eq!(start.elapsed(), patience);
                    let response = channel.call(vec![b'a'; len], None).unwrap().await.unwrap();
                    assert_eq!(response, vec![b'A'; len]);
                    channel.close_async().await.unwrap();
                });
            }
            clients.join_all().await;
        })
    });
}

#[test]
#[should_panic = "deadlock"]
fn a_deadlock_is_reported() {
    Network::new(0).block_on(async { bind(SERVER).accept_async().await.map(drop).unwrap() });
}

#[test]
#[should_panic = "use its async form"]
fn a_task_may_not_block() {
    Network::new(0).block_on(async { bind(SERVER).accept().map(drop).unwrap() });
}

#[test]
#[should_panic = "run async code with `Network::block_on`"]
fn a_host_of_two_does_not_hang_on_a_future() {
    Network::new(0)
        .run(
            |host| {
                let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                runtime.block_on(host.outgoing(&Config::default())?.connect_async(b"")).map(drop)
            },
            |_| {},
        )
        .0
        .unwrap();
}

#[test]
fn a_real_queue_cannot_leave_the_simulation() {
    let (real, config) = (CompletionQueue::without_helper().unwrap(), Config::default());
    let refused =
        Network::new(0).block_on(Connection::connect_async("127.0.0.1:0", &real, &config));
    assert!(matches!(refused, Err(Error::Invalid(_))), "{refused:?}");
}

fn bind(address: &str) -> Listener {
    Listener::bind(address, &Config::default()).unwrap()
}

async fn connect(server: &str, config: &Config) -> Result<AsyncConnection> {
    Ok(Connection::connect_async(server, &CompletionQueue::new()?, config).await?.into())
}

/// Answers each request with the addresses of its connection.
async fn serve(listener: Listener) -> Result<()> {
    loop {
        let incoming = listener.accept_async().await?;
        let connection = incoming.accept(&CompletionQueue::new()?, b"")?.to_async();
        let (peer, local) = (connection.peer_addr().ip(), connection.local_addr().unwrap());
        for _ in 0..64 {
            let connection = connection.clone();
            tokio::spawn(async move {
                while let Ok((Some(_), _)) = connection.receive(Buffer::zeroed(0)).await {
                    _ = connection.send(format!("{peer} to {local}").into_bytes()).await;
                }
            });
        }
    }
}
