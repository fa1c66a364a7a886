use std::{fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use iwarp::{
    Access, Buffer, Completion, CompletionQueue, Connection, Exposed, Incoming, Kind, Outcome,
    RemoteBuffer, Work,
};

use super::{BAD, CREDIT, GOOD, Op, Party, Plan, Rally, Watchdog, contents, pattern, room};

/// The end that is written to, read from or sent to.
pub struct Server {
    connection: Connection,
    plan: Plan,
    region: Exposed,
    /// The client's region.
    remote: RemoteBuffer,
    rally: Option<Rally>,
    /// The latest Send, held back from the receive queue to be checked at the end.
    latest: Option<Buffer>,
    /// Sends to take before the next credit.
    until_grant: usize,
    verdict: Option<bool>,
    closed: bool,
    stopped: bool,
    watchdog: Watchdog,
}

/// How long a server that is told to stop waits for a client that has sent nothing yet.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

impl Server {
    /// Accepts a client, or rejects it with the reason.
    pub fn accept(incoming: Incoming, queue: &CompletionQueue) -> Result<Self> {
        let (plan, duration, remote) = match Plan::decode(incoming.private_data()) {
            Ok(decoded) => decoded,
            Err(error) => {
                incoming.reject(error.to_string().as_bytes())?;
                return Err(error);
            }
        };
        let accepting = incoming.configure(|config| plan.configure(config)).prepare(queue)?;
        let region = match plan.op {
            Op::Send => accepting.expose(Buffer::zeroed(1), Access::READ),
            Op::Write => accepting.expose(room(plan.size), Access::READ | Access::WRITE),
            Op::Read => accepting.expose(pattern(plan.size).into(), Access::READ),
        }?;
        // Beyond the window, one is held back and one is for the client's last word.
        for _ in 0..plan.receives() + 2 {
            accepting.receive(0, room(if plan.op == Op::Send { plan.size } else { 1 }))?;
        }
        Ok(Self {
            connection: accepting.accept(&region.remote().to_bytes())?,
            plan,
            region,
            remote,
            rally: (plan.latency && plan.op == Op::Write).then(|| Rally::new(plan.size)),
            latest: None,
            until_grant: plan.grant(),
            verdict: None,
            closed: false,
            stopped: false,
            watchdog: Watchdog::new(duration),
        })
    }

    /// Closes the connection. Gives whether the client has no more runs to come.
    pub fn finish(self) -> Result<bool> {
        if self.stopped {
            // No Terminate may leave before the client's first FPDU is in, and an exit with input
            // unread resets TCP. Both waits have deadlines, and their errors are of no interest.
            _ = self.connection.established(STOP_PATIENCE);
            self.connection.abort();
            _ = self.connection.close();
            return Ok(true);
        }
        self.connection.close()?;
        let good = self.verdict.context("the client closed the connection during the run")?;
        ensure!(good, "the data that came from the client is wrong");
        Ok(!self.plan.more)
    }

    fn judge(&mut self) -> Result<()> {
        let expected = pattern(self.plan.size);
        let good = match (self.plan.op, &self.rally) {
            (_, Some(rally)) => rally.holds_a_ball(&self.region)?,
            (Op::Write, _) => contents(&self.region)? == expected,
            (Op::Send, _) if !self.plan.latency => self.latest.as_deref() == Some(&expected),
            // What is read or echoed is the client's to check.
            _ => true,
        };
        self.verdict = Some(good);
        Ok(self
            .connection
            .post(Work::send(0, if good { &GOOD[..] } else { &BAD }).unsignalled())?)
    }

    #[inline]
    fn handle_data(&mut self, message: Buffer) -> Result<()> {
        if self.plan.latency {
            return Ok(self.connection.send(0, message)?);
        }
        if let Some(older) = self.latest.replace(message) {
            self.connection.receive(0, older)?;
        }
        self.until_grant -= 1;
        if self.until_grant == 0 {
            self.until_grant = self.plan.grant();
            self.connection.post_all([Work::send(0, &CREDIT).unsignalled()])?;
        }
        Ok(())
    }
}

impl Party for Server {
    #[inline]
    fn handle(&mut self, completion: Completion) -> Result<()> {
        match (completion.kind, completion.result?, completion.memory.into_buffer()) {
            (_, Outcome::Closed, _) => self.closed = true,
            (Kind::Receive, _, Some(message)) if message.is_empty() => self.judge()?,
            (Kind::Receive, _, Some(message)) => self.handle_data(message)?,
            (Kind::Send, _, Some(echoed)) => self.connection.receive(0, echoed)?,
            _ => {}
        }
        Ok(())
    }

    fn idle(&mut self) -> Result<()> {
        self.watchdog.idle()?;
        if let Some(rally) = &mut self.rally
            && rally.has_landed(&self.region)?
        {
            self.connection.write(0, rally.ball().clone(), self.remote)?;
            rally.played += 1;
        }
        Ok(())
    }

    fn is_passive(&self) -> bool {
        self.connection.backend() == iwarp::Backend::Rnic
            && self.plan.op != Op::Send
            && self.rally.is_none()
    }

    fn stop(&mut self) {
        self.stopped = true;
    }

    fn is_done(&self) -> bool {
        self.closed || self.stopped
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.plan).finish()
    }
}
