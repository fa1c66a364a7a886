use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use iwarp::{
    Access, Buffer, Completion, CompletionQueue, Config, Connection, Exposed, Kind, Memory,
    Outcome, Outgoing, RemoteBuffer, SharedBuffer, Work,
};

use super::{CREDIT, GOOD, Op, Party, Plan, Rally, Watchdog, contents, pattern, room};

/// The end that posts the operations and times them.
pub struct Client {
    connection: Connection,
    plan: Plan,
    remote: RemoteBuffer,
    /// The sink of Reads, and of the server's Writes.
    region: Exposed,
    data: SharedBuffer,
    /// Handles to `data` that are not in flight.
    spare: Vec<Memory>,
    rally: Option<Rally>,
    /// Post each round of operations as one list.
    lists: bool,

    stage: Stage,
    posted: u64,
    in_flight: usize,
    credits: usize,
    start: Instant,
    end: Instant,
    /// When the operation being timed began.
    lap: Instant,
    laps: Histogram<u64>,
    watchdog: Watchdog,
}

/// What a run measured.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[serde(untagged)]
pub enum Figures {
    /// Of what reached the other side.
    Throughput {
        /// Operations a second.
        ops_per_second: f64,
        /// Payload bytes a second.
        bytes_per_second: f64,
    },
    /// Half a round trip for a Send or Write, and a whole one for a Read.
    Latency {
        /// The median.
        latency_p50_ns: u64,
        /// The 99th percentile.
        latency_p99_ns: u64,
        /// Whole round trips a second.
        round_trips_per_second: f64,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// The time is up, and what is in flight must still arrive.
    Draining,
    /// The clock has stopped.
    AwaitingVerdict,
    Done,
}

const DATA: u64 = 0;
const CONFIRM: u64 = 1;
const CONTROL: u64 = 2;

impl Client {
    /// Connects and posts the first operations. The run lasts `duration`.
    pub fn connect(
        target: &[SocketAddr],
        queue: &CompletionQueue,
        config: &Config,
        plan: Plan,
        duration: Duration,
    ) -> Result<Self> {
        // The private data is mere parameters.
        let config = plan.check()?.configure(config.clone()).reconnect(true);
        let outgoing = Outgoing::new(target, queue, &config)?;
        let rally = (plan.latency && plan.op == Op::Write).then(|| Rally::new(plan.size));
        let len = if rally.is_some() || plan.op == Op::Read { plan.size } else { 1 };
        let region = outgoing.expose(room(len), Access::WRITE)?;
        let (receives, len) =
            if plan.latency && plan.op == Op::Send { (2, plan.size) } else { (8, 0) };
        for _ in 0..receives {
            outgoing.receive(CONTROL, Buffer::zeroed(len.max(2)))?;
        }
        let connection = outgoing.connect(&plan.encode(region.remote(), duration))?;
        let remote = RemoteBuffer::from_bytes(&connection.peer_private_data());
        let (data, start) = (SharedBuffer::from(pattern(plan.size)), Instant::now());
        let mut client = Self {
            connection,
            plan,
            remote: remote.ok().context("the server is not `iwarp perf`")?,
            region,
            spare: (0..plan.depth).map(|_| Memory::Shared(data.clone())).collect(),
            data,
            rally,
            lists: false,
            stage: Stage::Running,
            posted: 0,
            in_flight: 0,
            credits: if plan.op == Op::Send && !plan.latency {
                plan.receives()
            } else {
                usize::MAX
            },
            start,
            end: start + duration,
            lap: start,
            laps: Histogram::new(3)?,
            watchdog: Watchdog::new(duration),
        };
        if plan.latency {
            client.serve()?
        } else {
            client.refill()?
        }
        Ok(client)
    }

    /// From now on posts `depth` operations at a time, as one list.
    pub fn post_lists(&mut self) {
        self.lists = true;
    }

    /// Checks the data, closes the connection and gives the figures.
    pub fn finish(self) -> Result<Figures> {
        let intact = match (&self.rally, self.plan.op) {
            (Some(rally), _) => rally.holds_a_ball(&self.region)?,
            (None, Op::Read) => contents(&self.region)? == self.data[..],
            (None, _) => true,
        };
        ensure!(intact, "the data that came from the server is wrong");
        self.connection.close()?;
        let ops_per_second = self.posted as f64 / (self.end - self.start).as_secs_f64();
        if self.plan.latency {
            let trips = if self.plan.op == Op::Read { 1 } else { 2 };
            let at = |quantile| self.laps.value_at_quantile(quantile) / trips;
            return Ok(Figures::Latency {
                latency_p50_ns: at(0.5),
                latency_p99_ns: at(0.99),
                round_trips_per_second: ops_per_second,
            });
        }
        Ok(Figures::Throughput {
            ops_per_second,
            bytes_per_second: ops_per_second * self.plan.size as f64,
        })
    }

