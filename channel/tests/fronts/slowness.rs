use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use iwarp_channel::Channel;

use crate::{
    common::{PATIENCE, pattern},
    join, listen, usual,
};

/// The link moves in steps of a fiftieth of the timeout, for twice the timeout.
#[test]
fn a_close_waits_for_a_slow_link() {
    const STEP: Duration = Duration::from_millis(60);
    const LEN: usize = 4096;
    let (listener, relay) = (listen(&usual()), TcpListener::bind("127.0.0.1:0").unwrap());
    let (target, address) = (listener.local_addr(), relay.local_addr().unwrap());
    thread::spawn(move || {
        let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(target).unwrap());
        let slowly = || {
            let mut chunk = [0; LEN];
            while let Ok(len @ 1..) = (&far).read(&mut chunk) {
                (&near).write_all(&chunk[..len]).unwrap();
                thread::sleep(STEP);
            }
            near.shutdown(Shutdown::Write)
        };
        join(slowly, || io::copy(&mut &near, &mut &far).and_then(|_| far.shutdown(Shutdown::Write)))
    });
    let (near, far) = join(
        || Channel::connect(address, &usual().close_timeout(50 * STEP)).unwrap(),
        || listener.accept(PATIENCE).unwrap(),
    );
    // The peer's Close comes behind all of these.
    for stream in 0..100 {
        far.send(stream, &pattern(0, LEN), PATIENCE).unwrap();
    }
    near.close().unwrap();
    assert!(near.receive(99, PATIENCE).unwrap() == Some(pattern(0, LEN)));
}
