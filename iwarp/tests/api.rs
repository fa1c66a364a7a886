//! The API suite between two TCP ends, over loopback. `siw_api.rs` runs it on a device.

#[macro_use]
mod suite;

use std::net::Ipv4Addr;

use iwarp::Backend;
use suite::{Lacks, Setup, Verdict};

macro_rules! tests {
    ($($module:ident: $($case:ident)*;)*) => {$(
        mod $module {$(
            #[test]
            fn $case() {
                crate::run(crate::suite::$module::$case);
            }
        )*}
    )*};
}

each_case!(tests);

fn run(case: fn(&Setup) -> Verdict) {
    if let Err(Lacks(capability)) =
        case(&Setup::new(Backend::Tcp, Backend::Tcp, Ipv4Addr::LOCALHOST))
    {
        panic!("TCP lacks {capability}");
    }
}
