//! Alone in its process, so that it can count what is allocated.

use std::{alloc::System, thread, time::Duration};

use cap::Cap;
use iwarp_channel::{Channel, Config, Listener};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

#[test]
fn small_messages_and_calls_allocate_nothing_once_warm() {
    let (config, patience) = (Config::default(), Duration::from_secs(150));
    let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let address = listener.local_addr();
    let far = thread::spawn(move || listener.accept(patience).unwrap());
    let (near, far) = (Channel::connect(address, &config).unwrap(), far.join().unwrap());
    let rounds = || {
        let before = ALLOCATOR.total_allocated();
        for _ in 0..2000 {
            near.send(0, &[1; 64], patience).unwrap();
            far.receive(0, patience).unwrap().unwrap();
            let call = near.call(&[2; 64][..], patience).unwrap();
            let request = far.request(patience).unwrap().unwrap();
            request.respond(&[3; 64][..]).unwrap();
            call.wait().unwrap();
        }
        ALLOCATOR.total_allocated() - before
    };
    rounds();
    // A queue may still grow once, but even the smallest allocation in each round would show.
    let bytes = rounds();
    assert!(bytes < 2000 * 8, "{bytes} bytes");
}
