//! `iwarp run` and `iwarp env`: a device for programs that were written for libibverbs.

mod library;
mod options;
mod program;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::{Command, ExitCode},
};

use anyhow::Result;

use self::{options::Options, program::Unreachable};

/// Run an RDMA program on a software device, with no root and no kernel module
///
/// The program gets our libibverbs and librdmacm, with one iWARP device named iwarp0. It replaces this
/// process, so its signals and its exit status are its own.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp run -- ibv_devinfo -v                        Describe the device
  iwarp run -- rping -s -a 127.0.0.1                 A server...
  iwarp run -- rping -c -a 127.0.0.1 -C 3 -v         ...and its client
  iwarp run --address 192.0.2.1 -- ib_write_bw -R    A server that other hosts can reach")]
pub(crate) struct Arguments {
    #[command(flatten)]
    options: Options,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Print the environment variables that `iwarp run` would set
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  eval \"$(iwarp env --export)\"                       Give every program of this shell the device
  iwarp env --library-dir /opt/iwarp >/etc/iwarp.env  For a service or a container
  mpirun $(iwarp env | sed 's/^/-x /') ./program")]
pub(crate) struct EnvArguments {
    #[command(flatten)]
    options: Options,
    /// Print commands for a POSIX shell
    #[arg(long)]
    export: bool,
}

pub(crate) fn run(Arguments { options, command }: &Arguments) -> Result<ExitCode> {
    let (name, arguments) = command.split_first().expect("clap requires one");
    let failure = match program::find(name) {
        Ok(path) => {
            let mut command = Command::new(path);
            for (name, value) in options.prepare()? {
                match value {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            Unreachable::Start(command.arg0(name).args(arguments).exec())
        }
        Err(failure) => failure,
    };
    _ = writeln!(io::stderr(), "iwarp: {}: {failure}", name.display());
    Ok(failure.status())
}

pub(crate) fn env(EnvArguments { options, export }: &EnvArguments) -> Result<ExitCode> {
    let mut text = Vec::new();
    for (name, value) in options.prepare()? {
        let Some(value) = value else { continue };
        match export {
            true => write!(text, "export {name}=")
                .and(text.write_all(&shlex::bytes::try_quote(value.as_bytes())?))?,
            false => write!(text, "{name}=").and(text.write_all(value.as_bytes()))?,
        }
        text.push(b'\n');
    }
    io::stdout().write_all(&text)?;
    Ok(ExitCode::SUCCESS)
}
