//! One run of one case: how it gets its connections, at each stage of startup.

use std::{
    io::{self, Write},
    net::TcpStream,
    sync::{Arc, Mutex, PoisonError, atomic::Ordering},
    thread,
};

use iwarp::Tap;

use super::{
    check::{Check, Stop, ensure, fail, setup, skip},
    health::Health,
    role::Role,
    session::{SINK, Session, came},
    skip::SkipReason,
    target::driver::{Driver, Endpoint, Patience},
    ulp::{App, Application, Settings, Work},
};
use crate::peer::{self, Error, FrameKind, Opcode, Peer, RtrSet};

pub(super) struct Trial<'a> {
    /// The target's role.
    pub(super) role: Role,
    /// How the target's ULP is set up, if it can be. Read at the first connection.
    pub(super) ulp: Settings,
    driver: &'a dyn Driver,
    health: &'a Health<'a>,
    opening: Opening,
    /// Passes on the verdict of another case.
    needs: &'a dyn Fn(&str) -> Check,
    endpoint: Option<Box<dyn Endpoint + 'a>>,
    capture: Capture,
    tap: Tap,
}

/// The Request that a responder gets where a case has no wish of its own.
#[derive(Clone, Copy)]
pub(super) enum Opening {
    ClientServer,
    /// Intel's driver resets a revision 2 Request without flag A.
    PeerToPeer,
    Revision1,
}

impl Opening {
    pub(super) const ALL: [Self; 3] = [Self::ClientServer, Self::PeerToPeer, Self::Revision1];

    /// Whether `s` opens this way. An initiator's own Request decides that.
    pub(super) fn fits(self, s: &Session<'_>) -> bool {
        matches!(self, Self::Revision1) || s.ours.enhanced.is_some()
    }
}

impl<'a> Trial<'a> {
    pub(super) fn new(
        driver: &'a dyn Driver,
        health: &'a Health<'a>,
        role: Role,
        opening: Opening,
        needs: &'a dyn Fn(&str) -> Check,
    ) -> Self {
        let capture = Capture::default();
        Self {
            role,
            ulp: Settings::default(),
            driver,
            health,
            opening,
            needs,
            endpoint: None,
            tap: Tap::new(capture.clone()).expect("memory takes every write"),
            capture,
        }
    }

    pub(super) fn application(&self) -> Application {
        self.health.application
    }

    /// Skips the case if the ULP is a program on the verbs, which have no way to do `what`.
    pub(super) fn beyond_verbs(&self, what: &str) -> Check {
        match self.application() {
            Application::Agent => skip(SkipReason::Verbs, &format!("the verbs cannot {what}")),
            _ => Ok(()),
        }
    }

    /// Skips the case unless another, besides its prerequisite, passes.
    pub(super) fn needs(&self, topic: &str) -> Check {
        (self.needs)(topic)
    }

