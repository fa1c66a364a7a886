/* Work that succeeds. */
#include "pair.h"

CASE(each_operation_moves_its_data) {
	connect_ends();
	memcpy(a.memory, "0123456789", 10);

	/* One list: an unsignalled gather, then a Send that is inline. */
	struct ibv_sge gather[] = {part(&a, 5, 5), part(&a, 0, 5)}, scatter[] = {part(&b, 100, 3), part(&b, 200, 9)};
	struct ibv_sge loose = {(uintptr_t) "inline", 6, 0};
	struct ibv_recv_wr split = {1, 0, scatter, 2}, *bad;
	CHECK(!ibv_post_recv(b.qp, &split, &bad) && !receive(&b, 2, part(&b, 300, 64)));
	struct ibv_send_wr first = request(3, IBV_WR_SEND, gather), second = request(4, IBV_WR_SEND, &loose);
	first.num_sge = 2, first.send_flags = 0, first.next = &second, second.send_flags |= IBV_SEND_INLINE;
	CHECK(!post(&a, first) && expect(&a, 4, IBV_WC_SUCCESS).opcode == IBV_WC_SEND);
	CHECK(expect(&b, 1, IBV_WC_SUCCESS).byte_len == 10 && expect(&b, 2, IBV_WC_SUCCESS).byte_len == 6);
	CHECK(!strcmp(b.memory + 100, "567") && !strcmp(b.memory + 200, "8901234") && !strcmp(b.memory + 300, "inline"));

	/* A region that the peer knows by another address. */
	struct ibv_mr *moved = ibv_reg_mr_iova(b.pd, b.memory + 4096, 4096, 0x1000000, ALL);
	struct ibv_sge source = part(&a, 0, 10), sink = part(&a, 64, 10);
	struct ibv_send_wr write = request(5, IBV_WR_RDMA_WRITE_WITH_IMM, &source);
	write.wr.rdma.remote_addr = 0x1000002, write.wr.rdma.rkey = moved->rkey, write.imm_data = htonl(0x01020304);
	CHECK(!receive(&b, 6, part(&b, 0, 0)) && !post(&a, write));
	CHECK(expect(&a, 5, IBV_WC_SUCCESS).opcode == IBV_WC_RDMA_WRITE);
	struct ibv_wc wc = expect(&b, 6, IBV_WC_SUCCESS);
	CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wc_flags == IBV_WC_WITH_IMM && wc.byte_len == 10);
	CHECK(wc.imm_data == write.imm_data && !strcmp(b.memory + 4098, "0123456789"));

	/* The fence has the Send wait for what the Read brings. */
	struct ibv_send_wr read = request(7, IBV_WR_RDMA_READ, &sink), fenced = request(8, IBV_WR_SEND, &sink);
	read.wr = write.wr, read.next = &fenced, fenced.send_flags |= IBV_SEND_FENCE;
	CHECK(!receive(&b, 9, part(&b, 400, 64)) && !post(&a, read));
	CHECK(expect(&a, 7, IBV_WC_SUCCESS).byte_len == 10 && expect(&a, 8, IBV_WC_SUCCESS).opcode == IBV_WC_SEND);
	CHECK(expect(&b, 9, IBV_WC_SUCCESS).byte_len == 10 && !strcmp(b.memory + 400, "0123456789"));

	uint64_t *word = (uint64_t *)b.memory, *before = (uint64_t *)(a.memory + 128);
	struct ibv_sge result = part(&a, 128, 8);
	struct ibv_send_wr add = request(10, IBV_WR_ATOMIC_FETCH_AND_ADD, &result);
	struct ibv_send_wr swap = request(11, IBV_WR_ATOMIC_CMP_AND_SWP, &result);
	*word = 40, add.wr.atomic.compare_add = 2, swap.wr.atomic.compare_add = 42, swap.wr.atomic.swap = 7;
	CHECK(!post(&a, add) && expect(&a, 10, IBV_WC_SUCCESS).opcode == IBV_WC_FETCH_ADD && *before == 40);
	CHECK(!post(&a, swap) && expect(&a, 11, IBV_WC_SUCCESS).opcode == IBV_WC_COMP_SWAP && *before == 42 && *word == 7);
}

CASE(the_extended_interface_posts_all_or_nothing) {
	connect_ends();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	CHECK(qp && !receive(&b, 1, part(&b, 64, 64)));
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (int spoiled = 1; spoiled >= 0; spoiled--) {
		ibv_wr_start(qp);
		qp->wr_id = 10 + spoiled;
		ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.memory);
		ibv_wr_set_inline_data(qp, "written", 7);
		qp->wr_id = 20;
		ibv_wr_send(qp);
		struct ibv_sge list[] = {part(&a, 0, 1), part(&a, 1, 2), part(&a, 3, 1)};
		ibv_wr_set_sge_list(qp, 2 + spoiled, list);
		CHECK(ibv_wr_complete(qp) == (spoiled ? EINVAL : 0));
	}
	expect(&a, 10, IBV_WC_SUCCESS);
	expect(&a, 20, IBV_WC_SUCCESS);
	struct ibv_poll_cq_attr attr = {};
	while (ibv_start_poll(b.cq_ex, &attr) == ENOENT)
		usleep(100);
	CHECK(b.cq_ex->wr_id == 1 && ibv_wc_read_opcode(b.cq_ex) == IBV_WC_RECV && ibv_wc_read_byte_len(b.cq_ex) == 3);
	CHECK(ibv_next_poll(b.cq_ex) == ENOENT && !strcmp(b.memory, "written"));
	ibv_end_poll(b.cq_ex);
}

