/* Two connected ends in one process, and the means to run one named case. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #claim), _exit(1)))
#define CASE(name) \
	static void name(void); \
	__attribute__((constructor)) static void run_##name(int argc, char **argv) { \
		if (!strcmp(argv[1], #name)) chosen = name; \
	} \
	static void name(void)

#define SIZE (1 << 20)
#define DEPTH 16
#define ALL (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

struct end {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct ibv_comp_channel *events;
	struct ibv_pd *pd;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *memory;
	/* Set before connecting. */
	int shared, cq_size;
};

static void (*chosen)(void);
/* The client and the server. */
static struct end a, b;
static struct rdma_cm_id *listener;

int main(void) {
	CHECK(chosen);
	chosen();
}

/* The next event, which is not yet acknowledged. */
static inline struct rdma_cm_event *next_event(struct end *end, enum rdma_cm_event_type type) {
	struct rdma_cm_event *event;
	CHECK(!rdma_get_cm_event(end->channel, &event) && event->event == type);
	return event;
}

static inline void expect_event(struct end *end, enum rdma_cm_event_type type) {
	rdma_ack_cm_event(next_event(end, type));
}

static inline void equip(struct end *end) {
	struct ibv_context *context = end->id->verbs;
	CHECK((end->pd = ibv_alloc_pd(context)) && (end->events = ibv_create_comp_channel(context)));
	struct ibv_cq_init_attr_ex cq = {.cqe = end->cq_size ?: 4 * DEPTH, .channel = end->events, .cq_context = end};
	CHECK(end->cq_ex = ibv_create_cq_ex(context, &cq));
	end->cq = ibv_cq_ex_to_cq(end->cq_ex);
	if (end->shared)
		CHECK(end->srq = ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .cap = {DEPTH, DEPTH, 2, 2, 64},
		.qp_type = IBV_QPT_RC, .pd = end->pd, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
	};
	CHECK(!rdma_create_qp_ex(end->id, &qp));
	end->qp = end->id->qp;
	end->memory = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(end->mr = ibv_reg_mr(end->pd, end->memory, SIZE, ALL | IBV_ACCESS_MW_BIND));
}

static inline struct sockaddr_in listen_b(void) {
	struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
	CHECK((b.channel = rdma_create_event_channel()) && !rdma_create_id(b.channel, &listener, 0, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (void *)&address) && !rdma_listen(listener, 1));
	address.sin_port = rdma_get_src_port(listener);
	return address;
}

static inline void resolve_a(struct sockaddr_in address) {
	CHECK((a.channel = rdma_create_event_channel()) && !rdma_create_id(a.channel, &a.id, 0, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(a.id, 0, (void *)&address, 1000));
	expect_event(&a, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(a.id, 1000));
	expect_event(&a, RDMA_CM_EVENT_ROUTE_RESOLVED);
	equip(&a);
}

static inline void take_request(void) {
	struct rdma_cm_event *event = next_event(&b, RDMA_CM_EVENT_CONNECT_REQUEST);
	b.id = event->id;
	rdma_ack_cm_event(event);
	equip(&b);
}

static inline void connect_ends(void) {
	resolve_a(listen_b());
	CHECK(!rdma_connect(a.id, 0));
	take_request();
	CHECK(!rdma_accept(b.id, 0));
	expect_event(&a, RDMA_CM_EVENT_ESTABLISHED);
	expect_event(&b, RDMA_CM_EVENT_ESTABLISHED);
}

static inline struct ibv_sge part(struct end *end, size_t offset, uint32_t len) {
	return (struct ibv_sge){(uintptr_t)end->memory + offset, len, end->mr->lkey};
}

/* A signalled request, aimed at the start of b's memory. */
static inline struct ibv_send_wr request(uint64_t id, enum ibv_wr_opcode opcode, struct ibv_sge *sge) {
	struct ibv_send_wr wr = {id, 0, sge, !!sge, opcode, IBV_SEND_SIGNALED};
	wr.wr.rdma.remote_addr = (uintptr_t)b.memory;
	int atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
	*(atomic ? &wr.wr.atomic.rkey : &wr.wr.rdma.rkey) = b.mr ? b.mr->rkey : 0;
	return wr;
}

static inline int post(struct end *end, struct ibv_send_wr wr) {
	struct ibv_send_wr *bad;
	return ibv_post_send(end->qp, &wr, &bad);
}

static inline int send_bytes(struct end *end, uint64_t id, uint32_t len) {
	struct ibv_sge sge = part(end, 0, len);
	return post(end, request(id, IBV_WR_SEND, &sge));
}

static inline int receive(struct end *end, uint64_t id, struct ibv_sge sge) {
	struct ibv_recv_wr wr = {id, 0, &sge, 1}, *bad;
	return end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad);
}

static inline struct ibv_wc expect(struct end *end, uint64_t id, enum ibv_wc_status status) {
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(end->cq, 1, &wc)))
		usleep(100);
	if (count != 1 || wc.wr_id != id || wc.status != status)
		fprintf(stderr, "wanted %lu, got %lu: %s\n", id, wc.wr_id, ibv_wc_status_str(wc.status));
	CHECK(count == 1 && wc.wr_id == id && wc.status == status && wc.qp_num == end->qp->qp_num);
	return wc;
}

/* Both ends share a context, so this passes over the events of other objects. */
static inline void expect_async(void *object, enum ibv_event_type type) {
	struct ibv_async_event event;
	do {
		CHECK(!ibv_get_async_event(b.id->verbs, &event));
		ibv_ack_async_event(&event);
	} while ((void *)event.element.qp != object);
	CHECK(event.event_type == type);
}

static inline void expect_disconnection(void) {
	expect_event(&a, RDMA_CM_EVENT_DISCONNECTED);
	expect_event(&b, RDMA_CM_EVENT_DISCONNECTED);
}

static inline int is_readable(int fd) {
	return poll(&(struct pollfd){fd, POLLIN}, 1, 0);
}

static inline enum ibv_qp_state state_of(struct ibv_qp *qp) {
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}
