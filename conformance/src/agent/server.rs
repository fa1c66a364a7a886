//! Takes side connections, and gives each a thread.

use std::{
    io::{self, ErrorKind},
    net::{TcpListener, TcpStream},
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use iwarp_verbs_sys::Functions;

use super::{protocol::Link, session::Session};

/// The agent, with libibverbs and librdmacm loaded.
#[derive(Clone, Copy, Debug)]
pub struct Agent(&'static Functions);

impl Agent {
    /// The most side connections at once. Any more are closed as they come.
    pub const MAX_SESSIONS: usize = 256;

    /// Loads the libraries.
    pub fn load() -> io::Result<Self> {
        let missing = |why| io::Error::other(format!("loading libibverbs and librdmacm: {why}"));
        static FUNCTIONS: LazyLock<Result<Functions, String>> = LazyLock::new(Functions::load);
        FUNCTIONS.as_ref().map(Self).map_err(missing)
    }

    /// Serves the suites that come to `listener`. It returns only if that is no blocking listener.
    pub fn serve(self, listener: &TcpListener) -> io::Result<()> {
        let sessions = Arc::new(());
        loop {
            let (stream, peer) = match listener.accept() {
                Ok(accepted) => accepted,
                Err(it) if matches!(it.kind(), ErrorKind::InvalidInput | ErrorKind::WouldBlock) => {
                    return Err(it);
                }
                // Descriptors come back as sessions end.
                Err(error) => {
                    tracing::warn!(%error, "accepting a side connection");
                    thread::sleep(Duration::from_millis(100));
                    continue;
                }
            };
            if Arc::strong_count(&sessions) > Self::MAX_SESSIONS {
                tracing::warn!(%peer, "too many side connections");
                continue;
            }
            let place = sessions.clone();
            let spawned = thread::Builder::new().name("iwarp-agent".into()).spawn(move || {
                if let Err(error) = self.converse(stream) {
                    tracing::warn!(%peer, %error, "a side connection failed");
                }
                drop(place);
            });
            if let Err(error) = spawned {
                tracing::warn!(%peer, %error, "no thread for a side connection");
            }
        }
    }

    fn converse(self, stream: TcpStream) -> io::Result<()> {
        Session::new(self.0, Link::accept(stream, Duration::from_secs(30))?)?.run()
    }
}
