//! What librdmacm lets an application put in a startup frame, and see of the peer's.

use bytes::Bytes;
use iwarp_engine::rdmap::mpa::{
    Enhanced, Frame, FrameKind, PORTABLE_PRIVATE_DATA, Revision, RtrSet,
};

use crate::{
    driver::Driver,
    error::{Error, Result},
};

/// What every driver can send and take, beside the four bytes of revision 2.
pub const MAX_PRIVATE_DATA: usize = PORTABLE_PRIVATE_DATA;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) private_data: Bytes,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
}

impl Terms {
    /// As much of the peer's startup frame as an event tells.
    pub(crate) fn into_frame(self, driver: Driver, kind: FrameKind) -> Frame {
        let (depth, resources) = (self.initiator_depth.into(), self.responder_resources.into());
        // Other drivers give no numbers, or their own. Their cards keep to the peer's unaided.
        let peer = match (driver, kind) {
            (Driver::Siw, FrameKind::Reply) => Some((resources, depth)),
            (Driver::Siw | Driver::Cxgb4 | Driver::Run, _) => Some((depth, resources)),
            (Driver::Irdma | Driver::Other, _) => None,
        };
        Frame {
            kind,
            markers: false,
            crc: false,
            reject: false,
            reserved: 0,
            revision: Revision::Two as u8,
            enhanced: peer.map(|(ird, ord)| Enhanced {
                peer_to_peer: false,
                rtr: RtrSet::empty(),
                ird,
                ord,
            }),
            private_data: self.private_data,
        }
    }
}

pub(crate) fn check_private_data(private_data: &[u8]) -> Result<()> {
    match private_data.len() {
        ..=MAX_PRIVATE_DATA => Ok(()),
        _ => Err(Error::Setting("over 251 bytes of private data")),
    }
}
