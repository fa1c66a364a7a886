//! The choice of back end, as far as it shows without a device.

use std::{env, fs, net::TcpStream, process::Command, time::Duration};

use iwarp::{
    Backend, CompletionQueue, Config, Error, Incoming, Listener, Needs, Outgoing, Reason, Revision,
    RtrSet, Tap, policy,
};

const PATIENCE: Duration = Duration::from_secs(120);

#[test]
fn auto_uses_tcp_on_loopback_and_says_why() {
    let (queue, config) = (CompletionQueue::new().unwrap(), Config::default());
    let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let a = Outgoing::new(listener.local_addr(), &queue, &config).unwrap().start(&[]).unwrap();
    let b = listener.accept_timeout(PATIENCE).unwrap().accept(&queue, &[]).unwrap();
    for end in [a, b] {
        assert_eq!(end.backend(), Backend::Tcp);
        let reason = end.backend_reason();
        assert!(
            !matches!(reason, Reason::Configured | Reason::Route(_) | Reason::Setting(_)),
            "{reason}"
        );
        let loaded = fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs");
        assert!(!loaded || fs::exists("/sys/class/infiniband").unwrap());
    }
}

#[test]
fn a_forced_device_never_becomes_tcp() {
    let (queue, config) =
        (CompletionQueue::new().unwrap(), Config::default().backend(Backend::Rnic));
    let listening = Listener::bind("127.0.0.1:0", &config).unwrap_err();
    let dialling = Outgoing::new("127.0.0.1:1", &queue, &config).unwrap_err();
    assert!(matches!((listening, dialling), (Error::NoOffload(_), Error::NoOffload(_))));
}

#[test]
fn a_forced_device_names_the_setting_that_it_cannot_honour() {
    let (queue, config) =
        (CompletionQueue::new().unwrap(), || Config::default().backend(Backend::Rnic));
    let folder = tempfile::tempdir().unwrap();
    let tap = Tap::create(folder.path().join("tap.pcap")).unwrap();
    for (config, name) in [
        (config().markers(true), "markers"),
        (config().crc(false), "CRC"),
        (config().revision(Revision::One), "revision 1"),
        (config().rtr(RtrSet::WRITE), "RTR"),
        (config().negotiate_read_limits(false), "IRD and ORD"),
        (config().policy(policy::Early), "policy"),
        (config().policy(policy::Strict), "policy"),
        (config().receive_timeout(PATIENCE), "receive timeout"),
        (config().peer_timeout(PATIENCE), "peer timeout"),
        (config().tap(&tap), "pcap"),
    ] {
        assert_names(Listener::bind("127.0.0.1:0", &config).unwrap_err(), name);
        assert_names(Outgoing::new("127.0.0.1:1", &queue, &config).unwrap_err(), name);
    }

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    assert_names(
        Outgoing::from_stream(stream(), &[], &queue, &config()).unwrap_err(),
        "already in use",
    );
    assert_names(Incoming::from_stream(stream(), &[], &config()).unwrap_err(), "already in use");
}

#[test]
fn a_forced_device_names_the_needs_that_it_lacks() {
    let config =
        Config::default().backend(Backend::Rnic).needs(Needs::MEMORY_WATCHES | Needs::HALF_CLOSE);
    assert_eq!(
        Listener::bind("127.0.0.1:0", &config).unwrap_err().to_string(),
        "cannot offload: the device lacks what `Config::needs` names: MEMORY_WATCHES, HALF_CLOSE"
    );
}

#[test]
fn the_environment_turns_offload_off() {
    const NAME: &str = "the_environment_turns_offload_off";
    if env::var_os("IWARP_BACKEND").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.args(["--exact", NAME]).env("IWARP_BACKEND", "tcp").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains(" 1 passed"), "{printed}");
    }
    let queue = CompletionQueue::new().unwrap();
    let dial = |backend| Outgoing::new("127.0.0.1:1", &queue, &Config::default().backend(backend));
    assert!(matches!(dial(Backend::Auto).unwrap().backend_reason(), Reason::Environment));
    assert!(matches!(dial(Backend::Rnic), Err(Error::NoOffload(Reason::Environment))));
}

#[track_caller]
fn assert_names(error: Error, name: &str) {
    assert!(
        matches!(error, Error::NoOffload(Reason::Setting(_))) && error.to_string().contains(name),
        "{error}"
    );
}
