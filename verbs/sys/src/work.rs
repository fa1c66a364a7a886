//! Work requests and their completions.

use std::ffi::{c_int, c_uint, c_void};

use crate::objects::*;

layouts! {
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data or invalidate_rkey: u32,
        wr: ibv_send_wr_target,
        qp_type: u32,
        bind_mw: ibv_send_wr_bind,
    }
    union ibv_send_wr_target in ibv_send_wr.wr {
        rdma: ibv_send_wr_rdma,
        atomic: ibv_send_wr_atomic,
        ud: ibv_send_wr_ud,
    }
    struct ibv_send_wr_rdma in ibv_send_wr.wr.rdma {
        remote_addr: u64,
        rkey: u32,
    }
    struct ibv_send_wr_atomic in ibv_send_wr.wr.atomic {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }
    struct ibv_send_wr_ud in ibv_send_wr.wr.ud {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }
    struct ibv_send_wr_bind in ibv_send_wr.bind_mw {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }
    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: c_uint,
    }
    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    struct ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data or invalidated_rkey: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}
