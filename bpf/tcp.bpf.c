/*
 * TCP payload by owner, from the sockets' own counters, so that no packet pays. A socket belongs to whoever
 * connected it or listened for it. What a Nomad agent's listeners accept is charged to the caller as well.
 */
enum { SENT, RECEIVED, ACCEPTED };
#define COLUMNS 3
#define MAX_ROWS 16384
#include "counts.h"
#include "socket.h"

struct settings {
	u32 remote; /* the owner of callers that are not on this host */
};
SETTINGS(struct settings settings);

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sock_common___flags {
	unsigned long skc_flags;
};
struct socket___tcp {
	short type;
};
struct tcp_sock___counters {
	u64 bytes_sent, bytes_retrans, bytes_received;
};
#pragma clang attribute pop

enum { STREAM = 1, FIN_RECEIVED = 1 << 1 };
enum { NOMAD_RPC_PORT = 4647, NOMAD_GOSSIP_PORT = 4648 };

struct flow {
	/* Bytes charged so far, plus `base`. A random base keeps a walk from charging an entry that was reused. */
	u64 charged[2], base;
	u32 owner;
	u32 caller, port; /* set where a Nomad agent accepted it */
};
/* A walk pays for every bucket of a table, full or not. So the large table is walked only while it is in use. */
#define MAX_FLOWS 65536
#define FIRST_FLOWS 4096
HASH(flows, u64, struct flow, FIRST_FLOWS);
HASH(more_flows, u64, struct flow, MAX_FLOWS - FIRST_FLOWS);
COUNTER(has_more_flows);
/* A socket that neither has room for keeps its owner here, and is charged only when it closes. */
MAP(late_owners, MAP_SK_STORAGE, int, u32, 0, NO_PREALLOC);
COUNTER(lost_tcp_sockets);

struct endpoint {
	struct address address;
	u32 network, port;
};
struct listener {
	u32 owner, sockets;
};
HASH(listeners, struct endpoint, struct listener, 16384);

/* The ports on which an agent has listened, each with that agent. Python removes those that are not Nomad's. */
MAP(agent_ports, MAP_LRU_HASH, u32, u32, 256, 0);
MAP(api_callers, MAP_LRU_HASH, struct handshake, u32, 2048, 0);

INLINE bool is_agents(u32 port)
{
	return bpf_map_lookup_elem(&agent_ports, &port);
}

INLINE struct flow *flow_at(u64 address)
{
	return bpf_map_lookup_elem(&flows, &address) ?: bpf_map_lookup_elem(&more_flows, &address);
}

INLINE void forget_flow(u64 address)
{
	if (bpf_map_delete_elem(&flows, &address))
		bpf_map_delete_elem(&more_flows, &address);
}

INLINE void read_payload(u64 *bytes, u64 address)
{
	struct tcp_sock___counters *tcp = TYPED(struct tcp_sock___counters, (void *)address);
	struct sock_common___flags *common = TYPED(struct sock_common___flags, (void *)address);
	/* The kernel counts the peer's FIN as a byte. */
	u64 fin = (LOAD(common->skc_flags) & FIN_RECEIVED) != 0, received = LOAD(tcp->bytes_received);

	bytes[SENT] = LOAD(tcp->bytes_sent) - LOAD(tcp->bytes_retrans);
	bytes[RECEIVED] = received > fin ? received - fin : 0;
}

INLINE void charge(struct flow *flow, u64 address)
{
	struct flow before = *flow;
	u64 bytes[2];

	asm volatile("" ::: "memory");
	read_payload(bytes, address);
#pragma unroll
	for (u32 way = SENT; way <= RECEIVED; way++) {
		u64 mark = before.charged[way], now = before.base + bytes[way];

		/* A walk and the close may meet on one socket. Only one of them moves the mark. */
		bool ours = now > mark && __sync_val_compare_and_swap(&flow->charged[way], mark, now) == mark;
		bytes[way] = ours ? now - mark : 0;
	}
	if (!bytes[SENT] && !bytes[RECEIVED])
		return;
	struct row *row = row_of(before.owner, 0);
	add(row, SENT, bytes[SENT]);
	add(row, RECEIVED, bytes[RECEIVED]);
	if (!before.caller)
		return;
	row = row_of(before.caller, before.port);
	add(row, SENT, bytes[RECEIVED]);
	add(row, RECEIVED, bytes[SENT]);
}

