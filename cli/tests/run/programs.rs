//! Other people's programs, as their distributors built them.

use std::{collections::BTreeSet, env, process::Command};

use crate::host::{ETHERNET, Host};

fn rping(host: &Host, program: &str, [server, client]: [&str; 2], address: &str, flags: &str) {
    let common = format!("{program} -a {address} -C 10 -V -S 40000 {flags}");
    let [end, _] =
        host.pair(7174, &format!("{server} {common} -s"), &format!("{client} {common} -c -v"));
    // It prints a round's data only after checking it.
    assert_eq!(end.output.matches("ping data: rdma-ping-").count(), 10);
    assert!(end.bytes() > 2 * 10 * 40_000);
}

/// A folder with conda-forge's rdma-core, mounted where any user can read it.
fn host_with_newest_rdma_core() -> Host {
    let prefix = env::var("NEWEST_RDMA_CORE").expect("NEWEST_RDMA_CORE names a conda prefix");
    Host::prepared_by(&format!("mount --bind {} /mnt", shlex::try_quote(&prefix).unwrap()))
}

#[test]
#[ignore = "needs root and ibverbs-utils"]
fn devinfo_describes_the_device() {
    let output =
        Host::new().start(&format!("--address {ETHERNET} ibv_devinfo -v")).succeed().output;
    for fact in ["iwarp0", "iWARP (1)", "PORT_ACTIVE", "Ethernet", "ffff:c000:0201"] {
        assert!(output.contains(fact), "{fact}: {output}");
    }
}

#[test]
#[ignore = "needs root and rdmacm-utils"]
fn rping_passes_in_each_family_and_with_its_own_queue_pair() {
    let host = Host::new();
    for (address, flags) in [("127.0.0.1", ""), ("::1", ""), (ETHERNET, "-q")] {
        rping(&host, "rping", ["", ""], address, flags);
    }
}

#[test]
#[ignore = "needs root and rdmacm-utils"]
fn rping_passes_with_each_connection_option_and_the_capture_shows_it() {
    let host = Host::new();
    let cases = [
        ("--markers", "markers"),
        ("--no-crc", "Request, revision 2, IRD"),
        ("--mpa-rev 1", "revision 1"),
        ("--rtr write --policy strict", "RTR [write]"),
        ("--rtr none --policy early", "IRD 1, ORD 1\n"),
    ];
    for (options, shown) in cases {
        rping(&host, "rping", [options, &format!("{options} --pcap client.pcap")], "127.0.0.1", "");
        let mut decode = Command::new(env!("CARGO_BIN_EXE_iwarp"));
        let decoded = decode.arg("decode").arg(host.dir().join("client.pcap")).output().unwrap();
        let report = String::from_utf8(decoded.stdout).unwrap();
        assert!(decoded.status.success() && report.contains(shown), "{options}: {report}");
    }
}

#[test]
#[ignore = "needs root and rdmacm-utils"]
fn a_wildcard_listens_on_the_devices_address_alone() {
    let host = Host::new();
    let mut server = host.start("rping -s -a 0.0.0.0");
    server.await_port(7174);
    let refused = host.start(&format!("rping -c -a {ETHERNET} -C 1")).wait();
    assert!(
        !refused.status.success() && refused.output.contains("Connection refused"),
        "{}",
        refused.output
    );
    drop(server);
    let client = format!("rping -c -a {ETHERNET} -C 1");
    host.pair(7174, &format!("--address {ETHERNET} rping -s -a 0.0.0.0"), &client);
}

#[test]
#[ignore = "needs root, and NEWEST_RDMA_CORE from conda-forge"]
fn the_newest_rdma_core_runs() {
    let host = host_with_newest_rdma_core();
    rping(&host, "/mnt/bin/rping", ["", ""], "127.0.0.1", "");
    assert!(host.start("/mnt/bin/ibv_devinfo -v").succeed().output.contains("iwarp0"));
}

