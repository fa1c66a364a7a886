//! UCX's benchmark program.

use anyhow::{Context, Result};

use crate::{ends::LOOPBACK, programs::pair};

pub(crate) const OVER_TCP: &str = "UCX_TLS=tcp UCX_NET_DEVICES=lo";

/// Operations, or round trips, a second. `setting` goes before the command, and chooses the transport.
pub(crate) fn rate(setting: &str, test: &str, options: &str, iterations: u64) -> Result<f64> {
    let server = |port| format!("{setting} ucx_perftest -p {port}");
    let client = |port| {
        format!("{} 127.0.0.1 -t {test} {options} -n {iterations} -w 100 -f -v", server(port))
    };
    let output = pair(LOOPBACK.server, false, server, client)?;
    // The last column is the overall message rate, in which each half of a round trip counts.
    let rate: f64 = output.trim().rsplit(',').next().unwrap_or_default().parse().context(output)?;
    Ok(if test.ends_with("_lat") { rate / 2.0 } else { rate })
}
