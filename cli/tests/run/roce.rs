//! Other people's programs that were written for InfiniBand and RoCE, and never use rdma_cm.

use std::env;

use crate::host::{ETHERNET, Host};

const ROCE: &str = "--device-type roce";

#[test]
#[ignore = "needs root and ibverbs-utils"]
fn devinfo_describes_a_roce_adapter() {
    let output = Host::new().start(&format!("{ROCE} ibv_devinfo -v")).succeed().output;
    for fact in ["InfiniBand (0)", "Ethernet", "::ffff:127.0.0.1, RoCE v2"] {
        assert!(output.contains(fact), "{fact}: {output}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_devices_files_are_there_and_no_others() {
    let script = "cd /; test -c /dev/infiniband/iwarp0
        ls /sys/class/infiniband/iwarp0/device/net/; test ! -e /dev/infiniband/iwarp01
        test ! -e /sys/class/infiniband/iwarp0/device/numa_node; test -d etc";
    let host = Host::new();
    let end = host.start(&format!("--address {ETHERNET} sh -ec '{script}'")).succeed();
    assert_eq!(end.output, "eth0\n");
}

/// A server with `-c` reports the pages in which it did not find what the client sent.
fn pingpong([server, client]: [&Host; 2], [near, far]: [&str; 2], command: &str, size: u64) {
    let line = |address| format!("--address {address} {command} -c -n 200 -s {size}");
    let mut server = server.start(&line(near));
    server.await_port(18515);
    for end in [client.start(&format!("{} {near}", line(far))).succeed(), server.succeed()] {
        let Some(stats) = end.stats.first() else { panic!("{}", end.output) };
        assert!(stats.bytes_sent.min(stats.bytes_received) > 200 * size, "{}", end.output);
        assert!(
            !end.output.contains("invalid") && !end.output.contains("iwarp["),
            "{}",
            end.output
        );
    }
}

#[test]
#[ignore = "needs root and ibverbs-utils"]
fn the_connected_pingpongs_pass_on_either_type() {
    let host = Host::new();
    for device in [ROCE, ""] {
        for program in ["rc_pingpong", "rc_pingpong -g 0 -e -N", "srq_pingpong -g 0"] {
            pingpong([&host; 2], ["127.0.0.1"; 2], &format!("{device} ibv_{program}"), 20_000);
        }
    }
}

#[test]
#[ignore = "needs root and ibverbs-utils"]
fn the_datagram_pingpong_passes() {
    let host = Host::new();
    for flags in ["", "-g 0 -e"] {
        pingpong([&host; 2], ["127.0.0.1"; 2], &format!("{ROCE} ibv_ud_pingpong {flags}"), 4096);
    }
}

#[test]
#[ignore = "needs root, nftables and ibverbs-utils"]
fn a_pingpong_passes_between_two_hosts_over_a_link_that_loses_packets() {
    let (hosts, addresses) = ([&Host::new(), &Host::new()], ["198.51.100.1", "198.51.100.2"]);
    hosts[0].link(hosts[1], "wan");
    for (host, address) in hosts.into_iter().zip(addresses) {
        host.as_root(&format!(
            "ip link set wan gso_max_segs 1 up; ip address add {address}/24 dev wan
            nft 'add table ip wan; add chain ip wan loss {{ type filter hook input priority 0; }}
            add rule ip wan loss iifname wan numgen inc mod 100 == 7 counter drop'"
        ));
    }
    pingpong(hosts, addresses, &format!("{ROCE} ibv_rc_pingpong -g 0 -e"), 20_000);
    for rules in hosts.map(|host| host.as_root("nft list ruleset")) {
        let dropped = rules.split_whitespace().skip_while(|&word| word != "packets").nth(1);
        assert!(dropped.unwrap().parse::<u32>().unwrap() >= 20, "{rules}");
    }
}

#[test]
#[ignore = "needs root and perftest"]
fn perftest_runs_without_rdma_cm() {
    let host = Host::new();
    let run = |command: &str, size: u64| {
        let common = format!("{command} -F -n 200");
        let [end, _] = host.pair(18515, &common, &format!("{common} 127.0.0.1"));
        assert!(end.bytes() > 200 * size, "{command}: {}", end.output);
    };
    for device in [ROCE, ""] {
        for operation in ["write", "read", "send"] {
            run(&format!("{device} ib_{operation}_bw -s 65536 -q 2"), 65536);
            run(&format!("{device} ib_{operation}_lat -s 1024"), 1024);
        }
        run(&format!("{device} ib_atomic_bw"), 8);
    }
    run(&format!("{ROCE} ib_send_bw -s 4096 -b --use-srq"), 4096);

    let datagrams = format!("{ROCE} ib_send_lat -c UD -e -s 1024 -F -n 200");
    let mut server = host.start(&datagrams);
    server.await_port(18515);
    assert!(host.start(&format!("{datagrams} 127.0.0.1")).succeed().bytes() > 2 * 200 * 1024);
    server.succeed();
}

#[test]
#[ignore = "needs root, and UCX from conda-forge"]
fn ucx_perftest_runs_over_rc_verbs() {
    let prefix = env::var("UCX").expect("UCX names a conda prefix");
    let host =
        Host::prepared_by(&format!("mount --bind {} /mnt", shlex::try_quote(&prefix).unwrap()));
    // This name adds ud_verbs, for setting connections up and nothing else.
    let program = format!("{ROCE} env UCX_TLS=rc_v /mnt/bin/ucx_perftest");
    for test in ["tag_lat", "tag_bw", "ucp_am_bw", "ucp_put_bw", "ucp_get"] {
        for size in [64, 1 << 18] {
            let client = format!("{program} 127.0.0.1 -t {test} -s {size} -n 100 -w 10");
            let [end, _] = host.pair(13337, &program, &client);
            assert!(end.bytes() > 100 * size, "{client}: {}", end.output);
        }
    }
}
