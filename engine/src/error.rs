use std::{
    fmt, io,
    sync::{Arc, Mutex},
};

use iwarp_rdmap::{self as rdmap, Refusal, mpa::Frame};

use crate::transport::Reclaimed;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a link failed, or refused a call.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The state machine says so.
    #[error(transparent)]
    Stream(Arc<rdmap::Error>),
    /// The responder refused the connection.
    #[error("{0}")]
    Rejected(Arc<Rejection>),
    /// The responder ended TCP in place of a Reply, and the Request's private data was not sent again.
    #[error("the peer {} the connection in place of an MPA Reply", if *.reset { "reset" } else { "closed" })]
    Dropped {
        /// It sent a reset, and not a FIN.
        reset: bool,
    },
    /// The work queue holds as many operations as it may.
    #[error("the queue is full")]
    QueueFull,
    /// A system call failed.
    #[error("{action}: {cause}")]
    Io {
        /// What was being done.
        action: Arc<str>,
        /// The system's error.
        cause: Arc<io::Error>,
    },
}

/// A refused post, with its buffer.
#[derive(Debug)]
pub struct Refused<B> {
    /// Why. For a link that has failed, it is the cause of that.
    pub error: Error,
    /// What was posted.
    pub buffer: B,
}

/// A responder's refusal.
pub struct Rejection {
    /// The Reply, with its private data and the responder's IRD and ORD.
    pub reply: Frame,
    stream: Mutex<Option<Reclaimed>>,
}

impl Error {
    /// The failure of a system call that was made for `action`.
    pub fn io(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Self::Io { action: action.to_string().into(), cause: Arc::new(cause.into()) }
    }
}

impl From<rdmap::Error> for Error {
    fn from(error: rdmap::Error) -> Self {
        Self::Stream(Arc::new(error))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        rdmap::Error::Refused(refusal).into()
    }
}

impl Rejection {
    /// A rejection by `reply`, with the TCP stream if there is one to hand back.
    pub fn new(reply: Frame, stream: Option<Reclaimed>) -> Self {
        Self { reply, stream: Mutex::new(stream) }
    }

    /// The TCP stream, which a rejection leaves open for the application (RFC 5044 section 7.1.2).
    /// It closes with the last copy of the error unless it is taken.
    pub fn take_stream(&self) -> Option<Reclaimed> {
        self.stream.lock().ok()?.take()
    }
}

/// Quotes the private data, if it looks like text.
impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = &self.reply.private_data;
        f.write_str("the peer rejected the connection")?;
        match !data.is_empty() && data.is_ascii() && !data.contains(&0) {
            true => write!(f, ": {}", data.escape_ascii()),
            false => Ok(()),
        }
    }
}

impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejection").field("reply", &self.reply).finish_non_exhaustive()
    }
}
