//! `iwarp devices`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use iwarp::{Capabilities, Device, DeviceKind, Limits};

/// List the host's RDMA devices, and whether `--backend auto` would use them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  iwarp devices")]
pub(crate) struct Arguments {}

pub(crate) fn run(_: &Arguments) -> Result<ExitCode> {
    let (devices, mut out) = (iwarp::devices()?, io::stdout().lock());
    if devices.is_empty() {
        writeln!(out, "no RDMA devices: every connection uses TCP")?;
    }
    for device in devices {
        describe(&device, &mut out)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(device: &Device, out: &mut impl Write) -> io::Result<()> {
    let kind = match device.kind {
        DeviceKind::Iwarp => "iWARP card",
        DeviceKind::SoftwareIwarp => "software iWARP",
        DeviceKind::Other => "not iWARP",
    };
    writeln!(out, "{} ({kind})", device.name.escape_debug())?;
    let mut row = |label, text| writeln!(out, "  {label:<10} {text}");
    row("addresses", list(device.addresses.iter()))?;
    if let Some((limits, capabilities)) = &device.details {
        row("limits", limits_text(limits, capabilities))?;
        row("extras", extras_text(capabilities))?;
    }
    let verdict = device.passed_over.as_ref().map(|reason| format!("no: {reason}"));
    row("auto", verdict.unwrap_or("yes".into()))
}

fn limits_text(it: &Limits, capabilities: &Capabilities) -> String {
    list([
        format!("{} connections", it.connections),
        format!("{} registrations", it.registrations),
        format!("queues of {}", it.queue_depth),
        format!("{} shared receives", it.shared_receives),
        format!("lists of {}", capabilities.max_list),
        format!("IRD {}", it.ird),
        format!("ORD {}", it.ord),
    ])
}

fn extras_text(it: &Capabilities) -> String {
    let extras = [
        (it.atomics, "atomics"),
        (it.immediate_data, "immediate data"),
        (it.reports_invalidation, "reports invalidation"),
    ];
    list(extras.into_iter().filter_map(|(has, name)| has.then_some(name)))
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.is_empty() {
        true => "none".into(),
        false => items.join(", "),
    }
}
