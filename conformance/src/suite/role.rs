//! The two ends of MPA startup.

use std::fmt;

/// The MPA role that the target plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It takes the Request.
    Responder,
    /// It sends the Request.
    Initiator,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Responder => "responder",
            Self::Initiator => "initiator",
        })
    }
}
