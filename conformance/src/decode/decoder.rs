//! Takes the packets of one or more files through the decoder.

use std::io::{self, Read};
use std::time::Duration;
use std::{fmt, mem};

use super::connections::Connections;
use super::error::Error;
use super::event::{Event, Gap, Kind, Stamp};
use super::file::{self, Item, Record};
use super::output::Output;
use super::packet;
use super::summary::{Reason, Summary};

/// Reads a capture to its end, and calls `report` for each thing found.
///
/// It may be compressed with gzip or zstd. Memory use is bounded, whatever the input. A capture that
/// is cut off is not an error, but a [`Gap`]. On any error but [`Error::Write`], all that came
/// before it has been reported.
pub fn decode(
    input: impl Read,
    report: impl FnMut(&Event) -> io::Result<()>,
) -> Result<Summary, Error> {
    let mut decoder = Decoder::new(report);
    let read = decoder.read(input);
    let summary = decoder.finish();
    read.and(summary)
}

/// Does what [`decode`] does, for a capture that is split over several files.
///
/// ```no_run
/// use iwarp_conformance::decode::Decoder;
///
/// let mut decoder = Decoder::new(|event| Ok(println!("{event}")));
/// for name in ["traffic.pcap.gz", "traffic.pcap1.gz"] {
///     decoder.read(std::fs::File::open(name)?)?;
/// }
/// println!("{}", decoder.finish()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Decoder<'a> {
    output: Output<'a>,
    connections: Connections,
    last: Stamp,
    /// The time of the first packet of the latest file that had one.
    file_start: Duration,
    /// A file has started, and has had no packet yet.
    is_file_new: bool,
    /// The latest packet ended a file that is cut off.
    is_cut_off: bool,
    unknown_link: Option<u32>,
}

impl<'a> Decoder<'a> {
    /// A decoder that calls `report` for each thing found.
    pub fn new(report: impl FnMut(&Event) -> io::Result<()> + 'a) -> Self {
        Self {
            output: Output::new(Box::new(report)),
            connections: Connections::default(),
            last: Stamp::default(),
            file_start: Duration::ZERO,
            is_file_new: false,
            is_cut_off: false,
            unknown_link: None,
        }
    }

    /// Reads the next file to its end.
    ///
    /// Connections go on from the file before, unless this one starts earlier than that did.
    pub fn read(&mut self, input: impl Read) -> Result<(), Error> {
        self.report_cut();
        file::read(input, self.last.packet, |item| {
            match item {
                Item::Start => self.is_file_new = true,
                Item::Packet(record) => self.packet(&record),
                Item::Malformed => {
                    self.last.packet += 1;
                    self.output.count_packet(self.last, false);
                    self.output.count_undecoded(Reason::Malformed, 1);
                }
                Item::CutOff => self.is_cut_off = true,
            }
            self.output.check()
        })
    }

    /// Reports what was waiting for more packets, and gives the counts.
    pub fn finish(mut self) -> Result<Summary, Error> {
        mem::take(&mut self.connections).finish(&mut self.output);
        self.report_cut();
        self.output.check()?;
        let summary = self.output.summary();
        match self.unknown_link {
            Some(link) if summary.undecoded().eq([(Reason::Link, summary.packets)]) => {
                Err(Error::Link(link))
            }
            _ => Ok(summary),
        }
    }

    fn packet(&mut self, record: &Record<'_>) {
        let time = record.time.unwrap_or(self.last.time);
        // TCP would take all of an earlier file for retransmissions.
        if mem::take(&mut self.is_file_new) && time < mem::replace(&mut self.file_start, time) {
            mem::take(&mut self.connections).finish(&mut self.output);
        }
        self.last = Stamp { packet: self.last.packet + 1, time };
        self.output.count_packet(self.last, record.missing > 0);
        match packet::parse(record, self.last) {
            Ok(segment) => self.connections.handle(&segment, &mut self.output),
            Err(reason) => {
                if reason == Reason::Link {
                    self.unknown_link = Some(record.link.0.cast_unsigned());
                }
                self.output.count_undecoded(reason, 1);
            }
        }
    }

    fn report_cut(&mut self) {
        if mem::take(&mut self.is_cut_off) {
            self.output.report(self.last, None, Kind::Gap(Gap::CutOff));
        }
    }
}

impl fmt::Debug for Decoder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("summary", &self.output.summary()).finish_non_exhaustive()
    }
}
