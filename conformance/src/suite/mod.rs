//! The conformance suite: cases that test an iWARP implementation on the wire, a rule at a time.
//!
//! ```
//! use iwarp_conformance::suite::{self, Case, Options, Target, Verdict};
//!
//! let cases: Vec<_> = Case::all().filter(|case| case.matches("5044/4.2")).collect();
//! let report = suite::run(&Target::own(), &cases, &Options::default(), |_| ());
//! assert!(report.outcomes.iter().all(|outcome| outcome.verdict == Verdict::Pass));
//! ```

mod case;
mod cases;
mod check;
mod exchange;
mod expect;
mod own;
mod report;
mod runner;
mod session;
mod target;
mod trial;

pub use case::{Case, Level, Role};
pub use report::{ExpectedFailures, Outcome, Report, UnknownCase, Verdict};
pub use runner::{Options, run};
pub use target::Target;
