//! What a device's statuses and events mean, in the errors of the TCP back end.
//!
//! A device tells less than a Terminate does, so each maps to the least specific error that is true.

use std::{ffi::c_uint, io, net::SocketAddr};

use iwarp_engine::rdmap::{
    self, Fault, ddp,
    wire::{Terminate, TerminateCode},
};

use crate::{device::Rnic, driver::Driver, error::Error, ffi::*};

/// The code for "unspecified", under either of RDMAP's error types (RFC 5040 section 4.8).
const UNSPECIFIED: u8 = 0xff;

/// The cause that a failed completion gives, unless it is only a flush. `room` is that of the
/// receive, if it is of one.
pub(crate) fn of_completion(
    done: &ibv_wc,
    room: Option<usize>,
    device: &Rnic,
    peer: SocketAddr,
) -> Option<Error> {
    let terminated = |error_type| {
        rdmap::Error::Terminated(Terminate::new(TerminateCode::new(0, error_type, UNSPECIFIED)))
            .into()
    };
    Some(match (done.status, room) {
        (IBV_WC_WR_FLUSH_ERR, _) => return None,
        (IBV_WC_LOC_LEN_ERR, Some(room)) => {
            let capacity = room.try_into().unwrap_or(u32::MAX);
            rdmap::Error::Fault(Fault::Ddp(ddp::Error::TooLong { capacity })).into()
        }
        (IBV_WC_LOC_LEN_ERR | IBV_WC_BAD_RESP_ERR, None) => Error::Violation("a bad response"),
        (IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR, Some(_)) => {
            Error::Violation("an invalid message")
        }
        (IBV_WC_REM_ACCESS_ERR, None) => terminated(1),
        (IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR, None) => terminated(2),
        (IBV_WC_RETRY_EXC_ERR, _) => lost(peer, io::ErrorKind::TimedOut.into()),
        // That is how siw reports a socket that it cannot write to.
        (IBV_WC_LOC_QP_OP_ERR, None) if device.driver == Driver::Siw => {
            lost(peer, io::ErrorKind::BrokenPipe.into())
        }
        (status, _) => {
            let (status, detail) = (device.library.status_name(status), done.vendor_err);
            Error::Device(
                format!("{} reports: {status} (vendor code {detail:#x})", device.name).into(),
            )
        }
    })
}

/// The cause that an asynchronous event of a queue pair gives.
pub(crate) fn of_event(event: c_uint, device: &Rnic) -> Error {
    match event {
        IBV_EVENT_QP_ACCESS_ERR => Error::Violation("a forbidden access to memory"),
        IBV_EVENT_QP_REQ_ERR => Error::Violation("a request that cannot be served"),
        _ => {
            let event = device.library.event_name(event);
            Error::Device(format!("{} ended the connection: {event}", device.name).into())
        }
    }
}

pub(crate) fn lost(peer: SocketAddr, cause: io::Error) -> Error {
    Error::io(format_args!("the connection to {peer} was lost"), cause)
}
