//! What each file of cases uses.

pub(super) use iwarp::Access;

pub(super) use super::{codes::*, shapes::*};
pub(super) use crate::{
    peer::{Address, Error, Flaws, Opcode, RtrSet, Segment, Stag},
    suite::{
        check::{Check, Stop, ensure, fail, require, same, setup, skip},
        role::Role::{Initiator, Responder},
        session::{NOWHERE, SINK, Session, came, moved, read},
        skip::SkipReason,
        spec::{Spec, must, should},
        trial::Trial,
        ulp::{Application, Completion, Work},
    },
};
