//! Shows that no case fails a choice that the RFCs leave open: the suite is run against our stack
//! behind a relay that takes the other lawful choice wherever there is one.

mod relay;

use std::time::Duration;

use iwarp_conformance::{
    peer::{
        FrameKind,
        Opcode::{AtomicRequest, ReadResponse, Send, SendInvalidate, Terminate, Write},
        RtrSet, Segment, Stag, TerminateCode,
    },
    suite::{self, Case, ExpectedFailures, Options, Report, SkipReason, Verdict},
};
use relay::{
    Fate,
    Hook::{self, Hears, Says, Sends},
    Unit, Used, behind, gets, sends,
};

#[test]
fn a_peer_that_chooses_otherwise_passes_every_case() {
    let (names, hooks): (Vec<_>, Vec<_>) = choices().into_iter().unzip();
    let used = Used::default();
    let target = relay::behind_noting(hooks, used.clone());
    let report = suite::run(&target, &Vec::from_iter(Case::all()), &patient(), |_| ());
    assert_eq!(unless_passed(&report), [""; 0]);
    let used = used.lock().unwrap();
    let idle = names.iter().enumerate().filter(|(place, _)| !used.contains(place));
    assert_eq!(Vec::from_iter(idle.map(|it| *it.1)), [""; 0], "choices that never came up");
}

#[rustfmt::skip]
fn choices() -> Vec<(&'static str, Hook)> { vec![
    ("asks for markers (5044 7.1.1)", Says(|f| f.markers = true)),
    ("works with a higher revision (5044 7.1.1)", Hears(|f| f.revision = f.revision.min(2))),
    ("checks no marker (5044 8)", gets(|_| true, |u| u.flaws.marker = 0)),
    ("has room for any IRD (6581 9.1)", Hears(|f| f.enhanced.iter_mut().filter(|it| it.ord == 0x3ffe).for_each(|it| it.ord = 8))),
    ("names more RTR types than were offered (6581 9.2)", Says(|f| f.enhanced.iter_mut().filter(|it| it.peer_to_peer && f.kind == FrameKind::Reply).for_each(|it| it.rtr = RtrSet::all()))),
    ("picks the Send RTR of several (6581 9.2)", Hears(|f| f.enhanced.iter_mut().filter(|it| it.peer_to_peer && it.rtr.is_all() && f.kind == FrameKind::Reply).for_each(|it| it.rtr = RtrSet::SEND))),
    ("keeps up with Reads beyond its IRD (5040 6.1)", Hears(|f| f.enhanced.iter_mut().filter(|it| (it.ird, it.ord) == (2, 2)).for_each(|it| it.ord = 8))),
    ("cuts messages up, and not in rising order (5041 5.3)", sends(|u| u.segment.payload.len() >= 3 && [Send, SendInvalidate, Write, ReadResponse].iter().any(|&it| u.segment.is(it)), |u| u.fate = Fate::Scatter)),
    ("takes queue 2 for a Terminate, and closes (5040 5.4)", gets(|u| !u.segment.tagged && u.segment.queue == 2 && !u.segment.is(Terminate), |u| u.fate = Fate::Close)),
    ("answers a Terminate with one (5040 5.4)", gets(|u| code(&u.segment) == Some([0, 2, 7]), |u| u.fate = Fate::Refuse)),
    ("zeroes the quote of a local error (5040 7.1)", sends(|u| code(&u.segment).is_some_and(|it| it[..2] == [0, 0]), |u| u.segment.payload = [&[0x02, 0x07, 0x40, 0][..], &[0; 20]].concat())),
    ("calls a bad atomic target a DDP error (7306 8.2)", sends(|u| has_got(u, |it| it.is(AtomicRequest)) && code(&u.segment).is_some_and(|it| it[..2] == [0, 1]), |u| u.segment.payload[..2].copy_from_slice(&[0x11, 0x00]))),
    ("has an STag one bit from another (5041 7.1)", sends(|u| code(&u.segment) == Some([1, 1, 0]) && has_got(u, |it| is_next_to_region(u, it.stag)), |u| u.segment.payload[1] = 1)),
    ("finds no buffer for an MSN out of range (5041 7.1)", recodes([1, 2, 3], [1, 2, 2])),
    ("finds no legal MSN where there is no buffer (5041 7.1)", recodes([1, 2, 2], [1, 2, 3])),
    ("calls a far MO too long (5041 7.1)", recodes([1, 2, 4], [1, 2, 5])),
    ("calls an unknown sink another stream's (5041 7.1)", recodes([1, 1, 0], [1, 1, 2])),
    ("checks a sink's bounds before its wrap (5041 7.1)", recodes([1, 1, 3], [1, 1, 1])),
    ("calls an unknown source another stream's (5040 7.2)", recodes([0, 1, 0], [0, 1, 3])),
    ("checks a source's bounds before its wrap (5040 7.2)", recodes([0, 1, 4], [0, 1, 1])),
    ("calls a source without the right invalid (5040 7.2)", recodes([0, 1, 2], [0, 1, 0])),
    ("calls an STag that it cannot invalidate invalid (5040 7.2)", recodes([0, 1, 9], [0, 1, 0])),
    ("leaves a wrong buffer model unspecified (5040 4.8)", sends(|u| code(&u.segment) == Some([0, 2, 6]) && has_got(u, |it| it.is(if it.tagged { Send } else { Write })), |u| u.segment.payload[1] = 0xff)),
]}

