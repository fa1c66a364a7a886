/* What InfiniBand promises of reliable-connected queue pairs. Linux's rxe is the reference. */
#include <sys/resource.h>

#include "direct.h"

/* For the next connection. The timeout is 4.096 us << timeout, and the RNR timer's 14 means 1.28 ms. */
static int timeout = 19, retry_cnt = 7, rnr_retry = 7, min_rnr_timer = 14;

static void move_to_rtr(struct ibv_qp *qp, uint32_t peer) {
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .ah_attr = route(),
		.max_dest_rd_atomic = 4, .min_rnr_timer = min_rnr_timer,
	};
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
}

static void move_to_rts(struct ibv_qp *qp, uint32_t peer) {
	move_to_rtr(qp, peer);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTS, .timeout = timeout, .retry_cnt = retry_cnt, .rnr_retry = rnr_retry, .max_rd_atomic = 4,
	};
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Each call makes fresh ends, and in the other order, since their numbers may decide which one dials. */
static void create_ends(size_t size) {
	static int calls;
	create_end(calls % 2 ? &b : &a, IBV_QPT_RC, size);
	create_end(calls++ % 2 ? &a : &b, IBV_QPT_RC, size);
}

static void join(struct end *one, struct end *other) {
	move_to_rts(one->qp, other->qp->qp_num);
	move_to_rts(other->qp, one->qp->qp_num);
}

static void create_joined(size_t size) {
	create_ends(size);
	join(&a, &b);
}

/* Posts a signalled request between the same offset of both ends' memory. */
static void start(struct end *from, struct end *to, uint64_t id, enum ibv_wr_opcode opcode, size_t at, uint32_t len) {
	struct ibv_sge sge = part(from, at, len);
	struct ibv_send_wr wr = {id, 0, &sge, len > 0, opcode, IBV_SEND_SIGNALED, .imm_data = htonl(id)};
	wr.wr.rdma.remote_addr = (uintptr_t)to->memory + at, wr.wr.rdma.rkey = to->mr->rkey;
	CHECK(!post(from, wr));
}

/* Writes to the last bytes of the first MiB, and reads them back. */
static void write_and_read(struct end *from, struct end *to, char byte) {
	memset(from->memory + MIB - 64, byte, 64);
	start(from, to, 1000, IBV_WR_RDMA_WRITE, MIB - 64, 64);
	expect(from, 1000, IBV_WC_SUCCESS);
	memset(from->memory + MIB - 64, 0, 64);
	start(from, to, 1001, IBV_WR_RDMA_READ, MIB - 64, 64);
	expect(from, 1001, IBV_WC_SUCCESS);
	CHECK(holds(from->memory + MIB - 64, byte, 64));
}

CASE(completed_work_has_landed) {
	create_joined(MIB);
	for (int round = 1; round <= 200; round++) {
		uint32_t len = round % 10 < 2 ? 256 << 10 : 100;
		int sends = round % 2;
		memset(a.memory, round, len);
		CHECK(!sends || !receive(&b, round, part(&b, 0, len)));
		start(&a, &b, round, sends ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 0, len);
		struct ibv_wc wc;
		while (!ibv_poll_cq(a.cq, 1, &wc))
			;
		CHECK(wc.status == IBV_WC_SUCCESS && holds(b.memory, round, len));
		CHECK(!sends || expect(&b, round, IBV_WC_SUCCESS).byte_len == len);
	}
}

CASE(posts_wait_for_the_peer_to_reach_rtr) {
	for (int order = 0; order < 2; order++) {
		create_ends(MIB);
		move_to_rts(a.qp, b.qp->qp_num);
		memset(a.memory, 'w', 128);
		CHECK(!receive(&b, 3, part(&b, 64, 64)));
		start(&a, &b, 1, IBV_WR_RDMA_WRITE, 0, 64);
		start(&a, &b, 2, IBV_WR_SEND, 64, 64);
		expect_nothing(&a, 200);
		CHECK(holds(b.memory, 0, 128));
		move_to_rtr(b.qp, a.qp->qp_num);
		expect(&a, 1, IBV_WC_SUCCESS);
		expect(&a, 2, IBV_WC_SUCCESS);
		expect(&b, 3, IBV_WC_SUCCESS);
		CHECK(holds(b.memory, 'w', 128) && state_of(b.qp) == IBV_QPS_RTR);
	}
}

