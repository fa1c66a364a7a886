//! Memory that is exposed through a device: one registration for each region, of just its range.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_long},
    io,
    ptr::NonNull,
};

use iwarp_engine::{
    Io,
    rdmap::{
        ddp::{self, Access, AccessError, Stag},
        wire::Address,
    },
};
use rustc_hash::FxHashMap;

use crate::{
    domain::Domain,
    driver::Driver,
    error::{Error, Result, require},
    ffi::*,
    verbs::Mr,
};

#[derive(Default)]
pub(crate) struct Regions(FxHashMap<Stag, Entry>);

struct Entry {
    /// Absent once the connection is over.
    registration: Option<Mr>,
    /// What an empty region registers, since a registration cannot be empty.
    _filler: Option<Vec<u8>>,
    /// Its tagged offset and its length.
    range: (u64, usize),
    access: Access,
}

const MEMBARRIER_CMD_QUERY: c_int = 0;
const MEMBARRIER_CMD_GLOBAL: c_int = 1;

impl Regions {
    /// # Safety
    ///
    /// The memory must stay, and be lent to nobody, until it is revoked.
    pub(crate) unsafe fn expose(
        &mut self,
        bytes: NonNull<[u8]>,
        access: Access,
        domain: &Domain,
    ) -> Result<Address> {
        let len = bytes.len();
        let mut filler = (len == 0).then(|| vec![0]);
        let bytes = filler.as_deref_mut().map_or(bytes, NonNull::from);
        let rights = flag(access.contains(Access::READ), IBV_ACCESS_REMOTE_READ)
            | flag(access.contains(Access::WRITE), IBV_ACCESS_REMOTE_WRITE)
            | flag(access.contains(Access::ATOMIC), IBV_ACCESS_REMOTE_ATOMIC)
            | flag(is_writable(access), IBV_ACCESS_LOCAL_WRITE);
        let atomics = domain.pd.device.features.atomics || !access.contains(Access::ATOMIC);
        require(atomics, "atomics")?;
        check_revocable(domain.pd.device.driver, access)?;
        // SAFETY: the caller's promise.
        let registration = unsafe { domain.pd.register(bytes, rights) }?;
        let remote = Address { stag: Stag(registration.rkey), offset: bytes.addr().get() as u64 };
        let range = (remote.offset, len);
        self.0.insert(
            remote.stag,
            Entry { registration: Some(registration), _filler: filler, range, access },
        );
        Ok(remote)
    }

    /// Ends the device's access to a region, by the time that the queue pair is unlocked. `driver` is
    /// that of a connection whose peer may be using it.
    pub(crate) fn revoke(&mut self, stag: Stag, driver: Option<Driver>, io: &mut Io<'_>) {
        let Some(mut entry) = self.0.remove(&stag) else { return };
        entry.registration = None;
        if driver.is_some_and(|driver| outlasts_deregistration(driver, entry.access)) {
            // It takes milliseconds, for which the shard's thread must not wait.
            io.defer(await_softirqs);
        }
    }

    /// Where a Read of `len` bytes into an exposed region goes.
    #[inline]
    pub(crate) fn sink(&self, sink: Address, len: u32) -> Result<ibv_sge, AccessError> {
        let entry = self.0.get(&sink.stag).ok_or(AccessError::InvalidStag)?;
        let lkey = entry.registration.as_ref().ok_or(AccessError::InvalidStag)?.lkey;
        if !entry.access.contains(Access::WRITE) {
            return Err(AccessError::Rights);
        }
        ddp::locate(entry.range, sink.offset, len as usize)?;
        Ok(ibv_sge { addr: sink.offset, length: len, lkey })
    }

    /// Ends the device's access to every region. They stay until they are revoked.
    pub(crate) fn deregister(&mut self) {
        self.0.values_mut().for_each(|entry| entry.registration = None);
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
