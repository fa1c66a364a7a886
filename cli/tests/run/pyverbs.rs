//! rdma-core's own tests, as Debian ships them.

use std::{collections::BTreeMap, fs};

use crate::host::{ETHERNET, Host};

const SETUP: &str = "cp -rL /usr/share/doc/rdma-core/tests .; gunzip -r tests; chmod -R a+rX tests";

#[test]
#[ignore = "needs root and python3-pyverbs"]
fn on_the_iwarp_type_only_what_we_do_not_claim_fails_or_is_skipped() {
    judge("iwarp");
}

#[test]
#[ignore = "needs root and python3-pyverbs"]
fn on_the_roce_type_only_what_we_do_not_claim_fails_or_is_skipped() {
    judge("roce");
}

fn judge(device_type: &str) {
    let host = Host::prepared_by(SETUP);
    fs::write(host.dir().join("tests/verdicts.py"), include_str!("verdicts.py")).unwrap();
    let line = format!(
        "--quiet --device-type {device_type} --address {ETHERNET} /usr/bin/python3 tests/verdicts.py --dev iwarp0"
    );
    let output = host.start(&line).succeed().output;
    let verdicts = fs::read_to_string(host.dir().join("verdicts")).unwrap();
    let verdicts: BTreeMap<_, _> =
        verdicts.lines().filter_map(|it| it.split_once(' ')).map(|(v, n)| (n, v)).collect();
    assert!(verdicts.values().any(|&verdict| verdict == "passes"), "{output}");

    let listed = include_str!("pyverbs.expected").lines().filter(|it| !it.starts_with('#'));
    let mut expected = BTreeMap::new();
    for line in listed {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [verdict, name] => expected.insert(name, verdict),
            [verdict, name, only] if only == device_type => expected.insert(name, verdict),
            _ => None,
        };
    }
    let mut surprises = Vec::new();
    for (name, verdict) in verdicts {
        if ![verdict, "varies"].contains(&expected.remove(name).unwrap_or("passes")) {
            surprises.push(format!("{verdict} {name}"));
        }
    }
    surprises.extend(expected.keys().map(|name| format!("absent {name}")));
    assert!(surprises.is_empty(), "{}\n{output}", surprises.join("\n"));
}
