//! A host that does what Linux will not. `conformance/tests/siw_nvme.rs` has the real one.
//!
//! It builds commands and reads responses with numbers of its own, not with those of `wire.rs`.

use std::{fs, fs::File, net::SocketAddr, thread, time::Duration};

use bytes::{Buf, BufMut};
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, Error, Listener, Outcome, Outgoing,
    RemoteBuffer, Work,
};
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::NamedTempFile;

use crate::{controller::Subsystem, disk::Disk};

const NQN: &str = "nqn.2025-01.org.example:disk";
const HOST: &str = "nqn.2025-01.org.example:host";
const BLOCKS: u64 = 16;
const DEADLINE: Duration = Duration::from_secs(60);

#[test]
fn a_bad_request_is_rejected_with_its_status() {
    let (address, _file) = target();
    let mut format = request(0, 31);
    format[0] = 1;
    for (private_data, status) in [
        (vec![0; 31], 1),
        (format, 2),
        (request(17, 31), 3),
        (request(1, 0), 4),
        (request(1, 0xffff), 4),
    ] {
        let Err(Error::Rejected(rejection)) = Queue::open(address, &private_data) else {
            panic!("accepted {private_data:?}");
        };
        assert_eq!(rejection.reply.private_data[..], [0, 0, status, 0]);
    }
}

#[test]
fn a_queue_joins_only_an_enabled_controller_of_its_own_host() {
    let (address, _file) = target();
    let admin = Queue::new(address, 0);
    assert_eq!(admin.run(io(0x02, 0, 1), &mut [0; 512]), Err(0x0c));
    assert_eq!(admin.connect(0, 0xffff, "nqn.other", HOST, 0), Err(0x182));
    let id = admin.connect(0, 0xffff, NQN, HOST, 0).unwrap();

    let queue = Queue::new(address, 1);
    assert_eq!(queue.connect(1, id, NQN, HOST, 0), Err(0x0c));
    admin.enable();
    assert_eq!(queue.connect(1, id, NQN, "nqn.other", 0), Err(0x182));
    assert_eq!(queue.connect(1, 0, NQN, HOST, 0), Err(0x182));
    assert_eq!(queue.connect(2, id, NQN, HOST, 0), Err(0x182));
    assert_eq!(queue.connect(1, id, NQN, HOST, 0), Ok(id));
    let twin = Queue::new(address, 1);
    assert_eq!(twin.connect(1, id, NQN, HOST, 0), Err(0x0c));
}

#[test]
fn a_disk_has_the_identity_of_its_name() {
    let (address, _file) = target();
    let (admin, _queue) = associate(address);
    let identify = |kind| {
        let mut page = vec![0; 4096];
        admin.run(with(with(with([0; 64], 0, 0x06), 1, 1), 10, kind), &mut page).unwrap();
        page
    };
    // From Python's uuid.uuid5(uuid.NAMESPACE_URL, NQN).
    let uuid = 0x6f4ada829aef51b0ba42ae4f340653a6_u128;
    assert_eq!(identify(1)[4..24], format!("{uuid:032x}").as_bytes()[..20]);
    assert_eq!(identify(3)[..21], [&[3, 16, 0, 0][..], &uuid.to_be_bytes(), &[0]].concat());
}

#[test]
fn only_blocks_within_the_file_are_reached() {
    let (address, file) = target();
    let (_admin, queue) = associate(address);
    for opcode in [0x01, 0x02] {
        // The last of these is block 0 if the multiplication wraps.
        for first in [BLOCKS - 1, BLOCKS, u64::MAX, 1 << 55] {
            assert_eq!(queue.run(io(opcode, first, 2), &mut [7; 1024]), Err(0x80));
        }
        let last = io(opcode, BLOCKS - 1, 1);
        assert_eq!(queue.run(last, &mut [7; 1024]), Err(0x0f));
        assert_eq!(queue.run(last, &mut vec![7; 1 << 20]), Err(0x0f));
        assert_eq!(queue.run(with(last, 1, 2), &mut [7; 512]), Err(0x0b));
    }
    assert_eq!(queue.run(io(0x01, BLOCKS - 1, 1), &mut [9; 512]), Ok(0));
    let mut read = [1; 1024];
    assert_eq!(queue.run(io(0x02, BLOCKS - 2, 2), &mut read), Ok(0));
    let expected = [vec![0; (BLOCKS as usize - 1) * 512], vec![9; 512]].concat();
    assert!(expected.ends_with(&read));
    assert_eq!(fs::read(file).unwrap(), expected);
}

