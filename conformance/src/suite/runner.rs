//! Runs cases side by side, each after its prerequisite, and watches the target's health.

use std::{
    collections::HashMap,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Instant, SystemTime},
};

use super::{
    case::Case,
    check::{Check, Stop, skip},
    health::Health,
    options::Options,
    report::{Outcome, Report, Verdict},
    role::Role,
    skip::SkipReason,
    target::{Target, driver::Driver},
    trial::{Opening, Trial},
};
use crate::peer::Error;

/// Runs those of `cases` whose role the target plays. `progress` hears of each as it ends.
pub fn run(
    target: &Target,
    cases: &[Case],
    options: &Options,
    progress: impl Fn(&Outcome) + Sync,
) -> Report {
    let cases: Vec<_> = cases.iter().filter(|it| target.plays(it.role())).collect();
    let (driver, started) = (&*target.driver, SystemTime::now());
    let run = Run {
        driver,
        health: Health::new(options, driver.application()),
        openings: Default::default(),
        outcomes: Case::all().map(|it| (it.name(), OnceLock::new())).collect(),
    };
    let is_tested = |role: &Role| cases.iter().any(|case| case.role() == *role);
    let probe = || {
        [Role::Responder, Role::Initiator]
            .into_iter()
            .filter(is_tested)
            .for_each(|role| run.probe(role))
    };
    probe();
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..options.jobs.min(cases.len()).max(1) {
            scope.spawn(|| {
                while let Some(&&case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                    progress(run.outcome(case));
                }
            });
        }
    });
    // A target that crashes closes its connections, which is just what some cases ask for.
    probe();
    Report {
        outcomes: cases.iter().map(|&&it| run.outcome(it).clone()).collect(),
        lost: run.health.lost.get().cloned(),
        target: driver.describe(),
        device: target.device.clone(),
        started,
    }
}

struct Run<'a> {
    driver: &'a dyn Driver,
    health: Health<'a>,
    /// How connections with a foreign target open, for each role.
    openings: [OnceLock<Opening>; 2],
    outcomes: HashMap<String, OnceLock<Outcome>>,
}

impl Run<'_> {
    /// Passes on the verdict of `case` to one that depends on it.
    fn needs(&self, case: Case) -> Check {
        let outcome = self.outcome(case);
        if let Some(reason) = outcome.skipped {
            return skip(reason, &outcome.detail);
        }
        let name = case.name();
        match outcome.verdict {
            Verdict::Pass => Ok(()),
            Verdict::Fail => skip(SkipReason::Prerequisite, &format!("needs {name}, which failed")),
            _ => Err(Stop::Inconclusive(format!("needs {name}, which was inconclusive"))),
        }
    }

    fn outcome(&self, case: Case) -> &Outcome {
        self.outcomes[&case.name()].get_or_init(|| self.judge(case))
    }

    fn judge(&self, case: Case) -> Outcome {
        let needs = |topic: &str| self.needs(Case::named(case.role(), topic));
        let opening = *self.openings[case.role() as usize].get().unwrap_or(&Opening::PeerToPeer);
        let mut trial = Trial::new(self.driver, &self.health, case.role(), opening, &needs);
        let ready = self.ready(case);
        let start = Instant::now();
        let result = ready.clone().and_then(|()| (case.spec.body)(&mut trial));
        let time = start.elapsed();
        let mut skipped = None;
        let (verdict, mut detail) = match result {
            Ok(()) => (Verdict::Pass, String::new()),
            Err(Stop::Fail { expected, got }) => {
                (Verdict::Fail, format!("expected: {expected}\ngot: {got}"))
            }
            Err(Stop::Skip(reason, why)) => {
                skipped = Some(reason);
                (Verdict::Skip, why)
            }
            Err(Stop::Inconclusive(why)) => (Verdict::Inconclusive, why),
        };
        let bad = matches!(verdict, Verdict::Fail | Verdict::Inconclusive);
        if bad && ready.is_ok() && self.health.alive().is_ok() {
            self.probe(case.role());
            if let Some(why) = self.health.lost.get() {
                detail += &format!("\nthen {why}");
            }
        }
        if verdict == Verdict::Fail {
            detail = format!("{}\n{detail}", case.rule());
        }
        let capture = trial.into_capture().filter(|_| bad || self.health.options.capture_all);
        Outcome { case, verdict, detail, skipped, time, capture }
    }

    fn ready(&self, case: Case) -> Check {
        self.health.alive()?;
        if case.is_disruptive() && self.health.foreign && !self.health.options.disruptive {
            return skip(SkipReason::Disruptive, "disruptive, and not asked for");
        }
        case.prerequisite().map_or(Ok(()), |it| self.needs(it))
    }

    /// Checks that a foreign target still takes part in startup. The first time, it also finds the
    /// first of the openings that suits the target.
    fn probe(&self, role: Role) {
        if !self.health.foreign {
            return;
        }
        let settled = &self.openings[role as usize];
        let known = settled.get().map(std::slice::from_ref);
        let openings = known.unwrap_or(&Opening::ALL);
        let works = |opening: &&Opening| {
            let mut trial = Trial::new(self.driver, &self.health, role, **opening, &|_| Ok(()));
            let Ok(mut s) = trial.dial_once() else {
                return true;
            };
            let frame = s.frame();
            s.write(&frame);
            match s.reply() {
                Ok(()) if s.is_rejected() => false,
                Ok(()) => {
                    let _ = s.begin();
                    opening.fits(&s)
                }
                Err(error @ Error::TimedOut(_)) => {
                    self.health.lose("hangs", &format!("a lawful Request drew {error}"));
                    true
                }
                Err(_) => false,
            }
        };
        let found = openings.iter().find(works).unwrap_or(&openings[0]);
        settled.get_or_init(|| *found);
    }
}
