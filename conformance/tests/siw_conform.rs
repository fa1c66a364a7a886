//! The suite against Linux siw under stock rping, in both roles.

use std::{net::TcpListener, time::Duration};

use iwarp_conformance::{
    lab::{GUEST, HOST, Lab, Process},
    suite::{self, Case, ExpectedFailures, Options, Outcome, Target, Verdict},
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

/// Runs every case that is not disruptive. Each of `departures` must be found, in these words.
fn check(target: &Target, departures: &[(&str, &str)], least_passed: usize) {
    let expected: ExpectedFailures = include_str!("../siw.expected-failures").parse().unwrap();
    let report = suite::run(target, &Vec::from_iter(Case::all()), &options(), |_| ());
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
    assert!(cut.len() <= 3, "{cut:#?}");

    for &(topic, evidence) in departures {
        let outcome = report.outcomes.iter().find(|it| it.case.topic() == topic);
        let Outcome { verdict, detail, .. } = outcome.unwrap();
        assert!(
            *verdict == Verdict::Fail && detail.contains(evidence),
            "{topic}: {verdict}: {detail}"
        );
    }
    let counts = [Verdict::Pass, Verdict::Fail, Verdict::Skip].map(|it| report.count(it));
    println!("{target:?}: {counts:?} pass, fail and skip; bare closes: {cut:#?}");
    let failed = report.outcomes.iter().filter(|it| it.verdict == Verdict::Fail);
    println!(
        "failed: {:?}\nskipped: {:?}",
        Vec::from_iter(failed.map(|it| it.case)),
        report.skips()
    );
    assert!(counts[0] >= least_passed, "{counts:?}");
}
