/* Connections beginning and ending, and the library as a guest in a process. */
#include "pair.h"

CASE(a_rejection_carries_data) {
	resolve_a(listen_b());
	struct rdma_conn_param asked = {"please", 7, .responder_resources = 3, .initiator_depth = 5};
	CHECK(!rdma_connect(a.id, &asked));
	struct rdma_cm_event *event = next_event(&b, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_conn_param got = event->param.conn;
	CHECK(event->listen_id == listener && got.private_data_len == 7 && !strcmp(got.private_data, "please"));
	CHECK(got.responder_resources == 5 && got.initiator_depth == 3);
	CHECK(rdma_get_dst_port(event->id) == rdma_get_src_port(a.id) && !rdma_reject(event->id, "no", 3));
	event = next_event(&a, RDMA_CM_EVENT_REJECTED);
	CHECK(event->status == -ECONNREFUSED && !strcmp(event->param.conn.private_data, "no"));
}

CASE(a_close_flushes_in_silence) {
	connect_ends();
	CHECK(!receive(&a, 1, part(&a, 0, 8)) && !receive(&b, 2, part(&b, 0, SIZE)) && !receive(&b, 3, part(&b, 0, 8)));
	CHECK(!send_bytes(&a, 4, SIZE) && !rdma_disconnect(a.id));
	expect_disconnection();
	expect(&a, 4, IBV_WC_SUCCESS);
	expect(&a, 1, IBV_WC_WR_FLUSH_ERR);
	/* Only now, since the two queues flush in no fixed order. */
	CHECK(!send_bytes(&a, 5, 8));
	expect(&a, 5, IBV_WC_WR_FLUSH_ERR);
	CHECK(expect(&b, 2, IBV_WC_SUCCESS).byte_len == SIZE);
	expect(&b, 3, IBV_WC_WR_FLUSH_ERR);
	CHECK(!receive(&b, 6, part(&b, 0, 8)) && !rdma_disconnect(b.id) && !is_readable(b.id->verbs->async_fd));
	expect(&b, 6, IBV_WC_WR_FLUSH_ERR);
}

static void expect_success_of(pid_t child) {
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* The server keeps writing, so the client has input as it exits. That has the kernel reset a connection. */
CASE(completed_work_outlives_an_exit) {
	struct sockaddr_in address = listen_b();
	pid_t child = fork();
	if (!child) {
		resolve_a(address);
		CHECK(!rdma_connect(a.id, 0));
		expect_event(&a, RDMA_CM_EVENT_ESTABLISHED);
		for (int id = 0; id < DEPTH; id++)
			CHECK(!send_bytes(&a, id, SIZE));
		for (int id = 0; id < DEPTH; id++)
			expect(&a, id, IBV_WC_SUCCESS);
		exit(0);
	}
	take_request();
	for (int id = 0; id < DEPTH; id++)
		CHECK(!receive(&b, id, part(&b, 0, SIZE)));
	CHECK(!rdma_accept(b.id, 0));
	for (int received = 0; received < DEPTH;) {
		struct ibv_wc wc;
		post(&b, request(DEPTH, IBV_WR_RDMA_WRITE, 0));
		if (ibv_poll_cq(b.cq, 1, &wc) && wc.wr_id != DEPTH)
			CHECK(wc.wr_id == received++ && wc.status == IBV_WC_SUCCESS);
	}
	expect_success_of(child);
}

static void *wait_in(void *call) {
	struct ibv_cq *cq;
	struct ibv_wc wc;
	struct rdma_cm_event *event;
	struct ibv_async_event async;
	switch ((long)call) {
	case 0: ibv_get_cq_event(a.events, &cq, &call); break;
	case 1: rdma_get_cm_event(a.channel, &event); break;
	case 2: ibv_get_async_event(a.id->verbs, &async); break;
	default:
		for (;; pthread_testcancel())
			ibv_poll_cq(a.cq, 1, &wc);
	}
	return (void *)(long)errno;
}

static void ignore(int signal) {}

CASE(waits_end_for_signals_and_cancellation) {
	connect_ends();
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, 0);
	pthread_t thread;
	void *result;
	for (long call = 0; call < 4; call++) {
		pthread_create(&thread, 0, wait_in, (void *)call);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	}
	for (long call = 0; call < 3; call++) {
		pthread_create(&thread, 0, wait_in, (void *)call);
		while (pthread_tryjoin_np(thread, &result))
			pthread_kill(thread, SIGUSR1), usleep(1000);
		CHECK(result == (void *)EINTR);
	}
	/* This would end the process if a thread of the library took it. */
	sigset_t set;
	sigemptyset(&set), sigaddset(&set, SIGTERM), pthread_sigmask(SIG_BLOCK, &set, 0);
	CHECK(!kill(getpid(), SIGTERM) && !receive(&b, 1, part(&b, 0, 8)) && !send_bytes(&a, 2, 8));
	expect(&b, 1, IBV_WC_SUCCESS);
	CHECK(sigwaitinfo(&set, 0) == SIGTERM);
}

CASE(a_child_starts_afresh) {
	connect_ends();
	pid_t child = fork();
	if (!child) {
		CHECK(send_bytes(&a, 1, 8) == EBADF && !ibv_destroy_qp(a.qp) && !rdma_destroy_id(a.id));
		connect_ends();
	}
	if (child)
		expect_success_of(child);
	CHECK(!receive(&b, 2, part(&b, 0, 8)) && !send_bytes(&a, 3, 8));
	expect(&b, 2, IBV_WC_SUCCESS);
}

/* Run with no RTR, as a stock siw connects. */
CASE(a_server_speaks_first) {
	connect_ends();
	CHECK(!receive(&a, 1, part(&a, 0, 8)) && !send_bytes(&b, 2, 8));
	expect(&b, 2, IBV_WC_RETRY_EXC_ERR);
	expect_event(&b, RDMA_CM_EVENT_DISCONNECTED);
}
