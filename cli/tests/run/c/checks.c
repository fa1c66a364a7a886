/* What a card refuses. */
#include "pair.h"

CASE(objects_in_use_stay) {
	connect_ends();
	CHECK(ibv_dealloc_pd(a.pd) == EBUSY && ibv_destroy_cq(a.cq) == EBUSY);
	rdma_destroy_qp(a.id);
	CHECK(ibv_destroy_comp_channel(a.events) == EBUSY && !ibv_destroy_cq(a.cq) && !ibv_destroy_comp_channel(a.events));
	CHECK(ibv_dealloc_pd(a.pd) == EBUSY && !ibv_dereg_mr(a.mr) && !ibv_dealloc_pd(a.pd));
	/* An event that was never taken goes with its id. */
	CHECK(is_readable(a.channel->fd) && !rdma_destroy_id(a.id) && !is_readable(a.channel->fd));
	expect_event(&b, RDMA_CM_EVENT_DISCONNECTED);
}

static int move(struct ibv_qp *qp, enum ibv_qp_state state, int mask) {
	struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1, .path_mtu = IBV_MTU_1024};
	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
}

CASE(states_and_arguments_are_checked) {
	struct sockaddr_in address = listen_b();
	resolve_a(address);
	struct rdma_cm_id *rival;
	CHECK(!rdma_create_id(0, &rival, 0, RDMA_PS_TCP) && rdma_bind_addr(rival, (void *)&address) && errno == EADDRINUSE);
	CHECK(rdma_resolve_route(rival, 1) && errno == EINVAL && rdma_disconnect(rival) && errno == EINVAL);

	int local = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	int path = IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	CHECK(state_of(a.qp) == IBV_QPS_INIT && send_bytes(&a, 1, 8) == EINVAL && move(a.qp, IBV_QPS_RTS, 0) == EINVAL);
	CHECK(move(a.qp, IBV_QPS_RTR, path & ~IBV_QP_DEST_QPN) == EINVAL);
	CHECK(!receive(&a, 2, part(&a, 0, 8)) && !move(a.qp, IBV_QPS_ERR, 0) && !send_bytes(&a, 3, 8));
	expect(&a, 2, IBV_WC_WR_FLUSH_ERR);
	expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
	CHECK(!move(a.qp, IBV_QPS_RESET, 0) && receive(&a, 4, part(&a, 0, 8)) == EINVAL);
	CHECK(move(a.qp, IBV_QPS_INIT, 0) == EINVAL && !move(a.qp, IBV_QPS_INIT, local) && !rdma_connect(a.id, 0));
	take_request();
	CHECK(!rdma_accept(b.id, 0));
	expect_event(&a, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(state_of(a.qp) == IBV_QPS_RTS);

	CHECK(!ibv_reg_mr(a.pd, a.memory, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
	CHECK(!munmap(a.memory + 4096, 4096) && !ibv_reg_mr(a.pd, a.memory, 8192, 0) && errno == EFAULT);
	CHECK(!ibv_create_ah(a.pd, &(struct ibv_ah_attr){}) && errno == EOPNOTSUPP);
	CHECK(rdma_join_multicast(a.id, (void *)&address, 0) == -1 && errno == EOPNOTSUPP);
}

CASE(a_full_queue_refuses) {
	connect_ends();
	struct ibv_send_wr list[DEPTH + 1], *bad;
	for (int id = 0; id <= DEPTH; id++) {
		CHECK(receive(&b, id, part(&b, 0, 8)) == (id < DEPTH ? 0 : ENOMEM));
		list[id] = request(id, IBV_WR_RDMA_WRITE, 0);
		list[id].next = id < DEPTH ? &list[id + 1] : 0;
		list[id].send_flags = id == 1 ? IBV_SEND_SIGNALED : 0;
	}
	CHECK(ibv_post_send(a.qp, list, &bad) == ENOMEM && bad == &list[DEPTH]);
	/* A completion frees its own slot, and those before it. */
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!post(&a, *bad) && !post(&a, *bad) && post(&a, *bad) == ENOMEM);
}

CASE(a_completion_queue_overruns) {
	a.cq_size = 2;
	connect_ends();
	for (int id = 0; id <= a.cq->cqe; id++)
		CHECK(!post(&a, request(id, IBV_WR_RDMA_WRITE, 0)));
	expect_async(a.cq, IBV_EVENT_CQ_ERR);
	CHECK(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){}) < 0);
}

