/// A segment that fails a check of RFC 5041 section 7.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The segment ends inside its header.
    #[error("a segment is shorter than its DDP header")]
    Truncated,
    /// The version is not 1.
    #[error("DDP version {version}")]
    Version {
        /// The DV field.
        version: u8,
        /// The T flag.
        tagged: bool,
    },
    /// A tagged segment aims at memory that it may not write.
    #[error("a tagged segment {0}")]
    Tagged(#[from] AccessError),
    /// There is no such queue.
    #[error("there is no queue {0}")]
    Queue(u32),
    /// No buffer waits for the message.
    #[error("no receive was posted for a message")]
    NoBuffer,
    /// The message is out of sequence.
    #[error("MSN {got} came where {expected} was due")]
    Msn {
        /// The next MSN of the queue.
        expected: u32,
        /// The segment's.
        got: u32,
    },
    /// The segment starts beyond the buffer.
    #[error("message offset {0} lies beyond the receive buffer")]
    Offset(u32),
    /// The segment ends beyond the buffer.
    #[error("a message is too long for its receive buffer of {capacity} bytes")]
    TooLong {
        /// The size of the buffer.
        capacity: u32,
    },
}

/// Why an STag and a range give no access to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    /// The STag was never issued on this stream, or was revoked or invalidated.
    #[error("names an invalid STag")]
    InvalidStag,
    /// The STag does not allow this kind of access.
    #[error("lacks the access right")]
    Rights,
    /// The range lies at least partly outside the region.
    #[error("lies outside its region")]
    Bounds,
    /// The end of the range does not fit in 64 bits.
    #[error("has a tagged offset that wraps")]
    Wrap,
}

impl Error {
    /// The error type and code of RFC 5041 section 7.2.
    pub fn type_and_code(self) -> (u8, u8) {
        match self {
            // The table has no row for a short header, nor for missing rights. These are nearest.
            Self::Truncated => (0, 0),
            Self::Tagged(AccessError::InvalidStag | AccessError::Rights) => (1, 0),
            Self::Tagged(AccessError::Bounds) => (1, 1),
            Self::Tagged(AccessError::Wrap) => (1, 3),
            Self::Version { tagged: true, .. } => (1, 4),
            Self::Queue(_) => (2, 1),
            Self::NoBuffer => (2, 2),
            Self::Msn { .. } => (2, 3),
            Self::Offset(_) => (2, 4),
            Self::TooLong { .. } => (2, 5),
            Self::Version { tagged: false, .. } => (2, 6),
        }
    }
}