    /// A connection on which the suite has sent nothing. An initiator's Request is in.
    pub(super) fn dial(&mut self) -> Check<Session<'a>> {
        // An initiator whose Request another case left unanswered may come back in revision 1.
        for _ in 0..self.health.options.jobs {
            let s = self.dial_once()?;
            if self.opening.fits(&s) {
                return Ok(s);
            }
        }
        self.dial_once()
    }

    pub(super) fn dial_once(&mut self) -> Check<Session<'a>> {
        let health = self.health;
        let options = health.options;
        let take_turn = || health.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let mut turn = (health.application == Application::Rping).then(take_turn);
        let stream = self.connect()?;
        let peer = Peer::new(stream).and_then(|it| it.tap(&self.tap, self.role == Role::Responder));
        let peer = peer.map_err(|error| Stop::Inconclusive(Error::Io(error).to_string()))?;
        let mut s = Session::new(peer, self.role, health);
        match self.role {
            Role::Initiator => {
                drop(turn.take());
                s.wait(options.timeout);
                let request = s.peer.receive_frame(FrameKind::Request);
                s.theirs = setup(request.or_else(|error| fail("an MPA Request", error)))?;
                s.ours = peer::reply_to(&s.theirs);
            }
            Role::Responder => match self.opening {
                Opening::ClientServer => {}
                Opening::PeerToPeer => s.offer(RtrSet::READ)?,
                Opening::Revision1 => (s.ours.revision, s.ours.enhanced) = (1, None),
            },
        }
        s.turn = turn;
        Ok(s)
    }

    /// A connection whose startup frames have been exchanged, the suite's as `change` left it.
    pub(super) fn started(&mut self, change: impl Change) -> Check<Session<'a>> {
        let mut s = self.dial()?;
        change(&mut s)?;
        setup(s.start()).map(|()| s)
    }

    /// A connection in full operation, on which rping waits for a Send.
    pub(super) fn open(&mut self) -> Check<Session<'a>> {
        self.open_with(|_| Ok(()))
    }

    pub(super) fn open_with(&mut self, change: impl Change) -> Check<Session<'a>> {
        let mut s = self.started(change)?;
        setup(s.begin())?;
        self.pause();
        Ok(s)
    }

    /// Checks that the target reaches full operation, given the frame that `change` makes.
    pub(super) fn carries_on(&mut self, change: impl Change) -> Check {
        let mut s = self.dial()?;
        change(&mut s)?;
        s.start()?;
        s.begin().and_then(|()| s.ping())
    }

    /// Like [`dial`](Self::dial), with the case itself as the target's ULP.
    pub(super) fn dial_app(&mut self) -> Check<(Session<'a>, Box<dyn App>)> {
        let app = self.endpoint().direct()?;
        Ok((self.dial()?, app))
    }

    /// Like [`open`](Self::open), with the case itself as the target's ULP.
    pub(super) fn app(&mut self) -> Check<(Session<'a>, Box<dyn App>)> {
        self.app_with(|_| Ok(()))
    }

    pub(super) fn app_with(&mut self, change: impl Change) -> Check<(Session<'a>, Box<dyn App>)> {
        let (mut s, mut app) = self.dial_app()?;
        change(&mut s)?;
        setup(s.start().and_then(|()| self.first_fpdu(&mut s, &mut *app)))?;
        Ok((s, app))
    }

    /// Has the initiator send its first FPDU, before which the responder may send none. That is the
    /// RTR if one was agreed, and otherwise a message that changes nothing.
    pub(super) fn first_fpdu(&self, s: &mut Session<'_>, app: &mut dyn App) -> Check {
        match (s.rtr(), self.role) {
            (Some(_), _) => s.exchange_rtr()?,
            (None, Role::Responder) => s.sync()?,
            (None, Role::Initiator) => {
                app.post(Work::Write(&[], SINK))?;
                let first = s.any_but_rtr();
                ensure(
                    first.as_ref().is_ok_and(|it| it.is(Opcode::Write)),
                    "a Write",
                    came(first),
                )?;
                app.completion()?;
            }
        }
        app.established()?;
        self.pause();
        Ok(())
    }

    /// The pcap file of the case's connections, if it made any.
    pub(super) fn into_capture(self) -> Option<Vec<u8>> {
        const FILE_HEADER: usize = 24;
        let bytes = std::mem::take(&mut *self.capture.0.lock().ok()?);
        (bytes.len() > FILE_HEADER).then_some(bytes)
    }

    /// Linux siw sends no Terminate for a fault that finds it still inside its last send.
    fn pause(&self) {
        if self.health.foreign {
            thread::sleep(self.health.options.quiet / 5);
        }
    }

    fn connect(&mut self) -> Check<TcpStream> {
        let health @ Health { options, open, met, .. } = self.health;
        health.alive()?;
        let limit = match (self.role, met.load(Ordering::Relaxed)) {
            (Role::Initiator, false) if health.application == Application::Rping => {
                options.startup_limit
            }
            (Role::Initiator, _) => 3 * options.timeout,
            (Role::Responder, _) => options.timeout,
        };
        let busy = || open.load(Ordering::Relaxed) > 0;
        let patience = Patience { limit, busy: &busy, interrupted: options.interrupted };
        let stream = self.endpoint().connect(&patience).or_else(|cause| {
            health.alive()?;
            Err(match health.foreign {
                true => health.lose("has died", &cause),
                false => Stop::Inconclusive(cause),
            })
        })?;
        met.store(true, Ordering::Relaxed);
        Ok(stream)
    }

    fn endpoint(&mut self) -> &mut (dyn Endpoint + 'a) {
        let prepare = || self.driver.prepare(self.role, &self.ulp, self.health.options);
        &mut **self.endpoint.get_or_insert_with(prepare)
    }
}

/// Changes the suite's startup frame before it is sent, or skips the case.
pub(super) trait Change: FnOnce(&mut Session<'_>) -> Check {}

impl<F: FnOnce(&mut Session<'_>) -> Check> Change for F {}

#[derive(Clone, Default)]
struct Capture(Arc<Mutex<Vec<u8>>>);

impl Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut capture = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        capture.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
