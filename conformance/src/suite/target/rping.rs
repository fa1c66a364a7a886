//! A foreign target under stock rping.

use std::{
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    sync::OnceLock,
};

use super::{
    driver::{Driver, Endpoint, Patience},
    tcp,
};
use crate::suite::{
    options::Options,
    role::Role,
    ulp::{Application, Settings},
};

pub(super) enum Rping {
    Server(Vec<SocketAddr>),
    /// With the client's address, once it has come.
    Client(TcpListener, OnceLock<IpAddr>),
}

impl Driver for Rping {
    fn plays(&self, role: Role) -> bool {
        matches!(self, Self::Server(_)) == (role == Role::Responder)
    }

    fn application(&self) -> Application {
        Application::Rping
    }

    fn describe(&self) -> String {
        match self {
            Self::Server(addresses) => {
                let addresses: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
                format!("a responder at {}", addresses.join(" or "))
            }
            Self::Client(_, client) => match client.get() {
                Some(address) => format!("an initiator at {address}"),
                None => "an initiator".to_owned(),
            },
        }
    }

    fn prepare(&self, _: Role, _: &Settings, _: &Options) -> Box<dyn Endpoint + '_> {
        Box::new(self)
    }
}

impl Endpoint for &Rping {
    fn connect(&mut self, patience: &Patience<'_>) -> Result<TcpStream, String> {
        match self {
            Rping::Server(addresses) => tcp::connect(addresses, patience.limit),
            Rping::Client(listener, client) => tcp::accept(listener, patience).inspect(|stream| {
                _ = stream.peer_addr().map(|address| client.set(address.ip().to_canonical()));
            }),
        }
    }
}
