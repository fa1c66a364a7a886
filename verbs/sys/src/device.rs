//! Devices, their ports, and the tables of functions that the header's inline calls go through.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::pthread_mutex_t;

use crate::{objects::*, work::*};

layouts! {
    struct ibv_device {
        _ops: [usize; 2],
        node_type: c_uint,
        transport_type: c_uint,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }
    struct ibv_context_ops {
        _before_windows: [usize; 7],
        alloc_mw: function!((*mut ibv_pd, c_uint) -> *mut ibv_mw),
        bind_mw: function!((*mut ibv_qp, *mut ibv_mw, *mut c_void) -> c_int),
        dealloc_mw: function!((*mut ibv_mw) -> c_int),
        _before_poll: usize,
        poll_cq: function!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        req_notify_cq: function!((*mut ibv_cq, c_int) -> c_int),
        _before_srq: [usize; 7],
        post_srq_recv: function!((*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _before_post: [usize; 4],
        post_send: function!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        post_recv: function!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _rest: [usize; 5],
    }
    struct verbs_context grows Front {
        query_port: function!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        _before_cq: [usize; 24],
        create_cq_ex: function!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        _private: usize,
        query_device_ex: function!((*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize) -> c_int),
        _before_qp: [usize; 5],
        create_qp_ex: function!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        _before_size: [usize; 4],
        _placeholder: u64,
        sz: usize,
        context: ibv_context,
    }
    struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: c_uint,
        max_ee: c_int,
        max_rdd: c_int,
        max_mw: c_int,
        _raw_and_multicast: [c_int; 5],
        max_ah: c_int,
        max_fmr: c_int,
        max_map_per_fmr: c_int,
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    struct ibv_device_attr_ex grows End {
        orig_attr: ibv_device_attr,
        comp_mask: u32,
        _odp_caps: [u64; 3],
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        _offloads: [u64; 13],
        xrc_odp_caps: u32,
        phys_port_cnt_ex: u32,
    }
    struct ibv_port_attr grows End {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    union ibv_gid {
        raw: [u8; 16],
        global: [u64; 2],
    }
    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    struct ibv_async_event {
        element: ibv_async_event_element,
        event_type: c_uint,
    }
    union ibv_async_event_element in ibv_async_event.element {
        cq: *mut ibv_cq,
        qp: *mut ibv_qp,
        srq: *mut ibv_srq,
        port_num: c_int,
    }
}

impl ibv_gid {
    /// Its bytes.
    #[inline]
    pub fn octets(&self) -> [u8; 16] {
        // SAFETY: both members fill it with plain bytes.
        unsafe { self.raw }
    }
}
