//! Shows that every case can fail, and for its own reason: each is run against our stack behind a
//! relay that gives it the one bug that the case looks for.

mod faults;
#[path = "../relay/mod.rs"]
mod relay;
mod table;

use std::{collections::BTreeSet, sync::Mutex, thread, time::Duration};

use faults::Fault;
use iwarp_conformance::suite::{self, Case, Options, Outcome, Verdict};
use relay::{Hook, behind};

#[test]
fn every_case_has_one_fault() {
    let listed: Vec<_> = table::all().into_iter().map(|(topic, _)| topic).collect();
    let topics: BTreeSet<_> = Case::all().map(|case| case.topic()).collect();
    assert_eq!(BTreeSet::from_iter(listed.iter().copied()), topics);
    assert_eq!(listed.len(), topics.len());
}

#[test]
fn every_case_fails_on_its_fault() {
    let cases = Mutex::new(Case::all().collect::<Vec<_>>());
    let next = || cases.lock().unwrap().pop();
    let work = || Vec::from_iter(std::iter::from_fn(next).filter_map(|case| judge(case).err()));
    let wrong = thread::scope(|scope| {
        let workers: Vec<_> = (0..12).map(|_| scope.spawn(work)).collect();
        Vec::from_iter(workers.into_iter().flat_map(|it| it.join().unwrap()))
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_relay_alone_fails_no_case() {
    let cases: Vec<_> = Case::all().collect();
    let options = Options { startup_limit: Duration::from_secs(60), ..options(1) };
    let report = suite::run(&behind(Vec::new()), &cases, &options, |_| ());
    let bad = report.outcomes.iter().find(|it| it.verdict != Verdict::Pass);
    assert_eq!(bad.map(|it| (it.case.name(), &it.detail)), None);
}

#[test]
fn a_mirrored_terminate_is_one_failure_and_hides_no_wrong_code() {
    let cases: Vec<_> = Case::all().filter(|it| it.matches("responder/")).collect();
    let cases = cases
        .into_iter()
        .filter(|it| ["/terminate/", "tagged/", "/read/"].iter().any(|name| it.matches(name)));
    let mut hooks = table::of("untagged/bad-queue").hooks;
    hooks.extend(table::of("terminate/layout").hooks);
    let report = suite::run(&behind(hooks), &Vec::from_iter(cases), &options(1), |_| ());
    let bad = report.outcomes.iter().filter(|it| it.verdict != Verdict::Pass);
    let bad: Vec<_> = bad.map(|it| it.case.topic()).collect();
    assert_eq!(bad, ["untagged/bad-queue", "terminate/layout"]);
}

#[test]
fn what_depends_on_a_failed_case_is_skipped() {
    let cases: Vec<_> = Case::all().filter(|it| it.matches("responder/markers/in-crc")).collect();
    let target = behind(table::of("markers/generated").hooks);
    let report = suite::run(&target, &cases, &options(1), |_| ());
    let Outcome { verdict, detail, .. } = &report.outcomes[0];
    assert_eq!(*verdict, Verdict::Skip);
    assert_eq!(detail, "needs responder/markers/generated, which failed");
}

fn judge(case: Case) -> Result<(), String> {
    let Fault { hooks, reason, narrow, silent } = table::of(case.topic());
    let run = |case, options: &Options, topic| {
        let target = behind(table::of(topic).hooks);
        suite::run(&target, &[case], options, |_| ()).outcomes.remove(0)
    };
    // A case that watches for a while sees only what happens in that while, and a loaded machine
    // can hold the relay up for longer. So the watch is lengthened until it is beyond doubt.
    let watches = silent || matches!(hooks[..], [Hook::When(..)]);
    let scales: &[u32] = if watches { &[1, 10, 100] } else { &[1] };
    let mut outcomes = scales.iter().map(|&scale| {
        let mut options = options(scale);
        if silent {
            options.timeout = 3 * options.quiet;
        }
        run(case, &options, case.topic())
    });
    let mut last = String::new();
    let found = outcomes.any(|Outcome { verdict, detail, capture, .. }| {
        last = format!("{case:?}: no failure with {reason:?}, but {verdict}: {detail:?}");
        let evidence = detail.strip_prefix(case.rule()).unwrap_or_default();
        verdict == Verdict::Fail && evidence.contains(&reason) && capture.is_some()
    });
    if !found {
        return Err(last);
    }
    let control = Case::all().find(|it| it.role() == case.role()).unwrap();
    match narrow.then(|| run(control, &options(1), case.topic())) {
        Some(it) if it.verdict != Verdict::Pass => {
            Err(format!("{case:?}: its fault breaks {control:?} too"))
        }
        _ => Ok(()),
    }
}

fn options(scale: u32) -> Options {
    Options {
        timeout: Duration::from_secs(60),
        quiet: Duration::from_millis(100) * scale,
        startup_limit: Duration::from_secs(1),
        ..Options::default()
    }
}
