//! The suite against Linux siw under stock rping and under the agent, in both roles.

use std::{collections::BTreeMap, net::TcpListener, time::Duration};

use itertools::Itertools;
use iwarp_conformance::{
    agent::Agent,
    lab::{self, GUEST, HOST, Lab, Process},
    suite::{self, Case, ExpectedFailures, Options, Outcome, Report, Role, Target, Verdict},
};

#[test]
#[ignore = "needs the siw lab"]
fn siw_as_responder_fails_only_what_is_expected() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = lab.guest(format!("rping -s -P -a {GUEST} -p {port}"));
    server.await_port(port);
    let departures = [
        ("markers/generated", "one that rejects"),
        ("terminate/layout", "21020300: mirrored"),
        ("startup/reserved-bits-zero", "got: 0x7"),
        ("enhanced/no-negotiation", "0x80, 0x80"),
        ("fpdu/pad-zero", "0xff"),
    ];
    check(&Target::responder([(GUEST, port).into()]), &departures, 100);
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_as_initiator_fails_only_what_is_expected() {
    let lab = Lab::enter();
    let (target, _clients) = initiator(&lab, 4);
    let departures = [
        ("markers/generated", "got: a TCP"),
        ("terminate/layout", "21020300: mirrored"),
        ("enhanced/no-negotiation-accepted", "2/0/06"),
        ("fpdu/pad-zero", "0xff"),
        ("early/fpdu-with-reply-accepted", "got: a TCP"),
    ];
    check(&target, &departures, 85);
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_under_the_agent_fails_only_what_is_expected() {
    if let Some(port) = lab::twin_argument() {
        let listener = TcpListener::bind((GUEST, port.parse().unwrap())).unwrap();
        return Agent::load().unwrap().serve(&listener).unwrap();
    }
    let lab = Lab::enter();
    let port = lab.port();
    let mut agent = lab.twin(port);
    agent.await_port(port);
    let target = Target::agent(&[(GUEST, port).into()], lab::DEADLINE).unwrap();
    let departures = [
        ("responder/early/work-held", "silence until the initiator's first FPDU\ngot: 44 bytes"),
        ("responder/early/work-held-in-revision-1", "got: 44 bytes"),
        ("responder/crc/checked-before-placement", "got: [ 0x74, 0x77"),
        ("initiator/rdmap/completed-in-order", "got: Sent"),
        ("initiator/send/opcodes", "got: Stag(0x00000000)"),
        ("initiator/terminate/reaches-ulp", "no asynchronous event"),
    ];
    // These can crash the kernel: see docs/interop.md.
    let crashes = ["initiator/startup/private-data-51", "responder/startup/private-data-cut-short"];
    let cases = Case::all().filter(|it| !crashes.iter().any(|name| it.matches(name)));
    let options = Options { disruptive: true, ..options() };
    let report = suite::run(&target, &Vec::from_iter(cases), &options, |_| ());
    let expected = [EXPECTED, include_str!("../siw-agent.expected-failures")].concat();
    judge(&report, &expected, &departures, 270);
    assert!(report.device.as_ref().is_some_and(|it| it.starts_with("siw0, vendor 0x626d74")));

    // Each skip is for something that siw lacks, or that the verbs cannot express.
    let lacks = [
        "has no atomics",
        "has no Immediate Data",
        "does not ask for markers",
        "markers/generated, which failed",
        "does not set flag A",
        "does not take this type",
        "does not take that much",
        "crc/on-by-default, which failed",
        "enhanced/no-negotiation, which failed",
        "early/work-held, which failed",
        "a stream that is half closed",
    ];
    for it in report.outcomes.iter().filter(|it| it.verdict == Verdict::Skip) {
        assert!(lacks.iter().any(|lack| it.detail.ends_with(lack)), "{:?}: {}", it.case, it.detail);
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_as_initiator_in_the_peer_to_peer_model_sends_its_rtr() {
    let lab = Lab::enter();
    lab.set_siw("peer_to_peer=1");
    let (target, _clients) = initiator(&lab, 1);
    let cases = Vec::from_iter(Case::all().filter(|case| case.matches("rtr/")));
    let report = suite::run(&target, &cases, &options(), |_| ());
    let counts = [Verdict::Pass, Verdict::Skip].map(|it| report.count(it));
    assert_eq!((counts, report.outcomes.len()), ([5, 3], 8), "{:#}", report.to_json());
}

#[test]
#[ignore = "needs the siw lab"]
fn rping_without_its_persistent_option_draws_a_hint() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = lab.guest(format!("rping -s -a {GUEST} -p {port}"));
    server.await_port(port);
    let cases = Vec::from_iter(Case::all().filter(|case| case.matches("crc/")));
    let report = suite::run(&Target::responder([(GUEST, port).into()]), &cases, &options(), |_| ());
    assert!(
        report.lost.as_ref().is_some_and(|why| why.ends_with("without -P")),
        "{:?}",
        report.lost
    );
}

fn initiator(lab: &Lab, loops: usize) -> (Target, Process) {
    let port = lab.port();
    // First, since an `rping -c` that is refused never exits.
    let listener = TcpListener::bind((HOST, port)).unwrap();
    // Under emulation, most of an rping's life would go on loading other vendors' providers.
    let clients = lab.guest(format!(
        "d=$(mktemp -d); cp /etc/libibverbs.d/siw.driver $d; unshare --mount bash -c '
           mount --bind $0 /etc/libibverbs.d
           for loop in $(seq {loops}); do while :; do rping -c -a {HOST} -p {port}; done & done; wait' $d"
    ));
    (Target::initiator(listener), clients)
}

fn options() -> Options {
    Options { timeout: Duration::from_secs(15), ..Options::default() }
}

const EXPECTED: &str = include_str!("../siw.expected-failures");

/// Runs every case that is not disruptive.
fn check(target: &Target, departures: &[(&str, &str)], least_passed: usize) {
    let report = suite::run(target, &Vec::from_iter(Case::all()), &options(), |_| ());
    judge(&report, EXPECTED, departures, least_passed);
}

/// Only the `expected` cases may fail. Each of `departures` must be found, in these words.
fn judge(report: &Report, expected: &str, departures: &[(&str, &str)], least_passed: usize) {
    let expected: ExpectedFailures = expected.parse().unwrap();
    assert_eq!(report.lost, None);

    let is_surprise = |it: &&Outcome| match it.verdict {
        Verdict::Fail => !expected.contains(it.case),
        verdict => verdict == Verdict::Inconclusive,
    };
    // siw just closes if a fault finds it still inside its last send. That can strike any case that
    // looks for a Terminate, so it has no name to be listed under.
    let (cut, surprises): (Vec<_>, Vec<_>) = (report.outcomes.iter().filter(is_surprise))
        .map(|it| format!("{:?}: {}", it.case, it.detail))
        .partition(|it| it.ends_with("and no Terminate"));
    assert_eq!(surprises, [""; 0]);
    for role in [Role::Responder, Role::Initiator].map(|it| it.to_string()) {
        assert!(cut.iter().filter(|it| it.starts_with(&role)).count() <= 3, "{cut:#?}");
    }

    for &(topic, evidence) in departures {
        let outcome = report.outcomes.iter().find(|it| it.case.name().ends_with(topic));
        let Outcome { verdict, detail, .. } = outcome.unwrap();
        assert!(
            *verdict == Verdict::Fail && detail.contains(evidence),
            "{topic}: {verdict}: {detail}"
        );
    }
    println!("{}, with these bare closes: {cut:#?}", report.target);
    for role in [Role::Responder, Role::Initiator] {
        let outcomes = report.outcomes.iter().filter(|it| it.case.role() == role);
        let counts = outcomes.counts_by(|it| (it.verdict.to_string(), it.skipped));
        println!("{role}: {:?}", BTreeMap::from_iter(counts));
    }
    let failed = report.outcomes.iter().filter(|it| it.verdict == Verdict::Fail);
    println!("failed: {:?}", Vec::from_iter(failed.map(|it| it.case)));
    assert!(report.count(Verdict::Pass) >= least_passed);
}
