//! What host and target say to each other, and this target's limits. All of it is little-endian.

use bytes::{Buf, BufMut};
use iwarp::{RemoteBuffer, Stag};

pub(crate) const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
/// NVMe 1.3.
pub(crate) const VERSION: u32 = 0x0001_0300;
/// The I/O queues of one controller.
pub(crate) const MAX_QUEUES: u16 = 16;
/// The entries of one queue.
pub(crate) const MAX_DEPTH: u16 = 128;
/// The data of one command.
pub(crate) const MAX_TRANSFER: u64 = 128 << 10;
/// A command, and the data that may follow it in the same Send.
pub(crate) const MAX_CAPSULE: usize = Command::LEN + 4096;
/// The opcode of all Fabrics commands, which differ in their type.
pub(crate) const FABRICS: u8 = 0x7f;

/// The private data of a host's Request.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// Zero for the admin queue.
    pub(crate) queue: u16,
    pub(crate) depth: u16,
}

/// Why a Request is rejected.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    Length = 1,
    Format = 2,
    Queue = 3,
    Depth = 4,
    NoResources = 6,
}

/// A submission queue entry.
pub(crate) struct Command([u8; Self::LEN]);

/// Where a command's data is. None is longer than [`MAX_TRANSFER`].
pub(crate) enum Data {
    /// It came with the command, or there is none.
    Here(Vec<u8>),
    /// The target Reads it from the host.
    From(RemoteBuffer),
    /// The target Writes it to the host.
    To(RemoteBuffer),
}

/// Why a command failed: the status code type, then the status code.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Status {
    InvalidOpcode = 0x001,
    InvalidField = 0x002,
    InvalidNamespace = 0x00b,
    OutOfSequence = 0x00c,
    DataLength = 0x00f,
    DescriptorType = 0x011,
    OutOfRange = 0x080,
    InvalidLogPage = 0x109,
    ConnectFormat = 0x180,
    ConnectParameters = 0x182,
    WriteFault = 0x280,
    ReadError = 0x281,
}

// The types of SGL descriptor.
const IN_CAPSULE: u8 = 0x01;
const KEYED: u8 = 0x40;
const KEYED_INVALIDATE: u8 = 0x4f;

impl Request {
    pub(crate) fn parse(private_data: &[u8]) -> Result<Self, Refusal> {
        let mut fields = private_data.get(..32).ok_or(Refusal::Length)?;
        let [format, queue, _receives, last_entry] = [(); 4].map(|()| fields.get_u16_le());
        require(format == 0, Refusal::Format)?;
        require(queue <= MAX_QUEUES, Refusal::Queue)?;
        require((1..MAX_DEPTH).contains(&last_entry), Refusal::Depth)?;
        let depth = last_entry + 1;
        Ok(Self { queue, depth })
    }

    /// The private data of the Reply, which says how many receives are posted.
    pub(crate) fn acceptance(self) -> [u8; 32] {
        let mut bytes = [0; 32];
        bytes[2..4].copy_from_slice(&self.depth.to_le_bytes());
        bytes
    }
}

impl Refusal {
    pub(crate) fn to_bytes(self) -> [u8; 4] {
        [0, 0, self as u8, 0]
    }
}

impl Command {
    const LEN: usize = 64;

    /// The command that opens a capsule, and the rest.
    pub(crate) fn parse(capsule: &[u8]) -> Option<(Self, &[u8])> {
        let (command, rest) = capsule.split_first_chunk()?;
        Some((Self(*command), rest))
    }

    pub(crate) fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub(crate) fn fabrics_type(&self) -> Option<u8> {
        (self.opcode() == FABRICS).then_some(self.0[4])
    }

    pub(crate) fn namespace(&self) -> u32 {
        self.dword(1)
    }

    /// The field that the specification calls CDW`index`.
    pub(crate) fn dword(&self, index: usize) -> u32 {
        (&self.0[4 * index..]).get_u32_le()
    }

    /// That field and the next.
    pub(crate) fn qword(&self, index: usize) -> u64 {
        (&self.0[4 * index..]).get_u64_le()
    }

    /// Follows the SGL descriptor. `rest` is what came behind the command.
    pub(crate) fn data(&self, rest: &[u8]) -> Result<Data, Status> {
        // The low bits of an opcode give the direction.
        let to_host = self.fabrics_type().unwrap_or(self.opcode()) & 1 == 0;
        match self.descriptor_type() {
            KEYED | KEYED_INVALIDATE => {
                let remote = self.remote();
                let fits = remote.offset.checked_add(remote.len).is_some();
                require(fits && remote.len <= MAX_TRANSFER, Status::DataLength)?;
                Ok(match to_host {
                    _ if remote.len == 0 => Data::Here(Vec::new()),
                    true => Data::To(remote),
                    false => Data::From(remote),
                })
            }
            IN_CAPSULE if !to_host => usize::try_from(self.qword(6))
                .ok()
                .and_then(|offset| rest.get(offset..)?.get(..self.dword(8) as usize))
                .map(|data| Data::Here(data.to_vec()))
                .ok_or(Status::DataLength),
            _ => Err(Status::DescriptorType),
        }
    }

    /// The STag that the host would like the response to invalidate.
    pub(crate) fn stag_to_invalidate(&self) -> Option<Stag> {
        (self.descriptor_type() == KEYED_INVALIDATE).then(|| self.remote().stag)
    }

    /// The completion queue entry that answers this command.
    pub(crate) fn response(&self, queue: u16, head: u16, result: Result<u64, Status>) -> [u8; 16] {
        const DO_NOT_RETRY: u16 = 0x8000;
        let mut bytes = [0; 16];
        let mut out = &mut bytes[..];
        out.put_u64_le(result.unwrap_or(0));
        out.put_u16_le(head);
        out.put_u16_le(queue);
        out.put_slice(&self.0[2..4]);
        out.put_u16_le(result.map_or_else(|status| DO_NOT_RETRY | (status as u16) << 1, |_| 0));
        bytes
    }

    fn descriptor_type(&self) -> u8 {
        self.0[39]
    }

    fn remote(&self) -> RemoteBuffer {
        let mut descriptor = &self.0[24..];
        RemoteBuffer {
            offset: descriptor.get_u64_le(),
            len: descriptor.get_uint_le(3),
            stag: Stag(descriptor.get_u32_le()),
        }
    }
}

pub(crate) fn require<E>(holds: bool, error: E) -> Result<(), E> {
    holds.then_some(()).ok_or(error)
}
