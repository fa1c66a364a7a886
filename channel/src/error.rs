use std::{fmt, ops::Range, sync::Arc};

use bytes::Bytes;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Only [`Lost`](Self::Lost) and [`Closed`](Self::Closed) end a channel.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Listening, connecting or accepting failed.
    #[error(transparent)]
    Setup(iwarp::Error),
    /// The responder refused the connection, with this private data.
    #[error("the peer rejected the channel: \"{}\"", .0.escape_ascii())]
    Rejected(Bytes),
    /// The responder accepted the connection, but not as a channel that this end can use.
    #[error(transparent)]
    Hello(#[from] HelloError),
    /// The channel died. A call that ends so may or may not have been served.
    #[error("the channel was lost: {cause}; {ledger}")]
    Lost {
        /// The first thing that went wrong.
        cause: Cause,
        /// What is known of the messages that this end sent.
        ledger: Ledger,
    },
    /// One end has closed the channel. A call that ends so may or may not have been served.
    #[error("the channel is closed")]
    Closed,
    /// A message, request or response is too long, and was not sent.
    #[error("{len} bytes exceed the limit of {limit}")]
    TooLong {
        /// Its length.
        len: u64,
        /// The most that is allowed.
        limit: u64,
    },
    /// The channel has no stream with this number.
    #[error("there is no stream {stream}: the channel has {streams}")]
    NoSuchStream {
        /// The number.
        stream: u16,
        /// How many there are.
        streams: u32,
    },
    /// The call's deadline passed, and it has been cancelled.
    #[error("the call's deadline passed")]
    Deadline,
    /// The server dropped the request.
    #[error("the server dropped the request without a response")]
    Unanswered,
    /// The server is closing, and did not serve the call. It is safe to make it again elsewhere.
    #[error("the server is closing, and refused the call")]
    Refused,
    /// The client gave the call up before its request was read.
    #[error("the client cancelled the call")]
    Cancelled,
    /// The timeout passed to this method ran out. Nothing was done, and it can be repeated.
    #[error("timed out")]
    Elapsed,
}

/// Why a channel died.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The connection failed.
    #[error(transparent)]
    Connection(iwarp::Error),
    /// The peer broke the channel's protocol.
    #[error("the peer sent {0}")]
    Violation(Violation),
    /// The peer closed the connection, but not the channel.
    #[error("the peer hung up without closing the channel")]
    HungUp,
    /// A close took longer than [`Config::close_timeout`](crate::Config::close_timeout).
    #[error("the peer did not finish closing in time")]
    CloseTimedOut,
    /// The peer of an [`Endpoint`](crate::datagram::Endpoint) closed it with datagrams in doubt.
    #[error("the peer closed it")]
    Closed,
    /// This end gave the channel up.
    #[error("it was aborted locally")]
    Aborted,
}

/// What a peer may not send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// A Send ends inside a frame, or is empty.
    #[error("a truncated frame")]
    Truncated,
    /// The kind is unknown, or the payload does not go with it.
    #[error("an unknown or malformed frame of kind {0}")]
    Malformed(u8),
    /// A Send for which no credit was granted.
    #[error("a Send without a credit")]
    NoCredit,
    /// More credits than the peer has receives.
    #[error("more credits than it has receives")]
    ExcessCredit,
    /// A stream number beyond the limit.
    #[error("a frame for stream {0}, which does not exist")]
    Stream(u32),
    /// More on a stream than its window holds.
    #[error("more on stream {0} than its window holds")]
    Window(u16),
    /// A count of messages taken that goes back, or beyond what was sent.
    #[error("an impossible count of messages taken from stream {0}")]
    Taken(u16),
    /// More calls at once than the limit.
    #[error("more calls at once than the limit")]
    TooManyCalls,
    /// A call whose number is in use, or an answer that no call awaits.
    #[error("a frame out of turn for call {0}")]
    Call(u32),
    /// A request beyond the limit, or a response beyond the window.
    #[error("a body of {0} bytes, which exceeds the limit")]
    Body(u64),
    /// Anything but a grant after a Close.
    #[error("a frame after its Close")]
    AfterClose,
}

/// What is wrong with a peer's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HelloError {
    /// It is that of another protocol.
    #[error("the private data is not an iwarp-channel hello")]
    Foreign,
    /// The two ends have no version in common.
    #[error("version {0} of iwarp-channel is not supported")]
    Version(u8),
    /// It is cut short, or its first call is not one.
    #[error("the iwarp-channel hello is malformed")]
    Malformed,
    /// It offers too little to work with.
    #[error("the iwarp-channel hello states a limit below the minimum")]
    Limits,
}

/// The fate of every message that one end has sent: an entry for each stream used, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger(pub Arc<[Entry]>);

/// The fate of the messages of one stream, which are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The stream.
    pub stream: u16,
    /// The peer's application has taken the messages with numbers below this.
    pub confirmed: u64,
    /// How many were sent.
    pub sent: u64,
}

impl Ledger {
    /// How many messages are in doubt, on all streams.
    pub fn in_doubt(&self) -> u64 {
        self.0.iter().map(|it| it.sent - it.confirmed).sum()
    }
}

impl Entry {
    /// The numbers of the messages that may or may not have been taken.
    pub fn in_doubt(&self) -> Range<u64> {
        self.confirmed..self.sent
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let confirmed: u64 = self.0.iter().map(|it| it.confirmed).sum();
        let in_doubt = self.in_doubt();
        write!(f, "messages confirmed: {confirmed}, in doubt: {in_doubt}")
    }
}

impl From<iwarp::Error> for Error {
    fn from(error: iwarp::Error) -> Self {
        match error {
            iwarp::Error::Rejected(it) => Self::Rejected(it.reply.private_data.clone()),
            iwarp::Error::Elapsed { .. } => Self::Elapsed,
            error => Self::Setup(error),
        }
    }
}

impl Error {
    #[inline]
    pub(crate) fn check_stream(stream: u16, streams: u32) -> Result<()> {
        match u32::from(stream) < streams {
            true => Ok(()),
            false => Err(Self::NoSuchStream { stream, streams }),
        }
    }

    #[inline]
    pub(crate) fn check_len(len: usize, limit: usize) -> Result<()> {
        match (len as u64, limit as u64) {
            (len, limit) if len > limit => Err(Self::TooLong { len, limit }),
            _ => Ok(()),
        }
    }
}

pub(crate) fn io_error(action: &str, cause: std::io::Error) -> Error {
    Error::Setup(iwarp::Error::Io { action: action.into(), cause: cause.into() })
}
