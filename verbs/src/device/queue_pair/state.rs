//! The states of a queue pair, and what `ibv_modify_qp` may change in each.

use std::ffi::c_uint;

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use crate::device::attributes::{MAX_READS, PORT, ensure};

/// A connection that closes, cleanly or not, leaves its queue pair in `Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum State {
    Reset = IBV_QPS_RESET,
    Init = IBV_QPS_INIT,
    ReadyToReceive = IBV_QPS_RTR,
    ReadyToSend = IBV_QPS_RTS,
    Error = IBV_QPS_ERR,
}

const LOCAL: c_uint = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
/// What names the peer, where rdma_cm does not.
pub(super) const PATH: c_uint = IBV_QP_AV | IBV_QP_DEST_QPN;
const RECEIVER: c_uint =
    IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
const SENDER: c_uint =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
const TUNING: c_uint = IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;

impl State {
    /// Checks a change of the attributes in `mask`, and gives the state that it leads to.
    pub(super) fn transition(self, wanted: &ibv_qp_attr, mask: c_uint) -> Result<Self> {
        use State::*;
        let has = |bits| mask & bits != 0;
        let next = self.target(wanted, mask)?;
        let (required, optional) = match (self, next) {
            (_, Reset | Error) => (0, 0),
            (Reset, Init) => (LOCAL, 0),
            (Init, Init) => (0, LOCAL),
            (Init, ReadyToReceive) if has(PATH) => (PATH | RECEIVER, LOCAL),
            (Init, ReadyToReceive) => (0, RECEIVER | LOCAL),
            (ReadyToReceive, ReadyToSend) => (0, SENDER | TUNING),
            (ReadyToSend, ReadyToSend) => (0, TUNING),
            _ => return Err(Errno::EINVAL),
        };
        self.check_attributes(wanted, mask, required, optional)?;
        Ok(next)
    }

    /// The state that a change asks for.
    pub(super) fn target(self, wanted: &ibv_qp_attr, mask: c_uint) -> Result<Self> {
        use State::*;
        Ok(match if mask & IBV_QP_STATE != 0 { wanted.qp_state } else { self as c_uint } {
            IBV_QPS_RESET => Reset,
            IBV_QPS_INIT => Init,
            IBV_QPS_RTR => ReadyToReceive,
            IBV_QPS_RTS => ReadyToSend,
            IBV_QPS_ERR => Error,
            IBV_QPS_SQD if self == ReadyToSend => return Err(Errno::EOPNOTSUPP),
            _ => return Err(Errno::EINVAL),
        })
    }

    /// Checks that `mask` has the bits that a transition allows, and that their values are in range.
    pub(super) fn check_attributes(
        self,
        wanted: &ibv_qp_attr,
        mask: c_uint,
        required: c_uint,
        optional: c_uint,
    ) -> Result<()> {
        let allowed = required | optional | IBV_QP_STATE | IBV_QP_CUR_STATE;
        ensure(mask & required == required && mask & !allowed == 0)?;
        let ranges = [
            (IBV_QP_CUR_STATE, wanted.cur_qp_state == self as c_uint),
            (IBV_QP_PORT, wanted.port_num == PORT),
            (IBV_QP_PKEY_INDEX, wanted.pkey_index == 0),
            (IBV_QP_AV, wanted.ah_attr.is_global == 0 || wanted.ah_attr.grh.sgid_index == 0),
            (IBV_QP_PATH_MTU, (IBV_MTU_256..=IBV_MTU_4096).contains(&wanted.path_mtu)),
            (IBV_QP_MAX_DEST_RD_ATOMIC, wanted.max_dest_rd_atomic <= MAX_READS),
            (IBV_QP_MAX_QP_RD_ATOMIC, wanted.max_rd_atomic <= MAX_READS),
        ];
        ensure(ranges.iter().all(|&(bit, valid)| valid || mask & bit == 0))
    }
}

/// Copies the attributes in `mask`, for `ibv_query_qp` to give back.
pub(super) fn record(attributes: &mut ibv_qp_attr, wanted: &ibv_qp_attr, mask: c_uint) {
    macro_rules! copy {
        ($($bit:ident: $field:ident,)*) => {$(
            if mask & $bit != 0 {
                attributes.$field = wanted.$field;
            }
        )*};
    }
    copy! {
        IBV_QP_ACCESS_FLAGS: qp_access_flags,
        IBV_QP_QKEY: qkey,
        IBV_QP_AV: ah_attr,
        IBV_QP_DEST_QPN: dest_qp_num,
        IBV_QP_PATH_MTU: path_mtu,
        IBV_QP_RQ_PSN: rq_psn,
        IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
        IBV_QP_TIMEOUT: timeout,
        IBV_QP_RETRY_CNT: retry_cnt,
        IBV_QP_RNR_RETRY: rnr_retry,
    }
}
