//! The suite against our own stack, and against targets that are absent, dying or hung.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpListener},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use iwarp::{Config, Listener, Revision};
use iwarp_conformance::{
    rping,
    suite::{self, Case, ExpectedFailures, Options, Report, Target, Verdict},
};

#[test]
fn our_stack_passes_every_case_in_both_roles() {
    let report = suite::run(&Target::own(), &select(""), &patient(), |_| ());
    assert_eq!(unless(&report, &[Verdict::Pass]), [""; 0]);
    assert_eq!(report.outcomes.len(), Case::all().count());
}

#[test]
fn the_cases_are_distinct_and_cover_six_rfcs() {
    let names: BTreeSet<_> = Case::all().map(|case| case.name()).collect();
    assert_eq!(names.len(), Case::all().count());
    let topics: BTreeSet<_> = Case::all().map(|case| case.topic()).collect();
    let rules: BTreeSet<_> = Case::all().map(|case| case.rule()).collect();
    assert!(topics.len() >= 120);
    assert_eq!(rules.len(), topics.len());
    let counts = ["5044", "6581", "5041", "5040", "7306", "5042"].map(|rfc| select(rfc).len());
    assert!(!counts.contains(&0));
    assert_eq!(counts.iter().sum::<usize>(), names.len());
}

#[test]
fn a_section_selects_itself_and_what_is_under_it() {
    let sections = |pattern| BTreeSet::from_iter(select(pattern).iter().map(Case::section));
    let expected = ["RFC 5044 section 7.1.1", "RFC 5044 section 7.1.2"].map(String::from);
    for pattern in ["5044/7.1", "RFC 5044 section 7.1", "rfc5044:7"] {
        assert_eq!(sections(pattern), expected.clone().into());
    }
    assert!(sections("504").is_empty());
}

#[test]
fn expected_failures_name_real_cases() {
    let text = "# siw\n\n responder/crc/generated # a comment\n";
    let expected: ExpectedFailures = text.parse().unwrap();
    let listed = select("").into_iter().filter(|&it| expected.contains(it));
    assert_eq!(Vec::from_iter(listed.map(|it| it.name())), ["responder/crc/generated"]);
    let error = "\ncrc/generated".parse::<ExpectedFailures>().unwrap_err();
    assert_eq!(error.to_string(), r#"line 2: there is no case named "crc/generated""#);
}

#[test]
fn the_case_names_of_0_1_0_remain() {
    let names = include_str!("fixtures/0.1.0.case-names");
    assert_eq!(listed(names.as_bytes()).len(), 427);
}

#[test]
fn expected_failures_of_0_1_0_read_the_same_however_they_were_saved() {
    let text = include_str!("fixtures/0.1.0.expected-failures");
    let names = BTreeSet::from_iter(
        text.lines().filter(|it| it.contains("/") && !it.starts_with('#')).map(String::from),
    );
    assert_eq!((listed(text.as_bytes()), names.len()), (names.clone(), 28));
    // With the mark in front of a comment, and in front of a name.
    for text in [text, &text[text.find("responder/").unwrap()..]] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(listed(windows.as_bytes()), names);
        assert!(windows.parse::<ExpectedFailures>().is_ok());
        // What PowerShell 5 makes of `>`.
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(listed(&utf16), names);
    }
}

/// `iwarp ping` opens its buffers only as far as rping needs, which must not count against it.
#[test]
fn a_foreign_responder_of_either_revision_fails_nothing() {
    for revision in [Revision::Two, Revision::One] {
        let config = Config::default().revision(revision).startup_timeout(Duration::from_secs(600));
        let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
        let target = Target::responder([listener.local_addr()]);
        thread::spawn(move || {
            while let Ok(incoming) = listener.accept() {
                thread::spawn(|| {
                    let server = rping::Server::accept(incoming)?;
                    while server.round()?.is_some() {}
                    Ok::<_, rping::Error>(())
                });
            }
        });
        let mut cases = select("responder/");
        cases.retain(|case| !case.matches("timed-out"));
        let report = suite::run(&target, &cases, &patient(), |_| ());
        assert_eq!(unless(&report, &[Verdict::Pass, Verdict::Skip]), [""; 0]);
        let verdict =
            |topic| report.outcomes.iter().find(|it| it.case.topic() == topic).unwrap().verdict;
        assert_eq!(verdict("untagged/too-long"), Verdict::Pass);
        assert_eq!(verdict("untagged/header-cut-short"), Verdict::Skip);
        assert_eq!(verdict("enhanced/spoken") == Verdict::Pass, revision == Revision::Two);
    }
}

