/// A breach of RFC 5044 or RFC 6581.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An FPDU failed its CRC.
    #[error("an FPDU has a bad CRC")]
    Crc,
    /// A marker does not point at the start of its FPDU.
    #[error("a marker does not point at the start of its FPDU")]
    Marker,
    /// The stream does not open with an MPA key.
    #[error("not an iWARP peer: its first bytes are no MPA key")]
    Key,
    /// A Request came where a Reply was due, or the reverse.
    #[error("both ends took the same MPA role")]
    SameRole,
    /// The peer's revision is one that this end does not speak.
    #[error("unusable MPA revision {0}")]
    Revision(u8),
    /// There is more private data than a startup frame carries.
    #[error("{len} bytes of private data, where at most {max} fit")]
    PrivateDataTooLong {
        /// The length given.
        len: usize,
        /// The limit.
        max: usize,
    },
    /// The ULP gave more private data than [`Settings`](crate::Settings::max_private_data) allows.
    #[error(
        "{len} bytes of private data, where the setting `max_private_data` allows {max}: \
         raise it only for a peer that takes more, which Linux does not"
    )]
    PrivateDataNotAllowed {
        /// The length given.
        len: usize,
        /// The setting.
        max: usize,
    },
    /// The S bit is set, but the private data is too short for the IRD and ORD word.
    #[error("the S bit is set without the IRD and ORD word")]
    MissingEnhancedData,
    /// The responder's ORD is beyond what the initiator can raise its IRD to.
    #[error("the responder's ORD of {ord} exceeds the IRD limit of {max_ird}")]
    InsufficientIrd {
        /// The ORD in the Reply.
        ord: u16,
        /// The initiator's limit.
        max_ird: u16,
    },
    /// The responder chose no RTR type that the initiator offered.
    #[error("no RTR type in common")]
    NoMatchingRtr,
    /// The responder sent before it could have received an FPDU, and the policy forbids that.
    #[error("early FPDU: the responder sent before it had received one")]
    EarlyFpdu,
}

impl Error {
    /// The error code of RFC 5044 section 8 and RFC 6581 section 8.
    pub fn code(self) -> u8 {
        match self {
            Self::Crc => 2,
            Self::Marker => 3,
            Self::Key
            | Self::SameRole
            | Self::Revision(_)
            | Self::PrivateDataTooLong { .. }
            | Self::PrivateDataNotAllowed { .. }
            | Self::MissingEnhancedData => 4,
            // RFC 6581 section 9.3: the code for a startup fault that has none of its own.
            Self::EarlyFpdu => 5,
            Self::InsufficientIrd { .. } => 6,
            Self::NoMatchingRtr => 7,
        }
    }

    /// Where the broken rule stands.
    pub fn section(self) -> &'static str {
        match self {
            Self::Crc => "RFC 5044 section 4.4",
            Self::Marker => "RFC 5044 section 4.3",
            Self::Key
            | Self::Revision(_)
            | Self::PrivateDataTooLong { .. }
            | Self::PrivateDataNotAllowed { .. } => "RFC 5044 section 7.1.1",
            Self::SameRole | Self::EarlyFpdu => "RFC 5044 section 7.1.2",
            Self::MissingEnhancedData => "RFC 6581 section 6",
            Self::InsufficientIrd { .. } => "RFC 6581 section 9.1",
            Self::NoMatchingRtr => "RFC 6581 section 9.2",
        }
    }
}
