//! The suite's end of a side connection. It is made when it is first needed.

use std::{
    cell::RefCell,
    io,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use super::tcp;
use crate::agent::protocol::{Answer, Completion, Link, Request};

pub(super) struct Remote {
    pub(super) address: SocketAddr,
    timeout: Duration,
    link: RefCell<Option<Link>>,
}

/// Why a request has no answer.
#[derive(Debug, thiserror::Error)]
pub(super) enum Trouble {
    #[error("the side connection to the agent: {0}")]
    Link(#[from] io::Error),
    #[error("the agent says: {0}")]
    Refused(String),
}

impl Remote {
    pub(super) fn new(address: SocketAddr, timeout: Duration) -> Self {
        Self { address, timeout, link: RefCell::new(None) }
    }

    pub(super) fn over(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let address = stream.peer_addr()?;
        Ok(Self { address, timeout, link: Some(Link::connect(stream, timeout)?).into() })
    }

    /// Any text in the result is fit to print.
    pub(super) fn call(&self, request: &Request) -> Result<Answer, Trouble> {
        // The agent may itself wait twice for the timeout, and a card 10 s for a port mapper.
        let patience = 2 * self.timeout + Duration::from_secs(15);
        Ok(match self.with_link(|link| link.call(request, patience))? {
            Err(why) => return Err(Trouble::Refused(printable(why))),
            Ok(Answer::Device(name)) => Answer::Device(printable(name)),
            Ok(Answer::Completed(Completion::Failed(status))) => {
                Answer::Completed(Completion::Failed(printable(status)))
            }
            Ok(Answer::Event(name)) => Answer::Event(printable(name)),
            Ok(answer) => answer,
        })
    }

    /// Any port, at the address that the agent knows the suite by.
    pub(super) fn local_address(&self) -> Result<SocketAddr, Trouble> {
        let mut address = self.with_link(|link| link.stream().local_addr())?;
        address.set_port(0);
        Ok(address)
    }

    fn with_link<T>(&self, job: impl FnOnce(&mut Link) -> io::Result<T>) -> io::Result<T> {
        let mut link = match self.link.take() {
            Some(link) => link,
            None => {
                let stream = tcp::connect(&[self.address], self.timeout).map_err(io::Error::other);
                Link::connect(stream?, self.timeout)?
            }
        };
        // After a failure, a late response would be taken for the next one.
        job(&mut link).inspect(|_| drop(self.link.replace(Some(link))))
    }
}

impl From<Trouble> for String {
    fn from(trouble: Trouble) -> Self {
        trouble.to_string()
    }
}

fn printable(text: String) -> String {
    text.chars().take(200).flat_map(char::escape_debug).collect()
}