CASE(a_bad_lkey_fails_in_its_turn) {
	connect_ends();
	/* The key is good, in another domain. */
	struct ibv_sge own = part(&a, 0, 8), foreign = part(&b, 0, 8);
	struct ibv_send_wr list[] = {request(1, IBV_WR_RDMA_READ, &own), request(2, IBV_WR_SEND, &foreign), request(3, IBV_WR_SEND, &own)};
	list[0].next = &list[1], list[1].next = &list[2], list[1].send_flags = list[2].send_flags = 0;
	CHECK(!post(&a, list[0]));
	expect(&a, 1, IBV_WC_SUCCESS);
	expect(&a, 2, IBV_WC_LOC_PROT_ERR);
	expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
	expect_disconnection();
	CHECK(state_of(a.qp) == IBV_QPS_ERR);
}

CASE(a_write_beyond_its_region) {
	connect_ends();
	struct ibv_sge sge = part(&a, 0, 9);
	struct ibv_send_wr write = request(1, IBV_WR_RDMA_WRITE, &sge);
	write.wr.rdma.rkey = ibv_reg_mr(b.pd, b.memory, 8, ALL)->rkey;
	memset(a.memory, 1, 9);
	CHECK(!post(&a, write));
	expect_async(b.qp, IBV_EVENT_QP_ACCESS_ERR);
	expect_disconnection();
	CHECK(!b.memory[0] && !b.memory[8]);
}

CASE(a_read_without_the_right) {
	connect_ends();
	struct ibv_sge sge = part(&a, 0, 8);
	b.mr = ibv_reg_mr(b.pd, b.memory, 8, IBV_ACCESS_LOCAL_WRITE);
	CHECK(!post(&a, request(1, IBV_WR_RDMA_READ, &sge)));
	expect(&a, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_shared_region_cannot_be_invalidated) {
	connect_ends();
	struct ibv_send_wr close = request(1, IBV_WR_SEND_WITH_INV, 0);
	close.invalidate_rkey = ibv_reg_mr(b.pd, b.memory, 8, ALL)->rkey;
	CHECK(!receive(&b, 2, part(&b, 0, 0)) && !receive(&b, 3, part(&b, 0, 0)) && !post(&a, close));
	CHECK(expect(&b, 2, IBV_WC_SUCCESS).invalidated_rkey == close.invalidate_rkey);
	CHECK(ibv_create_qp(b.pd, &(struct ibv_qp_init_attr){0, b.cq, b.cq, .qp_type = IBV_QPT_RC}));
	close.invalidate_rkey = b.mr->rkey;
	CHECK(!post(&a, close));
	expect(&b, 3, IBV_WC_WR_FLUSH_ERR);
	expect_disconnection();
}

CASE(a_deregistered_rkey) {
	connect_ends();
	struct ibv_sge sge = part(&a, 0, 8);
	struct ibv_send_wr add = request(1, IBV_WR_ATOMIC_FETCH_AND_ADD, &sge);
	CHECK(!ibv_dereg_mr(b.mr) && !munmap(b.memory, SIZE) && !post(&a, add));
	expect(&a, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_deregistered_receive) {
	connect_ends();
	CHECK(!receive(&b, 1, part(&b, 0, 8)) && !ibv_dereg_mr(b.mr) && !mprotect(b.memory, SIZE, PROT_NONE));
	b.mr = 0;
	CHECK(!send_bytes(&a, 2, 8));
	expect(&b, 1, IBV_WC_LOC_PROT_ERR);
	expect_disconnection();
}

CASE(a_short_receive) {
	connect_ends();
	CHECK(!receive(&b, 1, part(&b, 0, 4)) && !receive(&b, 2, part(&b, 0, 8)) && !send_bytes(&a, 3, 8));
	expect(&b, 1, IBV_WC_LOC_LEN_ERR);
	expect(&b, 2, IBV_WC_WR_FLUSH_ERR);
	expect_disconnection();
}

CASE(no_receive) {
	connect_ends();
	CHECK(!send_bytes(&a, 1, 8));
	expect_async(b.qp, IBV_EVENT_QP_REQ_ERR);
	expect_disconnection();
}
