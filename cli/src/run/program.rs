//! Finding a program, and telling whether the loader would give it our library.

use std::{
    ffi::OsStr,
    fmt,
    fs::File,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    process::ExitCode,
};

use elf::{ElfStream, abi::PT_INTERP, endian::AnyEndian};
use rustix::fs::{Mode, getxattr};

/// Why a program cannot be run on our device.
pub(super) enum Unreachable {
    NotFound,
    Start(io::Error),
    Static,
    Privileged(&'static str),
    OtherArchitecture,
}

/// The file that a shell would run for `name`, if we can reach into it.
pub(super) fn find(name: &OsStr) -> Result<PathBuf, Unreachable> {
    let path = match name.as_bytes().contains(&b'/') {
        true => name.into(),
        false => which::which(name).map_err(|_| Unreachable::NotFound)?,
    };
    let found = path.metadata().map_err(Unreachable::Start)?;
    let mode = Mode::from_raw_mode(found.mode());
    if !found.is_file() {
        return Err(Unreachable::Start(io::Error::other("not a file")));
    } else if mode.contains(Mode::SUID) {
        return Err(Unreachable::Privileged("is setuid"));
    } else if mode.contains(Mode::SGID | Mode::XGRP) {
        return Err(Unreachable::Privileged("is setgid"));
    } else if getxattr(&path, "security.capability", &mut [0; 0]).is_ok() {
        return Err(Unreachable::Privileged("has file capabilities"));
    }
    // A script passes the environment on to the programs that it starts.
    let Some(program) = open_elf(&path) else { return Ok(path) };
    let architecture = |it: &ElfStream<AnyEndian, File>| (it.ehdr.class, it.ehdr.e_machine);
    if !program.segments().iter().any(|segment| segment.p_type == PT_INTERP) {
        return Err(Unreachable::Static);
    }
    match open_elf("/proc/self/exe".as_ref()) {
        Some(ours) if architecture(&ours) != architecture(&program) => {
            Err(Unreachable::OtherArchitecture)
        }
        _ => Ok(path),
    }
}

impl Unreachable {
    /// The status that a shell gives for the same.
    pub(super) fn status(&self) -> ExitCode {
        match self {
            Self::NotFound => 127.into(),
            Self::Start(error) if error.kind() == io::ErrorKind::NotFound => 127.into(),
            _ => 126.into(),
        }
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound => f.write_str("command not found"),
            Self::Start(error) => error.fmt(f),
            Self::Static => f.write_str(
                "it is statically linked, so it cannot load our libibverbs: use a dynamic build, or \
                 `iwarp env` if it only starts other programs",
            ),
            Self::Privileged(how) => write!(
                f,
                "it {how}, so the loader would ignore our libibverbs: run a plain copy of the file"
            ),
            Self::OtherArchitecture => {
                f.write_str("it is built for another architecture than our libibverbs")
            }
        }
    }
}

fn open_elf(path: &Path) -> Option<ElfStream<AnyEndian, File>> {
    ElfStream::open_stream(File::open(path).ok()?).ok()
}