/// Ours comes back in revision 1 when a case leaves its Request unanswered, as cards do.
#[test]
fn a_foreign_initiator_that_falls_back_fails_nothing() {
    let listener = TcpListener::bind("127.50.44.2:0").unwrap();
    let (address, done) = (listener.local_addr().unwrap(), AtomicBool::new(false));
    let config = Config::default().startup_timeout(Duration::from_secs(600));
    let mut cases = select("initiator/");
    cases.retain(|case| !case.matches("timed-out"));
    let report = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                if let Ok(client) = rping::Client::connect(address, &config, 64) {
                    while client.round(&rping::text(0, 64)).is_ok() {}
                }
            }
        });
        let target = Target::initiator(listener);
        let report = suite::run(&target, &cases, &patient(), |_| ());
        done.store(true, Ordering::SeqCst);
        report
    });
    assert_eq!(unless(&report, &[Verdict::Pass, Verdict::Skip]), [""; 0]);
    let rtr = report.outcomes.iter().find(|it| it.case.matches("rtr/no-match"));
    assert_eq!(rtr.unwrap().verdict, Verdict::Pass);
}

#[test]
fn a_target_that_hangs_is_reported() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let lost = lost(listener.local_addr().unwrap(), Duration::from_millis(300));
    assert!(lost.starts_with("the target hangs: a lawful Request drew nothing"), "{lost}");
}

#[test]
fn a_target_that_dies_is_reported() {
    // An address of its own, where no other test can come to listen.
    let listener = TcpListener::bind("127.50.44.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let connection = listener.accept();
        drop(listener);
        drop(connection);
    });
    let lost = lost(address, Duration::from_secs(8));
    assert!(lost.starts_with("the target has died: connecting to"), "{lost}");
}

#[test]
fn an_initiator_that_never_comes_is_reported() {
    let target = Target::initiator(TcpListener::bind("127.0.0.1:0").unwrap());
    let options = Options { startup_limit: Duration::from_millis(200), ..patient() };
    let report = suite::run(&target, &select(""), &options, |_| ());
    let lost = "the target cannot be reached: no initiator connected for 200ms";
    assert_eq!(report.lost.as_deref(), Some(lost));
    assert_eq!(report.count(Verdict::Inconclusive), select("initiator/").len());
}

/// What a run that must lose its target says of it.
fn lost(address: SocketAddr, timeout: Duration) -> String {
    let options = Options { timeout, ..patient() };
    let report =
        suite::run(&Target::responder([address]), &select("responder/crc"), &options, |_| ());
    assert_eq!(unless(&report, &[Verdict::Inconclusive]), [""; 0]);
    assert!(!report.is_success(&ExpectedFailures::default()));
    report.lost.unwrap()
}

fn listed(file: &[u8]) -> BTreeSet<String> {
    let expected = ExpectedFailures::from_bytes(file).unwrap();
    Case::all().filter(|&it| expected.contains(it)).map(|it| it.name()).collect()
}

fn select(pattern: &str) -> Vec<Case> {
    Case::all().filter(|case| case.matches(pattern)).collect()
}

fn patient() -> Options {
    Options { timeout: Duration::from_secs(60), ..Options::default() }
}

fn unless(report: &Report, allowed: &[Verdict]) -> Vec<String> {
    let others = report.outcomes.iter().filter(|it| !allowed.contains(&it.verdict));
    others.map(|it| format!("{:?}: {}: {}", it.case, it.verdict, it.detail)).collect()
}