INLINE struct endpoint endpoint_of(struct sock *socket)
{
	struct endpoint endpoint = { .network = network_of(socket), .port = local_port(socket) };

	read_address(&endpoint.address, socket, false);
	return endpoint;
}

INLINE bool follow(struct sock *socket, struct flow *flow)
{
	u64 address = (u64)socket;

	flow->base = (u64)bpf_get_prandom_u32() << 30;
	flow->charged[SENT] += flow->base;
	flow->charged[RECEIVED] += flow->base;
	/* An entry whose close was missed is replaced where it is. */
	if (!bpf_map_lookup_elem(&more_flows, &address) && !bpf_map_update_elem(&flows, &address, flow, UPDATE_ANY))
		return true;
	bool fits = !bpf_map_update_elem(&more_flows, &address, flow, UPDATE_ANY);
	if (fits)
		increment(&has_more_flows);
	else
		increment(&lost_tcp_sockets);
	return fits;
}

INLINE void follow_new(struct sock *socket, struct flow *flow)
{
	if (follow(socket, flow))
		return;
	u32 *owner = bpf_sk_storage_get(&late_owners, socket, NULL, STORAGE_CREATE);
	if (owner)
		*owner = flow->owner;
}

INLINE void note_listener(struct sock *socket, u32 owner)
{
	struct endpoint endpoint = endpoint_of(socket);
	struct listener first = {};

	bpf_map_update_elem(&listeners, &endpoint, &first, UPDATE_NOEXIST);
	struct listener *listener = bpf_map_lookup_elem(&listeners, &endpoint);
	if (!listener) {
		increment(&lost_tcp_sockets);
		return;
	}
	listener->owner = owner;
	__sync_fetch_and_add(&listener->sockets, 1);
	if (ROLE_OF(owner) == AGENT && endpoint.port != NOMAD_RPC_PORT && endpoint.port != NOMAD_GOSSIP_PORT)
		bpf_map_update_elem(&agent_ports, &endpoint.port, &owner, UPDATE_ANY);
}

INLINE void forget_listener(struct sock *socket)
{
	struct endpoint endpoint = endpoint_of(socket);
	struct listener *listener = bpf_map_lookup_elem(&listeners, &endpoint);

	if (listener && __sync_fetch_and_add(&listener->sockets, -1) == 1)
		bpf_map_delete_elem(&listeners, &endpoint);
}

INLINE void find_caller(struct flow *flow, struct sock *socket)
{
	u32 port = local_port(socket);

	if (ROLE_OF(flow->owner) != AGENT || !is_agents(port))
		return;
	struct handshake handshake = handshake_of(socket, false);
	u32 *caller = bpf_map_lookup_elem(&api_callers, &handshake);
	flow->caller = caller ? *caller : settings.remote;
	flow->port = port;
}

INLINE void note_caller(struct sock *socket)
{
	struct flow *flow = is_agents(peer_port(socket)) ? flow_at((u64)socket) : NULL;

	if (!flow)
		return;
	struct handshake handshake = handshake_of(socket, true);
	u32 owner = flow->owner;
	bpf_map_update_elem(&api_callers, &handshake, &owner, UPDATE_ANY);
}

INLINE void accept(struct sock *socket)
{
	struct endpoint endpoint = endpoint_of(socket);
	struct listener *listener = bpf_map_lookup_elem(&listeners, &endpoint);

	if (!listener) {
		endpoint.address = (struct address){};
		listener = bpf_map_lookup_elem(&listeners, &endpoint);
	}
	struct flow flow = { .owner = listener ? listener->owner : OTHER_HOST_PROCESSES };
	find_caller(&flow, socket);
	if (flow.caller)
		add(row_of(flow.caller, flow.port), ACCEPTED, 1);
	follow_new(socket, &flow);
}

