//! Verdicts, and the files that are made of them.

use std::{collections::HashSet, fmt, str::FromStr, time::Duration};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use serde::Serialize;
use serde_json::json;

use super::{Case, Level};

/// What a run found.
#[derive(Clone, Debug)]
pub struct Report {
    /// One for each case, in the order in which the cases were given.
    pub outcomes: Vec<Outcome>,
    /// Why the run ended early: the target could not be reached, died or hung, or an interrupt came.
    pub lost: Option<String>,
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
    /// How long it ran.
    pub time: Duration,
    /// A pcap file of its connections, if it failed or was inconclusive.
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

/// The cases that a target is known to fail.
///
/// It is read from text with one name on a line. A `#` starts a comment.
#[derive(Clone, Debug, Default)]
pub struct ExpectedFailures(HashSet<String>);

/// A line of expected failures that names no case.
#[derive(Clone, Debug, thiserror::Error)]
#[error("line {line}: there is no case named {name:?}")]
pub struct UnknownCase {
    line: usize,
    name: String,
}

impl Report {
    /// How many cases got `verdict`.
    pub fn count(&self, verdict: Verdict) -> usize {
        let outcomes = self.outcomes.iter();
        outcomes.filter(|it| it.verdict == verdict).count()
    }

    /// Whether the target lasted, and failed no MUST but those `expected`.
    pub fn is_success(&self, expected: &ExpectedFailures) -> bool {
        let fatal = |it: &Outcome| {
            (it.verdict, it.case.level()) == (Verdict::Fail, Level::Must)
                && !expected.contains(it.case)
        };
        self.lost.is_none() && !self.outcomes.iter().any(fatal)
    }

    /// `{"cases": [{"name", "section", "level", "verdict", "detail"}]}`, and `"lost"` if it was.
    pub fn to_json(&self) -> serde_json::Value {
        let case = |it: &Outcome| {
            json!({
                "name": it.case.name(),
                "section": it.case.section(),
                "level": it.case.level(),
                "verdict": it.verdict,
                "detail": it.detail,
            })
        };
        let mut report = json!({ "cases": self.outcomes.iter().map(case).collect::<Vec<_>>() });
        if let Some(lost) = &self.lost {
            report["lost"] = json!(lost);
        }
        report
    }

    /// JUnit XML. An inconclusive case is an error there, and an expected failure is skipped.
    pub fn to_junit(&self, expected: &ExpectedFailures) -> String {
        let mut suite = TestSuite::new("iwarp conform");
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
        let mut report = quick_junit::Report::new("iwarp conform");
        report.add_test_suite(suite);
        report.to_string().expect("memory takes every write")
    }
}

impl ExpectedFailures {
    /// Whether `case` is among them.
    pub fn contains(&self, case: Case) -> bool {
        self.0.contains(&case.name())
    }
}

impl FromStr for ExpectedFailures {
    type Err = UnknownCase;

    fn from_str(text: &str) -> Result<Self, UnknownCase> {
        let known: HashSet<_> = Case::all().map(|case| case.name()).collect();
        let mut names = HashSet::new();
        for (text, line) in text.lines().zip(1..) {
            let name = text.split('#').next().unwrap_or_default().trim().to_owned();
            if known.contains(&name) {
                names.insert(name);
            } else if !name.is_empty() {
                return Err(UnknownCase { line, name });
            }
        }
        Ok(Self(names))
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
