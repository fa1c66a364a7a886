//! The tables and the plot of docs/performance.md.

use std::{fmt, fs};

use anyhow::{Context, Result};
use plotters::prelude::*;

use crate::measure::{Goal, Row, Unit};

pub(crate) const HEADING: &str =
    "| Work | Ours | Baseline | Its figure | Ratio | Goal |\n|---|--:|---|--:|--:|---|";

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");

/// Replaces what stands between the markers of `group`.
pub(crate) fn write(group: &str, table: &str) -> Result<()> {
    let path = format!("{DOCS}/performance.md");
    let (page, open) = (fs::read_to_string(&path)?, format!("<!-- {group} -->\n"));
    let (before, rest) = page.split_once(&open).context("the page has no place for the group")?;
    let end = rest.find("<!-- end -->").context("the group's place has no end")?;
    Ok(fs::write(&path, format!("{before}{open}{HEADING}\n{table}{}", &rest[end..]))?)
}

pub(crate) fn plot(rows: &[Row]) -> Result<()> {
    let bars: Vec<_> =
        rows.iter().rev().filter_map(|row| Some((row, row.baseline.as_ref()?.ratio))).collect();
    let path = format!("{DOCS}/performance.svg");
    let area = SVGBackend::new(&path, (760, 90 + 34 * bars.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let widest = bars.iter().map(|bar| bar.1).fold(1.0, f64::max) + 0.3;
    let mut chart = ChartBuilder::on(&area)
        .caption("iwarp over loopback with CRC on, where bare TCP is 1", ("sans-serif", 20))
        .margin(10)
        .x_label_area_size(24)
        .y_label_area_size(210)
        .build_cartesian_2d(0.0..widest, (0..bars.len() - 1).into_segmented())?;
    let name = |at: &SegmentValue<usize>| match at {
        SegmentValue::CenterOf(index) => bars[*index].0.name.clone(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(("sans-serif", 16))
        .y_label_formatter(&name)
        .draw()?;
    let blue = RGBColor(0x2f, 0x6f, 0xb3).filled();
    let values = bars.iter().enumerate().map(|(index, bar)| (index, bar.1));
    chart.draw_series(Histogram::horizontal(&chart).style(blue).margin(6).data(values))?;
    let ends = [(1.0, SegmentValue::Exact(0)), (1.0, SegmentValue::Last)];
    chart.draw_series([PathElement::new(ends, BLACK.mix(0.4))])?;
    chart.draw_series(bars.iter().enumerate().map(|(index, &(row, ratio))| {
        let label = format!("{ratio:.2} ({})", row.unit.show(row.ours));
        EmptyElement::at((0.0, SegmentValue::CenterOf(index)))
            + Text::new(label, (6, -6), ("sans-serif", 16).into_font().color(&WHITE))
    }))?;
    Ok(area.present()?)
}

impl Unit {
    fn show(self, value: f64) -> String {
        let scales: &[_] = match self {
            Self::PerSecond => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::BytesPerSecond => &[(1e9, "GB/s"), (1e6, "MB/s")],
            Self::Seconds => &[(1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
            Self::Bytes => &[(1024.0, "KiB"), (1.0, "B")],
            Self::Count => &[(1.0, "")],
        };
        let (scale, name) =
            scales.iter().find(|it| value >= it.0).unwrap_or(&scales[scales.len() - 1]);
        let value = value / scale;
        let decimals = if value < 10.0 { 2 } else { usize::from(value < 100.0) };
        format!("{value:.decimals$} {name}").trim_end().into()
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| {} | {} |", self.name, self.unit.show(self.ours))?;
        match &self.baseline {
            Some(it) => {
                write!(f, " {} | {} | {:.2} |", it.name, self.unit.show(it.median), it.ratio)?
            }
            None => write!(f, " | | |")?,
        }
        let judged = self.baseline.as_ref().map_or(self.ours, |it| it.ratio);
        let (sign, bound, met) = match self.goal {
            Goal::AtLeast(bound) => ("≥", bound, judged >= bound),
            Goal::AtMost(bound) => ("≤", bound, judged <= bound),
            Goal::None => return write!(f, " |"),
        };
        let bound = if self.baseline.is_some() { bound.to_string() } else { self.unit.show(bound) };
        write!(f, " {sign} {bound}{} |", if met { "" } else { ", **missed**" })
    }
}
