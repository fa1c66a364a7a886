//! The libraries that this binary carries, and where they are put for the loader to find.

use std::{
    env,
    fs::{self, DirBuilder, Permissions},
    io::{ErrorKind, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    process::geteuid,
};

pub(super) const SONAMES: [&str; 2] = ["libibverbs.so.1", "librdmacm.so.1"];

static CONTENTS: [&[u8]; 2] = [
    include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1")),
    include_bytes!(concat!(env!("OUT_DIR"), "/librdmacm.so.1")),
];

/// Installs them in the first cache that will do, and gives their folder.
pub(super) fn install_in_cache() -> Result<PathBuf> {
    let under = |variable, rest| {
        env::var_os(variable).map(|it| Path::new(&it).join(rest)).filter(|it| it.is_absolute())
    };
    let caches = [
        under("XDG_CACHE_HOME", "iwarp"),
        under("HOME", ".cache/iwarp"),
        under("XDG_RUNTIME_DIR", "iwarp"),
        Some(std::path::absolute(env::temp_dir())?.join(format!("iwarp-{}", geteuid().as_raw()))),
    ];
    let mut failures = Vec::new();
    for cache in caches.into_iter().flatten() {
        let private = make_private(&cache).with_context(|| cache.display().to_string());
        match private.and_then(|()| install(&cache.join(env!("LIBRARY_HASH")))) {
            Ok(folder) => return Ok(folder),
            Err(failure) => failures.push(format!("{failure:#}")),
        }
    }
    bail!("no folder can hold the library ({}): name one with --library-dir", failures.join("; "))
}

/// Makes sure that `folder` holds them, and gives it back.
pub(super) fn install(folder: &Path) -> Result<PathBuf> {
    write_files(folder).with_context(|| folder.display().to_string())?;
    Ok(folder.into())
}

fn write_files(folder: &Path) -> Result<()> {
    let is_special = |byte: &u8| byte.is_ascii_whitespace() || b":;$".contains(byte);
    ensure!(
        !folder.as_os_str().as_bytes().iter().any(is_special),
        "the loader cannot take a path with a space, a colon, a semicolon or a dollar sign"
    );
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    ensure!(!statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    for (name, contents) in SONAMES.into_iter().zip(CONTENTS) {
        let path = folder.join(name);
        if !fs::read(&path).is_ok_and(|found| found == contents) {
            // Another process may be loading the file, or writing it too.
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(contents)?;
            file.as_file().set_permissions(Permissions::from_mode(0o755))?;
            file.persist(&path)?;
        }
        match symlink(name, path.with_extension("")) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

/// Whoever can change the cache can run code as this user.
fn make_private(cache: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
    let found = fs::symlink_metadata(cache)?;
    let ours = found.is_dir() && found.uid() == geteuid().as_raw();
    ensure!(ours && found.mode() & 0o022 == 0, "it is not a folder that only this user can change");
    Ok(())
}
