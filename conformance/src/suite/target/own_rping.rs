//! The two ends of rping on our own stack. Unlike those of [`rping`], and like rdma-core's, they open
//! each buffer to both Reads and Writes, which is what most cases work on. They stop at the first
//! thing amiss.

use iwarp::{
    Access, Buffer, Completion, CompletionQueue, Connection, Exposed, Kind, RemoteBuffer, Work,
};

use crate::rping::{self, DEFAULT_SIZE as SIZE, MESSAGE_LEN};

/// Our stack's end of a connection.
pub(super) struct End {
    pub(super) connection: Connection,
    pub(super) queue: CompletionQueue,
}

impl End {
    pub(super) fn serve(&self) -> Option<()> {
        let (sink, connection) = (self.buffer()?, &self.connection);
        let mut text = vec![0; SIZE as usize];
        loop {
            let source = self.message()?;
            connection.post(Work::read_into(0, &sink, 0, source)).ok()?;
            self.completed(Kind::Read)?;
            connection.send(0, &[0; MESSAGE_LEN]).ok()?;
            let to = self.message()?;
            sink.read_at(0, &mut text).ok()?;
            connection.write(0, text.clone(), to).ok()?;
            connection.send(0, &[0; MESSAGE_LEN]).ok()?;
        }
    }

    pub(super) fn ping(&self) -> Option<()> {
        let buffer = self.buffer()?;
        loop {
            let advertisement = rping::advertise(buffer.remote());
            self.connection.send(0, &advertisement).ok()?;
            self.message()?;
        }
    }

    fn buffer(&self) -> Option<Exposed> {
        let buffer = Buffer::from(rping::text(0, SIZE as usize));
        let access = Access::READ | Access::WRITE;
        // Like a virtual address, so that there are offsets below it.
        let base = 0x7f00_0000_1000;
        self.connection.expose_at(buffer, access, base).ok()
    }

    fn message(&self) -> Option<RemoteBuffer> {
        let buffer = Buffer::zeroed(MESSAGE_LEN);
        self.connection.receive(0, buffer).ok()?;
        let message = self.completed(Kind::Receive)?.message()?.try_into();
        message.ok().map(rping::advertised)
    }

    fn completed(&self, kind: Kind) -> Option<Completion> {
        let mut completions = std::iter::from_fn(|| self.queue.wait(None).ok());
        let found = completions.find(|it| it.kind == kind || it.result.is_err());
        found.filter(|it| it.result.is_ok())
    }
}
