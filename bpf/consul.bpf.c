/* Requests, bytes and connections to Consul, counted on the caller's socket. Every packet passes unchanged. */
enum { REQUESTS, NANOSECONDS, RESPONSE_BYTES };
enum { REQUEST_BYTES, CONNECTIONS_OPENED };
#define COLUMNS 3
#define MAX_ROWS 32768
#include "counts.h"
#include "scanner.h"

struct settings {
	u64 duration_bounds[DURATION_BOUNDS];
	u16 ports[16]; /* in network order, ended by 0 */
};
SETTINGS(struct settings settings);

/* The facts of a request line and of a status line, and a row's detail; see signals/consul_grammar.py. */
#define ROUTE_MASK 0x7f /* 0 is `opaque` */
#define METHOD_MASK 0x780
#define BLOCKING 0x800
#define MAY_HAVE_BODY 0x1000
#define CODE_MASK 0xfff /* one digit in each four bits; 0 is `none` */
#define CODE_SHIFT 12
#define BUCKET_SHIFT 24
#define UNTIMED 0xf
#define ANSWERED (1 << 28)

enum phase {
	IDLE, /* the caller's next byte may start a request */
	REQUEST_LINE,
	REQUEST_BODY, /* an agent's, in which ids may still come */
	WAITING,
};

struct connection {
	u32 caller;
	u32 charged; /* the caller, or the agent acting for one allocation */
	u32 phase;
	u32 request; /* the facts of the last request line */
	u32 sent, received; /* the sequence numbers after the highest bytes seen */
	u32 status_sequence; /* of the next byte that the status scanner needs */
	bool sent_known, received_known;
	bool refused; /* Consul answers an error without reading the body, so more of it may follow */
	bool abandoned;
	u64 held_bytes; /* sent, and not yet known to be whose or for which route */
	u64 asked_at, first_byte_at;
	struct scanner scanner;
};
MAP(connections, MAP_SK_STORAGE, int, struct connection, 0, NO_PREALLOC);

/*
 * Every caller's socket, by address, for Python to count. An iterator may not give storage to a socket older
 * than allocscope, so it leaves the sequence numbers here for the next packet to start from.
 */
struct open_socket {
	u32 caller, established;
	u32 sent, received;
};
HASH(sockets, u64, struct open_socket, 32768);
COUNTER(lost_sockets);

enum { TCP_ESTABLISHED = 1, TCP_SYN_SENT = 2, TCP_FIN_WAIT1 = 4, TCP_CLOSE = 7, TCP_LISTEN = 10 };
#define BOTH_WAYS_SHUT 3
/* Beyond any TCP window: a segment further ahead than this does not belong to the stream. */
#define MAX_GAP (1 << 27)
#define PASS 1

INLINE bool is_watched(u16 port)
{
#pragma unroll
	for (u32 index = 0; index < COUNT_OF(settings.ports); index++) {
		if (!settings.ports[index])
			break;
		if (settings.ports[index] == port)
			return true;
	}
	return false;
}

/* Moves a stream's mark past a segment, and returns by how much: a retransmission moves it by nothing. */
INLINE u32 advance(u32 *mark, struct segment *segment)
{
	u32 end = segment->sequence + segment->size;

#pragma unroll
	for (int attempt = 0; attempt < 3; attempt++) {
		u32 before = *(volatile u32 *)mark;

		if (end - before - 1 >= MAX_GAP)
			break;
		/* Two CPUs may deliver to one socket at once. */
		if (__sync_val_compare_and_swap(mark, before, end) == before)
			return end - before;
	}
	return 0;
}

INLINE void book_held_bytes(struct connection *connection)
{
	u64 bytes = __sync_lock_test_and_set(&connection->held_bytes, 0);

	if (bytes)
		add(row_of(connection->charged, connection->request & ROUTE_MASK), REQUEST_BYTES, bytes);
}

/* Counts the request in flight, unless the answer and the close race and the other one has. */
INLINE bool finish_request(struct connection *connection, u32 code, u32 response_bytes)
{
	if (__sync_lock_test_and_set(&connection->phase, IDLE) < REQUEST_BODY)
		return false;
	if (connection->held_bytes)
		book_held_bytes(connection);
	u32 request = connection->request;
	bool timed = code && !(request & BLOCKING);
	u64 duration = timed ? connection->first_byte_at - connection->asked_at : 0;
	u32 bucket = timed ? bucket_of(duration, settings.duration_bounds) : UNTIMED;
	u32 detail = ANSWERED | bucket << BUCKET_SHIFT | code << CODE_SHIFT | (request & (METHOD_MASK | ROUTE_MASK));
	struct row *row = row_of(connection->charged, detail);
	connection->refused = code >= 0x300 && request & MAY_HAVE_BODY;
	add(row, REQUESTS, 1);
	add(row, NANOSECONDS, duration);
	add(row, RESPONSE_BYTES, response_bytes);
	return true;
}

