//! The RDMA transport: one connection carries one NVMe queue.
//!
//! The host Sends a command that advertises its buffer. The target Reads from that buffer or Writes
//! to it, and Sends a response that invalidates it. The target exposes no memory of its own.

use std::{collections::VecDeque, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use iwarp::{Buffer, CompletionQueue, Connection, Incoming, Kind, Work};
use tracing::{debug, warn};

use crate::{
    controller::Subsystem,
    session::{Reply, Session},
    wire::{Command, Data, MAX_CAPSULE, MAX_DEPTH, Refusal, Request, Status},
};

/// Completions come in posting order here, so no operation needs an id.
const ID: u64 = 0;

/// A command posts two operations at most, and they may linger behind an unfinished Read. The limit
/// bounds the memory held for a host that takes no responses.
const SEND_DEPTH: usize = 4 * MAX_DEPTH as usize;

struct Queue<'a> {
    connection: Arc<Connection>,
    session: Session<'a>,
    request: Request,
    /// The commands whose data is being Read, oldest first.
    fetching: VecDeque<Command>,
    /// How many commands have come, modulo the depth.
    head: u16,
}

/// Answers the Request, and serves the queue until it ends.
pub(crate) fn serve(incoming: Incoming, subsystem: &Subsystem) -> Result<()> {
    let request = match Request::parse(incoming.private_data()) {
        Ok(request) => request,
        Err(refusal) => {
            refuse(incoming, refusal);
            return Ok(());
        }
    };
    let completions = CompletionQueue::new()?;
    let accepting = incoming
        .configure(|config| {
            // The host never Reads, and the target may have a Read out for every command.
            config.read_limits(0, request.depth).queue_depths(SEND_DEPTH, request.depth.into())
        })
        .prepare(&completions)?;
    for _ in 0..request.depth {
        accepting.receive(ID, Buffer::zeroed(MAX_CAPSULE))?;
    }
    let connection = Arc::new(accepting.accept(&request.acceptance())?);

    let queue = Queue {
        session: Session::new(subsystem, request.queue, connection.clone()),
        connection: connection.clone(),
        request,
        fetching: VecDeque::new(),
        head: 0,
    };
    let result = queue.run(&completions);
    // Dropping would close it too, but unseen by the limit on connections.
    result.and(connection.close().map_err(Into::into))
}

/// Rejects the Request, with the reason in the private data.
pub(crate) fn refuse(incoming: Incoming, refusal: Refusal) {
    let error = incoming.reject(&refusal.to_bytes()).err();
    warn!(?refusal, error = error.map(tracing::field::display));
}

impl Queue<'_> {
    fn run(mut self, completions: &CompletionQueue) -> Result<()> {
        loop {
            let Ok(completion) = completions.wait(self.session.patience()) else {
                bail!("the host has gone silent");
            };
            // Writes and Sends are unsignalled, so they show up here only if they fail.
            match completion.kind {
                _ if completion.is_closed() => return Ok(()),
                Kind::Receive => self.handle_capsule(completion.into_buffer()?)?,
                _ => self.handle_fetched(completion.into_buffer()?)?,
            }
        }
    }

    fn handle_capsule(&mut self, capsule: Buffer) -> Result<()> {
        let (command, rest) = Command::parse(&capsule).context("a capsule is too short")?;
        let data = command.data(rest);
        // Before the response, which lets the host send another command.
        self.connection.receive(ID, capsule)?;
        self.head = (self.head + 1) % self.request.depth;

        match data {
            Err(status) => self.respond(&command, None, Err(status)),
            Ok(Data::Here(data)) => self.execute(&command, data.into()),
            Ok(Data::From(source)) => {
                let room = self.fetching.len() < self.request.depth.into();
                ensure!(room, "the host has overrun its queue");
                self.fetching.push_back(command);
                let sink = Buffer::zeroed(source.len as usize);
                Ok(self.connection.read(ID, sink, source)?)
            }
            Ok(Data::To(sink)) => {
                let mut data = Buffer::zeroed(sink.len as usize);
                let reply = self.session.execute(&command, &mut data);
                let write = reply.is_ok().then(|| Work::write(ID, data, sink));
                self.respond(&command, write, reply)
            }
        }
    }

    fn handle_fetched(&mut self, data: Buffer) -> Result<()> {
        let command = self.fetching.pop_front().expect("each Read has a command");
        self.execute(&command, data)
    }

    fn execute(&mut self, command: &Command, mut data: Buffer) -> Result<()> {
        let reply = self.session.execute(command, &mut data);
        self.respond(command, None, reply)
    }

    /// The data and the response leave in one system call. They arrive in order, so the response
    /// tells the host that its data is in place.
    fn respond(
        &self,
        command: &Command,
        write: Option<Work<'_>>,
        reply: Result<Reply, Status>,
    ) -> Result<()> {
        let result = match reply {
            Ok(Reply::Never) => return Ok(()),
            Ok(Reply::Done(result)) => Ok(result),
            Err(status) => {
                debug!(opcode = command.opcode(), ?status, "command failed");
                Err(status)
            }
        };
        let response = command.response(self.request.queue, self.head, result);
        let mut send = Work::send(ID, &response);
        if let Some(stag) = command.stag_to_invalidate() {
            send = send.invalidate(stag);
        }
        let list = write.into_iter().chain([send]);
        Ok(self.connection.post_all(list.map(Work::unsignalled))?)
    }
}
