/*
 * Requests, bytes and connections to Consul. Every packet passes unchanged.
 *
 * The two packet programs hang on Consul's own cgroup, so nobody else's packets meet them. The caller is found by
 * pairing the connection's two ends. Only for a Consul on another host do they hang on the root, and count at the caller.
 */
#include "exchange.h"

/* A caller's end that waits to be claimed by the other. Those to other hosts are pushed out in time. */
struct dial {
	u64 socket;
	u32 caller, port;
};
MAP(dials, MAP_LRU_HASH, struct handshake, struct dial, 8192, 0);
/* While older connections are paired: the accepting end of each, or 0 if that is not Consul's. */
HASH(older_ends, struct handshake, u64, 32768);

enum switch_name {
	CONSUL_HERE, /* NAT may then lead any port to it, so every caller is noted */
	AT_ROOT,
	SWITCHES,
};
/* Python sets them. */
MAP(switches, MAP_ARRAY, u32, u32, SWITCHES, 0);

/* Asks Python to look at a process, or with 0 at the listeners and destinations. */
RINGBUF(news, 16 * 1024);

#define PASS 1
/* Consul turns a caller away as soon as it accepts the connection. */
#define REFUSAL_NANOSECONDS 2000000000ULL

INLINE bool is_on(u32 name)
{
	u32 *value = bpf_map_lookup_elem(&switches, &name);

	return value && *value;
}

INLINE void tell_python(u32 pid)
{
	bpf_ringbuf_output(&news, &pid, sizeof(pid), 0);
}

INLINE struct connection *connection_at(u64 socket)
{
	return bpf_map_lookup_elem(&connections, &socket);
}

INLINE void forget_connection(u64 socket)
{
	bpf_map_delete_elem(&connections, &socket);
}

INLINE struct connection *remember_connection(u64 socket, struct connection *connection)
{
	if (!bpf_map_update_elem(&connections, &socket, connection, UPDATE_ANY))
		return connection_at(socket);
	increment(&lost_sockets);
	return NULL;
}

/* The caller's entry, unless its socket has gone and the address serves another. */
INLINE struct connection *callers_end(struct dial *dial, struct handshake *handshake)
{
	struct connection *connection = dial ? connection_at(dial->socket) : NULL;

	return connection && connection->progress.handshake.caller == handshake->caller ? connection : NULL;
}

INLINE void watch_packet(struct __sk_buff *packet, bool arriving)
{
	struct bpf_sock *socket = packet->sk;
	struct segment segment;

	if (!socket || !may_be_consuls(socket->src_port, __builtin_bswap16(socket->dst_port)))
		return;
	if (!read_segment(&segment, packet) || !segment.size)
		return;
	struct connection *connection = connection_at((u64)socket);
	bool is_request = connection && connection->standing.at_consul == arriving;
	if (!connection && arriving && socket->state != TCP_ESTABLISHED) {
		/* When Consul's backlog is full, it is the first request that completes the handshake. */
		struct handshake handshake = { segment.sequence, segment.acknowledged };

		connection = callers_end(bpf_map_lookup_elem(&dials, &handshake), &handshake);
		is_request = true;
	}
	if (!connection || connection->progress.deaf)
		return;
	if (is_request)
		see_request(packet, connection, &segment);
	else
		see_response(packet, connection, &segment);
}

SEC("cgroup_skb/ingress")
int watch_arrivals(struct __sk_buff *packet)
{
	watch_packet(packet, true);
	return PASS;
}

SEC("cgroup_skb/egress")
int watch_departures(struct __sk_buff *packet)
{
	watch_packet(packet, false);
	return PASS;
}

/* Python decides. This only spares it most processes. */
INLINE bool may_be_consul(struct task_struct *task)
{
	u32 role = ROLE_OF(identity_of(task));
	struct word command;

	read_command(&command, task);
	return role == AGENT || role == CONSUL || STARTS_WITH(command.text, "consul");
}

/* A Go program takes far longer to begin listening than Python takes to attach to its cgroup. */
SEC("tp_btf/sched_process_exec")
int watch_starts(u64 *context)
{
	struct task_struct *task = (void *)context[0];

	if (may_be_consul(task))
		tell_python(task->tgid);
	return 0;
}

