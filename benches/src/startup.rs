//! The time from connecting to the first answer, under each startup policy.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use iwarp::{Buffer, CompletionQueue, Config, Kind, Outgoing, RtrSet, Work, policy};

use crate::{
    ends::{LOOPBACK, dismiss, serve_each},
    measure::{Bench, Goal, Unit, median},
    relay::relay,
};

#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// The question is the first Send.
    Strict,
    /// The question is in the private data, and the RTR releases the answer.
    Rtr,
    /// The question is in the private data, and the answer leaves with the Reply.
    Early,
}

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    for (path, delay) in [("loopback", Duration::ZERO), ("10 ms added", Duration::from_millis(10))]
    {
        for (name, way) in [("RTR", Way::Rtr), ("`early`", Way::Early)] {
            bench.compare(
                (&format!("{path}: {name}"), "`strict`, no RTR"),
                (Unit::Seconds, Goal::None),
                |time| first_answer(way, delay, time),
                |time| first_answer(Way::Strict, delay, time),
            )?;
        }
    }
    Ok(())
}

fn first_answer(way: Way, delay: Duration, duration: Duration) -> Result<f64> {
    let config = match way {
        Way::Strict => Config::default().policy(policy::Strict).rtr(RtrSet::empty()),
        Way::Rtr => Config::default(),
        Way::Early => Config::default().policy(policy::Early),
    };
    let message = |queue: &CompletionQueue| -> Result<()> {
        let completion = queue.wait(None)?;
        ensure!(
            completion.kind == Kind::Receive && completion.message().is_some(),
            "no message came"
        );
        Ok(())
    };
    LOOPBACK.run_iwarp(
        &config,
        |listener| {
            let queue = CompletionQueue::new()?;
            serve_each(&listener, |incoming| {
                let accepting = incoming.prepare(&queue)?;
                let answer = Work::send(0, b"answer").unsignalled();
                let connection = if way == Way::Strict {
                    accepting.receive(0, Buffer::zeroed(8))?;
                    let connection = accepting.accept(&[])?;
                    message(&queue)?;
                    connection.post(answer)?;
                    connection
                } else {
                    accepting.post(answer)?;
                    accepting.accept(&[])?
                };
                Ok(connection.closed(None)?)
            })
        },
        |address| {
            let (queue, address) = (CompletionQueue::new()?, relay(address, delay)?);
            let (start, mut times) = (Instant::now(), Vec::new());
            while start.elapsed() < duration {
                let asked = Instant::now();
                let outgoing = Outgoing::new(address, &queue, &config)?;
                outgoing.receive(0, Buffer::zeroed(8))?;
                if way == Way::Strict {
                    outgoing.post(Work::send(0, b"question").unsignalled())?;
                }
                let connection =
                    outgoing.start(if way == Way::Strict { b"" } else { b"question" })?;
                message(&queue)?;
                times.push(asked.elapsed().as_secs_f64());
                connection.close()?;
            }
            dismiss(address, &queue, &config)?;
            Ok(median(times))
        },
    )
}
