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
mod expected;
mod health;
mod options;
mod report;
mod role;
mod runner;
mod session;
mod skip;
mod spec;
mod target;
mod trial;
mod ulp;

pub use case::Case;
pub use expected::{ExpectedFailures, UnknownCase};
pub use options::Options;
pub use report::{Outcome, Report, Verdict};
pub use role::Role;
pub use runner::run;
pub use skip::SkipReason;
pub use spec::Level;
pub use target::Target;