INLINE u32 *vantage_of(struct task_struct *task)
{
	u32 pid = task->tgid;

	return bpf_map_lookup_elem(&consuls, &pid);
}

INLINE void read_endpoint(struct endpoint *endpoint, struct sock *socket)
{
	read_address(&endpoint->address, socket, false);
	endpoint->network = network_of(socket);
	endpoint->port = local_port(socket);
}

/* Returns whether it is a new one, and may serve the API. */
INLINE bool note_listener(struct sock *socket, struct task_struct *task, u32 vantage)
{
	struct endpoint endpoint;

	read_endpoint(&endpoint, socket);
	u8 flags = port_flags(endpoint.port);
	if (flags & NOT_API)
		return false;
	struct listener listener = {};
	listener.cgroup = cgroup_of(socket);
	listener.pid = task->tgid;
	listener.vantage = vantage;
	listener.is_api = flags & WATCHED;
	mark_port(endpoint.port, LISTENED);
	return !bpf_map_update_elem(&listeners, &endpoint, &listener, UPDATE_NOEXIST);
}

/* The listener of Consul's that accepted a socket, and its endpoint. */
INLINE struct listener *listener_of(struct sock *socket, struct endpoint *endpoint)
{
	if (!(port_flags(local_port(socket)) & LISTENED))
		return NULL;
	read_endpoint(endpoint, socket);
	struct listener *listener = bpf_map_lookup_elem(&listeners, endpoint);
	if (listener)
		return listener;
	endpoint->address = (struct address){};
	return bpf_map_lookup_elem(&listeners, endpoint);
}

INLINE void begin_dialling(struct sock *socket)
{
	struct task_struct *task = bpf_get_current_task_btf();

	if (!(port_flags(peer_port(socket)) & WATCHED) && (settings.ports_given || !is_on(CONSUL_HERE)))
		return;
	/* What a relay passes on has been counted already, at its own listener. */
	u32 *vantage = vantage_of(task);
	if (vantage && *vantage == AS_RELAY)
		return;
	struct connection connection = {};
	connection.standing.caller = owner_of(task);
	connection.progress.deaf = true;
	remember_connection((u64)socket, &connection);
}

INLINE void begin_at(struct connection *connection, struct handshake *handshake, u32 caller, u32 port)
{
	struct progress *progress = &connection->progress;

	connection->standing.caller = progress->charged = caller;
	connection->standing.stage = OPEN;
	progress->handshake = *handshake;
	progress->sent = handshake->caller;
	progress->received = handshake->server;
	progress->dialled_port = port;
	progress->deaf = false;
}

INLINE struct destination *destination_of(struct connection *connection)
{
	struct endpoint endpoint = connection->standing.server;

	return bpf_map_lookup_elem(&destinations, &endpoint);
}

INLINE void note_destination(struct connection *connection, struct sock *socket)
{
	struct endpoint endpoint = { .port = peer_port(socket) };

	read_address(&endpoint.address, socket, true);
	connection->standing.server = endpoint;
	struct destination *destination = destination_of(connection);
	if (!destination) {
		struct destination first = {};

		first.is_api = settings.ports_given;
		bpf_map_update_elem(&destinations, &endpoint, &first, UPDATE_NOEXIST);
		if (!(destination = destination_of(connection)))
			return;
	}
	if (destination->is_local)
		return;
	destination->last_used = bpf_ktime_get_ns();
	if (ROLE_OF(connection->standing.caller) == AGENT) {
		destination->strange_requests = 0;
		/* An older connection may wait for minutes before it shows what it speaks. */
		destination->is_api |= !connection->progress.opened_at;
	}
	if (destination->is_api)
		admit(connection);
	/* The other end of a loopback connection turns up within microseconds. */
	bool plausible = destination->strange_requests < MAX_STRANGE_REQUESTS && !is_loopback(&endpoint.address);
	if ((destination->is_api || plausible) && !is_on(AT_ROOT))
		tell_python(0);
}