INLINE void forget_request(struct connection *connection)
{
	connection->request = 0;
	connection->charged = connection->caller;
}

/* Returns whether the bytes sent so far can be booked. */
INLINE bool follow_request(struct __sk_buff *packet, struct connection *connection, u32 offset, u32 size)
{
	struct scanner *scanner = &connection->scanner;

	scanner->ids.wanted = ROLE_OF(connection->caller) == AGENT;
	if (scan(packet, scanner, offset, size) && scanner->facts & ROUTE_MASK)
		scanner->facts |= LINE_COMPLETE;
	if (!(scanner->facts & LINE_COMPLETE)) {
		if (scanner->state != FINISHED)
			return false;
		if (!connection->refused)
			forget_request(connection);
		connection->phase = IDLE;
		return true;
	}
	if (connection->phase == REQUEST_LINE) {
		connection->request = scanner->facts;
		connection->status_sequence = connection->received;
		connection->asked_at = bpf_ktime_get_ns();
		connection->first_byte_at = 0;
	}
	connection->charged = scanner->ids.served ?: connection->caller;
	if (scanner->ids.wanted && scanner->state != FINISHED) {
		connection->phase = REQUEST_BODY;
		return scanner->ids.served;
	}
	restart(scanner, STATUS_START);
	connection->phase = WAITING;
	return true;
}

INLINE struct connection *storage_of(void *socket)
{
	struct connection *connection = bpf_sk_storage_get(&connections, socket, NULL, 0);

	if (connection)
		return connection;
	u64 address = (u64)socket;
	struct open_socket *old = bpf_map_lookup_elem(&sockets, &address);
	if (!old)
		return NULL;
	struct connection claimed = {
		.caller = old->caller,
		.charged = old->caller,
		.sent = old->sent,
		.received = old->received,
		.sent_known = old->sent || old->received,
		.received_known = old->sent || old->received,
	};
	return bpf_sk_storage_get(&connections, socket, &claimed, STORAGE_CREATE);
}

/* The connection that a packet with a payload or a SYN belongs to, if it is a caller's. */
INLINE struct connection *connection_of(struct __sk_buff *packet, struct segment *segment)
{
	struct bpf_sock *socket = packet->sk;

	if (!socket || !is_watched(socket->dst_port) || !read_segment(segment, packet))
		return NULL;
	if (!segment->size && !(segment->flags & TCP_SYN))
		return NULL;
	return storage_of(socket);
}

SEC("cgroup_skb/egress")
int watch_requests(struct __sk_buff *packet)
{
	struct segment segment;
	struct connection *connection = connection_of(packet, &segment);

	if (!connection)
		return PASS;
	if (!connection->sent_known) {
		connection->sent = segment.sequence;
		connection->sent_known = true;
	}
	/* The socket is locked while it sends. */
	u32 fresh = segment.sequence + segment.size - connection->sent;
	if (fresh - 1 >= MAX_GAP)
		return PASS;
	connection->sent += fresh;
	connection->held_bytes += fresh;
	if (connection->phase == IDLE) {
		restart(&connection->scanner, REQUEST_START);
		connection->phase = REQUEST_LINE;
	}
	u32 size = fresh < segment.size ? fresh : segment.size;
	if (connection->phase == WAITING || follow_request(packet, connection, packet->len - size, size))
		book_held_bytes(connection);
	return PASS;
}

/* Returns whether the segment completed the status line. Its bytes may have been counted already. */
INLINE bool follow_status(struct __sk_buff *packet, struct connection *connection, struct segment *segment)
{
	u32 skipped = connection->status_sequence - segment->sequence;

	if (connection->phase < REQUEST_BODY || skipped >= segment->size)
		return false;
	if (connection->phase == REQUEST_BODY) {
		restart(&connection->scanner, STATUS_START);
		connection->phase = WAITING;
	}
	if (!connection->first_byte_at)
		connection->first_byte_at = bpf_ktime_get_ns();
	connection->status_sequence = segment->sequence + segment->size;
	scan(packet, &connection->scanner, segment->offset + skipped, segment->size - skipped);
	return connection->scanner.state == FINISHED;
}

