//! What the kernel knows of a TCP connection.
#![allow(unsafe_code)]

use std::{net::TcpStream, os::fd::AsRawFd, time::Duration};

use iwarp_rdmap::Delivery;
use nix::libc;

/// Linux's `struct tcp_info` in words, as far as `tcpi_snd_wnd`. The C libraries declare less of it.
pub(super) struct Info([u32; 58]);

const SND_MSS: usize = 4;
const UNACKED: usize = 6;
const LAST_DATA_SENT: usize = 11;
/// Two words.
const BYTES_ACKED: usize = 30;
const NOTSENT_BYTES: usize = 36;
/// Before Linux 5.4 it is left at zero, and every window counts as shut.
const SND_WND: usize = 57;

impl Info {
    pub(super) fn of(socket: &TcpStream) -> Option<Self> {
        let mut words = [0; _];
        let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&words) as libc::socklen_t);
        let out = words.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `len` bytes, and any bytes are valid words.
        let status =
            unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len) };
        (status == 0).then_some(Self(words))
    }

    pub(super) fn delivery(&self) -> Delivery {
        let acked = [self.0[BYTES_ACKED], self.0[BYTES_ACKED + 1]].map(u32::to_ne_bytes);
        Delivery {
            acknowledged: u64::from_ne_bytes(std::array::from_fn(|at| acked[at / 4][at % 4])),
            pending: self.0[UNACKED] > 0 || self.0[NOTSENT_BYTES] > 0,
            window_shut: self.0[SND_WND] < self.0[SND_MSS],
        }
    }

    /// The time since the handshake, for a connection on which this end has sent nothing.
    pub(super) fn age(&self) -> Duration {
        Duration::from_millis(self.0[LAST_DATA_SENT].into())
    }
}