INLINE void finish_dialling(struct sock *socket, bool connected)
{
	struct connection *connection = connection_at((u64)socket);

	if (!connection)
		return;
	if (connected) {
		struct handshake handshake = handshake_of(socket, true);
		struct dial dial = { (u64)socket, connection->standing.caller, peer_port(socket) };

		bpf_map_update_elem(&dials, &handshake, &dial, UPDATE_ANY);
		u8 flags = port_flags(dial.port);
		if (flags & (WATCHED | LISTENED)) {
			begin_at(connection, &handshake, dial.caller, dial.port);
			connection->progress.opened_at = bpf_ktime_get_ns();
			if (flags & WATCHED)
				note_destination(connection, socket);
			return;
		}
	}
	forget_connection((u64)socket);
}

/* The caller's entry stays, so that a later search for older connections passes it by. */
INLINE void leave_to_other_end(struct connection *callers)
{
	struct destination *destination = destination_of(callers);

	if (destination)
		destination->is_local = true;
	callers->standing.stage = IGNORED;
	callers->progress.deaf = true;
}

INLINE void place_at_consul(struct connection *connection, struct sock *socket, struct endpoint *endpoint, u8 vantage)
{
	struct address source;

	read_address(&source, socket, true);
	connection->standing.source = source;
	connection->standing.server = *endpoint;
	connection->standing.at_consul = true;
	connection->standing.at_relay = vantage == AS_RELAY;
}

INLINE void accept(struct sock *socket)
{
	struct handshake handshake = handshake_of(socket, false);
	struct dial *found = bpf_map_lookup_elem(&dials, &handshake), dial = {};
	struct connection *callers = callers_end(found, &handshake);
	struct endpoint endpoint;
	struct listener *listener = listener_of(socket, &endpoint);

	if (found) {
		dial = *found;
		bpf_map_delete_elem(&dials, &handshake);
	}
	if (!listener || listener->vantage == AT_CALLERS) {
		if (callers && listener) {
			weigh_if_in_doubt(callers, CONSUL_REQUEST);
		} else if (callers && !settings.ports_given) {
			leave_to_other_end(callers);
			forget_connection(dial.socket);
		}
		return;
	}
	struct connection connection = {};
	if (callers) {
		connection = *callers;
		leave_to_other_end(callers);
	} else {
		begin_at(&connection, &handshake, dial.caller, dial.port);
		connection.progress.opened_at = bpf_ktime_get_ns();
	}
	connection.progress.caller_socket = dial.socket;
	place_at_consul(&connection, socket, &endpoint, listener->vantage);
	if (port_flags(dial.port) & WATCHED)
		listener->is_api = true;
	if (listener->is_api)
		admit(&connection);
	remember_connection((u64)socket, &connection);
}

/* Consul has closed the connection first. Past its cap it does so at once, with a fixed reply or with none. */
INLINE void judge_refusal(struct connection *connection, struct sock *socket)
{
	struct progress *progress = &connection->progress;
	bool young = progress->opened_at && bpf_ktime_get_ns() - progress->opened_at < REFUSAL_NANOSECONDS;
	bool refused = young && progress->told_off;

	if (connection->standing.at_consul) {
		struct endpoint server = connection->standing.server;
		bool unread = TCP_MEMBER(socket, copied_seq) == progress->handshake.caller;

		/* A Consul that is stopping closes its listeners first. */
		if (!bpf_map_lookup_elem(&listeners, &server))
			return;
		refused |= unread && (young || progress->sent != progress->handshake.caller);
	} else {
		refused |= young && TCP_MEMBER(socket, bytes_received) <= 1;
	}
	if (refused)
		add(row_for(connection, connection->standing.caller, NO_ROUTE), REFUSALS, 1);
}

INLINE void end_connection(struct connection *connection, struct sock *socket)
{
	struct progress *progress = &connection->progress;

	if (!progress->deaf && !progress->seen && progress->opened_at && TCP_MEMBER(socket, bytes_received) > 1) {
		progress->missed = true;
		report_missed(connection);
	}
	if (!progress->deaf)
		give_up_request(connection);
	progress->deaf = true;
}

