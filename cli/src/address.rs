//! The one way to write an address: `HOST`, `HOST:PORT`, or for IPv6 `::1`, `[::1]` or `[::1]:PORT`.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    str::FromStr,
};

use anyhow::{Context, Result, bail};

/// The value name of every option that takes one.
pub(crate) const SYNTAX: &str = "HOST[:PORT]";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address {
    host: String,
    pub(crate) port: Option<u16>,
}

impl Address {
    /// What `-a` and `-p` say together. The host is loopback unless `-a` gives one.
    pub(crate) fn chosen(address: Option<&Self>, port: Option<u16>) -> Result<Self> {
        let host = address.map_or("127.0.0.1", |it| &it.host).into();
        match (address.and_then(|it| it.port), port) {
            (Some(one), Some(other)) if one != other => {
                bail!("-a gives port {one} and -p gives {other}: leave one out")
            }
            (one, other) => Ok(Self { host, port: one.or(other) }),
        }
    }

    pub(crate) fn resolve(&self, default_port: u16) -> Result<Vec<SocketAddr>> {
        let addresses = (&*self.host, self.port.unwrap_or(default_port)).to_socket_addrs();
        Ok(addresses.with_context(|| format!("resolving {:?}", self.host))?.collect())
    }

    pub(crate) fn listen(&self, default_port: u16) -> Result<TcpListener> {
        let addresses = self.resolve(default_port)?;
        TcpListener::bind(&addresses[..]).with_context(|| format!("listening on {addresses:?}"))
    }
}

/// Says where a server listens. `chosen` is its `-a`.
pub(crate) fn announce(local: SocketAddr, chosen: Option<&Address>) -> io::Result<()> {
    let hint = chosen.map_or(" (loopback only: -a chooses another address)", |_| "");
    writeln!(io::stdout(), "listening on {local}{hint}")
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, Some(port.parse().or(Err("the port is not a number from 0 to 65535"))?))
            }
            _ => (text, None),
        };
        match host.trim_matches(['[', ']']) {
            "" => Err("the host is missing; 0.0.0.0 listens on every address"),
            host => Ok(Self { host: host.into(), port }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_optional_in_every_form() {
        for (text, host, port) in [
            ("server", "server", None),
            ("server:1", "server", Some(1)),
            ("192.0.2.1:7174", "192.0.2.1", Some(7174)),
            ("::1", "::1", None),
            ("2001:db8::7174", "2001:db8::7174", None),
            ("[::1]", "::1", None),
            ("[fe80::1%eth0]:9", "fe80::1%eth0", Some(9)),
        ] {
            assert_eq!(text.parse(), Ok(Address { host: host.into(), port }));
        }
        for text in ["", ":7174", "server:", "server:65536", "[::1]:x"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
