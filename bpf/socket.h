/* What a TCP socket says about itself. Ports are in the host's byte order. */
#pragma once
#include "kernel.h"

/* An IPv4 address is kept as a dual-stack socket shows it, ::ffff:a.b.c.d. Any address is all zeros. */
struct address {
	u32 word[4];
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct in6_addr___socket {
	union {
		u32 u6_addr32[4];
	} in6_u;
};
struct ns_common___socket {
	u32 inum;
};
struct net___socket {
	struct ns_common___socket ns;
};
struct sock_common___socket {
	u32 skc_daddr, skc_rcv_saddr;
	struct {
		struct net___socket *net;
	} skc_net;
	struct in6_addr___socket skc_v6_daddr, skc_v6_rcv_saddr;
};
struct kernfs_node___socket {
	u64 id;
};
struct sock_cgroup_data___socket {
	struct cgroup *cgroup;
};
struct sock___socket {
	struct sock_cgroup_data___socket sk_cgrp_data;
};
struct inet_sock___socket {
	u16 inet_sport;
};
struct tcp_sock___socket {
	u32 snd_una, snd_nxt, rcv_nxt, copied_seq;
	u64 bytes_acked, bytes_received;
};
#pragma clang attribute pop

enum {
	TCP_ESTABLISHED = 1,
	TCP_SYN_SENT = 2,
	TCP_SYN_RECV = 3,
	TCP_FIN_WAIT1 = 4,
	TCP_CLOSE = 7,
	TCP_CLOSE_WAIT = 8,
	TCP_LAST_ACK = 9,
	TCP_LISTEN = 10,
};
enum { PROTOCOL_TCP = 6, PROTOCOL_MPTCP = 262, FAMILY_IPV6 = 10 };

#define TCP_MEMBER(socket, member) LOAD(TYPED(struct tcp_sock___socket, socket)->member)

/* The verifier lets a socket's address be neither computed with nor passed on as a number. A copy of it may be. */
INLINE u64 copy_of(u64 address)
{
	return READ(address);
}

INLINE u16 local_port(struct sock *socket)
{
	/* skc_num is already cleared when a close is reported. */
	return __builtin_bswap16(LOAD(TYPED(struct inet_sock___socket, socket)->inet_sport));
}

INLINE u16 peer_port(struct sock *socket)
{
	return __builtin_bswap16(socket->__sk_common.skc_dport);
}

INLINE void read_address(struct address *address, struct sock *socket, bool of_peer)
{
	struct sock_common___socket *common = (void *)socket;

	if (FIELD_EXISTS(struct sock_common___socket, skc_v6_daddr) && socket->__sk_common.skc_family == FAMILY_IPV6) {
		if (of_peer)
			bpf_probe_read_kernel(address, sizeof(*address), &common->skc_v6_daddr);
		else
			bpf_probe_read_kernel(address, sizeof(*address), &common->skc_v6_rcv_saddr);
		return;
	}
	u32 short_address = of_peer ? READ(common->skc_daddr) : READ(common->skc_rcv_saddr);
	*address = (struct address){ { 0, 0, short_address ? __builtin_bswap32(0xffff) : 0, short_address } };
}

INLINE bool is_loopback(struct address *address)
{
	u32 *word = address->word, last = __builtin_bswap32(word[3]);

	return !word[0] && !word[1] && (word[2] ? last >> 24 == 127 : last == 1);
}

/* The inode number of its network namespace. */
INLINE u32 network_of(struct sock *socket)
{
	return READ(READ(((struct sock_common___socket *)socket)->skc_net.net)->ns.inum);
}

/* A socket stays in the cgroup in which it, or its listener, was made. 0 before Linux 5.15. */
INLINE u64 cgroup_of(struct sock *socket)
{
	if (!FIELD_EXISTS(struct sock___socket, sk_cgrp_data.cgroup))
		return 0;
	struct cgroup *group = READ(((struct sock___socket *)socket)->sk_cgrp_data.cgroup);
	return READ(((struct kernfs_node___socket *)READ(group->kn))->id);
}

/* Whether its process has called close. After shutdown it could still read. */
INLINE bool is_closed(struct sock *socket)
{
	enum { BOTH_WAYS_SHUT = 3 };

	return READ(socket->sk_shutdown) == BOTH_WAYS_SHUT;
}

/* The first sequence number of each direction. Both ends agree on them for life, whatever NAT lies between. */
struct handshake {
	u32 caller, server;
};

INLINE struct handshake handshake_of(struct sock *socket, bool is_caller)
{
	/* Only the caller counts its SYN as an acknowledged byte. */
	u32 own = TCP_MEMBER(socket, snd_una) - TCP_MEMBER(socket, bytes_acked) + is_caller;
	u32 peers = TCP_MEMBER(socket, rcv_nxt) - TCP_MEMBER(socket, bytes_received);

	return is_caller ? (struct handshake){ own, peers } : (struct handshake){ peers, own };
}