INLINE void close(struct sock *socket)
{
	u64 address = (u64)socket, bytes[2];
	struct flow *flow = flow_at(address);

	if (flow) {
		charge(flow, address);
		/* A walk may have moved the mark first, to an earlier count. */
		charge(flow, address);
		flow->charged[SENT] = flow->charged[RECEIVED] = -1;
		forget_flow(address);
		return;
	}
	u32 *owner = bpf_sk_storage_get(&late_owners, socket, NULL, 0);
	if (!owner)
		return;
	read_payload(bytes, address);
	struct row *row = row_of(*owner, 0);
	add(row, SENT, bytes[SENT]);
	add(row, RECEIVED, bytes[RECEIVED]);
}

SEC("tp_btf/inet_sock_set_state")
int watch_states(u64 *context)
{
	struct sock *socket = (void *)context[0];
	int before = context[1], state = context[2];

	if (socket->sk_protocol != PROTOCOL_TCP || before == state)
		return 0;
	if (state == TCP_SYN_SENT) {
		struct flow flow = { .owner = owner_of(bpf_get_current_task_btf()) };

		follow_new(socket, &flow);
	} else if (state == TCP_LISTEN) {
		note_listener(socket, owner_of(bpf_get_current_task_btf()));
	} else if (state == TCP_ESTABLISHED && before == TCP_SYN_SENT) {
		note_caller(socket);
	} else if (state == TCP_ESTABLISHED && before == TCP_SYN_RECV) {
		accept(socket);
	} else if (before == TCP_LISTEN && state == TCP_CLOSE) {
		forget_listener(socket);
	} else if (state == TCP_CLOSE) {
		close(socket);
	}
	return 0;
}

static long charge_entry(void *table, u64 *address, struct flow *flow, void *unused)
{
	charge(flow, *address);
	return 0;
}

/* The iterator is only a way to be called. Walking `flows` costs far less than walking every open file. */
SEC("iter/task")
int charge_open_sockets(struct bpf_iter__task *context)
{
	u32 only = 0;
	u64 *has_more = bpf_map_lookup_elem(&has_more_flows, &only);

	if (context->task || !has_more)
		return 0;
	bpf_for_each_map_elem(&flows, charge_entry, NULL, 0);
	/* Cleared before the walk, so that an entry which the walk misses sets it again. */
	if (__sync_lock_test_and_set(has_more, 0) && bpf_for_each_map_elem(&more_flows, charge_entry, NULL, 0))
		increment(&has_more_flows);
	return 0;
}

/* Takes over sockets older than allocscope. The agent's ports, its callers and its own ends each take one run. */
SEC("iter/task_file")
int adopt_sockets(struct bpf_iter__task_file *context)
{
	struct task_struct *task = context->task;
	struct file *file = context->file;
	struct socket *holder = task && file ? bpf_sock_from_file(file) : NULL;
	struct sock *socket = holder ? holder->sk : NULL;

	if (!socket || READ(((struct socket___tcp *)holder)->type) != STREAM)
		return 0;
	/* Go 1.24 and later listen with MPTCP, and accept plain TCP sockets from callers that lack it. */
	bool listens = socket->__sk_common.skc_state == TCP_LISTEN;
	if (socket->sk_protocol != PROTOCOL_TCP && !(listens && socket->sk_protocol == PROTOCOL_MPTCP))
		return 0;
	u64 address = (u64)socket;
	u32 owner = owner_of(task);
	if (listens) {
		/* Of several holders the youngest serves it, as after socket activation. */
		note_listener(socket, owner);
		return 0;
	}
	if (socket->__sk_common.skc_state == TCP_CLOSE)
		return 0;
	struct flow *known = flow_at(address);
	if (known) {
		note_caller(socket);
		if (!known->caller || known->caller == settings.remote)
			find_caller(known, socket);
		return 0;
	}
	struct flow flow = { .owner = owner };
	read_payload(flow.charged, address);
	follow(socket, &flow);
	/* It may have closed in between, with no entry to delete. */
	if (socket->__sk_common.skc_state == TCP_CLOSE)
		forget_flow(address);
	return 0;
}
