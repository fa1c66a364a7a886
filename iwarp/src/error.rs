use std::{fmt, io, net::IpAddr, sync::Arc};

use iwarp_engine::{
    self as engine, Rejection,
    rdmap::{
        self, Fault, Refusal, Wait,
        wire::{Terminate, TerminateCode},
    },
};

use crate::needs::Needs;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Work that a failure flushes carries that failure, not a generic status.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The peer broke the protocol, and this end ended the connection.
    Protocol(Fault),
    /// The peer broke the protocol, and a device ended the connection. This is all that it tells.
    Violation(&'static str),
    /// The peer ended the connection with a Terminate.
    Terminated(Arc<Terminate>),
    /// The responder refused the connection.
    Rejected(Arc<Rejection>),
    /// A deadline of the [`Config`](crate::Config) passed, and the connection failed.
    TimedOut(Wait),
    /// The peer closed the connection while something was due from it.
    Cut(Wait),
    /// The responder ended TCP in place of a Reply, and the Request's private data was not sent again.
    Dropped {
        /// It sent a reset, and not a FIN.
        reset: bool,
    },
    /// The timeout passed to this call ran out. Nothing has failed, and the call can be repeated.
    Elapsed {
        /// A responder concerned is still waiting for the first FPDU, and may send nothing.
        held: bool,
    },
    /// This end gave the connection up.
    Aborted,
    /// The connection cannot do what was asked.
    Refused(Refusal),
    /// The queue holds as many operations as the [`Config`](crate::Config) allows.
    QueueFull,
    /// An argument is wrong.
    Invalid(&'static str),
    /// The queue, listener or connection was made before a `fork`, and only the parent can use it.
    Forked,
    /// [`Backend::Rnic`](crate::Backend::Rnic) was asked for, and cannot be had.
    NoOffload(Reason),
    /// The connection's device lacks this. See [`Capabilities`](crate::Capabilities).
    Unsupported(&'static str),
    /// An RDMA device or its libraries failed.
    Device(Arc<str>),
    /// A system call failed. The message includes the cause, which is also the error's `source`.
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

/// Why a connection has the back end that it has.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// [`Config::backend`](crate::Config::backend) names it.
    #[error("the configuration asks for it")]
    Configured,
    /// The route is on this iWARP device.
    #[error("the route is on the iWARP device {0}")]
    Route(Arc<str>),
    /// `IWARP_BACKEND=tcp` is in the environment.
    #[error("the environment has IWARP_BACKEND=tcp")]
    Environment,
    /// This crate was built without its `rnic` feature.
    #[error("the iwarp crate was built without its `rnic` feature")]
    NotBuilt,
    /// The host has no iWARP device.
    #[error("this host has no iWARP device: load the card's RDMA driver, and see `rdma link`")]
    NoDevice,
    /// libibverbs or librdmacm cannot be loaded, for this cause.
    #[error("{0}: install rdma-core (on Debian, librdmacm1 and ibverbs-providers)")]
    NoLibrary(Arc<str>),
    /// This local address belongs to no RDMA device.
    #[error("the local address {0} is not on an iWARP device")]
    NotOnDevice(IpAddr),
    /// The route is on this InfiniBand or RoCE device.
    #[error("{0} is an InfiniBand or RoCE device, whose wire is not iWARP")]
    NotIwarp(Arc<str>),
    /// The route is on this software device, and
    /// [`Config::software_devices`](crate::Config::software_devices) is off.
    #[error("{0} is a software device, and those are not allowed")]
    Software(Arc<str>),
    /// The route is on this device, whose driver is none of cxgb4, irdma and siw.
    /// [`Backend::Rnic`](crate::Backend::Rnic) takes it all the same.
    #[error("the driver of {0} is not one that is known to speak standard iWARP")]
    UnknownDriver(Arc<str>),
    /// The device lacks these, which [`Config::needs`](crate::Config::needs) names.
    #[error("the device lacks what `Config::needs` names: {}", .0.iter_names().map(|it| it.0).collect::<Vec<_>>().join(", "))]
    Lacks(Needs),
    /// A device cannot honour this setting.
    #[error("the device cannot honour {0}")]
    Setting(&'static str),
    /// The device was tried, with this result.
    #[error("{0}")]
    Failed(Arc<Error>),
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
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protocol(fault) => write!(f, "{fault} (error {}, {})", fault.code(), fault.section()),
            Self::Violation(what) => write!(f, "the device ended the connection for {what} by the peer"),
            Self::Terminated(terminate) => write!(f, "terminated by the peer: {terminate}"),
            Self::Rejected(rejection) => write!(f, "{rejection}"),
            Self::TimedOut(wait) => write!(f, "timed out waiting for {wait}"),
            Self::Cut(wait) => {
                write!(f, "the peer closed the connection while this end was waiting for {wait}")
            }
            Self::Dropped { reset } => write!(
                f,
                "the peer {} the connection in place of an MPA Reply: it may have acted on the private data, \
                 or may speak only revision 1. `Config::reconnect(true)` sends the Request again in that",
                if *reset { "reset" } else { "closed" }
            ),
            Self::Elapsed { held } => write!(f, "timed out{}", if *held { HELD } else { "" }),
            Self::Aborted => f.write_str("the connection was aborted locally"),
            Self::Refused(refusal) => refusal.fmt(f),
            Self::QueueFull => f.write_str("the queue is full: take completions before posting more"),
            Self::Invalid(what) => f.write_str(what),
            Self::Forked => f.write_str(
                "this was inherited through a fork, and only the parent process can use it: make a new one",
            ),
            Self::NoOffload(reason) => write!(f, "cannot offload: {reason}"),
            Self::Unsupported(what) => {
                write!(f, "the device does not support {what}: name it in `Config::needs`, or use the TCP back end")
            }
            Self::Device(what) => f.write_str(what),
            Self::Io { action, cause } => write!(f, "{action}: {cause}"),
        }
    }
}

/// Not derived, since the source would then be the `Arc`, which does not downcast to an `io::Error`.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io { cause, .. } => Some(&**cause),
            _ => None,
        }
    }
}

