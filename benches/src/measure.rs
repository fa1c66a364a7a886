//! Paired runs. A machine's speed drifts, so only neighbouring runs are compared.

use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) struct Bench {
    /// The length of one run.
    pub(crate) duration: Duration,
    pub(crate) rows: Vec<Row>,
    rounds: u32,
    only: Option<String>,
}

pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) unit: Unit,
    pub(crate) goal: Goal,
    /// The median of our runs.
    pub(crate) ours: f64,
    pub(crate) baseline: Option<Baseline>,
}

pub(crate) struct Baseline {
    pub(crate) name: String,
    pub(crate) median: f64,
    /// The median of the pairs' ratios, ours to the baseline's.
    pub(crate) ratio: f64,
}

#[derive(Clone, Copy)]
pub(crate) enum Unit {
    PerSecond,
    BytesPerSecond,
    Seconds,
    Bytes,
    Count,
}

/// For the ratio, or for the figure itself where there is no baseline.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    AtLeast(f64),
    AtMost(f64),
    None,
}

impl Unit {
    /// The unit for messages of `size`, and what one a second is in it.
    pub(crate) fn of_messages(size: usize) -> (Self, f64) {
        if size < 1024 { (Self::PerSecond, 1.0) } else { (Self::BytesPerSecond, size as f64) }
    }
}

impl Bench {
    pub(crate) fn new(duration: Duration, rounds: u32, only: Option<String>) -> Self {
        Self { duration, rows: Vec::new(), rounds, only }
    }

    pub(crate) fn wants(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|only| name.contains(only))
    }

    /// Alternates `ours` with the `baseline` named `against`. Each gets the length of a run.
    pub(crate) fn compare(
        &mut self,
        (name, against): (&str, &str),
        (unit, goal): (Unit, Goal),
        mut ours: impl FnMut(Duration) -> Result<f64>,
        mut baseline: impl FnMut(Duration) -> Result<f64>,
    ) -> Result<()> {
        if !self.wants(name) {
            return Ok(());
        }
        let pairs = (0..self.rounds).map(|round| {
            // Going first is sometimes an advantage.
            let early = (round % 2 == 1).then(|| baseline(self.duration)).transpose()?;
            Ok((ours(self.duration)?, early.map_or_else(|| baseline(self.duration), Ok)?))
        });
        let pairs = pairs.collect::<Result<Vec<_>>>().with_context(|| name.to_owned())?;
        let baseline = Baseline {
            name: against.into(),
            median: median(pairs.iter().map(|pair| pair.1)),
            ratio: median(pairs.iter().map(|pair| pair.0 / pair.1)),
        };
        let ours = median(pairs.iter().map(|pair| pair.0));
        self.add(Row { name: name.into(), unit, goal, ours, baseline: Some(baseline) });
        Ok(())
    }

    /// A figure that has no baseline.
    pub(crate) fn measure(
        &mut self,
        name: &str,
        (unit, goal): (Unit, Goal),
        mut ours: impl FnMut(Duration) -> Result<f64>,
    ) -> Result<()> {
        if self.wants(name) {
            let runs = (0..self.rounds).map(|_| ours(self.duration)).collect::<Result<Vec<_>>>()?;
            self.add(Row { name: name.into(), unit, goal, ours: median(runs), baseline: None });
        }
        Ok(())
    }

    fn add(&mut self, row: Row) {
        println!("{row}");
        self.rows.push(row);
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The seconds that `step` takes, on average over `duration`.
pub(crate) fn time(duration: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = std::time::Instant::now();
    for count in 1_u64.. {
        step()?;
        if start.elapsed() >= duration {
            return Ok(start.elapsed().as_secs_f64() / count as f64);
        }
    }
    unreachable!("the time runs out before the count")
}
