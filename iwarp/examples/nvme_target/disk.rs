//! The I/O commands, on a file.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::ensure;
use tracing::{debug, error};

use crate::wire::{Command, Status, require};

pub(crate) const BLOCK: u64 = 512;
/// The id of the only namespace.
pub(crate) const NAMESPACE: u32 = 1;

const FLUSH: u8 = 0x00;
const WRITE: u8 = 0x01;
const READ: u8 = 0x02;
const ALL_NAMESPACES: u32 = u32::MAX;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;

pub(crate) struct Disk {
    pub(crate) file: File,
    pub(crate) blocks: u64,
}

impl Disk {
    pub(crate) fn open(path: &Path) -> anyhow::Result<Self> {
        let mut file = File::options().read(true).write(true).open(path)?;
        // Unlike the metadata, this gives the size of a block device too.
        let blocks = file.seek(SeekFrom::End(0))? / BLOCK;
        ensure!(blocks > 0, "it is shorter than one block of {BLOCK} bytes");
        Ok(Self { file, blocks })
    }

    pub(crate) fn execute(&self, command: &Command, data: &mut [u8]) -> Result<(), Status> {
        match (command.opcode(), command.namespace()) {
            (FLUSH, NAMESPACE | ALL_NAMESPACES) => self.flush(),
            (WRITE, NAMESPACE) => {
                let written = self.file.write_all_at(data, self.locate(command, data)?);
                written.map_err(failed(Status::WriteFault))?;
                match command.dword(12) & FORCE_UNIT_ACCESS {
                    0 => Ok(()),
                    _ => self.flush(),
                }
            }
            (READ, NAMESPACE) => {
                let read = self.file.read_exact_at(data, self.locate(command, data)?);
                read.map_err(failed(Status::ReadError))
            }
            (FLUSH | WRITE | READ, _) => Err(Status::InvalidNamespace),
            _ => Err(Status::InvalidOpcode),
        }
    }

    pub(crate) fn flush(&self) -> Result<(), Status> {
        self.file.sync_data().map_err(failed(Status::WriteFault))?;
        debug!("flushed");
        Ok(())
    }

    /// The offset of the command's blocks, if they lie within the file and are as long as `data`.
    fn locate(&self, command: &Command, data: &[u8]) -> Result<u64, Status> {
        let (first, count) = (command.qword(10), u64::from(command.dword(12) as u16) + 1);
        require(count * BLOCK == data.len() as u64, Status::DataLength)?;
        let inside = first.checked_add(count).is_some_and(|end| end <= self.blocks);
        require(inside, Status::OutOfRange)?;
        Ok(first * BLOCK)
    }
}

fn failed(status: Status) -> impl Fn(io::Error) -> Status {
    move |cause| {
        error!(?status, "{cause}");
        status
    }
}