#[test]
#[ignore = "needs root, binutils, and NEWEST_RDMA_CORE from conda-forge"]
fn every_name_of_the_newest_rdma_core_is_exported_in_its_version() {
    let host = host_with_newest_rdma_core();
    let exports = |files: &str| -> BTreeSet<String> {
        let output = host.start(&format!("sh -c 'nm -D --defined-only {files}'")).succeed().output;
        let names = output.lines().filter_map(|line| line.split(' ').nth(2));
        let defaults = names.filter(|name| name.contains("@@") || !name.contains('@'));
        defaults.map(|name| name.split("@@IBVERBS_PRIVATE").next().unwrap().into()).collect()
    };
    let ours = exports("${LD_PRELOAD%%:*}");
    let theirs = exports("/mnt/lib/libibverbs.so.1 /mnt/lib/librdmacm.so.1");
    assert!(theirs.len() > 250);
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0]);
    assert!(ours.iter().all(|name| !name.starts_with("iwarp_") && !name.contains("rust")));
}

#[test]
#[ignore = "needs root and rdmacm-utils"]
fn the_examples_of_rdma_cm_pass() {
    let host = Host::new();
    for flags in ["", "-m"] {
        let common = format!("ucmatose -c 4 -C 20 -S 3000 {flags}");
        let [end, _] =
            host.pair(7471, &format!("{common} -b 127.0.0.1"), &format!("{common} -s 127.0.0.1"));
        assert!(end.bytes() > 2 * 4 * 20 * 3000);
    }
    let [end, _] = host.pair(7471, "rdma_server", "rdma_client");
    assert!(end.output.contains("end 0"), "{}", end.output);

    // This server never exits.
    let mut server = host.start("cmtime -b 127.0.0.1 -c 100");
    server.await_port(7471);
    let end = host.start("cmtime -s 127.0.0.1 -c 100").succeed();
    assert_eq!(end.stats[0].connections, 100, "{}", end.output);
}

#[test]
#[ignore = "needs root and perftest"]
fn perftest_measures_bandwidth() {
    for operation in ["write", "read", "send"] {
        for flags in ["", "-q 4", "-b"] {
            perftest(&format!("ib_{operation}_bw -s 65536 {flags}"), 65536);
        }
    }
    perftest("ib_write_bw -s 64 -l 10 -Q 10 -I 64", 64);
    perftest("ib_send_bw -s 4096 --use-srq", 4096);
    perftest("ib_atomic_bw", 8);
    perftest("ib_atomic_bw -A CMP_AND_SWAP -q 2", 8);
}

#[test]
#[ignore = "needs root and perftest"]
fn perftest_measures_latency() {
    for operation in ["write", "read", "send"] {
        perftest(&format!("ib_{operation}_lat -s 1024"), 1024);
    }
    perftest("ib_atomic_lat", 8);
}

#[test]
#[ignore = "needs root and perftest"]
fn perftest_sleeps_on_events() {
    for program in ["ib_send_lat", "ib_read_lat", "ib_read_bw"] {
        perftest(&format!("{program} -e -s 4096"), 4096);
    }
    // On iWARP it may sleep while it waits for credits, which come as Writes and raise no event.
    perftest("--device-type roce ib_send_bw -e -s 4096", 4096);
}

fn perftest(command: &str, size: u64) {
    let common = format!("{command} -R -F -n 200");
    let [end, _] = Host::new().pair(18515, &common, &format!("{common} 127.0.0.1"));
    assert!(end.bytes() > 200 * size, "{command}: {}", end.output);
}

/// libfabric passes over an address on loopback.
#[test]
#[ignore = "needs root and libfabric-bin"]
fn fi_pingpong_checks_its_data() {
    for endpoint in ["-p verbs -e msg", "-p 'verbs;ofi_rxm' -e rdm"] {
        for size in [64, 1 << 18] {
            let common = format!("fi_pingpong {endpoint} -c -I 10 -S {size}");
            let [end, _] = Host::new().pair(47592, &common, &format!("{common} {ETHERNET}"));
            assert!(end.bytes() > 2 * 10 * size, "{common}: {}", end.output);
        }
    }
}
