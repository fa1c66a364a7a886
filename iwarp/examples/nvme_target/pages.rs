//! The structures in which the target describes itself. Comments give the fields' usual names.

use std::net::SocketAddr;

use uuid::Uuid;

use crate::{
    controller::Controller,
    disk::{BLOCK, Disk, NAMESPACE},
    wire::{MAX_CAPSULE, MAX_DEPTH, MAX_TRANSFER, VERSION},
};

/// The controller id with which a host asks for a new one.
pub(crate) const ANY_CONTROLLER: u16 = 0xffff;

const IDENTIFY_LEN: usize = 4096;

pub(crate) fn controller(controller: &Controller, nqn: &str) -> Vec<u8> {
    let name =
        format!("{:.20}{:40}{:8}", identity(nqn).simple().to_string(), "iwarp nvme_target", "1");
    let kind = if controller.discovery { 2 } else { 1 };
    let namespaces = u32::from(!controller.discovery);
    page(
        IDENTIFY_LEN,
        &[
            (4, name.as_bytes()),                             // SN, MN, FR
            (76, &[2]),                                       // CMIC: many controllers
            (77, &[(MAX_TRANSFER / 4096).ilog2() as u8]),     // MDTS
            (78, &controller.id.to_le_bytes()),               // CNTLID
            (80, &VERSION.to_le_bytes()),                     // VER
            (111, &[kind]),                                   // CNTRLTYPE
            (261, &[4]),                                      // LPA: logs take an offset
            (320, &[1]),                                      // KAS
            (512, &[0x66, 0x44]),                             // SQES, CQES
            (514, &MAX_DEPTH.to_le_bytes()),                  // MAXCMD
            (516, &namespaces.to_le_bytes()),                 // NN
            (525, &[1]),                                      // VWC: writes need a flush
            (536, &0x0010_0005_u32.to_le_bytes()),            // SGLS: keyed, and in the capsule
            (768, nqn.as_bytes()),                            // SUBNQN
            (1792, &(MAX_CAPSULE as u32 / 16).to_le_bytes()), // IOCCSZ
            (1796, &[1]),                                     // IORCSZ
            (1803, &[1]),                                     // MSDBD
        ],
    )
}

pub(crate) fn namespace(disk: &Disk) -> Vec<u8> {
    page(
        IDENTIFY_LEN,
        &[
            (0, &disk.blocks.to_le_bytes().repeat(3)), // NSZE, NCAP, NUSE
            (30, &[1]),                                // NMIC: shared among controllers
            (130, &[BLOCK.ilog2() as u8]),             // LBADS of format 0
        ],
    )
}

pub(crate) fn namespaces_after(id: u32) -> Vec<u8> {
    let next = if id < NAMESPACE { NAMESPACE } else { 0 };
    page(IDENTIFY_LEN, &[(0, &next.to_le_bytes())])
}

/// A list of one: the namespace's UUID.
pub(crate) fn namespace_descriptors(nqn: &str) -> Vec<u8> {
    page(IDENTIFY_LEN, &[(0, &[3, 16]), (4, identity(nqn).as_bytes())]) // NIDT, NIDL, NID
}

/// A header and one entry, of 1024 bytes each.
pub(crate) fn discovery_log(nqn: &str, address: SocketAddr) -> Vec<u8> {
    let ip = address.ip().to_canonical();
    let family = if ip.is_ipv4() { 1 } else { 2 };
    let header = page(1024, &[(8, &[1])]); // NUMREC
    let entry = page(
        1024,
        &[
            (0, &[1, family, 2]),               // TRTYPE: RDMA, ADRFAM, SUBTYPE
            (6, &ANY_CONTROLLER.to_le_bytes()), // CNTLID
            (8, &MAX_DEPTH.to_le_bytes()),      // ASQSZ
            (32, format!("{:<32}", address.port()).as_bytes()), // TRSVCID
            (256, nqn.as_bytes()),              // SUBNQN
            (512, format!("{ip:<256}").as_bytes()), // TRADDR
            (768, &[1, 5, 1]),                  // TSAS: connected, iWARP, RDMA CM
        ],
    );
    [header, entry].concat()
}

/// What a host tells disks apart by, and knows one again by after a restart.
fn identity(nqn: &str) -> Uuid {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_bytes())
}

/// `len` bytes, zero but for the `fields` at their offsets.
fn page(len: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut page = vec![0; len];
    for &(offset, field) in fields {
        page[offset..][..field.len()].copy_from_slice(field);
    }
    page
}
