//! The file of failures that leave the exit status alone.

use std::{collections::HashSet, str::FromStr};

use super::case::Case;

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

impl ExpectedFailures {
    /// Reads a file's bytes: UTF-8, or what a byte-order mark says, with either line ending.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, UnknownCase> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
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

    /// Whether `case` is among them.
    pub fn contains(&self, case: Case) -> bool {
        self.0.contains(&case.name())
    }
}

impl FromStr for ExpectedFailures {
    type Err = UnknownCase;

    fn from_str(text: &str) -> Result<Self, UnknownCase> {
        Self::from_bytes(text.as_bytes())
    }
}
