//! The harness itself, and the library under it.

use std::{collections::BTreeSet, fs, time::Duration};

use iwarp::{Access, Buffer, Config, Error, RemoteBuffer, Result, Tap, Wait};
use iwarp_harness::{Host, Network, explore};

const LEN: usize = 20_000;

fn data() -> Vec<u8> {
    (0..LEN).map(|it| (it % 251) as u8).collect()
}

/// Writes to the server's memory and reads it back.
fn client(host: &Host) -> Result<()> {
    let connection = host.outgoing(&Config::default())?.connect(b"")?;
    let remote = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
    connection.write(1, Buffer::from(data()), remote)?;
    connection.read(2, Buffer::zeroed(LEN), remote)?;
    host.queue().wait(None)?.result?;
    assert!(host.queue().wait(Duration::from_secs(60))?.into_buffer()?[..] == data());
    connection.close()
}

/// Sleeps through it all.
fn server(host: &Host) -> Result<Buffer> {
    let accepting = host.accept(&Config::default()).unwrap()?.prepare(host.queue())?;
    let region = accepting.expose(Buffer::zeroed(LEN), Access::READ | Access::WRITE)?;
    let connection = accepting.accept(&region.remote().to_bytes())?;
    host.sleep(Duration::from_secs(5));
    drop(connection);
    Ok(region.revoke())
}

/// What the client made of each seed. Memory holds a prefix of the data, whatever happened.
fn verdicts(faults: fn(Network) -> Network) -> BTreeSet<String> {
    let mut verdicts = BTreeSet::new();
    explore(0..60, |network| {
        let (result, memory) = faults(network).run(client, server);
        if let Ok(memory) = memory {
            let good = memory.iter().zip(data()).take_while(|(a, b)| *a == b).count();
            assert!(memory[good..].iter().all(|&byte| byte == 0));
        }
        verdicts.insert(result.map_or_else(|error| error.to_string(), |()| "ok".into()));
    });
    verdicts
}

/// Gathering goes by the clock, so only a virtual one gives a count that can be relied on.
#[test]
fn streamed_posts_share_system_calls() {
    let stream = |host: &Host| -> Result<u64> {
        let connection = host.outgoing(&Config::default())?.connect(b"")?;
        let remote = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
        // One post for each completion keeps 128 in flight.
        for id in 0..1280 {
            if id >= 128 {
                host.queue().wait(None)?.result?;
            }
            connection.write(id, &[7; 64], remote)?;
        }
        Ok(connection.counters().transmits)
    };
    let transmits = Network::new(0).delay(Duration::ZERO).run(stream, server).0.unwrap();
    assert!(transmits <= 1280 / 16, "{transmits} system calls");
}

#[test]
fn splits_delays_and_a_small_window_lose_nothing() {
    assert_eq!(verdicts(|it| it), BTreeSet::from(["ok".into()]));
    assert_eq!(
        verdicts(|it| it.window(3000).mss(200).delay(Duration::ZERO)),
        BTreeSet::from(["ok".into()])
    );
}

#[test]
fn corruption_is_caught_in_both_directions() {
    let verdicts = verdicts(|it| it.corrupt_every(LEN));
    for expected in ["ok", "an FPDU has a bad CRC", "terminated by the peer: bad CRC"] {
        assert!(verdicts.iter().any(|it| it.starts_with(expected)), "{verdicts:#?}");
    }
}

#[test]
fn cuts_come_in_three_kinds() {
    let verdicts = verdicts(|it| it.cut_every(LEN));
    for expected in ["connection reset", "the peer closed", ": timed out"] {
        assert!(verdicts.iter().any(|it| it.contains(expected)), "{verdicts:#?}");
    }
}

#[test]
fn a_seed_replays_to_the_byte_and_the_nanosecond() {
    let run = |seed| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let network = Network::new(seed).corrupt_every(4 * LEN).tap(&Tap::create(&file).unwrap());
        let timed = |host: &Host| {
            let start = host.now();
            (client(host).is_ok(), host.now() - start)
        };
        let (result, _) = network.run(timed, server);
        // The packets of the pcap, without the wall-clock times in their record headers.
        let (pcap, mut packets, mut at) = (fs::read(&file).unwrap(), Vec::new(), 24);
        while let Some(record) = pcap.get(at..at + 16) {
            let len = record[8..12].try_into().unwrap();
            let len = u32::from_be_bytes(len).min(u32::from_le_bytes(len)) as usize;
            packets.push(pcap[at + 16..][..len].to_vec());
            at += 16 + len;
        }
        assert!(packets.iter().any(|it| it.windows(16).any(|it| it == b"MPA ID Rep Frame")));
        (result, packets)
    };
    for seed in 0..5 {
        assert!(run(seed) == run(seed) && run(seed).0 != run(seed + 1).0);
    }
}

#[test]
fn deadlines_go_by_the_virtual_clock() {
    let connect = |host: &Host| {
        let (start, config) =
            (host.now(), Config::default().startup_timeout(Duration::from_secs(3000)));
        let result = host.outgoing(&config).unwrap().connect(b"");
        assert!(matches!(result, Err(Error::TimedOut(Wait::Reply))));
        host.now() - start
    };
    assert_eq!(Network::new(0).run(|_| (), connect).1.as_secs(), 3000);
}

#[test]
#[should_panic = "deadlock"]
fn a_deadlock_panics() {
    let wait = |host: &Host| drop(host.queue().wait(None));
    Network::new(0).run(wait, wait);
}

#[test]
#[should_panic = "a day of virtual time"]
fn a_run_that_never_ends_panics() {
    Network::new(0)
        .run(|host| while host.queue().wait(Duration::from_secs(600)).is_err() {}, |_| ());
}

#[test]
#[should_panic = "the first cause"]
fn the_first_panic_is_the_one_reported() {
    Network::new(0)
        .run(|host| drop(host.queue().wait(None)), |_| -> () { panic!("the first cause") });
}
