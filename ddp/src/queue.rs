use crate::{Error, Fill, Sink};

/// The receiving end of one untagged queue (RFC 5041 sections 5.1.2 and 7.1).
///
/// TCP keeps order and a sender must too (section 5.3), so only the next MSN is in range. The
/// caller keeps the buffers, and presents the one that is due.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    msn: u32,
    /// Present while a message is partly placed.
    fill: Option<Fill>,
}

impl Queue {
    /// A queue whose first message is numbered `msn`: 1, outside tests.
    pub fn new(msn: u32) -> Self {
        Self { msn, fill: None }
    }

    /// Whether a message has begun and not ended.
    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.fill.is_some()
    }

    /// Checks a segment and places it in `sink`. Gives the message's length if `last` ends it.
    /// Nothing changes on an error.
    #[inline(always)]
    pub fn place(
        &mut self,
        sink: Option<&mut (impl Sink + ?Sized)>,
        (msn, offset): (u32, u32),
        last: bool,
        payload: &[u8],
    ) -> Result<Option<u32>, Error> {
        if msn != self.msn {
            return Err(Error::Msn { expected: self.msn, got: msn });
        }
        let sink = sink.ok_or(Error::NoBuffer)?;
        let capacity = u32::try_from(sink.room()).unwrap_or(u32::MAX);
        if offset > capacity {
            return Err(Error::Offset(offset));
        }
        if payload.len() > (capacity - offset) as usize {
            return Err(Error::TooLong { capacity });
        }
        self.fill.get_or_insert_default().place(sink, offset as usize, payload);
        if !last {
            return Ok(None);
        }
        *self = Self::new(msn.wrapping_add(1));
        Ok(Some(offset + payload.len() as u32))
    }
}