CASE(a_queue_pair_connects_to_itself) {
	create_end(&a, IBV_QPT_RC, MIB);
	move_to_rts(a.qp, a.qp->qp_num);
	struct end upper = a;
	upper.memory += 64;
	memset(a.memory, 's', 64);
	start(&a, &upper, 1, IBV_WR_RDMA_WRITE, 0, 64);
	expect(&a, 1, IBV_WC_SUCCESS);
	start(&a, &upper, 2, IBV_WR_RDMA_READ, 1024, 64);
	expect(&a, 2, IBV_WC_SUCCESS);
	upper.memory += 64;
	start(&upper, &a, 3, IBV_WR_RDMA_READ, 0, 64);
	expect(&a, 3, IBV_WC_SUCCESS);
	/* The Send and the receive may complete in either order. */
	CHECK(!receive(&a, 4, part(&a, 192, 64)));
	start(&a, &a, 4, IBV_WR_SEND, 0, 64);
	CHECK(expect(&a, 4, IBV_WC_SUCCESS).opcode + expect(&a, 4, IBV_WC_SUCCESS).opcode == IBV_WC_SEND + IBV_WC_RECV);
	CHECK(holds(a.memory, 's', 256));
}

static void reset(struct end *end) {
	move_to(end->qp, IBV_QPS_RESET);
	initialise(end->qp);
}

CASE(a_queue_pair_is_reset_and_used_again) {
	struct end c = {0};
	create_joined(MIB);
	create_end(&c, IBV_QPT_RC, MIB);
	write_and_read(&a, &b, 1);
	for (int round = 2; round < 10; round++) {
		struct end *peer = round % 3 ? &b : &c;
		/* A reset drops this without a completion. */
		CHECK(!receive(&a, 1, part(&a, 0, 64)));
		reset(&a);
		reset(peer);
		round % 2 ? join(&a, peer) : join(peer, &a);
		CHECK(!receive(&a, round, part(&a, 0, 64)));
		start(peer, &a, 2, IBV_WR_SEND, 0, 64);
		expect(peer, 2, IBV_WC_SUCCESS);
		expect(&a, round, IBV_WC_SUCCESS);
		write_and_read(&a, peer, round);
	}
}

/* Posts five requests at once, of which the third is refused. The second and the last are unsignalled. */
static void refuse(enum ibv_wr_opcode opcode, size_t at, uint32_t wrong_key, enum ibv_wc_status status) {
	for (int signalled = 0; signalled < 2; signalled++) {
		create_joined(MIB);
		memset(a.memory, 'e', 5 * 64);
		CHECK(!receive(&b, 9, part(&b, 4096, 63)));
		struct ibv_sge sge[5];
		struct ibv_send_wr wr[5], *bad;
		for (int i = 0; i < 5; i++) {
			sge[i] = part(&a, i * 64, 64);
			wr[i] = request(i, i == 2 ? opcode : IBV_WR_RDMA_WRITE, &sge[i]);
			wr[i].wr.rdma.remote_addr += i == 2 ? at : i * 64;
			wr[i].send_flags = i % 3 == 0 || (i == 2 && signalled) ? IBV_SEND_SIGNALED : 0;
			wr[i].next = i < 4 ? &wr[i + 1] : 0;
		}
		wr[2].wr.rdma.rkey ^= wrong_key;
		CHECK(!ibv_post_send(a.qp, wr, &bad));
		expect(&a, 0, IBV_WC_SUCCESS);
		expect(&a, 2, status);
		expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
		expect(&a, 4, IBV_WC_WR_FLUSH_ERR);
		CHECK(holds(b.memory, 'e', 128) && holds(b.memory + 128, 0, 192) && state_of(a.qp) == IBV_QPS_ERR);
		if (opcode == IBV_WR_SEND)
			expect(&b, 9, is_rxe() ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_LOC_LEN_ERR);
	}
}