INLINE void wind_down_at_consul(struct connection *connection, struct sock *socket, int state)
{
	struct standing *standing = &connection->standing;
	bool lets_go = state == TCP_FIN_WAIT1 || state == TCP_LAST_ACK || (state == TCP_CLOSE && is_closed(socket));

	if (standing->stage != IGNORED) {
		if (lets_go)
			judge_refusal(connection, socket);
		standing->stage = lets_go ? IGNORED : ABANDONED;
	}
	/* The caller's socket lives until its FIN is acknowledged. */
	if (state == TCP_CLOSE || (state == TCP_CLOSE_WAIT && is_closed((void *)connection->progress.caller_socket)))
		end_connection(connection, socket);
	/* After a reset, Consul holds the socket until its handler returns. */
	if (state == TCP_CLOSE && standing->stage == IGNORED)
		forget_connection((u64)socket);
}

INLINE void wind_down_at_caller(struct connection *connection, struct sock *socket, int state)
{
	if (connection->standing.stage == OPEN) {
		struct destination *destination = destination_of(connection);

		if (destination) {
			destination->is_local = false;
			destination->last_used = bpf_ktime_get_ns();
		}
		if (state != TCP_FIN_WAIT1 && !is_closed(socket))
			judge_refusal(connection, socket);
		connection->standing.stage = IGNORED;
	}
	if (state == TCP_CLOSE || (state == TCP_FIN_WAIT1 && is_closed(socket)))
		end_connection(connection, socket);
	if (state == TCP_CLOSE)
		forget_connection((u64)socket);
}

INLINE void wind_down(struct sock *socket, int state)
{
	bool wanted = may_be_consuls(local_port(socket), peer_port(socket));
	struct connection *connection = wanted ? connection_at((u64)socket) : NULL;

	if (connection && connection->standing.at_consul)
		wind_down_at_consul(connection, socket, state);
	else if (connection)
		wind_down_at_caller(connection, socket, state);
}

INLINE void begin_listening(struct sock *socket)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 *vantage = vantage_of(task);

	if (vantage && note_listener(socket, task, *vantage))
		tell_python(0);
	else if (!vantage && may_be_consul(task))
		tell_python(task->tgid);
}

INLINE void end_listening(struct sock *socket)
{
	struct endpoint endpoint;

	read_endpoint(&endpoint, socket);
	if (!bpf_map_delete_elem(&listeners, &endpoint))
		tell_python(0);
}

SEC("tp_btf/inet_sock_set_state")
int watch_sockets(u64 *context)
{
	struct sock *socket = (void *)context[0];
	int before = context[1], state = context[2];

	if (socket->sk_protocol != PROTOCOL_TCP || before == state)
		return 0;
	if (state == TCP_SYN_SENT)
		begin_dialling(socket);
	else if (before == TCP_SYN_SENT)
		finish_dialling(socket, state == TCP_ESTABLISHED);
	else if (state == TCP_ESTABLISHED)
		accept(socket);
	else if (state == TCP_LISTEN)
		begin_listening(socket);
	else if (before == TCP_LISTEN && state == TCP_CLOSE)
		end_listening(socket);
	else if (before != TCP_LISTEN)
		wind_down(socket, state);
	return 0;
}

SEC("tp_btf/tcp_destroy_sock")
int watch_releases(u64 *context)
{
	struct sock *socket = (void *)context[0];

	if (port_flags(local_port(socket)) & LISTENED && connection_at((u64)socket))
		forget_connection((u64)socket);
	return 0;
}

/* Three walks over all open files take over what is older than allocscope, in every network namespace. */
INLINE struct sock *socket_in(struct bpf_iter__task_file *context)
{
	struct file *file = context->file;
	struct socket *holder = file ? bpf_sock_from_file(file) : NULL;
	struct sock *socket = holder ? holder->sk : NULL;

	if (!socket)
		return NULL;
	/* Go 1.24 and later listen with MPTCP, and accept plain TCP sockets from callers that lack it. */
	bool listens = socket->__sk_common.skc_state == TCP_LISTEN;
	return socket->sk_protocol == PROTOCOL_TCP || (listens && socket->sk_protocol == PROTOCOL_MPTCP) ? socket : NULL;
}

INLINE bool is_connected(struct sock *socket)
{
	return socket->__sk_common.skc_state != TCP_LISTEN && socket->__sk_common.skc_state != TCP_SYN_SENT &&
	       socket->__sk_common.skc_dport;
}

