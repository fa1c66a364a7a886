/* Address handles and UD queue pairs. */
#include <netinet/ip.h>

#include "direct.h"

#define GRH 40

static struct ibv_ah *ah;

static void make_ready(struct ibv_qp *qp) {
	move_to(qp, IBV_QPS_RTR);
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

static void create_ends(void) {
	create_end(&a, IBV_QPT_UD, MIB);
	create_end(&b, IBV_QPT_UD, MIB);
	make_ready(a.qp);
	make_ready(b.qp);
	struct ibv_ah_attr attr = route();
	attr.grh.traffic_class = 0x60;
	CHECK(ah = ibv_create_ah(a.pd, &attr));
}

static struct ibv_send_wr to_b(uint64_t id, struct ibv_sge *sge) {
	return (struct ibv_send_wr){id, 0, sge, !!sge, IBV_WR_SEND, IBV_SEND_SIGNALED, .wr.ud = {ah, b.qp->qp_num, QKEY}};
}

static void send_to_b(uint32_t len, uint32_t qkey) {
	struct ibv_sge sge = part(&a, 0, len);
	struct ibv_send_wr wr = to_b(len, &sge);
	wr.wr.ud.remote_qkey = qkey;
	CHECK(!post(&a, wr));
	expect(&a, len, IBV_WC_SUCCESS);
}

/* Checks the header of a message of 100 bytes, which RoCE v2 wraps in 32 more. */
static void check_header(void) {
	if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&gid)) {
		struct iphdr *ip = (void *)b.memory + 20;
		CHECK(ip->version == 4 && ip->ihl == 5 && ip->protocol == IPPROTO_UDP && ntohs(ip->tot_len) == 152);
		CHECK(ip->tos == 0x60 && ip->ttl == 64);
		CHECK(!memcmp(&ip->saddr, gid.raw + 12, 4) && !memcmp(&ip->daddr, gid.raw + 12, 4));
		uint32_t sum = 0;
		for (int i = 0; i < 10; i++)
			sum += ((uint16_t *)ip)[i];
		/* rxe leaves it out of what it loops back. */
		CHECK(sum % 0xffff == 0 || is_rxe());
	} else {
		struct ibv_grh *grh = (void *)b.memory;
		CHECK(ntohl(grh->version_tclass_flow) == 0x66000000 && ntohs(grh->paylen) == 132);
		CHECK(grh->next_hdr == IPPROTO_UDP && grh->hop_limit == 64);
		CHECK(!memcmp(&grh->sgid, &gid, 16) && !memcmp(&grh->dgid, &gid, 16));
	}
}

CASE(the_header_shows_the_way_back) {
	create_ends();
	memset(a.memory, 'q', 100);
	CHECK(!receive(&b, 1, part(&b, 0, GRH + 100)));
	send_to_b(100, QKEY);
	struct ibv_wc wc = expect(&b, 1, IBV_WC_SUCCESS);
	CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == GRH + 100 && wc.src_qp == a.qp->qp_num);
	CHECK((wc.wc_flags & (IBV_WC_GRH | IBV_WC_WITH_IMM)) == IBV_WC_GRH && holds(b.memory + GRH, 'q', 100));
	check_header();

	struct ibv_ah_attr attr;
	CHECK(!ibv_init_ah_from_wc(context, 1, &wc, (void *)b.memory, &attr));
	CHECK(attr.is_global && !memcmp(&attr.grh.dgid, &gid, 16) && attr.grh.traffic_class == 0x60);
	struct ibv_send_wr reply = to_b(2, 0);
	CHECK(reply.wr.ud.ah = ibv_create_ah_from_wc(b.pd, &wc, (void *)b.memory, 1));
	reply.wr.ud.remote_qpn = wc.src_qp;
	CHECK(!receive(&a, 3, part(&a, 0, GRH)) && !post(&b, reply));
	CHECK(expect(&a, 3, IBV_WC_SUCCESS).byte_len == GRH);
	CHECK(!ibv_destroy_ah(reply.wr.ud.ah));
}

