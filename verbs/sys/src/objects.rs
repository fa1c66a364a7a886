//! What a program creates on a device, and the attributes that it creates it with.

use std::ffi::{c_int, c_uint, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use crate::{device::*, work::*};

layouts! {
    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }
    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        mw_type as "type": c_uint,
    }
    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }
    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }
    struct ibv_cq_ex grows End {
        _base: ibv_cq,
        comp_mask: u32,
        status: c_uint,
        wr_id: u64,
        start_poll: function!((*mut ibv_cq_ex, *mut u32) -> c_int),
        next_poll: function!((*mut ibv_cq_ex) -> c_int),
        end_poll: function!((*mut ibv_cq_ex)),
        read_opcode: function!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: function!((*mut ibv_cq_ex) -> u32),
        read_byte_len: function!((*mut ibv_cq_ex) -> u32),
        read_imm_data: function!((*mut ibv_cq_ex) -> u32),
        read_qp_num: function!((*mut ibv_cq_ex) -> u32),
        read_src_qp: function!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: function!((*mut ibv_cq_ex) -> u32),
        read_slid: function!((*mut ibv_cq_ex) -> u32),
        read_sl: function!((*mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: function!((*mut ibv_cq_ex) -> u8),
        _rest: [usize; 5],
    }
    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }
    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }
    struct ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }
    struct ibv_srq_init_attr {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }
    struct ibv_srq_init_attr_ex grows End {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: c_uint,
        pd: *mut ibv_pd,
    }
    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: c_uint,
        qp_type: c_uint,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }
    struct ibv_qp_ex grows End {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: c_uint,
        wr_atomic_cmp_swp: function!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: function!((*mut ibv_qp_ex, u32, u64, u64)),
        wr_bind_mw: function!((*mut ibv_qp_ex, *mut ibv_mw, u32, *const ibv_mw_bind_info)),
        wr_local_inv: function!((*mut ibv_qp_ex, u32)),
        wr_rdma_read: function!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: function!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: function!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_send: function!((*mut ibv_qp_ex)),
        wr_send_imm: function!((*mut ibv_qp_ex, u32)),
        wr_send_inv: function!((*mut ibv_qp_ex, u32)),
        wr_send_tso: function!((*mut ibv_qp_ex, *mut c_void, u16, u16)),
        wr_set_ud_addr: function!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        wr_set_xrc_srqn: function!((*mut ibv_qp_ex, u32)),
        wr_set_inline_data: function!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: function!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: function!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: function!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: function!((*mut ibv_qp_ex)),
        wr_complete: function!((*mut ibv_qp_ex) -> c_int),
        wr_abort: function!((*mut ibv_qp_ex)),
        _newer: [usize; 2],
    }
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut c_void,
        _rx_hash_conf: [u64; 3],
        source_qpn: u32,
        send_ops_flags: u64,
    }
    struct ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
}
