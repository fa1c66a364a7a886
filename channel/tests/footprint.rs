//! Alone in its process, so that it can count threads and descriptors.

use std::{fs, net::TcpListener, thread, time::Duration};

use iwarp_channel::{
    Channel, Config, Error, Listener,
    datagram::{Address, Endpoint},
};

const PATIENCE: Duration = Duration::from_secs(150);

#[test]
fn channels_and_dials_have_no_threads_and_only_their_sockets() {
    let transport = iwarp::Config::default().startup_timeout(PATIENCE);
    let config = Config::default().transport(transport);
    let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let address = listener.local_addr();
    let pairs = |count| {
        thread::scope(|scope| {
            let accept = |_| listener.accept(PATIENCE).unwrap();
            let far = scope.spawn(move || (0..count).map(accept).collect::<Vec<_>>());
            let connect = |_| Channel::connect(address, &config).unwrap();
            ((0..count).map(connect).collect::<Vec<_>>(), far.join().unwrap())
        })
    };
    // These start every shard and worker that the process will have.
    let _first = pairs(thread::available_parallelism().unwrap().get().max(8));
    let (threads, descriptors) = (count("task"), count("fd"));
    let _more = pairs(100);
    // A thread that has been joined may be listed for a moment longer.
    assert!(count("task") <= threads + 1);
    assert_eq!(count("fd"), descriptors + 200);

    let endpoint = Endpoint::bind("127.0.0.1:0", &config).unwrap();
    let silent = [(); 5].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let streams = silent.each_ref().map(|it| {
        let to = Address { host: it.local_addr().unwrap(), port: 0 };
        assert!(matches!(endpoint.send(0, to, b"", Duration::ZERO), Err(Error::Elapsed)));
        it.accept().unwrap().0
    });
    assert!(count("task") <= threads + 2);
    drop(endpoint);
    for mut stream in streams {
        // Well within the time that a dial which lived on would wait for its Reply.
        stream.set_read_timeout(Some(PATIENCE / 2)).unwrap();
        let ended = std::io::copy(&mut stream, &mut std::io::sink()).map_err(|it| it.kind());
        assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
    }
}

fn count(what: &str) -> usize {
    fs::read_dir(format!("/proc/self/{what}")).unwrap().count()
}
