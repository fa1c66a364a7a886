//! The structures and constants of `infiniband/verbs.h` and `rdma/rdma_cma.h`, under their C names.
//!
//! A `prefix` is the start of a structure that only the libraries allocate. A field whose name
//! begins with an underscore stands for members that are not used here.

use std::ffi::{c_char, c_int, c_uint, c_void};

use nix::libc::sockaddr_storage;

macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(in crate::rnic) struct $name {
                $(pub(in crate::rnic) $field: $type,)*
            }

            structures!(@default $extent $name);
        )*

        #[cfg(test)]
        pub(super) const STRUCTURES: &[super::layout::Structure] = &[$(super::layout::Structure {
            name: stringify!($name),
            whole: matches!(stringify!($extent).as_bytes(), b"whole"),
            size: size_of::<$name>(),
            fields: &[$((
                [$($path,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            ),)*],
        },)*];
    };
    (@default prefix $name:ident) => {};
    (@default whole $name:ident) => {
        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: every member is a number or a raw pointer.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub(in crate::rnic) const $name: c_uint = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($name), $name),)*];
    };
}

type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

structures! {
    prefix ibv_device {
        _ops: [usize; 2],
        _node_type: c_int,
        transport_type: c_uint,
        name: [c_char; 64],
    }
    prefix ibv_context_ops {
        _before_poll: [usize; 11],
        poll_cq: unsafe extern "C" fn(*mut c_void, c_int, *mut ibv_wc) -> c_int,
        req_notify_cq: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
        _before_srq: [usize; 7],
        post_srq_recv: Option<Post<c_void, ibv_recv_wr>>,
        _before_post: [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        _rest: [usize; 5],
    }
    prefix ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        _cmd_fd: c_int,
        async_fd: c_int,
    }
    whole ibv_device_attr {
        _identity: [u64; 12],
        vendor_id: u32,
        vendor_part_id: u32,
        _hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        _device_cap_flags: c_uint,
        max_sge: c_int,
        _before_cqe: [c_int; 2],
        max_cqe: c_int,
        max_mr: c_int,
        _max_pd: c_int,
        max_qp_rd_atom: c_int,
        _before_init: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _max_ee_init_rd_atom: c_int,
        atomic_cap: c_uint,
        _before_srq: [c_int; 11],
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        _rest: u32,
    }
    whole ibv_async_event {
        qp as "element.qp": *mut ibv_qp,
        event_type: c_uint,
    }
    prefix ibv_mr {
        _before_keys: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }
    prefix ibv_comp_channel {
        _context: usize,
        fd: c_int,
    }
    prefix ibv_qp {
        _before_number: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }
    whole ibv_qp_init_attr {
        _qp_context: usize,
        send_cq: *mut c_void,
        recv_cq: *mut c_void,
        srq: *mut c_void,
        max_send_wr as "cap.max_send_wr": u32,
        max_recv_wr as "cap.max_recv_wr": u32,
        max_send_sge as "cap.max_send_sge": u32,
        max_recv_sge as "cap.max_recv_sge": u32,
        max_inline_data as "cap.max_inline_data": u32,
        qp_type: c_uint,
        _sq_sig_all: c_int,
    }
    whole ibv_qp_attr {
        qp_state: c_uint,
        _rest: [u64; 17],
    }
    whole ibv_srq_init_attr {
        _srq_context: usize,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        _srq_limit: u32,
    }
    whole ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *const ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_or_rkey as "invalidate_rkey": u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey_or_operand as "wr.atomic.compare_add": u64,
        swap as "wr.atomic.swap": u64,
        atomic_rkey as "wr.atomic.rkey": u32,
        _rest: [u64; 7],
    }
    whole ibv_recv_wr {
        wr_id: u64,
        _next: usize,
        sg_list: *const ibv_sge,
        num_sge: c_int,
    }
    whole ibv_wc {
        wr_id: u64,
        status: c_uint,
        _opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_or_rkey as "invalidated_rkey": u32,
        _numbers: [u32; 2],
        wc_flags: c_uint,
        _rest: [u16; 3],
    }
    whole rdma_event_channel {
        fd: c_int,
    }
    prefix rdma_cm_id {
        verbs: *mut ibv_context,
        _before_qp: [usize; 2],
        qp: *mut ibv_qp,
        source as "route.addr.src_storage": sockaddr_storage,
        destination as "route.addr.dst_storage": sockaddr_storage,
    }
    whole rdma_conn_param {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        _rest: [u8; 9],
    }
    prefix rdma_cm_event {
        id: *mut rdma_cm_id,
        _listen_id: usize,
        event: c_uint,
        status: c_int,
        conn as "param.conn": rdma_conn_param,
    }
}

impl ibv_send_wr {
    /// Sets `wr.rdma.rkey`, which lies over the first bytes of an atomic's operand.
    #[inline]
    pub(in crate::rnic) fn set_rkey(&mut self, rkey: u32) {
        let shift = if cfg!(target_endian = "big") { 32 } else { 0 };
        self.rkey_or_operand = u64::from(rkey) << shift;
    }
}

constants! {
    IBV_TRANSPORT_IWARP = 1,
    IBV_ATOMIC_NONE = 0,
    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_WRITE = 2,
    IBV_ACCESS_REMOTE_READ = 4,
    IBV_ACCESS_REMOTE_ATOMIC = 8,
    IBV_QPT_RC = 2,
    IBV_QP_STATE = 1,
    IBV_QPS_SQE = 5,
    IBV_QPS_ERR = 6,
    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    IBV_WR_SEND = 2,
    IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    IBV_WR_SEND_WITH_INV = 9,
    IBV_SEND_SIGNALED = 2,
    IBV_SEND_SOLICITED = 4,
    IBV_SEND_INLINE = 8,
    IBV_WC_WITH_IMM = 2,
    IBV_WC_WITH_INV = 8,
    IBV_WC_SUCCESS = 0,
    IBV_WC_LOC_LEN_ERR = 1,
    IBV_WC_LOC_QP_OP_ERR = 2,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_BAD_RESP_ERR = 7,
    IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_REM_OP_ERR = 11,
    IBV_WC_RETRY_EXC_ERR = 12,
    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_SRQ_ERR = 14,
    RDMA_PS_TCP = 0x106,
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ADDR_ERROR = 1,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_ROUTE_ERROR = 3,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_ERROR = 6,
    RDMA_CM_EVENT_UNREACHABLE = 7,
    RDMA_CM_EVENT_REJECTED = 8,
    RDMA_CM_EVENT_ESTABLISHED = 9,
    RDMA_CM_EVENT_DISCONNECTED = 10,
    RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
}
