/*
 * Requests, bytes and connections to Consul. Every packet passes unchanged.
 *
 * The two packet programs are attached to Consul's own cgroup, so nobody else's packets meet them. The caller is
 * found by pairing the connection's two ends. Only for a Consul on another host are they attached to the root,
 * where they count at the caller.
 */
#include "endings.h"
#include "older_sockets.h"

#define PASS 1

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

		connection = callers_end(bpf_map_lookup_elem(&dials, &handshake));
		is_request = true;
	}
	if (!connection || connection->progress.deaf)
		return;
	if (may_have_unread(connection)) {
		if (is_request)
			note_unread(connection, copy_of((u64)socket), segment.size, false);
		else if (segment.acknowledged - connection->progress.sent > 1)
			return; /* a reply is noted together with its unread request */
	}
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

/* Those that have said nothing since the packet programs came, to a server that has shown itself to be Consul. */
SEC("iter/task_file")
int note_idle_callers(struct bpf_iter__task_file *context)
{
	struct sock *socket = socket_in(context);
	struct connection *connection = socket ? connection_at((u64)socket) : NULL;

	if (!connection || !may_have_unread(connection))
		return 0;
	struct destination *destination = destination_of(connection);
	if (destination && destination->is_api) {
		admit(connection);
		note_unread(connection, copy_of((u64)socket), 0, false);
	}
	return 0;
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
