//! Why cases are skipped, and what would let them run.

use std::fmt;

use serde::Serialize;

/// Why a case was skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SkipReason {
    /// It builds on a case that failed.
    Prerequisite,
    /// It is disruptive, and was not asked for.
    Disruptive,
    /// The target's rping does not open its buffer to both Reads and Writes.
    ClosedBuffer,
    /// It needs more of the target's application than rping does.
    Application,
    /// The target lacks an optional feature, or has taken another lawful choice.
    Optional,
    /// It needs what libibverbs and librdmacm cannot express.
    Verbs,
}

impl SkipReason {
    /// What would let such a case run, in a sentence.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Prerequisite => "Fix the failure that each one names.",
            Self::Disruptive => "Pass --disruptive, if you can afford to reboot the target's host.",
            Self::ClosedBuffer => {
                "Run `iwarp agent`, or rdma-core's rping, which opens its buffers to Reads and Writes."
            }
            Self::Application => "Run `iwarp agent` on the target's host, and pass --agent.",
            Self::Verbs => {
                "None: no program on libibverbs can do this, so it runs against this stack alone."
            }
            Self::Optional => "Turn it on if the target has it; lacking it is lawful.",
        }
    }
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Prerequisite => "an earlier failure",
            Self::Disruptive => "disruptive",
            Self::ClosedBuffer => "a closed buffer",
            Self::Application => "beyond rping",
            Self::Optional => "an optional feature",
            Self::Verbs => "beyond the verbs",
        })
    }
}