SEC("cgroup_skb/ingress")
int watch_responses(struct __sk_buff *packet)
{
	struct segment segment;
	struct connection *connection = connection_of(packet, &segment);

	if (!connection || connection->abandoned)
		return PASS;
	if (!connection->received_known) {
		if (!(segment.flags & TCP_SYN))
			return PASS;
		connection->received = connection->status_sequence = segment.sequence;
		connection->received_known = true;
		add(row_of(connection->caller, 0), CONNECTIONS_OPENED, 1);
	}
	if (!segment.size)
		return PASS;
	u32 fresh = advance(&connection->received, &segment);
	if (follow_status(packet, connection, &segment)) {
		u32 facts = connection->scanner.facts;

		if (finish_request(connection, facts & LINE_COMPLETE ? facts & CODE_MASK : 0, fresh))
			return PASS;
	}
	if (fresh && connection->phase == REQUEST_LINE)
		forget_request(connection);
	if (fresh)
		add(row_of(connection->charged, connection->request & ROUTE_MASK), RESPONSE_BYTES, fresh);
	return PASS;
}

INLINE bool is_consul_socket(struct sock *socket)
{
	return is_watched(socket->__sk_common.skc_dport) && socket->sk_protocol == IPPROTO_TCP;
}

INLINE void open_connection(struct sock *socket, u64 address)
{
	struct connection *connection = bpf_sk_storage_get(&connections, socket, NULL, STORAGE_CREATE);
	struct open_socket opened = { .caller = owner_of(bpf_get_current_task_btf()) };

	if (connection)
		*connection = (struct connection){ .caller = opened.caller, .charged = opened.caller };
	if (bpf_map_update_elem(&sockets, &address, &opened, UPDATE_ANY) || !connection)
		increment(&lost_sockets);
}

INLINE void close_connection(struct sock *socket, int state)
{
	struct connection *connection = storage_of(socket);

	if (!connection)
		return;
	if (state == TCP_FIN_WAIT1) {
		/* After close, unlike after shutdown, no answer reaches the caller. */
		connection->abandoned = READ(socket->sk_shutdown) == BOTH_WAYS_SHUT;
		if (!connection->abandoned || connection->phase < REQUEST_BODY)
			return;
	}
	if (connection->phase == REQUEST_LINE)
		forget_request(connection);
	finish_request(connection, 0, 0);
	book_held_bytes(connection);
}

SEC("tp_btf/inet_sock_set_state")
int watch_sockets(u64 *context)
{
	struct sock *socket = (void *)context[0];
	u64 address = (u64)socket;
	int state = context[2];

	if (!is_consul_socket(socket))
		return 0;
	if (state == TCP_SYN_SENT)
		open_connection(socket, address);
	else if (state == TCP_FIN_WAIT1 || state == TCP_CLOSE)
		close_connection(socket, state);
	struct open_socket *entry = bpf_map_lookup_elem(&sockets, &address);
	if (entry && state == TCP_CLOSE)
		bpf_map_delete_elem(&sockets, &address);
	else if (entry)
		entry->established = state == TCP_ESTABLISHED;
	return 0;
}

/* Takes over connections older than allocscope, in every network namespace. */
SEC("iter/task_file")
int adopt_sockets(struct bpf_iter__task_file *context)
{
	struct task_struct *task = context->task;
	struct file *file = context->file;
	struct socket *holder = task && file ? bpf_sock_from_file(file) : NULL;
	struct sock *socket = holder ? holder->sk : NULL;

	if (!socket || !is_consul_socket(socket))
		return 0;
	u8 state = socket->__sk_common.skc_state;
	if (state == TCP_CLOSE || state == TCP_LISTEN)
		return 0;
	struct tcp_sock *tcp = (void *)socket;
	struct open_socket old = { .caller = owner_of(task), .established = state == TCP_ESTABLISHED };
	u64 address = (u64)socket;
	if (state != TCP_SYN_SENT) {
		old.sent = READ(tcp->snd_nxt);
		old.received = READ(tcp->rcv_nxt);
	}
	if (!bpf_map_lookup_elem(&sockets, &address) && bpf_map_update_elem(&sockets, &address, &old, UPDATE_ANY))
		increment(&lost_sockets);
	/* It may have closed in between, with no entry to delete. */
	if (socket->__sk_common.skc_state == TCP_CLOSE)
		bpf_map_delete_elem(&sockets, &address);
	return 0;
}
