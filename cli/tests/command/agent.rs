//! `iwarp agent` on our own libibverbs, under `iwarp run`.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    process::Command,
    time::Duration,
};

use iwarp_conformance::{
    agent::{
        Agent,
        protocol::{Answer, Link, Place, Request, Response, Rights, Setup, Work},
    },
    peer::{self, Address, Peer, Segment, Stag},
};
use proptest::{collection::vec, option, prelude::*};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::running::Running;

#[test]
fn our_library_passes_the_suite() {
    let report = Device::start("").conform("--disruptive");
    assert!(report["device"].as_str().unwrap().starts_with("iwarp0, vendor"), "{report}");
    assert_eq!(cases(&report, &["fail", "inconclusive"]), [""; 0]);
    // All but the half close is for a setting that the next test has.
    let mut skips = cases(&report, &["skip"]);
    skips.retain(|it| !WITH_OTHER_SETTINGS.iter().any(|&(_, name)| it.contains(name)));
    assert_eq!(skips.len(), 4, "{skips:#?}");
    assert!(skips.iter().all(|it| it.ends_with("half closed")), "{skips:#?}");
}

#[test]
fn our_library_passes_the_cases_that_need_other_settings() {
    for (options, name) in WITH_OTHER_SETTINGS {
        let report = Device::start(options).conform(&format!("--disruptive {name}"));
        assert_eq!(cases(&report, &["fail", "inconclusive", "skip"]), [""; 0], "{options}");
    }
}

const WITH_OTHER_SETTINGS: [(&str, &str); 6] = [
    ("--markers --rtr none", "markers/"),
    ("--no-crc", "crc/off-not-checked"),
    ("--rtr none", "without-a"),
    ("--rtr none", "early/send-delivered"),
    ("--rtr send", "rtr/send-comes-first"),
    ("--rtr write", "rtr/write-comes-first"),
];

#[test]
fn a_responder_that_speaks_first_is_found_out() {
    let report = Device::start("--policy early").conform("early/work-held-in-revision-1");
    let [failure] = &cases(&report, &["fail"])[..] else { panic!("{report}") };
    assert!(failure.contains("silence until the initiator's first FPDU"), "{failure}");
}

#[test]
fn it_listens_on_loopback_unless_told_otherwise() {
    assert_eq!(Device::start("").address.ip(), Ipv4Addr::LOCALHOST);
    let other = Ipv4Addr::new(127, 0, 0, 3);
    let device = Device::with("", &format!("-a {other}"));
    assert_eq!(device.address.ip(), other);
    assert_eq!(cases(&device.conform("startup/completes"), &["pass"]).len(), 2);
}

#[test]
fn without_the_libraries_it_says_so() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_iwarp"));
    let output = command.arg("agent").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.starts_with("iwarp: loading libibverbs and librdmacm: "), "{error}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_bad_side_connection_is_closed_and_harms_no_other() {
    let device = Device::start("");
    let mut bystander = device.link();
    for bytes in [
        &b"GET / HTTP/1."[..],
        b"iwarp agent \x02",
        b"iwarp agent \x01\xff\xff\xff\xff",
        b"iwarp agent \x01\0\0\0\x01\x7f",
    ] {
        let mut stream = TcpStream::connect(device.address).unwrap();
        stream.write_all(bytes).unwrap();
        assert_eq!(std::io::read_to_string(stream).unwrap(), "iwarp agent \x01");
    }
    assert!(matches!(call(&mut bystander, Request::Describe), Ok(Answer::Device(_))));
}

#[test]
fn side_connections_are_bounded() {
    let device = Device::start("");
    let is_greeted = |mut stream: &TcpStream| stream.read(&mut [0]).unwrap() == 1;
    let _held = Vec::from_iter((0..Agent::MAX_SESSIONS).map(|_| device.link()));
    assert!(!is_greeted(&TcpStream::connect(device.address).unwrap()));
}

