//! The names of enumerations' values, and InfiniBand's rates.

use std::ffi::{CStr, c_char, c_int};

/// Each `ibv_rate`, its multiple of 2.5 Gb/s if it has one, and its megabits a second.
#[rustfmt::skip]
const RATES: [(c_int, c_int, c_int); 23] = [
    (2, 1, 2_500), (3, 4, 10_000), (4, 12, 30_000), (5, 2, 5_000), (6, 8, 20_000), (7, 16, 40_000),
    (8, 24, 60_000), (9, 32, 80_000), (10, 48, 120_000), (11, -1, 14_062), (12, -1, 56_250),
    (13, -1, 112_500), (14, -1, 168_750), (15, -1, 25_781), (16, -1, 103_125), (17, -1, 206_250),
    (18, -1, 309_375), (19, 11, 28_125), (20, 20, 53_125), (21, 160, 425_000), (22, 240, 637_500),
    (23, 320, 850_000), (24, 480, 1_275_000),
];

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_rate_to_mult(rate: c_int) -> c_int {
    RATES.iter().find(|it| it.0 == rate).map_or(-1, |it| it.1)
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_mult_to_ibv_rate(multiple: c_int) -> c_int {
    RATES.iter().find(|it| it.1 == multiple && multiple > 0).map_or(0, |it| it.0)
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_rate_to_mbps(rate: c_int) -> c_int {
    RATES.iter().find(|it| it.0 == rate).map_or(-1, |it| it.2)
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_mbps_to_ibv_rate(mbps: c_int) -> c_int {
    RATES.iter().find(|it| it.2 == mbps).map_or(0, |it| it.0)
}

/// Defines functions that give `PREFIX` and the name at their argument's index. A name is the
/// constant's own, which is what one searches the man pages for.
macro_rules! names {
    ($($function:ident: $prefix:literal [$($name:ident)*];)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(value: c_int) -> *const c_char {
            const NAMES: &[&str] = &[$(concat!($prefix, stringify!($name), "\0")),*];
            let name = usize::try_from(value).ok().and_then(|index| NAMES.get(index));
            name.map_or(UNKNOWN.as_ptr(), |name| name.as_ptr().cast())
        }
    )*};
}

const UNKNOWN: &CStr = c"unknown";

names! {
    iwarp_ibv_node_type_str: "IBV_NODE_" [UNKNOWN CA SWITCH ROUTER RNIC USNIC USNIC_UDP UNSPECIFIED];
    iwarp_ibv_port_state_str: "IBV_PORT_" [NOP DOWN INIT ARMED ACTIVE ACTIVE_DEFER];
    iwarp_ibv_wr_opcode_str: "IBV_WR_" [
        RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP
        ATOMIC_FETCH_AND_ADD LOCAL_INV BIND_MW SEND_WITH_INV TSO DRIVER1
    ];
    iwarp_ibv_wc_status_str: "IBV_WC_" [
        SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_EEC_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR MW_BIND_ERR
        BAD_RESP_ERR LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR
        RNR_RETRY_EXC_ERR LOC_RDD_VIOL_ERR REM_INV_RD_REQ_ERR REM_ABORT_ERR INV_EECN_ERR
        INV_EEC_STATE_ERR FATAL_ERR RESP_TIMEOUT_ERR GENERAL_ERR TM_ERR TM_RNDV_INCOMPLETE
    ];
    iwarp_ibv_event_type_str: "IBV_EVENT_" [
        CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED PATH_MIG PATH_MIG_ERR DEVICE_FATAL
        PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE SM_CHANGE SRQ_ERR SRQ_LIMIT_REACHED
        QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE WQ_FATAL
    ];
    iwarp_rdma_event_str: "RDMA_CM_EVENT_" [
        ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST CONNECT_RESPONSE
        CONNECT_ERROR UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL MULTICAST_JOIN
        MULTICAST_ERROR ADDR_CHANGE TIMEWAIT_EXIT
    ];
}
