//! Memory that is exposed through a device: one registration for each region, of just its range.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_long},
    io,
};

use iwarp_engine::rdmap::{
    ddp::{self, AccessError},
    wire::Address,
};
use rustc_hash::FxHashMap;

use super::{
    domain::Domain,
    driver::Driver,
    ffi::*,
    sends::{flag, require},
    verbs::Mr,
};
use crate::{Access, Buffer, Error, RemoteBuffer, Result, Stag, memory::Range};

#[derive(Default)]
pub(super) struct Regions(FxHashMap<Stag, Entry>);

struct Entry {
    /// Absent once the connection is over.
    registration: Option<Mr>,
    /// What an empty region registers, since a registration cannot be empty.
    _filler: Option<Buffer>,
    range: Range,
    remote: RemoteBuffer,
    access: Access,
}

const MEMBARRIER_CMD_QUERY: c_int = 0;
const MEMBARRIER_CMD_GLOBAL: c_int = 1;

impl Regions {
    /// # Safety
    ///
    /// The memory must stay, and be lent to nobody, until it is revoked.
    pub(super) unsafe fn expose(
        &mut self,
        range: Range,
        access: Access,
        domain: &Domain,
    ) -> Result<RemoteBuffer> {
        let len = range.bytes.len();
        let filler = (len == 0).then(|| Buffer::zeroed(1));
        let bytes = filler.as_ref().map_or(range.bytes, |it| it.span().bytes());
        let rights = flag(access.contains(Access::READ), IBV_ACCESS_REMOTE_READ)
            | flag(access.contains(Access::WRITE), IBV_ACCESS_REMOTE_WRITE)
            | flag(access.contains(Access::ATOMIC), IBV_ACCESS_REMOTE_ATOMIC)
            | flag(is_writable(access), IBV_ACCESS_LOCAL_WRITE);
        let atomics = domain.pd.device.capabilities.atomics || !access.contains(Access::ATOMIC);
        require(atomics, "atomics")?;
        check_revocable(domain.pd.device.driver, access)?;
        // SAFETY: the caller's promise.
        let registration = unsafe { domain.register(bytes, rights) }?;
        let remote = RemoteBuffer {
            stag: Stag(registration.rkey),
            offset: bytes.addr().get() as u64,
            len: len as u64,
        };
        let entry =
            Entry { registration: Some(registration), _filler: filler, range, remote, access };
        self.0.insert(remote.stag, entry);
        Ok(remote)
    }

    /// Ends the device's access to a region.
    pub(super) fn revoke(&mut self, stag: Stag, driver: Option<Driver>) {
        let Some(mut entry) = self.0.remove(&stag) else { return };
        entry.registration = None;
        if driver.is_some_and(|driver| outlasts_deregistration(driver, entry.access)) {
            await_softirqs();
        }
    }

    /// Where a Read of `len` bytes into an exposed region goes.
    #[inline]
    pub(super) fn sink(&self, sink: Address, len: u32) -> Result<ibv_sge, AccessError> {
        let entry = self.0.get(&sink.stag).ok_or(AccessError::InvalidStag)?;
        let lkey = entry.registration.as_ref().ok_or(AccessError::InvalidStag)?.lkey;
        if !entry.access.contains(Access::WRITE) {
            return Err(AccessError::Rights);
        }
        ddp::locate((entry.remote.offset, entry.remote.len as usize), sink.offset, len as usize)?;
        Ok(ibv_sge { addr: sink.offset, length: len, lkey })
    }

    /// Ends the device's access to every region. They stay until they are revoked.
    pub(super) fn deregister(&mut self) {
        self.0.values_mut().for_each(|entry| entry.registration = None);
    }

    pub(super) fn drain(&mut self) -> Vec<(RemoteBuffer, Range, Access)> {
        self.deregister();
        self.0.drain().map(|(_, it)| (it.remote, it.range, it.access)).collect()
    }
}

fn is_writable(access: Access) -> bool {
    access.intersects(Access::WRITE | Access::ATOMIC)
}

/// Deregistering on siw does not wait for a copy that has passed its check.
fn outlasts_deregistration(driver: Driver, access: Access) -> bool {
    driver == Driver::Siw && is_writable(access)
}

/// Refuses to expose what could not be taken back safely.
fn check_revocable(driver: Driver, access: Access) -> Result<()> {
    if !outlasts_deregistration(driver, access) {
        return Ok(());
    }
    let cause = match membarrier(MEMBARRIER_CMD_QUERY) {
        Ok(commands) if commands & c_long::from(MEMBARRIER_CMD_GLOBAL) != 0 => return Ok(()),
        Ok(_) => io::ErrorKind::Unsupported.into(),
        Err(cause) => cause,
    };
    Err(Error::io(
        "exposing writable memory on siw, which needs membarrier (nohz_full or seccomp can bar it)",
        cause,
    ))
}

/// siw copies with preemption off, so an RCU grace period, which this call waits for, outlasts any
/// copy that is under way.
fn await_softirqs() {
    // Only a seccomp filter that came after the exposure, or is on this thread alone, can fail it.
    if let Err(error) = membarrier(MEMBARRIER_CMD_GLOBAL) {
        eprintln!(
            "iwarp: siw may still be writing revoked memory, since membarrier failed: {error}"
        );
        std::process::abort();
    }
}

fn membarrier(command: c_int) -> io::Result<c_long> {
    // SAFETY: it takes no pointer.
    let result = unsafe { nix::libc::syscall(nix::libc::SYS_membarrier, command, 0, 0) };
    Ok(nix::errno::Errno::result(result)?)
}