#[test]
fn data_in_a_capsule_must_lie_within_it() {
    let (address, file) = target();
    let (_admin, queue) = associate(address);
    for (offset, expected) in [(5, Err(0x0f)), (u32::MAX, Err(0x0f)), (4, Ok(0))] {
        let command = with(with(io(0x01, 0, 1), 6, offset), 8, 512);
        let capsule = [&with(command, 9, 0x01 << 24)[..], &[1; 4], &[2; 512]].concat();
        assert_eq!(queue.exchange(capsule, None), expected);
    }
    assert_eq!(fs::read(file).unwrap()[..512], [2; 512]);
}

#[test]
fn a_flush_syncs_the_file() {
    // It takes any write and fails any sync, so the status shows whether one was tried.
    let file = File::options().write(true).open("/dev/null").unwrap();
    let (admin, queue) = associate(serve(Disk { file, blocks: 1 }));
    let write = io(0x01, 0, 1);
    assert_eq!(queue.run(write, &mut [0; 512]), Ok(0));
    assert_eq!(queue.run(io(0x00, 0, 1), &mut []), Err(0x280));
    let forced = with(write, 12, 1 << 30);
    assert_eq!(queue.run(forced, &mut [0; 512]), Err(0x280));
    assert_eq!(admin.configure(1 << 14 | 1), Err(0x280));
}

#[test]
fn a_host_that_misses_its_keep_alive_is_dropped() {
    let (address, _file) = target();
    let admin = Queue::new(address, 0);
    admin.connect(0, 0xffff, NQN, HOST, 1).unwrap();
    // Sooner than the wait for a Connect command would end it.
    admin.connection.closed(DEADLINE / 2).unwrap();
}

#[test]
fn io_queues_end_with_their_admin_queue() {
    let (address, _file) = target();
    let (admin, queue) = associate(address);
    admin.connection.send(0, b"too short").unwrap();
    admin.connection.closed(DEADLINE).unwrap();
    let ended = queue.connection.closed(DEADLINE);
    assert!(matches!(ended, Err(Error::Terminated(_))), "{ended:?}");
    associate(address);
}

#[test]
fn any_command_is_answered_and_the_file_keeps_its_size() {
    let (address, file) = target();
    let (_admin, queue) = associate(address);
    let others = [NQN, "nqn.2014-08.org.nvmexpress.discovery"].map(|nqn| {
        let admin = Queue::new(address, 0);
        admin.connect(0, 0xffff, nqn, HOST, 0).unwrap();
        admin
    });
    let unconnected = Queue::new(address, 2);

    let opcode = prop::sample::select(&[0, 1, 2, 6, 8, 9, 0x0a, 0x18, 0x7f, 0xff][..]);
    let dword = || prop_oneof![4 => Just(0), 4 => 0..5_u32, 1 => Just(0x70), 1 => Just(u32::MAX), 1 => any::<u32>()];
    let dwords = [dword(), dword(), dword(), dword(), dword()];
    let len = prop::sample::select(&[0, 1, 512, 1024, 4096][..]);
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(4420),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    };
    proptest!(config, |(opcode in opcode, dwords in dwords, len in len)| {
        let mut command = with([0; 64], 0, opcode);
        for (index, value) in [1, 10, 11, 12, 13].into_iter().zip(dwords) {
            command = with(command, index, value);
        }
        others.iter().for_each(Queue::enable);
        for queue in others.iter().chain([&queue, &unconnected]) {
            // Any status will do: `run` panics if there is no response.
            _ = queue.run(command, &mut vec![0xa5; len]);
        }
        prop_assert_eq!(fs::metadata(&file).unwrap().len(), BLOCKS * 512);
    });
}

struct Queue {
    connection: Connection,
    completions: CompletionQueue,
}

impl Queue {
    fn new(address: SocketAddr, id: u16) -> Self {
        Self::open(address, &request(id, 31)).unwrap()
    }

