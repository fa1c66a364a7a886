//! The back end's errors and descriptions, in their public form.

use iwarp_rnic::{self as rnic, Rnic, Unavailable};

use crate::{
    backend::Capabilities,
    device::{DeviceKind, Limits},
    error::{Error, Reason},
    memory::{PostError, Posted},
};

pub(crate) fn capabilities(Rnic { features, limits, .. }: &Rnic) -> Capabilities {
    Capabilities {
        early_fpdus: false,
        pauses_after_reply: false,
        memory_watches: false,
        atomics: features.atomics,
        immediate_data: features.immediate_data,
        chosen_offsets: false,
        reports_invalidation: features.reports_invalidation,
        reports_solicited: false,
        reports_terminate: false,
        reports_framing: false,
        half_close: false,
        waits_for_receives: false,
        controls_reconnect: features.sends_request_once,
        max_private_data: rnic::MAX_PRIVATE_DATA,
        max_list: limits.sges,
    }
}

impl From<rnic::Error> for Error {
    fn from(error: rnic::Error) -> Self {
        match error {
            rnic::Error::Common(error) => error.into(),
            rnic::Error::Violation(what) => Self::Violation(what),
            rnic::Error::Unsupported(what) => Self::Unsupported(what),
            rnic::Error::Setting(what) => Self::NoOffload(Reason::Setting(what)),
            rnic::Error::Device(what) => Self::Device(what),
        }
    }
}

impl From<rnic::Error> for Reason {
    fn from(error: rnic::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<Unavailable> for Reason {
    fn from(unavailable: Unavailable) -> Self {
        match unavailable {
            Unavailable::NoLibrary(cause) => Self::NoLibrary(cause),
            Unavailable::NotOnDevice(address) => Self::NotOnDevice(address),
            Unavailable::NotIwarp(name) => Self::NotIwarp(name),
            Unavailable::Failed(error) => error.into(),
        }
    }
}

impl From<rnic::Refused<Posted>> for PostError<Posted> {
    #[cold]
    fn from(rnic::Refused { error, buffer }: rnic::Refused<Posted>) -> Self {
        Self { error: error.into(), memory: buffer }
    }
}

impl From<rnic::DeviceKind> for DeviceKind {
    fn from(kind: rnic::DeviceKind) -> Self {
        match kind {
            rnic::DeviceKind::Iwarp => Self::Iwarp,
            rnic::DeviceKind::SoftwareIwarp => Self::SoftwareIwarp,
            rnic::DeviceKind::Other => Self::Other,
        }
    }
}

impl From<rnic::Limits> for Limits {
    fn from(limits: rnic::Limits) -> Self {
        let rnic::Limits {
            connections, queue_depth, shared_receives, registrations, ird, ord, ..
        } = limits;
        Self { connections, queue_depth, shared_receives, registrations, ird, ord }
    }
}
