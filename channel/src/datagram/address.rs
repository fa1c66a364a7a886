use std::net::SocketAddr;

/// Where a datagram goes to, or comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// The address of an [`Endpoint`](super::Endpoint).
    pub host: SocketAddr,
    /// A number below the count of [`Config::streams`](crate::Config::streams).
    pub port: u16,
}
