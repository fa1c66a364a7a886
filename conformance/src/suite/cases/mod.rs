//! The table of cases: a file for each group.

mod codes;
mod ddp;
mod enhanced;
mod extensions;
mod framing;
mod prelude;
mod rdmap;
mod security;
mod shapes;
mod startup;
mod terminate;

use super::spec::Spec;

pub(super) fn all() -> Vec<Spec> {
    let groups = [
        startup::frames(),
        startup::early(),
        framing::fpdus(),
        framing::markers(),
        enhanced::depths(),
        enhanced::rtr(),
        rdmap::operations(),
        ddp::untagged(),
        ddp::tagged(),
        rdmap::errors(),
        terminate::terminates(),
        terminate::closes(),
        extensions::atomics(),
        extensions::immediates(),
        security::cases(),
    ];
    groups.into_iter().flatten().collect()
}