CASE(a_window_opens_and_closes) {
	connect_ends();
	strcpy(b.memory + 8, "window");
	struct ibv_mw *window = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
	struct ibv_sge sink = part(&a, 0, 6);
	struct ibv_send_wr bind = request(1, IBV_WR_BIND_MW, 0), read = request(2, IBV_WR_RDMA_READ, &sink);
	bind.bind_mw.mw = window, bind.bind_mw.rkey = window->rkey;
	bind.bind_mw.bind_info = (struct ibv_mw_bind_info){b.mr, (uintptr_t)b.memory + 8, 6, IBV_ACCESS_REMOTE_READ};
	read.wr.rdma.remote_addr += 8;
	for (int by_peer = 0; by_peer < 2; by_peer++) {
		uint32_t rkey = read.wr.rdma.rkey = bind.bind_mw.rkey = ibv_inc_rkey(bind.bind_mw.rkey);
		CHECK(!post(&b, bind) && expect(&b, 1, IBV_WC_SUCCESS).opcode == IBV_WC_BIND_MW);
		memset(a.memory, 0, 6);
		CHECK(!post(&a, read) && expect(&a, 2, IBV_WC_SUCCESS).byte_len == 6 && !strcmp(a.memory, "window"));
		CHECK(ibv_dereg_mr(b.mr) == EBUSY);
		struct ibv_send_wr close = request(3, by_peer ? IBV_WR_SEND_WITH_INV : IBV_WR_LOCAL_INV, 0);
		close.invalidate_rkey = rkey;
		if (by_peer) {
			CHECK(!receive(&b, 4, part(&b, 0, 0)) && !post(&a, close) && !expect(&a, 3, IBV_WC_SUCCESS).byte_len);
			struct ibv_wc wc = expect(&b, 4, IBV_WC_SUCCESS);
			CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == rkey);
		} else {
			CHECK(!post(&b, close) && expect(&b, 3, IBV_WC_SUCCESS).opcode == IBV_WC_LOCAL_INV);
		}
	}
	CHECK(!post(&a, read));
	expect(&a, 2, IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dealloc_mw(window) && !ibv_dereg_mr(b.mr));
}

CASE(a_shared_queue_serves_and_warns) {
	b.shared = 1;
	connect_ends();
	for (int id = 0; id < 5; id++)
		CHECK(receive(&b, id, part(&b, 0, 8)) == (id < 4 ? 0 : ENOMEM));
	CHECK(!ibv_modify_srq(b.srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
	for (int id = 0; id < 2; id++) {
		CHECK(!is_readable(b.id->verbs->async_fd) && !send_bytes(&a, id, 8));
		expect(&b, id, IBV_WC_SUCCESS);
	}
	expect_async(b.srq, IBV_EVENT_SRQ_LIMIT_REACHED);
	CHECK(ibv_destroy_srq(b.srq) == EBUSY && !rdma_disconnect(a.id));
	expect_async(b.qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

CASE(an_event_comes_once_for_each_request) {
	connect_ends();
	struct ibv_cq *cq;
	void *context;
	struct ibv_send_wr urgent = request(0, IBV_WR_SEND, 0);
	urgent.send_flags |= IBV_SEND_SOLICITED;
	for (int id = 0; id < 3; id++)
		CHECK(!receive(&b, id, part(&b, 0, 8)));
	CHECK(!ibv_req_notify_cq(b.cq, 1) && !send_bytes(&a, 0, 8));
	expect(&b, 0, IBV_WC_SUCCESS);
	CHECK(!is_readable(b.events->fd) && !post(&a, urgent));
	CHECK(!ibv_get_cq_event(b.events, &cq, &context) && cq == b.cq && context == &b);
	ibv_ack_cq_events(cq, 1);
	CHECK(!post(&a, urgent));
	expect(&b, 1, IBV_WC_SUCCESS);
	expect(&b, 2, IBV_WC_SUCCESS);
	fcntl(b.events->fd, F_SETFL, O_NONBLOCK);
	CHECK(ibv_get_cq_event(b.events, &cq, &context) == -1 && errno == EAGAIN);
}

static void *scribble(void *memory) {
	for (unsigned value = 0;; value++)
		memset(memory, value, SIZE);
	return 0;
}

/* A CRC that was taken of other bytes than were sent would end the connection. */
CASE(posted_memory_may_change) {
	connect_ends();
	pthread_t thread;
	pthread_create(&thread, 0, scribble, a.memory);
	struct ibv_sge all = part(&a, 0, SIZE);
	for (int round = 0; round < 100; round++) {
		CHECK(!post(&a, request(1, IBV_WR_RDMA_WRITE, &all)) && !post(&a, request(2, IBV_WR_RDMA_READ, 0)));
		expect(&a, 1, IBV_WC_SUCCESS);
		expect(&a, 2, IBV_WC_SUCCESS);
	}
}
