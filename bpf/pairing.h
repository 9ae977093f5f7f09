/* Finds the caller of each connection that Consul accepts, by the handshake that both ends know. */
#pragma once
#include "connection.h"

/* A caller's end that waits to be claimed by the other. Those to other hosts are pushed out in time. */
struct dial {
	u64 socket;
	struct handshake handshake;
	u32 caller, port;
};
MAP(dials, MAP_LRU_HASH, struct handshake, struct dial, 8192, 0);
/*
 * NAT may lead any other port to Consul too. Those callers are nearly all bystanders, so they are only jotted down,
 * without locks, in slots that the next caller may overwrite. One match moves that port's callers to `dials`.
 */
#define JOTTING_BITS 10
MAP(jottings, MAP_ARRAY, u32, struct dial, 1 << JOTTING_BITS, 0);

enum switch_name {
	CONSUL_HERE,
	AT_ROOT,
	SWITCHES,
};
/* Python sets them. */
MAP(switches, MAP_ARRAY, u32, u32, SWITCHES, 0);

/* Asks Python to look at a process, or with 0 at the listeners and destinations. */
RINGBUF(news, 16 * 1024);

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

INLINE void remember_connection(u64 socket, struct connection *connection)
{
	if (bpf_map_update_elem(&connections, &socket, connection, UPDATE_ANY))
		increment(&lost_sockets);
}

INLINE struct dial *jotting_for(u64 key)
{
	u32 slot = copy_of(key) * 0x9e3779b97f4a7c15 >> (64 - JOTTING_BITS);

	return bpf_map_lookup_elem(&jottings, &slot);
}

/* The caller's entry, unless its socket has gone and the address serves another. */
INLINE struct connection *callers_end(struct dial *dial)
{
	struct connection *connection = dial ? connection_at(dial->socket) : NULL;

	return connection && connection->progress.handshake.caller == dial->handshake.caller ? connection : NULL;
}

/* Python decides. This only spares it most processes. */
INLINE bool may_be_consul(struct task_struct *task)
{
	u32 role = ROLE_OF(identity_of(task));
	struct word command;

	read_command(&command, task);
	return role == AGENT || role == CONSUL || STARTS_WITH(command.text, "consul");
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
	u8 flags = port_flags(peer_port(socket));

	if (!(flags & WATCHED) && (settings.ports_given || !is_on(CONSUL_HERE)))
		return;
	/* What a relay passes on has been counted already, at its own listener. */
	u32 *vantage = vantage_of(task);
	if (vantage && *vantage == AS_RELAY)
		return;
	u32 caller = owner_of(task);
	if (!(flags & (WATCHED | LISTENED | DIALLED))) {
		struct dial *jotting = jotting_for((u64)socket);

		if (jotting)
			*jotting = (struct dial){ .socket = (u64)socket, .caller = caller };
		return;
	}
	struct connection connection = {};
	connection.standing.caller = caller;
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

/* Moves the caller from the slot of its socket to that of its handshake. */
INLINE void jot_handshake(struct sock *socket)
{
	struct dial *jotting = jotting_for((u64)socket);

	if (!jotting || jotting->socket != (u64)socket || jotting->port)
		return;
	struct dial dial = { (u64)socket, handshake_of(socket, true), jotting->caller, peer_port(socket) };
	jotting->socket = 0;
	if ((jotting = jotting_for(dial.handshake.caller)))
		*jotting = dial;
}

/* The caller of an accepted connection; all zeros if it is on another host. */
INLINE void claim_dial(struct dial *dial, struct handshake *handshake)
{
	struct dial *found = bpf_map_lookup_elem(&dials, handshake);

	*dial = (struct dial){};
	if (found) {
		*dial = *found;
		bpf_map_delete_elem(&dials, handshake);
		return;
	}
	found = jotting_for(handshake->caller);
	if (found && found->handshake.caller == handshake->caller && found->handshake.server == handshake->server)
		*dial = *found;
}

INLINE void finish_dialling(struct sock *socket, bool connected)
{
	struct connection *connection = connection_at((u64)socket);

	if (!connection) {
		if (connected)
			jot_handshake(socket);
		return;
	}
	if (connected) {
		struct handshake handshake = handshake_of(socket, true);
		struct dial dial = { (u64)socket, handshake, connection->standing.caller, peer_port(socket) };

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
	struct endpoint endpoint;
	struct dial dial;

	claim_dial(&dial, &handshake);
	struct connection *callers = callers_end(&dial);
	struct listener *listener = listener_of(socket, &endpoint);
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
