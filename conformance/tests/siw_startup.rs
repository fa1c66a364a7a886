//! The library against programs on siw that each start a connection in their own way.

use std::time::Duration;

use iwarp::policy::Early;
use iwarp::{
    Backend, Buffer, CompletionQueue, Config, Connection, Error, Incoming, Kind, Listener, Nudge,
    Outgoing, RemoteBuffer, Revision, Rtr, RtrSet, Stag, TerminateCode, Wait,
};
use iwarp_conformance::lab::{self, DEADLINE, GUEST, HOST, Lab, Process};

/// `rdma_client` and `rdma_server` exchange one message of this length each way.
const HELLO_LEN: usize = 16;

/// `ucmatose` exchanges so many messages of this length each way, the server's first.
const MATOSE_COUNT: usize = 10;
const MATOSE_LEN: usize = 100;

#[test]
#[ignore = "needs the siw lab"]
fn rdma_server_answers_in_both_revisions() {
    let lab = Lab::enter();
    for revision in [Revision::One, Revision::Two] {
        let queue = CompletionQueue::new().unwrap();
        let (server, outgoing) = dial(&lab, RDMA_SERVER, &queue, patient().revision(revision));
        post_receives(&outgoing, 1, HELLO_LEN);
        let connection = outgoing.connect(&[]).unwrap();
        assert_eq!(connection.negotiated().unwrap().revision, revision);
        post_sends(&connection, 1, HELLO_LEN);
        await_messages(&queue, 1, HELLO_LEN);
        assert!(server.succeed().contains("rdma_server: end 0"));
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn rdma_client_is_answered_in_both_revisions() {
    let lab = Lab::enter();
    for revision in [Revision::One, Revision::Two] {
        lab.set_siw(&format!("mpa_version={}", revision as u8));
        let queue = CompletionQueue::new().unwrap();
        let (client, incoming) = called_by(&lab, "rdma_client", patient());
        let accepting = incoming.prepare(&queue).unwrap();
        post_receives(&accepting, 1, HELLO_LEN);
        let connection = accepting.accept(&[]).unwrap();
        assert_eq!(connection.negotiated().unwrap().revision, revision);
        await_messages(&queue, 1, HELLO_LEN);
        post_sends(&connection, 1, HELLO_LEN);
        assert!(client.succeed().contains("rdma_client: end 0"));
    }
}

/// The kernel would crash if any of these ended before siw had taken an RTR.
#[test]
#[ignore = "needs the siw lab"]
fn siw_is_established_before_an_initiator_gives_up() {
    let lab = Lab::enter();
    for way in ["dropped", "aborted", "no RTR in common"] {
        let queue = CompletionQueue::new().unwrap();
        let rtr = if way == "no RTR in common" { RtrSet::SEND } else { RtrSet::READ };
        // A Write RTR has no response, so the nudges alone give an emulated guest its time.
        let config = patient().rtr(rtr).nudge(Nudge { count: 8, delay: Duration::from_secs(1) });
        let (mut server, outgoing) = dial(&lab, "stdbuf -oL rping -s -d -a", &queue, config);
        match way {
            "dropped" => drop(outgoing.request(&[]).unwrap()),
            "aborted" => outgoing.connect(&[]).unwrap().abort(),
            _ => _ = outgoing.connect(&[]).unwrap_err(),
        }
        server.await_output("RDMA_CM_EVENT_ESTABLISHED");
        server.await_output("RDMA_CM_EVENT_DISCONNECTED");
    }
}

/// With no RTR siw sends early, which the default policy accepts.
#[test]
#[ignore = "needs the siw lab"]
fn a_ucmatose_server_speaks_first_with_or_without_an_rtr() {
    let lab = Lab::enter();
    for rtr in [RtrSet::READ, RtrSet::WRITE, RtrSet::empty()] {
        let queue = CompletionQueue::new().unwrap();
        let (server, outgoing) = dial(&lab, "ucmatose -b", &queue, patient().rtr(rtr));
        post_receives(&outgoing, MATOSE_COUNT, MATOSE_LEN);
        let connection = outgoing.connect(&[]).unwrap();
        assert_eq!(connection.negotiated().unwrap().rtr, rtr.preferred());
        await_messages(&queue, MATOSE_COUNT, MATOSE_LEN);
        post_sends(&connection, MATOSE_COUNT, MATOSE_LEN);
        connection.closed(DEADLINE).unwrap();
        connection.close().unwrap();
        assert!(server.succeed().contains("return status 0"));
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn a_ucmatose_client_releases_our_server_with_its_rtr() {
    let lab = Lab::enter();
    lab.set_siw("peer_to_peer=1");
    for rtr in [Rtr::Read, Rtr::Write] {
        let queue = CompletionQueue::new().unwrap();
        let (client, connection) = speak_first(&lab, &queue, patient().rtr(rtr.into()));
        assert_eq!(connection.negotiated().unwrap().rtr, Some(rtr));
        finish_ucmatose(client, &connection, &queue);
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn a_ucmatose_client_with_no_rtr_leaves_our_server_held_and_it_says_so() {
    let lab = Lab::enter();
    let queue = CompletionQueue::new().unwrap();
    let (_client, incoming) = called_by(&lab, "ucmatose", patient());
    let hasty = |config: Config| config.startup_timeout(Duration::from_millis(500));
    let connection = incoming.configure(hasty).accept(&queue, &[]).unwrap();
    post_sends(&connection, 1, MATOSE_LEN);
    let error = queue.wait(DEADLINE).unwrap().result.unwrap_err();
    assert!(matches!(error, Error::TimedOut(Wait::FirstFpdu)), "{error}");
    assert_eq!(connection.counters().operations_sent, 0);
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_fails_a_reply_with_an_early_fpdu_behind_it() {
    let lab = Lab::enter();
    let queue = CompletionQueue::new().unwrap();
    let (client, connection) = speak_first(&lab, &queue, patient().policy(Early));
    let output = client.wait().output;
    assert!(output.contains("RDMA_CM_EVENT_CONNECT_ERROR, error: -22"), "{output}");
    let error = connection.closed(DEADLINE).unwrap_err();
    assert!(matches!(error, Error::Io { .. }), "{error}");
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_takes_early_fpdus_once_it_has_connected() {
    let lab = Lab::enter();
    let queue = CompletionQueue::new().unwrap();
    let (mut client, incoming) = called_by(&lab, "stdbuf -oL ucmatose", patient().policy(Early));
    let accepting = incoming.prepare(&queue).unwrap();
    post_receives(&accepting, MATOSE_COUNT, MATOSE_LEN);
    let connection = accepting.accept(&[]).unwrap();
    client.await_output("receiving data transfers");
    assert_eq!(connection.counters().fpdus_received, 0);
    post_sends(&connection, MATOSE_COUNT, MATOSE_LEN);
    finish_ucmatose(client, &connection, &queue);
}

#[test]
#[ignore = "needs the siw lab"]
fn the_nvme_target_rejects_with_private_data() {
    let lab = Lab::enter();
    let port = lab.port();
    let (subsystem, link) = ("subsystems/rejecting", format!("ports/{port}"));
    let nvmet = "modprobe nvmet-rdma && cd /sys/kernel/config/nvmet";
    lab.guest(format!(
        "set -e; {nvmet}; mkdir {subsystem} {link}; cd {link}
         echo rdma >addr_trtype; echo ipv4 >addr_adrfam
         echo {GUEST} >addr_traddr; echo {port} >addr_trsvcid
         ln -s ../../{subsystem} subsystems/; await-port {port}"
    ))
    .succeed();

    // The NVMe-oF statuses for a bad length and for a bad record format.
    for (request, status) in [(&[0; 4][..], 1), (&[0xff; 32], 2)] {
        let queue = CompletionQueue::new().unwrap();
        let outgoing = Outgoing::new((GUEST, port), &queue, &patient()).unwrap();
        match outgoing.connect(request) {
            Err(Error::Rejected(it)) => assert_eq!(it.reply.private_data[..], [0, 0, status, 0]),
            other => panic!("{other:?}"),
        }
    }
    let clean_up = format!("{nvmet} && rm {link}/{subsystem} && rmdir {link} {subsystem}");
    lab.guest(clean_up).succeed();
}

#[test]
#[ignore = "needs the siw lab"]
fn the_nvme_host_is_rejected_with_private_data() {
    let lab = Lab::enter();
    let port = lab.port();
    let listener = Listener::bind((HOST, port), &patient()).unwrap();
    let host = lab.guest(format!(
        "modprobe nvme-rdma; dmesg --clear
         echo transport=rdma,traddr={HOST},trsvcid={port},nqn=none >/dev/nvme-fabrics || dmesg"
    ));
    let incoming = listener.accept_timeout(DEADLINE).unwrap();
    // Record format 0, the admin queue, and Linux's two sizes for it.
    assert_eq!(incoming.private_data()[..8], [0, 0, 0, 0, 32, 0, 31, 0]);
    assert_eq!(incoming.private_data().len(), 32);
    let _stream = incoming.reject(&[0, 0, 7, 0]).unwrap();
    let log = host.succeed();
    // siw reports every reject as a reset, for which the NVMe host does not print the data.
    assert!(log.contains("Connect rejected: status -104"), "{log}");
}

/// What the test above cannot show: siw hands the data to its application.
#[test]
#[ignore = "needs the siw lab"]
fn siw_delivers_the_private_data_of_our_reject() {
    if let Some(port) = lab::twin_argument() {
        let queue = CompletionQueue::new().unwrap();
        let config = patient().backend(Backend::Rnic);
        return match Connection::connect(format!("{HOST}:{port}"), &queue, &config) {
            Err(Error::Rejected(it)) => assert_eq!(it.reply.private_data, "not today"),
            other => panic!("{other:?}"),
        };
    }
    let lab = Lab::enter();
    let port = lab.port();
    let listener = Listener::bind((HOST, port), &patient()).unwrap();
    let twin = lab.twin(port);
    let incoming = listener.accept_timeout(DEADLINE).unwrap();
    let _stream = incoming.reject(b"not today").unwrap();
    twin.succeed();
}

#[test]
#[ignore = "needs the siw lab"]
fn a_mirrored_terminate_is_reported_with_its_real_meaning() {
    const UNKNOWN: RemoteBuffer = RemoteBuffer { stag: Stag(0x0bad_0bad), offset: 0, len: 8 };
    let lab = Lab::enter();
    let draws = |offend: fn(&Connection), code, meaning| {
        let queue = CompletionQueue::new().unwrap();
        let (_server, outgoing) = dial(&lab, RDMA_SERVER, &queue, patient());
        let connection = outgoing.connect(&[]).unwrap();
        // A fault that reaches siw along with the RTR can crash its kernel: see docs/interop.md.
        connection.post(iwarp::Work::confirm(0)).unwrap();
        queue.wait(DEADLINE).unwrap().result.unwrap();
        offend(&connection);
        let error = connection.closed(DEADLINE).unwrap_err();
        assert_eq!(error.terminate_code(), Some(code), "{error}");
        let text = error.to_string();
        assert!(text.contains(meaning) && text.contains("mirrored"), "{text}");
    };
    let long_send = |it: &Connection| post_sends(it, 1, HELLO_LEN + 1);
    draws(long_send, TerminateCode::new(1, 2, 2), "no buffer available");
    let write = |it: &Connection| it.write(0, &[0; 8], UNKNOWN).unwrap();
    draws(write, TerminateCode::new(1, 1, 0), "invalid STag");
    let read = |it: &Connection| it.read(0, Buffer::zeroed(8), UNKNOWN).unwrap();
    draws(read, TerminateCode::new(0, 1, 0), "invalid STag");
}

const RDMA_SERVER: &str = "rdma_server -s";

/// The defaults, with time for an emulated peer.
fn patient() -> Config {
    Config::default().startup_timeout(DEADLINE).close_timeout(DEADLINE)
}

/// Starts a server in the guest, whose command line ends with its option for an address.
fn dial(lab: &Lab, server: &str, queue: &CompletionQueue, config: Config) -> (Process, Outgoing) {
    let port = lab.port();
    let mut server = lab.guest(format!("{server} {GUEST} -p {port}"));
    server.await_port(port);
    (server, Outgoing::new((GUEST, port), queue, &config).unwrap())
}

/// Starts a client in the guest, and waits for its Request.
fn called_by(lab: &Lab, client: &str, config: Config) -> (Process, Incoming) {
    let port = lab.port();
    let listener = Listener::bind((HOST, port), &config).unwrap();
    let client = lab.guest(format!("{client} -s {HOST} -p {port}"));
    (client, listener.accept_timeout(DEADLINE).unwrap())
}

/// Accepts a `ucmatose` client with all Sends already posted.
fn speak_first(lab: &Lab, queue: &CompletionQueue, config: Config) -> (Process, Connection) {
    let (client, incoming) = called_by(lab, "ucmatose", config);
    let accepting = incoming.prepare(queue).unwrap();
    post_receives(&accepting, MATOSE_COUNT, MATOSE_LEN);
    post_sends(&accepting, MATOSE_COUNT, MATOSE_LEN);
    (client, accepting.accept(&[]).unwrap())
}

fn finish_ucmatose(client: Process, connection: &Connection, queue: &CompletionQueue) {
    await_messages(queue, MATOSE_COUNT, MATOSE_LEN);
    connection.close().unwrap();
    assert!(client.succeed().contains("return status 0"));
}

fn post_receives(connection: &Connection, count: usize, len: usize) {
    for _ in 0..count {
        connection.receive(0, Buffer::zeroed(len)).unwrap();
    }
}

fn post_sends(connection: &Connection, count: usize, len: usize) {
    for _ in 0..count {
        connection.send(0, Buffer::zeroed(len)).unwrap();
    }
}

#[track_caller]
fn await_messages(queue: &CompletionQueue, mut count: usize, len: usize) {
    while count > 0 {
        let completion = queue.wait(DEADLINE).unwrap();
        assert!(completion.result.is_ok(), "{completion:?}");
        if completion.kind == Kind::Receive {
            assert_eq!(completion.message().map(<[u8]>::len), Some(len));
            count -= 1;
        }
    }
}
