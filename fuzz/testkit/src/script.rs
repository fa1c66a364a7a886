use std::ops::{Deref, DerefMut};

use iwarp_rdmap::Config;

use crate::{End, Segment, naive};

/// An [`End`] whose peer is the test.
#[derive(Debug)]
pub struct Script {
    end: End,
    framed: usize,
}

impl Script {
    /// Plays the peer of `end`.
    pub fn new(end: End) -> Self {
        Self { end, framed: 0 }
    }

    /// An initiator whose Request is out.
    pub fn connecting(config: Config, pause: bool) -> Self {
        let mut end = End::initiator(config);
        end.conn.connect(b"", pause).expect("an idle initiator");
        end.drive();
        Self::new(end)
    }

    /// A responder that has accepted `request`.
    pub fn accepting(config: Config, request: &[u8]) -> Self {
        let mut end = End::responder(config, request);
        end.conn.accept(b"").expect("an acceptable Request");
        end.drive();
        Self::new(end)
    }

    /// The peer's next FPDU, framed as negotiated.
    pub fn frame(&mut self, ulpdu: &[u8]) -> Vec<u8> {
        let framing = self.conn.negotiated().expect("past startup").receive;
        let fpdu = naive::Stream { framing, offset: self.framed }.frame(ulpdu);
        self.framed += fpdu.len();
        fpdu
    }

    /// Delivers `segments` in one read, and lets the end act.
    pub fn send<'a>(&mut self, segments: impl IntoIterator<Item = &'a Segment>) {
        let bytes: Vec<_> = segments.into_iter().flat_map(|it| self.frame(&it.emit())).collect();
        self.send_bytes(&bytes);
    }

    /// Delivers `bytes` as they are, and lets the end act.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.input(bytes);
        self.drive();
    }

    /// Delivers the peer's FIN, and lets the end act.
    pub fn send_fin(&mut self) {
        self.conn.handle_eof();
        self.drive();
    }
}

impl Deref for Script {
    type Target = End;

    fn deref(&self) -> &End {
        &self.end
    }
}

impl DerefMut for Script {
    fn deref_mut(&mut self) -> &mut End {
        &mut self.end
    }
}
