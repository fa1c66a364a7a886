//! What `iwarp conform` prints.

use std::{
    fmt::Write,
    path::{Path, PathBuf},
};

use anyhow::Result;
use console::{Color, style};
use iwarp_conformance::suite::{Case, ExpectedFailures, Level, Outcome, Report, Verdict};
use serde_json::json;

pub(super) fn list(cases: &[Case], json: bool) -> String {
    let object = |case: &Case| {
        json!({
            "name": case.name(),
            "section": case.section(),
            "level": case.level(),
            "rule": case.rule(),
            "disruptive": case.is_disruptive(),
        })
    };
    let line = |case: &Case| {
        let note = if case.is_disruptive() { " (disruptive)" } else { "" };
        format!("{}  {}{note}\n", heading(case), case.rule())
    };
    match json {
        true => format!("{:#}\n", json!({ "cases": cases.iter().map(object).collect::<Vec<_>>() })),
        false => cases.iter().map(line).collect(),
    }
}

pub(super) fn text(
    report: &Report,
    expected: &ExpectedFailures,
    pcap_dir: &Path,
) -> Result<String> {
    let mut out = String::new();
    let with = |verdict| report.outcomes.iter().filter(move |it| it.verdict == verdict);
    // What needs a look comes last, where a terminal leaves it in view.
    let order = [Verdict::Pass, Verdict::Skip, Verdict::Inconclusive, Verdict::Fail];
    let colors = [Color::Green, Color::Cyan, Color::Yellow, Color::Red];
    let mut not_run = 0;
    for (verdict, color) in order.into_iter().zip(colors) {
        for outcome in with(verdict) {
            if report.lost.as_ref().is_some_and(|why| outcome.detail == format!("not run: {why}")) {
                not_run += 1;
                continue;
            }
            let Outcome { case, detail, .. } = outcome;
            write!(out, "{:4} {}", style(verdict).fg(color), heading(case))?;
            match (verdict, expected.contains(*case)) {
                (Verdict::Fail, true) => out += " (expected)",
                (Verdict::Pass, true) => out += " (listed as an expected failure)",
                (Verdict::Skip, _) => write!(out, " ({detail})")?,
                _ => {}
            }
            out.truncate(out.trim_end().len());
            out.push('\n');
            if matches!(verdict, Verdict::Fail | Verdict::Inconclusive) {
                detail.lines().try_for_each(|line| writeln!(out, "       {line}"))?;
            }
            if outcome.capture.is_some() {
                writeln!(out, "       pcap: {}", capture_path(pcap_dir, case).display())?;
            }
        }
    }
    out.push('\n');
    for (name, value) in report.properties() {
        writeln!(out, "{name:8}{}", value.replace(char::is_control, " "))?;
    }
    for (reason, count) in report.skips() {
        writeln!(out, "{count} skipped ({reason}). {}", reason.remedy())?;
    }
    let [pass, skip, inconclusive, fail] = order.map(|verdict| report.count(verdict));
    write!(out, "{} cases: {pass} pass, {fail} fail", report.outcomes.len())?;
    if fail > 0 {
        let musts = with(Verdict::Fail).filter(|it| it.case.level() == Level::Must);
        let foreseen = with(Verdict::Fail).filter(|it| expected.contains(it.case));
        write!(out, " ({} MUST, {} expected)", musts.count(), foreseen.count())?;
    }
    write!(out, ", {skip} skip, {inconclusive} inconclusive")?;
    if not_run > 0 {
        write!(out, " ({not_run} not run)")?;
    }
    Ok(out + "\n")
}

fn heading(case: &Case) -> String {
    format!("{:51} {:6} {:22}", case.name(), case.level(), case.section())
}

pub(super) fn capture_path(dir: &Path, case: &Case) -> PathBuf {
    dir.join(case.name().replace('/', ".") + ".pcap")
}
