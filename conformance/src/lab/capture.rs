//! Recording the lab's link.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};

use super::{
    addresses::{GUEST, HOST},
    process::Process,
};

/// A running `tcpdump`.
#[derive(Debug)]
#[must_use = "dropping a capture stops it"]
pub struct Capture {
    tcpdump: Process,
    port: u16,
    path: PathBuf,
}

impl Capture {
    /// Stops once all traffic so far is written, and gives the path of the pcap file.
    #[track_caller]
    pub fn finish(mut self) -> PathBuf {
        // Packets are written in order, so this one shows when tcpdump has caught up.
        UdpSocket::bind((HOST, 0))
            .and_then(|socket| socket.send_to(b"end", (GUEST, self.port)))
            .expect("marking the end of a capture");
        self.tcpdump.await_output("UDP");
        self.path
    }

    #[track_caller]
    pub(super) fn start(dir: &Path, port: u16, on_host: impl FnOnce(String) -> Process) -> Self {
        let path = dir.join(format!("{port}.pcap"));
        let mut tcpdump = on_host(format!(
            "tcpdump -i lab0 -Z root -B 131072 --immediate-mode -U -w {} --print -lnq port {port}",
            path.display()
        ));
        tcpdump.await_output("listening on");
        Self { tcpdump, port, path }
    }
}
