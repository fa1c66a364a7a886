//! Has the C compiler hold our declarations against the installed headers.

use std::{
    fmt::Write as _,
    io::Write as _,
    process::{Command, Stdio},
};

use crate::{cm, constants, device, objects, work};

pub(crate) struct Layout {
    pub(crate) c_type: &'static str,
    pub(crate) growth: Growth,
    pub(crate) size: usize,
    pub(crate) fields: &'static [Field],
}

pub(crate) struct Field {
    pub(crate) names: &'static [&'static str],
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

/// Where one release's structure may have more members than another's.
#[derive(Clone, Copy)]
pub(crate) enum Growth {
    None,
    End,
    Front,
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn declarations_match_the_headers() {
    let mut source = "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n".to_owned();
    let mut claim =
        |claim: String| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    let layouts = [cm::LAYOUTS, device::LAYOUTS, objects::LAYOUTS, work::LAYOUTS];
    for Layout { c_type, growth, size: whole, fields } in layouts.into_iter().flatten() {
        if let Growth::None = growth {
            claim(format!("sizeof({c_type}) == {whole}"));
        }
        for Field { names, offset, size } in *fields {
            for name in names.iter().filter(|name| !name.starts_with('_')) {
                claim(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
                claim(match growth {
                    Growth::Front => {
                        format!(
                            "sizeof({c_type}) - offsetof({c_type}, {name}) == {whole} - {offset}"
                        )
                    }
                    Growth::None | Growth::End => format!("offsetof({c_type}, {name}) == {offset}"),
                });
            }
        }
    }
    for (name, value) in constants::CONSTANTS {
        claim(format!("{name} == {value}"));
    }

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("starting cc");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
