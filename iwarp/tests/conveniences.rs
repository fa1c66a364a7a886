//! Source addresses, host names and streams in tasks, and errors among those of the standard library.

use std::{
    error::Error as _,
    io::{self, ErrorKind, Read},
    net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    time::Duration,
};

use futures::{FutureExt, executor::block_on, future::join};
use iwarp::{
    Backend, CompletionQueue, Config, Connection, Error, Incoming, Listener, Outgoing, Wait,
};
use tokio::runtime::{Builder, Runtime};

#[test]
fn an_initiator_connects_from_its_source_address() {
    let (queue, source) = (CompletionQueue::new().unwrap(), Ipv4Addr::new(127, 0, 0, 2));
    let listener = Listener::bind("127.0.0.1:0", &config()).unwrap();
    let to = [(Ipv6Addr::LOCALHOST, 0).into(), listener.local_addr()];
    let config = config().source_address(source.into());
    let _connection = Outgoing::new(&to[..], &queue, &config).unwrap().start(&[]).unwrap();
    assert_eq!(listener.accept().unwrap().peer_addr().ip(), source);
    assert!(matches!(Outgoing::new(to[0], &queue, &config), Err(Error::Invalid(_))));
}

#[test]
fn a_host_name_is_looked_up_on_another_thread() {
    let runtime =
        Builder::new_current_thread().enable_all().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let (queue, config) = (CompletionQueue::new().unwrap(), config());
        let listener = Listener::bind_async("localhost:0", &config).await.unwrap();
        let name = ("localhost", listener.local_addr().port());
        let (release, released) = std::sync::mpsc::channel::<()>();
        let _busy = tokio::task::spawn_blocking(move || released.recv());
        assert!(Outgoing::new_async(name, &queue, &config).now_or_never().is_none());
        drop(release);
        let accept = async { listener.accept_async().await?.accept(&queue, &[]) };
        let (a, b) = join(Connection::connect_async(name, &queue, &config), accept).await;
        assert_eq!(a.unwrap().local_addr(), Some(b.unwrap().peer_addr()));
    });
}

#[test]
fn a_listener_serves_one_runtime_after_another() {
    let (queue, listener) =
        (CompletionQueue::new().unwrap(), Listener::bind("127.0.0.1:0", &config()).unwrap());
    let exchange = || async {
        let accept = async { listener.accept_async().await?.accept(&queue, &[]) };
        let outgoing = Outgoing::new(listener.local_addr(), &queue, &config()).unwrap();
        let (b, a) = join(accept, outgoing.connect_async(&[])).await;
        a.and(b).unwrap();
    };
    let idle = runtime();
    idle.block_on(exchange());
    runtime().block_on(exchange());
    block_on(exchange());
    idle.block_on(exchange());
}

#[test]
fn a_task_takes_over_a_stream() {
    let (queue, config) = (CompletionQueue::new().unwrap(), config());
    let exchange = || async {
        let (client, server) = streams();
        let accept = async {
            let incoming = Incoming::from_stream_async(server, &[], &config).await?;
            assert_eq!(incoming.private_data(), b"upgrade");
            incoming.accept(&queue, &[])
        };
        let connect = async {
            Outgoing::from_stream(client, &[], &queue, &config)?.connect_async(b"upgrade").await
        };
        let (b, a) = join(accept, connect).await;
        let (a, b) = (a.unwrap(), b.unwrap());
        let (a, b) = join(a.close_async(), b.close_async()).await;
        a.and(b).unwrap();
    };
    runtime().block_on(exchange());
    block_on(exchange());
}

#[test]
fn a_stream_that_stays_silent_is_closed() {
    let (mut client, server) = streams();
    let config = config().startup_timeout(Duration::from_millis(10));
    let error = block_on(Incoming::from_stream_async(server, &[], &config)).unwrap_err();
    assert!(matches!(error, Error::TimedOut(Wait::Request)), "{error}");
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn an_error_has_its_cause_and_becomes_an_io_error() {
    let taken = Listener::bind("127.0.0.1:0", &config()).unwrap();
    let error = Listener::bind(taken.local_addr(), &config()).unwrap_err();
    let cause = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(cause.kind(), ErrorKind::AddrInUse);
    assert_eq!(error.to_string(), format!("listening on {}: {cause}", taken.local_addr()));
    assert_eq!(io::Error::from(error).kind(), ErrorKind::AddrInUse);

    let error = io::Error::from(taken.accept_timeout(Duration::ZERO).unwrap_err());
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.downcast::<Error>().unwrap().is_elapsed());
}

fn config() -> Config {
    Config::default().backend(Backend::Tcp).startup_timeout(Duration::from_secs(120))
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn streams() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}