CASE(a_bad_rkey_fails_its_own_request) {
	refuse(IBV_WR_RDMA_WRITE, 128, 0x55, IBV_WC_REM_ACCESS_ERR);
	refuse(IBV_WR_RDMA_READ, 128, 0x55, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_bad_range_fails_its_own_request) {
	refuse(IBV_WR_RDMA_WRITE, MIB - 63, 0, IBV_WC_REM_ACCESS_ERR);
	refuse(IBV_WR_RDMA_READ, MIB - 63, 0, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_short_receive_fails_its_own_send) {
	open_device();
	refuse(IBV_WR_SEND, 0, 0, is_rxe() ? IBV_WC_REM_OP_ERR : IBV_WC_REM_INV_REQ_ERR);
}

CASE(rnr_retries_run_out) {
	for (rnr_retry = 0; rnr_retry <= 3; rnr_retry += 3) {
		create_joined(MIB);
		start(&a, &b, 1, IBV_WR_RDMA_WRITE, 0, 64);
		start(&a, &b, 2, IBV_WR_SEND, 0, 64);
		start(&a, &b, 3, IBV_WR_RDMA_WRITE, 0, 64);
		expect(&a, 1, IBV_WC_SUCCESS);
		expect(&a, 2, IBV_WC_RNR_RETRY_EXC_ERR);
		expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
	}
}

static void receive_late(int milliseconds) {
	create_joined(MIB);
	start(&a, &b, 1, IBV_WR_SEND, 0, 64);
	expect_nothing(&a, milliseconds);
	CHECK(!receive(&b, 2, part(&b, 0, 64)));
	expect(&a, 1, IBV_WC_SUCCESS);
	expect(&b, 2, IBV_WC_SUCCESS);
}

CASE(a_send_waits_as_long_as_rnr_retry_allows) {
	receive_late(1500);
	/* Six times 655 ms. */
	rnr_retry = 6, min_rnr_timer = 0;
	receive_late(50);
}

static void serve_while_sends_wait(int count, uint32_t len) {
	create_joined(LARGE);
	memset(a.memory + MIB, 'm', len);
	for (int id = 0; id < count; id++)
		start(&a, &b, id, IBV_WR_SEND, MIB, len);
	expect_nothing(&a, 100);
	for (int round = 1; round <= 3; round++)
		write_and_read(&b, &a, round);
	for (int id = 0; id < count; id++)
		CHECK(!receive(&b, id, part(&b, MIB, len)));
	for (int id = 0; id < count; id++) {
		expect(&a, id, IBV_WC_SUCCESS);
		CHECK(expect(&b, id, IBV_WC_SUCCESS).byte_len == len);
	}
	CHECK(holds(b.memory + MIB, 'm', len));
}

CASE(a_waiting_send_leaves_the_other_direction_free) {
	serve_while_sends_wait(1, 64);
}

CASE(many_waiting_sends_leave_the_other_direction_free) {
	serve_while_sends_wait(64, MIB);
}

CASE(a_huge_waiting_send_leaves_the_other_direction_free) {
	serve_while_sends_wait(1, 32 * MIB);
}

CASE(a_write_stays_behind_a_waiting_send) {
	create_joined(MIB);
	memset(a.memory, 'o', 128);
	start(&a, &b, 1, IBV_WR_SEND, 0, 64);
	start(&a, &b, 2, IBV_WR_RDMA_WRITE, 64, 64);
	write_and_read(&b, &a, 1);
	expect_nothing(&a, 200);
	CHECK(holds(b.memory, 0, 128) && !receive(&b, 3, part(&b, 0, 64)));
	expect(&a, 1, IBV_WC_SUCCESS);
	expect(&a, 2, IBV_WC_SUCCESS);
	CHECK(holds(b.memory, 'o', 128));
}

CASE(immediate_data_takes_one_receive) {
	create_joined(MIB);
	uint32_t lengths[] = {0, 1, 1000, 200000};
	for (int id = 0; id < 8; id++) {
		uint32_t sends = id % 2, len = lengths[id / 2];
		memset(a.memory, id, len);
		/* A Write needs no room in its receive. */
		struct ibv_sge sge = part(&b, 0, MIB);
		struct ibv_recv_wr wr = {id, 0, &sge, sends}, *bad;
		CHECK(!ibv_post_recv(b.qp, &wr, &bad));
		start(&a, &b, id, sends ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM, 0, len);
		struct ibv_wc wc = expect(&b, id, IBV_WC_SUCCESS);
		CHECK(wc.opcode == (sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM) && wc.byte_len == len);
		CHECK(wc.wc_flags & IBV_WC_WITH_IMM && ntohl(wc.imm_data) == id && (!len || holds(b.memory, id, len)));
		CHECK(expect(&a, id, IBV_WC_SUCCESS).opcode == (sends ? IBV_WC_SEND : IBV_WC_RDMA_WRITE));
	}
	CHECK(!receive(&b, 8, part(&b, 0, 64)));
	start(&a, &b, 8, IBV_WR_SEND, 0, 64);
	CHECK(!(expect(&b, 8, IBV_WC_SUCCESS).wc_flags & IBV_WC_WITH_IMM));
}

static void expect_retries_to_run_out(struct end *from, struct end *to) {
	start(from, to, 1, IBV_WR_RDMA_WRITE, 0, 64);
	start(from, to, 2, IBV_WR_SEND, 0, 64);
	expect(from, 1, IBV_WC_RETRY_EXC_ERR);
	expect(from, 2, IBV_WC_WR_FLUSH_ERR);
}

CASE(a_peer_that_never_comes_exceeds_the_retries) {
	timeout = 14, retry_cnt = 1;
	for (int order = 0; order < 2; order++) {
		create_ends(MIB);
		move_to_rts(a.qp, b.qp->qp_num);
		expect_retries_to_run_out(&a, &b);
	}
}

CASE(a_destroyed_peer_shows_only_to_a_sender) {
	timeout = 16, retry_cnt = 3;
	for (int order = 0; order < 2; order++) {
		create_joined(MIB);
		write_and_read(&a, &b, 1);
		CHECK(!receive(&a, 9, part(&a, 0, 64)) && !ibv_destroy_qp(b.qp));
		expect_nothing(&a, 200);
		CHECK(state_of(a.qp) == IBV_QPS_RTS && !is_readable(context->async_fd));
		start(&a, &b, 1, IBV_WR_SEND, 0, 64);
		expect(&a, 1, IBV_WC_RETRY_EXC_ERR);
		expect(&a, 9, IBV_WC_WR_FLUSH_ERR);
	}
}

CASE(the_last_wqe_event_leaves_the_shared_queue_whole) {
	b.shared = 1;
	create_joined(MIB);
	write_and_read(&a, &b, 1);
	CHECK(!receive(&b, 7, part(&b, 0, 64)));
	move_to(b.qp, IBV_QPS_ERR);
	expect_last_wqe(b.qp);
	/* UCX waits for it also on a queue pair that was never connected. */
	b.qp = add_qp(&b, IBV_QPT_RC);
	move_to(b.qp, IBV_QPS_ERR);
	expect_last_wqe(b.qp);

	a.qp = add_qp(&a, IBV_QPT_RC), b.qp = add_qp(&b, IBV_QPT_RC);
	join(&a, &b);
	start(&a, &b, 1, IBV_WR_SEND, 0, 64);
	expect(&b, 7, IBV_WC_SUCCESS);
}

/* The rest are for our device alone. */

CASE(thousands_of_queue_pairs_connect) {
	enum { PAIRS = 1500 };
	static struct ibv_qp *left[PAIRS], *right[PAIRS];
	struct rlimit limit;
	CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = 1024;
	CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
	a.cq_size = PAIRS;
	create_ends(MIB);
	for (int i = 0; i < PAIRS; i++)
		left[i] = add_qp(&a, IBV_QPT_RC), right[i] = add_qp(&b, IBV_QPT_RC);
	for (int i = 0; i < PAIRS; i++) {
		a.qp = left[i];
		move_to_rts(a.qp, right[PAIRS - 1 - i]->qp_num);
		((int *)a.memory)[i] = i + 1;
		start(&a, &b, i, IBV_WR_RDMA_WRITE, i * sizeof i, sizeof i);
	}
	for (int i = 0; i < PAIRS; i++)
		move_to_rts(right[i], left[PAIRS - 1 - i]->qp_num);
	struct ibv_wc wc;
	for (int i = 0; i < PAIRS; i++) {
		while (!ibv_poll_cq(a.cq, 1, &wc))
			usleep(100);
		CHECK(wc.status == IBV_WC_SUCCESS && ((int *)b.memory)[wc.wr_id] == wc.wr_id + 1);
	}
	for (int i = 0; i < PAIRS; i++)
		CHECK(!ibv_destroy_qp(left[i]) && !ibv_destroy_qp(right[i]));
}

CASE(only_the_named_peer_is_let_in) {
	struct end lower = {0}, higher = {0};
	create_end(&lower, IBV_QPT_RC, MIB);
	create_ends(MIB);
	create_end(&higher, IBV_QPT_RC, MIB);
	move_to_rts(b.qp, a.qp->qp_num);
	timeout = 14, retry_cnt = 1;
	for (struct end *stranger = &lower; stranger; stranger = stranger == &lower ? &higher : 0) {
		memset(stranger->memory, 'x', 64);
		move_to_rts(stranger->qp, b.qp->qp_num);
		expect_retries_to_run_out(stranger, &b);
	}
	timeout = 19, retry_cnt = 7;
	move_to_rts(a.qp, b.qp->qp_num);
	write_and_read(&a, &b, 1);
	CHECK(holds(b.memory, 0, 64));
}

CASE(a_killed_peer_fails_the_work_that_waits) {
	int ends[2];
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	pid_t child = fork();
	/* No timer ends this wait for hours. */
	timeout = 31;
	create_end(&a, IBV_QPT_RC, MIB);
	uint32_t peer;
	CHECK(write(ends[!child], &a.qp->qp_num, 4) == 4 && read(ends[!child], &peer, 4) == 4);
	move_to_rts(a.qp, peer);
	if (!child) {
		CHECK(!receive(&a, 1, part(&a, 0, 64)) && !close(ends[0]));
		_exit(read(ends[1], &peer, 1));
	}
	for (int id = 1; id <= 3; id++)
		start(&a, &a, id, IBV_WR_SEND, 0, 64);
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!kill(child, SIGKILL));
	expect(&a, 2, IBV_WC_RETRY_EXC_ERR);
	expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
}
