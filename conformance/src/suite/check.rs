//! How the body of a case says what it found.

use std::fmt::{Debug, Display};

use super::skip::SkipReason;

/// The result of one step of a case.
pub(super) type Check<T = ()> = Result<T, Stop>;

/// Why a case ended without passing.
#[derive(Clone, Debug)]
pub(super) enum Stop {
    Fail { expected: String, got: String },
    Skip(SkipReason, String),
    Inconclusive(String),
}

pub(super) fn fail<T>(expected: impl Display, got: impl Display) -> Check<T> {
    Err(Stop::Fail { expected: expected.to_string(), got: got.to_string() })
}

pub(super) fn ensure(holds: bool, expected: impl Display, got: impl Display) -> Check {
    if holds { Ok(()) } else { fail(expected, got) }
}

/// Checks the value of `field`. Numbers are shown in hexadecimal.
pub(super) fn same<T: PartialEq + Debug>(field: &str, got: T, expected: T) -> Check {
    if got == expected {
        return Ok(());
    }
    let show = |value: T| {
        let text = format!("{value:#x?}");
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        match text.char_indices().nth(200) {
            Some((end, _)) => format!("{} ...", &text[..end]),
            None => text.replace(", ]", " ]").replace(", }", " }").replace(", )", " )"),
        }
    };
    fail(format!("{field} {}", show(expected)), show(got))
}

/// Skips the case unless the target has the optional feature that it needs.
pub(super) fn require(holds: bool, otherwise: &str) -> Check {
    if holds { Ok(()) } else { skip(SkipReason::Optional, otherwise) }
}

pub(super) fn skip<T>(reason: SkipReason, detail: &str) -> Check<T> {
    Err(Stop::Skip(reason, detail.to_owned()))
}

/// Marks a step that only prepares a case: if it goes wrong, the rule was never put to the test.
pub(super) fn setup<T>(step: Check<T>) -> Check<T> {
    step.map_err(|stop| match stop {
        Stop::Fail { expected, got } => Stop::Inconclusive(format!(
            "the case could not be set up: expected {expected}; got {got}"
        )),
        other => other,
    })
}
