//! Builds the libibverbs and librdmacm that `iwarp run` carries.
//!
//! Stable Cargo cannot hand one package's shared library to another. So a second cargo builds
//! iwarp-verbs as a static library, and `cc` links that with its version scripts.

use std::{
    env, fs,
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

const PACKAGE: &str = r#"
[package]
name = "carrier"
edition = "2024"

[lib]
path = "lib.rs"
crate-type = ["staticlib"]

[workspace]

[profile.dev]
debug = false
package.crc-fast.opt-level = 3

[profile.release]
lto = true
codegen-units = 1

[dependencies]
"#;

fn main() -> Result<()> {
    let (out, scripts) = (path("OUT_DIR")?, path("DEP_IWARP_VERBS_SCRIPTS")?);
    let release = env::var("PROFILE")? == "release";
    let archive = compile(release)?;

    let link = |name: &str| -> Result<Command> {
        let mut cc = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()));
        cc.current_dir(&out).args(["-shared", "-o", &format!("{name}.so.1")]);
        cc.arg(format!("-Wl,-soname,{name}.so.1"));
        cc.args(["-Xlinker", "--version-script", "-Xlinker"])
            .arg(scripts.join(format!("{name}.map")));
        cc.args(release.then_some("-Wl,--strip-debug"));
        Ok(cc)
    };
    // Our threads run its code, so it must outlast a dlclose.
    run(link("libibverbs")?
        .args(["-Wl,-z,nodelete,-z,relro,-z,now,--gc-sections"])
        .args([&scripts.join("aliases.ld"), &archive])
        .args(["-pthread", "-ldl", "-lm"]))?;
    // The second soname holds no code. Without it, a dlopen of that name would find the real one.
    run(link("librdmacm")?.args(["-Wl,--no-as-needed", "./libibverbs.so.1"]))?;

    let mut hasher = DefaultHasher::new();
    for name in ["libibverbs.so.1", "librdmacm.so.1"] {
        hasher.write(&fs::read(out.join(name))?);
    }
    println!("cargo::rustc-env=LIBRARY_HASH={:016x}", hasher.finish());
    Ok(())
}

/// Builds the static library, and gives its path.
fn compile(release: bool) -> Result<PathBuf> {
    // Builds, checks, clippy and rustdoc each run this script, and all share one compilation.
    let folder = scratch::path("iwarp-verbs");
    let (manifest, lock) = (folder.join("Cargo.toml"), folder.join("Cargo.lock"));
    let source = env::var("DEP_IWARP_VERBS_SOURCE")?;
    fs::write(&manifest, format!("{PACKAGE}iwarp-verbs.path = {source:?}\n"))?;
    if !folder.join("lib.rs").exists() {
        fs::write(folder.join("lib.rs"), "extern crate iwarp_verbs;\n")?;
    }

    let target = env::var("TARGET")?;
    let cargo = |command: &str| -> Result<Command> {
        let mut cargo = Command::new(path("CARGO")?);
        cargo.args([command, "--offline", "--target", &target, "--manifest-path"]).arg(&manifest);
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").stdout(Stdio::null());
        cargo.env("CARGO_TARGET_DIR", &folder).env("CARGO_BUILD_BUILD_DIR", &folder);
        Ok(cargo)
    };
    // Take the locked versions, unless the first cargo chose others: `cargo install` does by default.
    let locks = path("CARGO_MANIFEST_DIR")?;
    if let Some(locked) = locks.ancestors().map(|it| it.join("Cargo.lock")).find(|it| it.exists()) {
        println!("cargo::rerun-if-changed={}", locked.display());
        fs::write(&lock, fs::read(locked)?)?;
        if !cargo("fetch")?.output()?.status.success() {
            fs::remove_file(&lock)?;
        }
    }
    run(cargo("build")?.args(release.then_some("--release")))?;

    let built = folder.join(&target).join(if release { "release" } else { "debug" });
    watch_sources(&built.join("libcarrier.d"))?;
    Ok(built.join("libcarrier.a"))
}

/// Has this script run again when a file changes that the Makefile rule at `rule` depends on.
fn watch_sources(rule: &Path) -> Result<()> {
    let rule = fs::read_to_string(rule)?.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1).filter(|it| !it.ends_with("iwarp-verbs/lib.rs")) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    Ok(())
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("starting {command:?}"))?;
    ensure!(status.success(), "{command:?} failed");
    Ok(())
}

fn path(variable: &str) -> Result<PathBuf> {
    Ok(env::var_os(variable).with_context(|| format!("{variable} is not set"))?.into())
}
