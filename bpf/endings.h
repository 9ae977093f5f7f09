/* How a connection to Consul ends: abandoned by its caller, refused, or closed. */
#pragma once
#include "exchange.h"
#include "pairing.h"
#include "unread.h"

/* Consul turns a caller away as soon as it accepts the connection. */
#define REFUSAL_NANOSECONDS 2000000000ULL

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

	if (may_have_unread(connection))
		note_unread(connection, copy_of((u64)socket), 0, true);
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
