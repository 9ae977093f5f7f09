/* Three walks over all open files take over what is older than allocscope, in every network namespace. */
#pragma once
#include "pairing.h"

/* While older connections are paired: the accepting end of each, or 0 if that is not Consul's. */
HASH(older_ends, struct handshake, u64, 32768);

INLINE struct sock *socket_in(struct bpf_iter__task_file *context)
{
	struct file *file = context->file;
	struct socket *holder = file ? bpf_sock_from_file(file) : NULL;
	struct sock *socket = holder ? holder->sk : NULL;

	if (!socket)
		return NULL;
	/* Go 1.24 and later listen with MPTCP, and accept plain TCP sockets from callers that lack it. */
	if (socket->sk_protocol == PROTOCOL_MPTCP && socket->__sk_common.skc_state == TCP_LISTEN)
		return socket;
	return socket->sk_protocol == PROTOCOL_TCP ? socket : NULL;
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

	u8 state = socket ? socket->__sk_common.skc_state : TCP_CLOSE;
	if (!task || state == TCP_LISTEN || state == TCP_CLOSE)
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
