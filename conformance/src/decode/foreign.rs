//! The capture formats that are not read, but that `editcap` converts.

/// The name of the format of a file that opens with `start`.
pub(super) fn name(start: &[u8]) -> Option<&'static str> {
    FORMATS.iter().find(|(magic, _)| start.starts_with(magic)).map(|&(_, name)| name)
}

const FORMATS: [(&[u8], &str); 12] = [
    (b"snoop\0\0\0", "the snoop format"),
    (b"RTSS", "the Network Monitor 1 format"),
    (b"GMBU", "the Network Monitor 2 format"),
    (b"XCP\0", "the NetXRay (Windows Sniffer) format"),
    (b"TRSNIFF data", "the DOS Sniffer format"),
    (b"ObserverPktB", "the Observer format"),
    (b"\x7fver", "the Omnipeek format"),
    (b"\x05VNF", "the Visual Networks format"),
    (b"\xaa\xaa\xaa\xaa", "the 5View format"),
    (b"iptrace ", "the AIX iptrace format"),
    (b"TR\0\x64\0\0\0", "the HP-UX nettl format"),
    (b"\x04\x22\x4d\x18", "LZ4 compression"),
];
