//! Debian's `iwpmd` in the guest, with siw's ports mapped as a card's are.

use std::{
    io::ErrorKind,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use iwarp::{Backend, CompletionQueue, Config, Connection, Error, Listener, Outgoing};
use iwarp_conformance::lab::{self, DEADLINE, GUEST, HOST, Lab, Process};

/// The lab, for as long as the daemon runs.
struct Mapped(Lab);

impl Mapped {
    fn enter() -> Self {
        let lab = Lab::enter();
        lab.set_siw("port_map=1");
        // The kernel oopses if the daemon answers its first question before it is ready for that. So
        // the daemon is stopped until then.
        let start = format!(
            "within() {{ until grep -qs $2 /proc/$1/stack; do :; done; }}
             iwpmd && daemon=$(busybox pidof iwpmd) && within $daemon do_select && kill -STOP $daemon || exit
             rping -s -a {GUEST} -p {} & within $! iwpm_wait_complete_req; kill -CONT $daemon
             until ss -Htln src {GUEST} | grep -q .; do :; done; kill $!; wait",
            lab.port()
        );
        lab.guest(start).succeed();
        Self(lab)
    }

    /// Starts `rping -s` on `port`, and checks that it listens elsewhere.
    fn rping_server(&self, port: u16) -> Process {
        let server = self.0.guest(format!("rping -s -P -V -a {GUEST} -p {port}"));
        let listening = self.0.guest(format!("until ss -Htln src {GUEST} | grep .; do :; done"));
        let listening = listening.succeed();
        assert!(!listening.contains(&format!(":{port} ")), "{listening}");
        server
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.0
            .guest("busybox killall iwpmd; while ss -Huln sport 3935 | grep -q .; do :; done")
            .wait();
    }
}

fn iwarp(arguments: String) -> String {
    format!("{} {arguments}", lab::quote(env!("CARGO_BIN_EXE_iwarp")))
}

fn patient() -> Config {
    Config::default().startup_timeout(DEADLINE).close_timeout(DEADLINE)
}

/// Runs `client` and gives the kinds of the datagrams to and from the host's port mapper, up to the
/// first acknowledgement. A repeated request is left out.
fn exchange(lab: &Lab, client: impl FnOnce()) -> Vec<String> {
    let mut tcpdump = lab.host("tcpdump -i lab0 -Z root --immediate-mode -lnqx udp port 3935");
    tcpdump.await_output("listening on");
    client();
    let mut kinds = Vec::new();
    while kinds.last().is_none_or(|kind| kind != "24") {
        // The payload begins with the seventh group of the second row.
        let row = tcpdump.await_output("0x0010:");
        let kind = row.split_whitespace().nth(7).unwrap()[..2].to_owned();
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}

#[test]
#[ignore = "needs the siw lab"]
fn a_refused_dial_follows_the_mapping() {
    let mapped = Mapped::enter();
    let (port, queue) = (mapped.0.port(), CompletionQueue::new().unwrap());
    let _server = mapped.rping_server(port);
    let kinds = exchange(&mapped.0, || {
        let connection = Connection::connect((GUEST, port), &queue, &patient()).unwrap();
        assert_eq!(connection.peer_addr().ip(), GUEST);
        assert_ne!(connection.peer_addr().port(), port);
    });
    assert_eq!(kinds, ["04", "14", "24"]);

    let options = format!("conform --connect {GUEST}:{port} --timeout 60 startup/completes");
    let report = mapped.0.host(iwarp(options)).succeed();
    assert!(report.contains("pass responder/startup/completes"), "{report}");
}

#[test]
#[ignore = "needs the siw lab"]
fn a_refusal_stands_if_the_port_mapper_rejects_is_absent_or_is_silent() {
    let assert_refused = |port, config: &Config| {
        let queue = CompletionQueue::new().unwrap();
        let error = Connection::connect((GUEST, port), &queue, config).unwrap_err();
        let Error::Io { action, cause } = &error else { panic!("{error}") };
        assert_eq!(cause.kind(), ErrorKind::ConnectionRefused);
        assert_eq!(**action, format!("connecting to {GUEST}:{port}"));
    };
    // A tenth of this is longer than the lab allows.
    let endless = Config::default().startup_timeout(Duration::MAX);
    let Some(port) = lab::twin_argument() else {
        let mapped = Mapped::enter();
        assert_refused(mapped.0.port(), &endless);
        drop(mapped);
        let lab = Lab::enter();
        assert_refused(lab.port(), &endless);

        let silent = UdpSocket::bind((HOST, 3935)).unwrap();
        lab.twin(lab.port()).succeed();
        silent.set_nonblocking(true).unwrap();
        let requests = std::iter::from_fn(|| silent.recv(&mut [0; 100]).ok());
        return assert_eq!(requests.collect::<Vec<_>>(), [64]);
    };
    let config = Config::default().startup_timeout(Duration::from_secs(30));
    let peer = SocketAddr::from((HOST, port.parse().unwrap()));
    let error = Connection::connect(peer, &CompletionQueue::new().unwrap(), &config).unwrap_err();
    assert!(error.to_string().contains("refused"), "{error}");
}

#[test]
#[ignore = "needs the siw lab"]
fn our_servers_answer_the_daemon() {
    let mapped = Mapped::enter();
    let lab = &mapped.0;
    let ping = |port| drop(lab.guest(format!("rping -c -V -C 1 -a {HOST} -p {port}")).succeed());
    let serve = |options: String| {
        let mut server = lab.host(iwarp(options));
        server.await_output("listening");
        server
    };
    let (first, second) = (lab.port(), lab.port());
    let server = serve(format!("ping -s -P -a {HOST}:{first}"));
    assert_eq!(exchange(lab, || ping(first)), ["04", "14", "24"]);

    // This one finds the UDP port taken, so the first rejects the question about it.
    let _other = serve(format!("ping -s -P -a {HOST}:{second}"));
    let both = || [second, first].into_iter().for_each(ping);
    assert_eq!(exchange(lab, both), ["04", "34", "14", "24"]);
    server.kill();

    for command in [
        "perf -s -a HOST:PORT",
        "conform --timeout 60 --listen HOST:PORT",
        "run --address HOST -- rping -s -a HOST -p PORT",
    ] {
        let port = lab.port();
        let command = command.replace("HOST", &HOST.to_string()).replace("PORT", &port.to_string());
        let mut server = lab.host(iwarp(command.clone()));
        server.await_port(port);
        let mut _client = None;
        let start = || _client = Some(lab.guest(format!("rping -c -C 1 -a {HOST} -p {port}")));
        assert_eq!(exchange(lab, start), ["04", "14", "24"], "{command}");
        server.kill();
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn the_agent_tests_a_mapped_device_in_both_roles() {
    let mapped = Mapped::enter();
    let (lab, port) = (&mapped.0, mapped.0.port());
    let mut agent = lab.guest(iwarp(format!("agent -a {GUEST}:{port}")));
    agent.await_output("listening");
    let answers = format!("udp and src host {HOST} and src port 3935");
    let mut tcpdump = lab.host(format!("tcpdump -i lab0 -Z root --immediate-mode -lnq {answers}"));
    tcpdump.await_output("listening on");

    let options = format!("conform --agent {GUEST}:{port} --timeout 60 write/placed");
    let report = lab.host(iwarp(options)).succeed();
    assert!(report.contains("device  siw0") && report.contains("4 cases: 4 pass"), "{report}");
    tcpdump.await_output("UDP");
}

#[test]
#[ignore = "needs the siw lab"]
fn auto_offloads_only_towards_a_host_that_answers() {
    let Some(argument) = lab::twin_argument() else {
        let mapped = Mapped::enter();
        for (answers, backend, expected) in
            [(true, "auto", "rnic"), (false, "auto", "tcp"), (false, "rnic", "rnic")]
        {
            let listener =
                Listener::bind((HOST, 0), &patient().answer_port_mapper(answers)).unwrap();
            let twin = mapped.0.twin(format!("{} {backend} {expected}", listener.local_addr()));
            let queue = CompletionQueue::new().unwrap();
            let _connection =
                listener.accept_timeout(DEADLINE).unwrap().accept(&queue, &[]).unwrap();
            twin.succeed();
        }
        return;
    };
    let [peer, backend, expected] = argument.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let config = match backend {
        "auto" => patient().software_devices(true),
        // The kernel's own wait would use all of this up.
        _ => Config::default().backend(Backend::Rnic).startup_timeout(Duration::from_secs(9)),
    };
    let connection = Connection::connect(peer, &CompletionQueue::new().unwrap(), &config).unwrap();
    let reason = connection.backend_reason().to_string();
    assert_eq!(connection.backend().to_string(), expected, "{reason}");
    assert_eq!(reason.contains("no port mapper"), expected == "tcp");
}

#[test]
#[ignore = "needs the siw lab"]
fn a_listener_on_a_mapped_device_takes_tcp_clients_too() {
    if lab::twin_argument().is_none() {
        return drop(Mapped::enter().0.twin("").succeed());
    }
    let (queue, auto) = (CompletionQueue::new().unwrap(), patient().software_devices(true));
    for address in [GUEST, std::net::Ipv4Addr::UNSPECIFIED] {
        let listener = Listener::bind((address, 0), &auto).unwrap();
        for backend in [Backend::Tcp, Backend::Rnic] {
            let peer = (GUEST, listener.local_addr().port());
            let a = Outgoing::new(peer, &queue, &patient().backend(backend))
                .unwrap()
                .start(&[])
                .unwrap();
            let b = listener.accept_timeout(DEADLINE).unwrap().accept(&queue, &[]).unwrap();
            a.established(DEADLINE).unwrap();
            assert_eq!(b.backend(), backend);
        }
    }
}
