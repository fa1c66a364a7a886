//! Turns `symbols.txt` into the linker scripts that give our functions rdma-core's names and versions.

use std::{env, fmt::Write, fs, io, ops::RangeInclusive, path::PathBuf};

/// Providers that programs link directly, such as libmlx5, import from the one of their release.
const PRIVATE_NODES: RangeInclusive<u32> = 17..=127;

fn main() -> io::Result<()> {
    let mut nodes: Vec<(&str, Vec<&str>)> = Vec::new();
    let mut aliases = String::new();
    let mut alias = |name: &str, target: &str| _ = writeln!(aliases, "{name} = iwarp_{target};");
    for line in include_str!("symbols.txt").lines().filter(|line| !line.starts_with('#')) {
        let mut words = line.split_whitespace();
        match (words.next(), nodes.last_mut()) {
            (Some(node), _) if node.starts_with('[') => {
                nodes.push((node.trim_matches(['[', ']']), Vec::new()));
            }
            (Some(kind), Some((_, names))) => words.for_each(|name| {
                alias(name, &if kind == "own" { name.into() } else { format!("stub_{kind}") });
                names.push(name);
            }),
            _ => {}
        }
    }

    let (mut verbs, mut cm) = (String::new(), String::new());
    // A name that has no version satisfies an import from any node, so the private ones and the C
    // library's get none.
    for (node, names) in nodes.iter().filter(|(node, _)| !matches!(*node, "private" | "libc")) {
        _ = writeln!(verbs, "{node} {{ global: {}; }};", names.join("; "));
        if node.starts_with("RDMACM") {
            _ = writeln!(cm, "{node} {{}};");
        }
    }
    // By pattern, since `local: *` would hide the private names too.
    verbs += "IWARP_LOCAL { local: iwarp_*; _ZN*; _R*; __rust*; rust_*; };\n";
    for number in PRIVATE_NODES {
        _ = writeln!(verbs, "IBVERBS_PRIVATE_{number} {{}};");
        alias(&format!("verbs_register_driver_{number}"), "stub_zero");
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("aliases.ld"), aliases)?;
    fs::write(out.join("libibverbs.map"), verbs)?;
    fs::write(out.join("librdmacm.map"), cm)?;
    println!("cargo::metadata=scripts={}", out.display());
    println!("cargo::metadata=source={}", env::var("CARGO_MANIFEST_DIR").expect("cargo sets it"));
    println!("cargo::rerun-if-changed=symbols.txt");
    Ok(())
}
