//! What the suite asks of each kind of target.

use std::{net::TcpStream, time::Duration};

use crate::suite::{
    check::{Check, skip},
    options::Options,
    role::Role,
    skip::SkipReason,
    ulp::{App, Application, Settings},
};

/// A way to reach an implementation and its ULP.
pub(crate) trait Driver: Send + Sync {
    fn plays(&self, role: Role) -> bool;

    fn application(&self) -> Application;

    /// Where it is, and what runs there.
    fn describe(&self) -> String;

    /// Readies the target for one case.
    fn prepare(&self, role: Role, settings: &Settings, options: &Options)
    -> Box<dyn Endpoint + '_>;
}

/// The target, for the length of one case.
pub(crate) trait Endpoint {
    /// A new TCP connection, on which the suite has sent nothing.
    fn connect(&mut self, patience: &Patience<'_>) -> Result<TcpStream, String>;

    /// Makes the case the ULP of the connections to come, in place of rping.
    fn direct(&mut self) -> Check<Box<dyn App>> {
        skip(SkipReason::Application, "rping cannot be driven there")
    }
}

/// How long to wait for a connection.
pub(crate) struct Patience<'a> {
    pub(crate) limit: Duration,
    /// A client that runs in a loop cannot come while it is busy with another case, so that time
    /// does not count.
    pub(crate) busy: &'a dyn Fn() -> bool,
    pub(crate) interrupted: fn() -> bool,
}
