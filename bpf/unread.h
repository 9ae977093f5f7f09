/*
 * A Consul on another host may first become known by a call, which is then over before the packet programs are in
 * place. The caller's socket still tells how much was said, and signals/consul_unread.py books that.
 */
#pragma once
#include "connection.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sock_common___unread {
	unsigned long skc_flags;
};
struct tcp_sock___unread {
	u32 data_segs_out, data_segs_in;
	u64 bytes_sent, bytes_retrans, bytes_received;
};
#pragma clang attribute pop

#define SOCK_DONE 1 /* a FIN has come */

struct unread {
	struct endpoint server;
	u64 opened_at;
	u32 caller;
	u32 bytes_sent, bytes_received, segments_sent, segments_received;
	bool owes_opening; /* the connection has ended, and was never counted */
};
HASH(unread, struct handshake, struct unread, 1024);

INLINE bool may_have_unread(struct connection *connection)
{
	struct progress *progress = &connection->progress;

	return !progress->seen && !progress->deaf && progress->opened_at && !connection->standing.at_consul;
}

/* Notes all that the socket has carried, but for a segment of `leaving` bytes that it is sending now. */
VERIFIED_ALONE int note_unread(struct connection *connection, u64 socket, u32 leaving, u32 is_ending)
{
	struct tcp_sock___unread *tcp = (void *)socket;
	u32 sent = READ(tcp->bytes_sent) - READ(tcp->bytes_retrans);

	if (!connection || sent <= leaving)
		return 0;
	struct unread found;
	__builtin_memset(&found, 0, sizeof(found));
	found.server = connection->standing.server;
	struct destination *destination = bpf_map_lookup_elem(&destinations, &found.server);
	if (!destination || (!destination->is_api && destination->strange_requests >= MAX_STRANGE_REQUESTS))
		return 0;
	struct progress *progress = &connection->progress;
	found.opened_at = progress->opened_at;
	found.caller = connection->standing.caller;
	found.bytes_sent = sent - leaving;
	found.bytes_received =
		READ(tcp->bytes_received) - (READ(((struct sock_common___unread *)socket)->skc_flags) >> SOCK_DONE & 1);
	found.segments_sent = READ(tcp->data_segs_out) - (leaving != 0);
	found.segments_received = READ(tcp->data_segs_in);
	found.owes_opening = is_ending && !connection->standing.is_api;
	struct handshake handshake = progress->handshake;
	/* If it does not fit, the gap shows as missed packets. */
	if (bpf_map_update_elem(&unread, &handshake, &found, UPDATE_NOEXIST))
		return 0;
	progress->sent = handshake.caller + found.bytes_sent;
	progress->received = handshake.server + found.bytes_received;
	progress->seen = true;
	return 0;
}
