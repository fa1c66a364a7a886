//! Verdicts, and the files that are made of them.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

use chrono::{DateTime, SecondsFormat, Utc};
use quick_junit::{NonSuccessKind, Property, TestCase, TestCaseStatus, TestSuite};
use serde::Serialize;
use serde_json::json;

use super::{case::Case, expected::ExpectedFailures, skip::SkipReason, spec::Level};

/// What a run found.
#[derive(Clone, Debug)]
pub struct Report {
    /// One for each case, in the order in which the cases were given.
    pub outcomes: Vec<Outcome>,
    /// Why the run ended early: the target could not be reached, died or hung, or an interrupt came.
    pub lost: Option<String>,
    /// Where the target was, such as `a responder at 192.0.2.2:7174`.
    pub target: String,
    /// What it was, if that is known.
    pub device: Option<String>,
    /// When the run began.
    pub started: SystemTime,
}

/// What one case found.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The case.
    pub case: Case,
    /// Its verdict.
    pub verdict: Verdict,
    /// Why, unless it passed. A failure has a line each for the rule, what was expected and what
    /// came. Bytes from the target appear only as numbers.
    pub detail: String,
    /// The kind of reason, if it was skipped.
    pub skipped: Option<SkipReason>,
    /// How long it ran.
    pub time: Duration,
    /// A pcap file of its connections, if it failed or was inconclusive, or if all were asked for.
    pub capture: Option<Vec<u8>>,
}

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The target obeyed the rule.
    Pass,
    /// It broke the rule.
    Fail,
    /// It lacks an optional feature, cannot be driven there, or failed the prerequisite.
    Skip,
    /// Something else went wrong before the rule was put to the test.
    Inconclusive,
}

const TOOL: &str = "iwarp conform";

impl Report {
    /// How many cases got `verdict`.
    pub fn count(&self, verdict: Verdict) -> usize {
        let outcomes = self.outcomes.iter();
        outcomes.filter(|it| it.verdict == verdict).count()
    }

    /// How many cases were skipped for each reason that occurred.
    pub fn skips(&self) -> BTreeMap<SkipReason, usize> {
        let mut counts = BTreeMap::new();
        for reason in self.outcomes.iter().filter_map(|it| it.skipped) {
            *counts.entry(reason).or_default() += 1;
        }
        counts
    }

    /// The `target`, `device`, `tool`, `version` and `date` of the run, as far as they are known.
    pub fn properties(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let date = DateTime::<Utc>::from(self.started).to_rfc3339_opts(SecondsFormat::Secs, true);
        let all = [
            ("target", Some(self.target.clone())),
            ("device", self.device.clone()),
            ("tool", Some(TOOL.to_owned())),
            ("version", Some(env!("CARGO_PKG_VERSION").to_owned())),
            ("date", Some(date)),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    /// Whether the target lasted, and failed no MUST but those `expected`.
    pub fn is_success(&self, expected: &ExpectedFailures) -> bool {
        let fatal = |it: &Outcome| {
            (it.verdict, it.case.level()) == (Verdict::Fail, Level::Must)
                && !expected.contains(it.case)
        };
        self.lost.is_none() && !self.outcomes.iter().any(fatal)
    }

    /// `{"cases": [{"name", "section", "level", "verdict", "detail"}], "skips": [{"reason", "count",
    /// "remedy"}]}`, with the [`properties`](Self::properties), and `"lost"` if it was. A skipped case
    /// has its `"reason"` too.
    pub fn to_json(&self) -> serde_json::Value {
        let case = |it: &Outcome| {
            let mut case = json!({
                "name": it.case.name(),
                "section": it.case.section(),
                "level": it.case.level(),
                "verdict": it.verdict,
                "detail": it.detail,
            });
            if let Some(reason) = it.skipped {
                case["reason"] = json!(reason);
            }
            case
        };
        let skip = |(reason, count): (SkipReason, usize)| json!({ "reason": reason, "count": count, "remedy": reason.remedy() });
        let mut report = json!({
            "cases": Vec::from_iter(self.outcomes.iter().map(case)),
            "skips": Vec::from_iter(self.skips().into_iter().map(skip)),
        });
        for (name, value) in self.properties() {
            report[name] = json!(value);
        }
        if let Some(lost) = &self.lost {
            report["lost"] = json!(lost);
        }
        report
    }

    /// JUnit XML. An inconclusive case is an error there, and an expected failure is skipped.
    pub fn to_junit(&self, expected: &ExpectedFailures) -> String {
        let mut suite = TestSuite::new(TOOL);
        suite.set_timestamp(DateTime::<Utc>::from(self.started));
        for (name, value) in self.properties().chain(self.lost.clone().map(|why| ("lost", why))) {
            suite.add_property(Property::new(name, value));
        }
        for (reason, count) in self.skips() {
            let value = format!("{count}. {}", reason.remedy());
            suite.add_property(Property::new(format!("skipped: {reason}"), value));
        }
        for it in &self.outcomes {
            let mut status = match it.verdict {
                Verdict::Pass => TestCaseStatus::success(),
                Verdict::Skip => TestCaseStatus::skipped(),
                Verdict::Fail if expected.contains(it.case) => TestCaseStatus::skipped(),
                Verdict::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
                Verdict::Inconclusive => TestCaseStatus::non_success(NonSuccessKind::Error),
            };
            let summary = it.detail.lines().next().unwrap_or_default();
            status.set_message(format!("{}: {summary}", it.verdict));
            status.set_type(it.case.level().to_string());
            status.set_description(&it.detail);
            let mut case = TestCase::new(it.case.name(), status);
            case.set_classname(it.case.section()).set_time(it.time);
            suite.add_test_case(case);
        }
        let mut report = quick_junit::Report::new(TOOL);
        report.add_test_suite(suite);
        report.to_string().expect("memory takes every write")
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Skip => "skip",
            Self::Inconclusive => "inconclusive",
        })
    }
}
