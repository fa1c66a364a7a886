//! Keeps every baseline on the congestion control that our own sockets use.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use socket2::{Domain, Socket, Type};

/// What the library sets on loopback. Elsewhere it leaves the default.
const ON_LOOPBACK: &str = "reno";

/// The default of the calling thread's network namespace.
const DEFAULT: &str = "/proc/sys/net/ipv4/tcp_congestion_control";

/// Connects a plain socket, with the congestion control that the library would give it.
pub(crate) fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = open(address)?;
    socket.connect(&address.into())?;
    Ok(socket.into())
}

/// Likewise listens, and gives the address that was bound.
pub(crate) fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let socket = open(address)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    let listener = TcpListener::from(socket);
    let address = listener.local_addr()?;
    Ok((listener, address))
}

/// Fails unless a program that sets nothing gets our congestion control at `server`.
pub(crate) fn check_default(server: IpAddr) -> Result<()> {
    let default = fs::read_to_string(DEFAULT)?;
    ensure!(
        !server.is_loopback() || default.trim() == ON_LOOPBACK,
        "other programs would use {} where we use {ON_LOOPBACK}",
        default.trim()
    );
    Ok(())
}

/// Runs `job` where loopback has our congestion control by default: here if it does, and otherwise
/// in a new network namespace, which the threads and programs that `job` starts inherit.
pub(crate) fn with_equal_default(job: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let Err(unequal) = check_default(Ipv4Addr::LOCALHOST.into()) else {
        return job();
    };
    let advice = format!(
        "{unequal}: run this group as root, so that it can have a network namespace of its own, or \
         set net.ipv4.tcp_congestion_control={ON_LOOPBACK}"
    );
    let run = || isolate(ON_LOOPBACK).context(advice).and_then(|()| job());
    thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|it| std::panic::resume_unwind(it))
}

/// Moves this thread to a new network namespace, with only loopback and with this default.
fn isolate(default: &str) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    fs::write(DEFAULT, default)?;
    let status = Command::new("ip").args(["link", "set", "lo", "up"]).status();
    ensure!(status.context("running ip")?.success(), "loopback did not come up");
    Ok(())
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.ip().is_loopback() {
        socket.set_tcp_congestion(ON_LOOPBACK.as_bytes())?;
    }
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use iwarp::{Config, Listener};

    use super::*;

    const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    #[test]
    #[ignore = "needs root, and a kernel whose default is not Reno"]
    fn every_baseline_gets_what_the_library_uses() {
        // The thread of this test, and so the namespace, is its own.
        isolate(&fs::read_to_string(DEFAULT).unwrap()).unwrap();
        let ours = Listener::bind(ANY_PORT, &Config::default()).unwrap();
        let ours = in_use(ours.local_addr());
        let foreign = || {
            let listener = TcpListener::bind(ANY_PORT).unwrap();
            in_use(listener.local_addr().unwrap())
        };
        assert_ne!(foreign(), ours);
        let refusal = check_default(ANY_PORT.ip()).unwrap_err().to_string();
        assert_eq!(refusal, format!("other programs would use {} where we use {ours}", foreign()));

        let (_bare, address) = listen(ANY_PORT).unwrap();
        assert_eq!(in_use(address), ours);
        with_equal_default(|| {
            assert_eq!(foreign(), ours);
            check_default(ANY_PORT.ip())
        })
        .unwrap();
    }

    /// The congestion control of the socket that listens at `address`, as the kernel tells it.
    fn in_use(address: SocketAddr) -> String {
        let output = Command::new("ss").args(["-Htli", "src", &address.to_string()]).output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        let available = fs::read_to_string("/proc/sys/net/ipv4/tcp_available_congestion_control");
        let available = available.unwrap();
        let is_one = |word: &&str| available.split_whitespace().any(|name| name == *word);
        text.split_whitespace().find(is_one).expect(&text).to_owned()
    }
}
