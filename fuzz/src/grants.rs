use iwarp_rdmap::{
    ddp::{Access, AccessError, Stag},
    wire::Address,
};

/// A model of exposed memory (RFC 5041 section 7.1).
#[derive(Default)]
pub(crate) struct Grants {
    /// Revoked ones too, for something to aim at.
    pub(crate) all: Vec<Grant>,
}

pub(crate) struct Grant {
    pub(crate) stag: Stag,
    pub(crate) base: u64,
    pub(crate) size: usize,
    /// `None` once invalidated or revoked.
    pub(crate) access: Option<Access>,
    /// `None` once revoked.
    pub(crate) bytes: Option<Vec<u8>>,
}

impl Grants {
    /// Notes a request to expose `bytes`, and checks the `stag` that it drew.
    pub(crate) fn expose(&mut self, stag: Option<Stag>, bytes: Vec<u8>, base: u64, access: Access) {
        let size = bytes.len();
        assert_eq!(stag.is_none(), wraps(base, size), "a region at {base:#x}");
        if let Some(stag) = stag {
            assert!(stag.0 != 0 && self.find(stag).is_none(), "{stag} is unfit");
            self.all.push(Grant { stag, base, size, access: Some(access), bytes: Some(bytes) });
        }
    }

    pub(crate) fn find(&mut self, stag: Stag) -> Option<&mut Grant> {
        self.all.iter_mut().find(|it| it.stag == stag && it.bytes.is_some())
    }

    pub(crate) fn revoke(&mut self, stag: Stag) -> Option<Vec<u8>> {
        self.invalidate(stag);
        self.find(stag)?.bytes.take()
    }

    pub(crate) fn invalidate(&mut self, stag: Stag) -> bool {
        self.find(stag).and_then(|it| it.access.take()).is_some()
    }

    /// The bytes that a peer reaches with `right`.
    pub(crate) fn reach(
        &mut self,
        at: Address,
        len: usize,
        right: Access,
    ) -> Result<&mut [u8], AccessError> {
        let Some(Grant { base, size, access: Some(access), bytes: Some(bytes), .. }) =
            self.find(at.stag)
        else {
            return Err(AccessError::InvalidStag);
        };
        if !access.contains(right) {
            return Err(AccessError::Rights);
        }
        Ok(&mut bytes[start_within(*base, *size, at.offset, len)?..][..len])
    }
}

/// Where `len` bytes at `offset` start within `size` bytes at `base`.
pub(crate) fn start_within(
    base: u64,
    size: usize,
    offset: u64,
    len: usize,
) -> Result<usize, AccessError> {
    let start = i128::from(offset) - i128::from(base);
    match start {
        _ if wraps(offset, len) => Err(AccessError::Wrap),
        0.. if start + len as i128 <= size as i128 => Ok(start as usize),
        _ => Err(AccessError::Bounds),
    }
}

pub(crate) fn wraps(offset: u64, len: usize) -> bool {
    u128::from(offset) + len as u128 >= 1 << 64
}

/// A model of a message being put together. What its segments skip is zero.
#[derive(Default)]
pub(crate) struct Assembly(pub(crate) Vec<u8>);

impl Assembly {
    /// Adds `payload`, and shows the result at the front of `buffer`.
    pub(crate) fn place(&mut self, buffer: &mut [u8], offset: usize, payload: &[u8]) {
        let (known, end) = (self.0.len(), offset + payload.len());
        self.0.resize(known.max(end), 0);
        self.0[offset..end].copy_from_slice(payload);
        let changed = known.min(offset)..end;
        buffer[changed.clone()].copy_from_slice(&self.0[changed]);
    }
}