/// Chooses the nearest kind, and wraps the error, which `downcast` gives back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind::*;
        let kind = match &error {
            Error::Io { cause, .. } => cause.kind(),
            Error::Protocol(_) | Error::Violation(_) => InvalidData,
            Error::Terminated(_) | Error::Dropped { .. } => ConnectionReset,
            Error::Rejected(_) => ConnectionRefused,
            Error::TimedOut(_) | Error::Elapsed { .. } => TimedOut,
            Error::Cut(_) => UnexpectedEof,
            Error::Aborted => ConnectionAborted,
            Error::Refused(Refusal::Closed) => BrokenPipe,
            Error::Refused(_) | Error::Invalid(_) => InvalidInput,
            Error::QueueFull => WouldBlock,
            Error::NoOffload(_) | Error::Unsupported(_) => Unsupported,
            Error::Forked | Error::Device(_) => Other,
        };
        Self::new(kind, error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<engine::Error> for Error {
    fn from(error: engine::Error) -> Self {
        match error {
            engine::Error::Stream(error) => match *error {
                rdmap::Error::Fault(fault) => Self::Protocol(fault),
                rdmap::Error::Terminated(terminate) => Self::Terminated(Arc::new(terminate)),
                rdmap::Error::TimedOut(wait) => Self::TimedOut(wait),
                rdmap::Error::Cut(wait) => Self::Cut(wait),
                rdmap::Error::Refused(refusal) => Self::Refused(refusal),
                // The engine explains the last two.
                rdmap::Error::Aborted | rdmap::Error::Rejected | rdmap::Error::Transport => {
                    Self::Aborted
                }
            },
            engine::Error::Rejected(rejection) => Self::Rejected(rejection),
            engine::Error::Dropped { reset } => Self::Dropped { reset },
            engine::Error::QueueFull => Self::QueueFull,
            engine::Error::Io { action, cause } => Self::Io { action, cause },
        }
    }
}

impl Reason {
    pub(crate) const STREAM_IN_USE: Self = Self::Setting("a stream that is already in use");
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        match error {
            Error::NoOffload(reason) => reason,
            error => Self::Failed(Arc::new(error)),
        }
    }
}

const HELD: &str = ": the responder is waiting for the first FPDU from the initiator, and may send \
                    nothing until then (RFC 5044 section 7.1.2)";
