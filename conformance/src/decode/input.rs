//! The bytes of a file, decompressed and buffered.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use super::error::Error;

pub(super) struct Input<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The compressed stream ended before its end.
    pub(super) is_cut_off: bool,
}

/// Small enough to stay in the processor's cache.
const READ_SIZE: usize = 256 << 10;

impl<'a> Input<'a> {
    pub(super) fn open(reader: impl Read + 'a) -> Result<Self, Error> {
        let mut reader = BufReader::new(reader);
        // niffler would report a failure of the first read as a short file.
        while let Err(error) = reader.fill_buf() {
            if error.kind() != ErrorKind::Interrupted {
                return Err(Error::Read(error));
            }
        }
        let (reader, _) = niffler::get_reader(Box::new(reader)).map_err(|error| match error {
            niffler::Error::FileTooShort => Error::Format,
            niffler::Error::FeatureDisabled => Error::Compressed,
            niffler::Error::IOError(error) => Error::Read(error),
        })?;
        Ok(Self { reader, buffer: vec![0; READ_SIZE], start: 0, end: 0, is_cut_off: false })
    }

    /// The bytes that are read and not consumed.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub(super) fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Reads until `len` bytes are there or the file ends, and gives all that are there.
    pub(super) fn fill(&mut self, len: usize) -> Result<&[u8], Error> {
        if self.bytes().len() < len {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            self.buffer.resize(len.max(self.buffer.len()), 0);
        }
        while self.bytes().len() < len && !self.is_cut_off {
            match self.reader.read(&mut self.buffer[self.end..]) {
                Ok(0) => break,
                Ok(read) => self.end += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.is_cut_off = true,
                Err(error) => return Err(Error::Read(error)),
            }
        }
        Ok(self.bytes())
    }
}