#[test]
fn a_peer_without_rfc_7306_skips_its_cases() {
    let is_extension = |u: &Unit<'_>| u.segment.opcode > 7;
    for too_long in [false, true] {
        let mut hooks = vec![gets(is_extension, |u| u.segment.opcode = 0xf)];
        if too_long {
            // DDP comes first, and the buffers of queue 1 hold a Read Request.
            let is_due = |u: &Unit<'_>| {
                u.segment.is(Terminate) && has_got(u, |it| it.queue == 1 && it.payload.len() > 28)
            };
            hooks.push(sends(is_due, |u| u.segment.payload[..2].copy_from_slice(&[0x12, 0x05])));
        }
        skips(hooks, &["atomic/", "immediate/"], &patient());
    }
}

#[test]
fn a_peer_with_tighter_limits_skips_the_cases_beyond_them() {
    let revision_1 = Hears(|f| (f.revision, f.enhanced) = (1, None));
    skips(vec![revision_1], &["responder/enhanced/spoken"], &patient());
    let small_buffer = Hook::Rejects(|f| f.private_data.len() > 256);
    skips(vec![small_buffer], &["private-data-512"], &patient());
    let choosy = Says(|f| f.reject = true);
    skips(vec![choosy], &["responder/startup/private-data-skipped"], &patient());
    let no_reads = Says(|f| f.enhanced.iter_mut().for_each(|it| it.ird = 0));
    skips(vec![no_reads], &["rtr/read-with-ord-zero"], &patient());
    let one_read = Says(|f| f.enhanced.iter_mut().for_each(|it| it.ird = 1));
    skips(vec![one_read], &["atomic/run-in-order", "atomic/after-earlier-read"], &patient());
}

#[test]
fn a_peer_that_drops_a_corrupt_segment_skips_the_terminate() {
    // The prerequisite's connection is left alone, since each silence takes a whole timeout.
    let drops = gets(|u| u.state.index > 0 && u.state.suite.corrupt, |u| u.fate = Fate::Drop);
    skips(vec![drops], &["responder/crc/error-terminates"], &brief());
}

#[test]
fn a_peer_that_waits_for_a_receive_passes() {
    let waits = gets(|u| u.segment.is(Send), |u| u.fate = Fate::Hold);
    let report = run(vec![waits], &["untagged/no-buffer"], &brief());
    assert_eq!(unless_passed(&report), [""; 0]);
}

#[test]
fn a_peer_that_departs_from_a_recommendation_fails_no_must() {
    let quotes_no_read = sends(|u| u.segment.is(Terminate), |u| u.segment.payload[2] &= !0x20);
    let dense = sends(|u| u.segment.is(Send), |u| u.segment.payload[8..11].fill(0));
    for (hook, case) in
        [(quotes_no_read, "quotes-read-request"), (dense, "initiator/security/stags-unpredictable")]
    {
        let report = run(vec![hook], &[case], &patient());
        assert_eq!(report.count(Verdict::Fail), report.outcomes.len());
        assert!(report.is_success(&ExpectedFailures::default()), "{case}");
    }
}

/// Sends the Terminate code `theirs` where the stack itself sends `ours`.
fn recodes(ours: [u8; 3], theirs: [u8; 3]) -> Hook {
    Sends(Box::new(move |u| {
        let sent = Segment::parse(&u.fpdu.ulpdu).unwrap();
        if code(&sent) == Some(ours) && sent == u.segment {
            u.segment.payload[..2].copy_from_slice(&[theirs[0] << 4 | theirs[1], theirs[2]]);
        }
    }))
}

fn code(segment: &Segment) -> Option<[u8; 3]> {
    let TerminateCode { layer, error_type, code } = segment.as_terminate()?.code;
    Some([layer, error_type, code])
}

fn has_got(u: &Unit<'_>, test: impl Fn(&Segment) -> bool) -> bool {
    u.state.suite.segments.iter().any(test)
}

/// Whether `stag` is one bit from the sink of a server's Read.
fn is_next_to_region(u: &Unit<'_>, stag: Stag) -> bool {
    let mut reads = u.state.stack.segments.iter().filter_map(Segment::as_read_request);
    reads.any(|it| it.len > 0 && (it.sink.stag.0 ^ stag.0).is_power_of_two())
}

/// Checks that each of these cases is skipped for an optional feature.
#[track_caller]
fn skips(hooks: Vec<Hook>, patterns: &[&str], options: &Options) {
    let report = run(hooks, patterns, options);
    let others = report.outcomes.iter().filter(|it| it.skipped != Some(SkipReason::Optional));
    assert_eq!(Vec::from_iter(others.map(|it| format!("{:?}: {}", it.case, it.detail))), [""; 0]);
}

fn run(hooks: Vec<Hook>, patterns: &[&str], options: &Options) -> Report {
    let cases = Case::all().filter(|case| patterns.iter().any(|it| case.matches(it)));
    let report = suite::run(&behind(hooks), &Vec::from_iter(cases), options, |_| ());
    assert!(!report.outcomes.is_empty(), "{patterns:?}");
    report
}

fn unless_passed(report: &Report) -> Vec<String> {
    let others = report.outcomes.iter().filter(|it| it.verdict != Verdict::Pass);
    others.map(|it| format!("{:?}: {}: {}", it.case, it.verdict, it.detail)).collect()
}

fn patient() -> Options {
    Options { timeout: Duration::from_secs(60), ..Options::default() }
}

/// For a silence that lasts the whole timeout.
fn brief() -> Options {
    Options { timeout: Duration::from_secs(10), ..Options::default() }
}
