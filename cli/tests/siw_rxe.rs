//! The cases that hold `iwarp run` to InfiniBand's semantics, on Linux's rxe. It shows that they ask for
//! no more than a RoCE device gives.

use std::{fs, path::Path};

use iwarp_conformance::lab::{self, Lab};

/// A device in the guest, which must be gone before another test looks for siw's.
struct Rxe<'a>(&'a Lab);

#[test]
#[ignore = "needs the siw lab"]
fn rxe_passes_the_cases_that_our_device_passes() {
    let lab = Lab::enter();
    let _rxe = Rxe::add(&lab);
    let program = lab::quote(lab.dir().join("cases").to_str().unwrap());
    for file in ["datagrams.c", "infiniband.c"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/run/c").join(file);
        let source = fs::read_to_string(&path).unwrap();
        let (common, _) = source.split_once("The rest are for our device alone").unwrap();
        let cases = common.lines().filter_map(|it| it.strip_prefix("CASE(")?.strip_suffix(") {"));
        let cases: Vec<_> = cases.collect();
        assert!(!cases.is_empty());
        let path = lab::quote(path.to_str().unwrap());
        lab.host(format!("cc -o {program} {path} -libverbs -lrdmacm")).succeed();
        for case in cases {
            lab.guest(format!("echo {case}; {program} {case}")).succeed();
        }
    }
}

impl<'a> Rxe<'a> {
    fn add(lab: &'a Lab) -> Self {
        let modules = "modprobe crc32_generic && modprobe rdma_rxe";
        lab.guest(format!("{modules} && rdma link add rxe0 type rxe netdev eth0")).succeed();
        Self(lab)
    }
}

impl Drop for Rxe<'_> {
    fn drop(&mut self) {
        self.0.guest("rdma link delete rxe0").succeed();
    }
}