    #[inline]
    fn work(&mut self) -> Work<'static> {
        self.posted += 1;
        let mut data = || self.spare.pop().unwrap_or_else(|| Memory::Shared(self.data.clone()));
        match (self.plan.op, &self.rally) {
            (_, Some(rally)) => Work::write(DATA, rally.ball().clone(), self.remote),
            (Op::Send, _) => Work::send(DATA, data()),
            (Op::Write, _) => Work::write(DATA, data(), self.remote),
            (Op::Read, _) => Work::read_into(DATA, &self.region, 0, self.remote),
        }
    }

    /// Keeps `depth` operations in flight until the time is up.
    #[inline]
    fn refill(&mut self) -> Result<()> {
        let count = (self.plan.depth - self.in_flight).min(self.credits);
        if self.stage != Stage::Running || count == 0 || self.lists && self.in_flight > 0 {
            return Ok(());
        }
        self.in_flight += count;
        self.credits -= count;
        if self.lists {
            let Self { connection, spare, plan, remote, posted, .. } = self;
            *posted += count as u64;
            connection.post_all(spare.drain(..count).map(|data| match plan.op {
                Op::Send => Work::send(DATA, data),
                _ => Work::write(DATA, data, *remote),
            }))?;
        } else {
            for _ in 0..count {
                let work = self.work();
                self.connection.post(work)?;
            }
        }
        // Reading the clock costs as much as a small operation.
        let look = count > 1 || self.plan.size >= 16 << 10 || self.posted.is_multiple_of(64);
        if look && Instant::now() >= self.end {
            self.stage = Stage::Draining;
            // Not an empty Read, which siw answers wrongly if it is busy sending.
            let sink = Buffer::zeroed(self.remote.len.min(1) as usize);
            self.connection.read(CONFIRM, sink, self.remote)?;
        }
        Ok(())
    }

    /// Starts the next timed operation.
    fn serve(&mut self) -> Result<()> {
        let work = self.work();
        Ok(self.connection.post(work)?)
    }

    /// Ends a timed operation, and starts another if there is time.
    fn finish_lap(&mut self) -> Result<()> {
        if self.lap < self.end {
            self.serve()?
        } else {
            self.ask_for_verdict()?
        }
        // Read while the next is on its way. One reading to the next is still one whole trip.
        let now = Instant::now();
        let lap = now - std::mem::replace(&mut self.lap, now);
        Ok(self.laps.record(lap.as_nanos() as u64)?)
    }

    fn ask_for_verdict(&mut self) -> Result<()> {
        (self.stage, self.end) = (Stage::AwaitingVerdict, Instant::now());
        Ok(self.connection.send(CONTROL, Memory::None)?)
    }

    fn handle_message(&mut self, message: Buffer) -> Result<()> {
        let echo = self.stage == Stage::Running && self.plan.latency;
        let (credit, good) = (!self.plan.latency && message[..] == CREDIT, message[..] == GOOD);
        let last = echo && self.lap >= self.end;
        ensure!(
            !last || message[..] == self.data[..],
            "the data that came from the server is wrong"
        );
        if echo {
            // The other receive takes the answer, so this one need not hold up the Send.
            self.finish_lap()?;
            return Ok(self.connection.receive(CONTROL, message)?);
        }
        self.connection.receive(CONTROL, message)?;
        if credit {
            self.credits = self.credits.saturating_add(self.plan.grant());
            return self.refill();
        }
        ensure!(
            good && self.stage == Stage::AwaitingVerdict,
            "the data that reached the server is wrong"
        );
        self.stage = Stage::Done;
        Ok(())
    }
}

impl Party for Client {
    #[inline]
    fn handle(&mut self, completion: Completion) -> Result<()> {
        match (completion.id, completion.kind, completion.result?) {
            _ if self.is_done() => Ok(()),
            (.., Outcome::Closed) => bail!("the server closed the connection during the run"),
            (DATA, Kind::Read, _) if self.plan.latency => self.finish_lap(),
            (DATA, kind, _) => {
                if kind != Kind::Read && self.rally.is_none() {
                    self.spare.push(completion.memory);
                }
                if self.plan.latency {
                    return Ok(());
                }
                self.in_flight -= 1;
                self.refill()
            }
            (CONFIRM, ..) => self.ask_for_verdict(),
            (_, Kind::Receive, _) => {
                self.handle_message(completion.memory.into_buffer().context("a buffer")?)
            }
            _ => Ok(()),
        }
    }

    fn idle(&mut self) -> Result<()> {
        self.watchdog.idle()?;
        match &mut self.rally {
            Some(rally) if self.stage == Stage::Running && rally.has_landed(&self.region)? => {
                rally.played += 1;
                self.finish_lap()
            }
            _ => Ok(()),
        }
    }

    fn stop(&mut self) {
        if self.stage == Stage::Running {
            self.end = self.end.min(Instant::now());
        }
    }

    fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.plan).finish()
    }
}
