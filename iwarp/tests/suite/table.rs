//! The whole suite in one process, for places where starting one is slow or needs setting up.

use std::{collections::BTreeSet, net::Ipv4Addr, panic, time::Instant};

use iwarp::Backend;

use crate::suite::{self, Lacks, Setup, Verdict};

macro_rules! table {
    ($($module:ident: $($case:ident)*;)*) => {
        const CASES: &[(&str, fn(&Setup) -> Verdict)] = &[$($((stringify!($case), suite::$module::$case),)*)*];
    };
}

each_case!(table);

/// Every case must pass, but for those that need a capability in `lacking`.
pub(crate) fn run(a: Backend, b: Backend, address: Ipv4Addr, lacking: &[&str]) {
    let (setup, mut lacked, mut failed) = (Setup::new(a, b, address), BTreeSet::new(), Vec::new());
    for &(name, case) in CASES {
        let start = Instant::now();
        match panic::catch_unwind(panic::AssertUnwindSafe(|| case(&setup))) {
            Ok(Ok(())) => println!("{a} to {b}: passed {name} in {:.0?}", start.elapsed()),
            Ok(Err(Lacks(capability))) => {
                println!("{a} to {b}: skipped {name}, for want of {capability}");
                lacked.insert(capability);
            }
            Err(_) => failed.push(name),
        }
    }
    assert_eq!(failed, [""; 0]);
    assert_eq!(lacked, lacking.iter().copied().collect());
}
