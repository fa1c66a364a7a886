use std::{fmt, io, net::IpAddr, sync::Arc};

use iwarp_engine::{
    self as engine,
    rdmap::{self, Refusal},
};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a link failed, or refused a call.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// What could as well have happened over TCP.
    #[error(transparent)]
    Common(#[from] engine::Error),
    /// The peer broke the protocol in this way, which is all that the device tells.
    #[error("the device ended the connection for {0} by the peer")]
    Violation(&'static str),
    /// The device lacks this operation.
    #[error("the device does not support {0}")]
    Unsupported(&'static str),
    /// No device can take a step of startup in this way.
    #[error("the device cannot honour {0}")]
    Setting(&'static str),
    /// The device or its libraries failed.
    #[error("{0}")]
    Device(Arc<str>),
}

/// Why an address leads to no usable device.
#[derive(Clone, Debug)]
pub enum Unavailable {
    /// libibverbs or librdmacm cannot be loaded, for this cause.
    NoLibrary(Arc<str>),
    /// This local address belongs to no RDMA device.
    NotOnDevice(IpAddr),
    /// It belongs to this InfiniBand or RoCE device.
    NotIwarp(Arc<str>),
    /// A call failed.
    Failed(Error),
}

/// A refused post, with its buffer.
#[derive(Debug)]
pub struct Refused<B> {
    /// Why. For a link that has failed, it is the cause of that.
    pub error: Error,
    /// What was posted.
    pub buffer: B,
}

impl Error {
    pub(crate) const QUEUE_FULL: Self = Self::Common(engine::Error::QueueFull);

    pub(crate) fn io(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        engine::Error::io(action, cause).into()
    }

    /// The failure of a call that pins memory, with its usual cure.
    #[cold]
    pub(crate) fn pinning(action: &str, cause: io::Error) -> Self {
        use io::ErrorKind::*;
        match (cause.kind(), getrlimit(Resource::RLIMIT_MEMLOCK)) {
            (OutOfMemory | PermissionDenied | WouldBlock, Ok((limit, _)))
                if limit != RLIM_INFINITY =>
            {
                let cure = "raise it with `ulimit -l` or systemd's LimitMEMLOCK";
                let limit = limit / 1024;
                Self::io(
                    format_args!("{action}, under a locked-memory limit of {limit} KiB ({cure})"),
                    cause,
                )
            }
            _ => Self::io(action, cause),
        }
    }

    /// Whether the kernel refused to pin memory for writing, as it does where a file system must learn
    /// of each write.
    pub(crate) fn is_unpinnable(&self) -> bool {
        matches!(self, Self::Common(engine::Error::Io { cause, .. })
            if cause.raw_os_error() == Some(nix::libc::EFAULT))
    }
}

impl From<rdmap::Error> for Error {
    fn from(error: rdmap::Error) -> Self {
        Self::Common(error.into())
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Common(refusal.into())
    }
}

impl From<Error> for Unavailable {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) fn require(supported: bool, what: &'static str) -> Result<()> {
    supported.then_some(()).ok_or(Error::Unsupported(what))
}