#[test]
fn connections_and_memory_are_bounded() {
    let device = Device::start("");
    let mut link = device.link();
    let address = listen(&mut link);
    let peers = Vec::from_iter((0..9).map(|_| initiate(TcpStream::connect(address).unwrap())));
    let rejected = Vec::from_iter(peers.iter().map(|(_, rejected)| *rejected));
    assert_eq!(rejected, [&[false; 8][..], &[true]].concat());

    let no_room = |len| Err(format!("there is no room for {len} more bytes"));
    assert_eq!(call(&mut link, Request::Post(Work::Receive(!0))), no_room(u32::MAX));
    let mut expose = || call(&mut link, Request::Expose(vec![0; 400_000], READ));
    assert!(expose().is_ok() && expose().is_ok());
    assert_eq!(expose(), no_room(400_000));
}

#[test]
fn only_the_suites_host_is_accepted() {
    let device = Device::start("");
    let mut link = device.link();
    let stranger = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    stranger.bind(&SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
    stranger.connect(&listen(&mut link).into()).unwrap();
    assert!(initiate(stranger.into()).1);
    assert_eq!(call(&mut link, Request::Established), Err("there is no connection".into()));
}

#[test]
fn only_the_bytes_that_were_given_are_open_and_they_end_with_the_side_connection() {
    let device = Device::start("");
    let open = |link: &mut Link| {
        let (peer, _) = initiate(TcpStream::connect(listen(link)).unwrap());
        match call(link, Request::Expose(b"scratch".to_vec(), READ)) {
            Ok(Answer::Exposed(Place(stag, offset))) => {
                (peer, Address { stag: Stag(stag), offset })
            }
            other => panic!("{other:?}"),
        }
    };
    let mut link = device.link();
    let (mut peer, source) = open(&mut link);
    let mut read = |len| {
        peer.send(Segment::read_request(peer::ReadRequest { sink: source, len, source })).unwrap();
        peer.receive().unwrap()
    };
    assert_eq!(read(7).payload, b"scratch");
    assert!(read(8).as_terminate().is_some());

    let (mut peer, _) = open(&mut link);
    drop(link);
    assert!(matches!(peer.receive(), Err(peer::Error::Closed | peer::Error::Reset)));
}

#[test]
fn any_requests_in_any_order_are_answered() {
    let device = Device::start("");
    // The agent connects nowhere but here, where no Request is answered.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    silent.set_nonblocking(true).unwrap();
    let requests = vec(request(silent.local_addr().unwrap().port()), 0..40);
    proptest!(ProptestConfig::with_cases(64), |(requests in requests)| {
        let (mut link, mut peers) = (device.link(), Vec::new());
        for request in [Request::Listen(setup(true))].into_iter().chain(requests) {
            if let Ok(Answer::Port(port)) = call(&mut link, request) {
                let mut peer = Peer::connect(([127, 0, 0, 1], port).into()).unwrap();
                // A setup may be one that the device refuses.
                _ = peer.initiate(&peer::request());
                _ = peer.send_all([Segment::send([0; 16]), Segment::send([])]);
                peers.push(peer);
            }
        }
        prop_assert!(matches!(call(&mut link, Request::Describe), Ok(Answer::Device(_))));
        while silent.accept().is_ok() {}
    });
}

fn request(port: u16) -> impl Strategy<Value = Request> {
    let bytes = || vec(any::<u8>(), 0..300);
    let len = || prop_oneof![4 => 0..64u32, 1 => 0..600_000u32, 1 => any::<u32>()];
    let place = || any::<(u32, u64)>().prop_map(|(stag, offset)| Place(stag, offset));
    let rights =
        || any::<[bool; 3]>().prop_map(|[read, write, atomic]| Rights { read, write, atomic });
    let any_setup = || {
        (any::<[bool; 2]>(), bytes(), any::<[u8; 2]>()).prop_map(
            |(flags, private_data, [ird, ord])| Setup {
                rejects: flags[0],
                private_data,
                ird,
                ord,
                ..setup(flags[1])
            },
        )
    };
    let work = prop_oneof![
        len().prop_map(Work::Receive),
        (bytes(), any::<bool>(), option::of(any::<u32>()))
            .prop_map(|(data, solicited, invalidate)| Work::Send { data, solicited, invalidate }),
        (bytes(), place()).prop_map(|(data, to)| Work::Write(data, to)),
        (any::<[u8; 4]>(), place()).prop_map(|(data, to)| Work::Immediate(data, to)),
        (len(), place()).prop_map(|(len, from)| Work::Read(len, from)),
        (any::<u64>(), place()).prop_map(|(add, at)| Work::FetchAdd(add, at)),
        Just(Work::BadKey),
    ];
    let plain = [
        Request::Established,
        Request::Revoke,
        Request::Completion,
        Request::ErrorEvent,
        Request::Disconnect,
    ];
    prop_oneof![
        1 => any_setup().prop_map(Request::Listen),
        1 => any_setup().prop_map(move |setup| Request::Connect(port, setup)),
        2 => (bytes(), rights()).prop_map(|(bytes, rights)| Request::Expose(bytes, rights)),
        2 => (bytes(), rights()).prop_map(|(bytes, rights)| Request::ExposeWindow(bytes, rights)),
        8 => work.prop_map(Request::Post),
        6 => prop::sample::select(plain.to_vec()),
    ]
}

/// An agent on a device of its own.
struct Device {
    _agent: Running,
    address: SocketAddr,
    folder: TempDir,
}

const TIMEOUT: Duration = Duration::from_secs(60);
const READ: Rights = Rights { read: true, write: false, atomic: false };

impl Device {
    /// `options` are those of `iwarp run`.
    fn start(options: &str) -> Self {
        Self::with(options, "")
    }

    /// Both commands are quiet, since nobody reads what they would say.
    fn with(options: &str, agent_options: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let run = format!("run --quiet --library-dir {} {options}", folder.path().display());
        let mut agent =
            Running::start(&format!("{run} /proc/self/exe agent --log off -p 0 {agent_options}"));
        let line = agent.await_line("listening on ");
        let address = line.split(' ').nth(2).unwrap().parse().unwrap();
        Self { _agent: agent, address, folder }
    }

    fn conform(&self, arguments: &str) -> Value {
        let (agent, pcaps) = (self.address, self.folder.path().display());
        let line =
            format!("conform --agent {agent} --json --timeout 30 --pcap-dir {pcaps} {arguments}");
        let exit = Running::start(&line).wait();
        assert_eq!(exit.stderr, "");
        exit.stdout.parse().unwrap()
    }

    fn link(&self) -> Link {
        Link::connect(TcpStream::connect(self.address).unwrap(), TIMEOUT).unwrap()
    }
}

/// The cases with one of `verdicts`, each with its detail.
fn cases(report: &Value, verdicts: &[&str]) -> Vec<String> {
    let cases = report["cases"].as_array().unwrap().iter();
    let cases = cases.filter(|it| verdicts.iter().any(|verdict| it["verdict"] == *verdict));
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    cases.map(|it| format!("{}: {}", text(&it["name"]), text(&it["detail"]))).collect()
}

fn setup(directed: bool) -> Setup {
    Setup { directed, rejects: false, private_data: Vec::new(), ird: 8, ord: 8, timeout: 1 }
}

fn call(link: &mut Link, request: Request) -> Response {
    link.call(&request, TIMEOUT).unwrap()
}

fn listen(link: &mut Link) -> SocketAddr {
    match call(link, Request::Listen(setup(true))) {
        Ok(Answer::Port(port)) => ([127, 0, 0, 1], port).into(),
        other => panic!("{other:?}"),
    }
}

/// Gives whether the Reply rejects, too.
fn initiate(stream: TcpStream) -> (Peer, bool) {
    let mut peer = Peer::new(stream).unwrap();
    let rejected = peer.initiate(&peer::request()).unwrap().reject;
    (peer, rejected)
}
