//! Runs cases side by side, each after its prerequisite, and watches the target's health.

use std::{
    collections::HashMap,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    Case, Outcome, Report, Role, Target, Verdict,
    check::{Check, Stop},
    trial::{Opening, Trial},
};
use crate::peer::Error;

/// How a run is paced.
#[derive(Clone, Debug)]
pub struct Options {
    /// How long the target may take over anything that it owes. Default: 5 s.
    pub timeout: Duration,
    /// How long the target is watched where it must stay silent. Default: 200 ms.
    pub quiet: Duration,
    /// The longest startup timeout that counts as reasonable, and how long the first initiator is
    /// waited for. Default: 65 s.
    pub startup_limit: Duration,
    /// How many cases run at once. Default: 16.
    pub jobs: usize,
    /// Whether a foreign target gets the cases with malformed lengths. Default: no.
    pub disruptive: bool,
    /// Once this is true, no more connections are made, and the run ends as [`Report::lost`].
    /// Default: never.
    pub interrupted: fn() -> bool,
}

/// Runs those of `cases` whose role the target plays. `progress` hears of each as it ends.
pub fn run(
    target: &Target,
    cases: &[Case],
    options: &Options,
    progress: impl Fn(&Outcome) + Sync,
) -> Report {
    let cases: Vec<_> = cases.iter().filter(|it| target.plays(it.role())).collect();
    let run = Run {
        target,
        options,
        turn: Mutex::new(()),
        open: AtomicUsize::new(0),
        met: AtomicBool::new(false),
        opening: OnceLock::new(),
        lost: OnceLock::new(),
        outcomes: Case::all().map(|it| (it.name(), OnceLock::new())).collect(),
    };
    let probe = || cases.first().map(|case| run.probe(case.role()));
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
        lost: run.lost.get().cloned(),
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(5),
            quiet: Duration::from_millis(200),
            startup_limit: Duration::from_secs(65),
            jobs: 16,
            disruptive: false,
            interrupted: || false,
        }
    }
}

/// What the cases of one run share.
pub(super) struct Run<'a> {
    pub(super) target: &'a Target,
    pub(super) options: &'a Options,
    /// Held by the one case that is starting a connection to a foreign target.
    pub(super) turn: Mutex<()>,
    /// How many connections to the target are open.
    pub(super) open: AtomicUsize,
    /// Whether the target has ever been reached.
    pub(super) met: AtomicBool,
    /// How connections with a foreign target open.
    pub(super) opening: OnceLock<Opening>,
    lost: OnceLock<String>,
    outcomes: HashMap<String, OnceLock<Outcome>>,
}

impl Run<'_> {
    /// Passes on the verdict of `case` to one that depends on it.
    pub(super) fn needs(&self, case: Case) -> Check {
        let outcome = self.outcome(case);
        match outcome.verdict {
            Verdict::Pass => Ok(()),
            Verdict::Fail => Err(Stop::Skip(format!("needs {}, which failed", case.name()))),
            Verdict::Skip => Err(Stop::Skip(outcome.detail.clone())),
            Verdict::Inconclusive => {
                let name = case.name();
                Err(Stop::Inconclusive(format!("needs {name}, which was inconclusive")))
            }
        }
    }

    /// Fails once the target has died or hung, or the run is interrupted.
    pub(super) fn alive(&self) -> Check {
        if (self.options.interrupted)() {
            self.lost.get_or_init(|| "interrupted".to_owned());
        }
        let stop = |why| Err(Stop::Inconclusive(format!("not run: {why}")));
        self.lost.get().map_or(Ok(()), stop)
    }

    /// Records that the target has died or hung.
    pub(super) fn lose(&self, what: &str, cause: &str) -> Stop {
        let why = self.lost.get_or_init(|| match self.met.load(Ordering::Relaxed) {
            true => format!("the target {what}: {cause}"),
            false => format!("the target cannot be reached: {cause}"),
        });
        Stop::Inconclusive(format!("not run: {why}"))
    }

    fn outcome(&self, case: Case) -> &Outcome {
        self.outcomes[&case.name()].get_or_init(|| self.judge(case))
    }

    fn judge(&self, case: Case) -> Outcome {
        let mut trial = Trial::new(self, case.role());
        let ready = self.ready(case);
        let start = Instant::now();
        let result = ready.clone().and_then(|()| (case.spec.body)(&mut trial));
        let time = start.elapsed();
        let (verdict, mut detail) = match result {
            Ok(()) => (Verdict::Pass, String::new()),
            Err(Stop::Fail { expected, got }) => {
                (Verdict::Fail, format!("expected: {expected}\ngot: {got}"))
            }
            Err(Stop::Skip(why)) => (Verdict::Skip, why),
            Err(Stop::Inconclusive(why)) => (Verdict::Inconclusive, why),
        };
        let bad = matches!(verdict, Verdict::Fail | Verdict::Inconclusive);
        if bad && ready.is_ok() && self.alive().is_ok() {
            self.probe(case.role());
            if let Some(why) = self.lost.get() {
                detail += &format!("\nthen {why}");
            }
        }
        if verdict == Verdict::Fail {
            detail = format!("{}\n{detail}", case.rule());
        }
        Outcome { case, verdict, detail, time, capture: trial.into_capture().filter(|_| bad) }
    }

    fn ready(&self, case: Case) -> Check {
        self.alive()?;
        let allowed = !case.is_disruptive() || self.options.disruptive || self.target.is_own();
        super::check::require(allowed, "disruptive, and not asked for")?;
        case.prerequisite().map_or(Ok(()), |it| self.needs(it))
    }

    /// Checks that a foreign target still takes part in startup. The first time, it also finds the
    /// first of the openings that suits the target.
    fn probe(&self, role: Role) {
        if self.target.is_own() {
            return;
        }
        let known = self.opening.get().map(std::slice::from_ref);
        let openings = known.unwrap_or(&Opening::ALL);
        let works = |opening: &&Opening| {
            let Ok(mut s) = Trial::new(self, role).dial_as(**opening) else {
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
                    self.lose("hangs", &format!("a lawful Request drew {error}"));
                    true
                }
                Err(_) => false,
            }
        };
        let found = openings.iter().find(works).unwrap_or(&openings[0]);
        self.opening.get_or_init(|| *found);
    }
}
