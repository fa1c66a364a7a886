/* Ends that are addressed by GID and queue pair number, without rdma_cm, on any device that allows it. */
#include "pair.h"

#define MIB (1 << 20)
#define LARGE (33 * MIB)
#define QUEUE 128
#define QKEY 0x1234abcd

static struct ibv_context *context;
static union ibv_gid gid;
static int gid_index;

/* Opens the last device, and takes its IPv4 GID if it has one. */
static inline void open_device(void) {
	int count;
	struct ibv_device **list = ibv_get_device_list(&count);
	CHECK(list && count);
	while (count > 1 && !strncmp(list[count - 1]->name, "siw", 3))
		count--;
	CHECK((context = ibv_open_device(list[count - 1])) && !ibv_query_gid(context, 1, 0, &gid));
	union ibv_gid other;
	for (int index = 1; index < 8 && !ibv_query_gid(context, 1, index, &other); index++)
		if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&other))
			gid = other, gid_index = index;
}

/* For the few places where it departs from the specification. */
static inline int is_rxe(void) {
	return !strncmp(context->device->name, "rxe", 3);
}

static inline struct ibv_ah_attr route(void) {
	return (struct ibv_ah_attr){.grh = {gid, .sgid_index = gid_index, .hop_limit = 64}, .is_global = 1, .port_num = 1};
}

static inline void move_to(struct ibv_qp *qp, enum ibv_qp_state state) {
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

static inline void initialise(struct ibv_qp *qp) {
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .qp_access_flags = ALL};
	int own = qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | own));
}

/* One more queue pair on the end's queues, in INIT. */
static inline struct ibv_qp *add_qp(struct end *end, enum ibv_qp_type type) {
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .cap = {QUEUE, QUEUE, 2, 2, 64},
		.qp_type = type, .pd = end->pd, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(context, &attr);
	CHECK(qp);
	initialise(qp);
	return qp;
}

static inline void create_end(struct end *end, enum ibv_qp_type type, size_t size) {
	if (!context)
		open_device();
	CHECK((end->pd = ibv_alloc_pd(context)) && (end->events = ibv_create_comp_channel(context)));
	CHECK(end->cq = ibv_create_cq(context, end->cq_size ?: 4 * QUEUE, end, end->events, 0));
	if (end->shared)
		CHECK(end->srq = ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){.attr = {QUEUE, 1}}));
	end->memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(end->mr = ibv_reg_mr(end->pd, end->memory, size, ALL));
	end->qp = add_qp(end, type);
}

/* Watches for a while that nothing completes. */
static inline void expect_nothing(struct end *end, int milliseconds) {
	struct ibv_wc wc;
	for (; milliseconds >= 0; milliseconds -= 5, usleep(5000)) {
		int count = ibv_poll_cq(end->cq, 1, &wc);
		if (count)
			fprintf(stderr, "wanted nothing, got %lu: %s\n", wc.wr_id, ibv_wc_status_str(wc.status));
		CHECK(!count);
	}
}

static inline void expect_last_wqe(struct ibv_qp *qp) {
	struct ibv_async_event event;
	CHECK(!ibv_get_async_event(context, &event));
	CHECK(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED && event.element.qp == qp);
	ibv_ack_async_event(&event);
}

static inline int holds(const char *memory, char byte, size_t len) {
	return memory[len - 1] == byte && memory[0] == byte && !memcmp(memory, memory + 1, len - 1);
}