INLINE void begin_midway(struct connection *connection, struct sock *socket, bool is_caller)
{
	u32 own = TCP_MEMBER(socket, snd_nxt), peers = TCP_MEMBER(socket, rcv_nxt);

	connection->progress.sent = is_caller ? own : peers;
	connection->progress.received = is_caller ? peers : own;
}

INLINE bool may_be_relay(struct task_struct *task)
{
	struct word command;

	read_command(&command, task);
	return EQUALS(command.text, "docker-proxy") && !task->cred->euid.val;
}

/* Writes 0 for each listener of Consul's that was not known, and the PID of other processes that Python should see. */
SEC("iter/task_file")
int adopt_listeners(struct bpf_iter__task_file *context)
{
	struct task_struct *task = context->task;
	struct sock *socket = socket_in(context);

	if (!task || !socket || socket->__sk_common.skc_state != TCP_LISTEN)
		return 0;
	u32 *vantage = vantage_of(task), pid = vantage ? 0 : task->tgid;
	if (vantage ? note_listener(socket, task, *vantage) : may_be_consul(task) || may_be_relay(task))
		bpf_seq_write(context->meta->seq, &pid, sizeof(pid));
	return 0;
}

SEC("iter/task_file")
int adopt_accepted(struct bpf_iter__task_file *context)
{
	struct sock *socket = socket_in(context);

	if (!socket || !is_connected(socket) || !(port_flags(local_port(socket)) & (WATCHED | LISTENED)))
		return 0;
	struct handshake handshake = handshake_of(socket, false);
	struct endpoint endpoint;
	struct listener *listener = listener_of(socket, &endpoint);
	if (listener ? listener->vantage == AT_CALLERS : settings.ports_given)
		return 0;
	u64 end = listener ? (u64)socket : 0;
	if (bpf_map_update_elem(&older_ends, &handshake, &end, UPDATE_ANY))
		increment(&lost_sockets);
	if (!listener || connection_at(end))
		return 0;
	struct connection connection = {};
	begin_at(&connection, &handshake, 0, 0);
	begin_midway(&connection, socket, false);
	place_at_consul(&connection, socket, &endpoint, listener->vantage);
	connection.standing.is_api = listener->is_api;
	if (socket->__sk_common.skc_state != TCP_ESTABLISHED)
		connection.standing.stage = ABANDONED;
	remember_connection(end, &connection);
	return 0;
}

SEC("iter/task_file")
int adopt_callers(struct bpf_iter__task_file *context)
{
	struct task_struct *task = context->task;
	struct sock *socket = socket_in(context);

	if (!task || !socket || socket->__sk_common.skc_state == TCP_LISTEN || socket->__sk_common.skc_state == TCP_CLOSE)
		return 0;
	u32 port = peer_port(socket), *vantage = vantage_of(task);
	if ((settings.ports_given && !(port_flags(port) & WATCHED)) || (vantage && *vantage == AS_RELAY))
		return 0;
	struct handshake handshake = handshake_of(socket, true);
	u64 *end = bpf_map_lookup_elem(&older_ends, &handshake);
	struct connection *callers = connection_at((u64)socket);
	if (end) {
		struct connection *consuls_end = connection_at(*end);

		if (callers)
			leave_to_other_end(callers);
		if (!consuls_end || consuls_end->standing.caller)
			return 0;
		consuls_end->progress.caller_socket = (u64)socket;
		consuls_end->progress.dialled_port = port;
		consuls_end->standing.caller = consuls_end->progress.charged = owner_of(task);
		if (consuls_end->standing.is_api)
			mark_port(port, DIALLED);
		return 0;
	}
	if (callers || !(port_flags(port) & WATCHED))
		return 0;
	struct connection connection = {};
	begin_at(&connection, &handshake, owner_of(task), port);
	u8 state = socket->__sk_common.skc_state;
	if (state != TCP_ESTABLISHED)
		connection.standing.stage = IGNORED;
	if (state != TCP_SYN_SENT) {
		begin_midway(&connection, socket, true);
		note_destination(&connection, socket);
	}
	remember_connection((u64)socket, &connection);
	/* It may have closed in between, with no entry to delete. */
	if (socket->__sk_common.skc_state == TCP_CLOSE)
		forget_connection((u64)socket);
	return 0;
}
