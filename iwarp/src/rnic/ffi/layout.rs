//! Has the C compiler hold our declarations against the installed headers.

use std::{
    fmt::Write as _,
    io::Write as _,
    process::{Command, Stdio},
};

use super::types::{CONSTANTS, STRUCTURES};

pub(super) struct Structure {
    pub(super) name: &'static str,
    pub(super) whole: bool,
    pub(super) size: usize,
    /// The C name, offset and size of each field.
    pub(super) fields: &'static [(&'static str, usize, usize)],
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn declarations_match_the_headers() {
    let mut source = "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n".to_owned();
    let mut claim =
        |claim: String| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    for Structure { name, whole, size, fields } in STRUCTURES {
        let relation = if *whole { "==" } else { ">=" };
        claim(format!("sizeof(struct {name}) {relation} {size}"));
        for (field, offset, size) in fields.iter().filter(|it| !it.0.starts_with('_')) {
            claim(format!("offsetof(struct {name}, {field}) == {offset}"));
            claim(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    for (name, value) in CONSTANTS {
        claim(format!("{name} == {value}"));
    }
    for (name, one, other) in [
        ("ibv_send_wr", "wr.rdma.rkey", "wr.atomic.compare_add"),
        ("ibv_send_wr", "wr.rdma.remote_addr", "wr.atomic.remote_addr"),
        ("ibv_send_wr", "imm_data", "invalidate_rkey"),
        ("ibv_wc", "imm_data", "invalidated_rkey"),
    ] {
        claim(format!("offsetof(struct {name}, {one}) == offsetof(struct {name}, {other})"));
    }

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("starting cc");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