CASE(each_kind_of_datagram_arrives) {
	create_ends();
	for (int id = 0; id < 3; id++)
		CHECK(!receive(&b, id, part(&b, id * 8192, 8192)));
	memcpy(a.memory, "left", 4);
	memcpy(a.memory + 64, "right", 6);
	struct ibv_sge list[] = {part(&a, 0, 4), part(&a, 64, 6)};
	struct ibv_send_wr wr = to_b(0, list);
	wr.num_sge = 2, wr.opcode = IBV_WR_SEND_WITH_IMM, wr.imm_data = htonl(7);
	CHECK(!post(&a, wr));
	struct ibv_wc wc = expect(&b, 0, IBV_WC_SUCCESS);
	CHECK(wc.wc_flags & IBV_WC_WITH_IMM && ntohl(wc.imm_data) == 7 && !strcmp(b.memory + GRH, "leftright"));

	char text[] = "inline";
	wr = to_b(1, &(struct ibv_sge){(uintptr_t)text, sizeof text});
	wr.send_flags = IBV_SEND_INLINE | IBV_SEND_SOLICITED;
	CHECK(!ibv_req_notify_cq(b.cq, 1) && !post(&a, wr));
	text[0] = 0;
	CHECK(poll(&(struct pollfd){b.events->fd, POLLIN}, 1, -1) == 1);
	CHECK(expect(&b, 1, IBV_WC_SUCCESS).byte_len == GRH + 7 && !strcmp(b.memory + 8192 + GRH, "inline"));

	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	qp->wr_id = 2, qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send_imm(qp, htonl(9));
	ibv_wr_set_ud_addr(qp, ah, b.qp->qp_num, QKEY);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory, 1024);
	CHECK(!ibv_wr_complete(qp));
	wc = expect(&b, 2, IBV_WC_SUCCESS);
	CHECK(wc.byte_len == GRH + 1024 && ntohl(wc.imm_data) == 9);
	expect(&a, 0, IBV_WC_SUCCESS);
	expect(&a, 2, IBV_WC_SUCCESS);
}

CASE(a_datagram_that_cannot_be_taken_is_dropped) {
	create_ends();
	send_to_b(1, QKEY);
	expect_nothing(&b, 500);
	CHECK(!receive(&b, 1, part(&b, 0, 8192)));
	send_to_b(2, QKEY + 1);
	send_to_b(4097, QKEY);
	send_to_b(3, QKEY);
	CHECK(expect(&b, 1, IBV_WC_SUCCESS).byte_len == GRH + 3);
}

/* The rest are for our device alone. */

CASE(a_datagram_queue_pair_fails_and_is_used_again) {
	b.shared = 1;
	create_ends();
	CHECK(!receive(&a, 1, part(&a, 0, 64)) && !receive(&b, 2, part(&b, 0, 64)));
	struct ibv_sge sge = part(&a, MIB - 1, 2);
	CHECK(!post(&a, to_b(3, &sge)));
	expect(&a, 3, IBV_WC_LOC_PROT_ERR);
	expect(&a, 1, IBV_WC_WR_FLUSH_ERR);
	move_to(b.qp, IBV_QPS_ERR);
	expect_last_wqe(b.qp);
	for (struct end *end = &a; end; end = end == &a ? &b : 0) {
		move_to(end->qp, IBV_QPS_RESET);
		initialise(end->qp);
		make_ready(end->qp);
	}
	send_to_b(5, QKEY);
	CHECK(expect(&b, 2, IBV_WC_SUCCESS).byte_len == GRH + 5);
}

CASE(a_stranger_costs_a_datagram_queue_pair_nothing) {
	create_ends();
	CHECK(!receive(&b, 1, part(&b, 0, GRH + 8)));
	struct sockaddr_in address = {AF_INET, htons(b.qp->qp_num >> 8), {htonl(INADDR_LOOPBACK)}};
	int stranger = socket(AF_INET, SOCK_DGRAM, 0);
	CHECK(!connect(stranger, (void *)&address, sizeof address) && write(stranger, "iWUD\2", 5) == 5);
	send_to_b(9, QKEY);
	for (int i = 0; i < 20; i++)
		CHECK(write(stranger, "noise", i % 6) == i % 6);
	/* The high bit asks for the sender's own Q_Key. */
	send_to_b(8, 1u << 31);
	CHECK(expect(&b, 1, IBV_WC_SUCCESS).byte_len == GRH + 8);
}

CASE(datagram_requests_are_checked) {
	create_ends();
	struct ibv_send_wr wr = to_b(1, 0);
	wr.opcode = IBV_WR_RDMA_WRITE;
	CHECK(post(&a, wr) == EINVAL);
	wr = to_b(1, 0), wr.wr.ud.ah = 0;
	CHECK(post(&a, wr) == EINVAL);
	for (int i = 0; i < QUEUE; i++)
		CHECK(!post(&a, to_b(i, 0)));
	CHECK(post(&a, to_b(QUEUE, 0)) == ENOMEM);

	struct ibv_ah_attr attr = route();
	attr.grh.sgid_index = 1;
	CHECK(!ibv_create_ah(a.pd, &attr) && errno == EINVAL);
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_dereg_mr(a.mr) && ibv_dealloc_pd(a.pd) == EBUSY);
	CHECK(!ibv_destroy_ah(ah) && !ibv_dealloc_pd(a.pd));

	CHECK(!receive(&b, 1, part(&b, 0, 64)) && !ibv_close_device(context));
	struct sockaddr_in address = {AF_INET, htons(b.qp->qp_num >> 8), {htonl(INADDR_LOOPBACK)}};
	CHECK(!bind(socket(AF_INET, SOCK_DGRAM, 0), (void *)&address, sizeof address));
}
