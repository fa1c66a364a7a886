//! The command on the offload back end, in the guest of the siw lab.

use iwarp_conformance::lab::{GUEST, HOST, Lab};

const IWARP: &str = env!("CARGO_BIN_EXE_iwarp");

#[test]
#[ignore = "needs the siw lab"]
fn an_offloaded_client_pings_stock_rping() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = lab.guest(format!("rping -s -a {GUEST} -p {port} -S 4096 -v"));
    server.await_port(port);
    let client =
        lab.guest(format!("{IWARP} ping -c -a {GUEST} -p {port} --backend rnic -C 5 -S 4096"));
    assert!(client.succeed().contains("offloaded"));
    assert!(server.succeed().contains("server ping data: rdma-ping-4: EFGH"));
}

#[test]
#[ignore = "needs the siw lab"]
fn stock_rping_pings_an_offloaded_server() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = lab.guest(format!("{IWARP} ping -s -a {GUEST} -p {port} --backend rnic"));
    server.await_port(port);
    let client = lab.guest(format!("rping -c -a {GUEST} -p {port} -C 5 -V -v")).succeed();
    assert!(client.contains("ping data: rdma-ping-4: EFGH"), "{client}");
    assert!(server.succeed().contains("offloaded"));
}

/// A change of route stands in for a missed ARP answer: either way the next hop becomes known, and
/// nothing tells the kernel's resolver.
#[test]
#[ignore = "needs the siw lab"]
fn an_offloaded_client_finds_a_next_hop_that_came_unannounced() {
    let (lab, server, nobody) = (Lab::enter(), "192.0.2.3", "192.0.2.99");
    let port = lab.port();
    lab.host(format!("ip address add {server}/32 dev lab0")).succeed();
    let mut serving = lab.host(format!("{IWARP} ping -s -a {server} -p {port}"));
    serving.await_port(port);
    // News of any neighbour would wake the resolver, so the host's entry is fixed meanwhile.
    let output = lab.guest(format!(
        "set -- $(ip neigh show {HOST}); ip neigh replace $1 dev $3 lladdr $5 nud permanent
        trap 'ip neigh delete {HOST} dev eth0' EXIT
        ip route replace {server} via {nobody}
        {IWARP} ping -c -a {server} -p {port} --backend rnic -C 1 &
        until ip neigh show {nobody} | grep -q .; do sleep 0.1; done
        ip route replace {server} via {HOST}
        wait $!"
    ));
    assert!(output.succeed().contains("offloaded"));
    serving.succeed();
}

#[test]
#[ignore = "needs the siw lab"]
fn auto_offloads_only_when_allowed() {
    let lab = Lab::enter();
    let ping = |options| lab.guest(format!("{IWARP} ping -a {GUEST} -C 1 {options}")).succeed();
    assert!(ping("").contains("CRC on"));
    assert!(
        ping("--software-devices")
            .contains("offloaded because the route is on the iWARP device siw0")
    );
}

#[test]
#[ignore = "needs the siw lab"]
fn perf_runs_every_operation_offloaded() {
    let runs = ["write", "read", "send"].map(|op| {
        format!("{IWARP} perf -a {GUEST} --backend rnic --op {op} --size 4K --seconds 0.05 --json")
    });
    let output =
        Lab::enter().guest(format!("{} && {} --latency", runs.join(" && "), runs[2])).succeed();
    assert_eq!(
        (output.matches("ops_per_second").count(), output.matches("latency_p50").count()),
        (3, 1)
    );
}

#[test]
#[ignore = "needs the siw lab"]
fn devices_lists_siw() {
    let output = Lab::enter().guest(format!("{IWARP} devices")).succeed();
    for text in
        ["siw0 (software iWARP)", &GUEST.to_string(), "IRD 128", "no: siw0 is a software device"]
    {
        assert!(output.contains(text), "{output}");
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn errors_say_what_to_do() {
    let lab = Lab::enter();
    let fails = |command: String, advice: &str| {
        let exit = lab.guest(command).wait();
        assert!(exit.code == 1 && exit.output.contains(advice), "{}", exit.output);
    };
    let perf = format!("{IWARP} perf -a {GUEST} --op read --size 1M --seconds 0.05");
    fails(
        format!("ulimit -l 64; setpriv --bounding-set -ipc_lock {perf} --backend rnic"),
        "limit of 64 KiB (raise it with `ulimit -l`",
    );

    let hide = |path: &str, with: &str, command: &str| {
        format!("unshare -m sh -c 'mount --bind {with} {path} && {command}'")
    };
    let library = "/usr/lib/x86_64-linux-gnu/librdmacm.so.1";
    fails(hide(library, "/dev/null", &format!("{perf} --backend rnic")), "install rdma-core");
    lab.guest(hide(library, "/dev/null", &format!("{perf} --software-devices"))).succeed();
    fails(
        hide("/sys/class/infiniband", "/mnt", &format!("{perf} --backend rnic")),
        "no iWARP device",
    );
}
