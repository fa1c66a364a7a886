use std::{fmt, io, sync::Arc};

use iwarp_rdmap as rdmap;
use parking_lot::Mutex;

use crate::{Fault, Frame, Memory, Reason, Reclaimed, Refusal, Terminate, TerminateCode, Wait};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Work that a failure flushes carries that failure, not a generic status.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer broke the protocol, and this end ended the connection.
    #[error("{0} (error {code}, {section})", code = .0.code(), section = .0.section())]
    Protocol(Fault),
    /// The peer broke the protocol, and a device ended the connection. This is all that it tells.
    #[error("the device ended the connection for {0} by the peer")]
    Violation(&'static str),
    /// The peer ended the connection with a Terminate.
    #[error("terminated by the peer: {0}")]
    Terminated(Arc<Terminate>),
    /// The responder refused the connection.
    #[error("the peer rejected the connection{}", .0.reason())]
    Rejected(Arc<Rejection>),
    /// A deadline of the [`Config`](crate::Config) passed, and the connection failed.
    #[error("timed out waiting for {0}")]
    TimedOut(Wait),
    /// The peer closed the connection while something was due from it.
    #[error("the peer closed the connection while this end was waiting for {0}")]
    Cut(Wait),
    /// The responder ended TCP in place of a Reply, and the Request's private data was not sent again.
    #[error(
        "the peer {} the connection in place of an MPA Reply: it may have acted on the private data, \
         or may speak only revision 1. `Config::reconnect(true)` sends the Request again in that",
        if *.reset { "reset" } else { "closed" }
    )]
    Dropped {
        /// It sent a reset, and not a FIN.
        reset: bool,
    },
    /// The timeout passed to this call ran out. Nothing has failed, and the call can be repeated.
    #[error("timed out{}", if *.held { HELD } else { "" })]
    Elapsed {
        /// A responder concerned is still waiting for the first FPDU, and may send nothing.
        held: bool,
    },
    /// This end gave the connection up.
    #[error("the connection was aborted locally")]
    Aborted,
    /// The connection cannot do what was asked.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The queue holds as many operations as the [`Config`](crate::Config) allows.
    #[error("the queue is full: take completions before posting more")]
    QueueFull,
    /// An argument is wrong.
    #[error("{0}")]
    Invalid(&'static str),
    /// [`Backend::Rnic`](crate::Backend::Rnic) was asked for, and cannot be had.
    #[error("cannot offload: {0}")]
    NoOffload(Reason),
    /// The connection's device lacks this. See [`Capabilities`](crate::Capabilities).
    #[error("the device does not support {0}: use the TCP back end")]
    Unsupported(&'static str),
    /// An RDMA device or its libraries failed.
    #[error("{0}")]
    Device(Arc<str>),
    /// A system call failed.
    #[error("{action}: {cause}")]
    Io {
        /// What was being done.
        action: Arc<str>,
        /// The system's error.
        cause: Arc<io::Error>,
    },
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// This application's, or this host's.
    Local,
    /// The other end's.
    Peer,
    /// That of the path between them.
    Network,
    /// That of an RDMA device or its libraries.
    Device,
}

/// A refused post. Nothing was queued, and the memory comes back.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct PostError<M = Memory> {
    /// Why.
    pub error: Error,
    /// What was passed in.
    pub memory: M,
}

/// A responder's refusal.
pub struct Rejection {
    /// The Reply, with its private data and the responder's IRD and ORD.
    pub reply: Frame,
    pub(crate) stream: Mutex<Option<Reclaimed>>,
}

impl Error {
    /// Whose fault it is. A Terminate from the peer that names an error in what this end sent
    /// counts as local.
    pub fn blame(&self) -> Blame {
        use io::ErrorKind::*;
        let corrupt = self.terminate_code() == Some(TerminateCode::new(2, 0, 2));
        match self {
            _ if corrupt => Blame::Network,
            Self::Terminated(terminate) if terminate.code.error_type != 0 => Blame::Local,
            Self::Protocol(_)
            | Self::Violation(_)
            | Self::Terminated(_)
            | Self::Rejected(_)
            | Self::TimedOut(_)
            | Self::Dropped { .. }
            | Self::Cut(_) => Blame::Peer,
            Self::Device(_) => Blame::Device,
            Self::Io { cause, .. } => match cause.kind() {
                ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe => Blame::Peer,
                TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Blame::Network,
                _ => Blame::Local,
            },
            _ => Blame::Local,
        }
    }

    /// The layer, type and code of the Terminate that this end received, or owed the peer.
    pub fn terminate_code(&self) -> Option<TerminateCode> {
        match self {
            Self::Protocol(fault) => Some(fault.code()),
            Self::Terminated(terminate) => Some(terminate.code),
            _ => None,
        }
    }

    /// Whether this is only the caller's own timeout: [`Error::Elapsed`].
    pub fn is_elapsed(&self) -> bool {
        matches!(self, Self::Elapsed { .. })
    }

    pub(crate) fn io(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Self::Io { action: action.to_string().into(), cause: Arc::new(cause.into()) }
    }

    /// The state machine's error, where the driver has nothing to add to it.
    pub(crate) fn from_core(error: rdmap::Error) -> Self {
        match error {
            rdmap::Error::Fault(fault) => Self::Protocol(fault),
            rdmap::Error::Terminated(terminate) => Self::Terminated(Arc::new(terminate)),
            rdmap::Error::TimedOut(wait) => Self::TimedOut(wait),
            rdmap::Error::Cut(wait) => Self::Cut(wait),
            rdmap::Error::Refused(refusal) => Self::Refused(refusal),
            rdmap::Error::Aborted | rdmap::Error::Rejected | rdmap::Error::Transport => {
                Self::Aborted
            }
        }
    }
}

impl Rejection {
    /// The TCP stream, which a rejection leaves open for the application (RFC 5044 section 7.1.2).
    /// It closes with the last copy of the error unless it is taken.
    pub fn take_stream(&self) -> Option<Reclaimed> {
        self.stream.lock().take()
    }

    /// The private data as the end of a message, if it looks like text.
    fn reason(&self) -> String {
        let data = &self.reply.private_data;
        match !data.is_empty() && data.is_ascii() && !data.contains(&0) {
            true => format!(": {}", data.escape_ascii()),
            false => String::new(),
        }
    }
}

impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejection").field("reply", &self.reply).finish_non_exhaustive()
    }
}

impl<M> From<PostError<M>> for Error {
    fn from(refused: PostError<M>) -> Self {
        refused.error
    }
}

const HELD: &str = ": the responder is waiting for the first FPDU from the initiator, and may send \
                    nothing until then (RFC 5044 section 7.1.2)";
