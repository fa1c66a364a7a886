//! The NVMe host of the stock kernel uses the `nvme_target` example as a disk.

use std::fs::{self, File};
use std::path::PathBuf;
use std::rc::Rc;

use iwarp_conformance::lab::{HOST, Lab, Process, quote};

const NQN: &str = "nqn.2025-01.org.example:disk";
const MOUNT: &str = "mkdir -p /mnt/nvme && mount -t ext4 /run/disk /mnt/nvme && cd /mnt/nvme";
const UNMOUNT: &str = "cd / && umount /mnt/nvme";
const CHECKSUMS: &str = "md5sum file*";

#[test]
#[ignore = "needs the siw lab"]
fn linux_discovers_the_subsystem() {
    let rig = Rig::new();
    let _target = rig.start();
    let log = rig.nvme("discover");
    let log: Vec<_> = log.split_whitespace().collect();
    for entry in [
        ["trtype:", "rdma"],
        ["adrfam:", "ipv4"],
        ["traddr:", &HOST.to_string()],
        ["trsvcid:", &rig.port.to_string()],
        ["subnqn:", NQN],
        ["rdma_prtype:", "iwarp"],
    ] {
        assert!(log.windows(2).any(|it| it == entry), "{entry:?}: {log:?}");
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn a_filesystem_survives_a_disconnect() {
    let rig = Rig::new();
    let mut target = rig.start();
    rig.connect("--nr-io-queues 2 --nr-write-queues 2 --keep-alive-tmo 300");
    target.await_output("connected queue 4 ");
    // Direct I/O from each processor uses each queue, with data in the capsule and beyond MDTS.
    let written = rig.guest(&format!(
        "mkfs.ext4 -q /run/disk && {MOUNT} &&
         head -c 1M /dev/urandom >/run/random && cp /run/random file &&
         for cpu in 0 1; do for size in 512 4K 1M; do
           taskset -c $cpu dd if=/run/random of=file-$cpu-$size bs=$size count=4 \
             oflag=direct status=none || exit
         done; done &&
         for n in $(seq 50); do echo $RANDOM >file-$n; done &&
         sync -f . && {CHECKSUMS} && {UNMOUNT}"
    ));
    assert_eq!(written.lines().count(), 57, "{written}");
    target.await_output("flushed");
    let random = rig.guest("md5sum </run/random");
    rig.disconnect();

    // The file itself holds a sound filesystem, with the bytes that the guest made.
    let file = rig.file();
    rig.lab.host(format!("e2fsck -fn {file}")).succeed();
    for name in ["file", "file-0-1M", "file-1-1M"] {
        let sum = format!("debugfs -R 'cat {name}' {file} 2>/dev/null | md5sum");
        assert_eq!(rig.lab.host(sum).succeed(), random);
    }

    rig.lab.set_siw("peer_to_peer=1 mpa_crc_required=1");
    rig.connect("--keep-alive-tmo 300");
    let read = rig.guest(&format!("{MOUNT} && {CHECKSUMS} && {UNMOUNT}"));
    assert_eq!(read, written);
    rig.disconnect();
    let log = target.kill().output;
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
}

#[test]
#[ignore = "needs the siw lab"]
fn linux_keeps_alive_and_rides_out_a_restart() {
    let rig = Rig::new();
    let mut target = rig.start();
    rig.connect("--keep-alive-tmo 12 --reconnect-delay 1");
    rig.guest("yes before | dd of=/run/disk bs=64K count=1 iflag=fullblock oflag=direct");
    target.await_output("kept alive");
    target.kill();
    // The kernel holds this until it has reconnected.
    let read = "dd if=/run/disk bs=64K count=1 iflag=direct status=none | sed -n 9000p";
    let read = rig.lab.guest(read);
    let _target = rig.start();
    assert_eq!(read.succeed(), "before\n");
    rig.disconnect();
}

#[test]
#[ignore = "needs the siw lab"]
fn linux_tells_two_disks_apart() {
    let first = Rig::new();
    let rigs = [Rig::beside(first.lab.clone(), "nqn.2025-01.org.example:other"), first];
    let _targets = rigs.each_ref().map(Rig::start);
    let [one, other] = rigs.each_ref().map(|rig| {
        rig.connect("--keep-alive-tmo 300");
        rig.guest(&format!("echo {} | dd of=/run/disk conv=sync oflag=direct", rig.nqn));
        rig.guest("cd /sys/block/$(basename $(readlink /run/disk)) && cat device/serial uuid wwid")
    });
    assert_eq!(one.lines().zip(other.lines()).filter(|(a, b)| a != b).count(), 3, "{one}{other}");
    for rig in &rigs {
        rig.disconnect();
        assert!(fs::read(&rig.disk).unwrap().starts_with(rig.nqn.as_bytes()));
    }
}

/// An empty disk, and a guest that is ready to connect to it.
struct Rig {
    lab: Rc<Lab>,
    nqn: &'static str,
    port: u16,
    disk: PathBuf,
}

impl Rig {
    fn new() -> Self {
        Self::beside(Lab::enter().into(), NQN)
    }

    fn beside(lab: Rc<Lab>, nqn: &'static str) -> Self {
        let port = lab.port();
        let disk = lab.dir().join(format!("nvme-{port}.img"));
        File::create(&disk).unwrap().set_len(32 << 20).unwrap();
        lab.guest("modprobe --all nvme-rdma ext4").succeed();
        Self { lab, nqn, port, disk }
    }

    fn start(&self) -> Process {
        // From the top of the workspace, the features are those that the tests were built with.
        let mut target = self.lab.host(format!(
            "cd .. && exec {} run --quiet --offline --all-features --example nvme_target -- \
             --listen {HOST}:{} --nqn {} --file {} --log debug",
            quote(env!("CARGO")),
            self.port,
            self.nqn,
            self.file(),
        ));
        target.await_output("listening on");
        target
    }

    fn connect(&self, options: &str) {
        let nqn = self.nqn;
        self.nvme(&format!("connect --nqn {nqn} {options}"));
        // The kernel scans in the background, and its numbering depends on earlier tests.
        self.guest(&format!(
            "until found=$(grep -lsx {nqn} /sys/block/nvme*n1/device/subsysnqn | grep -v 'c[0-9]')
             do sleep 0.1; done
             ln -sfT /dev/$(cut -d/ -f4 <<<$found) /run/disk"
        ));
    }

    fn disconnect(&self) {
        let output = self.guest(&format!("nvme disconnect --nqn {}", self.nqn));
        assert!(output.contains("disconnected 1 controller"), "{output}");
    }

    fn nvme(&self, command: &str) -> String {
        let host = "8f7c5a52-0c1d-4e3a-9b6f-2d4e6a8c0b1e";
        self.guest(&format!(
            "nvme {command} -t rdma -a {HOST} -s {} \
             --hostid {host} --hostnqn nqn.2014-08.org.nvmexpress:uuid:{host}",
            self.port
        ))
    }

    fn guest(&self, command: &str) -> String {
        self.lab.guest(command).succeed()
    }

    fn file(&self) -> String {
        quote(&self.disk.to_string_lossy())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // Whatever a failure left behind would break the next test.
        if std::thread::panicking() {
            let tidy = format!(
                "umount -l /mnt/nvme; nvme disconnect --nqn {}; dmesg | tail -30",
                self.nqn
            );
            eprintln!("{}", self.lab.guest(tidy).wait().output);
        }
        _ = fs::remove_file(&self.disk);
    }
}