    fn open(address: SocketAddr, private_data: &[u8]) -> iwarp::Result<Self> {
        let completions = CompletionQueue::new()?;
        let outgoing = Outgoing::new(address, &completions, &Config::default())?;
        Ok(Self { connection: outgoing.connect(private_data)?, completions })
    }

    fn connect(&self, id: u16, to: u16, nqn: &str, host: &str, timeout: u32) -> Result<u16, u16> {
        let mut data = [0; 1024];
        (&mut data[16..]).put_u16_le(to);
        (&mut data[256..]).put_slice(nqn.as_bytes());
        (&mut data[512..]).put_slice(host.as_bytes());
        let command = with(with(fabrics(0x01), 10, u32::from(id) << 16), 12, timeout);
        self.run(command, &mut data).map(|result| result as u16)
    }

    fn enable(&self) {
        self.configure(1).unwrap();
    }

    fn configure(&self, value: u32) -> Result<u64, u16> {
        self.run(with(with(fabrics(0x00), 11, 0x14), 12, value), &mut [])
    }

    /// Runs `command` with `data` exposed, and gives its result or its status.
    fn run(&self, mut command: [u8; 64], data: &mut [u8]) -> Result<u64, u16> {
        let (buffer, access) = (Buffer::from(data.to_vec()), Access::READ | Access::WRITE);
        let exposed = self.connection.expose(buffer, access).unwrap();
        let remote = exposed.remote();
        let mut descriptor = &mut command[24..];
        descriptor.put_u64_le(remote.offset);
        descriptor.put_uint_le(remote.len, 3);
        descriptor.put_u32_le(remote.stag.0);
        descriptor.put_u8(0x4f);
        let result = self.exchange(command.into(), Some(remote));
        data.copy_from_slice(&exposed.revoke());
        result
    }

    fn exchange(&self, capsule: Vec<u8>, exposed: Option<RemoteBuffer>) -> Result<u64, u16> {
        self.connection.receive(0, Buffer::zeroed(16)).unwrap();
        let send = Work::send(0, capsule).unsignalled();
        self.connection.post(send).unwrap();
        let completion = self.completions.wait(DEADLINE).unwrap();
        let Ok(Outcome::Received(received)) = completion.result else {
            panic!("no response: {completion:?}");
        };
        assert_eq!(received.invalidated, exposed.map(|remote| remote.stag));
        let mut response = completion.message().unwrap();
        match (&response[14..]).get_u16_le() >> 1 & 0x7ff {
            0 => Ok(response.get_u64_le()),
            status => Err(status),
        }
    }
}

fn target() -> (SocketAddr, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(BLOCKS * 512).unwrap();
    (serve(Disk::open(file.path()).unwrap()), file)
}

fn serve(disk: Disk) -> SocketAddr {
    let listener = Listener::bind("127.0.0.1:0", &Config::default()).unwrap();
    let address = listener.local_addr();
    thread::spawn(move || crate::serve(&listener, &Subsystem::new(NQN.into(), disk)));
    address
}

/// The admin queue and one I/O queue of a new controller.
fn associate(address: SocketAddr) -> (Queue, Queue) {
    let (admin, queue) = (Queue::new(address, 0), Queue::new(address, 1));
    let id = admin.connect(0, 0xffff, NQN, HOST, 0).unwrap();
    admin.enable();
    queue.connect(1, id, NQN, HOST, 0).unwrap();
    (admin, queue)
}

fn request(queue: u16, last_entry: u16) -> Vec<u8> {
    let mut bytes = [0, queue, 32, last_entry].map(u16::to_le_bytes).concat();
    bytes.resize(32, 0);
    bytes
}

fn fabrics(kind: u32) -> [u8; 64] {
    with(with([0; 64], 0, 0x7f), 1, kind)
}

fn io(opcode: u32, first: u64, count: u32) -> [u8; 64] {
    let mut command = with(with(with([0; 64], 0, opcode), 1, 1), 12, count - 1);
    (&mut command[40..]).put_u64_le(first);
    command
}

fn with(mut command: [u8; 64], dword: usize, value: u32) -> [u8; 64] {
    (&mut command[4 * dword..]).put_u32_le(value);
    command
}
