//! The identifiers of work requests.

/// What a work request's identifier stands for.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// By sequence number.
    Send(u64),
    Receive,
    /// By key.
    Shared(usize),
    Opener,
    Nudge,
}

impl From<Tag> for u64 {
    #[inline]
    fn from(tag: Tag) -> Self {
        match tag {
            Tag::Send(sequence) => sequence << 3,
            Tag::Receive => 1,
            Tag::Shared(key) => (key as u64) << 3 | 2,
            Tag::Opener => 3,
            Tag::Nudge => 4,
        }
    }
}

impl From<u64> for Tag {
    #[inline]
    fn from(id: u64) -> Self {
        match id & 7 {
            0 => Self::Send(id >> 3),
            1 => Self::Receive,
            2 => Self::Shared((id >> 3) as usize),
            3 => Self::Opener,
            _ => Self::Nudge,
        }
    }
}
